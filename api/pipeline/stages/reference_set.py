"""Run the reference once, and store the samples that every precision of an export shares."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from ....exporters.data import polygraphy_files
from ....exporters.data.references import ReferenceRunner
from ....exporters.data.rollouts import Rollouts
from ....exporters.data.samples import LazyBatch
from ....exporters.data.splits import DatasetSplit
from ....exporters.data.validation_cases import ValidationCases
from ....exporters.eager.shape_limits import explain_rejections
from ....exporters.generation.cases import GenerationCases, GenerationReferenceRunner
from ....exporters.measurement_cache import MeasurementCache
from ....graphs.precision.measurements import CalibrationStats
from ....runtime.bundle.cases import Batch, read_batch, write_case
from ....runtime.bundle.manifest import Budget, Case, HalfPrecision
from ....runtime.bundle.preprocessing import PreprocessingConfig
from ....runtime.formats import Recipe
from ....runtime.shapes import cast_feed
from ....runtime.validation.metric import probe_metric
from ...analysis.evaluate import Evaluator
from .artifacts import write_artifacts
from .capture import CapturedModel
from .half_precision import compare_with_fp32
from .limits import InputAnalyzer

BatchReader = Callable[[], Iterator[Batch]]


@dataclass(frozen=True)
class ReferenceSet:
    model: CapturedModel
    directory: Path
    """Contains the files of `cases`, the tokenizer and the postprocessing graph."""
    split: DatasetSplit
    runner: ReferenceRunner
    case_builder: ValidationCases
    cases: list[Case]
    preprocessing: PreprocessingConfig | None
    input_analyzer: InputAnalyzer
    point_cache: MeasurementCache | None
    half_precision: HalfPrecision | None
    stats_cache: dict[tuple[str, str], CalibrationStats] = field(default_factory=dict)
    replaced_runner: ReferenceRunner | None = None
    """Runs the FP32 graph with replaced activations. Conversions are compared with it, and validation is not."""

    @property
    def graph(self) -> ir.Model:
        """The FP32 graph that each precision converts."""
        return (self.replaced_runner and self.replaced_runner.model) or self.model.graph

    def create_budget(self, recipe: Recipe, is_quantized: bool = True) -> Budget:
        """`auto` has the budget of its float format if its graph is not quantized."""
        inputs = self.model.inputs
        budget = inputs.options.create_budget(recipe.name, recipe.policy.has_float_fallback and not is_quantized)
        budget.about_mean = inputs.dataset.origin != "example"
        if inputs.metric:
            budget.metric_answers = probe_metric(inputs.metric, self.model.outputs, budget, self.read_opt_batch())
        return budget

    def read_opt_batch(self) -> Batch:
        case = next(case for case in self.cases if case.role == "usual")
        return read_batch(self.directory, self.model.inputs.profile, case)

    def cache_batches(self, key: str, lazy_batches: Iterable[LazyBatch]) -> BatchReader:
        """Return a reader of `lazy_batches` with their reference outputs, which are computed lazily, once per `key`."""
        directory = self.directory / "cache" / ("replaced" if self.replaced_runner else "original") / key

        def read_batches() -> Iterator[Batch]:
            if key not in self._cached_cases:
                directory.mkdir(parents=True, exist_ok=True)
                batches = enumerate(map((self.replaced_runner or self.runner).run, lazy_batches))
                self._cached_cases[key] = [write_case(directory, str(index), batch) for index, batch in batches]
            return (read_batch(directory, self.model.inputs.profile, case) for case in self._cached_cases[key])

        return read_batches

    @functools.cached_property
    def _cached_cases(self) -> dict[str, list[Case]]:
        return {}

    def create_evaluator(self) -> Evaluator | None:
        """Return None if `cases` contain all of `eval_data`. An evaluator keeps the PyTorch model in memory."""
        inputs = self.model.inputs
        evaluation, max_samples = inputs.dataset.evaluation, inputs.options.max_samples
        sample_count = min(len(evaluation or ()), max_samples or math.inf)
        if evaluation and (self.runner.has_subsampled or self.case_builder.sample_count < sample_count):
            return Evaluator(self.runner, self.split, inputs.metric, max_samples)
        return None


def build_reference_set(model: CapturedModel, directory: Path, shares_calibration: bool) -> ReferenceSet:
    """Set `shares_calibration` if several graphs will quantize activations."""
    inputs, output_names = model.inputs, [spec.name for spec in model.outputs]
    source, options = inputs.source, inputs.options
    rollouts = Rollouts(source, options.feedback, output_names, model.graph) if options.feedback else None
    split = DatasetSplit(model.graph, inputs.dataset, options.max_samples, rollouts)
    runner_type, builder_type = (
        (GenerationReferenceRunner, GenerationCases) if options.generate else (ReferenceRunner, ValidationCases)
    )
    runner = runner_type(source, model.outputs, model.padding_mask, model.graph)
    case_builder = builder_type(runner, model.graph, split, inputs.shape_sampler)
    batches = case_builder.iter_batches(inputs.dataset.origin == "held out")
    with explain_rejections(source.run_reference, source.example, inputs.profile):
        cases = [write_case(directory, f"{index:03}", batch) for index, batch in enumerate(batches)]
    half_precision = compare_with_fp32(model, directory, cases)
    if complete_batches := [
        (cast_feed(inputs.bundle_inputs, feed), outputs) for feed, outputs in case_builder.complete_batches
    ]:
        polygraphy_files.write_files(directory / "polygraphy", complete_batches, output_names)
    case_builder.complete_batches.clear()
    preprocessing = write_artifacts(source, inputs.preprocess, inputs.profile, split.validation_samples, directory)
    input_analyzer = InputAnalyzer(model.graph, runner, split, list(options.feedback.values()))
    point_cache = MeasurementCache(directory / "cache" / "calibration") if shares_calibration else None
    return ReferenceSet(
        model, directory, split, runner, case_builder, cases, preprocessing, input_analyzer, point_cache, half_precision
    )
