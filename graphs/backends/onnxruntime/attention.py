"""Replace the self-attention that `split_projections` has normalized by ONNX Runtime's fused operator.

Reshape(Transpose(Softmax(heads(q) heads(k)ᵀ * scale + mask) heads(v)))    ->    MultiHeadAttention(q, k, v, mask)
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ... import edit
from ...edit import get_const_array, get_input, match_producer
from ...fusion.attention import HEADS_FIRST_PERM, TRANSPOSED_KEY_PERM

_INT = ir.DataType.INT64


def fuse_attentions(graph: ir.Graph) -> None:
    expanded_masks: dict[ir.Value, ir.Value] = {}
    for softmax in [node for node in graph if node.op_type == "Softmax"]:
        context = edit.get_sole_consumer(softmax.outputs[0], "MatMul")
        if context and context.inputs[0] is softmax.outputs[0] and softmax.attributes.get_int("axis", -1) in (-1, 3):
            _fuse_attention(softmax, context, expanded_masks)


def _fuse_attention(softmax: ir.Node, context: ir.Node, expanded_masks: dict[ir.Value, ir.Value]) -> None:
    match, transpose = _match_scores(get_input(softmax)), edit.get_sole_consumer(context.outputs[0], "Transpose")
    merge = transpose and edit.get_sole_consumer(transpose.outputs[0], "Reshape")
    if match is None or transpose is None or merge is None or _get_permutation(transpose) != HEADS_FIRST_PERM:
        return
    scores, scale, mask = match
    query, key = (
        _match_heads(get_input(scores), HEADS_FIRST_PERM),
        _match_heads(get_input(scores, 1), TRANSPOSED_KEY_PERM),
    )
    value, merged_shape = _match_heads(get_input(context, 1), HEADS_FIRST_PERM), get_const_array(merge.inputs[1])
    if not (query and key and value) or merged_shape is None or merged_shape.tolist()[:-1] != [0, 0]:
        return
    (q, head_count), (k, _), (v, _) = query, key, value
    is_self_attention = all(x.shape is not None and q.shape and x.shape[:2] == q.shape[:2] for x in (k, v))
    if not is_self_attention or not head_count == key[1] == value[1]:
        return
    op = edit.Tape(context)
    if mask is not None and mask not in expanded_masks:
        expanded_masks[mask] = _expand_mask(op, mask, q)
    inputs = [q, k, v, *([None, None, expanded_masks[mask]] if mask is not None else [])]
    fused = op.add_contrib_node("MultiHeadAttention", inputs, num_heads=head_count, scale=scale)
    fused.shape = merge.outputs[0].shape
    edit.replace_uses(merge.outputs[0], fused)


def _match_scores(value: ir.Value) -> tuple[ir.Node, float, ir.Value | None] | None:
    """Match `MatMul * scale + mask`, where the scale and the mask are optional."""
    if add := match_producer(value, "Add"):
        for index in (0, 1):
            match, mask = _match_scaled_matmul(get_input(add, index)), get_input(add, 1 - index)
            if match and edit.get_sole_consumer(value) and get_input(add, index).shape == value.shape:
                return *match, mask
    match = _match_scaled_matmul(value)
    return match and (*match, None)


def _match_scaled_matmul(value: ir.Value) -> tuple[ir.Node, float] | None:
    scale = 1.0
    while (node := match_producer(value, "Mul", "Div")) and (factor := edit.get_const_scalar(node.inputs[1])):
        scale, value = scale * (factor if node.op_type == "Mul" else 1 / factor), get_input(node)
    matmul = match_producer(value, "MatMul")
    return (matmul, scale) if matmul and edit.get_sole_consumer(value) else None


def _match_heads(value: ir.Value, permutation: tuple[int, ...]) -> tuple[ir.Value, int] | None:
    """Return the (batch, position, channel) tensor that `value` splits into heads, and the head count."""
    transpose = match_producer(value, "Transpose")
    reshape = transpose and match_producer(transpose.inputs[0], "Reshape")
    if transpose is None or reshape is None or _get_permutation(transpose) != permutation:
        return None
    input_shape, output_shape = get_input(reshape).shape, reshape.outputs[0].shape
    if (
        input_shape is None
        or output_shape is None
        or (len(input_shape), len(output_shape)) != (3, 4)
        or input_shape[:2] != output_shape[:2]
    ):
        return None
    return (get_input(reshape), head_count) if isinstance(head_count := output_shape[2], int) else None


def _get_permutation(transpose: ir.Node) -> tuple[int, ...]:
    return tuple(transpose.attributes.get_ints("perm", ()))


def _expand_mask(op: edit.Tape, mask: ir.Value, query: ir.Value) -> ir.Value:
    """Expand `mask` to (length, length). MultiHeadAttention broadcasts its bias only over the batch and head axes."""
    length = op.Shape(query, start=1, end=2, dtype=_INT)
    length.shape = None
    shape = op.Concat(op.add_constant(np.array([1, 1])), length, length, axis=0)
    shape.shape = None
    return op.Expand(mask, shape)
