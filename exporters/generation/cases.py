"""Validation samples for the KV cache. Each stored position is the last token of a prefill or decode call."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...runtime.bundle.cases import Batch, ExpectedOutput
from ...runtime.bundle.manifest import Role
from ...runtime.errors import InputError
from ...runtime.progress import iter_with_progress
from ...runtime.shapes import Feed
from ..data.references import MAX_VALUES_PER_SAMPLE, ReferenceRunner
from ..data.samples import LazyBatch
from ..data.validation_cases import ValidationCases
from .source import GenerativeSource

_SEGMENT_COUNT = 4
"""If a sequence has too many steps to store, it is split into this many segments of a prefill and then decode steps."""
_MIN_STEPS, _MAX_STEPS = 16, 512
"""Decode steps per sequence. The maximum bounds the run time for models with a small vocabulary."""
_FULL_CONTEXT_STEP_FACTOR = 4
"""Multiplier on the step count for the sequence that fills the context."""
_PROMPT_FRACTION = 1 / 8
"""The fraction of a sequence that is prefilled when all remaining tokens are decoded one by one."""
_GREEDY_PROMPT_LENGTH, _GREEDY_STEPS = 16, 32
"""In tokens: a prompt long enough to set a topic, and a continuation of one or two sentences."""


class GenerationReferenceRunner(ReferenceRunner):
    _vocabulary_size = 0

    def run(self, lazy_batch: LazyBatch, is_complete: bool = False) -> Batch:
        feed = lazy_batch()
        lengths = self._get_decoder_lengths(feed)
        factor = _FULL_CONTEXT_STEP_FACTOR if lazy_batch.role == "largest" else 1
        step_count = factor * int(
            np.clip(MAX_VALUES_PER_SAMPLE // self._get_vocabulary_size(feed), _MIN_STEPS, _MAX_STEPS)
        )
        batch = self.compute_batch_at_positions(
            lazy_batch.role, feed, [_select_positions(length, step_count, row) for row, length in enumerate(lengths)]
        )
        batch.counted = lazy_batch.role == "data"
        return batch

    def compute_batch_at_positions(self, role: Role, feed: Feed, end_positions: list[np.ndarray]) -> Batch:
        ids, logits = feed[self.decoder_input_name], list[np.ndarray]()
        for row, row_positions in enumerate(end_positions):
            sample = {name: x[row : row + 1] for name, x in feed.items()}
            logits += _gather_positions(self._iter_logit_chunks(sample), row_positions)
        values, lengths = np.concatenate(logits), self._get_decoder_lengths(feed)
        if np.isnan(values).any():
            raise InputError("The reference model returns NaN logits on these samples, so no comparison is possible.")
        next_tokens = [
            np.append(ids[row, 1 : lengths[row]], np.int64(-1))[row_positions]
            for row, row_positions in enumerate(end_positions)
        ]
        positions = np.concatenate(
            [row_positions + row * ids.shape[1] for row, row_positions in enumerate(end_positions)]
        )
        expected = ExpectedOutput(values, (*ids.shape, values.shape[1]), positions, targets=np.concatenate(next_tokens))
        return self.finalize_batch(Batch(role, feed, [expected]))

    @property
    def decoder_input_name(self) -> str:
        return str(self.outputs[0].ids)

    def _get_vocabulary_size(self, feed: Feed) -> int:
        self._vocabulary_size = (
            self._vocabulary_size or next(self._iter_logit_chunks(_create_single_token_feed(feed))).shape[-1]
        )
        return self._vocabulary_size

    def _iter_logit_chunks(self, row: Feed) -> Iterator[np.ndarray]:
        if isinstance(self.source, GenerativeSource):
            return self.source.iter_logit_chunks(row)
        return iter([self.source.run_reference(row)[0][0]])

    def _get_decoder_lengths(self, feed: Feed) -> np.ndarray:
        """Return the unpadded length of each row of the decoder input."""
        ids, mask = feed[self.decoder_input_name], self.outputs[0].mask
        if transcriber := self.source.transcriber:  # The EOS token pads each row and may also be its start token.
            is_token = (ids != transcriber.pad_token) | (np.arange(ids.shape[1]) == 0)
            return ids.shape[1] - is_token[:, ::-1].argmax(1)
        if mask is None:
            return np.full(len(ids), ids.shape[1])
        return ids.shape[1] - (feed[mask][:, ::-1] != 0).argmax(1)


class GenerationCases(ValidationCases):
    def iter_batches(self, every_sample: bool) -> Iterator[Batch]:
        """Yield the min and opt shapes, a full-context sequence, full batches of mixed rows, and a greedy sequence."""
        split, references = self._split, self._reference_runner
        assert isinstance(references, GenerationReferenceRunner) and isinstance(references.source, GenerativeSource)
        positions, samples, batch_size = (
            split.get_validation_positions(),
            split.validation_samples,
            split.get_batch_size("max"),
        )
        max_shapes = {name: (1, *shape[1:]) for name, shape in split.get_shapes("max").items()}
        max_shapes |= dict.fromkeys(self._list_decoder_inputs(references), (1, references.source.context))
        shapes = {"smallest": split.get_shapes("min"), "usual": split.get_shapes("opt"), "largest": max_shapes}
        lazy_batches = [LazyBatch.from_shapes(samples, shape, positions[0], role) for role, shape in shapes.items()]  # pyright: ignore
        positions = positions if every_sample else positions[:batch_size]
        lazy_batches += [
            LazyBatch(samples, positions[start : start + batch_size]) for start in range(0, len(positions), batch_size)
        ]
        self.sample_count = len(positions)
        yield from map(references.run, iter_with_progress(lazy_batches, "running the reference, batch"))
        yield self._build_greedy_batch(references, references.source, LazyBatch(samples, positions[-1:])())

    def _list_decoder_inputs(self, references: GenerationReferenceRunner) -> list[str]:
        return list(filter(None, (references.decoder_input_name, references.outputs[0].mask)))

    def _build_greedy_batch(self, references: GenerationReferenceRunner, source: GenerativeSource, feed: Feed) -> Batch:
        """Build a batch from the greedy `model.generate` continuation of the first tokens of `feed`."""
        if references.outputs[0].mask is None:
            inputs, prompt_length = list(feed.values())[:-1], 1
        else:
            inputs = [feed[references.decoder_input_name][:, : min(_GREEDY_PROMPT_LENGTH, source.context // 2)]]
            prompt_length = inputs[0].shape[1]
        tokens = source.generate_greedy_text(inputs, min(prompt_length + _GREEDY_STEPS - 1, source.context))[None]
        feed = (
            feed
            | {name: np.ones_like(tokens) for name in self._list_decoder_inputs(references)}
            | {references.decoder_input_name: tokens}
        )
        batch = references.compute_batch_at_positions("greedy", feed, [np.arange(prompt_length - 1, tokens.shape[1])])
        batch.counted = False
        return batch


def _create_single_token_feed(feed: Feed) -> Feed:
    return {name: x[:1] if x.dtype.kind == "f" else np.ones_like(x[:1, :1]) for name, x in feed.items()}


def _select_positions(length: int, step_count: int, row: int) -> np.ndarray:
    """Return the positions to compare, always including `length - 1`. The prefill lengths vary with `row`."""
    prompt_length = min(int(length * _PROMPT_FRACTION) + row, length - 1)
    if length - prompt_length <= step_count:
        return np.arange(prompt_length, length)
    ends = np.arange(1, _SEGMENT_COUNT + 1) * length // _SEGMENT_COUNT - np.arange(_SEGMENT_COUNT)[::-1] * row
    positions = np.unique(ends[:, None] - 1 - np.arange(step_count // _SEGMENT_COUNT))
    return positions[positions >= 0]


def _gather_positions(chunks: Iterator[np.ndarray], positions: np.ndarray) -> Iterator[np.ndarray]:
    start = 0
    for chunk in chunks:
        yield chunk[positions[(positions >= start) & (positions < start + len(chunk))] - start]
        if (start := start + len(chunk)) > positions[-1]:
            return
