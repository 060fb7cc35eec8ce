"""Select the task-level checks that apply to a model."""

from __future__ import annotations

from collections.abc import Sequence

from ...bundle.directory import Bundle
from ...bundle.manifest import Budget, Manifest, OutputSpec
from ...execution.runner import Runner
from ...generation.generator import Generator
from .detections import DetectionEvidence, QueryDetections, SuppressedDetections
from .task import Task
from .word_error import CtcWordError, GeneratedWordError


def create_output_tasks(outputs: Sequence[OutputSpec], budget: Budget) -> list[Task]:
    """Return the tasks that need only the outputs, so that the precision search can use them too."""
    tasks: list[Task] = [CtcWordError(index, x, budget) for index, x in enumerate(outputs) if x.kind == "transcript"]
    return [*tasks, QueryDetections(outputs, budget)] if _has_queries(outputs) else tasks


def create_bundle_tasks(bundle: Bundle, runner: Runner) -> list[Task]:
    """Return the tasks that need a complete bundle."""
    manifest, generation = bundle.manifest, bundle.manifest.generation
    if manifest.postprocess:
        detections = SuppressedDetections(bundle.load_postprocess_model(), manifest.budget)
        return [detections, *_require_evidence(manifest, detections)]
    if _has_queries(manifest.outputs):
        return _require_evidence(manifest, QueryDetections(manifest.outputs, manifest.budget))
    if generation and generation.has_media_input and manifest.samples == "held out":
        return [GeneratedWordError(Generator(bundle, runner), generation, manifest.outputs[0], manifest.budget)]
    return []


def _has_queries(outputs: Sequence[OutputSpec]) -> bool:
    kinds = {spec.kind for spec in outputs}
    return "boxes" in kinds and not kinds.isdisjoint({"detections", "objects"})


def _require_evidence(manifest: Manifest, detections: QueryDetections | SuppressedDetections) -> list[Task]:
    """A recorded evaluation has had this check on more samples than the bundle stores."""
    if not manifest.is_approximate or manifest.evaluation:
        return []
    return [DetectionEvidence(detections, manifest.budget, exempts_examples=manifest.samples == "example")]
