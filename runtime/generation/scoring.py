"""Compute the next-token logits of whole sequences, reusing their cached prefixes."""

from __future__ import annotations

import abc
from collections.abc import Callable, Generator, Sequence

import numpy as np

from ..errors import RunError
from ..execution.runner import Runner
from .decoder import Decoder

_MAX_BATCHED_TOKENS = 8
"""A row with more new tokens runs alone, since every other row would be padded to its length. For fewer, reading the
weights again would cost more than the padding."""
_MAX_EXCESS_CAPACITY = 256
"""A step reads a dynamic cache's whole capacity. This many tokens are about a tenth of a small model's INT4 weights."""

type ScoringSteps[ResultT] = Generator[Sequence[list[int]], Sequence[np.ndarray], ResultT]
"""A coroutine that yields sequences and is sent a `Scorer`'s logits for them, so that one step can serve several."""


class Scorer(abc.ABC):
    @abc.abstractmethod
    def __call__(self, sequences: Sequence[list[int]]) -> Sequence[np.ndarray]:
        """Return the logits that follow each row's sequence. An empty one is skipped, and its logits are undefined."""

    def get_cached_tokens(self, row: int) -> list[int]:
        return []

    def count_reusable_tokens(self, row: int, sequence: list[int]) -> int:
        """The last token of `sequence` always runs, since the cache holds no logits."""
        return _count_common_prefix(self.get_cached_tokens(row), sequence[:-1])

    def is_oversized(self, token_count: int) -> bool:
        """Whether a sequence of `token_count` tokens would decode notably faster in a new scorer."""
        return False


ScorerFactory = Callable[[int, Sequence[np.ndarray]], Scorer]
"""Takes the number of rows and the encoder's inputs, which have either that many rows or one."""


class CachedScorer(Scorer):
    """A row that no longer extends its cached tokens, as in beam search, is fed again from the first difference.

    So no cache is copied between rows, and it stays on its device with every runner.
    """

    def __init__(self, runner: Runner, row_count: int, source: Sequence[np.ndarray]) -> None:
        self._decoder = Decoder(runner, row_count, source)
        self._cached_tokens: list[list[int]] = [[] for _ in range(row_count)]

    def __call__(self, sequences: Sequence[list[int]]) -> list[np.ndarray]:
        """More sequences than rows take several passes, which requires that the rows share their source."""
        row_count, logits = len(self._cached_tokens), list[np.ndarray]()
        for start in range(0, len(sequences), row_count):
            logits.extend(self._score_batch(sequences[start : start + row_count]))
        return logits

    def get_cached_tokens(self, row: int) -> list[int]:
        return self._cached_tokens[row]

    def is_oversized(self, token_count: int) -> bool:
        return self._decoder.capacity > max(self._decoder.initial_capacity, 2 * token_count + _MAX_EXCESS_CAPACITY)

    def _score_batch(self, sequences: Sequence[list[int]]) -> list[np.ndarray]:
        batched_tokens, logits = dict[int, list[int]](), dict[int, np.ndarray]()
        for row, sequence in enumerate(sequences):
            if sequence:
                self._decoder.lengths[row] = reused_count = self.count_reusable_tokens(row, sequence)
                new_tokens, self._cached_tokens[row] = sequence[reused_count:], list(sequence)
                if len(new_tokens) > _MAX_BATCHED_TOKENS:
                    logits |= self._decoder.advance_rows({row: new_tokens})
                else:
                    batched_tokens[row] = new_tokens
        if batched_tokens:
            logits |= self._decoder.advance_rows(batched_tokens)
        if not all(np.isfinite(x[x.argmax()]) for x in logits.values()):  # argmax finds a NaN too.
            raise RunError("The model's scores are not finite for this text. Deploy it with such text in `data=`.")
        return [logits[row] if row in logits else np.empty(0) for row in range(len(sequences))]


def _count_common_prefix(first: list[int], second: list[int]) -> int:
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next(index for index in range(length) if first[index] != second[index])
