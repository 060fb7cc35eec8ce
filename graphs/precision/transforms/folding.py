"""Fold a per-channel scale into a tensor's producers, where that is exact, so that it needs no Mul.

The scale propagates up through ReLU, pooling, a bias, a gate's linear branch and an attention's values, into the
weights of a layer or a norm:

    Relu(Conv(x, w, b)) * scale    ->    Relu(Conv(x, w * scale, b * scale))
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ... import edit
from ...fusion.attention import Attention
from ...layers import WeightedLayer, reshape_along_axis
from ..measurements import InsertionPoint

_COMMUTING_OPS = {"Relu", "LeakyRelu", "PRelu", "Identity"}
_SPATIAL_COMMUTING_OPS = {"MaxPool", "AveragePool", "GlobalAveragePool"}


@dataclass
class FoldPath:
    """Refers to nodes and tensors by name, so that it is valid for every clone of the graph."""

    values: list[str] = field(default_factory=list)
    """The tensors that the scale will multiply."""
    constants: list[tuple[str, int, bool]] = field(default_factory=list)
    """Node name, input index, and whether that constant broadcasts against the tensor (otherwise it is 1-D)."""
    layer: str | None = None


def find_fold_path(
    point: InsertionPoint, layers: dict[ir.Node, WeightedLayer], bias_free_attentions: Sequence[Attention]
) -> FoldPath | None:
    if point.value.is_graph_output() or set(edit.list_data_consumers(point.value)) != set(point.nodes):
        return None
    for attention in bias_free_attentions:
        if attention.output.input is point.value:
            values = [point.value, attention.context.outputs[0], attention.value.layer.output]
            return FoldPath(list(map(edit.get_name, values)), [], edit.get_name(attention.value.layer.node))
    first_layer = point.layers[0]
    channel_count = (
        first_layer.groups * first_layer.get_weight_matrix().shape[2] // math.prod(first_layer.get_weights().shape[2:])
    )
    return _trace_fold_path(point.value, first_layer.channel_axis, channel_count, layers)


def fold_scale(fold_path: FoldPath, nodes: dict[str, ir.Node], scale: np.ndarray, axis: int, rank: int) -> None:
    for name, index, broadcasts in fold_path.constants:
        array = edit.get_const_array(nodes[name].inputs[index])
        edit.set_constant(nodes[name], index, array * (reshape_along_axis(scale, axis, rank) if broadcasts else scale))
    if fold_path.layer:
        WeightedLayer(nodes[fold_path.layer], 1).scale_outputs(scale)


def _trace_fold_path(
    value: ir.Value, axis: int, channel_count: int, layers: dict[ir.Node, WeightedLayer]
) -> FoldPath | None:
    node = value.producer()
    if node is None or value.shape is None or value.shape[axis] != channel_count:
        return None
    name, value_names = edit.get_name(node), [edit.get_name(value)]

    def trace_input(index: int) -> FoldPath | None:
        input_value = edit.get_input(node, index)
        same_layout = edit.get_rank(input_value) == edit.get_rank(value) or (axis == -1 and node.op_type == "Reshape")
        has_single_use = edit.get_sole_consumer(input_value) and node.inputs.count(input_value) == 1
        fold_path = (
            _trace_fold_path(input_value, axis, channel_count, layers) if same_layout and has_single_use else None
        )
        return fold_path and FoldPath(value_names + fold_path.values, fold_path.constants, fold_path.layer)

    if layer := layers.get(node):
        return FoldPath(value_names, [], name) if layer.is_rewritable and layer.channel_axis == axis else None
    if node.op_type in _COMMUTING_OPS or node.op_type in (_SPATIAL_COMMUTING_OPS if axis == 1 else {"Reshape"}):
        return trace_input(0)
    if node.op_type == "LayerNormalization" and axis == -1:
        parameters = [edit.get_const_array(item) for item in edit.list_inputs(node)[1:]]
        if all(array is not None and array.shape == (channel_count,) for array in parameters):
            return FoldPath(value_names, [(name, index + 1, False) for index in range(len(parameters))])
    constant = edit.find_constant_input(node) if node.op_type in ("Mul", "Add") else None
    if node.op_type == "Mul":
        return FoldPath(value_names, [(name, constant[0], True)]) if constant else trace_input(1) or trace_input(0)
    if constant and (fold_path := trace_input(1 - constant[0])):
        return FoldPath(fold_path.values, [*fold_path.constants, (name, constant[0], True)], fold_path.layer)
    return None
