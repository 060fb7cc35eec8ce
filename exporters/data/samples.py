"""Lazily read sample sequences, and their stacking into batches of a requested shape."""

from __future__ import annotations

import copy
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ...runtime.bundle.manifest import Role
from ...runtime.errors import InputError
from ...runtime.shape_rules import ShapeRule, check_shapes, find_next_allowed_size
from ...runtime.shapes import Feed, InputSpec, Shape, format_shape
from ..capture.adapter import to_numpy

Shapes = Mapping[str, Shape]
Label = int | str | None
"""A sample's ground-truth class, as an index or a name."""
RAW_ITEM_COUNT = 8
"""The number of raw items on which preprocessing is compared with the model's library. 8 images take under 1 s."""
_MIXING_WEIGHTS = (0.25, 0.5)
"""Large enough to change all rounding errors, and small enough to mostly preserve the sample's magnitude."""


class SampleLayout:
    """Maps samples to model inputs. An input without a batch axis, such as a table, is shared by the whole batch."""

    def __init__(self, profile: Sequence[InputSpec], example: Feed, rules: list[ShapeRule] | None = None) -> None:
        self.profile, self.example, self.rules = list(profile), example, [] if rules is None else rules
        non_scalar = [spec for spec in profile if spec.min]
        if not non_scalar:
            raise InputError("The model needs at least one input with a batch axis.")
        first = non_scalar[0]
        # Axis 0 of a position table or of a causal mask has the range of a sequence axis.
        sequence_ranges = {axis for spec in non_scalar if spec.axes[0] == first.axes[0] for axis in spec.axes[1:]}
        candidates = (spec for spec in non_scalar if spec is first or spec.axes[0] not in sequence_ranges)
        self.batch_range = next((spec for spec in candidates if 0 in spec.dynamic_axes), first).axes[0]
        self.batched_inputs = [spec for spec in non_scalar if spec.axes[0] == self.batch_range]
        tied_axes = (
            (x, axis) for x in non_scalar for axis in x.dynamic_axes if axis and x.axes[axis] == self.batch_range
        )
        self.tied_axis = next(tied_axes, None)
        """An input and an axis other than 0 that has the batch's range, as a sequence-first model's mask has."""

    def get_next_allowed_size(self, spec: InputSpec, axis: int, size: int) -> int:
        return find_next_allowed_size(self.rules, self.profile, spec, axis, size)

    def round_batch_size(self, sample_count: int) -> int:
        return self.get_next_allowed_size(self.batched_inputs[0], 0, sample_count)

    def convert_sample(self, spec: InputSpec, value: Any, origin: str) -> np.ndarray:
        """Convert one sample of one input to `spec.dtype`. Raise InputError if its shape or values are invalid."""
        array = to_numpy(value)
        sample_spec = (
            spec if spec not in self.batched_inputs else InputSpec.from_axes(spec.name, spec.dtype, spec.axes[1:])
        )
        if not sample_spec.contains_shape(array.shape):
            raise InputError(
                f"{origin}: a sample of input {spec.name!r} has shape {format_shape(array.shape)}, but the model takes "
                f"{sample_spec.describe()}. The first axis of a data file counts samples."
            )
        if array.dtype.kind not in "biuf":
            raise InputError(f"{origin}: input {spec.name!r} has the non-numeric dtype {array.dtype}.")
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise InputError(f"{origin}: input {spec.name!r} holds NaN or infinity.")
        converted = array.astype(spec.dtype)
        if converted.dtype.kind != "f" and not np.array_equal(converted, array):
            raise InputError(f"{origin}: input {spec.name!r} is {spec.dtype}, which cannot represent these values.")
        return converted


