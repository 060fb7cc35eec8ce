"""Apply a checkpoint's generation settings to the scores of the next token."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..bundle.generation import Generation
from .sampling import DEFAULT_SAMPLER, Sampler


class LogitsProcessor:
    """For one prompt. The settings do not commute, so they apply in Transformers' order and in FP32."""

    def __init__(
        self,
        generation: Generation,
        start: list[int],
        source_ids: list[int],
        max_new_tokens: int,
        sampler: Sampler = DEFAULT_SAMPLER,
    ) -> None:
        """`start` is the decoder's input before the first new token. The `encoder_` settings read `source_ids`."""
        self.settings = settings = generation.settings
        self.start, self.max_length, self.eos_token_ids = start, len(start) + max_new_tokens, generation.stop_tokens
        self._generation, self._source_ids, self._sampler = generation, source_ids, sampler
        min_new_tokens = settings.min_new_tokens
        self._min_length = settings.min_length if min_new_tokens is None else len(start) + min_new_tokens
        self._first_free_index = len(start) + (len(start) == 1 and settings.forced_bos_token_id is not None)
        self._bad_words = [x for x in settings.bad_words_ids if len(x) > 1 or x[0] not in self.eos_token_ids]

    def process_scores(self, sequence: list[int], scores: np.ndarray) -> np.ndarray:
        """Return a copy of `scores`, adjusted for the token that follows `sequence`."""
        generation, settings, length = self._generation, self.settings, len(sequence)
        scores = scores.astype(np.float32)
        for tokens, bias in settings.sequence_bias:
            if _ends_with(sequence, tokens[:-1]):
                scores[tokens[-1]] += np.float32(bias)
        _apply_penalty(scores, self._source_ids, 1 / settings.encoder_repetition_penalty)
        _apply_penalty(scores, sequence, self._sampler.repetition_penalty or generation.repetition_penalty)
        if self._sampler.presence_penalty or self._sampler.frequency_penalty:
            self._penalize_new_tokens(scores, sequence[len(self.start) :])
        _ban_tokens(scores, _find_ngram_completions(sequence, sequence, settings.no_repeat_ngram_size))
        _ban_tokens(scores, _find_ngram_completions(self._source_ids, sequence, settings.encoder_no_repeat_ngram_size))
        _ban_tokens(scores, [tokens[-1] for tokens in self._bad_words if _ends_with(sequence, tokens[:-1])])
        if length < self._min_length:
            _ban_tokens(scores, self.eos_token_ids)
        if length == 1 and settings.forced_bos_token_id is not None:
            _force_tokens(scores, [settings.forced_bos_token_id])
        if length == self.max_length - 1 and settings.forced_eos_token_id:
            _force_tokens(scores, settings.forced_eos_token_id)
        if settings.remove_invalid_values:
            np.nan_to_num(scores, copy=False)
        if settings.exponential_decay_length_penalty:
            self._boost_eos_tokens(scores, length, *settings.exponential_decay_length_penalty)
        _ban_tokens(scores, generation.suppressed)
        if length == self._first_free_index:
            _ban_tokens(scores, generation.suppressed_first)
        return compute_log_softmax(scores) if settings.renormalize_logits else scores

    def _penalize_new_tokens(self, scores: np.ndarray, new_tokens: list[int]) -> None:
        """OpenAI's penalties, which do not count the prompt's tokens."""
        tokens, counts = np.unique(np.array(new_tokens, np.int64), return_counts=True)
        scores[tokens] -= (self._sampler.presence_penalty or 0) + (self._sampler.frequency_penalty or 0) * counts

    def _boost_eos_tokens(self, scores: np.ndarray, length: int, start_index: int, decay_factor: float) -> None:
        if (exponent := length - len(self.start) - start_index) > 0:
            tokens = [token for token in self.eos_token_ids if np.isfinite(scores[token])]
            with np.errstate(over="ignore", invalid="ignore"):
                scores[tokens] += np.abs(scores[tokens]) * np.float32(np.float64(decay_factor) ** exponent - 1)


def compute_log_softmax(scores: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        shifted = scores.astype(np.float32) - scores.max()
        return shifted - np.float32(np.log(np.exp(shifted).sum(dtype=np.float64)))


def _ends_with(sequence: list[int], suffix: list[int]) -> bool:
    return not suffix or sequence[-len(suffix) :] == suffix


def _find_ngram_completions(corpus: list[int], sequence: list[int], size: int) -> list[int]:
    """Return each token that, appended to `sequence`, would repeat an n-gram of `corpus` with `size` tokens."""
    if not 0 < size <= min(len(corpus), len(sequence) + 1):
        return []
    ngrams = np.lib.stride_tricks.sliding_window_view(corpus, size)
    return ngrams[(ngrams[:, :-1] == sequence[len(sequence) + 1 - size :]).all(1), -1].tolist()


def _filter_ids(scores: np.ndarray, tokens: Sequence[int]) -> list[int]:
    """A prompt, or a bundle of format 3, may hold ids that have no logit."""
    count = len(scores)
    return [token for token in tokens if 0 <= token < count]


def _apply_penalty(scores: np.ndarray, tokens: Sequence[int], penalty: float) -> None:
    if penalty != 1:
        selected = scores[indices := _filter_ids(scores, tokens)]
        scores[indices] = np.where(selected < 0, selected * penalty, selected / penalty)


def _ban_tokens(scores: np.ndarray, tokens: Sequence[int]) -> None:
    if tokens:
        scores[_filter_ids(scores, tokens)] = -np.inf


def _force_tokens(scores: np.ndarray, tokens: list[int]) -> None:
    scores.fill(-np.inf)
    scores[tokens] = 0
