"""Decompose the Attention nodes that TensorRT has no fused kernel for.

Query heads that share a KV head are concatenated along the sequence axis, so keys and values need not be repeated.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from .. import edit
from ..edit import get_input
from ..precision.autocast.masks import MASK_VALUE

_MAX_HEAD_SIZE = 256
"""The largest head size that TensorRT's fused attention supports."""
_MIN_HEAD_COUNT = 4
"""TensorRT-RTX has no fused single-token kernel for fewer heads."""


def needs_decomposition(attention: ir.Node) -> bool:
    """Whether TensorRT cannot fuse `attention`, and would therefore reject it.

    It fuses no FP32 prefill, and no single-token attention over unmasked, fixed-length encoder keys.
    """
    query = get_input(attention)
    has_kernel = (
        _get_input_dim(attention, 0, 1) >= _MIN_HEAD_COUNT and _get_input_dim(attention, 0, 3) <= _MAX_HEAD_SIZE
    )
    has_fixed_keys = edit.get_optional_input(attention, 3) is None and not (
        query.shape and isinstance(query.shape[2], int)
    )
    return query.dtype != edit.HALF or has_fixed_keys or "softcap" in attention.attributes or not has_kernel


def decompose_attention(attention: ir.Node) -> None:
    op, (query, key, value, *masks) = edit.Tape(attention), edit.list_inputs(attention)
    head_count, kv_head_count, head_size = (
        _get_input_dim(attention, 0, 1),
        _get_input_dim(attention, 1, 1),
        _get_input_dim(attention, 0, 3),
    )
    assert query.dtype is not None
    scalar_type, softcap = query.dtype.numpy().type, attention.attributes.get_float("softcap", 0)

    def reshape_heads(x: ir.Value, count: int) -> ir.Value:
        return op.Reshape(x, np.array([0, count, -1, 0]))

    scaled = op.Mul(query, scalar_type(attention.attributes.get_float("scale", head_size**-0.5)))
    scores = reshape_heads(
        op.MatMul(reshape_heads(scaled, kv_head_count), op.Transpose(key, perm=[0, 1, 3, 2])), head_count
    )
    if softcap:
        scores = op.Mul(op.Tanh(op.Div(scores, scalar_type(softcap))), scalar_type(softcap))
    for mask in masks:
        is_additive = mask.dtype != ir.DataType.BOOL
        scores = (
            op.Add(scores, mask) if is_additive else op.Where(mask, scores, scalar_type(MASK_VALUE), dtype=query.dtype)
        )
    weights = reshape_heads(op.Softmax(scores, axis=-1), kv_head_count)
    edit.replace_uses(attention.outputs[0], reshape_heads(op.MatMul(weights, value), head_count))


def _get_input_dim(attention: ir.Node, index: int, axis: int) -> int:
    shape = get_input(attention, index).shape
    size = None if shape is None else shape[axis]
    assert isinstance(size, int)
    return size
