"""The shape profile and the samples of a recording. A sample is one row of a call, with that call's other inputs."""

from __future__ import annotations

import collections
import functools
import hashlib
from collections.abc import Hashable, Mapping

import numpy as np

from ...runtime.errors import InputError
from ...runtime.shapes import Feed, InputSpec, check_feed
from ..data.samples import LazyBatch, SampleLayout, Samples
from .recorder import Recording


def infer_profile(recording: Recording, dtypes: Mapping[str, np.dtype]) -> tuple[list[InputSpec], int]:
    """Return the recorded range of each axis, and the index of a call with the most frequent shapes, which are opt."""
    call_shapes = [tuple(call.shapes[name] for name in dtypes) for call in recording.calls]
    counts = collections.Counter(call_shapes)
    opt_shapes = counts.most_common(1)[0][0]
    profile = []
    for (name, dtype), opt, shapes in zip(dtypes.items(), opt_shapes, zip(*counts, strict=True), strict=True):
        axes = [(min(sizes), size, max(sizes)) for size, sizes in zip(opt, zip(*shapes, strict=True), strict=True)]
        if any(low == 0 and (high or not axis) for axis, (low, _, high) in enumerate(axes)):
            raise InputError(
                f"The input {name!r} is empty in a call of {recording.title}. Record only non-empty calls."
            )
        profile.append(InputSpec.from_axes(name, dtype.name, axes))
    return profile, call_shapes.index(opt_shapes)


class RecordedSamples(Samples):
    def __init__(self, recording: Recording, layout: SampleLayout) -> None:
        recording.check_readable()
        batched_names = [spec.name for spec in layout.batched_inputs]
        read_feed = functools.lru_cache(2)(lambda index: _read_feed(recording, index, layout))
        rows, groups = list[tuple[int, int]](), list[bytes]()
        calls_by_kind = collections.defaultdict[Hashable, list[range]](list)
        for index in range(len(recording)):
            feed = read_feed(index)
            if len(row_counts := {len(feed[name]) for name in batched_names}) > 1:
                raise InputError(
                    f"The inputs {batched_names} have the same range on axis 0, so it is taken as their batch axis, "
                    f"but call {index} of {recording.title} has the sizes {sorted(row_counts)} there."
                )
            row_count, digest = row_counts.pop(), hashlib.sha1(usedforsecurity=False)
            for x in (x for name, x in feed.items() if name not in batched_names):
                digest.update(repr(x.shape).encode() + x.tobytes())
            groups.append(digest.digest())
            # A scalar may also be passed as one value for each row, as a DiT's timestep is.
            row_scalars = [x.flat[0] for x in feed.values() if x.size == row_count and x.min() == x.max()]
            kind = groups[-1], *(x.shape for x in feed.values()), *row_scalars
            calls_by_kind[kind].append(range(len(rows), len(rows) + row_count))
            rows += [(index, row) for row in range(row_count)]

        def read_sample(index: int) -> Feed:
            call_index, row = rows[index]
            return {name: x[row, ...] if name in batched_names else x for name, x in read_feed(call_index).items()}

        super().__init__(layout, len(rows), read_sample, group=lambda index: groups[rows[index][0]])
        self.distinct_calls = [
            LazyBatch(self, calls[index % len(calls)], role="odd") for index, calls in enumerate(calls_by_kind.values())
        ]
        """One whole call for each recorded combination of shapes and scalars."""


def _read_feed(recording: Recording, index: int, layout: SampleLayout) -> Feed:
    arrays, feed, location = recording.read_arrays(index), Feed(), f"Call {index} of {recording.title}"
    for spec in layout.profile:
        if (array := arrays.get(spec.name)) is None:
            raise InputError(f"{location} has nothing for the input {spec.name!r}; it holds {list(arrays)}.")
        if array.dtype.kind == "f" and np.isnan(array).any():
            raise InputError(f"{location}: input {spec.name!r} holds NaN.")
        feed[spec.name] = converted = array.astype(spec.dtype, copy=False)
        if converted.dtype.kind != "f" and not np.array_equal(converted, array):
            raise InputError(f"{location}: input {spec.name!r} is {spec.dtype}, which cannot represent these values.")
    try:
        check_feed(layout.profile, feed)
    except InputError as error:
        raise InputError(f"{location}: {error}") from None
    return feed
