"""A generated text with its tokens, log probabilities and finish reason."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from .processors import compute_log_softmax

if TYPE_CHECKING:
    from .text import IncrementalDecoder

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class TokenLogprob:
    token: int
    text: str
    logprob: float
    """From the model's logits, before penalties, temperature and the other settings."""
    alternatives: list[TokenLogprob] = field(default_factory=list)
    """The likeliest tokens at this position, best first. They may include `token`."""


@dataclass(frozen=True)
class Completion:
    """A prompt's whole continuation, or one chunk of it."""

    text: str
    tokens: list[int]
    finish_reason: FinishReason | None
    """None for each chunk but the last."""
    prompt_token_count: int
    cached_token_count: int
    """How many of the prompt's tokens were in the cache already."""
    logprobs: list[TokenLogprob] | None


def merge_chunks(chunks: Sequence[Completion]) -> Completion:
    return replace(
        chunks[-1],
        text="".join(chunk.text for chunk in chunks),
        tokens=[token for chunk in chunks for token in chunk.tokens],
        logprobs=None if chunks[-1].logprobs is None else [x for chunk in chunks for x in chunk.logprobs or ()],
    )


def compute_token_logprob(
    token: int, logits: np.ndarray, alternative_count: int, decode_token: Callable[[int], str]
) -> TokenLogprob:
    logprobs, count = compute_log_softmax(logits), min(alternative_count, len(logits))
    best_tokens = np.argpartition(-logprobs, count - 1)[:count].tolist() if count else []
    alternatives = [TokenLogprob(x, decode_token(x), float(logprobs[x])) for x in best_tokens]
    alternatives.sort(key=lambda x: (-x.logprob, x.token))
    return TokenLogprob(token, decode_token(token), float(logprobs[token]), alternatives)


class StopStringFilter:
    """Passes on the text of tokens up to the first stop string, and withholds an end that may begin one."""

    def __init__(self, decoder: IncrementalDecoder | None, stop_strings: Sequence[str]) -> None:
        """Without `decoder`, tokens have no text."""
        self._decoder, self._stop_strings, self._pending = decoder, stop_strings, ""
        self.has_stopped = False

    def add_token(self, token: int) -> str:
        return self._add_text(self._decoder.add_token(token)) if self._decoder else ""

    def flush(self) -> str:
        """Return the remaining text, after the last token."""
        if self._decoder is None or self.has_stopped:
            return ""
        return self._add_text(self._decoder.flush()) + self._pending

    def _add_text(self, new_text: str) -> str:
        text = self._pending + new_text
        if starts := [start for stop in self._stop_strings if (start := text.find(stop)) >= 0]:
            self.has_stopped, self._pending = True, ""
            return text[: min(starts)]
        prefix_starts = (x for x in range(len(text)) if any(stop.startswith(text[x:]) for stop in self._stop_strings))
        end = next(prefix_starts, len(text))
        self._pending = text[end:]
        return text[:end]
