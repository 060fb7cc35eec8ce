"""Convert a captured model to staged bundles. The result references the model only if validation needs it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ....exporters.calibration import devices
from ....exporters.settings import use_torch_defaults
from ....exporters.sources.base import ModuleSource
from ....runtime.bundle.directory import Bundle
from ....runtime.errors import InputError
from ....runtime.execution.runner import Runner
from ....runtime.validation.validator import EvaluationHook
from ...analysis.speed import FloatBaseline
from ...backends.base import Validator
from ..finishing import BuildRequest, GraphKey, StagedBundle, StagedExport, create_graph_key
from .artifacts import verify_final_results
from .capture import CapturedModel
from .conversion import convert_captured_model
from .reference_set import ReferenceSet, build_reference_set
from .replacement import ReplacedModel, replace_model_activations
from .writing import write_baseline, write_bundle


@use_torch_defaults()
def stage_bundles(model: CapturedModel, requests: Sequence[BuildRequest], directory: Path) -> StagedExport:
    """Write one bundle into `directory` for each distinct graph of `requests`."""
    inputs, drivers = model.inputs, list(dict.fromkeys(request.driver for request in requests if request.driver))
    for driver in () if inputs.options.generate else drivers:
        if messages := driver.find_unbuildable_nodes(model.graph, inputs.profile):
            raise InputError("\n".join(messages))
    quantized_keys = {request.graph_key for request in requests if request.recipe.activations}
    references = build_reference_set(model, directory, shares_calibration=len(quantized_keys) > 1)
    with_baseline = any(request.driver or request.planner for request in requests)
    replaced = replace_model_activations(references) if inputs.options.replacement_rules else None
    originals = _stage_originals(references, requests, directory) if replaced else {}
    bundles = {
        key: StagedBundle(
            *_stage_bundle(references, replaced, key, with_baseline, directory / f"{key[0]}-{index}"),
            originals.get(key),
        )
        for index, key in enumerate(dict.fromkeys(request.graph_key for request in requests))
    }
    verify_final_results(
        inputs.source, inputs.preprocess, references.split.validation_samples, bundles[requests[0].graph_key].bundle
    )
    hooks = [item.record for item in (references.create_evaluator(), inputs.loop) if item]
    is_single_forward = isinstance(inputs.source, ModuleSource) and not inputs.options.generate
    times_pytorch = is_single_forward and any(driver.times_pytorch for driver in drivers)
    run_pytorch = use_torch_defaults()(inputs.source.run_reference) if times_pytorch else None
    devices.release_gpu_cache()
    return StagedExport(directory, bundles, Validator(inputs.metric, _chain_hooks(hooks), run_pytorch))


def _chain_hooks(hooks: Sequence[EvaluationHook]) -> EvaluationHook | None:
    def run_hooks(bundle: Bundle, runner: Runner) -> None:
        for hook in hooks:
            hook(bundle, runner)

    return run_hooks if hooks else None


def _stage_originals(
    references: ReferenceSet, requests: Sequence[BuildRequest], directory: Path
) -> dict[GraphKey, FloatBaseline]:
    """Return the float graph with the original activations for each timed request. Each is converted once."""
    options, by_float_key, by_request_key = references.model.inputs.options, dict[GraphKey, FloatBaseline](), {}
    for request in (request for request in requests if request.driver):
        recipe = options.get_recipe(request.recipe.float_format.name)
        if (key := create_graph_key(recipe, request.target)) not in by_float_key:
            result = convert_captured_model(references, recipe, key[1], with_baseline=False)
            by_float_key[key] = write_baseline(references, result, recipe, directory / f"original-{len(by_float_key)}")
        by_request_key[request.graph_key] = by_float_key[key]
    return by_request_key


def _stage_bundle(
    references: ReferenceSet, replaced: ReplacedModel | None, key: GraphKey, with_baseline: bool, directory: Path
) -> tuple[Bundle, FloatBaseline | None]:
    precision, target = key
    recipe, baseline = references.model.inputs.options.get_recipe(precision), None
    if replaced:
        result = replaced.convert(recipe, target, with_baseline)
    else:
        result = convert_captured_model(references, recipe, target, with_baseline)
    if result.baseline:
        baseline_directory = directory.with_name(f"{directory.name}-baseline")
        baseline = write_baseline(references, result.baseline, recipe, baseline_directory)
        result.baseline = None  # This frees its weights.
    fields = replaced.create_manifest_fields(result, recipe) if replaced else {}
    bundle = write_bundle(references, result, recipe, directory, fields)
    if replaced and baseline and recipe.policy.has_float_fallback:
        replaced.complete_fallback(baseline, bundle.manifest)
    return bundle, baseline
