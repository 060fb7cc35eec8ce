"""Load a source, open its data, and capture it as the FP32 graph from which every precision starts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ....exporters.capture.shape_space import ShapeSpace
from ....exporters.data.dataset import Dataset
from ....exporters.data.readers.images import Preprocess, adapt_to_grayscale
from ....exporters.data.readers.loader import SampleLoader
from ....exporters.data.samples import LazyBatch, SampleLayout, Samples
from ....exporters.generation.cache_checks import check_cached_step
from ....exporters.generation.source import GenerativeSource
from ....exporters.recording.loop import LoopValidator
from ....exporters.recording.recorder import Recording
from ....exporters.recording.source import RecordedSource
from ....exporters.settings import suppress_logging_and_gc, use_torch_defaults
from ....exporters.sources.base import Source
from ....exporters.sources.catalog_entry import CatalogSource
from ....exporters.sources.detector import DetectorSource
from ....exporters.sources.loader import open_source, select_example
from ....exporters.sources.text.binding import bind_tokenizer
from ....graphs import cleanup, signature
from ....graphs.backends.base import GraphBackend
from ....graphs.backends.registry import GRAPH_BACKENDS
from ....graphs.fusion.masks import remove_noop_masks
from ....graphs.fusion.standard_form import simplify_key_transposes
from ....graphs.passes import run_passes
from ....graphs.precision.pins import resolve_pins
from ....graphs.recognition.entries import recognize_entries
from ....graphs.replacement.sites import find_sites
from ....graphs.uint8_lowering import lower_uint8
from ....runtime.bundle.manifest import Activation, OutputSpec, Precision
from ....runtime.errors import InputError
from ....runtime.formats import FP16, RECIPES
from ....runtime.host.user_code import resolve_function
from ....runtime.progress import log
from ....runtime.shape_rules import ShapeRule, check_shapes, narrow_profile
from ....runtime.shapes import BOUNDS, InputSpec, with_float_dtype
from ....runtime.validation.metric import Metric
from ..options import MIN_QUANTIZATION_SAMPLES, Options, parse_text_columns


@dataclass(frozen=True)
class ExportInputs:
    """A loaded source with its validated options and data."""

    source: Source
    options: Options
    profile: list[InputSpec]
    dataset: Dataset
    shape_sampler: ShapeSpace
    preprocess: Preprocess | None
    metric: Metric | None
    loop: LoopValidator | None

    @property
    def backend(self) -> GraphBackend:
        return GRAPH_BACKENDS[self.options.backend]

    @property
    def is_elementwise(self) -> bool:
        return isinstance(self.source, CatalogSource) and self.source.entry.elementwise

    @property
    def bundle_inputs(self) -> list[InputSpec]:
        """`profile` with the float type of `options.io`. Recurrent state inputs stay FP32."""
        if self.options.io != FP16.name:
            return self.profile
        pairs = zip(self.profile, with_float_dtype(self.profile, "float16"), strict=True)
        return [spec if spec.name in self.options.feedback.values() else fp16_spec for spec, fp16_spec in pairs]

    def can_pass(self, precision: Precision) -> bool:
        """With example inputs alone, a reduced precision gets only a smoke test."""
        return self.dataset.origin != "example" or not RECIPES[precision].is_reduced_precision


@dataclass(frozen=True)
class CapturedModel:
    inputs: ExportInputs
    graph: ir.Model
    activations: list[Activation]
    outputs: list[OutputSpec]
    padding_mask: str | None
    postprocess: ir.Model | None
    """A detector's non-maximum suppression, which runs on the CPU after `graph`."""


@use_torch_defaults()
def load_source(source: Any, example: Any, options: Options) -> Source:
    log.debug("loading %s", source if isinstance(source, str) else type(source).__name__)
    example = select_example(source, example, options.data)
    with suppress_logging_and_gc():
        loaded_source = open_source(
            source,
            example,
            options.hidden,
            options.entry_params,
            options.task,
            options.trust_code,
            options.tokenizer,
            options.data if options.data is not None else options.eval_data,
        )
        if loaded_source.is_generation_only and not options.generate:
            raise InputError(
                f"{loaded_source.name} generates its text one token at a time. Deploy it with `generate=True`."
            )
        loaded_source = GenerativeSource(loaded_source, options.context) if options.generate else loaded_source
        loaded_source.select_outputs(options.output_names)
        if not options.generate:
            bind_tokenizer(loaded_source, options.shapes, options.padding_mask)
        return DetectorSource(loaded_source) if loaded_source.uses_nms else loaded_source


