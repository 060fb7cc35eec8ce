"""Compare plain values by relative error: overall, and in the worst sample, slice and group."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ...bundle.manifest import Budget, Check, OutputSpec
from ...formats import MASK_MAGNITUDE
from . import slices
from .scorer import EXAMPLE_GROUP, WORST_SAMPLE_FACTOR, SampleGroup, SampleOrigin, Scorer
from .variance import VarianceStats, compute_reference_fraction

WORST_SLICE_FACTOR = 10
"""There are more slices than samples, each with fewer values, so the worst slice has a larger error."""
_MIN_MASKED_MAGNITUDE = 1e4
"""The magnitude that FP16 conversion clamps a mask to. Its exponential is still zero."""
_SHORT_SAMPLE_SIZE = 64
"""A sample with fewer values may be near zero by chance."""
_MIN_ENERGY_FRACTION, _MIN_SHORT_ENERGY_FRACTION = 1e-4, 1e-2
"""The minimum fraction of the mean energy that a sample's error is normalized by, for long and for short samples."""
_SLICE_WEIGHT = 0.25
"""A slice has a looser limit than the whole output, so its quantization loss is weighted by this factor."""
_MIN_ENERGY = 1e-60
"""Keeps the seed gradient finite for an all-zero output."""
_MIN_SAMPLES_FOR_MEAN = 8
"""The variance of fewer samples can be small by chance."""


@dataclass
class SampleError:
    error: float
    energy: float
    size: int
    origin: SampleOrigin


class _HasOrigin(Protocol):
    origin: SampleOrigin


class ValueScorer(Scorer):
    def __init__(self, spec: OutputSpec, budget: Budget) -> None:
        super().__init__(spec, budget)
        self._samples: list[SampleError] = []
        self._slice_stats, self._variance_stats = slices.SliceStats(), VarianceStats(_MIN_SAMPLES_FOR_MEAN)
        self._example_variance_stats = VarianceStats(_MIN_SAMPLES_FOR_MEAN)
        self._centered_tolerance = budget.error if budget.about_mean else None

    def compute_checks(self) -> list[Check]:
        if not self._list_pooled_samples():
            return []
        slice_error, location = self._slice_stats.find_worst_slice((2 * self.spec.step) ** 2, self._centered_tolerance)
        results = [
            self._check_overall_error(self.budget.error),
            self._check_worst_sample(self._scale_limit(WORST_SAMPLE_FACTOR)),
            self._create_check(
                "worst_part", "worst slice's error", slice_error, self._scale_limit(WORST_SLICE_FACTOR), location
            ),
        ]
        group_checks = [
            self._create_check(
                "worst_group",
                "worst group's error",
                self._compute_group_error(group, members),
                self._scale_limit(group.get_limit_factor(len(members))),
                group.name,
            )
            for group, members in group_records(self._samples).items()
        ]
        return results + select_worst_check(group_checks)

    def rank_samples(self) -> list[SampleOrigin]:
        return [sample.origin for _, sample in self._sort_by_relative_error()]

    def compute_seed_gradient(self, y: np.ndarray, signs: np.ndarray, compared_fraction: float) -> np.ndarray:
        reference = np.atleast_1d(np.where(np.abs(y) < MASK_MAGNITUDE, y, 0).astype(np.float64))
        moments = {axis: slices.compute_moments(reference, axis) for axis in slices.list_slice_axes(reference)}
        energy = max(float(np.mean(reference**2)), _MIN_ENERGY)
        weight = np.asarray(
            1
            / (
                energy
                * self._compute_reference_fraction(
                    self._compute_batch_variance_fraction(reference, list(moments.values()))
                )
            )
        )
        for axis, axis_moments in moments.items():
            energies = np.maximum(
                slices.compute_reference_energies(axis_moments, self._centered_tolerance), 1e-12 * energy
            )
            weight = np.maximum(weight, (_SLICE_WEIGHT / energies).reshape(-1, *[1] * (-axis - 1)))
        return signs * np.asarray(np.sqrt(weight / (compared_fraction * y.size)) / self.budget.error, np.float32)

    def _add_sample(self, actual: np.ndarray, reference: np.ndarray, origin: SampleOrigin) -> None:
        difference, reference = compute_unmasked_difference(actual, reference)
        squares = self._record(difference, reference, origin)
        if origin.pooled:
            self._slice_stats.add(squares, reference)
            self._update_variance_stats(reference)
        elif origin.group == EXAMPLE_GROUP:
            self._example_variance_stats.add(reference)

    def _update_variance_stats(self, reference: np.ndarray) -> None:
        self._variance_stats.add(reference)

    def _compute_variance_fraction(self) -> float:
        """Return the fraction of the mean square of all samples so far that is variance and not a constant offset."""
        return self._variance_stats.compute_variance_fraction(self._slice_stats.get_moments())

    def _compute_batch_variance_fraction(self, batch: np.ndarray, moments: list[np.ndarray]) -> float:
        """Like `_compute_variance_fraction`, for one batch, which may have only two rows."""
        stats = VarianceStats(min_count=2)
        stats.add(batch)
        return stats.compute_variance_fraction(moments)

    def _compute_reference_fraction(self, fraction: float) -> float:
        return 1 if self._centered_tolerance is None else compute_reference_fraction(fraction, self._centered_tolerance)

    def _record(self, difference: np.ndarray, reference: np.ndarray, origin: SampleOrigin) -> np.ndarray:
        squares = np.nan_to_num(difference * difference, nan=np.inf, posinf=np.inf, copy=False)
        self._samples.append(SampleError(float(squares.sum()), float(np.square(reference).sum()), squares.size, origin))
        return squares

    def _list_pooled_samples(self) -> list[SampleError]:
        return [sample for sample in self._samples if sample.origin.pooled]

    def _compute_mean_square(self) -> float:
        pooled = self._list_pooled_samples()
        return sum(sample.energy for sample in pooled) / max(1, sum(sample.size for sample in pooled))

    def _check_overall_error(self, limit: float) -> Check:
        pooled, fraction = (
            self._list_pooled_samples(),
            self._compute_reference_fraction(self._compute_variance_fraction()),
        )
        value = _compute_rms_ratio(
            sum(sample.error for sample in pooled), fraction * sum(sample.energy for sample in pooled)
        )
        return self._create_check("error", "relative error", value, limit, "about the mean" if fraction < 1 else "")

    def _compute_group_error(self, group: SampleGroup, members: list[SampleError]) -> float:
        if group == EXAMPLE_GROUP and len(members) >= _MIN_SAMPLES_FOR_MEAN:
            return _compute_relative_error(
                members, 0, self._compute_reference_fraction(self._example_variance_stats.compute_variance_fraction([]))
            )
        return _compute_relative_error(
            members, self._compute_mean_square(), self._compute_reference_fraction(self._compute_variance_fraction())
        )

    def _sort_by_relative_error(self) -> list[tuple[float, SampleError]]:
        mean_square, fraction = (
            self._compute_mean_square(),
            self._compute_reference_fraction(self._compute_variance_fraction()),
        )

        return sorted(
            ((_compute_relative_error([sample], mean_square, fraction), sample) for sample in self._samples),
            key=lambda pair: -pair[0],
        )

    def _check_worst_sample(self, limit: float) -> Check:
        error, worst = self._sort_by_relative_error()[0]
        return self._create_check("worst_sample", "worst sample's error", error, limit, worst.origin)


