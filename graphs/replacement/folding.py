"""Find the constants that absorb a per-channel scale and shift before an activation, and after it.

    layer2(a * f(b * layer1(x) + c) + d)    ->    layer2'(f(layer1'(x)))

A fold holds nodes, and reads their constants only when it is applied, so folds into the same layer can be applied in
any order. Each axis is counted from the end.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from .. import edit
from ..edit import get_const_array, get_input, get_optional_input, get_rank, get_static_size
from ..layers import WeightedLayer, reshape_along_axis
from ..recognition.slices import match_slice

_Layers = Mapping[ir.Node, WeightedLayer]
_SPATIAL_OPS = {"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"}
"""With a positive scale, each commutes with scaling axis 1."""


@dataclass(frozen=True)
class InputFold:
    """The layer, norm or constant Mul that produces an activation's input, and any bias Add after it."""

    producer: ir.Node
    bias_add: ir.Node | None
    axis: int
    channels: slice
    width: int
    """The activation reads `channels` of the producer's `width`: half of them, in a packed gate."""

    @property
    def can_shift(self) -> bool:
        """Whether a shift needs no new node."""
        return self.bias_add is not None or self.producer.op_type not in ("MatMul", "Mul")

    def apply(self, scale: np.ndarray, shift: np.ndarray) -> None:
        node, (full_scale, full_shift) = self.producer, np.array([[1], [0]], np.float32).repeat(self.width, 1)
        full_scale[self.channels], full_shift[self.channels] = scale, shift
        broadcast_scale, broadcast_shift = (reshape_along_axis(x, 0, -self.axis) for x in (full_scale, full_shift))
        if node.op_type == "Mul":
            _transform_constant(node, broadcast_scale)
        elif node.op_type.endswith("Normalization"):
            for index in range(1, min(len(node.inputs), 3)):
                _transform_constant(node, full_scale, index=index)
        else:
            WeightedLayer(node, 1).scale_outputs(full_scale)
        if self.bias_add:
            _transform_constant(self.bias_add, broadcast_scale, broadcast_shift)
        elif shift.any() and self.can_shift:
            bias = get_const_array(get_optional_input(node, 2))
            edit.set_constant(node, 2, full_shift if bias is None else bias + full_shift)
        elif shift.any():
            edit.append_node(node.outputs[0], "Add", broadcast_shift)


@dataclass
class OutputFold:
    """The layers that read an activation's output, through operators that are linear in each of its channels."""

    layers: list[tuple[WeightedLayer, int]] = field(default_factory=list)
    """Each layer, and its input channel that receives the activation's first channel."""
    can_shift: bool = True
    """Whether each layer has a bias that a shift of the output changes by a constant."""

    def apply(self, scale: np.ndarray, shift: np.ndarray) -> None:
        for layer, start in self.layers:
            weights = layer.get_weight_matrix()
            channel_count = layer.groups * weights.shape[2] // int(np.prod(layer.get_weights().shape[2:]))
            full_scale, full_shift = np.array([[1], [0]], np.float32).repeat(channel_count, 1)
            full_scale[start : start + len(scale)], full_shift[start : start + len(scale)] = scale, shift
            if shift.any():
                layer.add_bias(np.einsum("gok,gk->go", weights, layer.expand_to_columns(full_shift)).ravel())
            scaled_weights = weights * layer.expand_to_columns(full_scale)[:, None]
            edit.set_constant(layer.node, 1, np.ascontiguousarray(layer.from_weight_matrix(scaled_weights)))


def find_input_fold(x: ir.Value, consumers: Collection[ir.Node], axis: int, layers: _Layers) -> InputFold | None:
    """Return None if `x` is read by a node outside `consumers`, or if no constant produces it."""
    if x.is_graph_output() or not set(edit.list_data_consumers(x)) <= set(consumers):
        return None
    width, bias_add = get_static_size(x, axis), None
    channels = slice(0, width)
    while width and (node := x.producer()):
        if layer := layers.get(node):
            is_match = layer.is_rewritable and _get_layer_axis(layer, x) == axis
            return InputFold(node, bias_add, axis, channels, width) if is_match else None
        if _has_channel_parameters(node, axis, width):
            return InputFold(node, bias_add, axis, channels, width)
        if node.op_type == "Add" and bias_add is None and (constant := edit.find_constant_input(node)):
            bias_add, x = node, get_input(node, 1 - constant[0])
        elif node.op_type in edit.RESHAPE_OPS and axis == -1 and bias_add is None:
            x = get_input(node)
        elif bias_add is None and channels == slice(0, width) and (part := match_slice(x, axis)):
            channels, x = slice(part.indices.start, part.indices.stop, part.indices.step), part.tensor
            width = get_static_size(x, axis)
            if _are_consumers_disjoint(x, axis):
                continue
            return None
        else:
            return None
        if not edit.get_sole_consumer(x) or get_static_size(x, axis) != width:
            return None
    return None


