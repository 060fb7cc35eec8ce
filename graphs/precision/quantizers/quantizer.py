"""Select the quantization parameters of one activation tensor.

TensorRT allows one symmetric scale per tensor. A preceding Mul gives each channel its own scale, and an Add lets a
one-sided channel use the negative quantized values too. For FP8, whose spacing grows with magnitude, the Add subtracts
each channel's mean instead. The layer's weights and bias cancel both. The parameters are therefore

    q = x / scale[channel] + zero_point[channel]

and each candidate is scored by the output error that it causes, through the activations and through the weights.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ....runtime.formats import INT8, FloatQuantizedDType, QuantizedDType
from ..measurements import InsertionPointStats
from .distribution import Distribution
from .scales import round_scale_to_fp16
from .weights import WeightQuantizer

MAX_SCALE_RATIO = 4096
"""Maximum ratio of the largest to the smallest channel scale, which keeps the smoothing scales normal in FP16."""
RANGE_MULTIPLIERS = (1.25, 0.6, 0.8, 1.0, 1.6, 2.0, 2.5, 3.2, 4.5, 6.4, 9.0)
"""The candidate ranges, as multiples of the calibrated range. The first wins a tie."""
_MIN_LEVEL_COUNT = 4
"""A channel that spans fewer quantization levels loses nearly all its information."""
_MAX_UNDERRESOLVED_FRACTION = 0.1
"""With a larger fraction of such channels, unseen inputs may depend on one, whatever its calibrated loss."""
_MAX_SPLIT_LOSS_RATIO, _MIN_SPLIT_LOSS_REDUCTION = 0.7, 1e-3
"""Channel splitting adds about 3% to an FFN's latency, so it must cut the loss by 30% and by at least 0.001."""


@dataclass(eq=False)
class Quantizer:
    scale: np.ndarray
    zero_point: np.ndarray
    input_loss: float
    weight_loss: float = 0
    mean_error: np.ndarray | float = 0
    """The mean quantization error of each channel, which the layer's bias subtracts."""
    copy_counts: np.ndarray | None = None
    """The number of copies of each channel, or None if no channel is split."""
    skip_loss: float | None = None
    """The added loss if the skip connection from this tensor also consumed the quantized values. None if it cannot."""
    has_zero_point: bool = False
    """Whether `zero_point` is one integer for all channels, which QuantizeLinear applies without an Add."""
    is_dynamic: bool = False
    """Whether each row also gets a separate scale at run time."""
    max_scale: float = np.inf
    """Set where the quantizer's saturation replaces a Clip."""

    @property
    def loss(self) -> float:
        return self.input_loss + self.weight_loss

    @property
    def is_smoothed(self) -> bool:
        return bool(self.scale.min() != self.scale.max())

    @property
    def is_shifted(self) -> bool:
        return bool(self.zero_point.any())

    @property
    def needs_offset(self) -> bool:
        """Whether an Add must precede QuantizeLinear."""
        return self.is_shifted and not self.has_zero_point

    @property
    def is_per_tensor_symmetric(self) -> bool:
        return not self.is_smoothed and not self.is_shifted


def list_symmetric_quantizers(
    stats: InsertionPointStats, layers: Sequence[WeightQuantizer], allow_shift: bool, allow_split: bool
) -> list[Quantizer]:
    """Return the best quantizer of each form: per-tensor (unless channels are underresolved), Mul, and Mul + Add."""
    quantized_dtype = layers[0].quantized_dtype
    distribution = Distribution(stats, layers[0].layer.is_conv, quantized_dtype)
    fit_qparams = functools.partial(
        _fit_qparams, quantized_dtype, layers[0].compute_channel_means(len(distribution.amax))
    )

    def create_quantizer(scale: np.ndarray, zero_point: np.ndarray) -> Quantizer:
        return Quantizer(
            scale,
            zero_point,
            float(distribution.estimate_losses(scale, zero_point).sum()),
            sum(layer.estimate_loss(scale, zero_point) for layer in layers),
        )

    scales = [
        round_scale_to_fp16(
            np.full_like(distribution.amax, distribution.amax.max() * multiplier / quantized_dtype.max_value)
        )
        for multiplier in RANGE_MULTIPLIERS
    ]
    per_tensor_scale = min(scales, key=lambda scale: distribution.estimate_losses(scale, 0 * scale).sum())
    quantizers = (
        []
        if has_underresolved_channels(distribution, quantized_dtype.min_spacing * per_tensor_scale)
        else [create_quantizer(per_tensor_scale, 0 * per_tensor_scale)]
    )
    balanced_scale = layers[0].compute_balanced_scales(layers[1:])
    for shift in (False, True) if allow_shift else (False,):
        ranges = np.array([distribution.scale_range(multiplier) for multiplier in RANGE_MULTIPLIERS])
        multiplier_indices = np.argmin(
            [distribution.estimate_losses(*fit_qparams(low, high, shift)) for low, high in ranges], axis=0
        )
        low, high = np.take_along_axis(ranges, multiplier_indices[None, None], 0)[0]
        smoothed_quantizers = [
            create_quantizer(*fit_qparams(low, high, shift, scale))
            for scale in list_smoothed_scales(fit_qparams(low, high, shift)[0], balanced_scale)
        ]
        quantizers.append(select_quantizer(smoothed_quantizers, layers[0], allow_split))
    return quantizers


