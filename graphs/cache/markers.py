"""Markers for the values that KV-cache lowering rewrites: Identity nodes, which the precision passes preserve."""

from __future__ import annotations

import enum

import onnx_ir as ir

from ..edit import get_optional_input

MARKER_KEY = "actforge.mark"
OPSET = 24
"""The first opset with both Attention and TensorScatter."""


class Marker(enum.IntEnum):
    QUERY_POSITIONS = enum.auto()
    """(rows, tokens): the position of each query token in its sequence."""
    KEY_POSITIONS = enum.auto()
    """(1, 1, 1, keys): the position of each key token in its sequence."""
    HEAD_INPUT = enum.auto()
    """(rows, tokens, channels): the hidden states that the language-model head reads."""


def find_marked_nodes(graph: ir.Graph, mark: Marker) -> list[ir.Node]:
    return [node for node in graph if node.metadata_props.get(MARKER_KEY) == mark.name]


def find_dependent_values(graph: ir.Graph, values: list[ir.Value], through_shapes: bool = True) -> set[ir.Value]:
    """Return `values` and every value computed from them. `through_shapes` also follows Shape and Size nodes."""
    dependents = set(values)
    for node in graph:
        if not dependents.isdisjoint(node.inputs) and (through_shapes or node.op_type not in ("Shape", "Size")):
            dependents.update(node.outputs)
    return dependents


def find_cached_attentions(graph: ir.Graph) -> list[ir.Node]:
    """Return the decoder's self-attention nodes: those whose mask depends on the key positions."""
    dependents = find_dependent_values(
        graph, [node.outputs[0] for node in find_marked_nodes(graph, Marker.KEY_POSITIONS)], False
    )
    attentions = [node for node in graph if node.op_type == "Attention"]
    return [node for node in attentions if get_optional_input(node, 3) in dependents]
