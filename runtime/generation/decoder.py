"""Feed tokens through a bundle's key-value cache. Generation, validation and `bench` all use this decoder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ..bundle.generation import CACHE_LENGTHS, ENCODER_MASK, TOKEN_COUNTS, TOKENS
from ..errors import InputError
from ..execution.runner import Runner
from ..shapes import Feed, create_broadcast_zeros

Tokens = Sequence[int] | np.ndarray
_CACHE_GROWTH, _MIN_CACHE_STEP = 1.25, 32
"""A dynamic cache grows by this factor, and by at least this many tokens. A step then attends to at most a quarter
more positions than it needs, and all the copies together move under five times the final size."""


class Decoder:
    """The constructor resets the runner's cache for `row_count` sequences. `source` is the encoder's inputs.

    A `source` of one row is encoded once and shared by all rows. With `generic`, steps use the generic kernels, which
    support every shape.
    """

    def __init__(
        self, runner: Runner, row_count: int, source: Sequence[np.ndarray] = (), generic: bool = False
    ) -> None:
        manifest = runner.manifest
        assert manifest.generation is not None
        self._runner, self._context, self._generic = runner, manifest.generation.context, generic
        specs = {spec.name: spec for spec in manifest.inputs}
        self._chunk_size, self._output_names = specs[TOKENS].max[1], [manifest.outputs[0].name]
        self.lengths = np.zeros(row_count, np.int64)
        caches = [specs[name] for name in manifest.feedback.values()]
        self.capacity = self.initial_capacity = caches[0].min[2]
        # Zero the cache, since a NaN left by an earlier sequence would propagate through the mask.
        state = {spec.name: create_broadcast_zeros((row_count, *spec.min[1:]), spec.dtype) for spec in caches}
        encoded = self._run_encoder(source) if source else {}
        runner.set_state(
            state | {name: x if len(x) == row_count else x.repeat(row_count, 0) for name, x in encoded.items()}
        )

    def advance(self, tokens: Sequence[Tokens]) -> np.ndarray:
        """Append `tokens` to each row, and return the next-token logits as (rows, vocabulary).

        A row with no new tokens is unchanged, and its logits are undefined.
        """
        return self._advance_range(tokens, range(len(tokens)))

    def advance_rows(self, tokens: Mapping[int, Tokens]) -> dict[int, np.ndarray]:
        """Like `advance` for the rows that are keys of `tokens`. As few other rows run as the runner allows."""
        rows = self._runner.select_rows(range(min(tokens), max(tokens) + 1))
        logits = self._advance_range([tokens.get(row, ()) for row in rows], rows)
        return {row: logits[row - rows.start] for row in tokens}

    def _advance_range(self, tokens: Sequence[Tokens], rows: range) -> np.ndarray:
        remaining, lengths = np.array([len(row) for row in tokens]), self.lengths[rows.start : rows.stop]
        if (lengths + remaining).max() > self._context:
            raise InputError(f"The text exceeds this bundle's context of {self._context} tokens.")
        scores, offset = None, 0
        while remaining.any():
            # A full row accepts no more tokens, so its padding is written at offset 0 and may overwrite its cache.
            starts = np.where((lengths == self._context) & (remaining == 0), 0, lengths)
            # Each row writes all `width` positions, including padding, so the longest row limits `width`.
            width = int(min(self._chunk_size, remaining.max(), self._context - starts.max()))
            self._reserve_cache(int(starts.max()) + width)
            self._runner.select_rows(rows)
            counts, ids = np.minimum(remaining, width), np.zeros((len(remaining), width), np.int64)
            for row, count in enumerate(counts.tolist()):
                ids[row, :count] = tokens[row][offset : offset + count]
            feed = {TOKENS: ids, CACHE_LENGTHS: starts, TOKEN_COUNTS: np.maximum(counts, 1)}
            step_scores = self._runner.step(feed, self._output_names, self._generic or width > 1)[0][:, 0]
            scores = step_scores if scores is None else np.where(counts[:, None] > 0, step_scores, scores)
            lengths += counts
            remaining, offset = remaining - counts, offset + width
        assert scores is not None
        return scores

    def _reserve_cache(self, token_count: int) -> None:
        if token_count > self.capacity:
            self.capacity = min(self._context, max(int(token_count * _CACHE_GROWTH), token_count + _MIN_CACHE_STEP))
            self._runner.grow_cache(self.capacity, self.lengths.tolist())

    def _run_encoder(self, source: Sequence[np.ndarray]) -> Feed:
        encoder = self._runner.encoder
        assert encoder is not None
        names = [spec.name for spec in encoder.manifest.outputs]
        feed = {x.name: array.astype(x.dtype) for x, array in zip(encoder.manifest.inputs, source, strict=True)}
        outputs = dict(zip(names, encoder.step(feed, names, generic=True), strict=True))
        return outputs | {name: x for name, x in feed.items() if name == ENCODER_MASK}
