"""Run one stored batch as its bundle is used: in one call, as a stateful step, or through a key-value cache."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from ..bundle.cases import Batch
from ..errors import RunError
from ..execution.runner import Runner
from ..generation.decoder import Decoder
from ..shapes import cast_feed

BatchResult = tuple[Batch, list[np.ndarray]]
_VARIABLE_SHAPE_ROLES = ("data", "lengths", "worst", "odd", "greedy")
"""Compiling kernels for each shape of these cases would take too long."""


def run_stored_batch(batch: Batch, runner: Runner) -> Iterator[BatchResult]:
    """Yield (batch to compare with, outputs) for each kernel variant that is tested."""
    manifest, tests_all_variants = runner.manifest, batch.role not in _VARIABLE_SHAPE_ROLES
    feed = cast_feed(manifest.case_inputs, batch.build_feed())
    if manifest.generation:
        decoded_batch = dataclasses.replace(
            batch, expected=[dataclasses.replace(batch.expected[0], only_positions=True)]
        )
        for generic in (False, True) if tests_all_variants and runner.has_generic_kernels else (False,):
            yield decoded_batch, [_decode_with_cache(batch, runner, generic)]
    elif batch.role in ("first_step", "next_step"):
        state = {name: feed.pop(name) for name in manifest.feedback.values()}
        if batch.role == "first_step":
            runner.set_state(state)
        elif not runner.has_state:
            raise RunError("the step before it failed")
        yield batch, runner.step(feed, [spec.name for spec in manifest.outputs])
    else:
        yield from (
            (batch, outputs)
            for outputs in (runner.run_kernel_variants(feed) if tests_all_variants else [runner.run(feed)])
        )


def _decode_with_cache(batch: Batch, runner: Runner, generic: bool) -> np.ndarray:
    """Return the logits at each stored position. Consecutive positions are decode steps, and a gap is a prefill."""
    assert runner.manifest.generation is not None
    expected, arrays = batch.expected[0], list(batch.inputs.values())
    assert expected.positions is not None
    has_encoder = runner.manifest.generation.encoder is not None
    ids, sample_indices = arrays[-1] if has_encoder else arrays[0], expected.get_sample_indices()
    decoder = Decoder(runner, len(ids), arrays[:-1] if has_encoder else (), generic)
    ends, logits = expected.positions % expected.shape[1] + 1, np.empty_like(expected.values)
    for step_indices in itertools.zip_longest(*(np.flatnonzero(sample_indices == row) for row in range(len(ids)))):
        scores = decoder.advance(
            [
                [] if index is None else ids[row, decoder.lengths[row] : ends[index]]
                for row, index in enumerate(step_indices)
            ]
        )
        if scores.shape[1:] != logits.shape[1:]:
            raise RunError(f"it gives {scores.shape[1]} scores for a token, not {logits.shape[1]}")
        for row, index in enumerate(step_indices):
            if index is not None:
                logits[index] = scores[row]
    return logits
