"""Task metrics, such as accuracy and perplexity. They are only reported; the scorers' checks decide the verdict."""

from __future__ import annotations

import abc
import collections

import numpy as np

from ...bundle.manifest import Check, CheckKind, OutputSpec

_MAX_PAIRWISE_SAMPLES = 1024
"""Bounds the cost of pairwise comparison, which is quadratic in the sample count."""
_NEIGHBOR_COUNT = 10
"""About a page of search results."""
_MIN_CLASS_MAP_SIZE = 64
"""An integer output with at least this many values per sample is treated as a class map."""
_MAX_CLASSES = 4096
"""Larger integers are token ids or sizes, not class indices."""


class TaskMetric(abc.ABC):
    def __init__(self, spec: OutputSpec) -> None:
        self.spec = spec

    @abc.abstractmethod
    def add(self, actual: np.ndarray, reference: np.ndarray, targets: np.ndarray | None) -> None:
        """Add one sample: a single row, or a row per position."""

    @abc.abstractmethod
    def compute_checks(self) -> list[Check]: ...

    def _create_report_check(self, kind: CheckKind, measure: str, value: float, baseline: float | None = None) -> Check:
        return Check(output=self.spec.name, kind=kind, measure=measure, value=value, baseline=baseline, limit=None)


class TopOneAgreement(TaskMetric):
    """Also applies to outputs of kind "values", if the data has labels for them."""

    def __init__(self, spec: OutputSpec) -> None:
        super().__init__(spec)
        self._agreement_count = self._row_count = self._labeled_count = 0
        self._correct_counts = np.zeros(2)

    def add(self, actual: np.ndarray, reference: np.ndarray, targets: np.ndarray | None) -> None:
        if self.spec.kind == "values" and targets is None and not self.spec.may_be_classes:
            return
        is_index = self.spec.kind == "indices"
        actual_classes, expected_classes = (x if is_index else x.argmax(self.spec.axis) for x in (actual, reference))
        self._agreement_count, self._row_count = (
            self._agreement_count + int(np.sum(actual_classes == expected_classes)),
            self._row_count + expected_classes.size,
        )
        if targets is not None and self.spec.kind != "tokens" and expected_classes.size == targets.size:
            self._correct_counts += [
                np.sum(actual_classes.ravel() == targets),
                np.sum(expected_classes.ravel() == targets),
            ]
            self._labeled_count += int(np.sum(targets >= 0))

    def compute_checks(self) -> list[Check]:
        measure = "agreement" if self.spec.kind == "indices" else "top-1 agreement"
        results = (
            [self._create_report_check("agreement", measure, self._agreement_count / self._row_count)]
            if self._row_count
            else []
        )
        return results + (
            [self._create_report_check("accuracy", "accuracy", *self._correct_counts / self._labeled_count)]
            if self._labeled_count
            else []
        )


class Perplexity(TaskMetric):
    def __init__(self, spec: OutputSpec) -> None:
        super().__init__(spec)
        self._losses, self._count = np.zeros(2), 0

    def add(self, actual: np.ndarray, reference: np.ndarray, targets: np.ndarray | None) -> None:
        if targets is not None and (has_target := targets >= 0).any():
            self._losses += [
                _compute_cross_entropy(scores[has_target], targets[has_target]) for scores in (actual, reference)
            ]
            self._count += int(has_target.sum())

    def compute_checks(self) -> list[Check]:
        with np.errstate(all="ignore"):
            perplexities = np.nan_to_num(np.exp(self._losses / self._count), nan=np.inf, posinf=np.inf)
        return [self._create_report_check("perplexity", "perplexity", *perplexities)] if self._count else []


class _PairwiseMetric(TaskMetric):
    """Stores the first `_MAX_PAIRWISE_SAMPLES` samples for pairwise comparison."""

    def __init__(self, spec: OutputSpec) -> None:
        super().__init__(spec)
        self._samples: list[np.ndarray] = []

    def add(self, actual: np.ndarray, reference: np.ndarray, targets: np.ndarray | None) -> None:
        if len(self._samples) < _MAX_PAIRWISE_SAMPLES and (
            not self._samples or self._samples[0].shape[1] == reference.size
        ):
            self._samples.append(np.nan_to_num(np.stack([actual.ravel(), reference.ravel()]).astype(np.float32)))


