"""Quantize a layer's weights column by column, compensating in each column for the errors of the earlier ones.

This is GPTQ in its LDL form (LDLQ), which needs one Cholesky factorization of the input covariance and no inverse.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ....runtime.formats import INT8, QuantizedDType
from ...layers import WeightedLayer
from ..measurements import InputMoments
from ..transforms.splitting import list_source_channels
from .scales import round_scale_to_fp16

_BLOCK_SIZE, _PANEL_SIZE = 32, 192
"""Columns that are rounded, and factorized, between two large matrix multiplications. They affect only speed."""
_DAMPING = 0.01
"""GPTQ's default fraction of the diagonal, which keeps the factorization stable."""
_SAMPLING_DAMPING = 0.25
"""Multiplied by columns / rows, to damp the spurious correlations in a covariance estimated from few rows."""
_MAX_ADJUSTED_WEIGHTS = 256
"""Each adjustment changes a quantized weight by 1. More would add as much noise as they remove bias error."""
_MIN_ADJUSTED_INPUT_MEAN = 4
"""In quantized units. Adjusting the weight of an input with a smaller mean adds more noise than offset."""
_ACCUMULATION_VARIANCE = 2 * 2.0**-22 / 3
"""Variance of the relative error of two roundings to FP16: the GEMM output and the Mul after it."""
_CONV_FACTOR = 2
"""A weight's error is correlated across neighboring pixels, so its loss is higher than for independent errors."""
_MAX_SPLIT_CHANNELS = 16
"""Maximum number of channels that get copies. Real layers have from one to a few outlier channels."""
_COLUMN_GROUP_SIZE, _CHANNELS_PER_GROUP, _MAX_GROUP_COUNT = 16, 512, 4
"""Copies are added 16 at a time to keep rows aligned: about 3% more columns. 64 divide the loss by thousands."""
_MIN_SHARED_FP8_SCALE_RATIO = 2.0**-7
"""An FP8 row with this ratio to the largest still has seven binades of full precision, so it can share its scale."""


@dataclass
class HessianFactor:
    """The factorized covariance of one input, shared by the layers that consume the same rows."""

    order: np.ndarray
    """Columns by decreasing variance, since no later column can compensate for the last ones."""
    propagation: np.ndarray | None
    """(groups, columns, columns), in `order`: row k has the coefficient of each earlier column's error in column k."""
    residual_variance: np.ndarray
    """(groups, columns): the variance of each column that later columns cannot compensate for."""

    @classmethod
    def from_moments(cls, moments: InputMoments, centered: bool) -> HessianFactor:
        mean, second_moment = moments.mean, moments.covariance
        if second_moment.ndim == 2:
            return cls(np.arange(mean.shape[1]), None, np.maximum(second_moment + (0 if centered else mean**2), 0))
        if not centered:
            second_moment = second_moment + mean[:, :, None] * mean[:, None, :]
        variance = np.maximum(np.einsum("gkk->gk", second_moment), 0)
        order = np.argsort(-variance.sum(0), kind="stable")
        reverse_order = order[::-1]
        std = np.sqrt(variance + 1e-6 * variance.mean(1, keepdims=True) + 1e-30)[:, reverse_order]
        correlation = second_moment.take(reverse_order, 1).take(reverse_order, 2) / (std[:, :, None] * std[:, None, :])
        damping = _DAMPING + _SAMPLING_DAMPING * len(order) / moments.row_count
        np.einsum("gkk->gk", correlation)[...] = 1 + damping
        try:
            lower = _factorize_cholesky(correlation)
        except np.linalg.LinAlgError:
            return cls(order, None, variance)
        upper = (lower * std[:, :, None])[:, ::-1, ::-1]
        diagonal = np.einsum("gkk->gk", upper)
        residual_variance = np.empty_like(variance)
        residual_variance[:, order] = diagonal**2
        return cls(order, np.ascontiguousarray((upper / diagonal[:, None, :]).transpose(0, 2, 1)), residual_variance)


@dataclass
class QuantizedWeights:
    values: np.ndarray
    """(groups, outputs, columns)"""
    scale: np.ndarray
    """(outputs,): the scale input of DequantizeLinear."""
    bias: np.ndarray | None
    """(outputs,): the correction to add to the bias, which cancels the zero points and the mean error."""


@dataclass(frozen=True)
class WeightStorage:
    """The constraints of a backend's kernel on one layer's weights."""

    quant_max: int
    has_fp16_parameters: bool
    """Whether its scales and its bias are rounded to FP16."""