def has_underresolved_channels(distribution: Distribution, scale: np.ndarray) -> bool:
    """Whether too many channels span only a few quantized values."""
    return bool(
        (distribution.affects_output & (distribution.amax < _MIN_LEVEL_COUNT * scale)).mean()
        >= _MAX_UNDERRESOLVED_FRACTION
    )


def select_quantizer(quantizers: Sequence[Quantizer], layer: WeightQuantizer, allow_split: bool) -> Quantizer:
    """Return the quantizer with the lowest loss, with its outlier channels split if that reduces the loss enough."""
    best = min(quantizers, key=lambda quantizer: quantizer.loss)
    max_split_loss = min(_MAX_SPLIT_LOSS_RATIO * best.loss, best.loss - _MIN_SPLIT_LOSS_REDUCTION)
    splits = [
        _split_outlier_channels(quantizer, layer)
        for quantizer in quantizers
        if allow_split and quantizer.input_loss < max_split_loss
    ]
    return min((x for x in splits if x.loss < max_split_loss), key=lambda quantizer: quantizer.loss, default=best)


def _split_outlier_channels(quantizer: Quantizer, layer: WeightQuantizer) -> Quantizer:
    copy_counts = layer.choose_copy_counts(quantizer.scale)
    weight_loss = layer.estimate_loss(
        quantizer.scale, quantizer.zero_point, layer.compute_row_scales(quantizer.scale / copy_counts)
    )
    return dataclasses.replace(quantizer, weight_loss=weight_loss, copy_counts=copy_counts)


def list_pixel_quantizers(stats: InsertionPointStats, layers: Sequence[WeightQuantizer]) -> list[Quantizer]:
    """For a model input with the same bounds in all samples, return a quantizer that is exact for 8-bit pixels."""
    low, high = stats.low[0].astype(np.float64), stats.high[0].astype(np.float64)
    if layers[0].quantized_dtype is not INT8 or not ((stats.low == low) & (stats.high == high) & (high > low)).all():
        return []
    scale = (high - low) / 255
    zero_point = INT8.min_value - low / scale
    return [Quantizer(scale, zero_point, 0, sum(layer.estimate_loss(scale, zero_point) for layer in layers))]


def list_smoothed_scales(min_scale: np.ndarray, balanced_scale: np.ndarray) -> Iterator[np.ndarray]:
    """Yield scales from full smoothing toward `balanced_scale`, the best for the weights. None is below `min_scale`."""
    ratios = np.quantile(min_scale / balanced_scale, [0.25, 0.5, 0.75, 0.9, 0.98])
    for lower_bound in (0, *(balanced_scale * ratio for ratio in ratios), np.sqrt(min_scale * np.median(min_scale))):
        scale = np.maximum(min_scale, lower_bound)
        scale = np.maximum(scale, scale.max() / MAX_SCALE_RATIO)
        yield round_scale_to_fp16(scale) if scale.min() == scale.max() else scale


def _fit_qparams(
    quantized_dtype: QuantizedDType,
    mean: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    shift: bool,
    scale: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scale and zero point that cover [low, high]. Unused levels go to both sides in proportion."""
    is_centered = shift and isinstance(quantized_dtype, FloatQuantizedDType)
    if is_centered:
        low, high = low - mean, high - mean
    if scale is None:
        amax = (high - low) / 2 if shift and not is_centered else np.maximum(-low, high)
        scale = np.maximum(amax / quantized_dtype.max_value, 1e-30)
    if is_centered:
        return scale, -mean / scale
    zero_point = (
        np.rint(quantized_dtype.max_value * (2 * -low / np.maximum(high - low, 1e-30) - 1))
        if shift
        else np.zeros_like(scale)
    )
    return scale, zero_point
