"""The geometry of comparing two sets of detections."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

IOU_THRESHOLDS = np.arange(10, 20) / 20
"""COCO's thresholds. At or above the first, two boxes are the same object."""
_LOW_PROBABILITY = 0.25
"""Below it, a sigmoid's slope is about proportional to its value, and so is the effect of a rounding error."""


@dataclass
class Candidates:
    """One image's candidates, and which of them are detections."""

    boxes: np.ndarray
    """By two opposite corners."""
    scores: np.ndarray
    """(classes, boxes)"""
    detections: np.ndarray
    """A class index and a box index in each row."""

    def sort_detections(self) -> np.ndarray:
        """By descending score."""
        return self.detections[np.argsort(-self.scores[tuple(self.detections.T)], kind="stable")]

    def scale_tolerance(self, tolerance: float, scores: np.ndarray) -> np.ndarray:
        """The change in each of `scores` that is a near-tie, given that of a probability near 0.5."""
        finite = self.scores[np.isfinite(self.scores)]
        if ((finite >= 0) & (finite <= 1)).all():
            return tolerance * np.minimum(1, scores / _LOW_PROBABILITY)
        return tolerance * np.maximum(1, np.abs(scores))


def compute_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Row by row, with broadcasting. A box without area overlaps only its equal."""
    a, b = (np.sort(boxes.reshape(-1, 2, 2), 1) for boxes in (first, second))
    with np.errstate(all="ignore"):
        intersection = (np.minimum(a[:, 1], b[:, 1]) - np.maximum(a[:, 0], b[:, 0])).clip(0).prod(1)
        union = (a[:, 1] - a[:, 0]).prod(1) + (b[:, 1] - b[:, 0]).prod(1) - intersection
        return np.nan_to_num(np.where(union > 0, intersection / union, np.isclose(a, b, 1e-2).all((1, 2))))


def convert_to_corners(boxes: np.ndarray) -> np.ndarray:
    centers, sizes = boxes[:, :2], boxes[:, 2:]
    return np.concatenate([centers - sizes / 2, centers + sizes / 2], 1)


def match_detections(actual: Candidates, expected: Candidates) -> tuple[np.ndarray, np.ndarray]:
    """Each actual detection, in `sort_detections` order, takes the free expected one of its class with the best IoU.

    Return whether each actual and each expected detection has a match, as (detections, `IOU_THRESHOLDS`).
    """
    classes, boxes = expected.detections[:, 0], expected.boxes[expected.detections[:, 1]]
    is_free = np.ones((len(IOU_THRESHOLDS), len(classes)), bool)
    is_matched = np.zeros((len(actual.detections), len(IOU_THRESHOLDS)), bool)
    for row, (class_index, box_index) in enumerate(actual.sort_detections().tolist()):
        ious = np.where(is_free & (classes == class_index), compute_iou(actual.boxes[box_index], boxes), 0)
        is_matched[row] = hits = ious.max(1, initial=0) >= IOU_THRESHOLDS
        if hits.any():
            is_free[hits, ious[hits].argmax(1)] = False
    return is_matched, ~is_free.T


def count_changed(unmatched: np.ndarray, source: Candidates, other: Candidates, score_tolerance: float) -> int:
    """Count the `unmatched` detections of `source` that are not near-ties.

    For a near-tie, `other` has an unreported candidate with the same class, an overlapping box and about that score.
    """
    tolerances = source.scale_tolerance(score_tolerance, source.scores[tuple(unmatched.T)])
    changed_count = 0
    for (class_index, box_index), tolerance in zip(unmatched, tolerances, strict=True):
        is_tied = np.abs(other.scores[class_index] - source.scores[class_index, box_index]) <= tolerance
        is_tied[other.detections[other.detections[:, 0] == class_index, 1]] = False
        changed_count += not (compute_iou(source.boxes[box_index], other.boxes[is_tied]) >= IOU_THRESHOLDS[0]).any()
    return changed_count


def compute_average_precision(matches: list[tuple[float, np.ndarray]], expected_count: int) -> float:
    """The area under the precision-recall curve, as a mean over `IOU_THRESHOLDS`."""
    if not matches:
        return 0
    is_matched = np.stack([row for _, row in sorted(matches, key=lambda item: -item[0])])
    precision = is_matched.cumsum(0) / np.arange(1, len(is_matched) + 1)[:, None]
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return float((envelope * is_matched).sum(0).mean() / expected_count)
