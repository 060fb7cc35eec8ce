"""Trace a simulated graph three ways at once, to separate each module's added error from its inherited error.

Each tensor has an *exact* value, with no rounding anywhere; a *stored* one, rounded only since the last arithmetic
operator; and an *actual* one. An operator's added error is its result on stored inputs minus its exact result, weighted
by the gradient there. Rounding error is therefore attributed to the consumer of the rounded tensor, which determines
its effect. A tensor outside FP16's range is attributed to its producer.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ...graphs import edit
from ...runtime.bundle.manifest import Budget, OutputSpec
from ...runtime.execution.fp32_emulation import EXACT_OPS, HALF_DTYPES
from ...runtime.formats import FP8, INT8, MASK_MAGNITUDE, QUANTIZED_DTYPES, FloatFormat
from ...runtime.shapes import Feed
from ..calibration.collectors import summarize_tensor
from ..calibration.interpreter import Interpreter
from ..calibration.sensitivity import estimate_loss, get_differentiable_outputs, run_backward, track_gradient

_DATA_MOVEMENT_OPS = edit.DATA_MOVEMENT_OPS | {"Cast", "Concat", "Pad"}
_UNDERFLOW_MARGIN = 16
"""If amax is within this factor of the smallest normal number, most of the tensor's values are subnormal."""


@dataclass(eq=False)
class TensorStats:
    """Statistics of a rounded tensor. `limit` is the largest representable value."""

    amax: float
    limit: float
    sample: np.ndarray
    precision: str

    @property
    def is_quantized(self) -> bool:
        return self.precision in QUANTIZED_DTYPES


@dataclass(eq=False)
class ModuleErrorStats:
    """The errors and the normalized loss attributed to one module."""

    module: str
    inherited_error: float
    upstream_module: str
    is_module: bool
    loss: float = 0
    added_error: float = 0
    total_error: float = 0
    tensor_stats: TensorStats | None = None

    def update_tensor_stats(self, tensor_stats: TensorStats) -> None:
        if self.tensor_stats is None or (tensor_stats.is_quantized, tensor_stats.amax) > (
            self.tensor_stats.is_quantized,
            self.tensor_stats.amax,
        ):
            self.tensor_stats = tensor_stats


@dataclass
class _TensorState:
    stored: Any
    actual: Any
    producer: ModuleErrorStats | None = None
    error: float = 0
    quantization_stats: TensorStats | None = None
    is_low_precision: bool = False


