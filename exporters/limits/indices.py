"""Find the integer inputs that index a table, and the ids that the model accepts.

ONNX's Gather reads a negative index from the end, and TensorRT's returns zeros past the end.
PyTorch's embedding raises.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from ...graphs import edit
from ...runtime.bundle.input_limits import IndexRange
from ...runtime.errors import InputError
from ...runtime.shapes import Feed


def find_index_ranges(graph: ir.Graph, feed: Feed, run: Callable[[Feed], object]) -> list[IndexRange]:
    """`run` is the reference, and determines whether negative ids are valid: tensor indexing allows them, embeddings do
    not.
    """
    ranges = dict[tuple[str, int | None], IndexRange]()
    for node in graph:
        table = edit.get_optional_input(node, 0)
        if node.op_type not in ("Gather", "GatherND") or table is None or table.const_value is None:
            continue
        size, indices = table.const_value.shape[node.attributes.get_int("axis", 0)], edit.get_input(node, 1)
        if node.op_type == "GatherND" and (indices.shape is None or indices.shape[-1] != 1):
            continue
        for name, column, offset in _trace_to_input(indices):
            assert isinstance(size, int)
            index_range = IndexRange(input=name, column=column, low=-size - offset, high=size - 1 - offset)
            if _is_rejected(feed, index_range, -1 - offset, run):
                index_range.low = -offset
            merged = ranges.setdefault((name, column), index_range)
            merged.low, merged.high = max(merged.low, index_range.low), min(merged.high, index_range.high)
    return list(ranges.values())


def _trace_to_input(value: ir.Value) -> Iterator[tuple[str, int | None, int]]:
    """Yield the input's name, its column and the constant offset, if `value` contains all of those elements."""
    offset, column = 0, None
    while (node := value.producer()) is not None and value.dtype is not None and value.dtype.is_integer():
        source, scalar = (
            edit.get_input(node) if node.inputs else value,
            edit.get_const_scalar(edit.get_optional_input(node, 1)),
        )
        if node.op_type in ("Add", "Sub") and scalar is not None:
            offset += int(scalar) * (1 if node.op_type == "Add" else -1)
        elif node.op_type == "Gather" and scalar is not None and _is_last_axis_of_input(node, source):
            assert source.shape is not None
            column = int(scalar) % int(source.shape[-1])  # pyright: ignore[reportArgumentType]
        elif node.op_type not in (*edit.RESHAPE_OPS, "Cast", "Transpose", "Expand"):
            return
        value = source
    if value.is_graph_input() and value.dtype is not None and value.dtype.is_integer():
        yield edit.get_name(value), column, offset


def _is_last_axis_of_input(node: ir.Node, source: ir.Value) -> bool:
    rank = edit.get_rank(source) or 0
    is_static = source.is_graph_input() and rank > 1 and isinstance(source.shape and source.shape[-1], int)
    return is_static and node.attributes.get_int("axis", 0) % rank == rank - 1


def _is_rejected(feed: Feed, index_range: IndexRange, index: int, run: Callable[[Feed], object]) -> bool:
    x = np.array(feed[index_range.input])
    if index < np.iinfo(x.dtype).min:
        return True
    x[... if index_range.column is None else (..., index_range.column)] = index
    try:
        run(feed | {index_range.input: x})
    except InputError:
        return True
    return False
