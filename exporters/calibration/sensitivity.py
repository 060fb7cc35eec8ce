"""Estimate the loss of tensor errors with one backward pass.

The output gradients are random noise, scaled so that the expected square of (gradient · error) is the normalized loss:
the fraction of the budget that the error would use.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ...graphs.signature import find_ranked_scores
from ...graphs.uint8_lowering import find_float_source
from ...runtime.bundle.cases import find_unpadded_positions
from ...runtime.bundle.manifest import Budget, OutputSpec
from ...runtime.shapes import Feed
from ...runtime.validation.output_types import create_scorer

_MAX_EFFECT = 1e15
"""Replaces infinity, so that the square still fits in FP32."""


def get_differentiable_outputs(model: ir.Model) -> list[ir.Value]:
    """Return the outputs, replacing indices with the scores they rank, and UINT8 pixels with their float source."""
    return [(find_ranked_scores(value) or [find_float_source(value) or value])[0] for value in model.graph.outputs]


def track_gradient(tensor: Tensor) -> Tensor:
    """Return a view of `tensor` that has a separate gradient."""
    return (tensor if tensor.requires_grad else tensor.detach().requires_grad_()).view_as(tensor)


def run_backward(
    outputs: Sequence[Tensor], specs: Sequence[OutputSpec], budget: Budget, feed: Feed, generator: torch.Generator
) -> None:
    pairs = [(y, spec) for y, spec in zip(outputs, specs, strict=True) if y.requires_grad]
    output_gradients = [
        _create_output_gradient(
            y.detach().cpu().numpy(), spec, budget, find_unpadded_positions(spec, feed, tuple(y.shape)), generator
        ).to(y.device)
        for y, spec in pairs
    ]
    if pairs:
        torch.autograd.backward([y for y, _ in pairs], output_gradients)


def estimate_loss(gradient: Tensor, error: Tensor) -> float:
    """Return the normalized loss of `error` in a tensor, given the tensor's `gradient` from `run_backward`."""
    effect = torch.nan_to_num(gradient * error, 0, _MAX_EFFECT, -_MAX_EFFECT)
    return float(torch.linalg.vector_norm(effect)) ** 2


def _create_output_gradient(
    y: np.ndarray, spec: OutputSpec, budget: Budget, mask: np.ndarray | None, generator: torch.Generator
) -> Tensor:
    random_bytes = torch.randint(0, 256, (y.size // 8 + 1,), generator=generator, dtype=torch.uint8)
    signs, valid_fraction = np.unpackbits(random_bytes.numpy(), count=y.size).astype(y.dtype).reshape(y.shape), 1.0
    signs *= 2
    signs -= 1
    if mask is not None:
        signs *= mask.reshape(*mask.shape, *[1] * (y.ndim - 2))
        valid_fraction = max(np.count_nonzero(mask), 1) / mask.size
    return torch.from_numpy(
        np.asarray(create_scorer(spec, budget).compute_seed_gradient(y, signs, valid_fraction)).reshape(y.shape)
    )
