"""Greedy search, sampling and beam search."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..errors import InputError
from .processors import LogitsProcessor, compute_log_softmax
from .sampling import Sampler
from .scoring import ScoringSteps

_MIN_BEAM_SCORE = -1e9
"""Transformers gives this score to an inactive beam, so no hypothesis at or below it can be returned."""


class _Beam(NamedTuple):
    score: np.float32
    sequence: list[int]
    row: int
    """The row of the cache that holds `sequence` without its last token."""


def search_tokens(
    processor: LogitsProcessor,
    sampler: Sampler,
    rng: np.random.Generator,
    emit_token: Callable[[int, np.ndarray | None], bool],
) -> ScoringSteps[list[int]]:
    """Return the new tokens. `emit_token` takes each one with its raw logits, and returns False to end the search.

    After beam search, the logits are None unless `sampler.logprobs` needs them.
    """
    sequence, beam_count = list(processor.start), sampler.get_beam_count(processor.settings.num_beams)
    hypothesis = iter((yield from _search_beams(processor, beam_count))) if beam_count > 1 else None
    while True:
        if hypothesis is None:
            logits = (yield [sequence])[0]
            token = sampler.select_token(processor.process_scores(sequence, logits), rng)
        else:
            logits = None if sampler.logprobs is None else (yield [sequence])[0]
            token = next(hypothesis)
        sequence.append(token)
        if not emit_token(token, logits) or _is_finished(sequence, processor):
            return sequence[len(processor.start) :]


def _search_beams(processor: LogitsProcessor, beam_count: int) -> ScoringSteps[list[int]]:
    """Return the new tokens of the best finished hypothesis."""
    start, settings = processor.start, processor.settings
    # Each beam can end with each EOS token, and `beam_count` candidates must remain to continue.
    candidate_count = (1 + len(processor.eos_token_ids)) * beam_count
    beams, finished, sequences = [_Beam(np.float32(0), start, 0)], list[_Beam](), [start] * beam_count
    while beams:
        candidates = _rank_candidates(beams, (yield sequences), processor, candidate_count)
        length = len(beams[0].sequence) + 1 - len(start)
        finished += [
            beam._replace(score=beam.score / length**settings.length_penalty)
            for beam in candidates[:beam_count]
            if _is_finished(beam.sequence, processor)
        ]
        finished = sorted(finished, key=lambda beam: -beam.score)[:beam_count]
        beams = [beam for beam in candidates if not _is_finished(beam.sequence, processor)][:beam_count]
        if beams and len(finished) == beam_count and not _can_improve(beams[0], finished[-1], processor):
            break
        beams, sequences = _assign_rows(beams, beam_count), [[]] * beam_count
        for beam in beams:
            sequences[beam.row] = beam.sequence
    if not finished:
        raise InputError("The model's generation settings ban every token for this prompt, so no beam can finish.")
    return finished[0].sequence[len(start) :]


def _is_finished(sequence: list[int], processor: LogitsProcessor) -> bool:
    return sequence[-1] in processor.eos_token_ids or len(sequence) >= processor.max_length


def _rank_candidates(
    beams: Sequence[_Beam], logits: Sequence[np.ndarray], processor: LogitsProcessor, count: int
) -> list[_Beam]:
    """Return the best `count` extensions of `beams` by one token, best first."""
    scores = np.stack(
        [beam.score + processor.process_scores(beam.sequence, compute_log_softmax(logits[beam.row])) for beam in beams]
    )
    flat_scores = scores.ravel()
    indices = np.sort(np.argpartition(-flat_scores, min(count, flat_scores.size) - 1)[:count])
    candidates = []
    for index in indices[np.argsort(-flat_scores[indices], kind="stable")].tolist():
        parent, token = divmod(index, scores.shape[1])
        if flat_scores[index] > _MIN_BEAM_SCORE:
            candidates.append(_Beam(flat_scores[index], [*beams[parent].sequence, token], beams[parent].row))
    return candidates


def _can_improve(best_running: _Beam, worst_finished: _Beam, processor: LogitsProcessor) -> bool:
    """The stopping rule that `early_stopping` selects."""
    settings = processor.settings
    if settings.early_stopping is True:
        return False
    uses_max_length = settings.early_stopping == "never" and settings.length_penalty > 0
    length = (processor.max_length if uses_max_length else len(best_running.sequence)) - len(processor.start)
    return bool(best_running.score / length**settings.length_penalty > worst_finished.score)


def _assign_rows(beams: Sequence[_Beam], row_count: int) -> list[_Beam]:
    """A parent's best child keeps its row, so that it feeds only one token. Its siblings take the free rows."""
    best_children = {beam.row: beam for beam in reversed(beams)}
    free_rows = (row for row in range(row_count) if row not in best_children)
    return [beam if best_children[beam.row] is beam else beam._replace(row=next(free_rows)) for beam in beams]
