"""Samples from a directory of images."""

from __future__ import annotations

import contextlib
import importlib
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

from PIL import Image

from ....runtime.errors import InputError, summarize_exception
from ....runtime.media.images import convert_to_rgb, open_image
from ....runtime.shapes import Feed, InputSpec
from ...capture.adapter import to_numpy
from ..samples import RAW_ITEM_COUNT, SampleLayout, Samples, sample_stratified
from .directories import create_labeled_samples, to_sample

Preprocess = Callable[..., Any]
"""Maps an RGB image, or a clip and its sampling rate, to one sample: a tensor or array, or several by input name."""
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif"}
_CHECKED_FILES, _DECODED_BYTES = 2000, 64 << 20
"""Limits the up-front validation to about 1 s: the number of headers checked and of bytes decoded."""
_PROBE_IMAGE_SIZE = (256, 256)
"""Large enough for the usual crops."""


def read_images(directory: Path, files: list[Path], layout: SampleLayout, preprocess: Preprocess | None) -> Samples:
    checked_bytes = 0
    for index in sample_stratified(len(files), _CHECKED_FILES):
        checked_bytes += files[index].stat().st_size
        with open_image(files[index]) as image:
            if checked_bytes < _DECODED_BYTES:  # A truncated file has a valid header.
                image.draft(None, (1, 1))
                image.load()

    def read_sample(index: int) -> Feed:
        with open_image(files[index]) as image:
            return to_sample(preprocess_image(preprocess, image, str(files[index])), layout, files[index])

    samples = create_labeled_samples(directory, files, layout, read_sample, lambda index: files[index].read_bytes())
    samples.read_raw = files.__getitem__
    return samples


class ImageReservoir:
    """A reservoir sample of an iterable's images, which are otherwise stored only in preprocessed form."""

    def __init__(self) -> None:
        self.images: list[Image.Image] = []
        self._seen_count, self._generator = 0, random.Random(0)

    def add_image(self, image: Image.Image) -> None:
        self._seen_count += 1
        slot = len(self.images) if len(self.images) < RAW_ITEM_COUNT else self._generator.randrange(self._seen_count)
        if slot < RAW_ITEM_COUNT:
            self.images[slot : slot + 1] = [convert_to_rgb(image, "an image")]

    def get_image(self, index: int) -> Image.Image:
        return self.images[index % len(self.images)]


def read_image(item: Image.Image | Path) -> Image.Image:
    """Convert a raw item to the image that `Preprocess` accepts."""
    if isinstance(item, Image.Image):
        return convert_to_rgb(item, "an image")
    with open_image(item) as image:
        return convert_to_rgb(image, str(item))


def is_torchvision_compose(preprocess: Any) -> bool:
    return type(preprocess).__name__ == "Compose" and type(preprocess).__module__.startswith("torchvision.")


def adapt_to_grayscale(preprocess: Preprocess | None, profile: Sequence[InputSpec]) -> Preprocess | None:
    """Give `preprocess` grayscale images if the model has one channel, and only they make it return one."""
    if preprocess is None or len(profile[0].max) != 4 or profile[0].max[1] != 1:
        return preprocess

    def returns_one_channel(mode: str) -> bool:
        with contextlib.suppress(Exception):  # It may take clips, or normalize another number of channels.
            return to_numpy(preprocess(Image.new(mode, _PROBE_IMAGE_SIZE))).shape[-3] == 1
        return False

    if returns_one_channel("RGB") or not returns_one_channel("L"):
        return preprocess
    if is_torchvision_compose(preprocess):
        transforms = importlib.import_module("torchvision.transforms")  # A bundle can store these steps as data.
        return transforms.Compose([transforms.Grayscale(), *cast(Any, preprocess).transforms])

    def preprocess_grayscale(image: Image.Image) -> Any:
        return preprocess(image.convert("L"))

    return preprocess_grayscale


def preprocess_image(preprocess: Preprocess | None, image: Image.Image, origin: str) -> Any:
    if preprocess is None:
        raise InputError(
            "This model has no built-in image preprocessing. Give `preprocess='FILE.py:FUNCTION'`, a function from "
            "a PIL image to one input."
        )
    image = convert_to_rgb(image, origin)
    try:
        return preprocess(image)
    except Exception as error:
        raise InputError(f"Preprocessing failed on {origin}: {summarize_exception(error)}") from error
