"""The input values for which a bundle's results are valid. `runtime/limits/value_checks.py` enforces them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel, Field, FiniteFloat, PositiveFloat, model_validator

from ..shapes import InputSpec


class ValueRange(BaseModel):
    """A float input's calibrated range. Each list has one item for each index of `axis`, or one for the whole input.

    A scalar input of any numeric type has one too, and its bounds include a measured margin.
    """

    axis: int | None = Field(default=None, ge=1)
    low: list[FiniteFloat]
    high: list[FiniteFloat]
    mean: list[FiniteFloat]
    weight: list[FiniteFloat]
    """Proportional to the outputs' sensitivity, and scaled so that the calibration data's deviation is 1."""
    max_excess: PositiveFloat | None = None
    """The limit on the weighted root mean square distance of the values from [low, high]."""
    max_deviation: PositiveFloat | None = None
    """The same for their distance from `mean`. Values that are each in range can still saturate a later layer."""
    checks_low: bool = True
    checks_high: bool = True
    """If false, values beyond that bound were measured to be harmless."""

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if not len(self.low) == len(self.high) == len(self.mean) == len(self.weight) > 0:
            raise ValueError("low, high, mean and weight must have the same length")
        return self


class IndexRange(BaseModel):
    """The valid values of an integer input that indexes a table, such as token ids. Both bounds are inclusive."""

    input: str
    column: int | None = None
    """An index of the last axis, if the range applies to that column alone."""
    low: int
    high: int


class InputLimits(BaseModel):
    value_ranges: dict[str, ValueRange] = {}
    index_ranges: list[IndexRange] = []
    handles_nan: bool = True
    """Whether the model tests for NaN itself, so that finite outputs for a NaN input may be correct."""

    def with_value_ranges(self, value_ranges: dict[str, ValueRange]) -> Self:
        return self.model_copy(update={"value_ranges": value_ranges})

    def check_consistency(self, inputs: Sequence[InputSpec]) -> None:
        shapes = {spec.name: spec.min for spec in inputs}
        for name, item in self.value_ranges.items():
            sizes = shapes.get(name, ())
            expected_sizes = (1,) if item.axis is None else sizes[item.axis : item.axis + 1]
            if name not in shapes or expected_sizes != (len(item.low),):
                raise ValueError(f"the value range of {name!r} does not match an input")
        for item in self.index_ranges:
            sizes = shapes.get(item.input)
            if sizes is None or not (item.column is None or (sizes and 0 <= item.column < sizes[-1])):
                raise ValueError(f"the index range of {item.input!r} does not match an input")