class Samples:
    """A lazy sequence of samples. `read(index)` returns each batched input without its batch axis."""

    def __init__(
        self,
        layout: SampleLayout,
        count: int,
        read: Callable[[int], Feed],
        label: Callable[[int], Label] | None = None,
        content: Callable[[int], bytes] | None = None,
        group: Callable[[int], bytes] | None = None,
    ) -> None:
        """`content(index)` returns bytes that are equal for equal samples. Pass it if it is cheaper than `read`.

        `group(index)` identifies a sample's unbatched inputs. With it, no batch or mixture combines two groups.
        """
        self._group = group
        self.layout, self._read, self._label, self._content = layout, read, label, content
        self.label_names: list[str] = []
        """The distinct labels, if labels are strings."""
        self.read_raw: Callable[[int], Any] | None = None
        """Maps an index to the raw text, pair, image or clip that a loaded bundle accepts. None for arrays."""
        self._indices: Sequence[int] = range(count)

    def __len__(self) -> int:
        return len(self._indices)

    def get_labels(self, positions: Sequence[int]) -> list[Label]:
        return [self._label(self._indices[position % len(self)]) if self._label else None for position in positions]

    def hash_sample(self, position: int) -> tuple[bytes, int]:
        """Return the sample's digest and the number of bytes hashed."""
        index = self._indices[position]
        content = (
            self._content(index)
            if self._content
            else b"".join(_normalize_signed_zeros(x).tobytes() for x in self._read(index).values())
        )
        return hashlib.sha1(content, usedforsecurity=False).digest(), len(content)

    def get_raw_items(self, count: int) -> list[Any]:
        """Return up to `count` of the user's items before preprocessing, by stratified sampling."""
        read_raw = self.read_raw
        return (
            [read_raw(self._indices[position]) for position in sample_stratified(len(self), count)] if read_raw else []
        )

    def get_original_samples(self) -> Samples:
        """Return the samples without the inputs that were derived from the user's data."""
        return self

    def create_length_variants(self) -> Samples | None:
        """Return samples derived from these, at sequence lengths that these do not cover."""
        return None

    def create_vocabulary_variants(self, count: int) -> Samples | None:
        """Return `count` samples derived from these, with words that these do not contain."""
        return None

    def select(self, positions: Sequence[int]) -> Self:
        subset = copy.copy(self)
        vars(subset).pop("_positions_by_group", None)
        subset._indices = [self._indices[position] for position in positions]
        return subset

    def split(self, fraction: float) -> tuple[Self, Self]:
        """Return (remaining, held out), where a stratified `fraction` of the samples, at least one, is held out."""
        held_out = sample_stratified(len(self), max(1, round(fraction * len(self))))
        return self.select(sorted(set(range(len(self))) - set(held_out))), self.select(held_out)

    def with_synthetic_samples(self, count: int) -> Samples:
        """Extend to `count` samples by mixing pairs. Integer-valued elements are unchanged.

        Interpolation preserves the correlations between elements. Crossover, which takes each element from either
        sample, preserves their magnitudes, and leaves the span of a few distinct samples. The two alternate.
        """
        float_names = [spec.name for spec in self.layout.batched_inputs if spec.dtype == "float32"]
        if not float_names or not 1 < len(self) < count:
            return self

        def read_sample(index: int) -> Feed:
            repetition, position = divmod(index, len(self))
            sample = self._read(self._indices[position])
            if not repetition:
                return sample
            generator = np.random.default_rng(index)
            members = self._list_group_members(position)
            offset = int(generator.integers(1, max(2, len(members))))
            other = self._read(self._indices[members[(members.index(position) + offset) % len(members)]])
            weight = np.float32(generator.uniform(*_MIXING_WEIGHTS))
            for name in float_names:
                x, y = sample[name], resize_to_shape(other[name], sample[name].shape)
                with np.errstate(invalid="ignore"):  # A recorded mask may hold infinities.
                    mixed = x + weight * (y - x) if index % 2 else np.where(generator.random(x.shape) < weight, y, x)
                    sample = sample | {
                        name: np.where(((x % 1 == 0) & (y % 1 == 0)) | np.isinf(x) | np.isinf(y), x, mixed)
                    }
            return sample

        return Samples(self.layout, count, read_sample, group=self._get_group if self._group else None)

    def restrict_to_group(self, positions: Sequence[int]) -> Sequence[int]:
        """Replace each of `positions` that is outside the first one's group by a member of that group."""
        if self._group is None:
            return positions
        first = positions[0] % len(self)
        group, members = self._get_group(first), self._list_group_members(first)
        start = members.index(first)
        return [
            position if self._get_group(position) == group else members[(start + row) % len(members)]
            for row, position in enumerate(positions)
        ]

    def get_required_batch_size(self, position: int) -> int | None:
        """Return the size of `layout.tied_axis` in a recorded sample. Its batch must have as many rows."""
        if self._group is None or self.layout.tied_axis is None:
            return None
        spec, axis = self.layout.tied_axis
        return self._read(self._indices[position])[spec.name].shape[axis - len(spec.min)]

    def _get_group(self, position: int) -> bytes:
        return self._group(self._indices[position % len(self)]) if self._group else b""

    def _list_group_members(self, position: int) -> Sequence[int]:
        return self._positions_by_group[self._get_group(position)] if self._group else range(len(self))

    @functools.cached_property
    def _positions_by_group(self) -> dict[bytes, list[int]]:
        positions_by_group: dict[bytes, list[int]] = {}
        for position in range(len(self)):
            positions_by_group.setdefault(self._get_group(position), []).append(position)
        return positions_by_group

    def read_batch(self, positions: Sequence[int], shapes: Shapes | None = None) -> Feed:
        """Stack samples, cropped or tiled to `shapes`, or by default to the first sample's shape."""
        rows = [self._read(self._indices[position % len(self)]) for position in positions]
        feed = {}
        for spec in self.layout.profile:
            if spec in self.layout.batched_inputs:
                shape = shapes[spec.name][1:] if shapes else rows[0][spec.name].shape
                feed[spec.name] = np.stack([resize_to_shape(row[spec.name], shape) for row in rows])
            else:
                shared = rows[0].get(spec.name, self.layout.example[spec.name])
                feed[spec.name] = resize_to_shape(shared, shapes[spec.name] if shapes else shared.shape)
        if shapes is None:
            check_shapes(self.layout.rules, {name: x.shape for name, x in feed.items()}, "A batch of the data,")
        return feed

    def sort_by_size(self, positions: list[int]) -> list[int]:
        """Order `positions` to minimize padding, and the number of batches."""
        return sorted(positions, key=self._get_group)

    def can_batch_together(self, a: int, b: int) -> bool:
        """Whether two samples can share a batch unchanged."""
        return self._get_batching_key(self._indices[a]) == self._get_batching_key(self._indices[b])

    def _get_batching_key(self, index: int) -> object:
        layout = self.layout
        if len(layout.batched_inputs) == len(layout.profile) and all(
            set(s.dynamic_axes) <= {0} for s in layout.profile
        ):
            return None
        batched = {spec.name for spec in layout.batched_inputs}
        return [x.shape if name in batched else x.tobytes() for name, x in self._read(index).items()]


