"""The number of steps over which calibration observes a recurrent state."""

from __future__ import annotations

VALIDATED_STEP_COUNT = 64
"""The consecutive steps that validation runs. An error that grows by 10% per step exceeds any tolerance in them."""
_MAX_STEP_COUNT = 4096
"""A moving average with a decay of 0.999 is then within 2% of its steady state. A small model takes about a second."""
_MAX_MACS_PER_ROW = 5e10
"""About one second on two CPU cores for each row of the batch."""


def count_calibration_steps(macs_per_row: float) -> int:
    return int(max(VALIDATED_STEP_COUNT, min(_MAX_STEP_COUNT, _MAX_MACS_PER_ROW / max(macs_per_row, 1))))
