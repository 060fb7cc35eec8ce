"""Validate a bundle, batch by batch, on more samples than it stores."""

from __future__ import annotations

import itertools
import os
from dataclasses import dataclass

from ...exporters.data.dataset import find_insufficiency_reason
from ...exporters.data.references import ReferenceRunner
from ...exporters.data.samples import sample_stratified
from ...exporters.data.splits import DatasetSplit
from ...exporters.settings import use_torch_defaults
from ...runtime.bundle.cases import write_case
from ...runtime.bundle.directory import Bundle
from ...runtime.bundle.manifest import Evaluation
from ...runtime.errors import RunError
from ...runtime.execution.runner import Runner
from ...runtime.progress import iter_with_progress, log
from ...runtime.validation.batch_execution import run_stored_batch
from ...runtime.validation.comparator import Comparator
from ...runtime.validation.metric import Metric
from ...runtime.validation.tasks.selection import create_bundle_tasks

_WORST_SAMPLE_COUNT = 16
"""Enough to show which samples fail, and few compared with the stratified samples that are also stored."""


@dataclass
class Evaluator:
    reference_runner: ReferenceRunner
    split: DatasetSplit
    metric: Metric | None
    max_samples: int | None

    def evaluate(self, bundle: Bundle, runner: Runner) -> tuple[Evaluation, list[int]]:
        """Return the evaluation and the indices of the worst samples."""
        manifest, samples = bundle.manifest, self.split.validation_samples
        comparator = Comparator(manifest.outputs, manifest.budget, self.metric, create_bundle_tasks(bundle, runner))
        title = "the evaluation data"
        lazy_batches = list(
            self.split.iter_batches(samples, sample_stratified(len(samples), self.max_samples or len(samples)))
        )
        for lazy_batch in iter_with_progress(
            lazy_batches, f"{manifest.source} {manifest.precision}: validating the evaluation data, batch"
        ):
            with use_torch_defaults():
                batch = self.reference_runner.run(lazy_batch, is_complete=True)
            try:
                comparator.add(*next(run_stored_batch(batch, runner)), title, sample_indices=lazy_batch.positions)
            except RunError as error:
                comparator.errors.append(f"The run failed ({title}): {error}")
            if comparator.errors:
                break
        checks = comparator.compute_checks()
        return Evaluation(
            samples=comparator.sample_count, checks=checks, failures=comparator.list_failures(checks)
        ), comparator.list_worst_samples(_WORST_SAMPLE_COUNT)

    def record(self, bundle: Bundle, runner: Runner) -> None:
        """Evaluate a staged bundle, and store the worst samples in it."""
        evaluation, worst_indices = self.evaluate(bundle, runner)
        bundle.update_manifest(evaluation=evaluation)
        if not any(case.role == "worst" for case in bundle.manifest.cases):
            self._store_samples(bundle, worst_indices)

    def record_published(self, bundle: Bundle, runner: Runner) -> None:
        """Evaluate a published bundle. A failure is permanent; a pass is recorded only with sufficient samples."""
        manifest = bundle.manifest
        previous, (evaluation, worst_indices) = manifest.later_evaluation, self.evaluate(bundle, runner)
        if evaluation.failures:
            evaluation.failures = list(dict.fromkeys(evaluation.failures + (previous.failures if previous else [])))
            bundle.update_manifest(later_evaluation=evaluation)
            if os.access(bundle.path / "samples", os.W_OK):
                self._store_samples(bundle, worst_indices)
        elif previous and previous.failures:
            log.warning("%s passes on these samples, but its failure on earlier ones remains recorded.", bundle.path)
        elif reason := find_insufficiency_reason(self.split.validation_samples):
            log.warning("%s is within its budget on eval_data. That is not recorded, since %s.", bundle.path, reason)
        else:
            bundle.update_manifest(later_evaluation=evaluation)

    def _store_samples(self, bundle: Bundle, sample_indices: list[int]) -> None:
        manifest = bundle.manifest
        names = (f"worst_{index:03}" for index in itertools.count())
        unused_names = (name for name in names if not (bundle.path / "samples" / f"{name}.npz").exists())
        with use_torch_defaults():
            batches = map(
                self.reference_runner.run,
                self.split.iter_batches(self.split.validation_samples, sample_indices, "worst"),
            )
            cases = [write_case(bundle.path, name, batch) for batch, name in zip(batches, unused_names, strict=False)]
        hashes = bundle.compute_hashes(case.file for case in cases)
        bundle.update_manifest(cases=manifest.cases + cases, files=manifest.files | hashes)
