"""Per-slice statistics of an output, so that a large slice cannot mask the error of a small one.

A slice is one index of one axis. Its energy is its mean square.
"""

from __future__ import annotations

import numpy as np

from .variance import MAX_RMS_TO_STD_RATIO, compute_reference_fraction

_MAX_SLICES = 1 << 16
"""A longer axis is a vocabulary or a signal, whose indices have too few samples to be checked individually."""
_MIN_VALUE_COUNT = 4
"""With fewer values, a slice's variance is unreliable."""
_MIN_NONZERO_COUNT = 100
"""A rectified feature with fewer nonzero values has no reliable energy estimate."""
_MAX_HETEROGENEOUS_SLICES = 16
"""Slices that differ in magnitude by design, such as a box and its score, are at most this many."""
_SIMILAR_VARIANCE = 0.01
"""A slice with at least a tenth of the others' standard deviation counts as having a similar variance."""
_CONSTANT_VARIANCE = 1e-10
"""A fraction of the mean square: the variance that FP32 rounding leaves in a constant output."""
_MIN_HETEROGENEOUS_ENERGY = 1e-6
"""A fraction of the mean square. Scores next to pixel coordinates have about a thousandth of their magnitude."""
_DEAD_FRACTION, _DEAD_ENERGY = 1e-8, 1e-10
"""Trained models have dimensions near 1e-8 that are effectively zero. A slice under both bounds is one of them."""
_MIN_SLICE_STD_FACTOR = 0.1
"""Multiplies the tolerance and the other slices' standard deviation. A slice that varies less counts as constant."""


class SliceStats:
    def __init__(self) -> None:
        self._sums: dict[tuple[int, int], np.ndarray] = {}

    def add(self, squared_errors: np.ndarray, reference: np.ndarray) -> None:
        for axis in list_slice_axes(reference):
            key, sums = (
                (axis, reference.shape[axis]),
                [_sum_other_axes(squared_errors, axis), compute_moments(reference, axis)],
            )
            self._sums[key] = self._sums.get(key, 0) + np.vstack(sums)

    def get_moments(self) -> list[np.ndarray]:
        """Return `compute_moments` for each axis, at its most frequent length."""
        by_count = sorted(self._sums.items(), key=lambda item: item[1][-1].sum())
        return list({axis: sums[1:] for (axis, _), sums in by_count}.values())

    def find_worst_slice(self, min_energy: float, tolerance: float | None) -> tuple[float, str]:
        """Return the largest error of any slice, relative to that slice's energy, and a description of the slice."""
        worst = (0.0, "")
        for (axis, _), sums in self._sums.items():
            error, energy = sums[0] / sums[-1], np.maximum(compute_reference_energies(sums[1:], tolerance), min_energy)
            with np.errstate(all="ignore"):
                errors = np.sqrt(np.where(error > 0, error / energy, 0))
            worst = max(worst, (float(errors.max()), f"index {errors.argmax()} of axis {axis}"))
        return worst


def list_slice_axes(array: np.ndarray) -> list[int]:
    return [axis - array.ndim for axis in range(1, array.ndim) if 1 < array.shape[axis] <= _MAX_SLICES]


def compute_moments(reference: np.ndarray, axis: int) -> np.ndarray:
    """Return, for each index of `axis`: the sum, the sum of squares, the nonzero count and the count."""
    terms = [_sum_other_axes(term, axis) for term in (reference, reference * reference, reference != 0)]
    return np.stack([*terms, np.full(reference.shape[axis], reference.size / reference.shape[axis])])


def compute_reference_energies(moments: np.ndarray, tolerance: float | None) -> np.ndarray:
    """Return the mean square that each slice's error is normalized by.

    A slice uses its own energy only if it is small by design. One whose variance is similar to the others' (a logit
    that happens to be near zero), or that is rarely nonzero (a rectified feature), uses the overall energy. With
    `tolerance`, each of up to `_MAX_HETEROGENEOUS_SLICES` slices is measured about its mean.
    """
    (mean, energy), nonzero_count, count = moments[:2] / moments[-1], moments[2], moments[-1]
    variance, overall_energy = np.maximum(energy - mean * mean, 0), energy.mean()
    if count[0] >= _MIN_VALUE_COUNT and variance.mean() > _CONSTANT_VARIANCE * overall_energy:
        floor = np.where(variance > _SIMILAR_VARIANCE * variance.mean(), overall_energy, 0)
    else:
        floor = np.full(
            len(mean), overall_energy * (_MIN_HETEROGENEOUS_ENERGY if len(mean) <= _MAX_HETEROGENEOUS_SLICES else 1)
        )
    is_sparse = nonzero_count < np.minimum(_MIN_NONZERO_COUNT, count / 2)
    dead_energy = min(_DEAD_FRACTION * overall_energy, _DEAD_ENERGY)
    floor = np.where(is_sparse, overall_energy, floor)
    energies: np.ndarray = np.maximum(energy.clip(dead_energy), floor)
    if tolerance is None or len(mean) > _MAX_HETEROGENEOUS_SLICES or count[0] < _MIN_VALUE_COUNT:
        return energies
    mean_variance = variance.mean()
    variances: np.ndarray = np.where(
        variance > _SIMILAR_VARIANCE * mean_variance, variance.clip(mean_variance), variance
    )
    min_variance: float = (_MIN_SLICE_STD_FACTOR * tolerance) ** 2 * mean_variance
    min_energies: np.ndarray = (compute_reference_fraction(0, tolerance) * energy).clip(min_variance)
    centered_energies: np.ndarray = np.maximum(MAX_RMS_TO_STD_RATIO**2 * variances, min_energies)
    is_varying = ~is_sparse & (variance > _CONSTANT_VARIANCE * energy)
    return np.where(is_varying & (centered_energies < energies), centered_energies, energies)


def _sum_other_axes(array: np.ndarray, axis: int) -> np.ndarray:
    return array.sum(tuple(other for other in range(-array.ndim, 0) if other != axis))
