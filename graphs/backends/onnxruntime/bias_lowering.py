"""Lower a quantized layer's bias to INT32, without which ONNX Runtime fuses neither QLinearConv nor QGemm.

MatMul(DQ(x), DQ(w)) + bias    ->    Reshape(Gemm(DQ(Reshape(x)), DQ(w), DQ(INT32 bias)))
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ... import edit
from ...edit import get_const_array, get_input, get_optional_input, match_producer
from ...layers import WeightedLayer, find_weighted_layers, reshape_along_axis

_MAX_QUANTIZED_BIAS = 2**30
"""Half of INT32's range. The other half is for the accumulator that the bias is added to."""


def quantize_biases(graph: ir.Graph) -> None:
    for layer in find_weighted_layers(graph).values():
        activation, weight = (match_producer(value, "DequantizeLinear") for value in (layer.input, layer.weight))
        if activation is None or weight is None or get_input(activation).dtype != ir.DataType.UINT8:
            continue
        bias_input, weights, scales = (
            layer.find_bias_input(),
            get_const_array(weight.inputs[0]),
            get_const_array(weight.inputs[1]),
        )
        input_scale, bias = (
            edit.get_const_scalar(activation.inputs[1]),
            get_const_array(get_optional_input(*bias_input)) if bias_input else None,
        )
        if bias_input is None or bias is None or weights is None or scales is None or input_scale is None:
            continue
        if layer.weight_index != 1 or scales.ndim != 1 or not (layer.is_conv or weights.ndim == 2):
            continue
        # Increase the scale of a channel whose weights are negligible relative to its bias, so that the bias fits
        # INT32.
        safe_scales = np.maximum(scales, np.abs(bias) / (input_scale * _MAX_QUANTIZED_BIAS)).astype(np.float32)
        if (safe_scales > scales).any():
            rescaled = np.rint(weights * reshape_along_axis(scales / safe_scales, layer.weight_axis, weights.ndim))
            edit.set_constant(weight, 0, rescaled.astype(weights.dtype))
            edit.set_constant(weight, 1, safe_scales)
        if layer.node.op_type == "MatMul":
            _convert_to_gemm(layer, activation, bias_input[0], weights.shape)
        op, bias_scales = edit.Tape(layer.node), safe_scales * np.float32(input_scale)
        quantized_bias = op.add_constant(np.rint(bias / bias_scales.astype(np.float64)).astype(np.int32))
        zero_points = np.zeros(len(scales), np.int32)
        layer.node.resize_inputs(3)
        layer.node.replace_input_with(
            2, op.DequantizeLinear(quantized_bias, bias_scales, zero_points, axis=0, dtype=edit.FLOAT)
        )


def _convert_to_gemm(layer: WeightedLayer, activation: ir.Node, add: ir.Node, weight_shape: tuple[int, ...]) -> None:
    """Convert the MatMul of `layer` to a Gemm in place. `add` is left without consumers."""
    node, quantized, (input_width, output_width) = layer.node, get_input(activation), weight_shape
    node.op_type, result = "Gemm", layer.output
    if edit.get_rank(layer.input) != 2:
        op = edit.Tape(node)
        rows = op.Reshape(quantized, np.array([-1, input_width]))
        node.replace_input_with(0, op.DequantizeLinear(rows, *activation.inputs[1:], dtype=edit.FLOAT))
        leading_sizes = op.Shape(quantized, end=-1, dtype=ir.DataType.INT64)
        leading_sizes.shape = layer.output.shape = None
        shape = op.Concat(leading_sizes, np.array([output_width]), axis=0)
        result = edit.Tape(node, after=True).Reshape(layer.output, shape, allowzero=1)
        result.shape = add.outputs[0].shape
    edit.replace_uses(add.outputs[0], result)
