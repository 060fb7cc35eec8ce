"""Conditions on input shapes, such as `x.shape[2] % 32 == 0`. They are parsed, and never executed as code."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .errors import InputError, create_unknown_name_error
from .shapes import BOUNDS, InputSpec, Shape, format_shape

Axis = tuple[str, int]
"""An input name converted to an identifier, and an axis index."""

_MAX_RULE_LENGTH = 4000
"""In characters. It bounds the parser's run time and recursion depth."""
_INTEGER_OPERATORS: dict[Any, tuple[str, Callable[..., Any]]] = {
    ast.Add: ("Add", np.add),
    ast.Sub: ("Sub", np.subtract),
    ast.Mult: ("Mul", np.multiply),
    ast.FloorDiv: ("FloorDiv", np.floor_divide),
    ast.Mod: ("Mod", np.mod),
    ast.USub: ("Neg", np.negative),
    ast.Eq: ("Equal", np.equal),
    ast.NotEq: ("NotEqual", np.not_equal),
    ast.Lt: ("Less", np.less),
    ast.LtE: ("LessOrEqual", np.less_equal),
    ast.Gt: ("Greater", np.greater),
    ast.GtE: ("GreaterOrEqual", np.greater_equal),
    ast.And: ("And", np.logical_and),
    ast.Or: ("Or", np.logical_or),
    ast.Not: ("Not", np.logical_not),
    "min": ("Min", np.minimum),
    "max": ("Max", np.maximum),
}
"""The operators allowed in a bundle's rules, since a graph can compute them on integer sizes."""
_REAL_OPERATORS: dict[Any, tuple[str, Callable[..., Any]]] = {
    ast.Div: ("Div", np.true_divide),
    ast.Pow: ("Pow", np.float_power),
    "math.floor": ("Floor", np.floor),
    "math.ceil": ("Ceil", np.ceil),
    "math.trunc": ("Trunc", np.trunc),
    "int": ("Trunc", np.trunc),
    "round": ("Round", np.round),
    "abs": ("Abs", np.abs),
    "float": ("Float", np.positive),
    "torch.sym_float": ("Float", np.positive),
    "torch._sym_sqrt": ("Sqrt", np.sqrt),
}
"""Additional operators that PyTorch's guards use."""
_FUNCTIONS = dict([*_INTEGER_OPERATORS.values(), *_REAL_OPERATORS.values()])


class ShapeRule:
    def __init__(self, text: str, integer_only: bool = True) -> None:
        """Parse `text`. If `integer_only` is false, the rule may also use real-valued arithmetic."""
        self.text, self._integer_only, axes = text, integer_only, dict[Axis, None]()
        try:
            if len(text) > _MAX_RULE_LENGTH:
                raise ValueError
            self._tree = ast.parse(text.strip(), mode="eval").body
            self.fold(axes.setdefault, lambda _: None, lambda *_: None)
            is_condition = isinstance(self._tree, ast.Compare | ast.BoolOp) or text.strip().startswith("not")
            if not axes or not is_condition:
                raise ValueError
        except (SyntaxError, ValueError, KeyError, RecursionError, MemoryError) as error:
            raise InputError(
                f"Cannot read the shape rule {text[:200]!r}. Write a condition such as 'x.shape[2] % 32 == 0', with "
                "integers, + - * // %, comparisons, min, max, and, or and not."
            ) from error
        self.axes = list(axes)

    def evaluate(self, sizes: Mapping[Axis, Any]) -> Any:
        """Return whether `sizes` satisfy the rule. If the sizes are arrays, the result is an array."""
        with np.errstate(all="ignore"):
            return self.fold(sizes.__getitem__, np.asarray, lambda name, *operands: _FUNCTIONS[name](*operands))

    def fold(
        self, get_size: Callable[[Axis], Any], make_constant: Callable[[Any], Any], apply: Callable[..., Any]
    ) -> Any:
        """Fold the expression tree, combining operands with `apply(operator, *operands)`."""
        operators = _INTEGER_OPERATORS if self._integer_only else _INTEGER_OPERATORS | _REAL_OPERATORS

        def reduce_operands(key: Any, operands: Sequence[Any]) -> Any:
            return functools.reduce(functools.partial(apply, operators[key][0]), operands)

        def visit_node(node: ast.expr) -> Any:
            match node:
                case ast.Subscript(ast.Attribute(ast.Name(name), "shape"), ast.Constant(int(axis))):
                    return get_size((name, axis))
                case ast.Constant(int(value) | float(value)) if abs(value) < 2**62 and (
                    isinstance(value, int) or not self._integer_only
                ):
                    return make_constant(value)
                case ast.BinOp(left, op, right):
                    return reduce_operands(type(op), [visit_node(left), visit_node(right)])
                case ast.BoolOp(op, values):
                    return reduce_operands(type(op), list(map(visit_node, values)))
                case ast.UnaryOp(op, operand):
                    return apply(operators[type(op)][0], visit_node(operand))
                case ast.Compare(first, ops, others):
                    comparands = list(map(visit_node, [first, *others]))
                    return reduce_operands(
                        ast.And, [reduce_operands(type(op), comparands[i : i + 2]) for i, op in enumerate(ops)]
                    )
                case ast.Call(function, [operand], []) if ast.unparse(function) not in _INTEGER_OPERATORS:
                    return apply(operators[ast.unparse(function)][0], visit_node(operand))
                case ast.Call(ast.Name("min" | "max" as name), [_, _, *_] as operands, []):
                    return reduce_operands(name, list(map(visit_node, operands)))
            raise ValueError

        return visit_node(self._tree)


