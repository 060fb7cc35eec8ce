"""Transformers image and audio models: their preprocessing and the input shapes that it produces."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from ....runtime.errors import InputError
from ....runtime.media.audio import resample_audio
from ...data.readers.audio import AudioSpec
from ...preprocessing.padding import FP32_TOLERANCE, measure_error
from ..base import ModuleSource

_PROBE_IMAGE_SIZES = ((256, 256), (16, 64), (64, 16), (600, 2400), (2400, 600))
"""Few photos have an aspect ratio above 4. Some processors handle small and large images differently."""
_MAX_SIDE_RATIO = 2
"""Relative to a square image's side. It applies to both axes of the max shape, whose cost must stay bounded."""
_IMAGE_BATCH_RANGE, _CLIP_BATCH_RANGE = (1, 1, 2), (1, 1, 4)
"""Only items of equal size can be batched, and a single one nearly saturates a GPU."""
_CLIP_SECONDS = (0.1, 5, 30)
"""A syllable, a sentence, and the longest utterance of the usual corpora."""


@dataclass(frozen=True)
class ImagePreprocessor:
    processor: Any
    input_name: str = "pixel_values"
    is_grayscale: bool = False

    def __call__(self, image: Image.Image) -> Any:
        return self.run_processor(image)[self.input_name]

    def run_processor(self, image: Image.Image) -> Mapping[str, Any]:
        if self.is_grayscale:
            return self.processor(images=image.convert("L"), do_convert_rgb=False, return_tensors="pt")
        return self.processor(images=image, return_tensors="pt")


@dataclass(frozen=True)
class AudioPreprocessor:
    processor: Any
    input_name: str

    def __call__(self, samples: np.ndarray, rate: int) -> Any:
        return self.run_processor(samples, rate)[self.input_name]

    def run_processor(self, samples: np.ndarray, rate: int) -> Mapping[str, Any]:
        model_rate = self.processor.sampling_rate
        return self.processor(resample_audio(samples, rate, model_rate), sampling_rate=model_rate, return_tensors="pt")


def _check_dropped_inputs(name: str, model: Any, inputs: Mapping[str, Any]) -> None:
    """The graph has only the main input. Refuse a processor whose other outputs change the model's result."""
    model = model.get_encoder() if model.config.is_encoder_decoder and model.can_generate() else model
    parameters = inspect.signature(model.forward).parameters
    tensors = {key: value for key, value in inputs.items() if key in parameters and isinstance(value, torch.Tensor)}
    dropped = [key for key, x in tensors.items() if key != model.main_input_name and not bool((x == 1).all())]
    if not dropped:
        return
    with torch.no_grad():
        expected, actual = model(**tensors)[0], model(tensors[model.main_input_name])[0]
    if not measure_error([actual.numpy()], [expected.numpy()]) <= FP32_TOLERANCE:
        raise InputError(
            f"The processor of {name} returns {dropped[0]}, which changes the model's result and is not an input of "
            "the bundle. Turn off the processor's padding (do_pad, pad_size), or use FILE.py:FUNCTION with both inputs."
        )


def create_vision_source(name: str, model: Any, processor: Any) -> ModuleSource:
    """Height and width are dynamic if `processor` preserves the aspect ratio."""
    generator = np.random.default_rng(0)
    config = getattr(model.config, "encoder", model.config)
    backbone_config = getattr(config, "backbone_config", None)
    channel_count = getattr(backbone_config, "num_channels", None) or getattr(config, "num_channels", 3)
    if processor is None:
        size = np.broadcast_to(getattr(config, "image_size", 224), 2)
        pixels = generator.standard_normal((1, channel_count, *size), np.float32)
        return ModuleSource(name, model, {"pixel_values": pixels}, borrowed=False)
    preprocess = ImagePreprocessor(processor, is_grayscale=channel_count == 1)
    images = (Image.fromarray(generator.integers(0, 256, (*shape, 3), np.uint8)) for shape in _PROBE_IMAGE_SIZES)
    processed = [preprocess.run_processor(image) for image in images]
    for inputs in processed:
        _check_dropped_inputs(name, model, inputs)
    square, *others = (inputs["pixel_values"] for inputs in processed)
    source = ModuleSource(name, model, {"pixel_values": square}, borrowed=False)
    source.preprocess = preprocess
    if any(other.shape != square.shape for other in others):
        sides, opt_side = [side for x in (square, *others) for side in x.shape[2:]], square.shape[2]
        axis = min(sides), opt_side, min(max(sides), _MAX_SIDE_RATIO * opt_side)
        source.default_axes = {"pixel_values": [_IMAGE_BATCH_RANGE, square.shape[1], axis, axis]}
    return source


def create_audio_source(name: str, model: Any, extractor: Any) -> ModuleSource:
    """A clip's length is dynamic if the model reads the waveform itself."""
    rate, preprocess = extractor.sampling_rate, AudioPreprocessor(extractor, model.main_input_name)
    inputs = preprocess.run_processor(torch.randn(rate, generator=torch.Generator().manual_seed(0)).numpy() / 10, rate)
    _check_dropped_inputs(name, model, inputs)
    example = inputs[model.main_input_name]
    source = ModuleSource(name, model, {model.main_input_name: example}, borrowed=False)
    is_waveform = tuple(example.shape) == (1, rate)
    source.preprocess = preprocess
    source.audio_spec = AudioSpec(rate, None if is_waveform else getattr(extractor, "chunk_length", _CLIP_SECONDS[2]))
    if is_waveform:
        source.default_axes = {
            model.main_input_name: [_CLIP_BATCH_RANGE, tuple(round(x * rate) for x in _CLIP_SECONDS)]
        }
    return source
