"""Replace activations in the FP32 graph, which every precision then converts."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from ....exporters.calibration.calibrator import TorchCalibrator
from ....exporters.data.references import ReferenceRunner
from ....exporters.replacement.recovery import RecoveredModel, recover_accuracy
from ....graphs.precision.conversion_result import MAX_SIMULATED_LOSS, ConversionResult
from ....graphs.precision.measurements import SimulationResult
from ....graphs.recognition.entries import recognize_entries
from ....runtime.bundle.manifest import Activation, Budget, Manifest
from ....runtime.bundle.replacement import Replacement
from ....runtime.decisions import ConversionFailure
from ....runtime.engine.gpus import Target
from ....runtime.formats import INT8, RECIPES, Recipe
from ....runtime.progress import log
from ....runtime.report.replacement import format_advice
from ...analysis.speed import FloatBaseline
from .calibrator import create_calibrator
from .conversion import convert_captured_model, is_quantized
from .reference_set import ReferenceSet

_FIT_RECIPE = RECIPES[INT8.name]
"""Its search samples are held out from calibration, and its budget weights class scores by their probabilities."""
_MAX_OFFERED_LOSS = 0.5
"""A subset with this loss leaves half of the budget for rounding and for the validation samples."""


@dataclass(frozen=True)
class ReplacedModel:
    _references: ReferenceSet
    """Its conversions start from the replaced graph, and simulate only their own rounding."""
    _recovered: RecoveredModel
    _calibrator: TorchCalibrator
    """Compares with the original model."""
    _activations: list[Activation]
    """The catalog entries in the replaced graph."""
    _simulations: dict[str, SimulationResult] = field(default_factory=dict)
    _records: dict[str, Replacement] = field(default_factory=dict)
    """Both are keyed by the budget."""

    def convert(self, recipe: Recipe, target: Target, with_baseline: bool) -> ConversionResult:
        """Rounding gets the budget that the replacement leaves. If none is left, rounding is judged by itself."""
        loss = self._simulate(self._references.create_budget(recipe)).loss
        available_budget = 1 if loss > 1 else 1 - min(loss, MAX_SIMULATED_LOSS)
        result = convert_captured_model(self._references, recipe, target, with_baseline, available_budget)
        for item in filter(None, (result, result.baseline if recipe.policy.has_float_fallback else None)):
            budget = self._references.create_budget(recipe, is_quantized(item))
            if (simulation := self._simulate(budget)).loss > 1:
                detail = f"{simulation.worst_check}. {format_advice(self._create_record(budget))}"
                item.failure = ConversionFailure("replacement", detail=detail)
        return result

    def create_manifest_fields(self, result: ConversionResult, recipe: Recipe) -> dict[str, Any]:
        record = self._create_record(self._references.create_budget(recipe, is_quantized(result)))
        return {"replacement": record, "activations": self._activations}

    def complete_fallback(self, fallback: FloatBaseline, manifest: Manifest) -> None:
        """Set the fields that depend on the budget, which is tighter for `fallback` than in `manifest`."""
        fallback.replacement = self._create_record(fallback.budget)
        if not manifest.generation:
            fallback.value_ranges = self._references.input_analyzer.measure_value_ranges(
                fallback.create_bundle(manifest), self._references.model.inputs.is_elementwise
            )

    def _create_record(self, budget: Budget) -> Replacement:
        if (key := budget.model_dump_json()) not in self._records:
            record = self._records[key] = Replacement(activations=self._recovered.activations)
            if self._simulate(budget).loss > _MAX_OFFERED_LOSS:
                calibrator = self._with_budget(budget)
                rules, record.passing_count = self._recovered.find_passing_rules(calibrator, _MAX_OFFERED_LOSS)
                record.passing_rules = list(map(str, rules))
        return self._records[key]

    def _simulate(self, budget: Budget) -> SimulationResult:
        if (key := budget.model_dump_json()) not in self._simulations:
            self._simulations[key] = self._with_budget(budget).simulate(self._recovered.graph)
        return self._simulations[key]

    def _with_budget(self, budget: Budget) -> TorchCalibrator:
        return dataclasses.replace(self._calibrator, budget=budget, outlier_feeds={})


def replace_model_activations(references: ReferenceSet) -> ReplacedModel:
    model, inputs = references.model, references.model.inputs
    log.debug("%s: replacing activations", inputs.source.name)
    # A CPU session would add its own fusions, and the simulation is the same for every backend.
    calibrator = dataclasses.replace(
        create_calibrator(references, _FIT_RECIPE), lower_for_cpu=None, confirmation_batches=list
    )
    fit_budget = Budget(error=_FIT_RECIPE.max_error, kl=_FIT_RECIPE.max_kl)
    fit_calibrator = dataclasses.replace(calibrator, budget=fit_budget, metric=None)
    recovered = recover_accuracy(model.graph, inputs.options.replacement_rules, fit_calibrator, calibrator.budget)
    runner = ReferenceRunner(inputs.source, model.outputs, model.padding_mask, recovered.graph, runs_graph=True)
    replaced_references = dataclasses.replace(references, replaced_runner=runner)
    return ReplacedModel(replaced_references, recovered, calibrator, recognize_entries(recovered.graph.clone()))
