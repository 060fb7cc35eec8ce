"""Score logits. If the budget has a KL divergence limit, that limit replaces the relative error limit."""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass

import numpy as np

from ...bundle.cases import ExpectedOutput
from ...bundle.manifest import Budget, Check, OutputSpec
from ...formats import MASK_MAGNITUDE
from .scorer import GROSS_ERROR, WORST_SAMPLE_FACTOR, SampleOrigin
from .task_metrics import add_background_class
from .values import ValueScorer, compute_unmasked_difference, group_records, select_worst_check

WORST_KL_FACTOR = WORST_SAMPLE_FACTOR**2
"""KL divergence grows with the square of the error."""
_UNRELATED_ERROR = 0.8
"""At this relative error, logits are about as close to the reference as all zeros would be."""
_MIN_LOGIT_STD = 1.2
"""Below this, even unrelated logits would stay under the limit on the worst sample's divergence."""
_MAX_LOGIT_STD = 5
"""A confident classifier's standard deviation within a row. Larger values, such as coordinates, are scaled to it."""
_MIN_CLASS_PIXELS = 16
"""A class with fewer pixels may appear or vanish with any rounding error."""
_LOST_CLASS_FACTOR = 2
"""A multiple of `budget.error`. The worst class has a larger error than the mean."""


@dataclass
class _SampleDivergence:
    divergence: float
    row_count: int
    origin: SampleOrigin


