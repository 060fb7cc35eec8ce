"""Read the kernels of ONNX Runtime's optimized graph from its profiler, and attribute each to a node of the model."""

from __future__ import annotations

import collections
import json
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ..engine.performance import ModuleLatency, SessionProfile
from .creation import CPU_PROVIDER

_KERNEL_SUFFIX = "_kernel_time"
_WEIGHTED_KERNEL = re.compile("Conv|Gemm|MatMul")
_MAX_FUSED_DEPTH = 4
"""A convolution's kernel is named after the last node fused into it: at most a Mul, an Add and an activation later."""


@dataclass(frozen=True)
class ProfiledKernel:
    operator: str
    node: ir.Node
    microseconds: float
    """The median over the profiled runs except the first, which allocates memory."""
    is_float_on_cpu: bool


def read_kernels(session: Any, graph: ir.Graph) -> list[ProfiledKernel]:
    """End profiling of `session`, which has run `graph`, and return its kernels.

    A kernel that an optimizer added is attributed to the preceding kernel's node.
    """
    events = collections.defaultdict[str, list[Any]](list)
    for event in json.loads(Path(session.end_profiling()).read_bytes()):
        if event["cat"] == "Node" and event["name"].endswith(_KERNEL_SUFFIX):
            events[event["name"].removesuffix(_KERNEL_SUFFIX)].append(event)
    nodes = {str(item.name): node for node in graph for item in (node, *node.outputs)}
    kernels, node = list[ProfiledKernel](), graph[0]
    for name, runs in events.items():
        details = runs[0]["args"]
        node = _find_node(name, nodes) or node
        if _WEIGHTED_KERNEL.search(details["op_name"]):
            node = _find_weighted_producer(node)
        is_float = any("float" in dtype for output in details.get("output_type_shape", ()) for dtype in output)
        is_float_on_cpu = is_float and details["provider"] == CPU_PROVIDER
        kernels.append(
            ProfiledKernel(
                details["op_name"], node, statistics.median(run["dur"] for run in runs[1:] or runs), is_float_on_cpu
            )
        )
    return kernels


def summarize_kernels(kernels: Sequence[ProfiledKernel], on_cuda: bool) -> SessionProfile:
    by_module = collections.defaultdict[str, list[ProfiledKernel]](list)
    for kernel in kernels:
        by_module[_get_module(kernel.node)].append(kernel)
    modules = [
        ModuleLatency(
            module=module,
            operators=list(dict.fromkeys(kernel.operator for kernel in group)),
            microseconds=sum(kernel.microseconds for kernel in group),
        )
        for module, group in by_module.items()
    ]
    return SessionProfile(
        modules=sorted(modules, key=lambda item: -item.microseconds),
        unfused_layers=list(dict.fromkeys(_get_module(x.node) for x in kernels if _is_weight_dequantization(x))),
        cpu_fallback_nodes=list(dict.fromkeys(str(x.node.name) for x in kernels if on_cuda and x.is_float_on_cpu)),
    )


def _find_node(kernel_name: str, nodes: dict[str, ir.Node]) -> ir.Node | None:
    """Optimizers add prefixes and suffixes to the name of a node or of its output."""
    boundaries = [match.start() for match in re.finditer(r"[_/ ]|$", kernel_name)]
    starts = [0, *(index + 1 for index in boundaries[:2])]
    candidates = (kernel_name[start:end] for start in starts for end in reversed(boundaries))
    return next((nodes[name] for name in candidates if name in nodes), None)


def _find_weighted_producer(node: ir.Node) -> ir.Node:
    frontier = [node]
    for _ in range(_MAX_FUSED_DEPTH):
        if weighted := [candidate for candidate in frontier if _WEIGHTED_KERNEL.search(candidate.op_type)]:
            return weighted[0]
        frontier = [producer for candidate in frontier for producer in candidate.predecessors()]
    return node


def _is_weight_dequantization(kernel: ProfiledKernel) -> bool:
    """A fused layer reads its quantized weights directly, so no such kernel remains in the optimized graph."""
    node = kernel.node
    weights = node.inputs[0] if node.inputs else None
    is_constant = weights is not None and weights.const_value is not None
    return is_constant and kernel.operator == node.op_type in ("DequantizeLinear", "GatherBlockQuantized")


def _get_module(node: ir.Node) -> str:
    """Nodes are named `module/Operator_3`."""
    return str(node.name).rpartition("/")[0]
