"""Split a detector before its non-maximum suppression, which TensorRT-RTX has no kernel for.

NMS(boxes[scores > t], scores[scores > t])    ->    engine: boxes, scores;  CPU: the comparison and all that follows
"""

from __future__ import annotations

import onnx_ir as ir

from . import cleanup, edit
from .cache.markers import find_dependent_values
from .layers import find_weighted_layers

_SHAPE_OPS = ("Shape", "Size")


def find_layers_and_ancestors(graph: ir.Graph) -> set[ir.Node]:
    """Return the weighted layers' nodes and all their ancestors."""
    nodes = {layer.node for layer in find_weighted_layers(graph).values()}
    for node in reversed(graph):
        if node in nodes:
            nodes.update(node.predecessors())
    return nodes


def split_postprocessing(model: ir.Model) -> ir.Model:
    """Extract the subgraph that starts at the first discrete selection with no weighted layer downstream.

    The inputs of that subgraph become the outputs of `model`. They vary continuously with rounding error, so they can
    be validated numerically.
    """
    graph = model.graph
    data_dependent, layer_nodes = (
        find_dependent_values(graph, list(graph.inputs), through_shapes=False),
        find_layers_and_ancestors(graph),
    )
    selection_nodes = [
        node for node in graph if node not in layer_nodes and _is_discrete_selection(node, data_dependent)
    ]
    postprocessed = find_dependent_values(graph, [value for node in selection_nodes for value in node.outputs])
    boundary = _find_boundary_values(graph, postprocessed, data_dependent)
    for value in boundary:
        if value.is_graph_input() or value.is_graph_output():  # No value may be both an input and an output.
            boundary[boundary.index(value)] = _insert_identity(value)
    output_names = {value.name for value in graph.outputs}
    for index, value in enumerate(boundary):
        value.name = f"candidates_{index}" + "_" * (f"candidates_{index}" in output_names)
    inputs, outputs = ([edit.get_name(value) for value in values] for values in (boundary, graph.outputs))
    postprocessing = ir.Model(ir.convenience.extract(graph, inputs, outputs), ir_version=model.ir_version)
    postprocessing.opset_imports.update(model.opset_imports)
    graph.outputs.clear()
    graph.outputs.extend(boundary)
    cleanup.finalize_graph(model)
    return postprocessing


def _is_discrete_selection(node: ir.Node, data_dependent: set[ir.Value]) -> bool:
    reads_floats = any(value in data_dependent and value.dtype == edit.FLOAT for value in edit.list_inputs(node))
    return (
        reads_floats and node.op_type not in _SHAPE_OPS and any(y.dtype not in (edit.FLOAT, None) for y in node.outputs)
    )


def _find_boundary_values(
    graph: ir.Graph, postprocessed: set[ir.Value], data_dependent: set[ir.Value]
) -> list[ir.Value]:
    """Return the input-dependent values and shapes that postprocessing reads. It recomputes constants (anchors)."""
    stack, boundary = list(graph.outputs)[::-1], dict[ir.Value, None]()
    visited = set(stack)
    while stack:
        node = (value := stack.pop()).producer()
        if value not in postprocessed and (value in data_dependent or (node and node.op_type in _SHAPE_OPS)):
            boundary[value] = None
        elif node:
            unvisited = [x for x in dict.fromkeys(edit.list_inputs(node)) if x not in visited]
            visited.update(unvisited)
            stack += unvisited[::-1]
    return list(boundary)


def _insert_identity(value: ir.Value) -> ir.Value:
    """Append an Identity to `value`, and return whichever of the two values is not graph I/O."""
    copy = edit.append_node(value, "Identity")
    return copy if value.is_graph_input() else value
