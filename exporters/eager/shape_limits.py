"""When a model rejects a shape of the profile, find the sizes that it accepts and the option that selects them."""

from __future__ import annotations

import bisect
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

import numpy as np

from ...runtime.errors import InputError
from ...runtime.shape_rules import to_identifier
from ...runtime.shapes import Feed, InputSpec, Shape, format_clamped_options, format_shapes

_MAX_STRIDE = 64
"""The largest total downsampling of common vision models."""

Axes = Sequence[tuple[str, int]]
Shapes = Mapping[str, Shape]


class RejectedInputError(InputError):
    """The source model raised an exception on inputs other than the user's example."""

    shapes: Shapes
    failure: str
    """The location and the summary of that exception."""

    @classmethod
    def from_feed(cls, feed: Feed, failure: str) -> Self:
        shapes = {name: array.shape for name, array in feed.items()}
        error = cls(f"The model rejects the inputs {format_shapes(shapes)}{failure}")
        error.shapes, error.failure = shapes, failure
        return error


@contextlib.contextmanager
def explain_rejections(run: Callable[[Feed], object], example: Feed, profile: Sequence[InputSpec]) -> Iterator[None]:
    """Replace a RejectedInputError with an InputError that names its cause. `run` is the reference."""

    def is_accepted(shapes: Shapes) -> bool:
        try:
            run({name: np.resize(array, shapes[name]) for name, array in example.items()})
        except InputError:
            return False
        return True

    try:
        yield
    except RejectedInputError as error:
        if is_accepted(error.shapes):
            raise InputError(
                f"{error}\nIt accepts that shape with the example's values, so the samples' values are the cause. "
                "Check `data=` and its preprocessing."
            ) from error
        candidates = {name: array.shape for name, array in example.items()}, {x.name: x.min for x in profile}
        if (accepted_shapes := next(filter(is_accepted, candidates), None)) is None:
            raise
        limit, advice = _describe_limit(accepted_shapes, error.shapes, is_accepted, profile)
        raise InputError(f"{limit} The shape {format_shapes(error.shapes)} fails{error.failure}\n{advice}") from error


def _describe_limit(
    accepted: Shapes, rejected: Shapes, is_accepted: Callable[[Shapes], bool], profile: Sequence[InputSpec]
) -> tuple[str, str]:
    """Return a sentence that states the limit on one axis, and one with the options that respect it."""
    accepted, axes = _find_limited_axes(accepted, rejected, is_accepted)
    name, axis = axes[0]
    start, end = accepted[name][axis], rejected[name][axis]
    step = 1 if end > start else -1

    @functools.cache
    def accepts_size(size: int) -> bool:
        return size > 0 and is_accepted(_with_size(accepted, axes, size))

    sizes = range(start, end, step)
    limit = sizes[bisect.bisect_left(sizes, True, key=lambda size: not accepts_size(size)) - 1]
    subject = f"on axis {axis} of input {name!r}"
    strides = (  # A third size confirms the stride, since a size of 1 may be accepted only because it broadcasts.
        stride
        for stride in range(2, _MAX_STRIDE + 1)
        if accepts_size(limit + step * stride) and any(accepts_size(limit + step * stride * x) for x in (-1, 2))
    )
    if stride := next(strides, None):
        rules = [f"{to_identifier(name)}.shape[{axis}] % {stride} == {limit % stride}" for name, axis in axes]
        return (
            f"The model accepts only some sizes {subject}, such as {limit} and {limit + step * stride}.",
            f"To deploy it for sizes in steps of {stride}, add: `shape_rule={rules}`",
        )
    if limit == start and not accepts_size(limit - step):
        return (
            f"The model accepts only the size {limit} {subject}.",
            "Take that size from the input's shape, or deploy the model for that size with: "
            + format_clamped_options(profile, dict.fromkeys(axes, (limit, limit))),
        )
    size_range = (1, limit) if step > 0 else (limit, np.inf)
    return (
        f"The model accepts a size of at {'most' if step > 0 else 'least'} {limit} {subject}.",
        f"To deploy it within that limit, give: {format_clamped_options(profile, dict.fromkeys(axes, size_range))}",
    )


def _find_limited_axes(
    accepted: Shapes, rejected: Shapes, is_accepted: Callable[[Shapes], bool]
) -> tuple[Shapes, Axes]:
    """Change `accepted` into `rejected` one group of axes at a time. Return the last accepted shapes, and that group.

    Axes that change alike are one group, since a model may need them equal. The batch axis, which makes each later run
    slower, changes last.
    """
    groups: dict[tuple[int, int], list[tuple[str, int]]] = {}
    for name, shape in accepted.items():
        for axis, (start, end) in enumerate(zip(shape, rejected[name], strict=True)):
            if start != end:
                groups.setdefault((start, end), []).append((name, axis))
    ordered_groups = sorted(groups.items(), key=lambda group: any(axis == 0 for _, axis in group[1]))
    for (_, end), axes in ordered_groups[:-1]:
        if not is_accepted(shapes := _with_size(accepted, axes, end)):
            return accepted, axes
        accepted = shapes
    return accepted, ordered_groups[-1][1]


def _with_size(shapes: Shapes, axes: Axes, size: int) -> Shapes:
    return {
        name: tuple(size if (name, axis) in axes else current for axis, current in enumerate(shape))
        for name, shape in shapes.items()
    }
