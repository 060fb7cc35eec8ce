"""Lower weight-only quantization. ONNX Runtime would otherwise dequantize a whole tensor in every call."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ....runtime.formats import INT4
from ... import edit
from ...edit import get_const_array, get_input, get_optional_input, match_producer
from ...layers import find_weighted_layers

_INT8_ACCURACY_LEVEL = 4
"""MatMulNBits then quantizes each block of its input to INT8, which is its only fast path on a CPU."""


def write_matmul_nbits(graph: ir.Graph, quantizes_activations: bool) -> None:
    """MatMul(x, DequantizeLinear(INT4 blocks))  ->  MatMulNBits(x, packed weights, scales)"""
    for node, layer in find_weighted_layers(graph).items():
        dequantizer = match_producer(layer.weight, "DequantizeLinear")
        if dequantizer is None or layer.weight_index != 1 or node.op_type not in ("MatMul", "Gemm"):
            continue
        weights, scales = (get_const_array(value) for value in dequantizer.inputs[:2])
        block_size = dequantizer.attributes.get_int("block_size", 0)
        if weights is None or scales is None or weights.dtype != INT4.dtype or get_optional_input(dequantizer, 2):
            continue
        weights, scales = (np.moveaxis(array, layer.weight_axis, 0) for array in (weights, scales))
        if weights.ndim != 2 or weights.shape[1] != scales.shape[1] * block_size or not _is_unscaled(node):
            continue
        unsigned = np.ascontiguousarray(weights.astype(np.int8) - INT4.min_value).view(np.uint8)
        packed = (unsigned[:, ::2] | unsigned[:, 1::2] << 4).reshape(*scales.shape, -1)
        op = edit.Tape(node)
        result = op.add_contrib_node(
            "MatMulNBits",
            [layer.input, op.add_constant(packed), op.add_constant(np.ascontiguousarray(scales))],
            K=weights.shape[1],
            N=len(weights),
            bits=4,
            block_size=block_size,
            accuracy_level=_INT8_ACCURACY_LEVEL if quantizes_activations else 0,
        )
        result.shape = layer.output.shape
        edit.replace_uses(layer.output, op.Add(result, bias) if (bias := get_optional_input(node, 2)) else result)


def gather_before_dequantizing(graph: ir.Graph) -> None:
    """Dequantize only the rows of an embedding table, or the experts, that a call reads."""
    for gather in [node for node in graph if node.op_type == "Gather" and not node.attributes.get_int("axis", 0)]:
        dequantizer = match_producer(gather.inputs[0], "DequantizeLinear")
        if dequantizer is None or get_optional_input(dequantizer, 2):
            continue
        weights, scales = (get_const_array(value) for value in dequantizer.inputs[:2])
        if weights is None or scales is None:
            continue
        op, indices, axis = edit.Tape(gather), get_input(gather, 1), dequantizer.attributes.get_int("axis", 1)
        dtype = ir.DataType.from_numpy(scales.dtype)
        if weights.dtype == INT4.dtype and (block_size := dequantizer.attributes.get_int("block_size", 0)):
            inputs = [get_input(dequantizer), indices, get_input(dequantizer, 1)]
            result = op.add_contrib_node("GatherBlockQuantized", inputs, quantize_axis=axis, block_size=block_size)
            result.dtype = dtype
        elif scales.ndim == 0:
            result = op.DequantizeLinear(op.Gather(get_input(dequantizer), indices), scales, dtype=dtype)
        elif (weights.dtype, scales.ndim, axis) == (np.int8, 1, 0):
            row_scales = op.Gather(op.add_constant(scales.reshape(-1, *[1] * (weights.ndim - 1))), indices)
            result = op.Mul(op.Cast(op.Gather(get_input(dequantizer), indices), to=dtype), row_scales)
        else:
            continue
        result.shape = gather.outputs[0].shape
        edit.replace_uses(gather.outputs[0], result)


def _is_unscaled(node: ir.Node) -> bool:
    attributes = node.attributes
    return not attributes.get_int("transA", 0) and all(attributes.get_float(x, 1.0) == 1 for x in ("alpha", "beta"))