class ClassScorer(ValueScorer):
    def __init__(self, spec: OutputSpec, budget: Budget) -> None:
        super().__init__(spec, budget)
        self._divergences: list[_SampleDivergence] = []

    def compute_checks(self) -> list[Check]:
        if (limit := self.budget.kl) is None:
            return super().compute_checks()
        if not (pooled := [item for item in self._divergences if item.origin.pooled]):
            return []
        worst = max(self._divergences, key=lambda item: _compute_mean_divergence([item]))
        group_checks = [
            self._create_check(
                "group_divergence",
                "worst group's KL divergence",
                _compute_mean_divergence(members),
                group.get_limit_factor(len(members)) ** 2 * limit,
                group.name,
            )
            for group, members in group_records(self._divergences).items()
            if len(members) >= group.min_size > 1  # One sample's divergence varies too widely for a tighter limit.
        ]
        results = [
            self._create_check("divergence", "KL divergence", _compute_mean_divergence(pooled), limit),
            self._create_check(
                "worst_divergence",
                "worst sample's KL divergence",
                _compute_mean_divergence([worst]),
                WORST_KL_FACTOR * limit,
                worst.origin,
            ),
            *select_worst_check(group_checks),
        ]
        if self._compute_mean_square() < _MIN_LOGIT_STD**2:
            results.append(self._check_overall_error(max(GROSS_ERROR, self.budget.error)))
            results.append(self._check_worst_sample(max(_UNRELATED_ERROR, self.budget.error)))
        return results

    def rank_samples(self) -> list[SampleOrigin]:
        if self.budget.kl is None:
            return super().rank_samples()
        return [item.origin for item in sorted(self._divergences, key=lambda item: -_compute_mean_divergence([item]))]

    def compute_seed_gradient(self, y: np.ndarray, signs: np.ndarray, compared_fraction: float) -> np.ndarray:
        """For small errors, KL divergence is half the variance of the error under the softmax probabilities."""
        if self.budget.kl is None:
            return super().compute_seed_gradient(y, signs, compared_fraction)
        axis = self.spec.axis
        probabilities = np.exp(y - y.max(axis, keepdims=True))
        probabilities /= probabilities.sum(axis, keepdims=True)
        signs *= np.sqrt(probabilities)
        probabilities *= signs.sum(axis, keepdims=True)
        signs -= probabilities
        signs *= math.sqrt(0.5 / (compared_fraction * y.size / y.shape[axis]) / self.budget.kl)
        return signs

    def _add_sample(self, actual: np.ndarray, reference: np.ndarray, origin: SampleOrigin) -> None:
        if self.budget.kl is None:
            self._add_errors(actual, reference, origin)
            return
        actual, reference = (np.moveaxis(x, self.spec.axis, -1) for x in (actual, reference))
        divergence = _compute_kl_divergence(actual.astype(np.float64), reference.astype(np.float64))
        # Softmax is invariant to a constant offset within a row.
        difference, scores = (x - x.mean(-1, keepdims=True) for x in compute_unmasked_difference(actual, reference))
        self._record(difference, scores, origin)
        self._divergences.append(_SampleDivergence(divergence, reference.size // reference.shape[-1], origin))

    def _add_errors(self, actual: np.ndarray, reference: np.ndarray, origin: SampleOrigin) -> None:
        """Record the errors relative to the variance within this sample's rows.

        An error that shifts a whole row changes no probability, so it is relative to the logits' total energy.
        """
        difference, scores = compute_unmasked_difference(actual, reference)
        centered_energy, total_energy = self._compute_centered_and_total_energy(scores)
        fraction = self._compute_reference_fraction(centered_energy / total_energy) if centered_energy > 0 else 1
        ignored_offset = (
            difference.mean(self.spec.axis, keepdims=True) * (1 - math.sqrt(fraction)) if fraction < 1 else 0
        )
        super()._add_sample(actual - ignored_offset, reference, origin)
        self._samples[-1].energy *= fraction

    def _update_variance_stats(self, reference: np.ndarray) -> None:
        """Do nothing: `_add_errors` has already normalized each sample by its variance."""

    def _compute_variance_fraction(self) -> float:
        return 1

    def _compute_batch_variance_fraction(self, batch: np.ndarray, moments: list[np.ndarray]) -> float:
        centered_energy, total_energy = self._compute_centered_and_total_energy(batch)
        return centered_energy / total_energy if centered_energy else 1

    def _compute_centered_and_total_energy(self, scores: np.ndarray) -> tuple[float, float]:
        """Return the sum of squares of `scores` about each row's mean, and about zero."""
        total_energy = float(np.square(scores).sum())
        return total_energy - float(np.square(scores.sum(self.spec.axis)).sum()) / scores.shape[
            self.spec.axis
        ], total_energy


class AmbiguousScorer(ValueScorer):
    """Values that may be class scores or a regression's results, so both the error and the divergence are limited."""

    def __init__(self, spec: OutputSpec, budget: Budget) -> None:
        super().__init__(spec, budget)
        self._divergences: list[_SampleDivergence] = []

    def compute_checks(self) -> list[Check]:
        if self.budget.kl is None or not self._divergences:
            return super().compute_checks()
        return [
            *super().compute_checks(),
            self._create_check(
                "divergence", "KL divergence", _compute_mean_divergence(self._divergences), self.budget.kl
            ),
        ]

    def _add_sample(self, actual: np.ndarray, reference: np.ndarray, origin: SampleOrigin) -> None:
        super()._add_sample(actual, reference, origin)
        if origin.pooled:
            temperature = np.maximum(1, reference.std(-1, np.float64, keepdims=True) / _MAX_LOGIT_STD)
            divergence = _compute_kl_divergence(actual / temperature, reference / temperature)
            self._divergences.append(_SampleDivergence(divergence, reference.size // reference.shape[-1], origin))


class SegmentScorer(ClassScorer):
    """Per-pixel class logits. Each class is checked separately, so a large background cannot mask a lost object."""

    def __init__(self, spec: OutputSpec, budget: Budget) -> None:
        super().__init__(spec, budget)
        self._pixel_counts, self._lost_pixel_counts = collections.Counter[int](), collections.Counter[int]()

    def compute_checks(self) -> list[Check]:
        lost_fractions = {
            class_index: self._lost_pixel_counts[class_index] / count
            for class_index, count in self._pixel_counts.items()
            if count >= _MIN_CLASS_PIXELS
        }
        if not lost_fractions:
            return super().compute_checks()
        worst, limit = (
            max(lost_fractions, key=lambda class_index: lost_fractions[class_index]),
            self._scale_limit(_LOST_CLASS_FACTOR),
        )
        lost_check = self._create_check(
            "lost_class", "share of a class that is lost", lost_fractions[worst], limit, f"class {worst}"
        )
        return [*super().compute_checks(), lost_check]

    def compute_seed_gradient(self, y: np.ndarray, signs: np.ndarray, compared_fraction: float) -> np.ndarray:
        return (ClassScorer if y.shape[self.spec.axis] > 1 else ValueScorer).compute_seed_gradient(
            self, y, signs, compared_fraction
        )

    def _prepare_comparison(self, actual: np.ndarray, expected: ExpectedOutput) -> tuple[np.ndarray, np.ndarray]:
        return add_background_class(actual, self.spec.axis), add_background_class(expected.values, self.spec.axis)

    def _add_sample(self, actual: np.ndarray, reference: np.ndarray, origin: SampleOrigin) -> None:
        """A pixel is lost if its predicted class has a reference logit below the best by more than the tolerance."""
        super()._add_sample(actual, reference, origin)
        actual, reference = (np.moveaxis(x, self.spec.axis, -1) for x in (actual, reference))
        predicted_logits = np.take_along_axis(reference, actual.argmax(-1)[..., None], -1)[..., 0]
        lost, classes = (
            reference.max(-1) - predicted_logits > self.budget.error * reference.std(-1).mean(),
            reference.argmax(-1),
        )
        for counter, class_indices in ((self._pixel_counts, classes.ravel()), (self._lost_pixel_counts, classes[lost])):
            counter.update(dict(enumerate(np.bincount(class_indices).tolist())))


def _compute_mean_divergence(divergences: list[_SampleDivergence]) -> float:
    return sum(item.divergence for item in divergences) / sum(item.row_count for item in divergences)


def _compute_kl_divergence(actual: np.ndarray, reference: np.ndarray) -> float:
    """Return KL(reference ‖ actual) over the last axis, summed over the other axes."""
    if np.isnan(actual).any():
        return math.inf
    p, q = (np.maximum(x - x.max(-1, keepdims=True), -MASK_MAGNITUDE) for x in (reference, actual))
    weights = np.exp(p)
    total = weights.sum(-1)
    divergence = float(np.sum((weights * (p - q)).sum(-1) / total - np.log(total) + np.log(np.exp(q).sum(-1))))
    return math.inf if math.isnan(divergence) else divergence
