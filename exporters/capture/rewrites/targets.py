"""Replace a captured program's operators with equivalents that the exporter translates better or faster."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

aten = torch.ops.aten
_FUNCTIONAL_VARIANTS: dict[Any, Any] = {
    aten.add_.Tensor: aten.add.Tensor,
    **{getattr(aten, f"{x}_").default: getattr(aten, x).default for x in ("relu", "silu", "hardswish", "hardtanh")},
}
_ALLOCATING_OPS = {aten.conv2d.default, aten.linear.default, aten.batch_norm.default, *_FUNCTIONAL_VARIANTS.values()}


def replace_targets(graph: Graph) -> None:
    """After this a typical CNN needs no decomposition, which avoids a second trace."""
    for node in list(graph.nodes):
        if node.target is aten._assert_tensor_metadata.default:
            graph.erase_node(node)
        elif node.target in (aten.clamp.default, aten.clamp_.default) and node.meta["val"].is_floating_point():
            # Type promotion fails on clamp(x, 0, 1.5), whose limits differ in type.
            node.args = tuple(float(item) if isinstance(item, int) else item for item in node.args)
            node.kwargs = {key: float(item) if isinstance(item, int) else item for key, item in node.kwargs.items()}
        elif node.target in (aten.rrelu.default, aten.rrelu_.default):
            _to_leaky_relu(node)
        elif node.target in _FUNCTIONAL_VARIANTS and _is_mutation_unobservable(node):
            node.target = _FUNCTIONAL_VARIANTS[node.target]
        elif node.target is aten.adaptive_avg_pool2d.default and node.args[1] == [1, 1]:
            node.target, node.args = aten.mean.dim, (node.args[0], [-1, -2], True)
    for node in graph.find_nodes(op="call_function", target=aten.batch_norm.default):
        _to_inference_norm(node)
    assert graph.owning_module is not None
    graph.owning_module.recompile()


def _to_leaky_relu(node: Node) -> None:
    arguments: Any = dict(zip(("self", "lower", "upper", "training"), node.args, strict=False)) | dict(node.kwargs)
    if not arguments.get("training"):
        node.target = aten.leaky_relu.default if node.target is aten.rrelu.default else aten.leaky_relu_.default
        node.args, node.kwargs = (
            (arguments["self"], (arguments.get("lower", 1 / 8) + arguments.get("upper", 1 / 3)) / 2),
            {},
        )


def _is_mutation_unobservable(node: Node) -> bool:
    """Whether no other node can observe the tensor that `node` mutates."""
    mutated = node.args[0]
    is_sole_consumer = isinstance(mutated, Node) and mutated.target in _ALLOCATING_OPS and len(mutated.users) == 1
    return is_sole_consumer and all(
        getattr(x.meta["val"], "dtype", None) == torch.float32 for x in node.all_input_nodes
    )


def _to_inference_norm(node: Node) -> None:
    x, weight, bias, mean, variance, training, momentum, epsilon = node.args[:8]
    if training or not isinstance(mean, Node):
        return
    with node.graph.inserting_before(node):
        target = aten._native_batch_norm_legit_no_training.default
        norm = node.graph.call_function(target, (x, weight, bias, mean, variance, momentum, epsilon))
    norm.meta = node.meta | {"val": (node.meta["val"], mean.meta["val"], mean.meta["val"])}
    node.target, node.args = operator.getitem, (norm, 0)
