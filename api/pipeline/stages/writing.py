"""Write a converted graph, its samples and its manifest as a staged bundle."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ....exporters.generation.source import GenerativeSource
from ....exporters.sources.catalog_entry import CatalogSource
from ....graphs import edit
from ....graphs.assertions import insert_shape_assertions
from ....graphs.cache.lowering import add_kv_cache
from ....graphs.precision.conversion_result import ConversionResult
from ....runtime.bundle import onnx_io
from ....runtime.bundle.cases import Batch, write_case
from ....runtime.bundle.directory import ENCODER, MODEL, POSTPROCESS, TOKENIZER, Bundle, hash_files
from ....runtime.bundle.input_limits import InputLimits
from ....runtime.bundle.manifest import Case, Manifest
from ....runtime.formats import Recipe
from ....runtime.host import machine, memory
from ....runtime.media.outputs import is_per_image
from ....runtime.progress import log
from ....runtime.report.decisions import render_choice, render_decision, render_failure
from ...analysis.speed import FloatBaseline
from ...analysis.trace import trace_before_lowering
from ..reference import save_reference
from .capture import ExportInputs
from .conversion import can_clip_inputs, is_quantized
from .reference_set import ReferenceSet


def write_bundle(
    references: ReferenceSet, result: ConversionResult, recipe: Recipe, directory: Path, fields: Mapping[str, Any]
) -> Bundle:
    """`fields` override those of the manifest."""
    model, inputs = references.model, references.model.inputs
    log.debug("%s %s: writing", inputs.source.name, recipe.name)
    _copy_shared_files(references.directory, directory)
    is_replaced = bool(inputs.options.replacement_rules)
    if recipe.is_reduced_precision or is_replaced:
        save_reference(inputs.source, model.graph, directory)
    generation_fields = _write_graph(inputs, result.model, directory)
    extra_batches = enumerate(_iter_extra_batches(references, result, recipe))
    cases = references.cases + [write_case(directory, f"{x.role}_{index:03}", x) for index, x in extra_batches]
    bundle = Bundle(
        directory, _create_manifest(references, result, recipe, cases).with_fields(**fields, **generation_fields)
    )
    if generation_fields:
        memory.release_memory(sum(tensor.nbytes for tensor in onnx_io.iter_tensors(model.graph)))
    if generation_fields or inputs.backend.has_fused_operators:
        trace_before_lowering(bundle, result.model)
    bundle.update_manifest(files=hash_files(directory))
    if (is_replaced or can_clip_inputs(result, recipe)) and not generation_fields:
        value_ranges = references.input_analyzer.measure_value_ranges(bundle, inputs.is_elementwise)
        bundle.update_manifest(input_limits=bundle.manifest.input_limits.with_value_ranges(value_ranges))
    bundle.save()
    return bundle


def write_baseline(
    references: ReferenceSet, baseline: ConversionResult, recipe: Recipe, directory: Path
) -> FloatBaseline:
    """`baseline` is the float graph of a bundle that is quantized with `recipe`."""
    directory.mkdir()
    _write_graph(references.model.inputs, baseline.model, directory)
    decisions = [render_decision(decision, recipe) for decision in baseline.decisions]
    budget = references.create_budget(recipe, is_quantized=False)
    return FloatBaseline(directory, baseline.layers, decisions, budget, baseline.failure)


def _copy_shared_files(source_directory: Path, directory: Path) -> None:
    for name in ("samples", "polygraphy", TOKENIZER):
        if (source_directory / name).exists():
            shutil.copytree(source_directory / name, directory / name)
    for file in source_directory.glob(f"{POSTPROCESS}*"):
        shutil.copy(file, directory)


def _write_graph(inputs: ExportInputs, model: ir.Model, directory: Path) -> dict[str, Any]:
    """Return the manifest fields that a key-value cache changes, if the model gets one."""

    def save_lowered(graph: ir.Model, path: Path) -> None:
        inputs.backend.lower(graph)
        path.parent.mkdir(exist_ok=True)
        onnx_io.save_model(graph, path)

    if not isinstance(inputs.source, GenerativeSource):
        insert_shape_assertions(model, inputs.shape_sampler.rules)
        save_lowered(model.clone(), directory / MODEL)
        return {}
    cached = add_kv_cache(model, inputs.profile, inputs.source.context, inputs.backend.cache_layout)
    save_lowered(cached.decoder, directory / MODEL)
    if cached.encoder_model:
        save_lowered(cached.encoder_model, directory / ENCODER / MODEL)
    generation = inputs.source.get_generation_spec(inputs.profile).model_copy(update={"encoder": cached.encoder})
    return {"generation": generation, "inputs": cached.inputs, "feedback": cached.feedback, "shape_rules": []}


def _iter_extra_batches(references: ReferenceSet, result: ConversionResult, recipe: Recipe) -> Iterator[Batch]:
    """Yield the precision-dependent validation batches: an exhaustive sweep, or inputs that reach the clamps."""
    inputs = references.model.inputs
    if isinstance(inputs.source, CatalogSource) and inputs.is_elementwise:
        if recipe.is_reduced_precision:
            yield from inputs.source.iter_exhaustive_batches(
                inputs.profile[0], recipe.float_format, result.io_scales.get("x")
            )
    # Quantized values saturate by design, and a replacement is fitted to the data. Input limits cover both.
    elif not recipe.is_quantized and not inputs.options.replacement_rules:
        reduced_graph = result.model if recipe.is_reduced_precision and not inputs.options.generate else None
        budget, opt_batch = references.create_budget(recipe), references.read_opt_batch()
        if batch := references.case_builder.create_amplified_batch(
            reduced_graph, inputs.bundle_inputs, budget, opt_batch
        ):
            yield batch


def _create_manifest(references: ReferenceSet, result: ConversionResult, recipe: Recipe, cases: list[Case]) -> Manifest:
    model, inputs = references.model, references.model.inputs
    source, options, sample_count = inputs.source, inputs.options, references.case_builder.sample_count
    is_batchable = not (options.generate or options.feedback) and (
        not model.postprocess or is_per_image(model.postprocess)
    )
    is_calibrated = recipe.is_quantized or bool(options.replacement_rules)
    decisions = [render_decision(decision, recipe) for decision in result.decisions]
    return Manifest(
        source=source.name,
        params=source.params,
        weights=source.weights_hash,
        commit=source.commit,
        precision=recipe.name,
        backend=options.selected_backend.name,
        lowering=options.lowering,
        versions=machine.get_library_versions(),
        inputs=inputs.bundle_inputs,
        outputs=[spec.model_copy(update={"step": result.io_scales.get(spec.name, 0)}) for spec in model.outputs],
        padding_mask=model.padding_mask,
        feedback=dict(options.feedback),
        call=source.call_spec,
        preprocessing=references.preprocessing,
        postprocess=list(map(edit.get_name, model.postprocess.graph.outputs)) if model.postprocess else [],
        labels=source.output_metadata.labels,
        independent_rows=is_batchable and references.case_builder.rows_are_independent,
        shape_rules=inputs.shape_sampler.format_rules(),
        input_limits=InputLimits() if options.generate else references.input_analyzer.model_limits,
        budget=references.create_budget(recipe, is_quantized(result)),
        samples=inputs.dataset.origin,
        calibration_samples=references.split.count_calibration_samples() if is_calibrated else 0,
        verdict_samples=min(sample_count, inputs.dataset.example_row_count or sample_count),
        cases=cases,
        half_precision=references.half_precision,
        activations=model.activations,
        layers=result.layers,
        decisions=decisions,
        **render_failure(result.failure, recipe, decisions),
        **render_choice(result.choice, recipe, result.layers),
    )
