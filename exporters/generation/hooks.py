"""Patch a Transformers model so that capture records its attention calls and token positions.

The model runs with `use_cache=False` through Transformers' attention and mask interfaces. Its code still builds
the attention mask, so sliding windows need no model-specific handling.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...graphs.cache.markers import Marker
from ...graphs.precision.autocast.masks import MASK_VALUE
from ...runtime.errors import InputError, import_extra
from ..capture import marks
from ..capture.rewrites import rotary
from ..patching import patch_attribute
from .positions import PositionTable

_IMPLEMENTATION_NAME = "actforge"
_MIN_HEAD_SIZE, _HEAD_SIZE_MULTIPLE = 16, 8
"""Head size constraints of TensorRT's fused attention. Keys and values must have the same head size."""
_POSITIONS = contextvars.ContextVar[tuple[Tensor, Tensor]]("positions")
"""The decoder's query positions, with shape (rows, 1, tokens, 1), and its key positions."""


def get_decoder_input_name(names: Collection[str]) -> str:
    """Return the name of the input that holds the decoder's token ids."""
    return "decoder_input_ids" if "decoder_input_ids" in names else "input_ids"


@contextlib.contextmanager
def patch_for_capture(
    model: Any, ids: Tensor, position_table: PositionTable | None = None, isolates_tokens: bool = False
) -> Iterator[dict[str, Tensor]]:
    """Patch `model` and yield extra keyword arguments for its forward call. `ids` are the decoder's input ids.

    With `isolates_tokens`, each of the decoder's tokens attends only to itself.
    """
    transformers = import_extra("transformers", "hf")
    transformers.AttentionInterface.register(_IMPLEMENTATION_NAME, _compute_attention)
    transformers.AttentionMaskInterface.register(
        _IMPLEMENTATION_NAME, functools.partial(_create_mask, transformers.masking_utils, isolates_tokens)
    )
    indices = torch.arange(ids.shape[1])
    positions = marks.mark_tensor(indices.expand(ids.shape), Marker.QUERY_POSITIONS)
    keys = marks.mark_tensor(indices[None, None, None], Marker.KEY_POSITIONS)
    with contextlib.ExitStack() as stack:
        stack.callback(_POSITIONS.reset, _POSITIONS.set((positions[:, None, :, None], keys)))
        hook = model.get_output_embeddings().register_forward_pre_hook(
            lambda _, x: marks.mark_tensor(x[0], Marker.HEAD_INPUT)
        )
        stack.callback(hook.remove)
        stack.enter_context(rotary.patch_frequencies(model, can_switch=False))  # A switch would invalidate cached keys.
        if position_table:
            stack.enter_context(position_table.patch_module(ids, positions))
        for config in {
            id(module.config): module.config for module in model.modules() if hasattr(module, "config")
        }.values():
            stack.enter_context(patch_attribute(config, "_attn_implementation_internal", _IMPLEMENTATION_NAME))
        for module in model.modules():
            if getattr(module, "is_decoder", False) and hasattr(module, "compute_bias"):
                stack.enter_context(
                    patch_attribute(module, "compute_bias", functools.partial(_compute_relative_bias, module))
                )
            if forward := _LEGACY_FORWARDS.get(type(module).__name__):
                stack.enter_context(patch_attribute(module, "forward", functools.partial(forward, module)))
        name = "decoder_position_ids" if model.config.is_encoder_decoder else "position_ids"
        yield {name: positions} if name in inspect.signature(model.forward).parameters else {}


def _create_mask(
    masking_utils: Any,
    isolates_tokens: bool,
    mask_function: Callable[..., Tensor],
    batch_size: int,
    q_length: int,
    attention_mask: Tensor | None = None,
    **_: Any,
) -> Tensor | None:
    """Build an attention mask. Rows are right-padded, so causal attention needs no padding mask; an encoder does."""
    if mask_function is masking_utils.bidirectional_mask_function:
        return None if attention_mask is None else attention_mask[:, None, None, :].expand(-1, 1, q_length, -1)
    if isolates_tokens:
        return torch.eq(*_POSITIONS.get())
    return mask_function(
        torch.arange(batch_size)[:, None, None, None], torch.zeros((), dtype=torch.long), *_POSITIONS.get()
    )


def _compute_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if (attention_mask is None and getattr(module, "is_causal", True)) or s_aux is not None:
        reason = "takes no mask from Transformers" if s_aux is None else "has attention sinks"
        raise InputError(
            f"{type(module).__name__} {reason}, so a KV cache cannot be added. Deploy it without `generate=`."
        )
    mask = attention_mask if position_bias is None else position_bias
    if attention_mask is not None and position_bias is not None:
        mask = torch.where(attention_mask, position_bias, MASK_VALUE)
    scale, value_size = query.shape[-1] ** -0.5 if scaling is None else scaling, value.shape[-1]
    head_size = -(-max(query.shape[-1], value_size, _MIN_HEAD_SIZE) // _HEAD_SIZE_MULTIPLE) * _HEAD_SIZE_MULTIPLE
    query, key, value = (
        functional.pad(x, (0, head_size - x.shape[-1])) if x.shape[-1] < head_size else x for x in (query, key, value)
    )
    result = marks.compute_attention(query, key, value, mask, float(scale), float(softcap or 0))
    return (result[..., :value_size] if value_size < head_size else result).transpose(1, 2).contiguous(), None


def _compute_relative_bias(attention: Any, *_: Any, **__: Any) -> Tensor:
    """Replace T5's `compute_bias`, which supports only one position offset for all rows."""
    queries, keys = _POSITIONS.get()
    buckets = attention._relative_position_bucket(
        (keys - queries).squeeze(1),
        bidirectional=False,
        num_buckets=attention.relative_attention_num_buckets,
        max_distance=attention.relative_attention_max_distance,
    )
    return attention.relative_attention_bias(buckets).permute(0, 3, 1, 2)


def _forward_legacy_attention(
    layer: Any,
    hidden_states: Tensor,
    key_value_states: Tensor | None = None,
    attention_mask: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    def split_heads(x: Tensor) -> Tensor:
        return x.unflatten(-1, (layer.num_heads, layer.head_dim)).transpose(1, 2)

    kv_states = hidden_states if key_value_states is None else key_value_states
    operands = (
        split_heads(layer.q_proj(hidden_states)),
        split_heads(layer.k_proj(kv_states)),
        split_heads(layer.v_proj(kv_states)),
    )
    with patch_attribute(layer, "is_causal", key_value_states is None, create=True):
        return layer.out_proj(_compute_attention(layer, *operands, attention_mask, layer.scaling)[0].flatten(2)), None


_LEGACY_FORWARDS: dict[str, Callable[..., Any]] = {
    "TrOCRAttention": _forward_legacy_attention,
}
"""Replacement `forward` functions for Transformers classes that ignore the attention interface."""
