"""Fit an image into a detector's input at its own aspect ratio, and map the detected boxes back to the image."""

from __future__ import annotations

import numpy as np

from ..bundle.preprocessing import Letterbox, Size

_WEIGHT_BITS = 11
"""The fixed-point precision of OpenCV's interpolation weights."""


def apply_letterbox(letterbox: Letterbox, pixels: np.ndarray) -> np.ndarray:
    """Resize and pad 8-bit `pixels` of shape (height, width, channels)."""
    height, width = size = _compute_fitted_size(pixels.shape[:2], letterbox.size)
    margins = np.subtract(letterbox.size, size)
    margins = margins % letterbox.stride if letterbox.stride else margins
    padded = np.full((*(margins + size), pixels.shape[2]), letterbox.fill, np.uint8)
    top, left = margins // 2
    padded[top : top + height, left : left + width] = _resize_bilinear(pixels, height, width)
    return padded


def restore_boxes(boxes: np.ndarray, input_size: Size, image_size: Size) -> np.ndarray:
    """Map (x1, y1, x2, y2) rows from the letterboxed input to the original image, and clip them to it.

    As in Ultralytics, the image's position is derived from `input_size`, and not from the letterbox's full size.
    """
    fitted_size = _compute_fitted_size(image_size, input_size)
    offset, scale, limit = (
        np.tile(np.asarray(pair, np.float32)[::-1], 2)
        for pair in (np.subtract(input_size, fitted_size) // 2, np.divide(fitted_size, image_size), image_size)
    )
    return ((boxes - offset) / scale).clip(0, limit)


def _compute_fitted_size(size: tuple[int, ...], bounds: Size) -> Size:
    scale = min(bounds[0] / size[0], bounds[1] / size[1])
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _resize_bilinear(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Reproduce OpenCV's 8-bit INTER_LINEAR. Pillow's bilinear filter differs: it antialiases when it downscales."""
    if pixels.shape[:2] == (height, width):
        return pixels
    left, right, right_weights = _compute_taps(pixels.shape[1], width)
    top, bottom, bottom_weights = _compute_taps(pixels.shape[0], height)
    unit, right_weights, bottom_weights = 1 << _WEIGHT_BITS, right_weights[:, None], bottom_weights[:, None, None]

    def compute_term(row_indices: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """OpenCV truncates each row to 16 bits, and keeps 2 fractional bits of its product with the weight."""
        rows = pixels[row_indices]
        interpolated: np.ndarray = rows.take(left, 1) * (unit - right_weights) + rows.take(right, 1) * right_weights
        return (interpolated >> 4) * weights >> 16

    total = compute_term(top, unit - bottom_weights) + compute_term(bottom, bottom_weights)
    return ((total + 2) >> 2).astype(np.uint8)


def _compute_taps(source_length: int, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the two source indices of each output index, and the fixed-point weight of the second."""
    positions: np.ndarray = ((np.arange(length) + 0.5) * (source_length / length) - 0.5).astype(np.float32)
    floors = np.floor(positions)
    first, second = ((floors.astype(int) + offset).clip(0, source_length - 1) for offset in (0, 1))
    return first, second, np.rint((positions - floors) * (1 << _WEIGHT_BITS)).astype(np.int32)
