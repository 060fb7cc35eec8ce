"""Insert assertions that make a graph fail in any runtime when its input shapes violate the shape rules.

ONNX has no assert operator, so one output is reshaped to its current shape, plus 1 if a rule is violated:

    y    ->    Reshape(y, Shape(y) + Where(rule, 0, 1))
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ..runtime.shape_rules import Axis, ShapeRule, to_identifier
from . import cleanup, edit

_INT, _BOOL = ir.DataType.INT64, ir.DataType.BOOL
_BOOLEAN_OPS = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Not"}


def insert_shape_assertions(model: ir.Model, rules: Sequence[ShapeRule]) -> None:
    if not rules:
        return
    graph = model.graph
    op, inputs = edit.Tape(graph[-1], after=True), {to_identifier(edit.get_name(x)): x for x in graph.inputs}

    def apply_op(name: str, *operands: ir.Value, **attributes: object) -> ir.Value:
        if name == "NotEqual":
            return apply_op("Not", apply_op("Equal", *operands))
        if name == "FloorDiv":  # ONNX's Div rounds towards zero.
            return apply_op("Div", apply_op("Sub", operands[0], apply_op("Mod", *operands)), operands[1])
        result = getattr(op, name)(*operands, dtype=_BOOL if name in _BOOLEAN_OPS else _INT, **attributes)
        result.shape = None
        return result

    def get_axis_size(axis: Axis) -> ir.Value:
        return apply_op("Shape", inputs[axis[0]], start=axis[1], end=axis[1] + 1)

    def create_constant(*values: int) -> ir.Value:
        return op.add_constant(np.array(values, np.int64))

    is_valid = functools.reduce(
        functools.partial(apply_op, "And"), [rule.fold(get_axis_size, create_constant, apply_op) for rule in rules]
    )
    output = max(graph.outputs, key=lambda value: bool(edit.get_rank(value)))
    size_increment = apply_op("Where", is_valid, create_constant(0), create_constant(1))
    if edit.get_rank(output):
        checked = op.Reshape(output, apply_op("Add", apply_op("Shape", output), size_increment), allowzero=1)
    else:
        checked = op.Reshape(op.Reshape(output, apply_op("Add", create_constant(1), size_increment)), create_constant())
    edit.replace_uses(output, checked, exclude=output.consumers())
    cleanup.finalize_graph(model)
