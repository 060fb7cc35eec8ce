"""Add a KV cache to a converted graph. Each call appends tokens to each row and returns the last token's logits.

Attention(q, k, v, mask)    ->    K' = TensorScatter(K, k, lengths);  Attention(q, K', V', mask over the whole cache)
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from ...runtime.bundle.generation import CACHE_LENGTHS, ENCODER_MASK, TOKEN_COUNTS, TOKENS, Encoder
from ...runtime.errors import InputError
from ...runtime.shapes import DEFAULT_SEQUENCE, InputSpec
from .. import cleanup, edit
from ..edit import get_input, get_name, match_producer
from ..fusion.horizontal import fuse_parallel_matmuls
from .attention import decompose_attention, needs_decomposition
from .markers import Marker, find_cached_attentions, find_dependent_values, find_marked_nodes

_ROWS, _SOURCE_TOKENS, _CACHE_TOKENS = "rows", "source_tokens", "cache_tokens"
_INT = ir.DataType.INT64
_Range = tuple[int, int, int]


@dataclass(frozen=True)
class CacheLayout:
    is_dynamic: bool
    """Whether the cache's length is a dynamic axis, so that a step attends only to the part that is allocated."""
    needs_fusable_attention: bool
    """Whether an Attention that TensorRT has no kernel for must be decomposed."""


@dataclass
class CachedModel:
    decoder: ir.Model
    inputs: list[InputSpec]
    feedback: dict[str, str]
    encoder_model: ir.Model | None = None
    encoder: Encoder | None = None


def add_kv_cache(model: ir.Model, profile: Sequence[InputSpec], context: int, layout: CacheLayout) -> CachedModel:
    """Return a copy of `model` with a KV cache of up to `context` tokens.

    The inputs of `model` are ids and a mask, or features. If those feed an encoder, the decoder's ids come last.
    """
    model, has_encoder = model.clone(), len(profile) == 3 or profile[0].name != TOKENS
    graph, ranges = (
        model.graph,
        {_ROWS: profile[0].axes[0], "tokens": profile[-1].axes[1], _SOURCE_TOKENS: profile[0].axes[1]},
    )
    attentions, inputs = find_cached_attentions(graph), list(graph.inputs)
    ids = inputs[-1] if has_encoder else inputs[0]
    encoder_model, encoder_outputs = _split_off_encoder(model, attentions) if has_encoder else (None, [])
    lengths, counts = (ir.val(name, _INT, [_ROWS]) for name in (CACHE_LENGTHS, TOKEN_COUNTS))
    ranges[_CACHE_TOKENS] = 1, min(DEFAULT_SEQUENCE[1], context), context
    caches = [
        _add_cache(node, index, f"{kind}.{layer}", lengths, _CACHE_TOKENS if layout.is_dynamic else context)
        for layer, node in enumerate(attentions)
        for index, kind in ((1, "keys"), (2, "values"))
    ]
    _replace_markers(graph, lengths, counts, caches[0][0])
    graph.inputs.clear()
    graph.inputs.extend([ids, lengths, counts, *inputs[1:-1], *encoder_outputs, *(cache for cache, _ in caches)])
    ids.name, ids.shape = TOKENS, ir.Shape([_ROWS, "tokens"])
    logits = graph.outputs[0]
    assert logits.shape is not None
    logits.shape = ir.Shape([_ROWS, 1, logits.shape[-1]])
    graph.outputs.extend(updated for _, updated in caches)
    for submodel in filter(None, (model, encoder_model)):
        _finalize_model(submodel, layout)
    feedback = {get_name(updated): get_name(cache) for cache, updated in caches}
    cached_model = CachedModel(
        model, [_create_input_spec(value, ranges) for value in graph.inputs], feedback, encoder_model
    )
    if encoder_model:
        specs = [_create_input_spec(value, ranges) for value in encoder_model.graph.inputs]
        cached_model.encoder = Encoder(inputs=specs, outputs=list(map(get_name, encoder_outputs)))
    return cached_model


def _replace_markers(graph: ir.Graph, lengths: ir.Value, counts: ir.Value, cache: ir.Value) -> None:
    for node in find_marked_nodes(graph, Marker.QUERY_POSITIONS):
        op = edit.Tape(node)
        edit.replace_uses(node.outputs[0], op.Add(get_input(node), op.Unsqueeze(lengths, np.array([1]))))
    for node in find_marked_nodes(graph, Marker.KEY_POSITIONS):
        edit.replace_uses(node.outputs[0], _create_key_positions(edit.Tape(node), cache))
    for node in find_marked_nodes(graph, Marker.HEAD_INPUT):
        op = edit.Tape(node)
        last_index = op.Unsqueeze(op.Sub(counts, np.array(1)), np.array([1, 2]))
        edit.replace_uses(node.outputs[0], op.GatherND(get_input(node), last_index, batch_dims=1))


