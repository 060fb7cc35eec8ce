"""Compare integers and booleans, such as a mask, by the fraction of values that differ."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...bundle.cases import ExpectedOutput
from ...bundle.manifest import Budget, Check, OutputSpec
from .scorer import WORST_SAMPLE_FACTOR, SampleOrigin, Scorer
from .values import ValueScorer

_MAX_LABELS_WITHOUT_BACKGROUND = 64
"""A sample with more labels is treated as a class map, whose most frequent value is the background."""
_MIN_LEVEL_COUNT = 32
"""With fewer distinct values, they may be classes or bins, where an adjacent value is a different result."""


@dataclass
class _Mismatch:
    mismatch_count: int
    compared_count: int
    origin: SampleOrigin

    @property
    def fraction(self) -> float:
        """0 for a single label, which is either right or wrong and so has no meaningful fraction."""
        return self.mismatch_count / self.compared_count if self.compared_count > 1 else 0


class LabelScorer(Scorer):
    def __init__(self, spec: OutputSpec, budget: Budget) -> None:
        super().__init__(spec, budget)
        self._samples: list[_Mismatch] = []

    def compute_checks(self) -> list[Check]:
        pooled = [sample for sample in self._samples if sample.origin.pooled]
        if not pooled:
            return []
        fraction = sum(sample.mismatch_count for sample in pooled) / max(
            1, sum(sample.compared_count for sample in pooled)
        )
        worst, worst_limit = (
            max(self._samples, key=lambda sample: sample.fraction),
            self._scale_limit(WORST_SAMPLE_FACTOR),
        )
        return [
            self._create_check("mismatch", "share of values that differ", fraction, self.budget.error),
            self._create_check("worst_mismatch", "worst sample's share", worst.fraction, worst_limit, worst.origin),
        ]

    def rank_samples(self) -> list[SampleOrigin]:
        return [
            sample.origin
            for sample in sorted(self._samples, key=lambda sample: -sample.mismatch_count / sample.compared_count)
        ]

    def compute_seed_gradient(self, y: np.ndarray, signs: np.ndarray, compared_fraction: float) -> np.ndarray:
        """Labels have no gradient."""
        return np.zeros_like(signs)

    def _add_sample(self, actual: np.ndarray, reference: np.ndarray, origin: SampleOrigin) -> None:
        # Count only foreground values: a mask is mostly background, which would dilute a lost object.
        values, counts = np.unique(reference, return_counts=True)
        background = values[counts.argmax()] if reference.size > _MAX_LABELS_WITHOUT_BACKGROUND else None
        foreground_count = int(np.sum((reference != background) | (actual != background)))
        compared_count = max(foreground_count, min(reference.size, _MAX_LABELS_WITHOUT_BACKGROUND), 1)
        self._samples.append(_Mismatch(int(np.sum(actual != reference)), compared_count, origin))


class LevelScorer(ValueScorer):
    """Floats that were truncated to integers, such as pixels. Any error can change one by 1, so that is tolerated."""

    def _prepare_comparison(self, actual: np.ndarray, expected: ExpectedOutput) -> tuple[np.ndarray, np.ndarray]:
        actual, reference = (np.atleast_1d(x).astype(np.float32) for x in (actual, expected.values))
        tolerance = 1 if len(np.unique(reference)) >= _MIN_LEVEL_COUNT else 0
        return actual - (actual - reference).clip(-tolerance, tolerance), reference