@dataclass
class LazyBatch:
    """A batch that is read only when it is needed."""

    samples: Samples
    positions: Sequence[int]
    shapes: Shapes | None = None
    role: Role = "data"

    def __call__(self) -> Feed:
        return self.samples.read_batch(self.samples.restrict_to_group(self.positions), self.shapes)

    @classmethod
    def from_shapes(cls, samples: Samples, shapes: Shapes, start: int = 0, role: Role = "odd") -> LazyBatch:
        return cls(samples, range(start, start + shapes[samples.layout.batched_inputs[0].name][0]), shapes, role)


def _normalize_signed_zeros(x: np.ndarray) -> np.ndarray:
    return x + 0 if x.dtype.kind == "f" else x


def sample_stratified(total: int, count: int) -> list[int]:
    """Draw `count` of `total` positions, one per equal-width stratum, to avoid bias from order or periodicity."""
    count = min(count, total)
    edges = np.arange(count + 1) * total // max(count, 1)
    return np.random.default_rng(0).integers(edges[:-1], edges[1:]).tolist()


def resize_to_shape(array: np.ndarray, shape: Shape) -> np.ndarray:
    for axis, (actual_size, target_size) in enumerate(zip(array.shape, shape, strict=True)):
        array = array if actual_size == target_size else array.take(np.arange(target_size) % actual_size, axis)
    return array


def from_example(layout: SampleLayout) -> Samples:
    """Return the example's rows followed by rotated copies of them, so that all rows of a batch differ."""
    row_count = len(layout.example[layout.batched_inputs[0].name])

    def read_sample(index: int) -> Feed:
        sample = {
            spec.name: layout.example[spec.name][index % len(layout.example[spec.name])]
            for spec in layout.batched_inputs
        }
        repetition = index // row_count
        return {
            name: np.roll(x, repetition * (1 + x.size // 97)) if x.dtype.kind == "f" else x
            for name, x in sample.items()
        }

    return Samples(layout, row_count + 2 * layout.batch_range[2], read_sample)
