"""Rotary embeddings whose frequencies depend on the sequence length: LongRoPE and dynamic NTK.

Transformers keeps the frequencies in a buffer, which `forward` updates. The rewrite computes them from the positions.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ...patching import patch_attribute

_DYNAMIC, _LONGROPE = "dynamic", "longrope"


def find_switch_length(root: nn.Module) -> int | None:
    """Return the longest sequence for which no rotary embedding of `root` changes its frequencies."""
    return min((length for module in root.modules() for length in _get_switch_lengths(module).values()), default=None)


def reset_between_calls(root: nn.Module) -> None:
    """Make every call act as on a newly loaded model. Dynamic NTK would keep the frequencies of a longer sequence."""
    for module in filter(_get_switch_lengths, root.modules()):
        _reset_frequencies(module)
        module.register_forward_hook(_reset_frequencies)


@contextlib.contextmanager
def patch_frequencies(root: nn.Module, can_switch: bool = True) -> Iterator[None]:
    """Without `can_switch`, the caller keeps every sequence within `find_switch_length`."""
    with contextlib.ExitStack() as stack:
        for module in filter(_get_switch_lengths, root.modules()):
            stack.enter_context(patch_attribute(module, "forward", functools.partial(_forward, module, can_switch)))
        yield


def _get_switch_lengths(module: Any) -> dict[str | None, int]:
    """Return the last length with the original frequencies, by layer type. The key is None if all layers share them."""
    rope_types, lengths = getattr(module, "rope_type", None), {}
    for layer_type, rope_type in rope_types.items() if isinstance(rope_types, dict) else [(None, rope_types)]:
        if rope_type == _DYNAMIC and hasattr(module, "original_max_seq_len"):
            lengths[layer_type] = module.original_max_seq_len
        elif rope_type == _LONGROPE and hasattr(module, "original_max_seq_len"):
            parameters = module.config.rope_parameters
            lengths[layer_type] = parameters.get(layer_type, parameters)["original_max_position_embeddings"]
    return lengths


def _reset_frequencies(module: Any, *_: Any) -> None:
    """Transformers restores the original frequencies when it gets a short sequence."""
    if not torch.compiler.is_exporting():
        device = next(module.buffers()).device
        x, position_ids = torch.zeros(1, device=device), torch.zeros(1, 1, dtype=torch.long, device=device)
        for layer_type in _get_switch_lengths(module):
            with contextlib.suppress(Exception):  # The update precedes a `forward` that may need other shapes.
                _run_original_forward(module, x, position_ids, layer_type)


def _run_original_forward(module: nn.Module, x: Tensor, position_ids: Tensor, layer_type: str | None) -> Any:
    return type(module).forward(module, x, position_ids, *([layer_type] if layer_type else []))


def _forward(module: Any, can_switch: bool, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
    forward = functools.partial(_run_original_forward, module, x, position_ids, layer_type)
    if (switch_length := _get_switch_lengths(module).get(layer_type)) is None:
        return forward()
    rope_type = module.rope_type[layer_type] if layer_type else module.rope_type
    compute_frequencies = importlib.import_module("transformers.modeling_rope_utils").ROPE_INIT_FUNCTIONS[rope_type]
    buffer_name = f"{layer_type}_inv_freq" if layer_type else "inv_freq"

    def run_at_length(length: Tensor | int) -> Any:
        frequencies, _ = compute_frequencies(module.config, x.device, seq_len=length, layer_type=layer_type)
        with (
            patch_attribute(module, "rope_type", {layer_type: "default"} if layer_type else "default"),
            patch_attribute(module, "_buffers", module._buffers | {buffer_name: frequencies}),
            patch_attribute(torch, "max", lambda _: length - 1),  # Phi-MoE's `forward` branches on the length too.
        ):
            return forward()

    if not can_switch:
        return run_at_length(switch_length)
    length = position_ids.max() + 1
    if rope_type == _DYNAMIC:
        return run_at_length(length)
    return pytree.tree_map(
        functools.partial(torch.where, length > switch_length),
        run_at_length(switch_length + 1),
        run_at_length(switch_length),
    )
