"""Write a bundle's preprocessing and postprocessing, and verify them against the model's own library."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ....exporters.data.readers.images import Preprocess
from ....exporters.data.samples import RAW_ITEM_COUNT, Samples
from ....exporters.generation.source import GenerativeSource
from ....exporters.generation.tokenizer_files import write_sentencepiece_tokenizer
from ....exporters.generation.verification import verify_generation
from ....exporters.preprocessing.description import describe_media
from ....exporters.preprocessing.final_results import verify_items
from ....exporters.preprocessing.tokenization import describe_text
from ....exporters.sources.base import Source
from ....exporters.sources.text.siglip import convert_to_fast_tokenizer
from ....exporters.sources.yolo.source import YoloSource
from ....exporters.sources.yolo.verification import verify_detections
from ....runtime.bundle import onnx_io
from ....runtime.bundle.directory import POSTPROCESS, TOKENIZER, Bundle
from ....runtime.bundle.preprocessing import PreprocessingConfig, UnsupportedPreprocessing
from ....runtime.progress import log
from ....runtime.shapes import InputSpec


def write_artifacts(
    source: Source, preprocess: Preprocess | None, profile: Sequence[InputSpec], samples: Samples, directory: Path
) -> PreprocessingConfig | None:
    """Write the tokenizer and the postprocessing graph to `directory`, and return the preprocessing steps."""
    if source.tokenizer and (hf_tokenizer := convert_to_fast_tokenizer(source.tokenizer.encode)).is_fast:
        hf_tokenizer.save_pretrained(directory / TOKENIZER)
    elif source.tokenizer and isinstance(source, GenerativeSource):
        write_sentencepiece_tokenizer(source.tokenizer.encode, source.logit_count, directory / TOKENIZER)
    if source.postprocess_model:
        onnx_io.save_model(source.postprocess_model, directory / POSTPROCESS)
    inputs = profile[:1] if source.transcriber else profile
    raw_items, steps = samples.get_original_samples().get_raw_items(RAW_ITEM_COUNT), None
    if source.tokenizer and not isinstance(source, GenerativeSource):
        steps = describe_text(source, inputs, directory, raw_items)
    elif preprocess is not None and len(inputs) == 1:
        steps = describe_media(preprocess, raw_items)
    if isinstance(steps, UnsupportedPreprocessing):
        log.warning("%s The bundle will take only arrays.", steps.reason)
    return steps


def verify_final_results(source: Source, preprocess: Preprocess | None, samples: Samples, bundle: Bundle) -> None:
    """Raise InputError if the bundle's preprocessing and postprocessing do not match the model's library."""
    if isinstance(source, GenerativeSource):
        with source.eager_runner.use_fp32():
            verify_generation(source, samples, bundle)
    elif isinstance(source, YoloSource):
        verify_detections(source, samples, bundle)
    else:
        verify_items(source, preprocess, samples, bundle)
