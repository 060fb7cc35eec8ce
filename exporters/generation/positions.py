"""Tabulate a decoder's absolute position embedding, so that each row of a cached step can have its own position.

BART and its relatives take no position ids. Their embedding counts from one cache length, which all rows share.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..patching import patch_attribute

_OFFSET_PARAMETERS = frozenset({"cache_length", "past_key_values_length"})
"""Transformers has renamed it."""


@dataclass(frozen=True)
class PositionTable:
    module: nn.Module
    embeddings: Tensor
    """One row for each position. With `pad_id`, the last row is the embedding of that token at any position."""
    pad_id: int | None
    """A token with its own position embedding, as in M2M100. `generate` counts it as a position, unlike a call that
    has further tokens after it."""

    @contextlib.contextmanager
    def patch_module(self, ids: Tensor, positions: Tensor) -> Iterator[None]:
        indices = positions
        if self.pad_id is not None:
            indices = torch.where(ids == self.pad_id, len(self.embeddings) - 1, positions)
        with patch_attribute(self.module, "forward", lambda *_, **__: functional.embedding(indices, self.embeddings)):
            yield


class _EmbeddingComputedError(Exception):
    """Ends the decoder's forward pass. Its argument is the embedding's output."""


def compute_position_table(model: Any, context: int) -> PositionTable | None:
    """Run the model's own embedding on `context` positions. Return None if the decoder has no such embedding."""
    decoder = model.get_decoder()
    module = next(filter(_takes_cache_length, decoder.modules()), None)
    if module is None:
        return None
    pad_id = getattr(module, "padding_idx", None) or 0
    ids = torch.tensor([[pad_id + 1], [pad_id + 2], [pad_id]]).repeat(1, context)

    def stop_decoder(_module: nn.Module, _inputs: Any, output: Tensor) -> None:
        raise _EmbeddingComputedError(output)

    try:
        with torch.no_grad(), module.register_forward_hook(stop_decoder):
            decoder(input_ids=ids, use_cache=False)
    except _EmbeddingComputedError as result:
        embeddings, other_embeddings, pad_embeddings = result.args[0].expand(*ids.shape, -1)
        if torch.equal(embeddings, pad_embeddings):
            return PositionTable(module, embeddings.clone(), None)
        if torch.equal(embeddings, other_embeddings):
            return PositionTable(module, torch.cat([embeddings, pad_embeddings[:1]]), pad_id)
    return None


def _takes_cache_length(module: nn.Module) -> bool:
    is_leaf = next(module.children(), None) is None
    return is_leaf and not _OFFSET_PARAMETERS.isdisjoint(inspect.signature(module.forward).parameters)
