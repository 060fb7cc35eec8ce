"""The reference for validating a published bundle on new samples: its source model, or its stored FP32 graph."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ...exporters.data.dataset import Dataset
from ...exporters.data.readers.images import adapt_to_grayscale
from ...exporters.data.readers.loader import SampleLoader
from ...exporters.data.readers.text import Tokenizer
from ...exporters.data.references import ReferenceRunner
from ...exporters.data.samples import SampleLayout
from ...exporters.data.splits import DatasetSplit
from ...exporters.generation.cases import GenerationReferenceRunner
from ...exporters.recording.recorder import Recording
from ...exporters.settings import suppress_logging_and_gc, use_torch_defaults
from ...exporters.sources.base import Source
from ...exporters.sources.detector import DetectorSource
from ...exporters.sources.loader import open_bundle_source, select_example
from ...exporters.sources.onnx_file import OnnxSource
from ...graphs.recognition.routers import find_router_nodes
from ...runtime.bundle import onnx_io
from ...runtime.bundle.cases import Batch, read_batch
from ...runtime.bundle.directory import MODEL, SENTENCEPIECE_SPEC, Bundle
from ...runtime.bundle.manifest import Budget
from ...runtime.bundle.preprocessing import ImagePreprocessing, TextPreprocessing
from ...runtime.errors import InputError, import_extra
from ...runtime.media.images import preprocess_image
from ...runtime.progress import log
from ...runtime.shape_rules import ShapeRule
from ...runtime.validation.comparator import Comparator
from ...runtime.validation.metric import Metric
from ..analysis.evaluate import Evaluator
from .stages.capture import capture_fp32_graph

REFERENCE_MODEL = f"reference/{MODEL}"
_MAX_REFERENCE_BYTES = 512 << 20
"""Larger FP32 weights are not stored in the bundle, so the user must pass the model again."""
_SAME_MODEL_BUDGET = Budget(error=1e-3, about_mean=False)
"""Two runs of one FP32 model differ by about 1% of this error, and two checkpoints by far more than it."""


def save_reference(source: Source, model: ir.Model, directory: Path) -> None:
    """Store the FP32 graph in `directory`, unless the source can be reloaded by name or is too large."""
    if (
        not source.is_published
        and source.weights_hash
        and sum(tensor.nbytes for tensor in onnx_io.iter_tensors(model)) <= _MAX_REFERENCE_BYTES
    ):
        (directory / REFERENCE_MODEL).parent.mkdir()
        onnx_io.save_model(model.clone(), directory / REFERENCE_MODEL)


@use_torch_defaults()
def create_evaluator(
    bundle: Bundle, data: Any, user_source: Any, example: Any, metric: Metric | None, options: dict[str, Any]
) -> Evaluator:
    """`options` are keyword arguments for `SampleLoader`."""
    manifest = bundle.manifest
    if isinstance(data, Recording) and manifest.call:
        data.check_constants([spec.name for spec in manifest.inputs], manifest.call.constants)
    is_stored = REFERENCE_MODEL in manifest.files or (manifest.weights and not manifest.commit)
    with suppress_logging_and_gc():
        source = (
            _open_stored_source(bundle)
            if user_source is None and is_stored
            else open_bundle_source(manifest, user_source, select_example(user_source, example, data))
        )
        _use_bundle_tokenizer(bundle, source)
    layout = SampleLayout(
        manifest.sample_inputs, _read_opt_batch(bundle).inputs, [ShapeRule(text) for text in manifest.shape_rules]
    )
    preprocess = adapt_to_grayscale(options["preprocess"] or source.preprocess, layout.profile)
    options = options | {"preprocess": preprocess, "tokenizer": source.tokenizer}
    samples = SampleLoader(layout, **options, audio_spec=source.audio_spec, transcriber=source.transcriber).load(
        data, is_complete=True
    )
    if manifest.postprocess and source.uses_nms:
        capture_fp32_graph(source := DetectorSource(source), manifest.sample_inputs, layout.rules)
    _check_same_model(bundle, source)
    model, graph = None, bundle.load_model()
    if any(spec.kind == "indices" for spec in manifest.outputs) or find_router_nodes(graph.graph):
        model = capture_fp32_graph(source, manifest.sample_inputs, layout.rules)[0]
    reference_runner = (GenerationReferenceRunner if manifest.generation else ReferenceRunner)(
        source, manifest.outputs, manifest.padding_mask, model
    )
    split = DatasetSplit(graph, Dataset(samples, samples, "held out"), options["max_samples"])
    return Evaluator(reference_runner, split, metric, options["max_samples"])


def _open_stored_source(bundle: Bundle) -> Source:
    manifest = bundle.manifest
    if REFERENCE_MODEL in manifest.files and not (manifest.generation and manifest.generation.has_media_input):
        reference_files = {
            name.removeprefix("reference/") for name in manifest.files if name.startswith(REFERENCE_MODEL)
        }
        source = OnnxSource(bundle.path / REFERENCE_MODEL, reference_files)
    elif manifest.is_approximate or manifest.generation:
        raise InputError(f"{bundle.path} does not hold the FP32 graph to compare with. Give the model with `source=`.")
    else:
        log.warning("%s is compared with its own FP32 graph. To compare it with PyTorch, pass `source=`.", bundle.path)
        source = OnnxSource(bundle.path / MODEL, manifest.files)
    if isinstance(manifest.preprocessing, ImagePreprocessing):
        source.preprocess = functools.partial(preprocess_image, manifest.preprocessing)
    return source


def _use_bundle_tokenizer(bundle: Bundle, source: Source) -> None:
    """The source may have no tokenizer, or not the one that `tokenizer=` selected."""
    manifest = bundle.manifest
    if file := bundle.find_tokenizer_file():
        class_name = "AutoTokenizer" if file.name == SENTENCEPIECE_SPEC else "PreTrainedTokenizerFast"
        tokenizer_class = getattr(import_extra("transformers", "hf"), class_name)
        encode = tokenizer_class.from_pretrained(file.parent, trust_remote_code=False)
        is_continuous = any(spec.kind == "tokens" for spec in manifest.outputs) and not bundle.get_encoder_bundle()
        steps = manifest.preprocessing if isinstance(manifest.preprocessing, TextPreprocessing) else None
        decoder_vocabulary = manifest.generation.vocabulary if manifest.generation else None
        decoder_start = manifest.params.get("decoder_start", 0)
        source.tokenizer = Tokenizer(encode, is_continuous, decoder_start, steps, decoder_vocabulary)


def _read_opt_batch(bundle: Bundle) -> Batch:
    case = next(case for case in bundle.manifest.cases if case.role == "usual")
    return dataclasses.replace(read_batch(bundle.path, bundle.manifest.sample_inputs, case), copies=1, counted=True)


def _check_same_model(bundle: Bundle, source: Source) -> None:
    batch = _read_opt_batch(bundle)
    outputs, comparator = source.run_reference(batch.inputs), Comparator(bundle.manifest.outputs, _SAME_MODEL_BUDGET)
    if len(outputs) == len(batch.expected):
        comparator.add(batch, outputs, "")
    if comparator.list_failures(
        [check for check in comparator.compute_checks() if check.kind in ("error", "mismatch")]
    ):
        raise InputError(
            f"{source.name} does not give the outputs that {bundle.path} has stored. Give the model that it was made "
            "from as `source=`."
        )