def open_inputs(source: Source, options: Options) -> ExportInputs:
    """Validate `options` against `source`, and open the dataset. This is fast: it does not capture the model."""
    metric = resolve_function(options.metric)
    rules = [*source.shape_rules, *options.rules]
    profile = narrow_profile(source.create_profile(options.shapes), rules)
    layout = SampleLayout(profile, source.example, rules)
    preprocess = adapt_to_grayscale(resolve_function(options.preprocess) or source.preprocess, profile)
    loader = SampleLoader(
        layout,
        preprocess,
        source.tokenizer,
        options.label_column,
        options.max_samples,
        parse_text_columns(options.text_column),
        source.audio_spec,
        source.transcriber,
    )
    if isinstance(source, RecordedSource) and isinstance(options.eval_data, Recording):
        options.eval_data.check_constants(list(source.example), source.constants)
    dataset = Dataset.load(source, loader, options.data, options.eval_data)
    if options.quantized_recipe:
        dataset.check_sufficient(options.quantized_recipe.title, MIN_QUANTIZATION_SAMPLES)
    if options.replacement_rules:
        dataset.check_sufficient("`replace_activation=`", MIN_QUANTIZATION_SAMPLES)
    shape_sampler, loop = _create_shape_sampler(dataset.samples), _create_loop_validator(source, options)
    return ExportInputs(source, options, profile, dataset, shape_sampler, preprocess, metric, loop)


def _create_loop_validator(source: Source, options: Options) -> LoopValidator | None:
    if options.loop is None:
        return None
    if not isinstance(source, RecordedSource):
        raise InputError("`loop=` needs a module without example inputs, and its recording as `data=`.")
    return LoopValidator(options.loop, source.original, source.adapter.method, options.loop_budget)


@use_torch_defaults()
def capture_model(inputs: ExportInputs) -> CapturedModel:
    source, options = inputs.source, inputs.options
    graph, activations = capture_fp32_graph(source, inputs.profile, shape_sampler=inputs.shape_sampler)
    for bound in BOUNDS:  # The capture may have added shape rules.
        shapes = {spec.name: getattr(spec, bound) for spec in inputs.profile}
        check_shapes(inputs.shape_sampler.rules, shapes, f"The {bound} shape")
    inputs.backend.check_source(graph, source.name)
    if options.generate:
        check_cached_step(source.name, graph, inputs.profile, source.example)
    resolve_pins(graph.graph, options.pins)  # Raises if a pin matches no node.
    if options.replacement_rules:
        find_sites(graph.graph, options.replacement_rules)  # Raises if a rule matches no activation.
    metadata = source.output_metadata
    padding_mask = options.padding_mask or metadata.padding_mask
    overrides = {name: {"may_be_classes": False} for name in options.meaning}
    outputs = [
        spec.model_copy(update=metadata.details.get(spec.name, {}) | overrides.get(spec.name, {}))
        for spec in signature.infer_output_specs(graph, metadata.meanings | dict(options.meaning), padding_mask)
    ]
    return CapturedModel(inputs, graph, activations, outputs, padding_mask, source.postprocess_model)


@use_torch_defaults()
def capture_fp32_graph(
    source: Source, profile: list[InputSpec], rules: Sequence[ShapeRule] = (), shape_sampler: ShapeSpace | None = None
) -> tuple[ir.Model, list[Activation]]:
    """Without `shape_sampler`, the source's default samples verify the graph at each shape."""
    log.debug("%s: capturing", source.name)
    with suppress_logging_and_gc():
        if shape_sampler is None:
            layout = SampleLayout(profile, source.example, list(rules))
            shape_sampler = _create_shape_sampler(source.create_default_samples(layout))
        model = source.capture_graph(shape_sampler)
        activations = list[Activation]()
        run_passes(
            model,
            convert_fp64_to_fp32=cleanup.convert_fp64_to_fp32,
            lower_uint8=lower_uint8,
            fold_weights=cleanup.fold_weights,
            simplify_key_transposes=lambda model: simplify_key_transposes(model.graph),
            remove_noop_masks=lambda model: remove_noop_masks(model.graph),
            recognize_entries=lambda model: activations.extend(recognize_entries(model)),
            finalize_graph=cleanup.finalize_graph,
        )
    return model, activations


def _create_shape_sampler(samples: Samples) -> ShapeSpace:
    layout = samples.layout
    return ShapeSpace(
        layout.profile,
        layout.rules,
        lambda shapes, index: LazyBatch.from_shapes(samples, shapes, index * len(samples) // 2)(),
    )
