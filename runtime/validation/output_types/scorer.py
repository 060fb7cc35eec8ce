"""The base class of the scorers for all output types."""

from __future__ import annotations

import abc
import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...bundle.cases import ExpectedOutput
from ...bundle.manifest import Budget, Check, CheckKind, OutputSpec
from .task_metrics import create_task_metrics

WORST_SAMPLE_FACTOR = 5
"""In correct models, the worst of a few thousand samples has up to about three times the overall error."""
GROSS_ERROR = 0.5
"""Above this relative error, a sample or a slice fails at any precision."""
_MIN_GROUP_SIZE = 8
"""The mean of fewer samples varies about as much as one sample does."""
_BOUNDARY_FACTOR = 2
"""The first and last positions of a sequence, and the example input, often have a larger error than the rest."""


@dataclass(frozen=True)
class SampleGroup:
    """Samples that must pass as a separate set, since a user may rely on them alone."""

    name: str
    factor: float = 1
    min_size: int = _MIN_GROUP_SIZE

    def get_limit_factor(self, member_count: int) -> float:
        """Return the group's limit as a multiple of `budget.error`."""
        return self.factor if member_count >= self.min_size else WORST_SAMPLE_FACTOR


EXAMPLE_GROUP = SampleGroup("your example input", _BOUNDARY_FACTOR, min_size=1)
_BOUNDARY_GROUPS = {
    SampleGroup("first positions", _BOUNDARY_FACTOR): slice(1),
    SampleGroup("last positions", _BOUNDARY_FACTOR): slice(-1, None),
}


@dataclass(frozen=True)
class SampleOrigin:
    """Where a sample comes from."""

    title: str
    case: str | None = None
    sample: int | None = None
    pooled: bool = True
    """If false, the sample counts only toward the worst sample and its group, not toward the overall error."""
    group: SampleGroup | None = None


class Scorer(abc.ABC):
    """Accumulates the batches of one output, storing a few statistics per sample."""

    def __init__(self, spec: OutputSpec, budget: Budget) -> None:
        self.spec, self.budget, self._task_metrics = spec, budget, create_task_metrics(spec)

    def add(self, actual: np.ndarray, expected: ExpectedOutput, origins: Sequence[SampleOrigin]) -> None:
        """`origins` has one entry per sample of the batch."""
        actual_values, expected_values = np.atleast_1d(expected.select(actual)), np.atleast_1d(expected.values)
        actual, reference = self._prepare_comparison(actual_values, expected)
        # The first axis is not the batch axis.
        if expected.positions is None and len(reference) != len(origins):
            with np.errstate(all="ignore"):
                pooled = any(origin.pooled for origin in origins)
                self._add_sample(actual[None], reference[None], dataclasses.replace(origins[0], pooled=pooled))
            return
        row_offsets = np.searchsorted(expected.get_sample_indices(), np.arange(len(origins) + 1))
        with np.errstate(all="ignore"):
            for origin, start, stop in zip(origins, row_offsets, row_offsets[1:], strict=False):
                rows = slice(start, stop)
                if start < stop:
                    self._add_sequence(actual[rows], reference[rows], origin, expected.positions is not None)
                for metric in self._task_metrics if origin.pooled and expected_values[rows].size else ():
                    metric.add(
                        actual_values[rows],
                        expected_values[rows],
                        None if expected.targets is None else expected.targets[rows],
                    )

    def compute_task_metrics(self) -> list[Check]:
        """Return the task metrics, which are only reported. `compute_checks` returns the checks with limits."""
        return [check for metric in self._task_metrics for check in metric.compute_checks()]

    @abc.abstractmethod
    def compute_checks(self) -> list[Check]: ...

    @abc.abstractmethod
    def rank_samples(self) -> list[SampleOrigin]:
        """Return the samples in order of descending error."""

    @abc.abstractmethod
    def compute_seed_gradient(self, y: np.ndarray, signs: np.ndarray, compared_fraction: float) -> np.ndarray:
        """Return a gradient for the output `y` such that the mean of (gradient · error)² is the fraction of the budget
        used.

        `signs` is random, and 0 where a value is not compared. `compared_fraction` is the fraction of values that are.
        """

    @abc.abstractmethod
    def _add_sample(self, actual: np.ndarray, reference: np.ndarray, origin: SampleOrigin) -> None: ...

    def _add_sequence(self, actual: np.ndarray, reference: np.ndarray, origin: SampleOrigin, is_sequence: bool) -> None:
        self._add_sample(actual, reference, origin)
        for group, positions in _BOUNDARY_GROUPS.items() if is_sequence and origin.pooled else ():
            self._add_sample(
                actual[positions], reference[positions], dataclasses.replace(origin, pooled=False, group=group)
            )

    def _prepare_comparison(self, actual: np.ndarray, expected: ExpectedOutput) -> tuple[np.ndarray, np.ndarray]:
        return actual, np.atleast_1d(expected.values)

    def _scale_limit(self, factor: float) -> float:
        return max(self.budget.error, min(factor * self.budget.error, GROSS_ERROR))

    def _create_check(
        self, kind: CheckKind, measure: str, value: float, limit: float | None, location: SampleOrigin | str = ""
    ) -> Check:
        check = Check(output=self.spec.name, kind=kind, measure=measure, value=value, limit=limit)
        if isinstance(location, SampleOrigin):
            check.case, check.sample, location = (
                location.case,
                location.sample,
                f"{location.title}, sample {location.sample}",
            )
        check.where, check.value = location, math.inf if math.isnan(value) else value
        return check
