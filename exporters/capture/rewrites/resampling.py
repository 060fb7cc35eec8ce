"""Adaptive pooling and antialiased resizing, per axis, with a weight matrix computed from the symbolic size."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_CUBIC_COEFFICIENT = -0.5
"""The coefficient of PyTorch's antialiased cubic filter, which is Pillow's."""


def _expand_per_axis(value: Any, rank: int) -> list[Any]:
    return list(value) if isinstance(value, Sequence) else [value] * rank


def _create_window_mask(size: Any, count: Any) -> Tensor:
    """Return a (count, size) mask of the positions that each adaptive pooling output reads."""
    outputs, positions = torch.arange(count)[:, None], torch.arange(size)
    return ((positions + 1) * count > outputs * size) & (positions * count < (outputs + 1) * size)


def _average_along_axis(x: Tensor, axis: int, weights: Tensor) -> Tensor:
    """`weights` are (outputs, positions), and need not add up to 1."""
    weights = weights.to(x.dtype)
    return (x.transpose(axis, -1) @ (weights / weights.sum(1, keepdim=True)).T).transpose(axis, -1)


def _rewrite_adaptive_avg_pool(rank: int, input: Tensor, output_size: Any) -> Tensor | None:
    counts = dict(zip(range(-rank, 0), _expand_per_axis(output_size, rank), strict=True))
    counts = {axis: count for axis, count in counts.items() if count is not None}
    is_global = all(isinstance(count, int) and count == 1 for count in counts.values())
    if is_global or all(isinstance(size, int) for axis, count in counts.items() for size in (input.shape[axis], count)):
        return None
    for axis, count in counts.items():
        input = _average_along_axis(input, axis, _create_window_mask(input.shape[axis], count))
    return input


def _rewrite_adaptive_max_pool(
    rank: int, input: Tensor, output_size: Any, return_indices: bool = False
) -> Tensor | None:
    if return_indices:
        return None
    for axis, count in zip(range(-rank, 0), _expand_per_axis(output_size, rank), strict=True):
        if isinstance(count, int) and count == 1:
            input = input.amax(axis, keepdim=True)
        elif count is not None:
            rows = input.transpose(axis, -1).unsqueeze(-2)
            input = (
                torch.where(_create_window_mask(input.shape[axis], count), rows, -torch.inf)
                .amax(-1)
                .transpose(axis, -1)
            )
    return input


def _evaluate_cubic_filter(x: Tensor) -> Tensor:
    near, far = (
        ((_CUBIC_COEFFICIENT + 2) * x - (_CUBIC_COEFFICIENT + 3)) * x * x + 1,
        (((x - 5) * x + 8) * x - 4) * _CUBIC_COEFFICIENT,
    )
    return torch.where(x < 1, near, torch.where(x < 2, far, 0))


_FILTERS: dict[str, Callable[[Tensor], Tensor]] = {
    "bilinear": lambda x: (1 - x).relu(),
    "bicubic": _evaluate_cubic_filter,
}


def _rewrite_antialiased_resize(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor | None:
    if not antialias or mode not in _FILTERS or align_corners or input.ndim != 4 or not input.is_floating_point():
        return None
    for axis, count, factor in zip((-2, -1), _expand_per_axis(size, 2), _expand_per_axis(scale_factor, 2), strict=True):
        length = input.shape[axis]
        count = torch.sym_int(length * factor) if count is None else count
        stride = torch.scalar_tensor(length) / torch.scalar_tensor(count)
        if factor is not None and not recompute_scale_factor:  # An axis whose size is unchanged is not resampled.
            stride = torch.where(stride == 1, stride, 1 / factor)
        distances = torch.arange(length) + 0.5 - (torch.arange(count)[:, None] + 0.5) * stride
        input = _average_along_axis(input, axis, _FILTERS[mode](distances.abs() / stride.clamp(min=1.0)))
    return input


REWRITES: dict[Any, Callable[..., Any]] = {
    functional.interpolate: _rewrite_antialiased_resize,
    **{
        getattr(functional, f"adaptive_avg_pool{n}d"): functools.partial(_rewrite_adaptive_avg_pool, n)
        for n in (1, 2, 3)
    },
    **{
        getattr(functional, f"adaptive_max_pool{n}d"): functools.partial(_rewrite_adaptive_max_pool, n)
        for n in (1, 2, 3)
    },
}