def to_identifier(name: str) -> str:
    """Return the identifier that rules use for the input `name`."""
    return re.sub(r"\W|^(?=\d)", "_", name)


def get_axis_sizes(shapes: Mapping[str, Shape]) -> dict[Axis, int]:
    return {(to_identifier(name), axis): size for name, shape in shapes.items() for axis, size in enumerate(shape)}


def check_axes(rules: Sequence[ShapeRule], profile: Sequence[InputSpec]) -> None:
    ranks = {to_identifier(spec.name): len(spec.min) for spec in profile}
    for rule in rules:
        for name, axis in rule.axes:
            if name not in ranks:
                raise create_unknown_name_error("input", name, ranks)
            if axis >= ranks[name]:
                raise InputError(
                    f"The shape rule `{rule.text}` reads axis {axis} of {name}, which has {ranks[name]} axes."
                )


def check_shapes(rules: Sequence[ShapeRule], shapes: Mapping[str, Shape], subject: str = "The shape") -> None:
    sizes = get_axis_sizes(shapes) if rules else {}
    for rule in rules:
        if not rule.evaluate(sizes):
            formatted_shapes = ", ".join(f"{name}:{format_shape(shape)}" for name, shape in shapes.items())
            raise InputError(f"{subject} {formatted_shapes} breaks the rule `{rule.text}`.")


def find_allowed_sizes(
    rules: Sequence[ShapeRule], profile: Sequence[InputSpec], spec: InputSpec, axis: int
) -> np.ndarray:
    """Return the sizes of `axis` that satisfy the rules that involve no other axis.

    Axes of other inputs with the same index and range are assumed to have the same size.
    """
    low, _, high = spec.axes[axis]
    sizes, matching_specs = (
        np.arange(low, high + 1),
        [x for x in profile if x.axes[axis : axis + 1] == [spec.axes[axis]]],
    )
    for rule in rules:
        if set(rule.axes) <= {(to_identifier(other.name), axis) for other in matching_specs}:
            sizes = sizes[rule.evaluate(dict.fromkeys(rule.axes, sizes))]
    return sizes


def narrow_profile(profile: Sequence[InputSpec], rules: Sequence[ShapeRule]) -> list[InputSpec]:
    """Move each bound to the nearest size that the rules allow."""
    if not rules:
        return list(profile)
    check_axes(rules, profile)

    def narrow_axis(spec: InputSpec, axis: int) -> tuple[int, int, int]:
        sizes = find_allowed_sizes(rules, profile, spec, axis)
        if not len(sizes):
            raise InputError(f"The shape rules allow no size for axis {axis} of {spec.name}, {spec.describe()}.")
        return int(sizes[0]), int(sizes[np.abs(sizes - spec.opt[axis]).argmin()]), int(sizes[-1])

    profile = [
        InputSpec.from_axes(x.name, x.dtype, [narrow_axis(x, axis) for axis in range(len(x.min))]) for x in profile
    ]
    for bound in BOUNDS:
        check_shapes(rules, {spec.name: getattr(spec, bound) for spec in profile}, f"The {bound} shape")
    return profile


def find_next_allowed_size(
    rules: Sequence[ShapeRule], profile: Sequence[InputSpec], spec: InputSpec, axis: int, size: int
) -> int:
    """Return the smallest allowed size of `axis` that is at least `size`, or its maximum if there is none."""
    low, _, high = spec.axes[axis]
    if not rules:
        return min(max(size, low), high)
    sizes = find_allowed_sizes(rules, profile, spec, axis)
    return int(sizes[min(np.searchsorted(sizes, size), len(sizes) - 1)])
