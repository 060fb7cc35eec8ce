"""Correct each layer after a replaced activation, in order, so that its output matches the original model's.

Both models advance together over all samples, one layer at a time. Each correction is a ridge regression on the inputs
that the already corrected layers produce, so it also cancels the part of their error that is predictable.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ...graphs import edit
from ...graphs.layers import WeightedLayer, find_weighted_layers
from ...graphs.replacement.rewrite import LayerCorrection
from ...graphs.replacement.sites import Site
from ...runtime.progress import iter_with_progress
from ...runtime.shapes import Feed
from ..calibration.collectors import MAX_COVARIANCE_SIZE, add_upper_triangle, mirror_upper_triangle
from ..calibration.gemm import run_matmul
from ..calibration.interpreter import Interpreter, Observer, Values
from .statistics import SiteObserver

_MAX_STATE_BYTES = 1.5e9
"""The two models' tensors for all samples. It allows about 150 photos for a mobile CNN."""
_DAMPING, _SAMPLING_DAMPING = 0.1, 1.0
"""The ridge term, relative to each input's variance: a constant, plus a multiple of columns / rows.

The constant is large because the rows of one sample are correlated.
"""
_VARIANCE_FLOOR = 0.3
"""This fraction of the median variance is damped too, which bounds the weights of a rarely active channel."""
_OUTLIER_NORM_RATIO = 4
"""A row with more than this many times the median norm, such as a text's first token, is weighted down to it."""


class _FusingObserver(Observer):
    needs_unfused_silu = False


class ReplacingObserver(SiteObserver):
    """Runs the replaced model, and keeps the input of the layer that is being corrected."""

    def __init__(self, replacements: Mapping[Site, Callable[[Tensor], Tensor]]) -> None:
        super().__init__(replacements)
        self._replacements = replacements
        self.layer: ir.Node | None = None
        self.layer_input = torch.empty(0)

    def on_inputs(self, node: ir.Node, tensors: list[Any]) -> list[Any]:
        if node is self.layer:
            self.layer_input = tensors[0]
        return super().on_inputs(node, tensors)

    def on_site(self, site: Site, x: Tensor, y: Tensor) -> Tensor:
        return self._replacements[site](x)


class _SizeObserver(_FusingObserver):
    max_bytes = 0

    def on_output(self, value: ir.Value, tensor: Tensor, inputs: list[Any]) -> Tensor:
        producer = value.producer()
        if producer and producer.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul") and value.uses():
            self.max_bytes = max(self.max_bytes, tensor.nbytes)
        return tensor


@dataclass
class _BatchState:
    original: Values
    replaced: Values
    observer: ReplacingObserver


def refit_layers(
    model: ir.Model,
    replacements: Mapping[Site, Callable[[Tensor], Tensor]],
    feeds: Sequence[Callable[[], Feed]],
    device: torch.device,
) -> dict[str, LayerCorrection]:
    """Return the corrections by layer name. The layers that read an activation get new weights, and others a bias."""
    interpreter, nodes, position = Interpreter(model, device=device), list(model.graph), 0
    order, observer = {node: index for index, node in enumerate(nodes)}, _FusingObserver()
    readers = {layer.node for site in replacements if site.output_fold for layer, _ in site.output_fold.layers}
    states = [
        _BatchState(values := interpreter.bind_inputs(feed, observer), dict(values), ReplacingObserver(replacements))
        for feed in _select_feeds(interpreter, feeds)
    ]
    corrections = {}
    for layer in iter_with_progress(_list_downstream_layers(model.graph, replacements), "refitting layer"):
        last_node = (layer.find_bias_input() or [layer.node])[0]
        fits_weights = layer.node in readers and _is_pointwise(layer)
        if order[layer.node] < position or not (fits_weights or layer.find_bias_input()):
            continue
        segment, position, output = nodes[position : order[last_node] + 1], order[last_node] + 1, last_node.outputs[0]
        regression = _Regression(layer, fits_weights)
        for state in states:
            state.observer.layer = layer.node if fits_weights else None
            interpreter.run_nodes(segment, state.original, observer)
            interpreter.run_nodes(segment, state.replaced, state.observer)
            regression.add(state.observer.layer_input, _compute_residual(output, state), state.original[output])
        weights, bias = regression.solve()
        for state in states:
            rows = state.replaced[output].movedim(layer.channel_axis, -1)
            if weights is not None:
                rows += run_matmul(state.observer.layer_input.movedim(layer.channel_axis, -1), weights)
            if bias is not None:
                rows += bias
            state.observer.layer_input = torch.empty(0)
        arrays = (None if x is None else x.cpu().numpy() for x in (None if weights is None else weights.T, bias))
        corrections[edit.get_name(layer.node)] = LayerCorrection(*arrays)
    return corrections


