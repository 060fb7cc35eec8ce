"""Compute the outputs of a mixture of experts when two experts with nearly tied scores are swapped.

Any rounding error can swap them, which changes that token by far more than the rounding error itself. The model has no
preference between the two, so validation accepts either result if the score gap is within the error budget.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from ...graphs.recognition.routers import find_router_nodes
from ...runtime.bundle.cases import Batch, ExpectedOutput
from ...runtime.formats import RECIPES
from ..calibration.interpreter import Interpreter, Observer

_FP32_ERROR, _FP16_ERROR, _MAX_ERROR = (
    RECIPES["fp32"].max_error,
    RECIPES["fp16"].max_error,
    max(x.max_error for x in RECIPES.values()),
)
_SWAP_RUNS = (
    (-1, _FP32_ERROR, 0),
    (_FP32_ERROR, _FP16_ERROR, 0),
    (_FP32_ERROR, _FP16_ERROR, 1),
    (_FP16_ERROR, _MAX_ERROR, 0),
)
"""(min gap, max gap, rank) of each run, which swaps each token's closest or second closest tie in that range.

A swap also affects later tokens, so the many large gaps are excluded from the runs that validate high precisions.
"""


class _SwapObserver(Observer):
    """Records each token's score gap at each TopK node, and swaps experts at the node that `swap_indices` selects."""

    def __init__(self, topk_nodes: list[ir.Node], swap_indices: np.ndarray | None = None) -> None:
        self._index_by_node, self._swap_indices = {node: index for index, node in enumerate(topk_nodes)}, swap_indices
        self.gaps: dict[int, np.ndarray] = {}

    def on_inputs(self, node: ir.Node, tensors: list[Any]) -> list[Any]:
        if (index := self._index_by_node.get(node)) is None or tensors[0].ndim != 2:
            return tensors
        scores, count = tensors[0], int(tensors[1])
        if count >= scores.shape[1]:
            return tensors
        pair, expert_indices = (part[:, -2:] for part in scores.topk(count + 1))
        stds = scores.nan_to_num(0, 0, 0).std(1)
        # A token with a low score variance has as much error as any other.
        std = stds.maximum(stds.mean())
        # The largest probability dominates the standard deviation, but each one's error is proportional to its own
        # value.
        unit = torch.where((scores >= 0).all(1), std.minimum(pair[:, 0]), std)
        self.gaps[index] = ((pair[:, 0] - pair[:, 1]) / unit).nan_to_num(np.inf).numpy()
        if self._swap_indices is None or len(self._swap_indices) != len(scores):
            return tensors
        lower = pair[:, 1].nextafter(torch.tensor(-np.inf))  # This also swaps an exact tie.
        swapped_scores = scores.scatter(1, expert_indices, torch.stack([lower, pair[:, 0]], 1))
        return [
            torch.where(torch.from_numpy(self._swap_indices == index)[:, None], swapped_scores, scores),
            *tensors[1:],
        ]


class ExpertSwaps:
    def __init__(self, model: ir.Model) -> None:
        self._topk_nodes = [x for x in find_router_nodes(model.graph) if x.op_type == "TopK" and x.outputs[1].uses()]
        self._model = model

    def add_to_batch(self, batch: Batch) -> None:
        """Add the swapped results to each output of `batch` that has one row per token."""
        if not self._topk_nodes:
            return
        interpreter, gap_observer = Interpreter(self._model), _SwapObserver(self._topk_nodes)
        baseline = [
            item.select(y.numpy())
            for item, y in zip(batch.expected, interpreter.run(batch.inputs, gap_observer), strict=True)
        ]
        if len({len(gaps) for gaps in gap_observer.gaps.values()}) != 1:
            return
        node_indices, gap_table = np.array(list(gap_observer.gaps)), np.stack(list(gap_observer.gaps.values()))
        for low, high, rank in _SWAP_RUNS if len(gap_table) > 1 else [run for run in _SWAP_RUNS if not run[2]]:
            banded = np.where((gap_table > low) & (gap_table <= high), gap_table, np.inf)
            gaps, selected_nodes = np.sort(banded, 0)[rank], node_indices[np.argsort(banded, 0)[rank]]
            if np.isfinite(gaps).any():
                swap_observer = _SwapObserver(self._topk_nodes, np.where(np.isfinite(gaps), selected_nodes, -1))
                for item, old, new in zip(
                    batch.expected, baseline, interpreter.run(batch.inputs, swap_observer), strict=True
                ):
                    if new.is_floating_point() and tuple(new.shape) == item.shape and new[..., 0].numel() == len(gaps):
                        _record_swaps(item, item.select(new.numpy()) - old, gaps)


def _record_swaps(item: ExpectedOutput, change: np.ndarray, gaps: np.ndarray) -> None:
    """`change` is added to the PyTorch result, so that a graph bug cannot be accepted as a swap."""
    gaps = gaps if item.positions is None else gaps.reshape(item.shape[0] * item.shape[1], -1)[item.positions].ravel()
    rows = np.flatnonzero(np.isfinite(gaps))
    additions = rows, gaps[rows], (item.values + change).reshape(len(gaps), -1)[rows]
    existing = item.swap_rows, item.swap_gaps, item.swap_values
    item.swap_rows, item.swap_gaps, item.swap_values = (
        new if old is None else np.concatenate([old, new]) for old, new in zip(existing, additions, strict=True)
    )
