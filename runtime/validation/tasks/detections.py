"""Compare a detector's detections with the reference's."""

from __future__ import annotations

import abc
import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ...bundle.cases import Batch
from ...bundle.manifest import Budget, Check, CheckKind, OutputSpec
from ...media.outputs import is_per_image, slice_row
from . import matching
from .matching import IOU_THRESHOLDS, Candidates
from .replay import NmsTensors, Replayer, list_nms_nodes
from .task import Task, compute_change_limit

MIN_DETECTION_COUNT = 8
"""The minimum sample size for a mean in validation."""
_DEFAULT_THRESHOLD = 0.5
"""The score from which Transformers' detectors report an object by default."""
_NEAR_THRESHOLD_FRACTION, _NEAR_THRESHOLD_LOGITS = 0.25, 2
"""How far below a threshold a candidate still resembles a detection: 0.125 for 0.5, which is 2 logits lower."""
_MIN_SCORE_TOLERANCE = 0.05
"""A probability that moves by less has only crossed a threshold, or changed order with a neighbor's."""
_MIN_IOU_LOSS_LIMIT = 0.08
"""A mean IoU above 0.92 passes nine of COCO's ten thresholds."""
_IOU_LOSS_PER_ERROR = 1.5
"""At INT8's tolerance the limit is a mean IoU of 0.85, where each side is off by 4% of the box."""


class _Pair(NamedTuple):
    """One image in two runs."""

    source: Candidates
    aligned: Candidates
    """The other run's values for the same candidates, in the same order."""

    def compute_ious(self) -> np.ndarray:
        indices = self.source.detections[:, 1]
        return matching.compute_iou(self.source.boxes[indices], self.aligned.boxes[indices])

    def compute_score_changes(self) -> np.ndarray:
        indices = tuple(self.source.detections.T)
        return self.aligned.scores[indices] - self.source.scores[indices]


