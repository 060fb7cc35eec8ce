"""One scorer per output type. It computes validation checks, and the seed gradient for quantization loss estimates."""

from __future__ import annotations

from ...bundle.manifest import Budget, OutputSpec
from .classes import AmbiguousScorer, ClassScorer, SegmentScorer
from .indices import IndexScorer
from .labels import LabelScorer, LevelScorer
from .scorer import Scorer
from .values import ProbabilityScorer, ValueScorer

_SCORERS: dict[str, type[Scorer]] = {
    "values": ValueScorer,
    "embedding": ValueScorer,
    "ranking": ValueScorer,
    "probabilities": ProbabilityScorer,
    "classes": ClassScorer,
    "tokens": ClassScorer,
    "segments": SegmentScorer,
    "indices": IndexScorer,
    "levels": LevelScorer,
    "transcript": ClassScorer,
    "detections": ClassScorer,
    "objects": ValueScorer,
    "boxes": ValueScorer,
}


def create_scorer(spec: OutputSpec, budget: Budget, is_float: bool = True) -> Scorer:
    """An output of kind "values" is scored as labels unless `is_float`."""
    if spec.kind == "values" and spec.may_be_classes and is_float:
        return AmbiguousScorer(spec, budget)
    return (LabelScorer if spec.kind == "values" and not is_float else _SCORERS[spec.kind])(spec, budget)
