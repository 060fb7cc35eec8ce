"""Select the next token from its logits."""

from __future__ import annotations

from typing import Annotated, Any, Self, TypedDict

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ..errors import InputError
from ..keywords import KeywordModel
from ..sessions.softmax import compute_softmax

_LIKELY_MIN_PROBABILITY = 2e-5
"""A real model's nucleus seldom has a less probable token, and few tokens exceed it. It affects only the speed."""
_BLOCK_SIZE = 512
"""About the square root of a large vocabulary, which minimizes the two cumulative sums of a draw."""


class SamplerKeywords(TypedDict, total=False):
    """The fields of `Sampler`, in the form that type checkers need for `**sampling`. A test compares the two."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    stop: str | list[str] | None
    logprobs: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    num_beams: int | None
    language: str | None
    source_language: str | None
    forced_bos_token_id: int | None
    decoder_start_token_id: int | None
    task: str | None
    tools: list[dict[str, Any]] | None
    template_variables: dict[str, Any] | None


class Sampler(KeywordModel, frozen=True):
    """The options of one call. `temperature`, `top_k` or `top_p` enables sampling, and they apply in that order."""

    temperature: NonNegativeFloat | None = None
    top_k: PositiveInt | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    seed: NonNegativeInt | None = None
    stop: str | list[str] | None = None
    logprobs: NonNegativeInt | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    repetition_penalty: PositiveFloat | None = None
    num_beams: PositiveInt | None = None
    language: str | None = None
    source_language: str | None = None
    forced_bos_token_id: NonNegativeInt | None = None
    decoder_start_token_id: NonNegativeInt | None = None
    task: str | None = None
    tools: list[dict[str, Any]] | None = None
    template_variables: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _check_beam_count(self) -> Self:
        if self.is_random and self.num_beams not in (None, 1):
            raise InputError(
                f"`num_beams={self.num_beams}` cannot be combined with `temperature=`, `top_k=` or `top_p=`."
            )
        return self

    @model_validator(mode="after")
    def _check_stop_strings(self) -> Self:
        if "" in self.stop_strings:
            raise InputError(f"`stop=` must not have an empty string; got {self.stop!r}.")
        return self

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def is_random(self) -> bool:
        return self.temperature != 0 and (self.temperature, self.top_k, self.top_p) != (None, None, None)

    def get_beam_count(self, saved_count: int) -> int:
        return 1 if self.is_random else int(self.num_beams or saved_count)

    def create_rng(self, prompt_index: int) -> np.random.Generator:
        """Each prompt has a separate RNG, so that its text does not depend on the other prompts in its batch."""
        return np.random.default_rng(None if self.seed is None else [self.seed, prompt_index])

    def select_token(self, scores: np.ndarray, rng: np.random.Generator) -> int:
        best = int(scores.argmax())
        if not self.is_random or not np.isfinite(scores[best]):
            return best
        candidates, weights = self.compute_distribution(scores)
        index = _draw_index(weights, rng)
        return index if candidates is None else int(candidates[index])

    def compute_distribution(self, scores: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """Return the tokens that may be sampled (None for all), and their unnormalized probabilities."""
        candidates = None
        if self.top_k and self.top_k < len(scores):
            candidates = _find_largest(scores, self.top_k)
            scores = scores[candidates]
        weights = _compute_weights(scores, self.temperature or 1)
        if self.top_p is None or self.top_p == 1:
            return candidates, weights
        nucleus = _find_nucleus(scores, weights, self.top_p)
        return nucleus if candidates is None else candidates[nucleus], weights[nucleus]


def _compute_weights(scores: np.ndarray, temperature: float) -> np.ndarray:
    scores, limits = scores.astype(np.float32, copy=False), np.finfo(np.float32)
    if temperature != 1:
        scores = scores - scores.max()  # The quotient can then overflow only to -inf.
        with np.errstate(over="ignore", under="ignore"):
            scores /= min(max(temperature, float(limits.tiny)), float(limits.max))
    return compute_softmax(scores)


def _find_largest(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` largest scores, in ascending order. A tie goes to the lower index."""
    cutoff = np.partition(scores, -count)[-count]
    indices = np.flatnonzero(scores >= cutoff)
    if len(indices) == count:
        return indices
    return np.delete(indices, np.flatnonzero(scores[indices] == cutoff)[count - len(indices) :])


def _find_nucleus(scores: np.ndarray, weights: np.ndarray, top_p: float) -> np.ndarray:
    """Return the indices of the fewest top scores that have `top_p` of the total weight, sorting only a subset."""
    total = float(weights.sum(dtype=np.float64))
    indices = np.flatnonzero(weights >= _LIKELY_MIN_PROBABILITY)
    if weights[indices].sum(dtype=np.float64) < top_p * total:
        # The weights below this threshold sum to less than `1 - top_p` of the total, so none is in the nucleus.
        indices = np.flatnonzero(weights >= (1 - top_p) * total / len(weights))
    cumulative = np.cumsum(np.sort(weights[indices])[::-1], dtype=np.float64)
    count = min(int(np.searchsorted(cumulative, top_p * total)) + 1, len(indices))
    return indices[_find_largest(scores[indices], count)]


def _draw_index(weights: np.ndarray, rng: np.random.Generator) -> int:
    """Draw a block and then an index in it, since a cumulative sum of all weights is not vectorized."""
    start = 0
    if len(weights) > _BLOCK_SIZE:
        start = _BLOCK_SIZE * _draw_index(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK_SIZE)), rng)
    cumulative = np.cumsum(weights[start : start + _BLOCK_SIZE], dtype=np.float64)
    return start + int(np.searchsorted(cumulative, rng.random() * cumulative[-1], side="right"))


DEFAULT_SAMPLER = Sampler()