class NeighborOverlap(_PairwiseMetric):
    def compute_checks(self) -> list[Check]:
        count = min(_NEIGHBOR_COUNT, len(self._samples) // 4)
        if not count:
            return []
        nearest = []
        for vectors in np.stack(self._samples, 1).astype(np.float64):
            unit_vectors = vectors / np.maximum(
                np.linalg.norm(vectors, axis=1, keepdims=True), np.finfo(np.float64).tiny
            )
            similarity = unit_vectors @ unit_vectors.T
            np.fill_diagonal(similarity, -np.inf)
            nearest.append(np.argsort(-similarity, axis=1, kind="stable")[:, :count])
        overlap = (nearest[0][:, :, None] == nearest[1][:, None, :]).any(2).mean()
        return [self._create_report_check("neighbours", f"overlap of the {count} nearest neighbours", overlap)]


class RankAgreement(_PairwiseMetric):
    def compute_checks(self) -> list[Check]:
        if not self._samples:
            return []
        actual, reference = (np.sign(x[:, None] - x) for x in np.stack(self._samples, 1)[..., 0])
        is_ordered = reference != 0
        return (
            [self._create_report_check("order", "pairs in the same order", (actual == reference)[is_ordered].mean())]
            if is_ordered.any()
            else []
        )


class MeanIou(TaskMetric):
    """The mean over classes of the intersection over union between the actual class map and PyTorch's."""

    def __init__(self, spec: OutputSpec) -> None:
        super().__init__(spec)
        self._intersections, self._unions = collections.Counter[int](), collections.Counter[int]()

    def add(self, actual: np.ndarray, reference: np.ndarray, targets: np.ndarray | None) -> None:
        if self.spec.kind == "segments":
            actual, reference = (
                add_background_class(x, self.spec.axis).argmax(self.spec.axis) for x in (actual, reference)
            )
        is_map = reference.dtype.kind != "f" and reference.ndim > 2 and reference.size >= _MIN_CLASS_MAP_SIZE
        if is_map and all(x.min() >= 0 and x.max() < _MAX_CLASSES for x in (actual, reference)):
            is_equal = actual == reference
            for counter, class_indices in (
                (self._intersections, reference[is_equal]),
                (self._unions, reference),
                (self._unions, actual[~is_equal]),
            ):
                counter.update(dict(enumerate(np.bincount(class_indices.ravel().astype(np.intp)).tolist())))

    def compute_checks(self) -> list[Check]:
        ious = [self._intersections[class_index] / count for class_index, count in self._unions.items() if count]
        return [self._create_report_check("iou", "mean IoU with PyTorch's mask", float(np.mean(ious)))] if ious else []


_TASK_METRICS: dict[str, tuple[type[TaskMetric], ...]] = {
    "values": (TopOneAgreement, MeanIou),
    "classes": (TopOneAgreement,),
    "probabilities": (TopOneAgreement,),
    "tokens": (Perplexity, TopOneAgreement),
    "segments": (MeanIou,),
    "embedding": (NeighborOverlap,),
    "ranking": (RankAgreement,),
    "indices": (TopOneAgreement, MeanIou),
}


def create_task_metrics(spec: OutputSpec) -> list[TaskMetric]:
    return [metric_class(spec) for metric_class in _TASK_METRICS.get(spec.kind, ())]


def add_background_class(scores: np.ndarray, axis: int) -> np.ndarray:
    """Prepend a background class with logit 0 if `scores` has a single channel on `axis`."""
    return scores if scores.shape[axis] > 1 else np.concatenate([np.zeros_like(scores), scores], axis)


def _compute_cross_entropy(scores: np.ndarray, targets: np.ndarray) -> float:
    scores = scores - scores.max(-1, keepdims=True)
    target_scores = np.take_along_axis(scores, targets[:, None], -1)[:, 0]
    return float(np.sum(np.log(np.exp(scores).sum(-1, dtype=np.float64)) - target_scores))