class _DetectionTask(Task):
    def __init__(self, output: str, budget: Budget) -> None:
        super().__init__(output, budget)
        self._limit = compute_change_limit(budget)
        self._iou_loss_limit = max(_MIN_IOU_LOSS_LIMIT, _IOU_LOSS_PER_ERROR * budget.error)
        self._score_tolerance = max(_MIN_SCORE_TOLERANCE, budget.error)
        self._expected_counts = collections.Counter[int]()
        self._matches: dict[int, list[tuple[float, np.ndarray]]] = collections.defaultdict(list)
        """By class: each actual detection's score, and whether it has a match at each of `IOU_THRESHOLDS`."""
        self._changed_count = self._near_changed_count = 0
        self._ious, self._near_ious = list[float](), list[float]()
        """Of the reference's detections, and of those that it has with a lowered threshold."""
        self._score_changes = list[float]()
        """Of the detections of both runs."""
        self._checks_scores = False
        """Set it for per-anchor logits, whose own checks are dominated by the background anchors."""

    def add(self, batch: Batch, actual: Sequence[np.ndarray], new_sample_mask: np.ndarray) -> None:
        if not new_sample_mask.any():
            return
        expected = [item.values for item in batch.expected]
        pairs = (
            self._pair_candidates(expected, actual, new_sample_mask),
            self._pair_candidates(actual, expected, new_sample_mask),
        )
        for expected_pair, actual_pair in zip(*pairs, strict=True):
            self._add_detections(expected_pair, actual_pair)
        if len(self._ious) < MIN_DETECTION_COUNT:
            for pair in self._pair_candidates(expected, actual, new_sample_mask, lowers_threshold=True):
                self._add_near_detections(pair)

    def compute_checks(self) -> list[Check]:
        is_matched = [row[0] for matches in self._matches.values() for _, row in matches]
        total_count, changed_count = len(is_matched) + self._expected_counts.total(), self._changed_count
        metrics: list[tuple[CheckKind, str, float, float | None]] = []
        if total_count:
            precisions = [
                matching.compute_average_precision(self._matches[class_index], count)
                for class_index, count in self._expected_counts.items()
            ]
            metrics.append(("matched", "detections matched with PyTorch's", 2 * sum(is_matched) / total_count, None))
            metrics.append(("average_precision", "mAP against PyTorch's", float(np.mean(precisions or [0])), None))
        ious, subject = self._ious, "detections"
        if len(ious) < min(MIN_DETECTION_COUNT, len(self._near_ious)):
            ious, subject = self._near_ious, "candidates near the score threshold"
            total_count, changed_count = total_count + len(ious), changed_count + self._near_changed_count
        if total_count:
            measure = f"share of {subject} that {'vanish or appear' if ious is self._ious else 'change'}"
            metrics.append(("changed_detections", measure, changed_count / total_count, self._limit))
        if ious:
            measure = f"mean IoU loss of {subject}"
            metrics.append(("iou_loss", measure, 1 - float(np.mean(ious)), self._iou_loss_limit))
        if self._score_changes:
            score_error = float(np.sqrt(np.mean(np.square(self._score_changes))))
            metrics.append(("score_error", "RMS score change of detections", score_error, self._score_tolerance))
        return [
            Check(output=self._output, kind=kind, measure=measure, value=value, limit=limit)
            for kind, measure, value, limit in metrics
        ]

    def count_near_detections(self, batch: Batch, new_sample_mask: np.ndarray) -> int:
        """The reference's detections with a lowered score threshold."""
        expected = [item.values for item in batch.expected]
        pairs = self._pair_candidates(expected, expected, new_sample_mask, lowers_threshold=True)
        return sum(len(pair.source.detections) for pair in pairs)

    @abc.abstractmethod
    def _pair_candidates(
        self,
        source: Sequence[np.ndarray],
        other: Sequence[np.ndarray],
        new_sample_mask: np.ndarray,
        lowers_threshold: bool = False,
    ) -> Iterator[_Pair]:
        """For each image, from the outputs of two runs."""

    def _add_detections(self, expected: _Pair, actual: _Pair) -> None:
        actual_matches, expected_matches = matching.match_detections(actual.source, expected.source)
        detections = actual.source.sort_detections()
        for (class_index, box_index), row in zip(detections.tolist(), actual_matches, strict=True):
            self._matches[class_index].append((float(actual.source.scores[class_index, box_index]), row))
        self._expected_counts.update(expected.source.detections[:, 0].tolist())
        appeared, vanished = detections[~actual_matches[:, 0]], expected.source.detections[~expected_matches[:, 0]]
        self._changed_count += matching.count_changed(appeared, *actual, self._score_tolerance)
        self._changed_count += matching.count_changed(vanished, *expected, self._score_tolerance)
        self._ious += expected.compute_ious().tolist()
        if self._checks_scores:
            self._score_changes += [*expected.compute_score_changes(), *actual.compute_score_changes()]

    def _add_near_detections(self, pair: _Pair) -> None:
        """Such a candidate has changed if it would have vanished from a threshold just below its score."""
        ious, scores = pair.compute_ious(), pair.source.scores[tuple(pair.source.detections.T)]
        tolerances = pair.source.scale_tolerance(self._score_tolerance, scores)
        is_unchanged = (np.abs(pair.compute_score_changes()) <= tolerances) & (ious >= IOU_THRESHOLDS[0])
        self._near_changed_count += int((~is_unchanged).sum())
        self._near_ious += ious.tolist()