def _create_key_positions(op: edit.Tape, cache: ir.Value) -> ir.Value:
    assert cache.shape is not None
    if isinstance(context := cache.shape[2], int):
        return op.add_constant(np.arange(context).reshape(1, 1, 1, -1))
    size = op.Shape(cache, start=2, end=3, dtype=_INT)
    positions = op.Range(op.add_constant(np.int64(0)), op.Squeeze(size), np.int64(1))
    size.shape = positions.shape = None
    return op.Reshape(positions, np.array([1, 1, 1, -1]))


def _add_cache(
    attention: ir.Node, index: int, name: str, lengths: ir.Value, context: int | str
) -> tuple[ir.Value, ir.Value]:
    """Add a cache for input `index` of `attention`. Return the cache input and the updated cache."""
    consumer, index = _find_cached_input(attention, index)
    new_entries = get_input(consumer, index)
    cache = _create_kv_value(new_entries, name, context)
    updated = edit.Tape(consumer).TensorScatter(cache, new_entries, lengths)
    updated.name = f"{name}_out"
    consumer.replace_input_with(index, updated)
    return cache, updated


def _find_cached_input(attention: ir.Node, index: int) -> tuple[ir.Node, int]:
    """Return the node and input index to cache. BF16 is upcast before each operator, so the Cast's input is cached."""
    cast = match_producer(attention.inputs[index], "Cast")
    is_bf16_cast = cast and get_input(cast).dtype == ir.DataType.BFLOAT16 and edit.get_sole_consumer(cast.outputs[0])
    return (cast, 0) if cast and is_bf16_cast else (attention, index)


def _create_kv_value(value: ir.Value, name: str, length: int | str) -> ir.Value:
    assert value.shape is not None
    return ir.val(name, value.dtype, ir.Shape([_ROWS, value.shape[1], length, value.shape[3]]))


def _split_off_encoder(model: ir.Model, self_attentions: list[ir.Node]) -> tuple[ir.Model, list[ir.Value]]:
    """Split the encoder, with the cross-attention key and value projections, out of `model`.

    Return the encoder model and the new decoder inputs for those keys and values.
    """
    graph, encoder = model.graph, model.clone()
    ids = graph.inputs[-1]
    decoder_values, cloned_nodes = (
        find_dependent_values(graph, [ids], through_shapes=False),
        dict(zip(graph, encoder.graph, strict=True)),
    )
    attentions = [node for node in graph if node.op_type == "Attention" and node.inputs[0] in decoder_values]
    encoder_outputs, results = list[ir.Value](), list[ir.Value]()
    for layer, attention in enumerate(node for node in attentions if node not in self_attentions):
        for position, kind in ((1, "keys"), (2, "values")):
            consumer, index = _find_cached_input(attention, position)
            stored = get_input(consumer, index)
            length = size if isinstance(size := stored.shape and stored.shape[2], int) else _SOURCE_TOKENS
            encoder_outputs.append(_create_kv_value(stored, f"encoder_{kind}.{layer}", length))
            consumer.replace_input_with(index, encoder_outputs[-1])
            results.append(result := get_input(cloned_nodes[consumer], index))
            result.name, result.shape = encoder_outputs[-1].name, encoder_outputs[-1].shape
    encoder.graph.outputs.clear()
    encoder.graph.outputs.extend(results)
    for submodel, name in ((model, "decoder"), (encoder, "encoder")):
        source_input, *mask_inputs, ids_input = submodel.graph.inputs
        unused_input, replacement = (
            (source_input, (*mask_inputs, ids_input)[0]) if submodel is model else (ids_input, source_input)
        )
        passes.RemoveUnusedNodesPass()(submodel)
        if edit.list_data_consumers(unused_input):
            raise InputError(f"This model's {name} reads both input sequences, so encoder and decoder cannot be split.")
        # Its only remaining uses read a dimension that both inputs share.
        unused_input.replace_all_uses_with(replacement)
        source_input.shape = ir.Shape([_ROWS, *([_SOURCE_TOKENS] if mask_inputs else (source_input.shape or ())[1:])])
        for mask in mask_inputs:
            mask.name, mask.shape = ENCODER_MASK, source_input.shape
    encoder.graph.inputs.pop()
    return encoder, encoder_outputs


def _finalize_model(model: ir.Model, layout: CacheLayout) -> None:
    graph = model.graph
    fuse_parallel_matmuls(graph)
    passes.RemoveUnusedNodesPass()(model)
    for node in [node for node in graph if node.op_type == "Attention"]:
        if layout.needs_fusable_attention and needs_decomposition(node):
            decompose_attention(node)
    for value in (value for node in graph for value in node.outputs if not value.is_graph_output()):
        value.shape = value.shape and ir.Shape([None] * len(value.shape))  # The inferred dimensions predate the cache.
    cleanup.finalize_graph(model)


def _create_input_spec(value: ir.Value, ranges: dict[str, _Range]) -> InputSpec:
    assert value.shape is not None and value.dtype is not None
    axes = [size if isinstance(size, int) else ranges[str(size.value)] for size in value.shape]
    return InputSpec.from_axes(get_name(value), value.dtype.numpy().name, axes)
