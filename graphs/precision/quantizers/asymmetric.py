"""INT8 quantizers with a zero point, which ONNX Runtime allows: one per tensor, with a scale per channel."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ....runtime.formats import INT8
from ..measurements import InsertionPointStats
from .distribution import Distribution
from .quantizer import (
    MAX_SCALE_RATIO,
    RANGE_MULTIPLIERS,
    Quantizer,
    has_underresolved_channels,
    list_smoothed_scales,
    select_quantizer,
)
from .weights import WeightQuantizer

Bounds = tuple[float, float]
"""The range outside of which the tensor's values have no effect, or do not occur."""
UNBOUNDED: Bounds = -np.inf, np.inf
_LEVEL_COUNT = INT8.max_value - INT8.min_value
_ZERO_POINT_QUANTILES = (0.25, 0.5, 0.75, 0.9)
"""The quantiles of the per-channel zero points that are candidates for the shared one."""
_MIN_SCALE = 1e-30


def list_asymmetric_quantizers(
    stats: InsertionPointStats, layers: Sequence[WeightQuantizer], bounds: Bounds, allow_split: bool
) -> list[Quantizer]:
    """Return the best per-tensor quantizer, unless channels are underresolved, and the best per-channel one."""
    distribution = Distribution(stats, layers[0].layer.is_conv, INT8)
    max_scale = (bounds[1] - bounds[0]) / _LEVEL_COUNT

    def create_quantizer(scale: np.ndarray, zero_point: np.ndarray) -> Quantizer:
        scale = np.minimum(scale, max_scale)
        losses = (
            float(distribution.estimate_losses(scale, zero_point).sum()),
            sum(layer.estimate_loss(scale, zero_point) for layer in layers),
        )
        return Quantizer(scale, zero_point, *losses, has_zero_point=True, max_scale=max_scale)

    per_tensor = create_quantizer(*_fit_per_tensor(distribution, bounds))
    scale, zero_point = fit_per_channel(distribution, bounds)
    scales = list_smoothed_scales(scale, layers[0].compute_balanced_scales(layers[1:]))
    per_channel = select_quantizer([create_quantizer(scale, zero_point) for scale in scales], layers[0], allow_split)
    return [per_channel] if has_underresolved_channels(distribution, per_tensor.scale) else [per_tensor, per_channel]


def fit_per_channel(distribution: Distribution, bounds: Bounds) -> tuple[np.ndarray, np.ndarray]:
    """Return each channel's scale, and the shared zero point repeated for each channel."""
    ranges = np.clip([distribution.scale_range(multiplier) for multiplier in RANGE_MULTIPLIERS], *bounds)
    channel_zero_points = _compute_zero_point(*np.clip(distribution.scale_range(1), *bounds))
    has_negatives, has_positives = ranges[:, 0].any(), ranges[:, 1].any()
    zero_points = np.rint(np.quantile(channel_zero_points, _ZERO_POINT_QUANTILES))
    fits = []
    for zero_point in np.unique(zero_points.clip(INT8.min_value + has_negatives, INT8.max_value - has_positives)):
        repeated_zero_point = np.full(ranges.shape[2], zero_point)
        scales = _compute_scale(ranges[:, 0], ranges[:, 1], repeated_zero_point)
        losses = np.array([distribution.estimate_losses(scale, repeated_zero_point) for scale in scales])
        scale = np.take_along_axis(scales, losses.argmin(0)[None], 0)[0]
        fits.append((losses.min(0).sum(), np.maximum(scale, scale.max() / MAX_SCALE_RATIO), repeated_zero_point))
    return min(fits, key=lambda fit: fit[0])[1:]


def _fit_per_tensor(distribution: Distribution, bounds: Bounds) -> tuple[np.ndarray, np.ndarray]:
    fits = []
    for multiplier in RANGE_MULTIPLIERS:
        low, high = np.clip(distribution.scale_range(multiplier), *bounds)
        low, high = np.full_like(low, low.min()), np.full_like(high, high.max())
        zero_point = np.rint(_compute_zero_point(low, high)).clip(
            INT8.min_value + low.any(), INT8.max_value - high.any()
        )
        fits.append((_compute_scale(low, high, zero_point), zero_point))
    return min(fits, key=lambda fit: distribution.estimate_losses(*fit).sum())


def _compute_zero_point(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return INT8.min_value - _LEVEL_COUNT * low.astype(np.float64) / np.maximum(high - low, _MIN_SCALE)


def _compute_scale(low: np.ndarray, high: np.ndarray, zero_point: np.ndarray) -> np.ndarray:
    """Return the smallest scale that covers [low, high]."""
    below, above = np.maximum(zero_point - INT8.min_value, 1), np.maximum(INT8.max_value - zero_point, 1)
    return np.maximum(np.maximum(-low / below, high / above), _MIN_SCALE)
