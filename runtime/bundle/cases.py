"""The files that store a bundle's samples: inputs and reference outputs."""

from __future__ import annotations

import dataclasses
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..shapes import Feed, InputSpec, Shape, cast_feed
from .manifest import Case, OutputSpec, Role

_OPTIONAL_FIELDS = ("positions", "scores", "targets", "swap_rows", "swap_gaps", "swap_values")


@dataclass
class ExpectedOutput:
    """The reference values for one output of one batch."""

    values: np.ndarray
    shape: Shape
    positions: np.ndarray | None = None
    """If set, `values` contains only these flat indices into the first two axes."""
    scores: np.ndarray | None = None
    """For index outputs: the scores that the indices rank."""
    targets: np.ndarray | None = None
    """For each row of `values`: its true class or next token, or -1 if unknown."""
    swap_rows: np.ndarray | None = None
    swap_gaps: np.ndarray | None = None
    swap_values: np.ndarray | None = None
    """For a mixture of experts: tokens where two experts nearly tie, the score gap, and the other expert's output."""
    only_positions: bool = False
    """Whether a run computes only `positions`, as incremental decoding with a cache does."""

    def select(self, actual: np.ndarray) -> np.ndarray:
        if self.positions is None or self.only_positions:
            return actual
        return actual[np.divmod(self.positions, self.shape[1])]

    def apply_expert_swaps(self, actual: np.ndarray, max_gap: float) -> tuple[ExpectedOutput, int]:
        """Return a copy with the near-tie expert swaps that `actual` matches better, and the swapped token count."""
        if self.swap_rows is None or self.swap_gaps is None or self.swap_values is None:
            return self, 0
        values, swapped_rows = self.values.reshape(-1, self.values.shape[-1]).copy(), set()
        actual_rows, allowed = self.select(actual).reshape(values.shape), self.swap_gaps <= max_gap
        for row, alternative in zip(self.swap_rows[allowed], self.swap_values[allowed], strict=True):
            if np.linalg.norm(actual_rows[row] - alternative) < np.linalg.norm(actual_rows[row] - values[row]):
                values[row] = alternative
                swapped_rows.add(row)
        return dataclasses.replace(self, values=values.reshape(self.values.shape)), len(swapped_rows)

    def get_sample_indices(self) -> np.ndarray:
        return np.arange(len(np.atleast_1d(self.values))) if self.positions is None else self.positions // self.shape[1]


@dataclass
class Batch:
    role: Role
    inputs: Feed
    expected: list[ExpectedOutput]
    copies: int = 1
    counted: bool = True
    lengths: np.ndarray | None = None
    """For text: the token count of each sample."""

    def __len__(self) -> int:
        return next((len(array) for array in self.inputs.values() if array.ndim), 1)

    def build_feed(self) -> Feed:
        if self.copies == 1:
            return self.inputs
        return {name: np.concatenate([array] * self.copies) for name, array in self.inputs.items()}

    def slice_rows(self, start: int, stop: int) -> Batch:
        """Return one copy of the samples `start:stop`. Axis 0 of every input and output must be the batch axis."""

        def slice_output(output: ExpectedOutput) -> ExpectedOutput:
            sample_indices, shape = output.get_sample_indices(), (stop - start, *output.shape[1:])
            row_slice = slice(*np.searchsorted(sample_indices, [start, stop]))
            positions = None if output.positions is None else output.positions[row_slice] - start * shape[1]
            scores, targets = (None if array is None else array[row_slice] for array in (output.scores, output.targets))
            return ExpectedOutput(output.values[row_slice], shape, positions, scores, targets)

        inputs = {name: array[start:stop] for name, array in self.inputs.items()}
        return Batch(self.role, inputs, [slice_output(item) for item in self.expected])


def find_unpadded_positions(spec: OutputSpec, feed: Feed, shape: Shape) -> np.ndarray | None:
    """Return a mask of the output's unpadded positions, or None. Additive masks (negative values) are ignored."""
    mask = feed[spec.mask] if spec.mask else None
    return mask != 0 if mask is not None and mask.shape == shape[:2] and not (mask < 0).any() else None


def write_case(directory: Path, name: str, batch: Batch) -> Case:
    arrays = {f"input_{index}": array for index, array in enumerate(batch.inputs.values())}
    for index, expected in enumerate(batch.expected):
        parts = {"output": expected.values} | {name: getattr(expected, name) for name in _OPTIONAL_FIELDS}
        arrays |= {f"{key}_{index}": array for key, array in parts.items() if array is not None}
    arrays |= {} if batch.lengths is None else {"lengths": batch.lengths}
    shapes = [expected.shape for expected in batch.expected]
    case = Case(
        role=batch.role, file=f"samples/{name}.npz", copies=batch.copies, output_shapes=shapes, counted=batch.counted
    )
    (directory / case.file).parent.mkdir(exist_ok=True)
    np.savez(directory / case.file, **arrays)  # pyright: ignore[reportArgumentType]
    return case


def read_batch(directory: Path, profile: Sequence[InputSpec], case: Case) -> Batch:
    try:
        with np.load(directory / case.file, allow_pickle=False) as file:
            inputs = {spec.name: file[f"input_{index}"] for index, spec in enumerate(profile)}
            expected = [
                ExpectedOutput(
                    file[f"output_{index}"], shape, *(file.get(f"{name}_{index}") for name in _OPTIONAL_FIELDS)
                )
                for index, shape in enumerate(case.output_shapes)
            ]
            lengths = file.get("lengths")
    except (KeyError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"The bundle {directory} is damaged: {case.file} does not match its manifest.") from error
    return Batch(
        case.role, cast_feed(profile, inputs), expected, case.copies, case.counted and case.role != "amplified", lengths
    )