def _select_feeds(interpreter: Interpreter, feeds: Sequence[Callable[[], Feed]]) -> list[Feed]:
    """Return evenly spaced feeds, as many as `_MAX_STATE_BYTES` allows."""
    interpreter.run(first_feed := feeds[0](), size_observer := _SizeObserver())
    bytes_per_input_element = 2 * size_observer.max_bytes / _count_elements(first_feed)
    total_bytes = bytes_per_input_element * sum(_count_elements(load_feed()) for load_feed in feeds)
    count = max(1, min(len(feeds), int(len(feeds) * _MAX_STATE_BYTES / max(total_bytes, 1))))
    return [feeds[index * len(feeds) // count]() for index in range(count)]


def _count_elements(feed: Feed) -> int:
    return max(1, *(array.size for array in feed.values()))


def _list_downstream_layers(graph: ir.Graph, sites: Iterable[Site]) -> list[WeightedLayer]:
    affected = {site.output for site in sites}
    for node in graph:
        if not affected.isdisjoint(node.inputs) and node.op_type not in ("Shape", "Size"):
            affected.update(node.outputs)
    return [x for x in find_weighted_layers(graph).values() if x.is_rewritable and x.input in affected]


def _is_pointwise(layer: WeightedLayer) -> bool:
    """Whether each output position is a product of one input position and a matrix of a moderate size."""
    is_strided = any(stride != 1 for stride in layer.node.attributes.get_ints("strides", ()))
    is_dense = (
        layer.groups == 1 and set(layer.get_weights().shape[2:]) <= {1} and not is_strided and not layer.is_padded
    )
    return is_dense and layer.get_weight_matrix().shape[2] <= MAX_COVARIANCE_SIZE


def _compute_residual(output: ir.Value, state: _BatchState) -> Tensor:
    """Return the error of `output`. If it is added to a residual stream, include the error of that stream."""
    residual = state.original[output] - state.replaced[output]
    add = edit.get_sole_consumer(output, "Add")
    skip = edit.get_other_input(add, output) if add else None
    if (
        skip is not None
        and skip is not output
        and skip in state.original
        and state.original[skip].shape == residual.shape
    ):
        residual += state.original[skip] - state.replaced[skip]
    return residual


class _Regression:
    def __init__(self, layer: WeightedLayer, fits_weights: bool) -> None:
        self._axis, self._fits_weights, self._has_bias = layer.channel_axis, fits_weights, bool(layer.find_bias_input())
        self._weight_sum, self._residual_sum, self._input_sum = 0.0, torch.zeros(()), torch.zeros(())
        self._pivot: Tensor | None = None

    def add(self, x: Tensor, residual: Tensor, expected: Tensor) -> None:
        residual = self._to_rows(residual).nan_to_num_(0, 0, 0)
        if not len(residual):
            return
        norms = torch.linalg.vector_norm(self._to_rows(expected), dim=1).nan_to_num_()
        factors = (_OUTLIER_NORM_RATIO * norms.median() / norms).clamp_max_(1).nan_to_num_(1)[:, None]
        residual *= factors
        self._weight_sum += float(factors.square().sum())
        self._residual_sum = self._residual_sum + factors[:, 0] @ residual
        if not self._fits_weights:
            return
        rows = self._to_rows(x)
        if self._pivot is None:  # Accumulating about a pivot near the mean avoids FP32 cancellation.
            self._pivot = rows.mean(0) * self._has_bias
            self._gram, self._cross = (rows.new_zeros(rows.shape[1], y.shape[1]) for y in (rows, residual))
        columns = (rows - self._pivot).mul_(factors).T.contiguous()
        self._input_sum = self._input_sum + columns @ factors[:, 0]
        self._cross += run_matmul(columns, residual)
        add_upper_triangle(self._gram, columns)

    def solve(self) -> tuple[Tensor | None, Tensor | None]:
        """Return the corrections of the weights, (inputs, outputs), and of the bias."""
        if not self._weight_sum:
            return None, None
        residual_mean = self._residual_sum / self._weight_sum * self._has_bias
        if self._pivot is None:
            return None, residual_mean
        input_mean = self._input_sum / self._weight_sum * self._has_bias
        mirror_upper_triangle(self._gram[None])
        covariance = self._gram / self._weight_sum - torch.outer(input_mean, input_mean)
        variance = covariance.diagonal().clamp_min(0)
        damping = _DAMPING + _SAMPLING_DAMPING * len(variance) / self._weight_sum
        covariance.diagonal().add_(damping * (variance + _VARIANCE_FLOOR * variance.median()) + 1e-12)
        factor, error_code = torch.linalg.cholesky_ex(covariance)
        weights = torch.cholesky_solve(self._cross / self._weight_sum - torch.outer(input_mean, residual_mean), factor)
        if error_code or not weights.isfinite().all():
            return None, residual_mean if self._has_bias else None
        return weights, residual_mean - (input_mean + self._pivot) @ weights if self._has_bias else None

    def _to_rows(self, x: Tensor) -> Tensor:
        return x.movedim(self._axis, -1).reshape(-1, x.shape[self._axis])
