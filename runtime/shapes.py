"""The shape ranges that a graph accepts, and trtexec's notation for them."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, model_validator

from .errors import InputError, create_unknown_name_error

Shape = tuple[int, ...]
Feed = dict[str, np.ndarray]
ShapeOption = str | Mapping[str, Sequence[int]] | None
Bound = Literal["min", "opt", "max"]
BOUNDS: tuple[Bound, ...] = ("min", "opt", "max")
DEFAULT_BATCH = (1, 8, 32)
"""From a single request to roughly the batch size that saturates a GPU."""
DEFAULT_SEQUENCE = (1, 128, 512)
"""512 is the limit of most encoders, and most texts are far shorter."""
DEFAULT_SHAPES = (None, None, None)
"""The min, opt and max shapes if the user gives none."""
MAX_ELEMENTS = 2**31 - 1
"""TensorRT's limit on the element count of a tensor in most of its kernels."""


class InputSpec(BaseModel, frozen=True):
    """One input, with its min, opt and max shapes."""

    name: str
    dtype: str
    min: Shape
    opt: Shape
    max: Shape

    @model_validator(mode="after")
    def _check_ranks(self) -> Self:
        if not len(self.min) == len(self.opt) == len(self.max):
            raise ValueError("min, opt and max differ in rank")
        return self

    @classmethod
    def from_axes(cls, name: str, dtype: str, axes: Sequence[int | tuple[int, int, int]]) -> Self:
        """Create a spec from a fixed size or a (min, opt, max) tuple for each axis."""
        ranges = [(axis,) * 3 if isinstance(axis, int) else axis for axis in axes]
        min_shape, opt_shape, max_shape = (tuple(axis[bound] for axis in ranges) for bound in range(3))
        return cls(name=name, dtype=dtype, min=min_shape, opt=opt_shape, max=max_shape)

    @property
    def axes(self) -> list[tuple[int, int, int]]:
        return list(zip(self.min, self.opt, self.max, strict=True))

    @property
    def dynamic_axes(self) -> list[int]:
        return [axis for axis, (low, _, high) in enumerate(self.axes) if low != high]

    def contains_shape(self, shape: Shape) -> bool:
        return len(shape) == len(self.min) and all(
            low <= size <= high for size, (low, _, high) in zip(shape, self.axes, strict=True)
        )

    def describe(self) -> str:
        return "x".join(str(low) if low == high else f"[{low}..{high}]" for low, _, high in self.axes) or "scalar"


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def parse_shapes(option: ShapeOption) -> dict[str, Shape]:
    """Parse `x:1x3x224x224,mask:1x16`, or normalize a mapping of names to shapes."""
    if option is None:
        return {}
    if not isinstance(option, str):
        return {name: tuple(map(int, shape)) for name, shape in option.items()}
    shapes = {}
    for item in filter(None, map(str.strip, option.split(","))):
        name, _, dims = item.rpartition(":")
        sizes = dims.strip().lower().split("x")
        if not name or not all(size.isdecimal() for size in sizes):
            raise InputError(f"Cannot read the shape {item!r}. Write it as NAME:1x3x224x224.")
        shapes[name.strip("'\" ")] = tuple(map(int, sizes))
    return shapes


def resolve_profile(defaults: Sequence[InputSpec], options: Sequence[ShapeOption]) -> list[InputSpec]:
    """Apply the user's min, opt and max shapes. An omitted bound is adjusted only as far as the others require."""
    overrides = [parse_shapes(option) for option in options]
    specs = {spec.name: spec for spec in defaults}
    for bound, shapes in zip(BOUNDS, overrides, strict=True):
        for name, shape in shapes.items():
            if name not in specs:
                raise create_unknown_name_error("input", name, specs)
            if len(shape) != len(specs[name].min) or min(shape, default=1) < 1:
                raise InputError(
                    f"The {bound} shape {name}:{format_shape(shape)} needs {len(specs[name].min)} positive sizes, "
                    f"like {name}:{format_shape(specs[name].opt)}."
                )

    def resolve_axes(spec: InputSpec) -> list[tuple[int, int, int]]:
        spec_overrides = [shapes.get(spec.name) for shapes in overrides]
        return [
            _resolve_axis(spec.name, axis, default, [shape[axis] if shape else None for shape in spec_overrides])
            for axis, default in enumerate(spec.axes)
        ]

    # An input without an override takes the ranges of the inputs that share its batch or sequence axis.
    overridden_specs = [spec for spec in defaults if any(spec.name in shapes for shapes in overrides)]
    resolved_ranges = {
        (axis, spec.axes[axis]): resolve_axes(spec)[axis] for spec in overridden_specs for axis in spec.dynamic_axes
    }
    profile = []
    for spec in defaults:
        axes = (
            resolve_axes(spec)
            if spec in overridden_specs
            else [resolved_ranges.get(item, item[1]) for item in enumerate(spec.axes)]
        )
        resolved = InputSpec.from_axes(spec.name, spec.dtype, axes)
        if math.prod(resolved.max) > MAX_ELEMENTS:
            raise InputError(f"{spec.name}:{format_shape(resolved.max)} is past the limit of {MAX_ELEMENTS} elements.")
        profile.append(resolved)
    return profile


