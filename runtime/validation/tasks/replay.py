"""Run a detector's postprocessing graph twice with the same discrete decisions.

The second run takes its masks, orders and classes from the first. Row i is then the same candidate in both runs, even
if a threshold would have dropped it from one of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from ...media.outputs import Postprocessor

_FLOAT = ir.DataType.FLOAT
_THRESHOLD_INDICES = {"Greater": 1, "GreaterOrEqual": 1, "Less": 0, "LessOrEqual": 0, "NonMaxSuppression": 4}
"""The index of the input that is a lower bound."""


class NmsTensors(NamedTuple):
    """Two inputs and the output of one NonMaxSuppression node."""

    boxes: np.ndarray
    scores: np.ndarray
    selected_indices: np.ndarray


class Recording(NamedTuple):
    nms_tensors: list[NmsTensors]
    decisions: list[np.ndarray]
    has_empty_output: bool


class Replayer:
    def __init__(self, postprocess: ir.Model, map_threshold: Callable[[float], float] | None = None) -> None:
        """`map_threshold` replaces each constant lower bound on a score. `postprocess` is not modified."""
        recording, replaying = postprocess.clone(), postprocess.clone()
        if map_threshold:
            _replace_thresholds(recording.graph, map_threshold)
        graph = recording.graph
        nms_values, decisions = _list_nms_values(graph), _list_decisions(graph)
        self._nms_count, self._decision_count = len(nms_values), len(decisions)
        self._record = _create_session(recording, [*nms_values, *decisions, *graph.outputs])
        for decision in _list_decisions(replaying.graph):
            _replace_with_input(replaying.graph, decision)
        self._replay = _create_session(replaying, _list_nms_values(replaying.graph))

    def record(self, candidates: Sequence[np.ndarray]) -> Recording:
        results, end = self._record(candidates), self._nms_count + self._decision_count
        has_empty_output = any(np.size(output) == 0 for output in results[end:])
        return Recording(_group_by_node(results[: self._nms_count]), results[self._nms_count : end], has_empty_output)

    def replay(self, candidates: Sequence[np.ndarray], recording: Recording) -> list[NmsTensors]:
        return _group_by_node(self._replay([*candidates, *recording.decisions]))


def list_nms_nodes(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if node.op_type == "NonMaxSuppression"]


def _list_nms_values(graph: ir.Graph) -> list[ir.Value]:
    return [x for node in list_nms_nodes(graph) for x in (*node.inputs[:2], node.outputs[0]) if x is not None]


def _group_by_node(results: Sequence[np.ndarray]) -> list[NmsTensors]:
    return [NmsTensors(*results[start : start + 3]) for start in range(0, len(results), 3)]


def _list_decisions(graph: ir.Graph) -> list[ir.Value]:
    """The integers and masks that are computed from floats.

    The maximum of a whole tensor counts too: torchvision's `batched_nms` shifts each class's boxes by a multiple of it.
    With no threshold ahead of it, that maximum is a scalar input.
    """
    decisions = [x for x in graph.inputs if x.dtype == _FLOAT and x.shape == ()]
    for node in graph:
        if node.op_type not in ("Shape", "Size") and any(x is not None and x.dtype == _FLOAT for x in node.inputs):
            is_shift = node.op_type == "ReduceMax" and node.outputs[0].shape == ()
            decisions += [y for y in node.outputs if is_shift or y.dtype not in (_FLOAT, None)]
    return decisions


def _replace_with_input(graph: ir.Graph, decision: ir.Value) -> None:
    recorded, node = ir.val(f"recorded_{len(graph.inputs)}", decision.dtype), decision.producer()
    graph.inputs.append(recorded)
    ir.convenience.replace_all_uses_with(decision, recorded, replace_graph_outputs=True)
    if node is not None and node.op_type == "TopK":
        gather = ir.node("GatherElements", [node.inputs[0], recorded], {"axis": node.attributes.get_int("axis", -1)})
        graph.insert_before(node, gather)
        ir.convenience.replace_all_uses_with(node.outputs[0], gather.outputs[0], replace_graph_outputs=True)


def _replace_thresholds(graph: ir.Graph, map_threshold: Callable[[float], float]) -> None:
    for position, node in enumerate(graph):
        index = _THRESHOLD_INDICES.get(node.op_type, len(node.inputs))
        bound = node.inputs[index] if index < len(node.inputs) else None
        if bound is not None and bound.const_value is not None and bound.dtype == _FLOAT:
            tensor = ir.tensor(np.vectorize(map_threshold, otypes=[np.float32])(bound.const_value.numpy()))
            threshold = ir.val(f"mapped_threshold_{position}", _FLOAT, bound.shape, const_value=tensor)
            graph.register_initializer(threshold)
            node.replace_input_with(index, threshold)


def _create_session(model: ir.Model, outputs: Sequence[ir.Value]) -> Postprocessor:
    graph, copies = model.graph, [ir.node("Identity", [value]) for value in outputs]
    graph.extend(copies)
    graph.outputs.clear()
    graph.outputs.extend(copy.outputs[0] for copy in copies)
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)
    return Postprocessor(model)
