"""Capture a module with torch.export, with symbols for its dynamic sizes."""

from __future__ import annotations

import contextlib
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.multiprocessing.reductions import StorageWeakRef

from ...runtime.errors import InputError, summarize_exception
from ...runtime.shapes import MAX_ELEMENTS, InputSpec, Shape
from . import source_location
from .adapter import Adapter
from .blocks import get_mutated_inputs
from .randomness import remove_random_nodes
from .rewrites import image_sizes
from .rewrites.dispatch import apply_rewrites, use_loop_decompositions
from .rewrites.half_precision import compute_in_fp32

_DATA_DEPENDENT_HINT = (
    "Its control flow or sizes depend on tensor values, so one graph cannot hold it. Use torch.where or torch.cond, "
    "or return the tensors that decide them, and do the rest in your application."
)
_SYMBOLIC_SIZE_HINT = (
    "An operation needs a constant size, and gets a size that varies within the profile. To make that axis static, "
    "give `min_shapes=` and `max_shapes=` the same size there."
)
_DATA_SYMBOL, _SIZE_SYMBOL = re.compile(r"\bz?uf?\d+\b"), re.compile(r"\bs\d+\b")
"""torch's names for a size that depends on values, and for a dynamic size of an input."""


def capture_program(
    adapter: Adapter, profile: Sequence[InputSpec], shapes: Mapping[str, Shape]
) -> torch.export.ExportedProgram:
    """Trace at `shapes`. The program is valid only where its guards hold."""
    inputs = tuple(torch.from_numpy(np.resize(adapter.example[spec.name], shapes[spec.name])) for spec in profile)
    dynamic = tuple(dict.fromkeys(spec.dynamic_axes, torch.export.Dim.AUTO) or None for spec in profile)
    loop_context = use_loop_decompositions(
        any(isinstance(submodule, torch.nn.RNNBase) for submodule in adapter.modules())
    )
    has_dynamic_image_size = any(len(spec.min) == 4 and set(spec.dynamic_axes) - {0} for spec in profile)
    size_context = image_sizes.keep_sizes_symbolic(adapter) if has_dynamic_image_size else contextlib.nullcontext()
    try:
        # A failed export prints its partial graph.
        with (
            torch.no_grad(),
            source_location.record_user_frames(),
            compute_in_fp32(adapter),
            apply_rewrites(adapter),
            loop_context,
            size_context,
            contextlib.redirect_stderr(io.StringIO()),
        ):
            program = torch.export.export(adapter, inputs, dynamic_shapes=(dynamic,), strict=False)
    except InputError:
        raise
    except Exception as error:
        location = source_location.locate_error(error, adapter)
        cause = describe_symbolic_failure(error) or summarize_exception(error)
        raise InputError(f"The model runs in PyTorch, but cannot be captured{location}. {cause}") from error
    _check_stateless(program)
    remove_random_nodes(program)
    return program


def describe_symbolic_failure(error: BaseException) -> str | None:
    """Return the cause of `error` if it is a symbolic size, which torch reports in terms of its internal symbols."""
    summary = summarize_exception(error)
    if isinstance(error, GuardOnDataDependentSymNode) or "data-dependent" in str(error) or _DATA_SYMBOL.search(summary):
        return _DATA_DEPENDENT_HINT
    is_symbolic = "Constraints violated" in summary or "SymInt" in summary or _SIZE_SYMBOL.search(summary)
    return _SYMBOLIC_SIZE_HINT if is_symbolic else None


def get_user_inputs(program: torch.export.ExportedProgram) -> list[torch.fx.Node]:
    names = set(program.graph_signature.user_inputs)
    return [node for node in program.graph.nodes if node.name in names and isinstance(node.meta["val"], torch.Tensor)]


def get_size_range(program: torch.export.ExportedProgram, size: int | torch.SymInt) -> tuple[int, int] | None:
    """Return the range of `size` for which the program is valid, or None if it records none."""
    expression: Any = size.node.expr if isinstance(size, torch.SymInt) else None
    if expression is None or expression.is_number:
        return int(size), int(size)
    limits = program.range_constraints.get(expression)
    return limits and (1 if limits.lower <= 2 else int(limits.lower), int(min(limits.upper, MAX_ELEMENTS)))


def check_ranges(program: torch.export.ExportedProgram, profile: Sequence[InputSpec]) -> None:
    """Reject a saved program that is valid for only part of `profile`."""
    for node, spec in zip(get_user_inputs(program), profile, strict=True):
        for axis in spec.dynamic_axes:
            low, _, high = spec.axes[axis]
            allowed = get_size_range(program, node.meta["val"].shape[axis]) or (low, high)
            if low < allowed[0] or high > allowed[1]:
                sizes = str(allowed[0]) if allowed[0] == allowed[1] else f"{allowed[0]} to {allowed[1]}"
                raise InputError(
                    f"Axis {axis} of input {spec.name!r} should range from {low} to {high}, but the program ties it to "
                    f"{sizes}. Export it again with that range, or narrow `min_shapes=` and `max_shapes=`."
                )


def _check_stateless(program: torch.export.ExportedProgram) -> None:
    signature = program.graph_signature
    state = {
        StorageWeakRef(node.meta["val"].untyped_storage()): signature.inputs_to_buffers[node.name]
        for node in program.graph.nodes
        if node.name in signature.inputs_to_buffers
    }
    for node in program.graph.nodes:
        for mutated in get_mutated_inputs(node):
            if name := state.get(StorageWeakRef(mutated.meta["val"].untyped_storage())):
                location = source_location.locate_fx_node(node)
                raise InputError(
                    f"The model changes its buffer {source_location.strip_adapter_prefix(name)}{location}. An "
                    "engine keeps no state between calls; pass it in and return it."
                )
