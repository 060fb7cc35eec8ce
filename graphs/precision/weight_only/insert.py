"""Write quantized weights into a copy of the graph, in the patterns that TensorRT fuses into a GEMM.

a layer:    MatMul(x, DQ(q, block scales))
two terms:  MatMul(Concat(x, x), DQ([q; q of the residual], block scales))
experts:    MatMul(x, Gather(DQ(q, block scales), indices))
at 8 bits:  MatMul(x, Gather(DQ(q, tensor scale), indices)) * Gather(row scales / tensor scale, indices)
embedding:  Gather(DQ(INT8 q, row scales), ids)
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from ....runtime.formats import INT8
from ... import edit
from ...edit import FLOAT, get_input, get_name
from ...layers import WeightedLayer
from ..quantizers.scales import round_scale_to_fp16
from ..transforms import folding
from .plan import LayerPlan, PointPlan

_MIN_TABLE_SIZE = 1 << 20
"""In elements. Quantizing a smaller table saves less than a megabyte."""


def write_weights(
    model: ir.Model, plans: Sequence[PointPlan], selected_names: Collection[str], two_term_names: Collection[str]
) -> None:
    """Quantize the layers in `selected_names`, and add a second term to those in `two_term_names`."""
    nodes = {get_name(node): node for node in model.graph}
    output_scales: dict[str | None, np.ndarray] = {}
    # A smoothing scale folds into the preceding layer, which must be written later.
    for point_plan in reversed(plans):
        layers = [(plan, WeightedLayer(nodes[get_name(plan.layer.node)], 1)) for plan in point_plan.layers]
        is_smoothed = point_plan.smoothing_scale is not None and any(
            layer.node.name in selected_names for _, layer in layers
        )
        for plan, layer in layers:
            if layer.node.name in selected_names:
                _write_layer(layer, plan, output_scales.get(layer.node.name), layer.node.name in two_term_names)
            elif is_smoothed and point_plan.smoothing_scale is not None:
                edit.set_constant(
                    layer.node, 1, layer.from_expert_weights(layer.get_expert_weights() * point_plan.smoothing_scale)
                )
        if is_smoothed and point_plan.fold_path and point_plan.smoothing_scale is not None:
            folding.fold_scale(point_plan.fold_path, nodes, 1 / point_plan.smoothing_scale, -1, 1)
            output_scales[point_plan.fold_path.layer] = 1 / point_plan.smoothing_scale


def find_embedding_gathers(graph: ir.Graph, excluded: Collection[str]) -> list[ir.Node]:
    """Return the Gather nodes that read rows of a large embedding table."""
    return [
        node
        for node in graph
        if node.op_type == "Gather"
        and node.name not in excluded
        and node.attributes.get_int("axis", 0) == 0
        and (table := edit.get_const_array(node.inputs[0])) is not None
        and (table.dtype, table.ndim) == (np.float32, 2)
        and table.size >= _MIN_TABLE_SIZE
    ]


def quantize_embedding(gather: ir.Node) -> None:
    table = edit.get_const_array(gather.inputs[0])
    assert table is not None
    scales = round_scale_to_fp16(np.maximum(table.max(1), -table.min(1)) / INT8.max_value)
    quantized = np.empty(table.shape, INT8.dtype)
    for start in range(0, len(table), chunk_rows := max(1, _MIN_TABLE_SIZE // table.shape[1])):
        quantized[start : start + chunk_rows] = INT8.quantize(
            table[start : start + chunk_rows] / scales[start : start + chunk_rows, None]
        )
    _insert_dequantize(gather, 0, quantized, scales, axis=0)


def _write_layer(layer: WeightedLayer, plan: LayerPlan, output_scale: np.ndarray | None, has_second_term: bool) -> None:
    node, op, (_, output_count, column_count) = layer.node, edit.Tape(layer.node), layer.get_expert_weights().shape
    terms = [plan.matrices, *([[plan.second_term]] if has_second_term and plan.second_term else [])]
    stacks = [
        np.stack([matrix.quantized_values for matrix in matrices])
        if layer.expert_gather
        else matrices[0].quantized_values[None]
        for matrices in terms
    ]
    quantized = np.concatenate(stacks, axis=2) if len(stacks) > 1 else stacks[0]
    scales = np.concatenate([np.stack([matrix.scales for matrix in matrices]) for matrices in terms], axis=2)
    scales = scales if output_scale is None else scales * output_scale[:, None]
    if layer.expert_gather and quantized.dtype.itemsize * 8 == ir.DataType.from_numpy(quantized.dtype).bitwidth:
        _write_row_scales(layer, quantized, scales[..., 0])
        return
    x = layer.input
    if padding := quantized.shape[2] // len(terms) - column_count:
        x = op.Pad(x, np.array([0, padding]), np.float32(0), np.array([-1]))
    x = op.Concat(x, x, axis=-1) if len(terms) > 1 else x
    for value in (added.outputs[0] for added in op.nodes):
        value.shape = None
    node.replace_input_with(0, x)
    if output_count % 2:  # Two values are packed per byte, and TensorRT does not fuse a row of odd length.
        quantized, scales = (np.concatenate([array, array[:, -1:]], axis=1) for array in (quantized, scales))
        _drop_last_output(layer, output_count)
    axis = (layer.get_weights().ndim - 2) if layer.weight_axis else 1
    stored = (
        np.ascontiguousarray(layer.from_expert_weights(quantized)),
        round_scale_to_fp16(layer.from_expert_weights(scales)),
    )
    consumer, index = (layer.expert_gather, 0) if layer.expert_gather else (node, 1)
    _insert_dequantize(consumer, index, *stored, axis=axis, block_size=quantized.shape[2] // scales.shape[2])
    layer.weight.shape = None


def _write_row_scales(layer: WeightedLayer, quantized: np.ndarray, scales: np.ndarray) -> None:
    """TensorRT gathers 8-bit experts only with a per-tensor scale, so apply the per-row factors after the GEMM."""
    gather = layer.expert_gather
    assert gather is not None
    tensor_scale = round_scale_to_fp16(np.median(scales), bits=1)
    _insert_dequantize(gather, 0, np.ascontiguousarray(layer.from_expert_weights(quantized)), tensor_scale)
    op = edit.Tape(layer.node)
    edit.append_node(
        layer.output, "Mul", op.Gather(op.add_constant((scales / tensor_scale)[:, None, :]), get_input(gather, 1))
    )


def _drop_last_output(layer: WeightedLayer, output_count: int) -> None:
    if (bias := edit.get_const_array(edit.get_optional_input(layer.node, 2))) is not None:
        edit.set_constant(layer.node, 2, np.append(np.broadcast_to(bias, output_count), np.float32(0)))
    sliced = edit.append_node(layer.output, "Slice", *(np.array([number]) for number in (0, output_count, -1)))
    sliced.shape, layer.output.shape = layer.output.shape, None


def _insert_dequantize(
    consumer: ir.Node, index: int, quantized: np.ndarray, scales: np.ndarray, **attributes: int
) -> None:
    edit.set_constant(consumer, index, quantized)
    values = edit.Tape(consumer).DequantizeLinear(get_input(consumer, index), scales, dtype=FLOAT, **attributes)
    consumer.replace_input_with(index, values)
