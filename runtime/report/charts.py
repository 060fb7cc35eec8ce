"""Chart layout. `charts.svg.jinja` renders the result."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 12, 8, 36
"""Margins in pixels, for the tick labels and axis titles."""
_LINE_HEIGHT = 15
"""The height of a label, in pixels."""
_MAX_DECADES = 7
"""FP32 has about this many significant digits, so smaller errors are noise."""


@dataclass
class Axis:
    low: float
    high: float
    ticks: list[tuple[float, str]]
    title: str
    logarithmic: bool = False
    """If true, zero is drawn one decade's length below `low`."""

    @classmethod
    def create_linear(cls, title: str, low: float, high: float, tick_count: int = 4) -> Axis:
        high = high if high > low else low + 1
        min_step = (high - low) / tick_count
        step = next(s for m in (1, 2, 5, 10) if (s := m * 10.0 ** math.floor(math.log10(min_step))) >= min_step)
        indices = range(math.ceil(low / step), math.floor(high / step) + 1)
        return cls(low, high, [(index * step, f"{index * step:.4g}") for index in indices], title)

    @classmethod
    def create_logarithmic(cls, title: str, values: Iterable[float]) -> Axis:
        exponents = [math.log10(value) for value in values if 0 < value < math.inf] or [-3]
        high = math.floor(max(exponents)) + 1
        low = max(math.floor(min(exponents)), high - _MAX_DECADES)
        ticks = [(10.0**power, "1" if power == 0 else f"1e{power}") for power in range(low, high + 1)]
        return cls(10.0**low, 10.0**high, [(0, "0"), *ticks[:: 1 + len(ticks) // 5]], title, logarithmic=True)

    def normalize(self, value: float) -> float:
        """Return the position of `value` along the axis, from 0 to 1."""
        clamped = min(max(value, self.low), self.high) if value == value else self.high
        if not self.logarithmic:
            return (clamped - self.low) / (self.high - self.low)
        return 0 if value <= 0 else (1 + math.log10(clamped / self.low)) / (1 + math.log10(self.high / self.low))


@dataclass
class Chart:
    """Element coordinates are in pixels. Each element's style is a CSS class."""

    title: str
    width: int
    height: int
    x: Axis
    y: Axis
    boxes: list[tuple[float, float, float, float, str, str]] = field(default_factory=list)
    lines: list[tuple[str, str]] = field(default_factory=list)
    labels: list[tuple[float, float, str, str]] = field(default_factory=list)

    @property
    def baseline_y(self) -> float:
        return self.height - _BOTTOM

    def to_pixel_x(self, x: float) -> float:
        return round(_LEFT + self.x.normalize(x) * (self.width - _LEFT - _RIGHT), 1)

    def to_pixel_y(self, y: float) -> float:
        return round(self.height - _BOTTOM - self.y.normalize(y) * (self.height - _TOP - _BOTTOM), 1)

    def add_bar(self, start: float, end: float, value: float, style: str, tooltip: str = "") -> None:
        left, top = self.to_pixel_x(start), self.to_pixel_y(value)
        size = max(round(self.to_pixel_x(end) - left, 1), 0.5), round(self.baseline_y - top, 1)
        self.boxes.append((left, top, *size, style, tooltip))

    def add_line(self, xs: Sequence[float] | np.ndarray, ys: Sequence[float] | np.ndarray, style: str) -> None:
        points = (f"{self.to_pixel_x(x)},{self.to_pixel_y(y)}" for x, y in zip(xs, ys, strict=True))
        self.lines.append((" ".join(points), style))

    def add_label(self, x: float, text: str, line_index: int) -> None:
        """Add a label that points down at `x`, on text line `line_index` from the top."""
        is_right_aligned = self.x.normalize(x) > 0.6
        position = self.to_pixel_x(x) + (6 if is_right_aligned else -6), _TOP + 4 + _LINE_HEIGHT * line_index
        self.labels.append(
            (*position, "end" if is_right_aligned else "start", f"{text} ▼" if is_right_aligned else f"▼ {text}")
        )
