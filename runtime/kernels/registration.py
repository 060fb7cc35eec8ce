"""Register compiled kernels with standard TensorRT as ahead-of-time plugins, whose engines run without Python."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

NAMESPACE = "actforge"
"""Both the TensorRT namespace of plugins and the ONNX domain of their nodes."""


@dataclass(frozen=True)
class Plugin:
    name: str
    entry: str
    ptx: str
    threads: int
    shared_bytes: int
    block: int
    """The number of output elements that one thread block computes."""
    inputs: int
    packed: bool
    int8: bool

    def compute_launch_arguments(self, count: Any) -> tuple[Any, list[Any]]:
        """Return the grid size and scalar arguments for `count` output elements: an int or a TensorRT expression."""
        full_blocks = count // self.block
        return (count + (self.block - 1)) // self.block, [full_blocks, count - full_blocks * self.block]


def register_plugin(trt: Any, trtp: Any, plugin: Plugin) -> None:
    """`trt` is the module `tensorrt`, and `trtp` is `tensorrt.plugin`. A name is registered once."""
    if hasattr(getattr(trtp.op, NAMESPACE, None), plugin.name):
        return

    def describe_output(x: Any, *_: Any) -> Any:
        *outer, last = x.shape_expr
        shape = (*outer, last // 2 if plugin.packed else last)
        return trtp.from_shape_expr(shape, dtype=trt.int8 if plugin.int8 else x.dtype)

    def get_aot_kernel(*arguments: Any) -> Any:
        outputs, _tactic = arguments[-2:]
        grid, scalars = plugin.compute_launch_arguments(outputs[0].shape_expr.numel())
        launch = trtp.KernelLaunchParams(grid_x=grid, block_x=plugin.threads, shared_mem=plugin.shared_bytes)
        return plugin.entry, plugin.ptx, launch, trtp.SymIntExprs.from_tuple(tuple(map(trtp.SymInt32, scalars)))

    # TensorRT infers the number of inputs from these functions' signatures.
    tensors = {f"input{index}": trtp.TensorDesc for index in range(plugin.inputs)}
    arguments = tensors | {"outputs": tuple[trtp.TensorDesc], "tactic": int}
    result = tuple[str, str, trtp.KernelLaunchParams, trtp.SymExprs]
    trtp.register(f"{NAMESPACE}::{plugin.name}")(_set_signature(describe_output, tensors, trtp.TensorDesc))
    trtp.aot_impl(f"{NAMESPACE}::{plugin.name}")(_set_signature(get_aot_kernel, arguments, result))


def _set_signature(function: Callable[..., Any], arguments: dict[str, Any], result: Any) -> Callable[..., Any]:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind, annotation=annotation) for name, annotation in arguments.items()]
    vars(function)["__signature__"] = inspect.Signature(parameters, return_annotation=result)
    return function