def find_output_fold(y: ir.Value, axis: int, layers: _Layers) -> OutputFold | None:
    """Return None unless each path from `y` ends in a layer, and no node lies on two paths."""
    fold, queue, visited = OutputFold(), [(y, axis, 0)], set[ir.Node]()
    for value, axis, start in queue:
        if value.is_graph_output():
            return None
        for node, index in value.uses():
            if node.op_type in ("Shape", "Size"):
                continue
            if node in visited or node.graph is not y.graph:
                return None
            visited.add(node)
            if layer := layers.get(node):
                if index or not layer.is_rewritable or _get_layer_axis(layer, value) != axis:
                    return None
                fold.layers.append((layer, start))
                fold.can_shift &= (
                    bool(layer.find_bias_input()) and not layer.is_padded and node.op_type != "ConvTranspose"
                )
            elif step := _trace_channels(node, index, axis):
                queue.append((node.outputs[0], step[0], start + step[1]))
                fold.can_shift &= node.op_type not in ("Mul", "Pad", "AveragePool", "Resize")
            else:
                return None
    return fold


def _trace_channels(node: ir.Node, index: int, axis: int) -> tuple[int, int] | None:
    """If scaling a channel of input `index` scales one output channel, return the output's axis and their offset."""
    x, y = get_input(node, index), node.outputs[0]
    rank, output_rank, size = get_rank(x), get_rank(y), get_static_size(x, axis)
    if rank is None or output_rank is None or node.domain != "" or any(value.uses() for value in node.outputs[1:]):
        return None
    if node.op_type == "Concat" and node.attributes.get_int("axis", 0) % rank == axis % rank:
        sizes = [get_static_size(value, axis) for value in edit.list_inputs(node)[:index]]
        return None if None in sizes else (axis, sum(filter(None, sizes)))
    output_axis = None
    if node.op_type in ("Mul", "Identity"):
        output_axis = axis
    elif index:
        return None
    elif node.op_type == "Transpose":
        output_axis = list(node.attributes.get_ints("perm", range(rank)[::-1])).index(axis % rank) - rank
    elif node.op_type in edit.RESHAPE_OPS and x.shape is not None:
        output_axis = -1 if all(dim == 1 for dim in x.shape[axis % rank + 1 :]) else None
    elif axis % rank == 1 and _is_spatial_op(node, rank):
        output_axis = 1 - output_rank
    return (output_axis, 0) if output_axis and get_static_size(y, output_axis) == size else None


def _is_spatial_op(node: ir.Node, rank: int) -> bool:
    """Whether `node` pools, pads with zeros or resizes each channel of an image separately."""
    parameter = get_const_array(get_optional_input(node, 1))
    if node.op_type == "ReduceMean":
        return parameter is not None and bool((parameter % rank > 1).all())
    if node.op_type == "Pad":
        fill = get_optional_input(node, 2)
        is_zero_fill = (fill is None or edit.get_const_scalar(fill) == 0) and get_optional_input(node, 3) is None
        return is_zero_fill and parameter is not None and not parameter[[1, rank + 1]].any()
    if node.op_type == "Resize":
        return node.attributes.get_float("extrapolation_value", 0.0) == 0
    return node.op_type in _SPATIAL_OPS


def _has_channel_parameters(node: ir.Node, axis: int, width: int) -> bool:
    """Whether `node` ends by multiplying each channel by a constant."""
    if node.op_type == "Mul":
        return edit.find_constant_input(node) is not None
    norm_axes = {"LayerNormalization": -1} | dict.fromkeys(
        ("BatchNormalization", "InstanceNormalization"), 1 - (get_rank(node.outputs[0]) or 0)
    )
    parameters = map(get_const_array, edit.list_inputs(node)[1:3])
    return norm_axes.get(node.op_type) == axis and all(x is not None and x.shape == (width,) for x in parameters)


def _are_consumers_disjoint(value: ir.Value, axis: int) -> bool:
    """Whether each consumer of `value` selects different channels of it."""
    parts = [match_slice(part, axis) for node in edit.list_data_consumers(value) for part in node.outputs]
    channels = [channel for part in parts if part for channel in part.indices]
    return not value.is_graph_output() and None not in parts and len(channels) == len(set(channels))


def _get_layer_axis(layer: WeightedLayer, value: ir.Value) -> int:
    return 1 - (get_rank(value) or 0) if layer.is_conv else -1


def _transform_constant(
    node: ir.Node, scale: np.ndarray, shift: np.ndarray | float = 0, index: int | None = None
) -> None:
    """Scale and shift the node's constant input, or its input `index`."""
    constant_input = edit.find_constant_input(node) if index is None else (index, get_const_array(node.inputs[index]))
    assert constant_input is not None and constant_input[1] is not None
    edit.set_constant(node, constant_input[0], (constant_input[1] * scale + shift).astype(np.float32))
