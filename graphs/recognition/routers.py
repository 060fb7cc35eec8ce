"""Find the router of a mixture of experts: the nodes that select the experts for each token."""

from __future__ import annotations

import onnx_ir as ir

from .. import edit
from ..layers import find_weighted_layers


def find_router_nodes(graph: ir.Graph) -> list[ir.Node]:
    """Return the nodes from the expert-scoring layers to the expert indices, in graph order."""
    layers = find_weighted_layers(graph)
    pending, router = (
        [edit.get_input(layer.expert_gather, 1) for layer in layers.values() if layer.expert_gather],
        set[ir.Node](),
    )
    for value in pending:
        node = value.producer()
        if node is not None and node not in router and node.op_type not in ("Shape", "Size"):
            router.add(node)
            pending += [] if node in layers else edit.list_inputs(node)
    return [node for node in graph if node in router]
