"""Check TensorRT's Q/DQ rules. Its parser silently accepts a wrong axis and UINT8, and its other errors are terse."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ..runtime.errors import InputError
from . import edit
from .edit import get_input, get_optional_input, match_producer
from .layers import WeightedLayer, find_weighted_layers

_REQUANTIZE_HINT = "Quantize symmetrically to INT8, or give the FP32 model to `actforge deploy --precision int8`."
_INTEGER_OPS = {"QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger", "DynamicQuantizeLinear"}


def find_violations(model: ir.Model) -> list[str]:
    """Return one message, with a suggested fix, for each rule that a node violates."""
    input_dependent = edit.find_input_dependent_values(model.graph)
    node_messages = [
        (node, message) for node in model.graph.all_nodes() for message in _iter_node_violations(node, input_dependent)
    ]
    for layer in find_weighted_layers(model.graph).values():
        node_messages += _iter_axis_violations(layer)
    return [
        f"node {node.name or node.outputs[0].name!r} ({node.op_type}): {message}" for node, message in node_messages
    ]


def enforce_rules(model: ir.Model, origin: object) -> None:
    if messages := find_violations(model):
        raise InputError(f"{origin} breaks TensorRT's rules for INT8:\n  " + "\n  ".join(messages[:8]))


def _get_constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _get_quantized_dtype(node: ir.Node) -> ir.DataType | None:
    for value in (get_optional_input(node, 2), node.inputs[0] if node.op_type == "DequantizeLinear" else None):
        if value is not None and (
            dtype := value.dtype or getattr(ir.convenience.get_const_tensor(value), "dtype", None)
        ):
            return dtype
    if node.op_type == "QuantizeLinear" and get_optional_input(node, 2) is None:
        return ir.DataType(node.attributes.get_int("output_dtype", 0) or ir.DataType.UINT8)
    return None


def _iter_node_violations(node: ir.Node, input_dependent: set[ir.Value]) -> Iterator[str]:
    if node.op_type in _INTEGER_OPS:
        yield f"TensorRT takes INT8 as QuantizeLinear and DequantizeLinear around float operators. {_REQUANTIZE_HINT}"
    if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
        return
    dtype, scale, zero_point = (
        _get_quantized_dtype(node),
        _get_constant(get_optional_input(node, 1)),
        _get_constant(get_optional_input(node, 2)),
    )
    if dtype == ir.DataType.INT32:
        yield "it dequantizes INT32, as for a bias. TensorRT requires a float bias; remove its DequantizeLinear."
    elif dtype and dtype in (ir.DataType.UINT8, ir.DataType.UINT16, ir.DataType.INT16, ir.DataType.UINT4):
        yield f"its values are {dtype.name}, which TensorRT does not support. {_REQUANTIZE_HINT}"
    elif zero_point is not None and zero_point.astype(np.float32).any():
        yield f"its zero point is not 0, and TensorRT has no asymmetric quantization. {_REQUANTIZE_HINT}"
    if scale is not None and not np.all((scale > 0) & np.isfinite(scale)):
        yield "a scale is not a positive, finite number. Give a channel of zeros any positive scale."
    if dtype == ir.DataType.INT8 and node.inputs[1] in input_dependent:
        yield f"its scale is computed at run time, and TensorRT needs a constant. {_REQUANTIZE_HINT}"
    elif dtype == ir.DataType.INT8 and node.inputs[0] in input_dependent and scale is not None and scale.size > 1:
        yield "it has a scale for each channel of an activation. TensorRT takes one scale for the whole tensor."


def _iter_axis_violations(layer: WeightedLayer) -> Iterator[tuple[ir.Node, str]]:
    transpose = match_producer(layer.weight, "Transpose")
    node = match_producer(get_input(transpose) if transpose else layer.weight, "DequantizeLinear")
    if node is None or layer.node.op_type == "Einsum" or node.attributes.get_int("block_size", 0):
        return
    quantizer = match_producer(node.inputs[0], "QuantizeLinear")
    weight, scale = _get_constant((quantizer or node).inputs[0]), _get_constant(get_optional_input(node, 1))
    if weight is None or scale is None or scale.size == 1:
        return
    expected_axis = layer.weight_axis % weight.ndim
    if transpose:
        expected_axis = transpose.attributes.get_ints("perm", range(weight.ndim)[::-1])[expected_axis]
    if (axis := node.attributes.get_int("axis", 1) % weight.ndim) != expected_axis:
        yield (
            node,
            f"its scales are on axis {axis}. Quantize this {layer.node.op_type}'s weight along axis {expected_axis}.",
        )
