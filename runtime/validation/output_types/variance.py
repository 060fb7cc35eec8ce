"""The variance of an output about its mean, so that a constant offset cannot mask a large error."""

from __future__ import annotations

import math

import numpy as np

MAX_RMS_TO_STD_RATIO = 1.5
"""An output whose RMS is at most this multiple of its standard deviation, like a ReLU's, is normalized by its RMS."""
_FP32_NOISE = 1e-5
"""Reordered accumulation changes a deep network's FP32 outputs by up to this fraction, so it bounds the tolerance."""
_CONSTANT_VARIANCE = 1e-12
"""A fraction of the mean square: the variance that FP32 rounding leaves in a constant output."""
_MAX_VALUES, _MAX_SHAPES = 1 << 22, 4
"""These bound the memory, since a mean is stored for each element of a sample."""


class VarianceStats:
    def __init__(self, min_count: int) -> None:
        """A mean is used only if it is over at least `min_count` values."""
        self._min_count = min_count
        self._sums: dict[tuple[int, ...], tuple[np.ndarray, float, int]] = {}

    def add(self, rows: np.ndarray) -> None:
        shape = rows.shape[1:]
        if math.prod(shape) <= _MAX_VALUES and (shape in self._sums or len(self._sums) < _MAX_SHAPES):
            total, squares, count = self._sums.get(shape, (0, 0.0, 0))
            self._sums[shape] = total + rows.sum(0), squares + float(np.square(rows).sum()), count + len(rows)

    def compute_variance_fraction(self, slice_moments: list[np.ndarray]) -> float:
        """Return the fraction of the mean square that remains about the mean of each element, or of each slice."""
        estimates = [
            (float(np.square(moments[0]).sum()), float(moments[1].sum()), moments[-1][0]) for moments in slice_moments
        ]
        if self._sums:
            total, squares, count = max(self._sums.values(), key=lambda item: item[2])
            estimates.append((float(np.square(total).sum()), squares, count))
        fractions = [
            (1 - totals / count / squares) * count / (count - 1)
            for totals, squares, count in estimates
            if count >= self._min_count and 0 < squares < math.inf
        ]
        return min((fraction for fraction in fractions if fraction > _CONSTANT_VARIANCE), default=1)


def compute_reference_fraction(variance_fraction: float, tolerance: float) -> float:
    """Return the fraction of an output's mean square that its error is normalized by."""
    return min(1, max(MAX_RMS_TO_STD_RATIO**2 * variance_fraction, (_FP32_NOISE / tolerance) ** 2))
