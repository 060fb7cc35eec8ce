"""Large FP32 GEMMs, which dominate calibration time on a CPU.

torch's CPU matmul calls MKL, which takes two to three times as long as oneDNN on AMD processors.
"""

from __future__ import annotations

import platform
from typing import Any

import torch
from torch import Tensor

_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"
_MIN_ONEDNN_MACS = 1 << 22
"""A smaller GEMM takes less time than oneDNN's setup."""


def run_matmul(a: Tensor, b: Tensor) -> Tensor:
    if not _is_large(a, b):
        return a @ b
    return _MatMulFunction.apply(a.reshape(-1, a.shape[-1]), b).reshape(*a.shape[:-1], -1)  # pyright: ignore


def _is_large(a: Tensor, b: Tensor) -> bool:
    is_dense_fp32 = all(x.dtype == torch.float32 and x.layout == torch.strided and x.is_cpu for x in (a, b))
    return (
        is_dense_fp32
        and a.ndim > 1
        and b.ndim == 2
        and a.shape[-1] == len(b)
        and a.numel() * b.shape[1] >= _MIN_ONEDNN_MACS
    )


def _multiply_matrices(a: Tensor, b: Tensor) -> Tensor:
    if _ONEDNN and (b.is_contiguous() or b.T.is_contiguous()):
        return torch.ops.mkldnn._linear_pointwise(a.contiguous(), b.T, None, "none", [], "")
    return a @ b


class _MatMulFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None)
        return _multiply_matrices(a, b)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (a, b), (gradient,) = ctx.saved_tensors, gradients
        return None if b is None else _multiply_matrices(gradient, b.T), None if a is None else _multiply_matrices(
            a.T, gradient
        )
