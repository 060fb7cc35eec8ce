"""Infer a graph's input profile, output types and MAC count."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from ..runtime.bundle.manifest import OutputKind, OutputSpec
from ..runtime.errors import InputError, create_unknown_name_error
from ..runtime.shapes import DEFAULT_BATCH, DEFAULT_SEQUENCE, InputSpec, Shape, ShapeOption, resolve_profile
from . import edit
from .edit import get_input, get_name, match_producer
from .layers import WEIGHTED_OPS, count_macs
from .uint8_lowering import find_float_source

_UNKNOWN_SIZE = 8
"""The default for a dimension that shape inference could not resolve. Most such dimensions are batch sizes."""
_DECLARABLE_MEANINGS: tuple[OutputKind, ...] = (
    "values",
    "classes",
    "tokens",
    "segments",
    "embedding",
    "ranking",
    "transcript",
    "detections",
    "objects",
    "boxes",
)
_PER_POSITION_MEANINGS: tuple[OutputKind, ...] = ("tokens", "transcript", "detections", "objects", "boxes")
"""Output types with the shape (batch, positions, values)."""


def infer_profile(
    model: ir.Model, shapes: Sequence[ShapeOption], sequence_range: tuple[int, int, int] = DEFAULT_SEQUENCE
) -> list[InputSpec]:
    """Return the profile of an ONNX file. A dynamic axis 0 is the batch; axis 1 of an integer input is the sequence."""
    inputs, defaults = [value for value in model.graph.inputs if not value.is_initializer()], []
    for value in inputs:
        if value.shape is None or value.dtype is None:
            raise InputError(f"The input {value.name!r} has no shape or type in the file.")
        default_ranges = [DEFAULT_BATCH, sequence_range if value.dtype.is_integer() else 0, *[0] * len(value.shape)]
        axes = [
            size if _is_fixed(size) else default_range
            for size, default_range in zip(value.shape, default_ranges, strict=False)
        ]
        defaults.append(InputSpec.from_axes(get_name(value), value.dtype.numpy().name, axes))  # pyright: ignore[reportArgumentType]
    profile = resolve_profile(defaults, shapes)
    for value, spec in zip(inputs, profile, strict=True):
        for axis, (size, sizes) in enumerate(zip(value.shape or (), spec.axes, strict=True)):
            if sizes[0] == 0:
                raise InputError(
                    f"Axis {axis} of input {spec.name!r} is dynamic. Give `min_shapes=` and `max_shapes=`."
                )
            if _is_fixed(size) and set(sizes) != {size}:
                raise InputError(f"Axis {axis} of input {spec.name!r} is fixed at {size} in the file.")
    return profile


def find_ranked_scores(output: ir.Value) -> tuple[ir.Value, int] | None:
    """If `output` holds indices from TopK, ArgMax or ArgMin, return the scores that they index and the axis."""
    while node := match_producer(output, "Cast", *edit.RESHAPE_OPS):
        output = get_input(node)
    node = match_producer(output, "TopK", "ArgMax", "ArgMin")
    if node is None or output is not node.outputs[-1] or get_input(node).dtype != edit.FLOAT:
        return None
    return get_input(node), node.attributes.get_int("axis", -1 if node.op_type == "TopK" else 0)


def infer_output_specs(
    model: ir.Model, meanings: Mapping[str, str], padding_mask: str | None = None
) -> list[OutputSpec]:
    """`meanings` are as in `--meaning`. Other outputs get a type inferred from their producer, by default `values`."""
    outputs, inputs = (
        {get_name(value): value for value in values} for values in (model.graph.outputs, model.graph.inputs)
    )
    if unknown_names := [name for name in meanings if name not in outputs]:
        raise create_unknown_name_error("output", unknown_names[0], outputs)
    if padding_mask is not None and padding_mask not in inputs:
        raise create_unknown_name_error("input", padding_mask, inputs)
    specs = []
    for name, value in outputs.items():
        spec = _build_declared_spec(value, meanings[name]) if name in meanings else _infer_output_spec(value)
        tokens = [x for x in inputs.values() if x.name != padding_mask and x.dtype and x.dtype.is_integer()]
        ids = next((x for x in tokens if _has_same_sequence_length(value, x)), None)
        spec.ids = ids.name if ids and spec.kind == "tokens" else None
        # The mask belongs to the first input, but their symbolic dimensions may have different names.
        if padding_mask and spec.kind != "indices" and spec.axis == -1:
            masked = any(_has_same_sequence_length(value, x) for x in (inputs[padding_mask], model.graph.inputs[0]))
            spec.mask = padding_mask if masked else None
        specs.append(spec)
    return specs


def parse_meaning(text: str) -> tuple[OutputKind, int]:
    """Parse `classes` or `classes:1`. The default class axis is 1 for `segments` and -1 otherwise."""
    kind, _, axis = text.partition(":")
    if kind not in _DECLARABLE_MEANINGS:
        raise create_unknown_name_error("meaning", kind, _DECLARABLE_MEANINGS)
    if axis and not re.fullmatch(r"-?\d", axis):
        raise InputError(f"Cannot read the meaning {text!r}. Write it as {kind} or {kind}:AXIS.")
    return kind, int(axis) if axis else 1 if kind == "segments" else -1


def _build_declared_spec(value: ir.Value, text: str) -> OutputSpec:
    (kind, axis), rank = parse_meaning(text), edit.get_rank(value) or 0
    if kind != "values" and value.dtype != edit.FLOAT:
        raise InputError(f"The output {value.name!r} is not a float tensor, so its meaning cannot be {kind}.")
    if kind in ("values", "embedding", "ranking"):
        return OutputSpec(name=get_name(value), kind=kind) if value.dtype == edit.FLOAT else _infer_output_spec(value)
    if not 0 < abs(axis) < rank or (kind in _PER_POSITION_MEANINGS and (rank, axis % rank) != (3, 2)):
        raise InputError(f"The output {value.name!r} has the shape {value.shape}, so it has no {kind} on axis {axis}.")
    if kind == "boxes" and value.shape is not None and value.shape[-1] != 4:
        raise InputError(f"The output {value.name!r} has the shape {value.shape}, and a box has four values.")
    if kind in ("boxes", "objects"):
        return OutputSpec(name=get_name(value), kind=kind)
    if value.shape is not None and value.shape[axis] == 1 and kind != "segments":
        # Softmax over a single value is constant, so any output would pass.
        return OutputSpec(name=get_name(value), kind="ranking")
    if match_producer(edit.skip_data_movement(value), "Softmax", "Sigmoid"):  # A second softmax would mask errors.
        kind = "probabilities" if match_producer(value, "Softmax") else "values"
    return OutputSpec(name=get_name(value), kind=kind, axis=axis % rank - rank)


def _infer_output_spec(value: ir.Value) -> OutputSpec:
    if ranked := find_ranked_scores(value):
        return OutputSpec(name=get_name(value), kind="indices", axis=ranked[1])
    if find_float_source(value):
        return OutputSpec(name=get_name(value), kind="levels")
    softmax, rank = match_producer(value, "Softmax"), edit.get_rank(value)
    if softmax and rank and (axis := softmax.attributes.get_int("axis", -1) % rank):
        return OutputSpec(name=get_name(value), kind="probabilities", axis=axis - rank)
    return OutputSpec(name=get_name(value))


def _has_same_sequence_length(output: ir.Value, sequence: ir.Value) -> bool:
    a, b = output.shape, sequence.shape
    return a is not None and b is not None and len(a) > 2 and len(b) >= 2 and a[1] == b[1]


def estimate_macs(model: ir.Model, shapes: Mapping[str, Shape]) -> int:
    """Estimate the MACs of one inference. The result only sizes the sample sets, and is never reported."""
    sizes = {
        str(dim.value): size
        for value in model.graph.inputs
        for dim, size in zip(value.shape or (), shapes.get(get_name(value), ()), strict=False)
        if not isinstance(dim, int)
    }

    @functools.cache
    def resolve_dim(dim: int | ir.SymbolicDim) -> int:
        if isinstance(dim, int) or str(dim.value) in sizes:
            return dim if isinstance(dim, int) else sizes[str(dim.value)]
        try:
            size = dim.evaluate(sizes)
        except (ValueError, TypeError):  # Other exporters use arbitrary strings as dimension names.
            size = None
        return size if isinstance(size, int) else _UNKNOWN_SIZE

    total = 0
    for node in model.graph:
        values = [*edit.list_inputs(node)[:2], node.outputs[0]]
        if node.op_type in WEIGHTED_OPS and len(values) == 3 and all(value.shape for value in values):
            total += count_macs(node, [tuple(map(resolve_dim, value.shape or ())) for value in values])
        elif node.op_type == "Attention" and all(value.shape for value in values):
            queries, keys = (list(map(resolve_dim, value.shape or ())) for value in values[:2])
            total += 2 * math.prod(queries) * keys[2]
    return total


def _is_fixed(size: object) -> bool:
    return isinstance(size, int) and size > 0