class WeightQuantizer:
    def __init__(
        self,
        layer: WeightedLayer,
        mean: np.ndarray,
        hessian: HessianFactor,
        output_sensitivities: np.ndarray,
        quantized_dtype: QuantizedDType,
        storage: WeightStorage,
    ) -> None:
        self._quant_max, self._has_fp16_parameters = storage.quant_max, storage.has_fp16_parameters
        self.layer, self.quantized_dtype, self._mean, self._hessian = layer, quantized_dtype, mean, hessian
        self._noise_sensitivity, self._offset_sensitivity = output_sensitivities.reshape(2, layer.groups, -1)
        self._cached_magnitudes: np.ndarray | None = np.abs(layer.get_weight_matrix())

    def release_cache(self) -> None:
        """Free the cached weight magnitudes, which are useful only while many candidate scales are evaluated."""
        self._cached_magnitudes = None

    @property
    def _magnitudes(self) -> np.ndarray:
        return np.abs(self.layer.get_weight_matrix()) if self._cached_magnitudes is None else self._cached_magnitudes

    def compute_channel_means(self, channel_count: int) -> np.ndarray:
        return self._mean.reshape(channel_count, -1).mean(1)

    def choose_copy_counts(self, channel_scales: np.ndarray) -> np.ndarray:
        """Return the copy count per input channel that minimizes a linear layer's row scales, within a limit."""
        magnitudes = self._magnitudes[0] * channel_scales.astype(np.float32)
        outlier_channels = np.argsort(-(self._noise_sensitivity[0] @ np.square(magnitudes)))[:_MAX_SPLIT_CHANNELS]
        outlier_magnitudes, counts = magnitudes[:, outlier_channels], np.ones(len(outlier_channels), int)
        magnitudes[:, outlier_channels] = 0
        inlier_amax = magnitudes.max(1)
        for _ in range(
            _COLUMN_GROUP_SIZE * int(np.clip(len(channel_scales) // _CHANNELS_PER_GROUP, 1, _MAX_GROUP_COUNT))
        ):
            split_magnitudes = outlier_magnitudes / counts
            excess = self._noise_sensitivity[0] * np.maximum(split_magnitudes.max(1) ** 2 - inlier_amax**2, 0)
            counts[np.bincount(split_magnitudes.argmax(1), excess, len(outlier_channels)).argmax()] += 1
        copy_counts = np.ones(len(channel_scales), int)
        copy_counts[outlier_channels] = counts
        return copy_counts

    def estimate_clipping_loss(self, channel_scales: np.ndarray, scales: np.ndarray) -> float:
        """Return the loss from a linear layer's weights that exceed `quant_max` at `scales`."""
        excess = np.maximum(
            self._magnitudes[0] - (self._quant_max * scales[:, None] / channel_scales).astype(np.float32), 0
        )
        return float(self._noise_sensitivity[0] @ np.square(excess) @ self._hessian.residual_variance[0])

    def compute_row_scales(self, channel_scales: np.ndarray) -> np.ndarray:
        """Return the minimum scale of each row, (outputs,), after `channel_scales` are folded into the weights."""
        columns = self.layer.expand_to_columns(channel_scales).astype(np.float32)
        scales = (self._magnitudes * columns[:, None, :]).max(2).astype(np.float64).ravel() / self._quant_max
        return np.where(scales > 0, scales, scales.max() or 1)

    def estimate_loss(
        self, channel_scales: np.ndarray, zero_points: np.ndarray, scales: np.ndarray | None = None
    ) -> float:
        """Return the expected loss of quantizing the weights and bias. `scales` defaults to `compute_row_scales`."""
        columns = self.layer.expand_to_columns(channel_scales).astype(np.float32)
        scale = (self.compute_row_scales(channel_scales) if scales is None else scales).reshape(len(columns), -1)
        column_variance = (self._hessian.residual_variance / columns.astype(np.float64) ** 2)[:, None, :]
        if self.quantized_dtype is INT8:
            variance = column_variance.sum(2)
        else:
            scaled_weights = self._magnitudes * (columns[:, None, :] / scale[:, :, None].astype(np.float32))
            variance = 12 * np.einsum(
                "gok,gk->go", self.quantized_dtype.estimate_noise_variance(scaled_weights), column_variance[:, 0]
            )
        is_nonzero = self._magnitudes.any(2)
        loss = (self._noise_sensitivity * is_nonzero * scale**2 * variance).sum() * (
            _CONV_FACTOR if self.layer.is_conv else 1
        )
        if zero_points.any() and self._has_fp16_parameters:
            bias = np.einsum(
                "gok,gk->go",
                self.layer.get_weight_matrix(),
                self.layer.expand_to_columns(channel_scales * zero_points).astype(np.float32),
            )
            loss += (
                self._offset_sensitivity * np.minimum(np.abs(bias) * 2.0**-10.5, scale * np.abs(zero_points).max()) ** 2
            ).sum()
        return float(loss) / 12

    def estimate_accumulation_loss(self, channel_scales: np.ndarray, zero_points: np.ndarray) -> float:
        """Return the loss of rounding the accumulators to FP16 before the bias subtracts their mean."""
        means = (self._mean + self.layer.expand_to_columns(channel_scales * zero_points)).astype(np.float32)
        mean_accumulators = np.einsum("gok,gk->go", self.layer.get_weight_matrix(), means).astype(np.float64)
        return (
            float((self._noise_sensitivity * mean_accumulators**2).sum())
            * _ACCUMULATION_VARIANCE
            * (_CONV_FACTOR if self.layer.is_conv else 1)
        )

    def compute_balanced_scales(self, other_layers: Sequence[WeightQuantizer]) -> np.ndarray:
        """Return the input channel scales, up to a common factor, that minimize the weight loss."""
        channel_count = self._mean.size // self.layer.expand_to_columns(np.ones(self.layer.groups)).shape[1]
        weight_amax = np.max(
            [layer._magnitudes.max(1).reshape(channel_count, -1).max(1) for layer in (self, *other_layers)], axis=0
        )
        input_std = np.sqrt(self._hessian.residual_variance.reshape(channel_count, -1).sum(1))
        return np.sqrt(
            (input_std + 1e-3 * input_std.mean() + 1e-30) / (weight_amax + 1e-3 * weight_amax.mean() + 1e-30)
        )

    def quantize(
        self,
        channel_scales: np.ndarray,
        zero_points: np.ndarray,
        mean_error: np.ndarray | float,
        output_scale: np.ndarray,
        input_scale: float,
        old_bias: np.ndarray,
        scales: np.ndarray | None = None,
        copy_counts: np.ndarray | None = None,
    ) -> QuantizedWeights:
        """Quantize the weights. `output_scale` was folded into each output channel, and `old_bias` includes it.

        `scales` overrides `compute_row_scales`, and the caller decides how to store them. With `copy_counts`, the
        result has a column for each copy of a channel.
        """
        unit, quantized_dtype, counts = (
            output_scale / np.float64(input_scale),
            self.quantized_dtype,
            1 if copy_counts is None else copy_counts,
        )
        layer, order, propagation = self.layer, self._hessian.order, self._hessian.propagation
        weights, column_scales = layer.get_weight_matrix(), layer.expand_to_columns(channel_scales).astype(np.float32)
        stored_scales = (
            self._round_scales(self.compute_row_scales(channel_scales / counts) * unit, bool(zero_points.any()))
            if scales is None
            else scales * unit
        )
        scale = (stored_scales / unit).reshape(len(column_scales), -1)
        # In quantized units, transposed so that each column is contiguous.
        scaled_weights = (
            (weights * column_scales[:, None, :] / scale[:, :, None].astype(np.float32))
            .transpose(0, 2, 1)
            .take(order, 1)
        )
        limits = self._quant_max * (np.ones(len(order), int) if copy_counts is None else copy_counts[order])
        if propagation is None:
            scaled_weights = _round_to_nearest(scaled_weights, quantized_dtype, limits[:, None])
        else:
            ordered_scales = column_scales[:, order]
            propagation = propagation * ordered_scales[:, :, None] / ordered_scales[:, None, :]
            round_with_error_propagation(
                scaled_weights, propagation, lambda k, column: _round_to_nearest(column, quantized_dtype, limits[k])
            )
        quantized = scaled_weights.take(np.argsort(order), 1).transpose(0, 2, 1)
        quantized = quantized if copy_counts is None else _split_across_copies(quantized, copy_counts)
        if not zero_points.any() and not layer.find_bias_input():
            return QuantizedWeights(quantized.astype(quantized_dtype.dtype), stored_scales, None)
        quantized_means = (
            self._mean + layer.expand_to_columns(mean_error * np.ones(len(channel_scales)))
        ) / column_scales + layer.expand_to_columns(zero_points)
        quantized_means = (
            quantized_means if copy_counts is None else quantized_means[:, list_source_channels(copy_counts)]
        )
        expected_mean = np.einsum("gok,gk->go", weights, self._mean.astype(np.float64))

        def compute_bias_correction() -> np.ndarray:
            return (expected_mean - np.einsum("gok,gk->go", quantized, quantized_means) * scale).ravel() * output_scale

        if quantized_dtype is INT8 and self._has_fp16_parameters:
            mantissa, exponent = np.frexp(old_bias + compute_bias_correction())
            bias_rounding_error = np.ldexp(mantissa - mantissa.astype(np.float16), exponent)
            _correct_bias_rounding(
                quantized, quantized_means, (bias_rounding_error / input_scale / stored_scales).reshape(scale.shape)
            )
        return QuantizedWeights(quantized.astype(quantized_dtype.dtype), stored_scales, compute_bias_correction())

    def _round_scales(self, min_scales: np.ndarray, is_shifted: bool) -> np.ndarray:
        if not self._has_fp16_parameters:
            return min_scales.astype(np.float32)
        if self.quantized_dtype is not INT8 and min_scales.min() > _MIN_SHARED_FP8_SCALE_RATIO * min_scales.max():
            min_scales = np.full_like(min_scales, min_scales.max())
        # A zero point multiplies each weight by up to 127 and the bias subtracts that again, so both must be exact.
        return round_scale_to_fp16(min_scales, bits=4 if is_shifted else 11)


def _round_to_nearest(x: np.ndarray, quantized_dtype: QuantizedDType, limits: np.ndarray) -> np.ndarray:
    """`limits` are the maximum magnitudes. A column with n copies has n times the limit."""
    if quantized_dtype is not INT8:
        return quantized_dtype.quantize(x, symmetric=True)
    return x.round().clip(-limits.astype(x.dtype), limits.astype(x.dtype))


def _split_across_copies(totals: np.ndarray, copy_counts: np.ndarray) -> np.ndarray:
    """Split each column of `totals` into one integer per copy, so that the copies sum to the total."""
    source_channels = list_source_channels(copy_counts)
    copy_indices = np.concatenate(
        [np.zeros(len(copy_counts), int), *(np.arange(1, count) for count in copy_counts[copy_counts > 1])]
    )
    return np.floor((totals[..., source_channels] + copy_indices) / copy_counts[source_channels]).astype(totals.dtype)


def _factorize_cholesky(matrices: np.ndarray) -> np.ndarray:
    """Blocked in-place Cholesky that consists mostly of FP32 GEMMs. `np.linalg.cholesky` takes five times as long."""
    for start in range(0, matrices.shape[1], _PANEL_SIZE):
        end = start + _PANEL_SIZE
        factored = matrices[:, start:, :start]
        panel = matrices[:, start:, start:end] - factored @ factored[:, :_PANEL_SIZE].transpose(0, 2, 1)
        matrices[:, start:end, start:end] = diagonal_block = np.linalg.cholesky(panel[:, :_PANEL_SIZE])
        if end < matrices.shape[1]:
            matrices[:, end:, start:end] = panel[:, _PANEL_SIZE:] @ np.linalg.inv(diagonal_block).transpose(0, 2, 1)
            matrices[:, start:end, end:] = 0
    return matrices


def _correct_bias_rounding(quantized: np.ndarray, quantized_means: np.ndarray, offsets: np.ndarray) -> None:
    """Add about `offsets` to each output's mean by changing by 1 the weights of the inputs with the largest means.

    With zero points, the bias of a layer with many inputs can be thousands of times its output, so rounding that bias
    to FP16 loses significant digits.
    """
    order = np.argsort(-np.abs(quantized_means), axis=1, kind="stable")[:, :_MAX_ADJUSTED_WEIGHTS]
    for group, columns in enumerate(order):
        means = quantized_means[group, columns]
        if np.abs(offsets[group]).max() < max(abs(means[0]) / 2, 2):
            continue
        reduces_error = np.abs(offsets[group, :, None]) > np.cumsum(np.abs(means)) - np.abs(means) / 2
        adjustments = (
            reduces_error * np.sign(offsets[group, :, None] * means) * (np.abs(means) >= _MIN_ADJUSTED_INPUT_MEAN)
        )
        quantized[group][:, columns] = INT8.quantize(quantized[group][:, columns] + adjustments, symmetric=True)


def round_with_error_propagation(
    weights: np.ndarray, propagation: np.ndarray, round_column: Callable[[int, np.ndarray], np.ndarray]
) -> None:
    """Round `weights`, (groups, columns, outputs), in place. `round_column(k, column)` rounds column k."""
    errors = weights.copy()
    for start in range(0, weights.shape[1], _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        weights[:, block] += propagation[:, block, :start] @ errors[:, :start]
        for k in range(start, min(start + _BLOCK_SIZE, weights.shape[1])):
            column = weights[:, k : k + 1]
            column += propagation[:, k : k + 1, start:k] @ errors[:, start:k]
            column[...] = round_column(k, column)
            errors[:, k : k + 1] -= column
