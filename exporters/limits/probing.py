"""Measure how far inputs may exceed their calibrated ranges before a quantized graph exceeds its budget.

Each probe is a batch of real samples, distorted until every row is at the same distance from the range. A binary search
over that distance compares the graph with the reference.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np

from ...runtime.bundle.input_limits import ValueRange
from ...runtime.limits.value_ranges import RangeMeter
from ...runtime.shapes import Feed

_EXCESS_LEVELS = tuple(2.0**exponent for exponent in range(-8, 7))
"""In standard deviations of the data. A graph that passes at the last one saturates harmlessly."""
_DEVIATION_LEVELS = (1.25, 1.5, 1.75, 2, 2.5, 3, 3.5)
"""The range of normally distributed data ends at about the last level."""
_MAX_GAIN_EXPONENT, _BISECTION_STEPS = 20, 12
"""Scale factors up to a million are resolved to within 0.4%."""

Distort = Callable[[RangeMeter, np.ndarray, float], np.ndarray]
"""Maps a batch and a distance to a batch at that distance."""


class LimitSearch:
    def __init__(self, ranges: Mapping[str, ValueRange], feed: Feed, meets_budget: Callable[[Feed], bool]) -> None:
        self._ranges = {name: value_range.model_copy() for name, value_range in ranges.items()}
        self._feed, self._meets_budget = feed, meets_budget

    def find_limits(self, bounded_names: Collection[str], real_feeds: Iterable[Feed]) -> dict[str, ValueRange]:
        """Return the ranges with their limits set, such that no row of `real_feeds` is rejected.

        The whole range of each input in `bounded_names` was calibrated, so no value inside it is rejected.
        """
        names = list(self._ranges)
        excess = self._search(_scale_to_excess, names, _EXCESS_LEVELS)
        spike_levels = [level for level in _EXCESS_LEVELS if excess is None or level <= excess]
        if not self._is_within_budget(_add_spikes, names, spike_levels[-1]):
            excess = self._search(_add_spikes, names, spike_levels) or excess
        unbounded_names = [name for name in names if name not in bounded_names]
        deviation = None
        if unbounded_names and not self._is_within_budget(_scale_and_clip, unbounded_names, _DEVIATION_LEVELS[-1]):
            deviation = self._search(_scale_and_clip, unbounded_names, _DEVIATION_LEVELS)
        meters = {name: self._create_meter(name) for name in names}
        max_distances = np.sqrt(np.max([
            [(x.compute_excess(feed[name]).max(), x.compute_deviation(feed[name]).max()) for name, x in meters.items()]
            for feed in real_feeds
        ], 0))  # fmt: skip
        for (name, value_range), (real_excess, real_deviation) in zip(
            self._ranges.items(), max_distances.tolist(), strict=True
        ):
            value_range.max_excess = excess and max(excess, real_excess)
            if deviation and name in unbounded_names:
                value_range.max_deviation = max(deviation, real_deviation)
        return self._ranges

    def disable_redundant_bounds(self) -> None:
        """For an elementwise function, test each bound independently: ReLU clips negative inputs exactly."""
        for name, value_range in self._ranges.items():
            x, span = self._feed[name], max(value_range.high) - min(value_range.low)
            offsets = (span * np.geomspace(_EXCESS_LEVELS[0], _EXCESS_LEVELS[-1], x.size)).reshape(x.shape)
            is_outlier = np.random.default_rng(0).random(x.shape) < 1 / 2
            for field, outliers in (
                ("checks_low", min(value_range.low) - offsets),
                ("checks_high", max(value_range.high) + offsets),
            ):
                probe = np.where(is_outlier, outliers, x).astype(np.float32)
                setattr(value_range, field, not self._meets_budget(self._feed | {name: probe}))

    def _search(self, distort: Distort, names: Collection[str], levels: Sequence[float]) -> float | None:
        """Return the highest passing level, at least the first, or None if the last level passes."""
        index = bisect.bisect_left(levels, True, key=lambda level: not self._is_within_budget(distort, names, level))
        return None if index == len(levels) else levels[max(index - 1, 0)]

    def _is_within_budget(self, distort: Distort, names: Collection[str], level: float) -> bool:
        distorted = {name: distort(self._create_meter(name), self._feed[name], level) for name in names}
        return self._meets_budget(self._feed | distorted)

    def _create_meter(self, name: str) -> RangeMeter:
        return RangeMeter(self._ranges[name], self._feed[name].ndim)


def _scale_to_excess(meter: RangeMeter, x: np.ndarray, excess: float) -> np.ndarray:
    return _scale_rows(meter, x, meter.compute_excess, excess)


def _scale_and_clip(meter: RangeMeter, x: np.ndarray, deviation: float) -> np.ndarray:
    return _scale_rows(meter, x, meter.compute_deviation, deviation).clip(meter.low, meter.high)


def _scale_rows(
    meter: RangeMeter, x: np.ndarray, compute: Callable[[np.ndarray], np.ndarray], level: float
) -> np.ndarray:
    """Scale each row about the mean until its distance is `level`."""
    centered, shape = x - meter.mean, (len(x), *[1] * (x.ndim - 1))
    exponents, step = np.zeros(shape, np.float32), float(_MAX_GAIN_EXPONENT)
    with np.errstate(over="ignore", invalid="ignore"):
        for _ in range(_BISECTION_STEPS):
            step /= 2
            is_inside = compute(meter.mean + centered * 2 ** (exponents + step)).reshape(shape) <= level**2
            exponents += is_inside * np.float32(step)
    return meter.mean + centered * 2**exponents


def _add_spikes(meter: RangeMeter, x: np.ndarray, excess: float) -> np.ndarray:
    """Put all of each row's excess into one element, above the range in even rows and below it in odd ones."""
    rows = x.clip(meter.low, meter.high).reshape(len(x), -1)
    low, high, weight = (np.broadcast_to(a, (1, *x.shape[1:])).ravel() for a in (meter.low, meter.high, meter.weight))
    probabilities = np.square(weight * (high - low), dtype=np.float64) + np.finfo(np.float64).tiny
    columns = np.random.default_rng(0).choice(rows.shape[1], len(x), p=probabilities / probabilities.sum())
    magnitudes = excess * np.sqrt(rows.shape[1]) / weight[columns]
    indices = np.arange(len(x))
    rows[indices, columns] = np.where(indices % 2, low[columns] - magnitudes, high[columns] + magnitudes)
    return rows.reshape(x.shape)
