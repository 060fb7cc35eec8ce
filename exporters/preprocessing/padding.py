"""Find the padding with which a model gives a text the same result in a batch as alone.

A tokenizer's own settings do not say that. A decoder's classifier finds its last token by the model's pad id, and left
padding shifts the positions of a model that does not derive them from the mask.
"""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Callable, Sequence

import numpy as np

from ...runtime.bundle.preprocessing import TextPreprocessing
from ...runtime.errors import InputError
from ...runtime.media.batching import pad_row
from ...runtime.shapes import Feed

Reference = Callable[[Feed], list[np.ndarray]]
Probe = tuple[Feed, int]
"""A tokenized text, and the width to pad it to."""
FP32_TOLERANCE = 1e-4
"""The FP32 tolerance. Padding changes the accumulation order, which causes a tenth of this error."""


def select_padding(
    steps: TextPreprocessing,
    probes: Sequence[Probe],
    pad_ids: Sequence[int],
    run_reference: Reference,
    strips_padding: bool,
) -> TextPreprocessing:
    """Return `steps` with a padding that changes no probe's result, or with none. Its own padding is tried first.

    `strips_padding` is whether the bundle has a mask with which it removes an output's padded positions.
    """
    try:
        expected = [run_reference({name: x[None] for name, x in row.items()}) for row, _ in probes]
    except InputError:  # The model takes no text of this length, so it is always run on padded ones.
        return steps
    sides, ids = (steps.pads_left, not steps.pads_left), dict.fromkeys([steps.pad_token, *pad_ids])
    for pads_left, pad_id in itertools.product(sides, ids):
        candidate = steps.model_copy(update={"pads_left": pads_left, "pad_token": pad_id})
        if all(
            _is_unchanged(candidate, probe, outputs, run_reference, strips_padding)
            for probe, outputs in zip(probes, expected, strict=True)
        ):
            return candidate
    return steps.model_copy(update={"allows_padding": False})


def _is_unchanged(
    steps: TextPreprocessing,
    probe: Probe,
    expected_outputs: list[np.ndarray],
    run_reference: Reference,
    strips_padding: bool,
) -> bool:
    row, width = probe
    try:
        outputs = run_reference({name: pad_row(steps, name, x, width)[None] for name, x in row.items()})
    except InputError:
        return False
    length = len(next(iter(row.values())))
    tokens = slice(width - length, None) if steps.pads_left else slice(length)
    for padded, expected in zip(outputs, expected_outputs, strict=True):
        actual = padded[:, tokens] if strips_padding and padded.ndim > 1 and padded.shape != expected.shape else padded
        if not measure_error([actual], [expected]) <= FP32_TOLERANCE:
            return False
    return True


def measure_error(actual_rows: Sequence[np.ndarray], expected_rows: Sequence[np.ndarray]) -> float:
    """The largest RMS difference of a row, relative to the RMS of all expected rows. Infinite if the shapes differ."""
    errors, powers = [0.0], [0.0]
    for actual, expected in zip(actual_rows, expected_rows, strict=True):
        finite = np.isfinite(expected)
        if actual.shape != expected.shape or not np.array_equal(np.isfinite(actual), finite):
            return math.inf
        if finite.any():
            values = expected[finite].astype(np.float64)
            errors.append(float(np.mean(np.square(actual[finite] - values))))
            powers.append(float(np.mean(np.square(values))))
    return math.sqrt(max(errors) * len(expected_rows) / max(sum(powers), sys.float_info.min))
