"""The base class of task-level checks."""

from __future__ import annotations

import abc
from collections.abc import Sequence

import numpy as np

from ...bundle.cases import Batch
from ...bundle.manifest import Budget, Check

_FP16_BUDGET = 0.01
"""Within this budget only near-ties change a word, and the checks on the logits are the stricter ones."""
_MIN_CHANGE_LIMIT = 0.05
"""Validation has a few hundred words or detections, and one or two near-ties among them must not fail it."""


def compute_change_limit(budget: Budget) -> float:
    """The fraction of a task's results that may change."""
    return max(_MIN_CHANGE_LIMIT, budget.error / 2)


class Task(abc.ABC):
    def __init__(self, output: str, budget: Budget) -> None:
        self._output = output
        self._limit = compute_change_limit(budget) if budget.error > _FP16_BUDGET else None
        """The fraction of the task's results that may change."""

    def adjust_outputs(self, batch: Batch, actual: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """Return `actual` without the component of its error that is irrelevant to this task."""
        return actual

    @abc.abstractmethod
    def add(self, batch: Batch, actual: Sequence[np.ndarray], new_sample_mask: np.ndarray) -> None:
        """`new_sample_mask` marks the rows that are real samples and have not been seen before."""

    @abc.abstractmethod
    def compute_checks(self) -> list[Check]: ...
