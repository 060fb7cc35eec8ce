"""Read an image and apply a bundle's preprocessing to it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps

from ..bundle.preprocessing import ImagePreprocessing
from ..errors import InputError, summarize_exception
from .letterbox import apply_letterbox

_MAX_RESIZED_PIXELS = 1 << 24
"""An aspect ratio of 256 at a shorter side of 256 pixels, which takes 64 MB."""
_DECODING_ERRORS = OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError
"""Pillow's PNG reader raises SyntaxError for a damaged chunk."""


@contextlib.contextmanager
def open_image(file: str | os.PathLike[str]) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            yield image
    except InputError:
        raise
    except _DECODING_ERRORS as error:
        raise InputError(f"{file} is not a readable image: {summarize_exception(error)}") from error


def convert_to_rgb(image: Image.Image, origin: str) -> Image.Image:
    """Return `image` as 8-bit RGB, with its EXIF orientation applied."""
    if not (image.width and image.height):
        raise InputError(f"{origin} is empty: its size is {image.width}x{image.height} pixels.")
    if image.mode in ("I", "F"):
        raise InputError(f"{origin} has 32-bit pixels, whose value range is undefined. Save it with 8 or 16 bits.")
    try:
        image.load()  # Pillow decodes lazily, so corruption is detected only here.
        image = ImageOps.exif_transpose(image)
    except _DECODING_ERRORS as error:
        raise InputError(f"{origin} is not a readable image: {summarize_exception(error)}") from error
    if image.mode.startswith("I;16"):  # `convert` would clip at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    # The color of a transparent pixel is often black, or left over from editing.
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def preprocess_image(steps: ImagePreprocessing, image: Image.Image) -> np.ndarray:
    """Convert an RGB `image` to a normalized array of (channels, height, width)."""
    image = image.convert("L").convert("RGB") if steps.grayscale_channels else image
    if steps.letterbox:
        image = Image.fromarray(apply_letterbox(steps.letterbox, np.asarray(image)))
    height, width = _compute_resized_size(steps, image.height, image.width)
    if height * width > (max_pixels := max(_MAX_RESIZED_PIXELS, image.height * image.width)):
        raise InputError(
            f"An image of {image.width}x{image.height} pixels would be resized to {width}x{height}, and the limit is "
            f"{_MAX_RESIZED_PIXELS:,} pixels. Crop it to a less extreme aspect ratio."
        )
    if steps.resizes_width_first and image.height * width <= max_pixels:
        image = image.resize((width, image.height), Image.Resampling(steps.filter))
    image = image.resize((width, height), Image.Resampling(steps.filter))
    if steps.crop:
        margins = height - steps.crop[0], width - steps.crop[1]
        top, left = (_compute_crop_offset(steps, margin) for margin in margins)
        image = image.crop((left, top, left + steps.crop[1], top + steps.crop[0]))
    pixels = (np.asarray(image, np.float32) - np.array(steps.mean, np.float32)) / np.array(steps.std, np.float32)
    return (pixels[..., ::-1] if steps.reverses_channels else pixels).transpose(2, 0, 1)[: steps.grayscale_channels]


def _compute_crop_offset(steps: ImagePreprocessing, margin: int) -> int:
    """A negative `margin` is padding."""
    if margin < 0 and steps.pads_less_first:
        return -(-margin // 2)
    return round(margin / 2) if steps.rounds_margin else margin // 2


def _compute_resized_size(steps: ImagePreprocessing, height: int, width: int) -> tuple[int, int]:
    if steps.shortest:
        short, long = sorted((height, width))
        target = min(steps.shortest, steps.longest * short / long) if steps.longest else steps.shortest
        if round(target) != short:
            short, long = max(1, round(target)), int(target * long / short)
        return (short, long) if height <= width else (long, short)
    if steps.size is None:
        return height, width
    scales = steps.size[0] / height, steps.size[1] / width
    if steps.keeps_aspect:
        scales = (min(scales, key=lambda scale: abs(1 - scale)),) * 2
    rows, columns = (max(1, round(x * side / steps.multiple)) for x, side in zip(scales, (height, width), strict=True))
    return rows * steps.multiple, columns * steps.multiple
