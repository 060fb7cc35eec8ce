"""Translate each distinct block of a model once, and copy the result for its repeats.

Most of torch.onnx.export's time is spent decomposing and translating nodes, and a transformer has the same nodes in
every layer. `collapse_repeats` removes the repeats and marks the first block's boundary with taps (identity operators):

    block 0:  tap(input) -> nodes -> tap(output)
    block 1:  tap(block 0's output, block 1's inputs...)        a placeholder with the output's shape

After translation, `expand_repeats` replaces each placeholder with a copy of the ONNX nodes between block 0's taps.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from copy import copy as copy_of
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from ...graphs import edit
from .source_location import strip_adapter_prefix

_DOMAIN = "actforge.capture"
_MIN_BLOCK_NODES = 6
"""A smaller block takes less time to translate than its taps."""
_BLOCK_PATH = re.compile(r"(?:[^.]+\.)*?\d+(?=\.|$)")


@torch.library.custom_op("actforge::tap", mutates_args=())
def _tap(like: Tensor, others: list[Tensor], tag: int) -> Tensor:
    return like.clone()


@_tap.register_fake
def _(like: Tensor, others: list[Tensor], tag: int) -> Tensor:
    return torch.empty_like(like)


def _translate_tap(like: Any, others: Any, tag: int) -> Any:
    result: Any = opset18.Concat(like, *others, axis=tag)
    result.producer().domain, result.producer().op_type = _DOMAIN, "Tap"
    return result


TRANSLATIONS: dict[Any, Callable[..., Any]] = {torch.ops.actforge.tap.default: _translate_tap}


@dataclass
class _Block:
    path: str
    nodes: list[fx.Node]
    inputs: list[fx.Node] = field(default_factory=list)
    """External tensors. External sizes are identical in each repeat, so they are shared."""
    outputs: list[fx.Node] = field(default_factory=list)


@dataclass
class BlockGroup:
    """Structurally identical blocks, identified by the tags of their taps."""

    path: str
    inputs: list[int]
    outputs: list[int]
    repeats: list[tuple[str, list[int]]]


def collapse_repeats(program: torch.export.ExportedProgram) -> list[BlockGroup]:
    """Edit `program` in place. It no longer computes the model afterwards."""
    graph = program.graph
    blocks = [_Block(path, list(nodes)) for path, nodes in itertools.groupby(list(graph.nodes), _get_block_path)]
    if not _are_mutations_local(blocks):
        return []
    groups: dict[str, list[_Block]] = {}
    for block in blocks:
        if block.path and len(block.nodes) >= _MIN_BLOCK_NODES and (signature := _compute_signature(block)):
            groups.setdefault(signature, []).append(block)
    tags, replacements = itertools.count(), dict[fx.Node, fx.Node]()

    def insert_tap(before: fx.Node, like: fx.Node, others: list[fx.Node]) -> tuple[fx.Node, int]:
        tag = next(tags)
        with graph.inserting_before(before):
            node = graph.call_function(torch.ops.actforge.tap.default, (like, others, tag))
        node.meta["val"] = like.meta["val"]
        return node, tag

    block_groups = []
    for first, *repeats in (group for group in groups.values() if len(group) > 1):
        block_group, tapped = BlockGroup(first.path, [], [], []), []
        for source in (replacements.get(node, node) for node in first.inputs):
            node, tag = insert_tap(first.nodes[0], source, [])
            source.replace_all_uses_with(node, lambda user, block_nodes=set(first.nodes): user in block_nodes)
            block_group.inputs.append(tag)
        end = first.nodes[-1].next
        for output in first.outputs:
            replacements[output], tag = insert_tap(end, output, [])
            block_nodes = {*first.nodes, replacements[output]}
            output.replace_all_uses_with(
                replacements[output], lambda user, block_nodes=block_nodes: user not in block_nodes
            )
            block_group.outputs.append(tag)
            tapped.append(replacements[output])
        for block in repeats:
            inputs, placeholders = [replacements.get(node, node) for node in block.inputs], []
            for like, output in zip(tapped, block.outputs, strict=True):
                replacements[output], tag = insert_tap(block.nodes[0], like, inputs)
                output.replace_all_uses_with(replacements[output])
                placeholders.append(tag)
            for node in reversed(block.nodes):
                graph.erase_node(node)
            block_group.repeats.append((block.path, placeholders))
        block_groups.append(block_group)
    program.graph_module.recompile()
    return block_groups


def expand_repeats(graph: ir.Graph, block_groups: list[BlockGroup]) -> None:
    taps = {node.attributes.get_int("axis"): node for node in graph if node.domain == _DOMAIN}
    for block_group in block_groups:
        # A tap is missing where translation found its value unused.
        entries = {index: taps[tag].outputs[0] for index, tag in enumerate(block_group.inputs) if tag in taps}
        exits = {index: edit.get_input(taps[tag]) for index, tag in enumerate(block_group.outputs) if tag in taps}
        body = _find_nodes_between(graph, set(entries.values()), list(exits.values()))
        for path, tags in block_group.repeats:
            if placeholders := {index: taps.pop(tag) for index, tag in enumerate(tags) if tag in taps}:
                anchor = next(iter(placeholders.values()))
                values = {value: edit.get_input(anchor, 1 + index) for index, value in entries.items()}
                graph.insert_before(anchor, [_copy_node(node, values, block_group.path, path) for node in body])
                for index, placeholder in placeholders.items():
                    placeholder.replace_input_with(0, values.get(exits[index], exits[index]))
    for node in graph:
        if node.domain == _DOMAIN:
            node.domain, node.op_type = "", "Identity"
            node.resize_inputs(1)
            node.attributes.clear()
    graph.opset_imports.pop(_DOMAIN, None)
    graph.sort()


def _get_block_path(node: fx.Node) -> str:
    """The module path up to its first index, such as `model.layers.3`; empty outside any such module."""
    stack = node.meta.get("nn_module_stack") if node.op == "call_function" else None
    path_match = _BLOCK_PATH.match(strip_adapter_prefix(next(reversed(stack.values()))[0])) if stack else None
    return path_match[0] if path_match else ""


def _describe_value(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype}{list(value.shape)}{value.stride()}"
    return str([_describe_value(item) for item in value]) if isinstance(value, tuple | list) else str(value)


def _compute_signature(block: _Block) -> str | None:
    """Populate the block's inputs and outputs, and return a string that is equal for equivalent blocks."""
    node_indices, lines = {node: index for index, node in enumerate(block.nodes)}, []

    def format_operand(node: fx.Node) -> str:
        if node in node_indices:
            return f"%{node_indices[node]}"
        if not isinstance(node.meta.get("val"), Tensor):
            return f"shared {node.name}"
        if node not in block.inputs:
            block.inputs.append(node)
        return f"input {block.inputs.index(node)} {_describe_value(node.meta['val'])}"

    for node in block.nodes:
        is_block_output = any(user not in node_indices for user in node.users)
        if is_block_output:
            block.outputs.append(node)
        if node.meta.get("unbacked_bindings") or any(source.op == "get_attr" for source in node.all_input_nodes):
            return None
        relative_path = strip_adapter_prefix(next(reversed(node.meta["nn_module_stack"].values()))[0]).removeprefix(
            block.path
        )
        lines.append(
            f"{relative_path} {node.target} {fx.map_arg((node.args, node.kwargs), format_operand)!r} {is_block_output}"
        )
    has_tensor_outputs = block.outputs and all(isinstance(node.meta.get("val"), Tensor) for node in block.outputs)
    return (
        "\n".join(lines)
        if has_tensor_outputs and not any(user.op == "output" for n in block.outputs for user in n.users)
        else None
    )


