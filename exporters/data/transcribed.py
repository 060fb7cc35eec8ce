"""Audio clips or images, each paired with the tokens that the model generates for it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ...runtime.shapes import Feed
from .samples import SampleLayout, Samples, Shapes


@dataclass(frozen=True)
class Transcriber:
    generate_tokens: Callable[[np.ndarray, int, bool], np.ndarray]
    """Maps (features of one row, length, may_stop) to decoder tokens: `length` of them, or fewer if `may_stop`."""
    pad_token: int
    """An EOS token."""


class TranscribedSamples(Samples):
    def __init__(self, layout: SampleLayout, features: Samples, transcriber: Transcriber) -> None:
        (source, ids), self._pad_token, self._features = layout.profile, transcriber.pad_token, features

        @functools.cache
        def generate_tokens(index: int, length: int = ids.max[1], may_stop: bool = True) -> np.ndarray:
            return transcriber.generate_tokens(features.read_batch([index])[source.name], length, may_stop)

        def read_sample(index: int) -> Feed:
            return {source.name: features.read_batch([index])[source.name][0], ids.name: generate_tokens(index)}

        self._generate_tokens = generate_tokens
        super().__init__(layout, len(features), read_sample, content=lambda index: features.hash_sample(index)[0])

    def get_original_samples(self) -> Samples:
        return self._features.select(self._indices)

    def read_batch(self, positions: Sequence[int], shapes: Shapes | None = None) -> Feed:
        """If a sequence is shorter than `shapes` requires, the model extends it, so all tokens are its own output."""
        source, ids = (spec.name for spec in self.layout.profile)
        indices = [self._indices[position % len(self)] for position in positions]
        rows = list(map(self._read, indices))
        for index, row in zip(indices, rows, strict=True) if shapes else ():
            length = shapes[ids][1] if shapes else 0
            row[ids] = row[ids][:length] if len(row[ids]) >= length else self._generate_tokens(index, length, False)
        width = max(len(row[ids]) for row in rows)
        padded = [np.pad(row[ids], (0, width - len(row[ids])), constant_values=self._pad_token) for row in rows]
        return {source: np.stack([row[source] for row in rows]), ids: np.stack(padded)}

    def can_batch_together(self, a: int, b: int) -> bool:
        return True
