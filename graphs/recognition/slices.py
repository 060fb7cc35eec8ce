"""Locate one part of a packed tensor, such as the gate in a fused gate and up projection."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from .. import edit
from ..edit import get_static_size


class TensorSlice(NamedTuple):
    tensor: ir.Value
    indices: range
    """Its length is less than the size of the sliced axis of `tensor`, and its step is positive."""


def match_slice(value: ir.Value, axis: int) -> TensorSlice | None:
    """Match `value` as a constant Split or Slice along only `axis`, which is counted from the end and is static."""
    if (node := edit.match_producer(value, "Split", "Slice")) is None:
        return None
    tensor, *parameters = edit.list_inputs(node)
    width, size = get_static_size(tensor, axis), get_static_size(value, axis)
    if width is None or size is None or size == width or any(item.const_value is None for item in parameters):
        return None
    # The size of `axis` changes, so a node with a single axis has that one.
    if node.op_type == "Split":
        sizes = [get_static_size(part, axis) for part in node.outputs[: value.index()]]
        start = sum(filter(None, sizes))
        return None if None in sizes else TensorSlice(tensor, range(start, start + size))
    start, step_input = edit.get_const_scalar(parameters[0]), edit.get_optional_input(node, 4)
    step = 1 if step_input is None else edit.get_const_scalar(step_input)
    if start is None or step is None or step < 1:
        return None
    return TensorSlice(tensor, range(width)[int(start) :: int(step)][:size])
