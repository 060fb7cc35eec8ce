"""Reject a model whose outputs depend on a random operator, since no run of it could be validated."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from ...graphs import edit
from ...runtime.errors import InputError
from ..data.validation import are_close
from .blocks import get_mutated_inputs
from .source_location import describe_line, get_operator_name, is_user_code, locate_fx_node

_DISABLING_ARGUMENTS = ("train", "training", "dropout", "dropout_p")
"""An operator that is tagged as random is deterministic if one of these is False or 0."""
_ONNX_RANDOM_OPS = {
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"),
}
_REPEATED_RUN_COUNT = 12
"""A random branch that is taken half of the time then goes unnoticed in one export of 4,000."""
_NOISE_HINT = "Make the noise an input of the model, or return the distribution's parameters and sample from them."


def remove_random_nodes(program: torch.export.ExportedProgram, output_indices: Sequence[int] | None = None) -> None:
    """Erase each unused random node. Raise InputError if one reaches an output in `output_indices`, by default any."""
    origins = _find_random_origins(program.graph_module)
    outputs: Any = program.graph.output_node().args[0]
    for output in outputs if output_indices is None else [outputs[index] for index in output_indices]:
        if origin := origins.get(output):
            name = get_operator_name(origin)
            has_dropout = "dropout" in name or not _bind_arguments(origin).keys().isdisjoint(_DISABLING_ARGUMENTS)
            hint = "Turn it off in eval mode, as with `training=self.training`." if has_dropout else _NOISE_HINT
            raise _create_error(f"{name}{locate_fx_node(origin)}", hint)
    for node in reversed(program.graph.nodes):
        if node in origins and node.op == "call_function" and not node.users:
            program.graph.erase_node(node)
    if origins:
        program.graph_module.recompile()


def reject_random_nodes(model: ir.Model) -> None:
    """Raise InputError for the first random node of `model`, which must have no unused nodes and no functions."""
    for node in model.graph.all_nodes():
        is_dropout = node.op_type == "Dropout" and _is_dropout_active(node)
        if node.domain == "" and (is_dropout or node.op_type in _ONNX_RANDOM_OPS):
            hint = "Export the model in eval mode." if is_dropout else _NOISE_HINT
            raise _create_error(f"{node.op_type} in node {node.name or node.outputs[0].name!r}", hint)


@contextlib.contextmanager
def reject_host_randomness(run_example: Callable[[], list[np.ndarray]]) -> Iterator[None]:
    """Raise InputError if the block drew from `random` or `numpy.random`, and the model's outputs vary between runs.

    A trace records such a value as a constant.
    """
    initial_state = _get_host_random_state()
    yield
    if _get_host_random_state() != initial_state:
        expected = run_example()
        if not all(all(map(are_close, run_example(), expected)) for _ in range(_REPEATED_RUN_COUNT)):
            raise _create_error(f"of Python or NumPy{_locate_host_draw(run_example)}", _NOISE_HINT)


def _get_host_random_state() -> tuple[Any, ...]:
    _, keys, *position = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), *position


def _locate_host_draw(run_example: Callable[[], object]) -> str:
    """Describe the last line of user code that starts before the first draw."""
    initial_state, previous_tracer, location = _get_host_random_state(), sys.gettrace(), ""

    def trace_line(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal location
        if not is_user_code(frame.f_code.co_filename) or _get_host_random_state() != initial_state:
            return None
        location = describe_line(frame.f_code.co_filename, frame.f_lineno) if event == "line" else location
        return trace_line

    sys.settrace(trace_line)
    try:
        run_example()
    finally:
        sys.settrace(previous_tracer)
    return location


def _create_error(operator: str, hint: str) -> InputError:
    return InputError(
        f"The model's outputs depend on the random operator {operator}. They differ on each run, so a graph cannot be "
        f"validated against them. {hint}"
    )


def _find_random_origins(module: fx.GraphModule) -> dict[fx.Node, fx.Node]:
    """Map each node whose value is random to the random node that it derives from."""
    origins, origins_by_storage = dict[fx.Node, fx.Node](), dict[StorageWeakRef | None, fx.Node]()
    for node in module.graph.nodes:
        for source in node.all_input_nodes:  # Another view of a mutated tensor has no edge from the mutation.
            if (storage := _get_storage(source)) and storage in origins_by_storage:
                origins.setdefault(source, origins_by_storage[storage])
        origin = next((origins[source] for source in node.all_input_nodes if source in origins), None)
        if node.op == "get_attr" and isinstance(body := getattr(module, str(node.target), None), fx.GraphModule):
            origin = _find_random_origins(body).get(body.graph.output_node())
        if origin := origin or (node if _is_random(node) else None):
            origins[node] = origin
            origins_by_storage |= dict.fromkeys(map(_get_storage, get_mutated_inputs(node)), origin)
    return origins


def _get_storage(node: fx.Node) -> StorageWeakRef | None:
    value = node.meta.get("val")
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return StorageWeakRef(value.untyped_storage()) if isinstance(value, Tensor) and is_dense else None


def _is_random(node: fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    names = (*_DISABLING_ARGUMENTS, "p") if "dropout" in get_operator_name(node) else _DISABLING_ARGUMENTS
    arguments = _bind_arguments(node)
    return all(arguments.get(name) != 0 for name in names)


def _bind_arguments(node: fx.Node) -> dict[str, Any]:
    parameters = node.target._schema.arguments  # pyright: ignore[reportAttributeAccessIssue, reportFunctionMemberAccess]
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def _is_dropout_active(node: ir.Node) -> bool:
    def is_zero(value: ir.Value | None) -> bool:
        tensor = None if value is None else ir.convenience.get_const_tensor(value)
        return tensor is not None and not tensor.numpy().any()

    ratio, training_mode = (edit.get_optional_input(node, index) for index in (1, 2))
    return training_mode is not None and not is_zero(training_mode) and not is_zero(ratio)