def _resolve_axis(
    name: str, axis: int, default: tuple[int, int, int], overrides: list[int | None]
) -> tuple[int, int, int]:
    explicit_sizes = [size for size in overrides if size is not None]
    if explicit_sizes != sorted(explicit_sizes):
        raise InputError(f"Axis {axis} of input {name!r} needs min <= opt <= max, but has {explicit_sizes}.")
    if not explicit_sizes:
        return default
    # An opt override replaces a fixed axis's size. With only min or max, it ranges from the example's size to that.
    shifts_fixed_size = default[0] == default[2] and (overrides[1] is not None or default[0] == 0)
    low = overrides[0] or (explicit_sizes[0] if shifts_fixed_size else min(default[0], explicit_sizes[0]))
    high = overrides[2] or (explicit_sizes[-1] if shifts_fixed_size else max(default[2], explicit_sizes[-1]))
    return low, overrides[1] or min(max(default[1], low), high), high


def get_dtype_name(array: Any) -> str:
    """Return NumPy's name for the dtype of an array or a torch tensor."""
    return _format_dtype(array.dtype)


@functools.cache  # NumPy takes several microseconds to format a dtype.
def _format_dtype(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def check_feed(profile: Sequence[InputSpec], feed: Mapping[str, Any]) -> None:
    if set(feed) != {spec.name for spec in profile}:
        raise InputError(f"Expected the inputs {[spec.name for spec in profile]}, but got {list(feed)}.")
    for spec in profile:
        array = feed[spec.name]
        if get_dtype_name(array) != spec.dtype:
            raise InputError(f"Input {spec.name!r} must be {spec.dtype}, but is {get_dtype_name(array)}.")
        if not spec.contains_shape(array.shape):
            raise InputError(
                f"Input {spec.name!r} has shape {format_shape(array.shape)}, outside the profile {spec.describe()}."
            )


def format_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    """Format `shapes` in trtexec's notation."""
    return ",".join(f"{name}:{format_shape(shape)}" for name, shape in shapes.items())


def format_clamped_options(profile: Sequence[InputSpec], ranges: Mapping[tuple[str, int], tuple[float, float]]) -> str:
    """Format the shape options that clamp `profile` to `ranges`, which are keyed by input name and axis."""
    specs = [spec for spec in profile if spec.dynamic_axes or any(name == spec.name for name, _ in ranges)]

    def clamp_shape(name: str, shape: Shape) -> Shape:
        return tuple(int(np.clip(size, *ranges.get((name, axis), (size, size)))) for axis, size in enumerate(shape))

    options = []
    for bound in BOUNDS:
        shapes = {spec.name: getattr(spec, bound) for spec in specs}
        if (clamped_shapes := {name: clamp_shape(name, shape) for name, shape in shapes.items()}) != shapes:
            options.append(f"`{bound}_shapes={format_shapes(clamped_shapes)!r}`")
    return " ".join(options)


def with_float_dtype(profile: Sequence[InputSpec], dtype: str) -> list[InputSpec]:
    return [spec.model_copy(update={"dtype": dtype}) if spec.dtype.startswith("float") else spec for spec in profile]


def cast_feed(profile: Sequence[InputSpec], feed: Feed) -> Feed:
    """Cast the FP32 samples of FP16 inputs to FP16, so that validation also covers that rounding error."""
    with np.errstate(over="ignore"):
        return {
            spec.name: feed[spec.name].astype(spec.dtype) if spec.dtype == "float16" else feed[spec.name]
            for spec in profile
        }


def create_broadcast_zeros(shape: Shape, dtype: str) -> np.ndarray:
    """Return a zero-stride array of zeros, which uses no memory. A runner clears its buffer instead of copying it."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def is_broadcast_zeros(array: np.ndarray) -> bool:
    return array.size > 0 and not any(array.strides) and not array.flat[0]
