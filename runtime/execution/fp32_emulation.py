"""Rewrite a graph in FP32, with each rounding to FP16 or BF16 as explicit Cast nodes.

ONNX Runtime's CPU kernels compute FP16 nodes in FP32 and skip the rounding between them, which hides overflow. Here the
graph is converted to FP32, and each tensor that was FP16 is cast down and up again:

    a:f16 = Mul(x, y)    ->    t = Mul(x, y);  a = Cast(Cast(t, FLOAT16), FLOAT)
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ..bundle.onnx_io import ArrayTensor, retype_attributes, to_contiguous
from ..formats import QUANTIZED_DTYPES

FLOAT = ir.DataType.FLOAT
HALF_DTYPES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
# These operators only move, select or negate values, so their outputs need no rounding.
EXACT_OPS = {
    *("Abs", "Clip", "Concat", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity", "Max"),
    *("MaxPool", "Min", "Neg", "Pad", "ReduceMax", "ReduceMin", "Relu", "Reshape", "Slice", "Split", "Squeeze"),
    *("TensorScatter", "Tile", "Transpose", "Unsqueeze", "Where"),
}


def emulate_in_fp32(model: ir.Model) -> ir.Model:
    """Return an FP32 copy of `model`, with a pair of Casts after each tensor that was FP16 or BF16."""
    model = model.clone()
    passes.InlinePass()(model)
    if any(value.dtype is None for node in model.graph.all_nodes() for value in node.outputs if value.uses()):
        passes.ShapeInferencePass(strict_mode=False)(model)
    for graph in list(model.graphs()):
        _convert_graph_to_fp32(graph)
    passes.RemoveUnusedNodesPass()(model)
    return model


def _convert_graph_to_fp32(graph: ir.Graph) -> None:
    for node in list(graph):
        if node.op_type == "DequantizeLinear" and _fold_weight(graph, node):
            continue
        for dtype in HALF_DTYPES:
            retype_attributes(node, dtype, FLOAT)
        for value in node.outputs:
            if (dtype := value.dtype) is not None and dtype in HALF_DTYPES:
                value.type = ir.TensorType(FLOAT)
                if node.op_type == "LogSoftmax":  # TensorRT computes Softmax and then Log, which can underflow.
                    node.op_type = "Softmax"
                    value = _insert_node_after(graph, _insert_cast_pair(graph, value, dtype), "Log", FLOAT)
                if node.op_type not in EXACT_OPS:
                    _insert_cast_pair(graph, value, dtype)
    for value in (*graph.inputs, *graph.initializers.values()):
        if value.const_value is not None and value.const_value.dtype in HALF_DTYPES and value.uses():
            value.const_value = ArrayTensor(to_contiguous(value.const_value.numpy(), np.float32))
            value.type = ir.TensorType(FLOAT)
        elif value.dtype in HALF_DTYPES and value.const_value is None:
            value.type = ir.TensorType(FLOAT)


def _insert_cast_pair(graph: ir.Graph, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    return _insert_node_after(graph, _insert_node_after(graph, value, "Cast", dtype, to=dtype), "Cast", FLOAT, to=FLOAT)


def _insert_node_after(
    graph: ir.Graph, value: ir.Value, op: str, dtype: ir.DataType, *extra_inputs: ir.Value, **attributes: int
) -> ir.Value:
    """Insert an `op` node between `value` and all its consumers, and return the node's output."""
    result = ir.val(f"{value.name}~", dtype, value.shape)
    value.replace_all_uses_with(result, replace_graph_outputs=True)
    producer = value.producer()
    assert producer is not None
    graph.insert_after(
        producer, ir.node(op, [value, *extra_inputs], attributes, outputs=[result], name=f"{result.name}{op}")
    )
    return result


