"""Lower internal UINT8 values to INT32. TensorRT supports UINT8 only as graph I/O that is cast to or from float.

Cast(Transpose(x:u8), FLOAT)    ->    Cast(Transpose(Cast(Cast(x, FLOAT), INT32)), FLOAT)
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ..runtime.bundle.onnx_io import ArrayTensor, retype_attributes
from . import edit
from .edit import FLOAT, get_input, match_producer

_UINT8, _INT32 = ir.DataType.UINT8, ir.DataType.INT32
_WRAPAROUND_OPS = {"Add", "Sub", "Mul", "Neg", "Cast", "BitwiseNot"}
"""Operators whose result can exceed the UINT8 range and must still wrap modulo 256."""


def lower_uint8(model: ir.Model) -> None:
    graph = model.graph
    if any(node.op_type in ("QuantizeLinear", "DequantizeLinear") and _has_uint8_io(node) for node in graph):
        return  # UINT8 Q/DQ is rejected later with a specific error.
    uint8_values = [value for node in graph for value in node.outputs if value.dtype == _UINT8]
    outputs = [value.name for value in graph.outputs if value.dtype == _UINT8]
    for value in graph.initializers.values():
        if value.dtype == _UINT8 and (array := edit.get_const_array(value)) is not None:
            value.const_value, value.type = ArrayTensor(array.astype(np.int32)), ir.TensorType(_INT32)
    for value in uint8_values:
        node, value.type = value.producer(), ir.TensorType(_INT32)
        assert node is not None
        retype_attributes(node, _UINT8, _INT32)
        if node.op_type in _WRAPAROUND_OPS:
            edit.append_node(value, "Mod", np.int32(256))
    for value in (value for value in graph.inputs if value.dtype == _UINT8):
        if not all(
            node.op_type == "Cast" and node.outputs[0].dtype == FLOAT for node in edit.list_data_consumers(value)
        ):
            edit.append_node(edit.append_node(value, "Cast", to=FLOAT), "Cast", to=_INT32)
    for value in [value for value in graph.outputs if value.name in outputs]:
        op = edit.Tape(graph[-1], after=True)
        edit.replace_uses(value, op.Cast(op.Cast(value, to=FLOAT), to=_UINT8), exclude=value.consumers())


def find_float_source(output: ir.Value) -> ir.Value | None:
    """If `output` is a UINT8 cast of a float tensor, as for an image, return that float tensor."""
    source = output
    while node := match_producer(source, "Cast", "Mod", *edit.DATA_MOVEMENT_OPS):
        source = get_input(node)
    return source if output.dtype == _UINT8 and source.dtype == FLOAT and not match_producer(source, "Where") else None


def _has_uint8_io(node: ir.Node) -> bool:
    return any(value.dtype == _UINT8 for value in (*edit.list_inputs(node), *node.outputs))
