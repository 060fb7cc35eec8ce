"""A user-defined error metric."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..bundle.cases import Batch
from ..bundle.manifest import Budget, Check, OutputSpec
from ..errors import InputError
from ..shapes import Feed

Metric = Callable[[Feed, Feed], float]
"""`metric(actual, expected)`: the error of one batch, from its outputs by name. Lower is better."""

_NOISE_LEVELS = (0, 0.1, 10)
"""Probe errors, as multiples of the outputs' standard deviation: none, a small one, and one that masks the signal."""


class MetricMean:
    def __init__(self, metric: Metric, outputs: Sequence[OutputSpec], budget: Budget) -> None:
        self._metric, self._outputs, self._budget = metric, outputs, budget
        self._total, self._count = 0.0, 0

    def add(self, batch: Batch, arrays: Sequence[np.ndarray], new_sample_mask: np.ndarray) -> None:
        """`new_sample_mask` marks the samples of `batch` that have not been seen before."""
        actual, expected = {}, {}
        for spec, array, item in zip(self._outputs, arrays, batch.expected, strict=True):
            rows = new_sample_mask[item.get_sample_indices()] if item.shape[:1] == (len(batch),) else ...
            actual[spec.name], expected[spec.name] = item.select(array)[rows], item.values[rows]
        if count := int(new_sample_mask.sum()):
            value = _call_metric(self._metric, self._budget, actual, expected)
            self._total, self._count = (
                self._total + count * (value if math.isfinite(value) else math.inf),
                self._count + count,
            )

    def compute_checks(self) -> list[Check]:
        mean, name, limit = self._total / max(self._count, 1), str(self._budget.metric), self._budget.metric_limit
        return [Check(output="all", kind="metric", measure=name, value=mean, limit=limit)] if self._count else []


def probe_metric(metric: Metric, outputs: Sequence[OutputSpec], budget: Budget, batch: Batch) -> list[float]:
    """Return the value of `metric` at each of `_NOISE_LEVELS`. Raise InputError if it prefers the noisiest result."""
    expected = {spec.name: item.values for spec, item in zip(outputs, batch.expected, strict=True)}
    with np.errstate(all="ignore"):
        values = [
            _call_metric(metric, budget, {name: _add_noise(y, noise) for name, y in expected.items()}, expected)
            for noise in _NOISE_LEVELS
        ]
    if values[0] > values[-1]:
        raise InputError(
            f"The metric {budget.metric} gives {values[0]:.3g} for a perfect result and {values[-1]:.3g} for a wrong "
            "one. "
            "It must be an error, where lower is better. For a score such as accuracy, return 1 minus the score."
        )
    return [value if math.isfinite(value) else math.inf for value in values]


def _add_noise(y: np.ndarray, noise_level: float) -> np.ndarray:
    pattern = np.sin(np.square(np.arange(y.size, dtype=np.float64))).reshape(y.shape)
    if y.dtype.kind != "f":
        return np.where(np.abs(pattern) < noise_level, np.logical_not(y), y).astype(y.dtype)
    finite = y[np.isfinite(y)].astype(np.float64)
    return (y + noise_level * (float(finite.std()) if finite.size > 1 else 1) * pattern).astype(y.dtype)


def _call_metric(metric: Metric, budget: Budget, actual: Feed, expected: Feed) -> float:
    """`metric` receives copies, so that it cannot modify the arrays that other checks read."""
    try:
        return float(metric(*({name: y.copy() for name, y in side.items()} for side in (actual, expected))))
    except Exception as error:
        raise InputError(f"The metric {budget.metric} failed: {error!r}") from error
