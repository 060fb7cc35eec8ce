"""Whisper's forced decoder tokens, its timestamp rules, and the passes that a clip requires."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ..bundle.generation import Generation, SpeechSettings
from ..errors import InputError, create_unknown_name_error
from .processors import LogitsProcessor, compute_log_softmax
from .scoring import ScoringSteps

_DEFAULT_TASK = "transcribe"
_FRAMES_PER_TIMESTAMP = 2
"""The stride of Whisper's encoder."""


class Segment:
    """The tokens of one pass, which reads a window at the start of the remaining features of a clip.

    Whisper can emit timestamps even if they are turned off. Unless a single one ends the pass, Transformers
    discards what follows the last pair of timestamps, and starts the next pass at that time.
    """

    def __init__(self, no_timestamps_token: int, window_frames: int) -> None:
        self._window_frames = window_frames
        self._first_timestamp, self._tokens = no_timestamps_token + 1, list[int]()
        self._last_pair_end: int | None = None

    def add_token(self, token: int) -> list[int]:
        """Return the tokens that have become final."""
        final_count = self._last_pair_end or len(self._tokens)
        self._tokens.append(token)
        if self._get_last_kinds() == [True, True]:
            self._last_pair_end = len(self._tokens)
        return self._tokens[final_count : self._last_pair_end]

    def finish(self, features: np.ndarray) -> tuple[list[int], np.ndarray | None]:
        """Return the remaining final tokens, and the part of `features` that needs another pass, if any."""
        tokens, offset = list[int](), self._window_frames
        if self._last_pair_end is not None:
            pair_offset = (self._tokens[self._last_pair_end - 2] - self._first_timestamp) * _FRAMES_PER_TIMESTAMP
            if pair_offset == 0 or self._get_last_kinds() == [False, True]:  # At 0, the pass would repeat forever.
                tokens = self._tokens[self._last_pair_end :]
            else:
                offset = pair_offset
        return tokens, features[:, offset:] if offset < features.shape[1] else None

    def _get_last_kinds(self) -> list[bool]:
        """Whether each of the last two tokens is a timestamp."""
        return [token >= self._first_timestamp for token in self._tokens[-2:]]


class TimestampProcessor(LogitsProcessor):
    """Makes Whisper enclose each phrase in timestamps, which a clip that is longer than one window needs."""

    def process_scores(self, sequence: list[int], scores: np.ndarray) -> np.ndarray:
        scores, speech = super().process_scores(sequence, scores), self._generation.speech
        assert speech is not None and speech.no_timestamps_token is not None
        first_timestamp, tokens = speech.no_timestamps_token + 1, sequence[len(self.start) :]
        text_scores, timestamp_scores = scores[:first_timestamp], scores[first_timestamp:]
        text_scores[speech.no_timestamps_token] = -np.inf
        last_time = max((token - first_timestamp for token in tokens), default=-1)  # Times never decrease.
        if not tokens:
            text_scores[:] = -np.inf
            if speech.max_initial_timestamp_index is not None:
                timestamp_scores[speech.max_initial_timestamp_index + 1 :] = -np.inf
        elif tokens[-1] < first_timestamp:  # Inside a phrase, which ends later than it starts.
            timestamp_scores[: max(0, last_time + 1)] = -np.inf
        elif len(tokens) == 1 or tokens[-2] >= first_timestamp:  # A phrase has just started.
            timestamp_scores[:] = -np.inf
        else:  # A phrase has just ended. The ids of all text tokens are below that of EOS.
            text_scores[: min(self.eos_token_ids, default=first_timestamp)] = timestamp_scores[:last_time] = -np.inf
        if np.logaddexp.reduce(timestamp_scores, dtype=np.float64) > text_scores.max():
            text_scores[:] = -np.inf
        return compute_log_softmax(scores) if self.settings.renormalize_logits else scores


def has_timestamp_tokens(generation: Generation) -> bool:
    token = generation.speech.no_timestamps_token if generation.speech else None
    return token is not None and token + 1 < generation.vocabulary


def is_long_clip(generation: Generation, source: list[int] | np.ndarray) -> bool:
    return generation.speech is not None and np.shape(source)[-1] > generation.window_frames


def select_forced_tokens(generation: Generation, language: str | None, task: str | None) -> list[list[int]]:
    """Return the candidate tokens of each forced position, for the `language` and `task` of a call."""
    if task is None and (language is None or generation.translation):
        return generation.opening
    if (speech := generation.speech) is None:
        hint = " Deploy the model again to store them." if generation.opening else ""
        raise InputError(
            "language and task need a Whisper bundle with its language and task tokens. language also suits a "
            f"translation model whose tokenizer has language tokens.{hint}"
        )
    if not speech.is_multilingual:
        raise InputError("language and task cannot be set for an English-only Whisper model.")
    return build_forced_tokens(
        speech, speech.language if language is None else language, speech.task if task is None else task
    )


def build_forced_tokens(
    speech: SpeechSettings, language: str | None, task: str | None, forced_ids: Sequence[int | None] = ()
) -> list[list[int]]:
    """`forced_ids` are a checkpoint's `forced_decoder_ids` from position 1, where None means detection."""
    forced_tokens = [[] if token is None else [token] for token in forced_ids] or [[]]
    if language is not None:
        forced_tokens[0] = [_get_token(speech.language_tokens, "language", str(language).lower())]
        task = _DEFAULT_TASK if task is None and speech.task_tokens else task
    forced_tokens[0] = forced_tokens[0] or sorted(set(speech.language_tokens.values()))
    if task is not None:
        forced_tokens.append([_get_token(speech.task_tokens, "task", str(task))])
    if speech.no_timestamps_token is not None and forced_tokens[-1] != [speech.no_timestamps_token]:
        forced_tokens.append([speech.no_timestamps_token])
    return [tokens for tokens in forced_tokens if tokens]


def resolve_forced_tokens(start: list[int], forced_tokens: list[list[int]]) -> ScoringSteps[list[int]]:
    """Append one token for each position of `forced_tokens`. The raw logits select among several candidates."""
    for candidates in forced_tokens:
        index = int((yield [start])[0][candidates].argmax()) if len(candidates) > 1 else 0
        start = [*start, candidates[index]]
    return start


def _get_token(tokens: Mapping[str, int], option: str, name: str) -> int:
    if name not in tokens:
        raise create_unknown_name_error(option, name, list(tokens))
    return tokens[name]
