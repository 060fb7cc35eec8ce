"""An *item* is one raw input from an application: a text, a pair of texts, an image or an audio clip."""

from __future__ import annotations

import functools
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..bundle.directory import TOKENIZER
from ..bundle.generation import TOKENS
from ..bundle.preprocessing import (
    AudioPreprocessing,
    ImagePreprocessing,
    PreprocessingConfig,
    TextPreprocessing,
    UnsupportedPreprocessing,
)
from ..errors import InputError
from ..shapes import Feed, InputSpec, format_shape
from . import audio
from .prompts import encode_item, resolve_prompt

IMAGE_SIZE_KEY = "<image size>"
"""In a letterboxed image's row, besides its input: the original height and width."""


def parse_items(value: Any, steps: PreprocessingConfig | None, scores_pairs: bool = False) -> list[Any] | None:
    """Return `value` as a list of items, or None if it is an array for the model itself.

    A tuple of two texts is one item if `scores_pairs`, and two items otherwise.
    """
    reads_pairs = isinstance(steps, TextPreprocessing) and steps.reads_pairs
    if _is_pair(value) and (reads_pairs or (scores_pairs and isinstance(value, tuple))):
        return [value]
    if _is_item(value, steps) and not (_is_pair(value) and isinstance(steps, TextPreprocessing)):
        return [value]
    is_list = isinstance(value, list | tuple) and (not value or _is_item(value[0], steps))
    return list(value) if is_list else None


def _is_item(x: Any, steps: PreprocessingConfig | None) -> bool:
    pillow = sys.modules.get("PIL.Image")
    if isinstance(x, str | os.PathLike) or (pillow and isinstance(x, pillow.Image)):
        return True
    if isinstance(steps, ImagePreprocessing):
        return _is_pixels(x)
    if isinstance(steps, AudioPreprocessing):
        return getattr(x, "ndim", None) == 1 or _has_rate(x)
    return _is_pair(x)


def _is_pair(x: Any) -> bool:
    return isinstance(x, list | tuple) and len(x) == 2 and all(isinstance(text, str) for text in x)


def _is_pixels(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == np.uint8 and x.ndim > 1 and x.shape[2:] in ((), (3,))


def _has_rate(x: Any) -> bool:
    is_pair = isinstance(x, tuple) and len(x) == 2
    return is_pair and isinstance(x[1], int | float | np.integer) and bool(0 < x[1] < math.inf)


def _describe_item(item: Any, index: int) -> str:
    return str(item) if isinstance(item, os.PathLike) else f"Item {index}"


def read_long_clip(steps: AudioPreprocessing, item: Any, index: int) -> np.ndarray:
    """Return the features of a clip that may exceed the model's input, for a caller that reads it in windows."""
    return _read_clip(steps, item, _describe_item(item, index), audio.MAX_LONG_FORM_SECONDS * steps.rate)


class ItemReader:
    """Converts one item to one row of each model input."""

    def __init__(self, steps: PreprocessingConfig, inputs: Sequence[InputSpec], directory: Path) -> None:
        self.steps, self._inputs, self._directory = steps, inputs, directory

    def read(self, item: Any, index: int, truncate: bool = False, prompt: str | None = None) -> Feed:
        """With `prompt` of None, a text gets the model's default prompt."""
        steps, origin = self.steps, _describe_item(item, index)
        if isinstance(steps, UnsupportedPreprocessing):
            raise InputError(f"This bundle carries no preprocessing, so give it arrays. {steps.reason}")
        if isinstance(steps, TextPreprocessing):
            prompt = resolve_prompt(steps) if prompt is None else prompt
            return self._read_text(steps, item, origin, truncate or steps.truncates, prompt)
        spec, extras = self._inputs[0], {}
        if isinstance(steps, ImagePreprocessing):
            array, image_size = _read_image(steps, item, origin)
            extras = {IMAGE_SIZE_KEY: np.array(image_size)} if steps.letterbox else {}
        else:
            array = _read_clip(steps, item, origin, steps.spectrogram.samples if steps.spectrogram else spec.max[-1])
        if not (row := InputSpec.from_axes(spec.name, spec.dtype, spec.axes[1:])).contains_shape(array.shape):
            raise InputError(
                f"{origin} becomes {format_shape(array.shape)} values, and this bundle takes {row.describe()}. Deploy "
                "the model with wider `min_shapes=` and `max_shapes=`."
            )
        return {spec.name: array.astype(spec.dtype)} | extras

    @functools.cached_property
    def _tokenizer(self) -> Any:
        from .texts import open_tokenizer  # A lazy import: only text needs `tokenizers`.

        return open_tokenizer(self._directory / TOKENIZER / "tokenizer.json")

    def _read_text(self, steps: TextPreprocessing, item: Any, origin: str, truncate: bool, prompt: str) -> Feed:
        from .texts import tokenize_texts

        if not (isinstance(item, str) or _is_pair(item)):
            raise InputError(f"{origin} is {type(item).__name__}, and this model reads a text or a pair of texts.")
        input_limit = self._inputs[0].max[1]
        max_tokens = min(input_limit, steps.max_tokens or input_limit) if truncate else steps.max_tokens
        tokenize = functools.partial(tokenize_texts, self._tokenizer, steps, input_limit)
        row = encode_item(steps, tokenize, [item] if isinstance(item, str) else item, prompt, max_tokens)
        if not 0 < (token_count := len(row[TOKENS])) <= input_limit:
            remedy = " Shorten it, pass truncate=True, or deploy with larger `max_shapes=`." if token_count else ""
            qualifier = "at least " if token_count > 2 * input_limit or token_count == max_tokens else ""
            raise InputError(
                f"{origin} has {qualifier}{token_count} tokens, and this bundle takes 1 to {input_limit}.{remedy}"
            )
        return {spec.name: np.array(row[steps.get_field(spec.name)], spec.dtype) for spec in self._inputs}


def _read_image(steps: ImagePreprocessing, item: Any, origin: str) -> tuple[np.ndarray, tuple[int, int]]:
    """Return the preprocessed image, and the height and width of the upright original."""
    from . import images  # A lazy import: only images need Pillow.

    if isinstance(item, str | os.PathLike):
        with images.open_image(item) as image:
            return _read_image(steps, image, str(item))
    item = images.Image.fromarray(item) if _is_pixels(item) else item
    if not isinstance(item, images.Image.Image):
        raise InputError(
            f"{origin} is not an image. Give a path, a PIL image, or bytes as (height, width, 3) or (height, width)."
        )
    image = images.convert_to_rgb(item, origin)
    return images.preprocess_image(steps, image), (image.height, image.width)


def _read_clip(steps: AudioPreprocessing, item: Any, origin: str, max_samples: int) -> np.ndarray:
    """The duration is checked before anything is decoded, copied or resampled."""
    if isinstance(item, str | os.PathLike):
        with audio.open_audio(item) as sound:
            audio.check_duration(sound.frames, sound.samplerate, max_samples, steps, str(item))
        item = audio.read_audio(item)
    samples, rate = item if _has_rate(item) else (item, steps.rate)
    samples = np.asarray(samples)
    is_waveform = samples.dtype.kind == "f" and samples.ndim == 1 and samples.size > 0
    if is_waveform:
        audio.check_duration(len(samples), rate, max_samples, steps, origin)
    if not is_waveform or not np.isfinite(samples).all():
        raise InputError(
            f"{origin} is not a clip. Give a path, one channel of floats from -1 to 1 at {steps.rate} Hz, or a tuple "
            "of such floats and their rate."
        )
    return audio.preprocess_audio(steps, samples.astype(np.float32), rate)
