"""Rewrites for `chunk` on a dynamic axis, integer shifts, indexed additions, and attention on other ranks than 4."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_MAX_ONE_HOT_ELEMENTS = 1 << 26
"""In elements, at the opt shape. An indexed addition is rewritten with a one-hot matrix of up to this size."""


def _rewrite_chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...] | None:
    """The exporter would emit an ONNX sequence, which TensorRT does not support."""
    length: Any = input.shape[dim]
    if isinstance(length, int):
        return None
    # torch's `chunk` gives the chunk count, and records a guard for it.
    count, size = len(input.chunk(chunks, dim)), (length + chunks - 1) // chunks
    ends = [*(index * size for index in range(count)), length]
    return tuple(input.narrow(dim, start, end - start) for start, end in itertools.pairwise(ends))


def _rewrite_shift(is_left: bool, input: Any, other: Any) -> Tensor | None:
    """ONNX shifts only unsigned integers."""
    if not isinstance(input, Tensor):
        return None
    bits = torch.iinfo(input.dtype).max.bit_length()
    if isinstance(other, Tensor):
        factor = torch.tensor([1 << bit for bit in range(bits)], dtype=torch.result_type(input, other))[other.long()]
    elif 0 <= other < bits:
        factor = 1 << other
    else:
        return None
    return input * factor if is_left else torch.div(input, factor, rounding_mode="floor")


def _multiply_size_hints(*sizes: Any) -> int:
    return math.prod(size if isinstance(size, int) else size.node.hint or 1 for size in sizes)


def _rewrite_index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor | None:
    if (
        not input.is_floating_point()
        or index.ndim != 1
        or _multiply_size_hints(index.shape[0], input.shape[dim]) > _MAX_ONE_HOT_ELEMENTS
    ):
        return None
    one_hot = (index[:, None] == torch.arange(input.shape[dim])).to(source.dtype)
    return input.add((source.transpose(dim, -1) @ one_hot).transpose(dim, -1), alpha=alpha)


def _rewrite_scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor | None:
    other_axes = [axis for axis in range(index.ndim) if axis != dim % index.ndim]
    covers_input = all(
        _multiply_size_hints(index.shape[axis]) == _multiply_size_hints(input.shape[axis]) for axis in other_axes
    )
    if not covers_input or _multiply_size_hints(*index.shape) != _multiply_size_hints(*src.shape):
        return None
    if all(
        isinstance(stride := index.stride(axis), int) and stride == 0 for axis in other_axes
    ):  # One index per slice.
        return _rewrite_index_add(input, dim, index.movedim(dim, -1)[(0,) * len(other_axes)], src)
    if _multiply_size_hints(*index.shape, input.shape[dim]) > _MAX_ONE_HOT_ELEMENTS:
        return None
    one_hot = index.transpose(dim, -1)[..., None] == torch.arange(input.shape[dim])
    return input + torch.where(one_hot, src.transpose(dim, -1)[..., None], 0).sum(-2).transpose(dim, -1).to(input.dtype)


def _rewrite_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor | None:
    """The exporter translates only (batch, heads, tokens, channels)."""
    if query.ndim == key.ndim == value.ndim == 4:
        return None
    # Axis -3 holds the heads if there are several batch axes, or if the keys may have fewer heads than the queries.
    inner_rank = 3 if kwargs.get("enable_gqa") or max(query.ndim, key.ndim, value.ndim) > 3 else 2
    batch_shape = torch.broadcast_shapes(*(x.shape[:-inner_rank] for x in (query, key, value)))

    def flatten_batch(x: Tensor) -> Tensor:
        inner_shape = ((1,) * inner_rank + tuple(x.shape))[-inner_rank:]
        return x.expand(*batch_shape, *inner_shape).reshape(-1, *(1, *inner_shape)[-3:])

    query, key, value = map(flatten_batch, (query, key, value))
    mask = None if attn_mask is None else flatten_batch(attn_mask)
    result = scaled_dot_product_attention(query, key, value, mask, *args, **kwargs)
    return result.reshape(*batch_shape, *result.shape[-inner_rank:])


def _rewrite_inplace(rewrite: Callable[..., Tensor | None], input: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    result = rewrite(input, *args, **kwargs)
    return None if result is None else input.copy_(result)


_LEFT_SHIFT, _RIGHT_SHIFT = functools.partial(_rewrite_shift, True), functools.partial(_rewrite_shift, False)
REWRITES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.chunk, Tensor.chunk), _rewrite_chunk),
    **dict.fromkeys((torch.bitwise_left_shift, Tensor.bitwise_left_shift, Tensor.__lshift__), _LEFT_SHIFT),
    **dict.fromkeys((torch.bitwise_right_shift, Tensor.bitwise_right_shift, Tensor.__rshift__), _RIGHT_SHIFT),
    **dict.fromkeys((torch.index_add, Tensor.index_add), _rewrite_index_add),
    **dict.fromkeys((torch.scatter_add, Tensor.scatter_add), _rewrite_scatter_add),
    scaled_dot_product_attention: _rewrite_attention,
    Tensor.__ilshift__: functools.partial(_rewrite_inplace, _LEFT_SHIFT),
    Tensor.__irshift__: functools.partial(_rewrite_inplace, _RIGHT_SHIFT),
    Tensor.index_add_: functools.partial(_rewrite_inplace, _rewrite_index_add),
    Tensor.scatter_add_: functools.partial(_rewrite_inplace, _rewrite_scatter_add),
}
