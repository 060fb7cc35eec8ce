"""Verify every guard, so that no size-dependent branch is dropped.

Each guard is evaluated over the whole profile where possible, and the model is run at shapes that violate it. Shapes
that the model rejects are ignored. If the graph matches the model there, a guard internal to an operator is harmless; a
branch in the model's code must also have the same arithmetic on both paths. Any other case raises InputError.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ...runtime.errors import InputError
from ...runtime.shape_rules import ShapeRule, get_axis_sizes, to_identifier
from ...runtime.shapes import BOUNDS, Feed, format_clamped_options, format_shapes
from ...runtime.validation.output_types.values import compute_unmasked_difference
from .adapter import Adapter, to_numpy
from .guards import Guard, GuardReader
from .program import capture_program, get_user_inputs
from .shape_space import Point, ShapeSpace, evaluate_rules, filter_points, select_points, simplify_rules

Run = Callable[[Feed], list[np.ndarray]]

_MAX_CAPTURES = 6
"""Two independent branches have four paths. A model with more is rejected, since each capture takes seconds."""
_MAX_GUARD_TEXT_LENGTH = 1000
"""In characters. With guards this complex, a capture takes minutes, and the other paths take longer still."""
_MAX_SUGGESTED_RULE_LENGTH = 60
"""In characters. A longer rule is a guard that could not be simplified, and no user could check it."""
_TOLERANCE = 3e-4
"""30 times the error that FP32 accumulation order causes in a deep network."""
_MAX_ERROR_RATIO = 10
"""An ill-conditioned model differs at every shape. A dropped branch increases the error by at least this factor."""
_MAX_UNVERIFIED_SHAPES = 3
"""The number of unverified shapes that are added to the validation cases."""
_DATA_MOVEMENT_OPS = {
    *("view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "permute"),
    *("transpose", "contiguous", "clone", "alias", "detach", "to", "slice", "narrow", "pad", "constant_pad_nd", "roll"),
}
"""A difference in these is visible on any input, whereas one in arithmetic may be visible only on rare values."""


@dataclass
class CapturedProgram:
    program: torch.export.ExportedProgram
    reader: GuardReader
    point: Point
    guards: list[Guard]
    """Unresolved guards: those violated in the profile, other than only at shapes that the model rejects."""

    @property
    def branches(self) -> list[Guard]:
        return [guard for guard in self.guards if guard.line or guard.equal_axes or guard.is_specialization]

    def run(self, feed: Feed) -> list[np.ndarray]:
        module, tensors = (
            self.program.module(check_guards=False),
            [torch.from_numpy(np.array(x)) for x in feed.values()],
        )
        with torch.no_grad():
            return list(map(to_numpy, torch.fx.Interpreter(module).run(*tensors, enable_io_processing=False)))

    def count_arithmetic_ops(self) -> collections.Counter[str]:
        """Count the input-dependent float operators, keyed by name and scalar arguments."""
        reachable, counts = set(get_user_inputs(self.program)), collections.Counter[str]()
        for node in self.program.graph.nodes:
            value = node.meta.get("val")
            if isinstance(value, torch.Tensor | list | tuple) and not reachable.isdisjoint(node.all_input_nodes):
                reachable.add(node)
                name = str(node.target).removeprefix("aten.").partition(".")[0]
                if name not in _DATA_MOVEMENT_OPS and isinstance(value, torch.Tensor) and value.is_floating_point():
                    scalar_args = [x for x in (*node.args, *node.kwargs.values()) if isinstance(x, int | float)]
                    counts[f"{name} {scalar_args}"] += 1
        return counts


class GuardVerifier:
    def __init__(self, shape_space: ShapeSpace, reference: Run) -> None:
        self._shape_space, self._reference = shape_space, reference
        self._results: dict[tuple[object, ...], tuple[Feed, list[np.ndarray]] | None] = {}

    def capture(self, adapter: Adapter) -> CapturedProgram:
        """Return a program that is valid on every path through the model's size-dependent branches."""
        opt_point = self._shape_space.get_opt_point()
        try:
            captures = [self._capture_at(adapter, opt_point)]
        except InputError:
            self._require_accepted(opt_point)
            raise
        while (point := self._find_uncovered_point(captures)) is not None:
            if len(captures) == _MAX_CAPTURES or _should_stop_capturing(captures):
                raise self._create_guard_error(captures[0], captures[0].branches)
            try:
                captures.append(self._capture_at(adapter, point))
            except InputError as error:
                raise self._create_guard_error(captures[0], captures[0].branches) from error
        if len(captures) == 1 and not any(guard.is_specialization for guard in captures[0].guards):
            return captures[0]
        if all(captured.count_arithmetic_ops() == captures[0].count_arithmetic_ops() for captured in captures):
            for captured in captures:
                is_general = not any(guard.equal_axes or guard.is_specialization for guard in captured.guards)
                if is_general and not any(
                    self._has_mismatch(captured.run, captured.point, other.point) for other in captures
                ):
                    return captured
        raise self._create_guard_error(captures[0], captures[0].branches)

    def check(self, captured: CapturedProgram, run: Run) -> None:
        """Compare the final graph with the model at shapes that violate a guard, and where a dynamic size is 1."""
        shape_space, base = self._shape_space, captured.point
        captured.guards += self._filter_unresolved_guards(captured.reader.read_new_guards(), base)
        self._require_accepted_bounds(shape_space.rules)
        tested_points: list[Point] = []
        for guard in captured.guards:
            points = [point for point in tested_points if not guard.rule.evaluate(point)]
            points = points if len(points) > 1 else shape_space.find_violations(guard.rule, base)
            tested_points += [point for point in points if point not in tested_points and self._run_reference(point)]
            if any(self._has_mismatch(run, base, point) for point in points):
                raise self._create_guard_error(captured, [guard])
        shape_space.unverified_shapes += [
            shape_space.to_shapes(point) for point in tested_points[:_MAX_UNVERIFIED_SHAPES]
        ]
        # torch.export assumes that every dynamic size exceeds 1, and records no guard for that.
        min_point = {axis: min(base[axis], max(3, shape_space.ranges[axis][0])) for axis in base}
        for axis in dict.fromkeys(min(shape_space.get_axis_group(axis)) for axis in shape_space.dynamic_axes):
            point = shape_space.with_size(min_point if shape_space.contains(min_point) else base, axis, 1)
            if shape_space.contains(point) and self._has_mismatch(run, shape_space.minimize_batch(base), point):
                raise InputError(
                    f"The model acts differently where axis {axis[1]} of {axis[0]!r} has size 1, as it does after "
                    "`squeeze()` or a test for that size, and one graph cannot hold both. Treat 1 like any other size, "
                    "or give `min_shapes=` at least 2 there."
                )

    def check_saved(self, guards: Sequence[Guard]) -> None:
        """A saved program contains only one path, so each of its guards must hold over the whole profile."""
        for guard in guards:
            if guard.equal_axes:
                self._shape_space.merge_axes(*guard.equal_axes)
        base = self._shape_space.get_opt_point()
        if violations := [guard.rule for guard in guards if self._shape_space.find_violations(guard.rule, base)]:
            raise InputError(
                "The program was not saved for every shape of the profile, such as "
                f"{self._format_violation(violations[0], base)}. {self._describe_workaround(violations, base)}"
            )

    def _require_accepted(self, point: Point) -> None:
        """Raise the reference's own error if it rejects `point`."""
        self._reference(self._shape_space.create_feed(self._shape_space.to_shapes(point), 0))

    def _require_accepted_bounds(self, rules: Sequence[ShapeRule]) -> None:
        for bound in BOUNDS:
            point = get_axis_sizes({spec.name: getattr(spec, bound) for spec in self._shape_space.profile})
            if not all(rule.evaluate(point) for rule in rules):
                self._require_accepted(point)

    def _capture_at(self, adapter: Adapter, point: Point) -> CapturedProgram:
        program = capture_program(adapter, self._shape_space.profile, self._shape_space.to_shapes(point))
        reader = GuardReader(get_user_inputs(program), self._shape_space.profile)
        return CapturedProgram(program, reader, point, self._filter_unresolved_guards(reader.read_new_guards(), point))

    def _filter_unresolved_guards(self, guards: Sequence[Guard], base: Point) -> list[Guard]:
        """Return the unresolved guards. Axis equalities apply first, so that the rest are tested at valid shapes."""
        shape_space, unresolved = self._shape_space, []
        equalities = [
            guard for guard in guards if guard.equal_axes and set(guard.equal_axes) <= set(shape_space.dynamic_axes)
        ]

        def is_needed(equality: Guard) -> bool:
            (first, axis), (second, other_axis) = equality.equal_axes
            if first != second and axis == other_axis and not equality.line:  # Two inputs share a batch or a sequence.
                return True
            relaxed_space = dataclasses.replace(shape_space)
            for other in (other for other in equalities if other is not equality):
                relaxed_space.merge_axes(*other.equal_axes)
            return not any(map(self._run_reference, relaxed_space.find_violations(equality.rule, base)))

        for guard in list(filter(is_needed, equalities)):
            shape_space.merge_axes(*guard.equal_axes)
        for guard in guards:
            points = shape_space.find_violations(guard.rule, base)
            if points and (guard.is_specialization or not guard.line or any(map(self._run_reference, points))):
                unresolved.append(guard)
            elif points:  # An assertion in the model, which the bundle enforces too.
                with contextlib.suppress(InputError):
                    shape_space.rules.append(ShapeRule(guard.rule.text))
        return unresolved

    def _find_uncovered_point(self, captures: list[CapturedProgram]) -> Point | None:
        """Return a point that the model accepts and that none of `captures` covers."""
        axes = [axis for captured in captures for guard in captured.branches for axis in guard.rule.axes]
        points = self._shape_space.enumerate_points(axes, self._shape_space.minimize_batch(captures[0].point))
        for captured in captures:
            points = filter_points(points, ~evaluate_rules((guard.rule for guard in captured.branches), points))
        # The more guards a shape violates, the more likely its path is the general one.
        violations = sum((~guard.rule.evaluate(points) for guard in captures[0].branches), np.zeros(1, int))
        preferred = (
            select_points(filter_points(points, violations == violations.max()))
            if len(points[next(iter(points))])
            else []
        )
        return next(filter(self._run_reference, preferred + select_points(points)), None)

    def _run_reference(self, point: Point, sample_set: int = 0) -> tuple[Feed, list[np.ndarray]] | None:
        """Return the model's inputs and outputs at `point`, or None if it rejects the shape."""
        if (key := (sample_set, *point.values())) not in self._results:
            feed = self._shape_space.create_feed(self._shape_space.to_shapes(point), sample_set)
            try:
                self._results[key] = feed, self._reference(feed)
            except InputError:
                self._results[key] = None
        return self._results[key]

    def _has_mismatch(self, run: Run, base: Point, point: Point) -> bool:
        """Whether the error at `point` exceeds `_TOLERANCE` and far exceeds the error at `base`, on two sample sets."""
        for sample_set in range(2):
            error = self._compute_error(run, point, sample_set)
            if error <= _TOLERANCE or error <= _MAX_ERROR_RATIO * self._compute_error(run, base, sample_set):
                return False
        return True

    def _compute_error(self, run: Run, point: Point, sample_set: int) -> float:
        if (result := self._run_reference(point, sample_set)) is None:
            return 0
        try:
            pairs = list(zip(run(result[0]), result[1], strict=True))
        except Exception:
            return np.inf
        return max(_compute_relative_error(actual, expected) for actual, expected in pairs)

    def _create_guard_error(self, captured: CapturedProgram, guards: Sequence[Guard]) -> InputError:
        shape_space, guard = self._shape_space, guards[0]
        if specialization := next((guard for guard in guards if guard.is_specialization), None):
            self._require_accepted_bounds([specialization.rule])
            axis, rules = specialization.rule.axes[0], [other.rule for other in guards if other.is_specialization]
            return InputError(
                f"Axis {axis[1]} of input {axis[0]!r} should range from {shape_space.ranges[axis][0]} to "
                f"{shape_space.ranges[axis][2]}, but the model ties it to {captured.point[axis]}"
                f"{specialization.line}. Take sizes from `x.shape` or use -1, and do not branch on them. Or deploy it "
                f"for one size with: {self._format_static_options(rules, captured.point)}"
            )
        cause = (
            f"The model branches on its inputs' sizes{guard.line}"
            if guard.line
            else "An operator depends on the inputs' sizes"
        )
        rules = [other.rule for other in dict.fromkeys([*guards, *captured.branches])]
        return InputError(
            f"{cause}. One graph cannot serve both {format_shapes(shape_space.to_shapes(captured.point))} and "
            f"{self._format_violation(guard.rule, captured.point)}. {self._describe_workaround(rules, captured.point)}"
        )

    def _format_violation(self, rule: ShapeRule, base: Point) -> str:
        return format_shapes(self._shape_space.to_shapes((self._shape_space.find_violations(rule, base) or [base])[0]))

    def _describe_workaround(self, guards: Sequence[ShapeRule], base: Point) -> str:
        with contextlib.suppress(InputError):  # The rule uses non-integer arithmetic, which a graph cannot assert.
            rules = [ShapeRule(text).text for text in simplify_rules(self._shape_space, guards, base)]
            if rules and max(map(len, rules)) <= _MAX_SUGGESTED_RULE_LENGTH:
                return f"To deploy it for only the shapes that one graph serves, add: `shape_rule={rules}`"
        options = self._format_static_options(guards, base)
        return f"Compute it the same way at every size, or deploy it for one size with: {options}"

    def _format_static_options(self, guards: Sequence[ShapeRule], base: Point) -> str:
        shape_space = self._shape_space
        names = {to_identifier(spec.name): spec.name for spec in shape_space.profile}
        axes = {axis for guard in guards for member in guard.axes for axis in shape_space.get_axis_group(member)}
        return format_clamped_options(shape_space.profile, {(names[x], i): (base[x, i], base[x, i]) for x, i in axes})


def _should_stop_capturing(captures: list[CapturedProgram]) -> bool:
    """Whether more captures cannot succeed in reasonable time. A loop over an axis specializes it in every capture."""
    always_specializes = sum(any(guard.is_specialization for guard in captured.guards) for captured in captures) > 1
    is_too_complex = sum(len(guard.rule.text) for guard in captures[-1].guards) > _MAX_GUARD_TEXT_LENGTH
    return always_specializes or is_too_complex or len(captures[0].branches) > _MAX_CAPTURES


def _compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape:
        return np.inf
    not_nan = ~np.isnan(expected)
    with np.errstate(all="ignore"):
        difference, reference = compute_unmasked_difference(actual[not_nan], expected[not_nan])
        error = np.linalg.norm(difference) / (np.linalg.norm(reference) or 1)
    return float(np.nan_to_num(error, nan=np.inf, posinf=np.inf))
