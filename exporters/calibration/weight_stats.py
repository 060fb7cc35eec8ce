"""Statistics for the loss of weight-only quantization.

Each input row is weighted by the sensitivity of the model's outputs to the layer's result for that row. Padding
therefore has no weight, an outlier token is weighted only by its effect, and an expert observes only the tokens routed
to it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ...graphs.precision.measurements import InputMoments, InsertionPoint, WeightStats
from .collectors import MAX_COVARIANCE_SIZE, add_upper_triangle, mirror_upper_triangle, replace_nonfinite
from .interpreter import Observer
from .sensitivity import track_gradient

_SENSITIVITY_EXPONENT = 0.5
"""The exponent applied to a row's sensitivity. That comes from one random gradient, so much of its variance is noise.
"""
_ROWS_PER_INDEPENDENT_SAMPLE = 4
"""Adjacent tokens are correlated, so about this many rows are equivalent to one independent sample."""


class _WeightedMoments:
    """Accumulates the second moments of weighted rows."""

    def __init__(self, column_count: int, is_full_covariance: bool, device: torch.device) -> None:
        self.squares = torch.zeros(column_count, device=device)
        self.gram = torch.zeros(column_count, column_count, device=device) if is_full_covariance else None
        self.weight = self.squared_weight = 0.0

    def add(self, rows: Tensor, weights: Tensor) -> None:
        scaled = rows * weights.sqrt()[:, None]
        self.squares += scaled.square().sum(0)
        self.weight += float(weights.double().sum())
        self.squared_weight += float(weights.double().square().sum())
        if self.gram is not None:
            add_upper_triangle(self.gram, scaled.T.contiguous())

    @property
    def effective_row_count(self) -> float:
        """The effective sample size: the equivalent number of equally weighted rows."""
        return self.weight**2 / self.squared_weight if self.squared_weight else 0

    def finalize(self) -> np.ndarray:
        """Return the second-moment matrix, or its diagonal if `gram` is None. This overwrites the accumulators."""
        if self.gram is not None:
            mirror_upper_triangle(self.gram[None])
        return replace_nonfinite(
            (self.squares if self.gram is None else self.gram).div_(self.weight or 1).cpu().numpy()
        )


class WeightCollector:
    def __init__(self, point: InsertionPoint, device: torch.device) -> None:
        experts, _, column_count = point.layers[0].get_expert_weights().shape
        self._pooled = _WeightedMoments(column_count, column_count <= MAX_COVARIANCE_SIZE, device)
        fits_in_memory = experts * column_count**2 <= MAX_COVARIANCE_SIZE**2
        self._per_expert = (
            [_WeightedMoments(column_count, fits_in_memory, device) for _ in range(experts)]
            if point.layers[0].expert_gather
            else []
        )
        self._sensitivities = [
            torch.zeros(layer.get_expert_weights().shape[:2], dtype=torch.float64, device=device)
            for layer in point.layers
        ]

    def add(self, x: Tensor, experts: list[int], squares: Sequence[Tensor]) -> None:
        """`squares` has each layer's squared gradient, as (experts, rows, outputs)."""
        for total, square in zip(self._sensitivities, squares, strict=True):
            total[experts] += square.sum(1)
        sensitivities = torch.stack([square.sum(2) for square in squares]).sum(0).nan_to_num(0, 0)
        rows = x.reshape(-1, sensitivities.shape[1], x.shape[-1]).expand(len(experts), -1, -1)
        for expert, inputs, sensitivity in zip(experts, rows, sensitivities, strict=True):
            if (is_active := sensitivity > 0).any():
                for moments in (self._pooled, *self._per_expert[expert : expert + 1]):
                    moments.add(inputs[is_active], sensitivity[is_active] ** _SENSITIVITY_EXPONENT)

    def finalize(self, batch_count: int) -> WeightStats:
        return WeightStats(
            self._iter_moments(),
            [replace_nonfinite(total.cpu().numpy() / batch_count) for total in self._sensitivities],
        )

    def _iter_moments(self) -> Iterator[InputMoments]:
        """Shrink each expert's moments toward the pooled moments, which count as at most one row per column."""
        pooled, zero = self._pooled.finalize(), np.zeros((1, len(self._pooled.squares)), np.float32)
        if not self._per_expert:
            yield InputMoments(
                zero, pooled[None], 1 + int(self._pooled.effective_row_count / _ROWS_PER_INDEPENDENT_SAMPLE)
            )
        for moments in self._per_expert:
            expert_moments, prior = moments.finalize(), min(len(pooled), max(self._pooled.effective_row_count, 1))
            if expert_moments.ndim < pooled.ndim:  # Only variances are stored, so use the pooled correlations.
                ratio = np.sqrt(expert_moments / np.maximum(np.diag(pooled), np.finfo(np.float32).tiny))
                expert_moments = pooled * np.outer(ratio, ratio)
            fraction = np.float32(moments.effective_row_count / (rows := moments.effective_row_count + prior))
            yield InputMoments(
                zero,
                (fraction * expert_moments + (1 - fraction) * pooled)[None],
                1 + int(rows / _ROWS_PER_INDEPENDENT_SAMPLE),
            )


class WeightObserver(Observer):
    """Passes each insertion point's input and its layers' output gradients to its collector, for one batch."""

    def __init__(self, collectors: Mapping[InsertionPoint, WeightCollector]) -> None:
        self._collectors = collectors
        self._points = {node: point for point in collectors for node in point.nodes}
        self._expert_gathers = {
            layer.expert_gather: point for point in collectors for layer in point.layers if layer.expert_gather
        }
        self._experts: dict[InsertionPoint, list[int]] = {}
        self._squares: dict[InsertionPoint, dict[ir.Node, Tensor]] = {}

    def on_output(self, value: ir.Value, tensor: Tensor, inputs: list[Any]) -> Tensor:
        node = value.producer()
        if node in self._expert_gathers:
            self._experts[self._expert_gathers[node]] = inputs[1].tolist()
        if node is None or (point := self._points.get(node)) is None:
            return tensor
        saved_input, tracked_tensor = [inputs[0].detach()], track_gradient(tensor)

        def on_gradient(gradient: Tensor) -> None:
            x, experts, squares = saved_input.pop(), self._experts.get(point, [0]), self._squares.setdefault(point, {})
            squares[node] = gradient.square().reshape(len(experts), -1, gradient.shape[-1])
            if len(squares) == len(point.layers):
                self._collectors[point].add(x, experts, [squares.pop(item) for item in point.nodes])

        tracked_tensor.register_hook(on_gradient)
        return tracked_tensor
