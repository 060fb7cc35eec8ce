"""Model each channel's values on unseen data, and the loss of quantizing them.

A range that fits the calibration samples exactly is the main source of INT8 error in real networks: a channel that was
inactive during calibration activates on a new input and is clipped. The measured histogram is therefore extended by a
tail, which is heavier the more the extremes of the two halves of the samples differ. Where the rounding loss is small,
this makes ranges several times wider.
"""

from __future__ import annotations

import numpy as np

from ....runtime.formats import QuantizedDType
from ..measurements import BINS_PER_OCTAVE, InsertionPointStats

_CLIP_PENALTY, _IMAGE_CLIP_PENALTY = 2, 8
"""Clipping errors have the same sign, so they accumulate where rounding errors cancel, especially in nearby pixels."""
_TAIL_BINS = 12
"""The tail extends to 8 times the observed range, which is about the largest candidate range."""
_TAIL_WEIGHT = 0.01
"""With about 100 calibration samples, about 1% of unseen samples exceed them all."""
_SUFFICIENT_SAMPLE_COUNT = 45
"""Ten text windows cover about one topic, so the tail weight grows below this count. Images are more diverse."""
_TAIL_DECAY, _IMAGE_TAIL_DECAY = 2.5, 3.5
"""The tail's power-law exponent. Tokens have heavier outliers than pixels, of which calibration observes far more."""
_MIN_VOLATILITY = 0.1
"""Keeps a tail even where both halves of the samples have the same extremes."""
_MIN_CHANNELS_AT_BOUND = 3
"""Channels that must reach the same extreme for it to count as an activation function's bound."""


class Distribution:
    def __init__(self, stats: InsertionPointStats, is_image: bool, quantized_dtype: QuantizedDType) -> None:
        self._quantized_dtype = quantized_dtype
        self._penalty = _IMAGE_CLIP_PENALTY if is_image else _CLIP_PENALTY
        lows, highs = np.minimum(stats.low, 0), np.maximum(stats.high, 0)
        low, high = lows.min(0), highs.max(0)
        is_active = high > low
        # An inactive channel gets the median range of the active ones.
        self._low, self._high = (
            np.where(is_active, x, np.median(x[is_active]) if is_active.any() else default)
            for x, default in ((low, -1), (high, 1))
        )
        self.amax = np.maximum(-self._low, self._high)
        self._lower_bound, self._upper_bound = -_find_hard_bound(-lows), _find_hard_bound(highs)
        self.affects_output = is_active & stats.histogram.any((1, 2))

        volatility = np.where(is_active, 1 - (highs - lows).min(0) / np.where(is_active, high - low, 1), 1)
        mean_volatility = float(volatility[is_active].mean()) if is_active.any() else 0
        decay = (_IMAGE_TAIL_DECAY if is_image else _TAIL_DECAY) / (volatility + mean_volatility + _MIN_VOLATILITY)
        sample_deficit = 1 if is_image else max(1, _SUFFICIENT_SAMPLE_COUNT / stats.sample_count)
        tail, magnitudes = _compute_tail(stats, decay, _TAIL_WEIGHT * sample_deficit**2)
        self._observed = _WeightedHistogram(stats.histogram, stats.magnitudes, low[:, None], high[:, None])
        is_tail_bin = magnitudes > 0.5 * np.minimum(self.amax.min(), magnitudes[-1])
        self._extrapolated = _WeightedHistogram(
            tail[..., is_tail_bin], magnitudes[is_tail_bin], self._lower_bound, self._upper_bound
        )

    def scale_range(self, factor: float) -> tuple[np.ndarray, np.ndarray]:
        """Return each channel's range times `factor`. An activation's bound is neither exceeded nor reduced."""
        low = (
            self._low * factor
            if np.isinf(self._lower_bound)
            else np.maximum(self._low * max(factor, 1), self._lower_bound)
        )
        return low, np.minimum(self._high * factor, self._upper_bound)

    def estimate_losses(self, scale: np.ndarray, zero_point: np.ndarray) -> np.ndarray:
        """Return each channel's loss for q = x / scale + zero_point."""
        scale, zero_point = scale[:, None].astype(np.float32), zero_point[:, None].astype(np.float32)
        quantized_dtype, observed = self._quantized_dtype, self._observed
        low, high = (
            (quantized_dtype.min_value - 0.5 - zero_point) * scale,
            (quantized_dtype.max_value + 0.5 - zero_point) * scale,
        )
        rounding_loss = observed.sum_weighted(
            np.minimum(
                observed.values**2,
                quantized_dtype.estimate_noise_variance(observed.values / scale + zero_point) * scale**2,
            )
        )
        return rounding_loss + self._penalty * (
            observed.compute_clipping_loss(low, high) + self._extrapolated.compute_clipping_loss(low, high)
        )


class _WeightedHistogram:
    def __init__(
        self, weights: np.ndarray, magnitudes: np.ndarray, low: np.ndarray | float, high: np.ndarray | float
    ) -> None:
        weights = weights.reshape(len(weights), -1)
        is_nonzero = weights.any(0)
        self._weights = weights[:, is_nonzero].astype(np.float32)
        self.values = np.clip(np.concatenate([magnitudes, -magnitudes])[None, is_nonzero], low, high).astype(np.float32)

    def sum_weighted(self, errors: np.ndarray) -> np.ndarray:
        return np.einsum("cb,cb->c", self._weights, errors)

    def compute_clipping_loss(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return self.sum_weighted(np.square(self.values - np.minimum(np.maximum(self.values, low), high)))


def _find_hard_bound(extremes: np.ndarray) -> float:
    """Return the bound that both halves of the samples reach (ReLU's 0, ReLU6's 6, SiLU's -0.278), or infinity."""
    bound = float(extremes.max())
    at_bound = (extremes >= bound * (1 - 1e-4)).all(0)
    return bound if at_bound.sum() >= min(_MIN_CHANNELS_AT_BOUND, extremes.shape[1]) else np.inf


def _compute_tail(stats: InsertionPointStats, decay: np.ndarray, weight: float) -> tuple[np.ndarray, np.ndarray]:
    """Sum copies of each channel's histogram shifted to larger magnitudes; return them and the extended bins."""
    histogram, bin_count = stats.histogram, len(stats.magnitudes)
    factors = 2.0 ** (np.arange(1, _TAIL_BINS + 1) / BINS_PER_OCTAVE)
    tail = np.zeros((*histogram.shape[:2], bin_count + _TAIL_BINS), np.float32)
    for shift, factor in enumerate(factors, start=1):
        weights = (weight * factor**-decay).astype(np.float32)
        tail[..., 1 + shift : bin_count + shift] += histogram[..., 1:] * weights[:, None, None]
    return tail, np.concatenate([stats.magnitudes, stats.magnitudes[-1] * factors])
