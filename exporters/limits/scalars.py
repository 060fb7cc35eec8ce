"""Measure how far a scalar input, such as a timestep or a gain, may leave its range in the data."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ...runtime.bundle.input_limits import ValueRange
from ...runtime.shapes import Feed

_MARGINS = (0.25, 0.5, 1, 2, 4, 16, 256)
"""In multiples of the range's width. The first is always accepted, since another schedule has other end points."""
_MAX_EXCESS = 1e-3
"""The stored bounds include the margin, so this only absorbs rounding."""


def measure_scalar_range(
    name: str, feeds: Sequence[Callable[[], Feed]], meets_budget: Callable[[Feed], bool]
) -> ValueRange:
    """Move the input `name` outward in the batches that have its extremes, until the graph exceeds its budget."""
    values = [float(read_feed()[name]) for read_feed in feeds]
    low, high = min(values), max(values)
    width = high - low or abs(high) or 1

    def find_bound(extreme: float, step: float) -> tuple[float, bool]:
        """Return the last accepted value, and whether a later one failed."""
        feed, bound = feeds[values.index(extreme)](), extreme + step * _MARGINS[0]
        for value in (extreme + step * margin for margin in _MARGINS[1:]):
            if not meets_budget(feed | {name: np.array(value).astype(feed[name].dtype)}):
                return bound, True
            bound = value
        return bound, False

    (lower_bound, checks_low), (upper_bound, checks_high) = find_bound(low, -width), find_bound(high, width)
    return ValueRange(
        low=[lower_bound],
        high=[upper_bound],
        mean=[(low + high) / 2],
        weight=[1 / width],
        max_excess=_MAX_EXCESS,
        checks_low=checks_low,
        checks_high=checks_high,
    )
