"""Estimate the loss of each FP16 GEMM or convolution if its kernel accumulated in FP16."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ...graphs import edit
from ...graphs.layers import count_macs
from ...runtime.bundle.directory import Bundle
from ...runtime.execution.fp32_emulation import emulate_in_fp32
from ...runtime.formats import FP16
from ..calibration.interpreter import Interpreter, Observer, get_attributes
from ..calibration.operators import OPERATORS
from ..calibration.sensitivity import get_differentiable_outputs, run_backward, track_gradient
from ..settings import use_torch_defaults
from .error_trace import select_trace_batch

_TERMS_PER_STEP = 16
"""A tensor core adds this many products exactly, then rounds the accumulator."""
_FP16_RMS_ERROR = 2.0**-11 / math.sqrt(3)
"""The root mean square of FP16's relative rounding error."""


@use_torch_defaults()
def estimate_accumulation_losses(bundle: Bundle, names: Collection[str]) -> dict[str, float]:
    """Return the normalized loss of each node in `names`, on the worst validation samples."""
    model, manifest = bundle.load_model(), bundle.manifest
    feed, graph, observer = (
        select_trace_batch(bundle, model).inputs,
        emulate_in_fp32(model),
        _AccumulationObserver(names),
    )
    with torch.enable_grad():
        outputs = Interpreter(graph, get_differentiable_outputs(graph)).run(feed, observer)
    run_backward(outputs, manifest.outputs, manifest.budget, feed, torch.Generator().manual_seed(0))
    return observer.losses


class _AccumulationObserver(Observer):
    def __init__(self, names: Collection[str]) -> None:
        self.losses = dict.fromkeys(names, 0.0)

    def on_output(self, value: ir.Value, tensor: Tensor, inputs: list[Any]) -> Tensor:
        node = value.producer()
        if node is None or (name := edit.get_name(node)) not in self.losses or not tensor.numel():
            return tensor
        a, b = (x.detach() for x in inputs[:2])
        term_count = count_macs(node, [tuple(x.shape) for x in (a, b, tensor)]) / tensor.numel()
        # Terms that cancel give a small result, but the accumulator still reaches their root sum of squares.
        accumulator_square = (
            OPERATORS[node.op_type](a.square(), b.square(), **get_attributes(node)) + tensor.detach().square()
        )
        variance = accumulator_square * (_FP16_RMS_ERROR**2 * term_count / _TERMS_PER_STEP)
        overflows = float(OPERATORS[node.op_type](a.abs(), b.abs(), **get_attributes(node)).max()) > FP16.max_value

        def record_loss(gradient: Tensor) -> None:
            loss = float(torch.nan_to_num(gradient.square() * variance).sum())
            self.losses[name] = max(loss, 1.0) if overflows else loss

        result = track_gradient(tensor)
        result.register_hook(record_loss)
        return result