def _are_mutations_local(blocks: list[_Block]) -> bool:
    """Whether each mutated tensor was allocated in the mutating block. A tap would hide any other mutation."""
    allocating_block: dict[StorageWeakRef, int] = {}
    for index, block in enumerate(blocks):
        for node in block.nodes:
            if isinstance(value := node.meta.get("val"), Tensor):
                allocating_block.setdefault(
                    StorageWeakRef(value.untyped_storage()), -1 if node.op == "placeholder" else index
                )
            for mutated in get_mutated_inputs(node):
                if allocating_block.get(StorageWeakRef(mutated.meta["val"].untyped_storage())) != index:
                    return False
    return True


def get_mutated_inputs(node: fx.Node) -> list[fx.Node]:
    schema = getattr(node.target, "_schema", None)
    if schema is None or not schema.is_mutable:
        return []
    arguments = dict(zip((argument.name for argument in schema.arguments), node.args, strict=False)) | dict(node.kwargs)
    mutated_inputs: list[fx.Node] = []
    for argument in schema.arguments:
        if argument.alias_info and argument.alias_info.is_write:
            fx.map_arg(arguments.get(argument.name), mutated_inputs.append)  # pyright: ignore[reportArgumentType]
    return mutated_inputs


def _find_nodes_between(graph: ir.Graph, entries: set[ir.Value], exits: list[ir.Value]) -> list[ir.Node]:
    """The nodes on a path from `entries` to `exits`, in graph order."""
    ancestors, pending = set[ir.Node](), list(exits)
    for value in pending:
        node = value.producer()
        if node is not None and node.domain != _DOMAIN and node not in ancestors:
            ancestors.add(node)
            pending += edit.list_inputs(node)
    reachable, body = set(entries), []
    for node in graph:
        if node in ancestors and not reachable.isdisjoint(node.inputs):
            reachable.update(node.outputs)
            body.append(node)
    return body


def _copy_node(node: ir.Node, values: dict[ir.Value, ir.Value], old_path: str, new_path: str) -> ir.Node:
    inputs = [None if value is None else values.get(value, value) for value in node.inputs]
    module = edit.get_module_path(node)
    metadata = {edit.MODULE_KEY: new_path + module.removeprefix(old_path) if module.startswith(old_path) else new_path}
    copy = ir.Node(
        node.domain,
        node.op_type,
        inputs,
        node.attributes.values(),
        num_outputs=len(node.outputs),
        metadata_props=metadata,
    )
    for old, new in zip(node.outputs, copy.outputs, strict=True):
        new.type, new.shape = copy_of(old.type), None if old.shape is None else old.shape.copy()
        values[old] = new
    return copy