class QueryDetections(_DetectionTask):
    """For a model such as DETR, with scores and a box for each of a fixed number of queries."""

    def __init__(self, specs: Sequence[OutputSpec], budget: Budget) -> None:
        kinds = [spec.kind for spec in specs]
        self._is_softmax = "detections" in kinds
        self._scores, self._boxes = kinds.index("detections" if self._is_softmax else "objects"), kinds.index("boxes")
        super().__init__(specs[self._scores].name, budget)

    def adjust_outputs(self, batch: Batch, actual: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """Weight each box's error by its query's best score in either run, with weight 1 from `_DEFAULT_THRESHOLD`.

        A query that detects nothing has an arbitrary box, which any rounding error moves.
        """
        boxes, logits = (batch.expected[index].values for index in (self._boxes, self._scores))
        probabilities = np.maximum(*map(self._compute_probabilities, (logits, actual[self._scores])))
        weights = np.minimum(probabilities.max(-1, keepdims=True) / _DEFAULT_THRESHOLD, 1)
        weighted = boxes + (actual[self._boxes] - boxes) * weights
        return [weighted if index == self._boxes else y for index, y in enumerate(actual)]

    def _compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        if self._is_softmax:
            return np.exp(logits - np.logaddexp.reduce(logits, -1, keepdims=True))[..., :-1]
        return np.exp(logits - np.logaddexp(logits, 0))

    def _pair_candidates(
        self,
        source: Sequence[np.ndarray],
        other: Sequence[np.ndarray],
        new_sample_mask: np.ndarray,
        lowers_threshold: bool = False,
    ) -> Iterator[_Pair]:
        threshold = _lower_threshold(_DEFAULT_THRESHOLD) if lowers_threshold else _DEFAULT_THRESHOLD
        for row in np.flatnonzero(new_sample_mask).tolist():
            yield _Pair(self._read_candidates(source, row, threshold), self._read_candidates(other, row, threshold))

    def _read_candidates(self, outputs: Sequence[np.ndarray], row: int, threshold: float) -> Candidates:
        scores = self._compute_probabilities(outputs[self._scores][row]).T
        return Candidates(
            matching.convert_to_corners(outputs[self._boxes][row]), scores, np.argwhere(scores > threshold)
        )


class SuppressedDetections(_DetectionTask):
    """For a model that ends in NonMaxSuppression. Detections are read from that node, whatever follows it."""

    def __init__(self, postprocess: ir.Model, budget: Budget) -> None:
        super().__init__(str(postprocess.graph.outputs[0].name), budget)
        self._has_centers = [x.attributes.get_int("center_point_box", 0) for x in list_nms_nodes(postprocess.graph)]
        self._replayer, self._lowered_replayer = Replayer(postprocess), Replayer(postprocess, _lower_threshold)
        self._is_per_image = self._checks_scores = is_per_image(postprocess)

    def _pair_candidates(
        self,
        source: Sequence[np.ndarray],
        other: Sequence[np.ndarray],
        new_sample_mask: np.ndarray,
        lowers_threshold: bool = False,
    ) -> Iterator[_Pair]:
        if not self._is_per_image:
            yield from self._replay_candidates(source, other, lowers_threshold)
            return
        for row in np.flatnonzero(new_sample_mask).tolist():
            yield from self._replay_candidates(slice_row(source, row), slice_row(other, row), lowers_threshold)

    def _replay_candidates(
        self, source: Sequence[np.ndarray], other: Sequence[np.ndarray], lowers_threshold: bool
    ) -> Iterator[_Pair]:
        replayer = self._lowered_replayer if lowers_threshold else self._replayer
        recording = replayer.record(source)
        if lowers_threshold and recording.has_empty_output:  # A threshold after NMS may have dropped all its results.
            return
        both_runs = map(self._read_candidates, (recording.nms_tensors, replayer.replay(other, recording)))
        for candidates, aligned in zip(*both_runs, strict=True):
            yield _Pair(candidates, dataclasses.replace(aligned, detections=aligned.detections[:0]))

    def _read_candidates(self, nms_tensors: Sequence[NmsTensors]) -> Iterator[Candidates]:
        for has_centers, (all_boxes, all_scores, selected) in zip(self._has_centers, nms_tensors, strict=True):
            for image, (boxes, scores) in enumerate(zip(all_boxes, all_scores, strict=True)):
                corners = matching.convert_to_corners(boxes) if has_centers else boxes
                yield Candidates(corners, scores, selected[selected[:, 0] == image, 1:])


class DetectionEvidence(Task):
    """Fails if the samples contain too few objects to measure how an approximate graph changes detections."""

    def __init__(self, detections: _DetectionTask, budget: Budget, exempts_examples: bool) -> None:
        """With `exempts_examples`, a smoke test on example inputs alone is not checked."""
        super().__init__(detections._output, budget)
        self._detections, self._is_required, self._count = detections, not exempts_examples, 0

    def add(self, batch: Batch, actual: Sequence[np.ndarray], new_sample_mask: np.ndarray) -> None:
        self._is_required |= batch.role == "data"
        if new_sample_mask.any() and self._count < MIN_DETECTION_COUNT:
            self._count += self._detections.count_near_detections(batch, new_sample_mask)

    def compute_checks(self) -> list[Check]:
        if not self._is_required or self._count >= MIN_DETECTION_COUNT:
            return []
        remedy = (
            f"the reference has {self._count} detections above or near its score threshold in the validation samples, "
            f"and {MIN_DETECTION_COUNT} are required; add more images that contain objects"
        )
        missing_count, measure = MIN_DETECTION_COUNT - self._count, "number of missing reference detections"
        return [
            Check(
                output=self._output,
                kind="missing_detections",
                measure=measure,
                value=missing_count,
                limit=0,
                where=remedy,
            )
        ]


def _lower_threshold(threshold: float) -> float:
    """A threshold between 0 and 1 is taken to be a probability, and any other a logit."""
    return threshold * _NEAR_THRESHOLD_FRACTION if 0 < threshold < 1 else threshold - _NEAR_THRESHOLD_LOGITS
