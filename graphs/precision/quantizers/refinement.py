"""Replace the quantizers' predicted losses with measured ones, and refine those whose errors are correlated.

The histogram model assumes independent rounding errors. In a uniform image region they are all equal, and the loss can
be ten times higher. Such an error depends on the position of the quantization levels, so a slightly different scale or
zero point for that channel removes most of it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ..measurements import Calibrator, InsertionPoint, QParams, QuantizationEffect
from .quantizer import Quantizer

_SCALE_MULTIPLIERS = (1.0, 1.03, 1.07, 1.12, 1.18, 1.25)
_ZERO_POINT_OFFSETS = (0.25, 0.5, -0.25)
"""The variants: scales up to 25% larger, which add little loss, and zero point offsets in quarters of a level."""
_MIN_EXCESS_LOSS = 0.003
"""About a tenth of the search's target loss. A smaller excess does not justify another backward pass."""
_MAX_REFINED_POINTS = 8
"""Errors correlate in the first layers, where regions are still uniform. Each point's variants take memory and time."""
_IMPROVEMENT_EXPONENT = 0.75
"""Discounts the measured loss ratio, since the best of several variants is subject to selection bias."""


def refine_quantizers(
    model: ir.Model,
    calibrator: Calibrator,
    quantizers_by_point: Mapping[InsertionPoint, Sequence[Quantizer]],
    skip_quantizers: Mapping[InsertionPoint, Sequence[Quantizer]],
) -> None:
    """Update the quantizers in place. `skip_quantizers` has the subset that each skip connection could use."""
    all_quantizers = {**quantizers_by_point, **skip_quantizers}
    qparams_by_point = {
        point: [QParams(q.scale, q.zero_point, q.is_dynamic) for q in quantizers]
        for point, quantizers in all_quantizers.items()
    }
    # Correlated errors are large on few images, so a convolutional network needs more samples to rank its layers.
    effects = calibrator.measure_quantization_effects(
        model,
        qparams_by_point,
        more_samples=2 * sum(point.layers[0].is_conv for point in quantizers_by_point) > len(quantizers_by_point),
    )
    predicted_loss = {
        quantizer: quantizer.input_loss for quantizers in quantizers_by_point.values() for quantizer in quantizers
    }
    excess_loss = {}
    for point, quantizers in quantizers_by_point.items():
        for quantizer, effect in zip(quantizers, effects[point], strict=True):
            quantizer.mean_error, losses = _compute_bias_correction(point, quantizer, effect)
            quantizer.input_loss = max(quantizer.input_loss, float(losses.sum()))
        best = min(quantizers, key=lambda quantizer: quantizer.loss)
        excess_loss[point] = best.input_loss - predicted_loss[best] if point.layers[0].is_conv else 0

    worst_points = sorted(
        (point for point in excess_loss if excess_loss[point] > _MIN_EXCESS_LOSS),
        key=lambda point: -excess_loss[point],
    )
    refinable = {
        point: [quantizer for quantizer in quantizers_by_point[point] if quantizer.is_smoothed]
        for point in worst_points[:_MAX_REFINED_POINTS]
    }
    qparams_by_point = {
        point: [qparams for quantizer in quantizers for qparams in _list_qparams_variants(quantizer)]
        for point, quantizers in refinable.items()
        if quantizers
    }
    for point, results in (
        calibrator.measure_quantization_effects(model, qparams_by_point, more_samples=True).items()
        if qparams_by_point
        else ()
    ):
        remaining = iter(results)
        for quantizer in refinable[point]:
            _apply_best_variant(point, quantizer, remaining, predicted_loss[quantizer])
    for point, quantizers in skip_quantizers.items():
        for quantizer, effect in zip(quantizers, effects[point], strict=True):
            quantizer.skip_loss = float(effect.loss.sum())


def _compute_bias_correction(
    point: InsertionPoint, quantizer: Quantizer, effect: QuantizationEffect
) -> tuple[np.ndarray, np.ndarray]:
    """Return, per channel, the mean error that the bias should subtract and the remaining loss."""
    has_bias = quantizer.is_shifted or all(layer.find_bias_input() for layer in point.layers)
    reduces_loss = has_bias & (effect.corrected_loss < effect.loss)
    return effect.mean_error * reduces_loss, np.where(reduces_loss, effect.corrected_loss, effect.loss)


def _list_qparams_variants(quantizer: Quantizer) -> list[QParams]:
    shifted = [
        QParams(quantizer.scale, quantizer.zero_point + offset)
        for offset in _ZERO_POINT_OFFSETS
        if quantizer.needs_offset
    ]
    return [
        QParams(np.minimum(quantizer.scale * multiplier, quantizer.max_scale), quantizer.zero_point)
        for multiplier in _SCALE_MULTIPLIERS
    ] + shifted


def _apply_best_variant(
    point: InsertionPoint, quantizer: Quantizer, effects: Iterator[QuantizationEffect], predicted_loss: float
) -> None:
    """Assign each channel the quantization parameter variant with the lowest loss."""
    variants = _list_qparams_variants(quantizer)
    table = np.array(
        [
            (qparams.scale, qparams.zero_point, *_compute_bias_correction(point, quantizer, next(effects)))
            for qparams in variants
        ]
    )
    best = table[:, 3].argmin(0)
    quantizer.scale, quantizer.zero_point, quantizer.mean_error, losses = np.take_along_axis(
        table, best[None, None], 0
    )[0]
    loss_ratio = losses.sum() / max(table[0, 3].sum(), 1e-30)
    quantizer.input_loss = max(predicted_loss, quantizer.input_loss * float(loss_ratio) ** _IMPROVEMENT_EXPONENT)