class ProbabilityScorer(ValueScorer):
    """A softmax output. Many small values can underflow with little relative error, so row sums are checked too."""

    def __init__(self, spec: OutputSpec, budget: Budget) -> None:
        super().__init__(spec, budget)
        self._row_sum_error, self._row_count = 0.0, 0

    def compute_checks(self) -> list[Check]:
        results, row_sum_error = super().compute_checks(), self._row_sum_error / max(self._row_count, 1)
        return results and [
            *results,
            self._create_check("row_sum", "error in the sum of a row", row_sum_error, self.budget.error),
        ]

    def _add_sample(self, actual: np.ndarray, reference: np.ndarray, origin: SampleOrigin) -> None:
        super()._add_sample(actual, reference, origin)
        errors = np.abs((actual - reference).sum(self.spec.axis, dtype=np.float64))
        self._row_sum_error, self._row_count = self._row_sum_error + float(errors.sum()), self._row_count + errors.size


def group_records[Record: _HasOrigin](records: Iterable[Record]) -> dict[SampleGroup, list[Record]]:
    groups: dict[SampleGroup, list[Record]] = {}
    for record in records:
        if record.origin.group:
            groups.setdefault(record.origin.group, []).append(record)
    return groups


def select_worst_check(checks: list[Check]) -> list[Check]:
    return sorted(checks, key=lambda check: check.normalized_loss)[-1:]


def _compute_relative_error(samples: Sequence[SampleError], mean_square: float, fraction: float) -> float:
    """Return the error of `samples` relative to `fraction` of their energy. `mean_square` is over all samples."""
    size = sum(sample.size for sample in samples)
    floor = max(1, size * _MIN_SHORT_ENERGY_FRACTION) if size < _SHORT_SAMPLE_SIZE else size * _MIN_ENERGY_FRACTION
    energy = max(sum(sample.energy for sample in samples), mean_square * floor)
    # Energy above the mean of all samples cannot be a constant offset.
    excess_energy = max(math.sqrt(energy) - math.sqrt(mean_square * size), 0) ** 2 if mean_square else 0
    return _compute_rms_ratio(sum(sample.error for sample in samples), max(energy * fraction, excess_energy))


def compute_unmasked_difference(actual: np.ndarray, reference: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the error and the reference in float64. A masked score must stay masked; its reference becomes 0."""
    reference = reference.astype(np.float64)
    difference = actual - reference
    if reference.size and not np.abs(reference).max() < MASK_MAGNITUDE:
        masked = np.abs(reference) >= MASK_MAGNITUDE
        difference[masked] = np.where(actual[masked] * np.sign(reference[masked]) >= _MIN_MASKED_MAGNITUDE, 0, np.inf)
        reference[masked] = 0
    return difference, reference


def _compute_rms_ratio(error: float, energy: float) -> float:
    return math.sqrt(error / energy) if energy > 0 else math.inf if error > 0 else 0
