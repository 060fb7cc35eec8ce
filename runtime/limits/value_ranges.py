"""Measure an input's distance from its calibrated range. Accepts both NumPy arrays and torch tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..bundle.input_limits import ValueRange

_MAX_SINGLE_THREAD_DOT_SIZE = 10_000
"""Above it OpenBLAS starts threads, which would compete with the session's."""


class RangeMeter:
    def __init__(self, value_range: ValueRange, rank: int, convert: Callable[[np.ndarray], Any] = np.asarray) -> None:
        """`convert` moves a constant to the device of the inputs."""
        self.value_range, axis = value_range, value_range.axis
        shape = [-1 if index == axis else 1 for index in range(rank)]
        low = value_range.low if value_range.checks_low else [-math.inf]
        high = value_range.high if value_range.checks_high else [math.inf]
        self.low, self.high, self.mean, self.weight = (
            convert(np.array(values, np.float32).reshape(shape))
            for values in (low, high, value_range.mean, value_range.weight)
        )

    def is_clearly_valid(self, x: np.ndarray, row_factor: float) -> bool:
        """A cheap sufficient condition for host arrays, which NaN fails. A row may deviate `row_factor` times more."""
        if np.count_nonzero((x >= self.low) & (x <= self.high)) < x.size:
            return False
        if (limit := self.value_range.max_deviation) is None:
            return True
        if len(x) > 2 * row_factor**2 or x.size > _MAX_SINGLE_THREAD_DOT_SIZE:
            return False
        distance = (x - self.mean) * self.weight
        return bool(np.vdot(distance, distance) <= limit**2 * x.size * min(1, row_factor**2 / len(x)))

    def compute_excess(self, x: Any) -> Any:
        """For each row, the weighted mean square of its distance from the range."""
        return self._compute_mean_square(x - x.clip(self.low, self.high))

    def compute_deviation(self, x: Any) -> Any:
        """For each row, the weighted mean square distance of its clipped values from the mean."""
        return self._compute_mean_square(x.clip(self.low, self.high) - self.mean)

    def _compute_mean_square(self, distance: Any) -> Any:
        distance *= self.weight
        distance *= distance
        return distance.reshape(len(distance), -1).mean(1)
