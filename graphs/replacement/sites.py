"""Find the activations that the replacement rules select."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ...runtime.errors import InputError, create_unknown_name_error
from .. import edit
from ..catalog import CATALOG
from ..edit import get_input
from ..layers import find_weighted_layers
from ..recognition.elementwise import find_activations
from .folding import InputFold, OutputFold, find_input_fold, find_output_fold
from .rules import ReplacementRule

_CHANNELS_FIRST_OPS = {"BatchNormalization", "InstanceNormalization", "GroupNormalization"}


@dataclass(frozen=True, eq=False)
class Site:
    """One activation in one graph, with the neighboring constants that can absorb a scale or a shift."""

    rule: ReplacementRule
    module: str
    input: ir.Value
    output: ir.Value
    nodes: Sequence[ir.Node]
    axis: int
    """The channel axis, counted from the end."""
    channel_count: int
    """1 if all channels share the fitted terms, because the size of `axis` is dynamic."""
    input_fold: InputFold | None
    output_fold: OutputFold | None


def find_sites(graph: ir.Graph, rules: Sequence[ReplacementRule]) -> list[Site]:
    """The last matching rule applies to each activation. Raise InputError if a rule or a pattern matches none."""
    activations = [(x.entry.name, x.module, x.input, x.output, x.nodes) for x in find_activations(graph)]
    activations += [
        ("prelu", edit.get_module_path(node), get_input(node), node.outputs[0], [node])
        for node in graph
        if node.op_type == "PRelu"
    ]
    selected: dict[int, ReplacementRule] = {}
    for rule in rules:
        recognized_name = CATALOG[rule.old].get_activation_name({})
        modules = {index: module for index, (name, module, *_) in enumerate(activations) if name == recognized_name}
        if not modules:
            names = ", ".join(sorted({name for name, *_ in activations})) or "none"
            raise InputError(f"The model has no {rule.old} to replace. Its elementwise activations are: {names}.")
        for pattern in rule.patterns or ("*",):
            if not (indices := [i for i, module in modules.items() if edit.matches_module_pattern(module, pattern)]):
                raise create_unknown_name_error(f"module with {rule.old}", pattern, dict.fromkeys(modules.values()))
            selected |= dict.fromkeys(indices, rule)
    layers, order, sites = find_weighted_layers(graph), {node: index for index, node in enumerate(graph)}, list[Site]()
    replaced_nodes = {node for index in selected for node in activations[index][4]}
    for index, rule in selected.items():
        _, module, x, y, nodes = activations[index]
        axis = _find_channel_axis(x)
        size = edit.get_static_size(x, axis)
        channel_count = 1 if size is None else size
        input_fold = find_input_fold(x, nodes, axis, layers) if size is not None else None
        if input_fold and not replaced_nodes.isdisjoint((input_fold.producer, input_fold.bias_add)):
            input_fold = None
        output_fold = find_output_fold(y, axis, layers) if size is not None else None
        sites.append(Site(rule, module, x, y, nodes, axis, channel_count, input_fold, output_fold))
    return sorted(sites, key=lambda site: order[site.nodes[-1]])


def _find_channel_axis(x: ir.Value) -> int:
    """Return axis 1, counted from the end, if the nearest layer or norm has it as its channel axis. Otherwise -1."""
    rank, values = edit.get_rank(x) or 0, [x]
    for node in filter(None, (value.producer() for value in values)):
        if node.op_type.startswith("Conv") or node.op_type in _CHANNELS_FIRST_OPS:
            return min(1 - rank, -1)
        if node.op_type in ("MatMul", "Gemm", "LayerNormalization", "Transpose"):
            return -1
        values += [value for value in edit.list_inputs(node) if value.dtype == x.dtype and value not in values]
    return -3 if rank == 4 else -1
