"""Decompose activations so that TensorRT-RTX fuses them into the epilogue of the preceding FP16 layer.

It does not fuse comparisons, and its PRelu, Selu, Softplus, Mish and Sign implementations each contain one:

    PRelu(x, s)    ->    Relu(x) + Min(x, 0) * s
    Selu(x)        ->    Elu(x, alpha) * gamma
    Softplus(x)    ->    Max(Log(1 + Exp(Min(x, 20))), x), in FP32
    Mish(x)        ->    x * Tanh(Log(1 + Exp(Min(x, 20)))), in FP32
    Sign(x)        ->    Clip(x * 2^100, -1, 1), in FP32
    Where(a <= t, v, x)    ->    x * s + (s - 1) * -v, with s = Clip((a - t) * 2^100, 0, 1), in FP32

It also runs a squeeze-and-excitation block's FP16 HardSwish and mean as two kernels, but an FP32 one as one:

    Mean(HardSwish(x))    ->    Mean(Cast(HardSwish(Cast(x, FP32)), FP16))
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...runtime.formats import FP16
from .. import cleanup, edit
from ..edit import FLOAT, HALF, get_input, match_producer
from ..layers import WeightedLayer, find_weighted_layers

_SOFTPLUS_THRESHOLD = 20.0
"""Above this input, softplus(x) equals x in FP32. The exponential is still far from overflow."""
_SELU_ALPHA, _SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875
"""ONNX's defaults."""
_STEP_SLOPE = 2.0**100
"""It takes any nonzero difference of FP16 values beyond 1, and none beyond the FP32 range."""


def fuse_activations(model: ir.Model) -> None:
    layers, changed = find_weighted_layers(model.graph), False
    for node in list(model.graph):
        is_unfused = _has_comparison(node) or _is_pooled_hardswish(node)
        if is_unfused and _is_fp16_layer_output(get_input(node, 2 * (node.op_type == "Where")), layers):
            edit.replace_uses(node.outputs[0], _decompose_activation(node))
            changed = True
    if changed:
        cleanup.finalize_graph(model)


def _has_comparison(node: ir.Node) -> bool:
    if node.op_type != "Where":
        return node.op_type in ("PRelu", "Selu", "Softplus", "Mish", "Sign")
    comparison = match_producer(node.inputs[0], "LessOrEqual")
    if comparison is None or node.outputs[0].dtype != FLOAT:
        return False
    magnitude = match_producer(comparison.inputs[0], "Abs")
    constants = [edit.get_const_scalar(item.inputs[1]) for item in (comparison, node)]
    return get_input(magnitude or comparison) is node.inputs[2] and all(
        x is not None and np.isfinite(x) for x in constants
    )


def _is_pooled_hardswish(node: ir.Node) -> bool:
    """Whether `node` is an FP16 HardSwish that is read by a mean and by another node."""
    if node.op_type != "HardSwish" or node.outputs[0].dtype != HALF:
        return False
    op_types = [consumer.op_type for consumer in edit.list_data_consumers(node.outputs[0])]
    return len(op_types) > 1 and not {"ReduceMean", "GlobalAveragePool"}.isdisjoint(op_types)


def _is_fp16_layer_output(x: ir.Value, layers: dict[ir.Node, WeightedLayer]) -> bool:
    """Whether `x` is the output of an FP16 layer, after any bias and the first nodes of a catalog subgraph."""
    while node := match_producer(x, "Abs", "Add", "Cast", "Mul", "Neg"):
        if len(variables := [value for value in edit.list_inputs(node) if value.const_value is None]) != 1:
            return False
        x = variables[0]
    producer = x.producer()
    return producer in layers and layers[producer].precision == FP16.name


def _decompose_activation(node: ir.Node) -> ir.Value:
    op, x = edit.Tape(node), get_input(node)
    dtype = node.outputs[0].dtype or HALF
    if node.op_type == "PRelu":
        return op.Add(op.Relu(x), op.Mul(op.Min(x, np.zeros((), dtype.numpy())), get_input(node, 1)))
    if node.op_type == "Selu":
        alpha, gamma = node.attributes.get_float("alpha", _SELU_ALPHA), node.attributes.get_float("gamma", _SELU_GAMMA)
        return op.Mul(op.Elu(x, alpha=alpha), np.array(gamma, dtype.numpy()))
    if node.op_type == "Where":
        return _decompose_threshold(op, node)
    x_fp32 = x if dtype == FLOAT else op.Cast(x, to=FLOAT)
    if node.op_type == "HardSwish":
        result = op.HardSwish(x_fp32)
    elif node.op_type == "Sign":
        result = op.Clip(op.Mul(x_fp32, _STEP_SLOPE), -1.0, 1.0)
    else:
        softplus = op.Log(op.Add(op.Exp(op.Min(x_fp32, _SOFTPLUS_THRESHOLD)), 1.0))
        result = op.Max(softplus, x_fp32) if node.op_type == "Softplus" else op.Mul(x_fp32, op.Tanh(softplus))
    return result if dtype == FLOAT else op.Cast(result, to=dtype)


def _decompose_threshold(op: edit.Tape, where: ir.Node) -> ir.Value:
    comparison, value = get_input(where).producer(), edit.get_const_scalar(where.inputs[1])
    assert comparison is not None and value is not None
    step = op.Clip(op.Mul(op.Sub(*edit.list_inputs(comparison)), _STEP_SLOPE), 0.0, 1.0)
    result = op.Mul(get_input(where, 2), step)
    return op.Add(result, op.Mul(op.Sub(step, 1.0), -value)) if value else result