class ErrorTracer(Interpreter):
    def __init__(self, model: ir.Model, float_format: FloatFormat) -> None:
        """`model` is a simulation graph, whose low-precision operators compute in FP32."""
        super().__init__(model, [*model.graph.outputs, *get_differentiable_outputs(model)])
        self._float_format = float_format
        self.module_stats: dict[str, ModuleErrorStats] = {}
        """In the order in which the modules finish."""
        self.stats_by_node: dict[str | None, ModuleErrorStats] = {}
        """By node name."""
        self._states: dict[ir.Value | None, _TensorState] = {}

    def trace(self, feed: Feed, specs: Sequence[OutputSpec], budget: Budget) -> tuple[list[Tensor], list[Tensor]]:
        """Populate `module_stats`, and return the exact and the actual outputs."""
        with torch.enable_grad():
            exact = self.run(feed)
        states = [self._get_state(value, y) for value, y in zip(self._outputs, exact, strict=True)]
        output_count, loss_outputs = len(specs), []
        for y, state in zip(exact[output_count:], states[output_count:], strict=True):
            loss_outputs.append(
                _attach_loss_hook(y, state.stored, state.producer) if y.is_floating_point() and state.producer else y
            )
            if state.producer and state.quantization_stats:
                state.producer.update_tensor_stats(state.quantization_stats)
        run_backward(loss_outputs, specs, budget, feed, torch.Generator().manual_seed(0))
        return [y.detach() for y in exact[:output_count]], [state.actual for state in states[:output_count]]

    def _get_state(self, value: ir.Value | None, exact: Any) -> _TensorState:
        detached = exact.detach() if isinstance(exact, Tensor) else exact
        return self._states.get(value) or _TensorState(detached, detached)

    def run_node(self, node: ir.Node, inputs: list[Any]) -> list[Any]:
        states = [self._get_state(value, x) for value, x in zip(self._operands[node], inputs, strict=True)]
        traced_states = [
            state for value, state in zip(self._operands[node], states, strict=True) if value in self._states
        ]
        is_rounding = (
            node.op_type in ("QuantizeLinear", "DequantizeLinear") or node.attributes.get_int("to") in HALF_DTYPES
        )
        is_arithmetic = node.outputs[0].dtype == edit.FLOAT and node.op_type not in _DATA_MOVEMENT_OPS and states
        if node.op_type in ("Shape", "Size") or not (traced_states or is_rounding or is_arithmetic):
            return super().run_node(node, inputs)
        stored, actual = ([getattr(state, kind) for state in states] for kind in ("stored", "actual"))
        stored, actual = super().run_node(node, stored), super().run_node(node, actual)
        exact = (
            inputs[:1]
            if is_rounding and inputs[0].dtype.itemsize > 1 and inputs[0].is_floating_point()
            else super().run_node(node, inputs)
        )
        if is_rounding or node.op_type in _DATA_MOVEMENT_OPS:
            input_state = max(traced_states or states, key=lambda state: state.error)
            output_states = [replace(input_state, stored=x, actual=y) for x, y in zip(stored, actual, strict=True)]
            if node.op_type == "QuantizeLinear" and inputs[1].numel() == 1:
                quantized_dtype = FP8 if stored[0].is_floating_point() else INT8
                zero_point = int(inputs[2]) if stored[0].dtype == torch.uint8 else None
                max_quantized = quantized_dtype.max_value if zero_point is None else max(zero_point, 255 - zero_point)
                output_states[0].quantization_stats = _compute_tensor_stats(
                    inputs[0], max_quantized * float(inputs[1]), quantized_dtype.name
                )
            elif node.op_type == "Cast" and is_rounding:
                exact, output_states[0].is_low_precision = [self._check_range(exact[0], output_states[0], node)], True
        else:
            output_states = self._record_node_error(node, traced_states or states, exact, stored, actual)
        self._states |= zip(node.outputs, output_states, strict=False)
        for value in self._last_uses[node]:
            self._states.pop(value, None)
        return exact

    def _get_module_stats(self, node: ir.Node, input_state: _TensorState) -> ModuleErrorStats:
        module = edit.get_module_path(node) or f"({(node.name or node.op_type).strip('/')})"
        module_stats = self.module_stats.pop(module, None) or ModuleErrorStats(
            module, input_state.error, "", bool(edit.get_module_path(node))
        )
        if input_state.producer and input_state.producer is not module_stats:
            module_stats.upstream_module = module_stats.upstream_module or input_state.producer.module
        self.module_stats[module] = self.stats_by_node[node.name] = module_stats
        return module_stats

    def _record_node_error(
        self, node: ir.Node, inputs: list[_TensorState], exact: list[Any], stored: list[Any], actual: list[Any]
    ) -> list[_TensorState]:
        module_stats, states = self._get_module_stats(node, max(inputs, key=lambda state: state.error)), []
        for state in inputs:
            if state.quantization_stats:
                module_stats.update_tensor_stats(state.quantization_stats)
        for index, y in enumerate(exact):
            states.append(_TensorState(y.detach() if isinstance(y, Tensor) else y, actual[index], module_stats))
            if isinstance(y, Tensor) and y.is_floating_point():
                exact[index] = _attach_loss_hook(y, stored[index], module_stats)
                module_stats.total_error = states[-1].error = _compute_relative_error(actual[index], y.detach())
                if node.op_type in EXACT_OPS and any(
                    state.is_low_precision for state in inputs
                ):  # No Cast will follow.
                    states[-1].half = True
                    module_stats.update_tensor_stats(
                        _compute_tensor_stats(y, self._float_format.max_value, self._float_format.name)
                    )
        return states

    def _check_range(self, exact: Tensor, state: _TensorState, node: ir.Node) -> Tensor:
        if not exact.is_floating_point() or not exact.numel():
            return exact
        tensor_stats = _compute_tensor_stats(exact, self._float_format.max_value, self._float_format.name)
        if (
            tensor_stats.amax > tensor_stats.limit
            or 0 < tensor_stats.amax < _UNDERFLOW_MARGIN * self._float_format.smallest_normal
        ):
            state.producer = state.producer or self._get_module_stats(node, state)
            # An overflow counts as an error of the full value. Where it has no effect, the gradient is 0.
            overflow_zeroed = torch.where(state.stored.isinf(), 0, state.stored.float())
            exact, state.stored = _attach_loss_hook(exact, overflow_zeroed, state.producer), exact.detach()
        if state.producer:
            state.producer.update_tensor_stats(tensor_stats)
        return exact


def _attach_loss_hook(exact: Tensor, rounded: Tensor, module_stats: ModuleErrorStats) -> Tensor:
    """Return `exact` with a backward hook that adds the loss of `rounded` to `module_stats`."""
    if rounded.shape != exact.shape:  # A data-dependent shape.
        return exact
    saved_error = [torch.nan_to_num(rounded - exact.detach(), 0, 0, 0)]
    module_stats.added_error = max(module_stats.added_error, _compute_norm_ratio(saved_error[0], exact.detach()))

    def accumulate_loss(gradient: Tensor) -> None:
        module_stats.loss += estimate_loss(gradient, saved_error.pop())

    with torch.enable_grad():
        result = track_gradient(exact)
    result.register_hook(accumulate_loss)
    return result


def _compute_tensor_stats(tensor: Tensor, limit: float, precision: str) -> TensorStats:
    low, high, sample = summarize_tensor(tensor.detach())
    return TensorStats(max(high, -low), limit, np.append(sample, np.float64(max(low, high, key=abs))), precision)


def _compute_relative_error(actual: Tensor, exact: Tensor) -> float:
    if actual.shape != exact.shape:
        return math.inf
    error = _compute_norm_ratio(actual - exact, exact)
    if math.isfinite(error):
        return error
    masked = ~(exact.abs() < MASK_MAGNITUDE)
    return _compute_norm_ratio(
        torch.nan_to_num((actual - exact).masked_fill(masked, 0), math.inf), exact.masked_fill(masked, 0)
    )


def _compute_norm_ratio(error: Tensor, exact: Tensor) -> float:
    error_norm, exact_norm = (float(torch.linalg.vector_norm(x)) for x in (error, exact))
    return error_norm / exact_norm if exact_norm else 0
