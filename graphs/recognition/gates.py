"""The operands of a gate: the two halves of one packed tensor, and the clamps of gpt-oss."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from .. import edit
from ..edit import get_input, match_producer
from .slices import match_slice

_Layout = Literal["first", "second", "interleaved"]


@dataclass(frozen=True)
class PackedGate:
    tensor: ir.Value
    layout: _Layout
    """The half of the last axis that holds the gate. If interleaved, it has the even indices."""


@dataclass(frozen=True)
class ClampedGate:
    """`activation(min(gate, limit)) * (clip(value, -limit, limit) + 1)`"""

    gate: ir.Value
    value: ir.Value
    limit: float
    nodes: tuple[ir.Node, ...]
    """The two clamps and the Add."""


def match_clamped_gate(x: ir.Value, y: ir.Value, activation_nodes: Collection[ir.Node]) -> ClampedGate | None:
    """Match the clamps around the activation whose input is `x` and whose output is `y`."""
    mul, gate_clamp = edit.get_sole_consumer(y, "Mul"), match_producer(x, "Min", "Clip")
    if mul is None or gate_clamp is None or x.is_graph_output() or not set(x.consumers()) <= set(activation_nodes):
        return None
    add = match_producer(edit.get_other_input(mul, y), "Add")
    offset = edit.find_constant_input(add) if add else None
    if add is None or offset is None or edit.get_const_scalar(add.inputs[offset[0]]) != 1:
        return None
    value_clamp = match_producer(add.inputs[1 - offset[0]], "Clip")
    *lower_bound, limit = map(edit.get_const_scalar, gate_clamp.inputs[1:] or [None])
    if (
        value_clamp is None
        or limit is None
        or not 0 < limit < math.inf
        or get_input(gate_clamp) is get_input(value_clamp)
        or edit.list_inputs(gate_clamp)[1:] != [gate_clamp.inputs[-1]]
        or len(lower_bound) != (gate_clamp.op_type == "Clip")
        or list(map(edit.get_const_scalar, value_clamp.inputs[1:])) != [-limit, limit]
        or any(len(node.outputs[0].uses()) != 1 or node.outputs[0].is_graph_output() for node in (value_clamp, add))
    ):
        return None
    return ClampedGate(get_input(gate_clamp), get_input(value_clamp), limit, (gate_clamp, value_clamp, add))


def match_packed_gate(gate: ir.Value, value: ir.Value) -> PackedGate | None:
    """Match `gate` and `value` as the two halves of one tensor along a static last axis."""
    gate_part, value_part = match_slice(gate, -1), match_slice(value, -1)
    if gate_part is None or value_part is None or gate_part.tensor is not value_part.tensor:
        return None
    half_width = len(gate_part.indices)
    indices = range(2 * half_width)
    layouts: dict[tuple[range, range], _Layout] = {
        (indices[::2], indices[1::2]): "interleaved",
        (indices[:half_width], indices[half_width:]): "first",
        (indices[half_width:], indices[:half_width]): "second",
    }
    layout = layouts.get((gate_part.indices, value_part.indices))
    is_complete = edit.get_static_size(gate_part.tensor, -1) == len(indices)
    return PackedGate(gate_part.tensor, layout) if layout and is_complete else None
