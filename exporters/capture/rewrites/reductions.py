"""ONNX translations of reductions without `dim`, which the exporter rejects or computes without `keepdim`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.ops import core, linalg

aten = torch.ops.aten
_op: Any = opset18


def _resolve_axes(x: Any, dim: Any) -> Any:
    """None and an empty list both select every axis."""
    return dim or list(range(len(x.shape)))


def _create_extremum_translation(translate: Callable[..., Any]) -> Callable[..., Any]:
    def translate_extremum(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
        if len(x.shape) == 0:
            return _op.Identity(x)
        if x.dtype == ir.DataType.BOOL:  # TensorRT reduces only numbers.
            return _op.Cast(translate(_op.Cast(x, to=ir.DataType.INT32), _resolve_axes(x, dim), keepdim), to=x.dtype)
        return translate(x, _resolve_axes(x, dim), keepdim)

    return translate_extremum


def _create_index_translation(find_index: Callable[..., Any]) -> Callable[..., Any]:
    def translate_index(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
        if dim is not None and len(x.shape) > 1:
            return find_index(x, axis=dim, keepdims=keepdim)
        row = _op.Reshape(x, [1, -1])  # TensorRT needs at least two axes.
        index = _op.Gather(find_index(row, axis=1, keepdims=False), 0)
        return _op.Reshape(index, [1] * len(x.shape)) if keepdim and len(x.shape) else index

    return translate_index


def _translate_mean(x: Any, dim: Any = None, keepdim: bool = False, dtype: int = -1) -> Any:
    return core.aten_mean_dim(x, _resolve_axes(x, dim), keepdim, dtype)


def _translate_vector_norm(x: Any, ord: float = 2.0, dim: Any = None, keepdim: bool = False, dtype: int = -1) -> Any:
    return linalg.aten_linalg_vector_norm(x, ord, (_resolve_axes(x, dim) if keepdim else dim) or None, keepdim, dtype)


def _translate_median_dim(x: Any, dim: int, keepdim: bool = False) -> Any:
    """Return the values and their indices. For an even size, PyTorch takes the lower of the two middle values."""
    last_index = [-1] if keepdim else -1
    return tuple(_op.Gather(y, last_index, axis=dim) for y in _sort_lower_half(x, dim % len(x.shape)))


def _translate_median(x: Any) -> Any:
    return _op.Gather(_sort_lower_half(_op.Reshape(x, [-1]), 0)[0], -1)


def _translate_nanmedian(x: Any) -> Any:
    if not x.dtype.is_floating_point():
        return _translate_median(x)
    is_nan = _op.IsNaN(values := _op.Reshape(x, [-1]))
    number_count = _op.ReduceSum(_op.Cast(_op.Not(is_nan), to=ir.DataType.INT64), keepdims=0)
    lower_half = _sort_lower_half(_op.Where(is_nan, _op.CastLike(math.inf, x), values), 0)[0]
    median = _op.Gather(lower_half, _op.Div(_op.Sub(number_count, 1), 2))
    return _op.Where(_op.Equal(number_count, 0), _op.Gather(values, 0), median)


def _sort_lower_half(x: Any, axis: int) -> Any:
    count = _op.Div(_op.Add(_op.Shape(x, start=axis, end=axis + 1), 1), 2)
    return _op.TopK(x, count, axis=axis, largest=0)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.amax.default: _create_extremum_translation(core.aten_amax),
    aten.amin.default: _create_extremum_translation(core.aten_amin),
    aten.argmax.default: _create_index_translation(_op.ArgMax),
    aten.argmin.default: _create_index_translation(_op.ArgMin),
    aten.mean.dim: _translate_mean,
    aten.linalg_vector_norm.default: _translate_vector_norm,
    aten.median.default: _translate_median,
    aten.median.dim: _translate_median_dim,
    aten.nanmedian.default: _translate_nanmedian,
}