def _fold_weight(graph: ir.Graph, node: ir.Node) -> bool:
    """Constant-fold a DequantizeLinear `node`, which ONNX Runtime would execute on every run. Return whether it was."""
    tensors = [value.const_value for value in node.inputs if value is not None]
    arrays = [tensor.numpy() for tensor in tensors if tensor is not None]
    output = node.outputs[0]
    if len(arrays) < len(tensors) or not any(
        arrays[0].dtype == candidate.dtype for candidate in QUANTIZED_DTYPES.values()
    ):
        return False
    if output.is_graph_output() or any(zero_point.astype(np.float32).any() for zero_point in arrays[2:]):
        return False
    axis, block_size = node.attributes.get_int("axis", 1), node.attributes.get_int("block_size", 0)
    consumer = next(iter(output.consumers())) if len(output.uses()) == 1 else None
    if (
        consumer
        and consumer.op_type == "Gather"
        and arrays[1].ndim == 1
        and axis == 0
        and (arrays[0].ndim, arrays[0].dtype) == (2, np.int8)
    ):
        return _dequantize_gathered_rows(graph, node, consumer, arrays[1])
    term_count = 2 if consumer and block_size and not axis and _remove_duplicated_input(consumer) else 1
    parts, weight = (np.split(array, term_count) if term_count > 1 else [array] for array in arrays[:2]), None
    for quantized, scale in zip(*parts, strict=True):
        weight = _dequantize_array(quantized, scale, axis, block_size, accumulator=weight)
    folded = ir.val(output.name, const_value=ArrayTensor(weight))
    output.replace_all_uses_with(folded)
    graph.remove(node, safe=True)
    graph.register_initializer(folded)
    return True


def _dequantize_array(
    quantized: np.ndarray, scale: np.ndarray, axis: int, block_size: int, accumulator: np.ndarray | None
) -> np.ndarray:
    """Return FP32 values rounded to the dtype of `scale`. Blocks are processed singly and added to `accumulator`."""
    factors = scale.astype(np.float32)
    if not block_size:
        shape = [-1 if scale.size > 1 and dim == axis % quantized.ndim else 1 for dim in range(quantized.ndim)]
        return to_contiguous((quantized.astype(np.float32) * factors.reshape(shape)).astype(scale.dtype), np.float32)
    weight = np.zeros(quantized.shape, np.float32) if accumulator is None else accumulator
    weight_view, quantized_view = np.moveaxis(weight, axis, 0), np.moveaxis(quantized, axis, 0)
    for index, factor in enumerate(np.moveaxis(factors, axis, 0)):
        rows = slice(index * block_size, (index + 1) * block_size)
        weight_view[rows] += (quantized_view[rows].astype(np.float32) * factor).astype(scale.dtype)
    return weight


def _dequantize_gathered_rows(graph: ir.Graph, table: ir.Node, gather: ir.Node, scales: np.ndarray) -> bool:
    """Keep an embedding table quantized, and dequantize only the rows that `gather` selects."""
    if gather.attributes.get_int("axis", 0):
        return False
    result, dtype = gather.outputs[0], ir.DataType.from_numpy(scales.dtype)
    factors = ir.val(f"{result.name}~scales", const_value=ArrayTensor(scales.astype(np.float32)[:, None]))
    graph.register_initializer(factors)
    scale_gather = ir.node("Gather", [factors, gather.inputs[1]], outputs=[ir.val(f"{result.name}~rows", FLOAT)])
    graph.insert_before(gather, scale_gather)
    gather.replace_input_with(0, table.inputs[0])
    graph.remove(table, safe=True)
    result.type = ir.TensorType(ir.DataType.INT8)
    scaled = _insert_node_after(
        graph, _insert_node_after(graph, result, "Cast", FLOAT, to=FLOAT), "Mul", FLOAT, scale_gather.outputs[0]
    )
    if dtype in HALF_DTYPES:
        _insert_cast_pair(graph, scaled, dtype)
    return True


def _remove_duplicated_input(matmul: ir.Node) -> bool:
    """Rewrite MatMul(Concat(x, x), [a; b]) for the weight a + b, which halves its memory. Return whether it matched."""
    doubled = matmul.inputs[0] if matmul.op_type == "MatMul" else None
    concat = doubled.producer() if doubled is not None else None
    if concat is None or concat.op_type != "Concat" or concat.attributes.get_int("axis") != -1:
        return False
    if is_duplicated := len(concat.inputs) == 2 and concat.inputs[0] is concat.inputs[1]:
        matmul.replace_input_with(0, concat.inputs[0])
    return is_duplicated
