"""Compare indices from TopK or ArgMax by the scores that they select, so that a swap between ties is no error."""

from __future__ import annotations

import numpy as np

from ...bundle.cases import ExpectedOutput
from ...formats import MASK_MAGNITUDE
from .values import ValueScorer


class IndexScorer(ValueScorer):
    def _prepare_comparison(self, actual: np.ndarray, expected: ExpectedOutput) -> tuple[np.ndarray, np.ndarray]:
        self._centered_tolerance = None  # This method already centers the scores.
        scores, axis, reference = expected.scores, self.spec.axis, np.atleast_1d(expected.values)
        assert scores is not None
        shape = list(scores.shape)
        shape[axis] = -1
        actual_indices, expected_indices = actual.reshape(shape), reference.reshape(shape)
        actual_scores = np.take_along_axis(scores, np.clip(actual_indices, 0, scores.shape[axis] - 1), axis)
        repeated = (np.diff(np.sort(actual_indices, axis), axis=axis) == 0).any(axis, keepdims=True)
        actual_scores = np.where(
            (actual_indices < 0) | (actual_indices >= scores.shape[axis]) | repeated, np.nan, actual_scores
        )
        # Center the scores, because a common offset would make any index look close.
        finite = np.abs(scores) < MASK_MAGNITUDE
        total, count = np.where(finite, scores, 0).sum(axis, keepdims=True), finite.sum(axis, keepdims=True)
        center, expected_scores = total / np.maximum(count, 1), np.take_along_axis(scores, expected_indices, axis)
        return (actual_scores - center).reshape(reference.shape), (expected_scores - center).reshape(reference.shape)
