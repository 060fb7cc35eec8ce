"""Quantize each layer's weights once, and estimate the loss."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ....runtime.formats import QuantizedDType
from ....runtime.progress import iter_with_progress
from ...layers import WeightedLayer, find_weighted_layers
from ..measurements import Calibrator, InputMoments, InsertionPoint, WeightStats
from ..quantizers.weights import HessianFactor
from ..transforms import folding
from .blocks import BlockQuantizedMatrix, quantize_blocks

_SMOOTHING_EXPONENT = 0.25
"""A column's smoothing scale is its importance divided by its weights' mean square, to this power.

This is optimal for a block whose scale follows the mean square of its weights.
"""
_MAX_SMOOTHING_SCALE = 16
"""Bounds the smoothing scale and its reciprocal, so that the rescaled tensors stay within FP16's range."""


@dataclass
class LayerPlan:
    layer: WeightedLayer
    matrices: list[BlockQuantizedMatrix]
    """One per expert, or a single matrix."""
    loss: float
    second_term: BlockQuantizedMatrix | None = None
    """The quantized residual of the first term."""


@dataclass
class PointPlan:
    layers: list[LayerPlan]
    fold_path: folding.FoldPath | None
    smoothing_scale: np.ndarray | None
    """Per column: the factor applied to the weights, by which `fold_path` must divide the input."""


def find_insertion_points(
    graph: ir.Graph, quantized_dtype: QuantizedDType, excluded: Collection[str]
) -> list[InsertionPoint]:
    """Group the GEMMs by input tensor. A `quantized_dtype` without blocks applies only to experts."""
    grouped: dict[object, list[WeightedLayer]] = {}
    for node, layer in find_weighted_layers(graph).items():
        is_matrix = layer.is_rewritable and not layer.is_conv and quantized_dtype.block_size is not None
        if node.name not in excluded and (is_matrix or layer.expert_gather):
            grouped.setdefault(node if layer.expert_gather else layer.input, []).append(layer)
    return [InsertionPoint(group[0].input, tuple(group), quantized_dtype=quantized_dtype) for group in grouped.values()]


def create_plans(
    model: ir.Model, calibrator: Calibrator, points: list[InsertionPoint], two_term_node: ir.Node | None
) -> list[PointPlan]:
    """The layer `two_term_node` also gets a second term."""
    layers, statistics = find_weighted_layers(model.graph), calibrator.collect_weight_stats(model, points)
    return [
        _create_plan(
            point,
            stats,
            None if point.layers[0].expert_gather else folding.find_fold_path(point, layers, ()),
            two_term_node,
        )
        for stats, point in zip(statistics, iter_with_progress(points, "rounding weights, layer"), strict=True)
    ]


def _create_plan(
    point: InsertionPoint, stats: WeightStats, fold_path: folding.FoldPath | None, two_term_node: ir.Node | None
) -> PointPlan:
    plans, smoothing_scale = [LayerPlan(layer, [], 0) for layer in point.layers], None
    for expert, moments in enumerate(stats.moments):
        if fold_path:
            smoothing_scale = _compute_smoothing_scale(point, stats, moments)
            moments = _rescale_moments(moments, smoothing_scale)
        hessian = HessianFactor.from_moments(moments, centered=True)
        for plan, sensitivities in zip(plans, stats.output_sensitivities, strict=True):
            weights = plan.layer.get_expert_weights()[expert]
            weights = weights if smoothing_scale is None else weights * smoothing_scale
            plan.matrices.append(first_term := quantize_blocks(weights, hessian, point.quantized_dtype))
            plan.loss += float(sensitivities[expert] @ first_term.errors)
            if plan.layer.node is two_term_node:
                plan.second_term = quantize_blocks(
                    weights - first_term.dequantize()[:, : weights.shape[1]], hessian, point.quantized_dtype
                )
    return PointPlan(plans, fold_path, smoothing_scale)


def _compute_smoothing_scale(point: InsertionPoint, stats: WeightStats, moments: InputMoments) -> np.ndarray:
    """Scale up the weights of important columns, which reduces their error relative to the block's scale."""
    second_moment = moments.covariance[0]
    importance = (second_moment if second_moment.ndim == 1 else np.diag(second_moment)).astype(np.float64)
    weight_energy = np.zeros(len(importance))
    for layer, sensitivities in zip(point.layers, stats.output_sensitivities, strict=True):
        weights, max_sensitivity = layer.get_expert_weights()[0], sensitivities.max() or 1
        weight_energy += max_sensitivity * np.einsum(
            "o,ok,ok->k", (sensitivities[0] / max_sensitivity).astype(np.float32), weights, weights
        )
    if not (importance.any() and weight_energy.any()):
        return np.ones(len(weight_energy), np.float32)
    smoothing_scale = (
        (importance + 1e-3 * np.median(importance) + 1e-30) / (weight_energy + 1e-3 * weight_energy.mean())
    ) ** _SMOOTHING_EXPONENT
    return np.clip(smoothing_scale / np.median(smoothing_scale), 1 / _MAX_SMOOTHING_SCALE, _MAX_SMOOTHING_SCALE).astype(
        np.float32
    )


def _rescale_moments(moments: InputMoments, smoothing_scale: np.ndarray) -> InputMoments:
    second_moment = moments.covariance
    return dataclasses.replace(
        moments,
        covariance=second_moment
        / (smoothing_scale**2 if second_moment.ndim == 2 else np.outer(smoothing_scale, smoothing_scale)),
    )
