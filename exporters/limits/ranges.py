"""Summarize each float input's calibration data: its range, and the outputs' sensitivity to each channel."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ...runtime.bundle.input_limits import ValueRange
from ...runtime.bundle.manifest import Budget, OutputSpec
from ...runtime.shapes import Feed, InputSpec
from ..calibration.interpreter import Interpreter, Observer
from ..calibration.sensitivity import get_differentiable_outputs, run_backward

_MAX_CHANNEL_COUNT = 8192
"""Bounds the manifest's size. A longer axis holds positions, and not features."""
_HETEROGENEITY_THRESHOLD = 1.0
"""Ranges are per channel if a channel's mean is one standard deviation off, or its deviation differs by a factor e."""
_BOUND_MARGIN, _MIN_SAMPLES_AT_BOUND = 0.005, 3
"""Data is bounded, like pixels, if this many samples are within this fraction (1 level in 255) of each bound."""


class InputStatistics:
    """Statistics of one input, per tensor and per index of each static axis."""

    def __init__(self, spec: InputSpec) -> None:
        static = [axis for axis in range(1, len(spec.min)) if axis not in spec.dynamic_axes]
        self._axes: list[int | None] = [None, *(axis for axis in static if 1 < spec.min[axis] <= _MAX_CHANNEL_COUNT)]
        self._batches: dict[int | None, list[np.ndarray]] = {axis: [] for axis in self._axes}
        self._row_extremes: list[np.ndarray] = []

    def add_batch(self, x: np.ndarray) -> None:
        x = x.astype(np.float64)
        squares, rows = np.square(x), x.reshape(len(x), -1)
        self._row_extremes.append(np.stack([rows.min(1), rows.max(1)]))
        for axis in self._axes:
            other_axes = tuple(index for index in range(x.ndim) if index != axis)
            sums = x.sum(other_axes)
            columns = (
                x.min(other_axes),
                x.max(other_axes),
                sums,
                squares.sum(other_axes),
                np.full_like(sums, x.size / sums.size),
            )
            self._batches[axis].append(np.stack(columns).reshape(len(columns), -1))

    @property
    def mean(self) -> float:
        return float(self._summarize(None)[2][0])

    @property
    def is_bounded(self) -> bool:
        lows, highs = np.concatenate(self._row_extremes, 1)
        margin = _BOUND_MARGIN * (highs.max() - lows.min())
        counts = np.sum(lows <= lows.min() + margin), np.sum(highs >= highs.max() - margin)
        return bool(min(counts) >= max(_MIN_SAMPLES_AT_BOUND, len(lows) / 20))

    def create_range(self, get_gradient: Callable[[], np.ndarray | None]) -> ValueRange:
        axis = max(self._axes, key=self._compute_heterogeneity)
        axis = axis if self._compute_heterogeneity(axis) > _HETEROGENEITY_THRESHOLD else None
        low, high, mean, deviation = self._summarize(axis)
        weight = 1 / np.where(deviation > 0, deviation, np.median(deviation[deviation > 0]) if deviation.any() else 1)
        if axis is not None and (gradient := get_gradient()) is not None:
            other_axes = tuple(index for index in range(gradient.ndim) if index != axis)
            sensitivity = np.sqrt(np.mean(np.square(np.nan_to_num(gradient), dtype=np.float64), other_axes))
            if (has_gradient := sensitivity > 0).any():
                weight = np.where(has_gradient, sensitivity, weight * np.median((sensitivity / weight)[has_gradient]))
        weight /= np.sqrt(np.mean(np.square(weight * deviation))) or 1
        return ValueRange(axis=axis, low=low.tolist(), high=high.tolist(), mean=mean.tolist(), weight=weight.tolist())

    def _summarize(self, axis: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        lows, highs, sums, squares, counts = np.stack(self._batches[axis], 1)
        low, high, mean = lows.min(0), highs.max(0), sums.sum(0) / counts.sum(0)
        variance = np.maximum(squares.sum(0) / counts.sum(0) - mean**2, 0)
        return low, high, mean, np.where(high > low, np.sqrt(variance), 0)

    def _compute_heterogeneity(self, axis: int | None) -> float:
        """Return the largest distance between a channel's statistics and the whole input's."""
        (*_, mean, deviation), (*_, overall_mean, overall_deviation) = self._summarize(axis), self._summarize(None)
        if not (varies := deviation > 0).any():
            return 0
        return float(
            max(
                np.abs((mean - overall_mean) / overall_deviation).max(),
                np.abs(np.log(deviation[varies] / overall_deviation)).max(),
            )
        )


def collect_statistics(specs: Sequence[InputSpec], feeds: Iterable[Feed]) -> dict[str, InputStatistics]:
    statistics = {spec.name: InputStatistics(spec) for spec in specs}
    for feed in feeds:
        for name, input_statistics in statistics.items():
            input_statistics.add_batch(feed[name])
    return statistics


class _InputTracker(Observer):
    def __init__(self) -> None:
        self.tensors: dict[str | None, Tensor] = {}

    def on_output(self, value: ir.Value, tensor: Tensor, inputs: list[Any]) -> Tensor:
        if value.is_graph_input() and tensor.is_floating_point():
            tensor = self.tensors[value.name] = tensor.clone().requires_grad_()
        return tensor


def compute_input_gradients(
    model: ir.Model, feed: Feed, outputs: Sequence[OutputSpec], budget: Budget
) -> dict[str | None, np.ndarray]:
    tracker = _InputTracker()
    with torch.enable_grad():
        results = Interpreter(model, get_differentiable_outputs(model)).run(feed, tracker)
    run_backward(results, outputs, budget, feed, torch.Generator().manual_seed(0))
    return {name: x.grad.numpy() for name, x in tracker.tensors.items() if x.grad is not None}
