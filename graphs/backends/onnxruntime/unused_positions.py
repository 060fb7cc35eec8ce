"""Skip the positions that a classifier never reads. That removes most of a transformer's last block.

Gather(f(x), 0, axis=1)    ->    Gather(f(Slice(x, 0, 1, axis=1)), 0, axis=1), where f is position-wise
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ... import edit
from ...edit import get_const_array, get_input
from ...fusion.layout import is_positionwise
from ...layers import find_weighted_layers


def skip_unused_positions(graph: ir.Graph) -> None:
    for gather in [node for node in graph if node.op_type == "Gather" and node.attributes.get_int("axis", 0) == 1]:
        index = get_const_array(gather.inputs[1])
        if index is not None and index.ndim == 0 and edit.get_rank(get_input(gather)) == 3:
            _slice_before_region(graph, gather, int(index))


def _slice_before_region(graph: ir.Graph, gather: ir.Node, index: int) -> None:
    layers, input_dependent, shape = (
        find_weighted_layers(graph),
        edit.find_input_dependent_values(graph),
        get_input(gather).shape,
    )
    if shape is None or shape.has_unknown_dim():
        return
    region = {gather: None}
    for node in reversed(graph):
        result, activations = node.outputs[0], [x for x in edit.list_inputs(node) if x in input_dependent]
        is_internal = result.uses() and not result.is_graph_output() and all(x in region for x in result.consumers())
        has_positions = all(x.shape is not None and x.shape[:2] == shape[:2] for x in (result, *activations))
        if (
            is_internal
            and has_positions
            and activations
            and node.op_type != "Reshape"
            and is_positionwise(node, activations, layers)
        ):
            region[node] = None
    if region.keys().isdisjoint(layers):
        return
    bounds = [np.array([value]) for value in (index, index + 1 or np.iinfo(np.int64).max, 1)]
    slices = dict[ir.Value, ir.Value]()
    for node in reversed(list(region)[1:]):
        for position, x in enumerate(node.inputs):
            if x is not None and x in input_dependent and x.producer() not in region:
                if x not in slices:
                    slices[x] = edit.Tape(node).Slice(x, *bounds)
                    slices[x].shape = _get_single_position_shape(x)
                node.replace_input_with(position, slices[x])
        node.outputs[0].shape = _get_single_position_shape(node.outputs[0])
    edit.set_constant(gather, 1, np.int64(0))


def _get_single_position_shape(value: ir.Value) -> ir.Shape:
    assert value.shape is not None
    return ir.Shape([value.shape[0], 1, *value.shape[2:]])
