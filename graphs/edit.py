"""Utilities for inspecting and editing an onnx-ir graph."""

from __future__ import annotations

import fnmatch
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ..runtime.bundle.onnx_io import ArrayTensor
from ..runtime.formats import FloatFormat, QuantizedDType

FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16
MODULE_KEY = "actforge.module"
CONTRIB_DOMAIN = "com.microsoft"
UNNAMED_PREFIX = "_unnamed_"
RESHAPE_OPS = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"})
DATA_MOVEMENT_OPS = RESHAPE_OPS | {
    "Transpose",
    "Expand",
    "Tile",
    "Slice",
    "Split",
    "Gather",
    "GatherElements",
    "GatherND",
}
"""Operators whose output only rearranges or selects elements of their first input."""
POINTWISE_OPS = frozenset(
    {
        *("Abs", "Add", "Cast", "Celu", "Clip", "DequantizeLinear", "Div", "Elu", "Erf", "Exp", "Gelu", "Greater"),
        *("HardSigmoid", "HardSwish", "Identity", "LeakyRelu", "Less", "Log", "Max", "Min", "Mish", "Mul", "Neg"),
        *("Pow", "PRelu", "QuantizeLinear", "Reciprocal", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Sqrt"),
        *("LessOrEqual", "Sin", "Sub", "Tanh", "Where"),
    }
)
"""Operators that compute each output element from the input elements at the same index."""
COMPARISON_OPS = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"})
_name_counter = itertools.count()


class Tape(ir.tape.Tape):
    """Inserts nodes next to `anchor`, in its module: `op.Mul(x, 0.5)`. Numbers and arrays become constants."""

    def __init__(self, anchor: ir.Node, after: bool = False) -> None:
        super().__init__()
        assert anchor.graph is not None
        self._graph, self._anchor, self._after = anchor.graph, anchor, after

    def add_constant(self, data: Any) -> ir.Value:
        return data if isinstance(data, ir.Value) else add_initializer(self._graph, data)

    def add_contrib_node(self, op_type: str, inputs: Sequence[ir.Value | None], **attributes: Any) -> ir.Value:
        """Add an ONNX Runtime contrib operator whose output has the dtype of its first input."""
        metadata = {MODULE_KEY: get_module_path(self._anchor)}
        result = self.op(op_type, inputs, attributes, domain=CONTRIB_DOMAIN, metadata_props=metadata)
        self._graph.insert_before(self._anchor, self.nodes[-1])
        result.dtype = get_input(self.nodes[-1]).dtype or FLOAT
        return result

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        return functools.partial(self._add_node, op_type)

    def _add_node(
        self, op_type: str, x: ir.Value, *other_inputs: Any, dtype: ir.DataType | None = None, **attributes: Any
    ) -> ir.Value:
        inputs, metadata = [x, *map(self.add_constant, other_inputs)], {MODULE_KEY: get_module_path(self._anchor)}
        result, node = self.op(op_type, inputs, attributes, metadata_props=metadata), self.nodes[-1]
        if self._after:
            self._graph.insert_after(self._anchor, node)
            self._anchor = node
        else:
            self._graph.insert_before(self._anchor, node)
        if dtype is None and (op_type in COMPARISON_OPS or op_type == "Where"):
            dtype = inputs[-1].dtype if op_type == "Where" else ir.DataType.BOOL
        result.dtype = dtype or (attributes["to"] if op_type == "Cast" else x.dtype) or FLOAT
        if x.shape is not None and not op_type.startswith("Reduce") and op_type not in DATA_MOVEMENT_OPS:
            result.shape = x.shape.copy()
        return result


def to_ir_dtype(number_format: FloatFormat | QuantizedDType) -> ir.DataType:
    return ir.DataType.from_numpy(np.dtype(number_format.dtype))


def add_initializer(graph: ir.Graph, data: Any) -> ir.Value:
    """Add an initializer. Python numbers and float64 become FP32."""
    array = np.asarray(data)
    if array.dtype == np.float64 or isinstance(data, int):
        array = array.astype(np.float32)
    tensor = ArrayTensor(array)
    value = ir.val(f"{UNNAMED_PREFIX}{next(_name_counter)}", tensor.dtype, array.shape, const_value=tensor)
    graph.register_initializer(value)
    return value


def set_constant(node: ir.Node, index: int, data: Any) -> None:
    """Set input `index` of `node` to a new initializer. The old one is removed unless it has other uses."""
    assert node.graph is not None
    if index >= len(node.inputs):
        node.resize_inputs(index + 1)
    old, new = node.inputs[index], add_initializer(node.graph, data)
    node.replace_input_with(index, new)
    if old is not None and old.is_initializer() and not old.uses() and not old.is_graph_output():
        assert old.graph is not None
        del old.graph.initializers[get_name(old)]
        new.name = old.name


def get_const_array(value: ir.Value | None) -> np.ndarray | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def get_const_scalar(value: ir.Value | None) -> float | None:
    if value is None or value.const_value is None or value.const_value.size != 1:
        return None
    return float(value.const_value.numpy().item())


def get_input(node: ir.Node, index: int = 0) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def get_optional_input(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def list_inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def get_other_input(node: ir.Node, value: ir.Value) -> ir.Value:
    return get_input(node, 1 if node.inputs[0] is value else 0)


def find_constant_input(node: ir.Node) -> tuple[int, np.ndarray] | None:
    """Return the index and value of a binary node's constant input, if it has one."""
    for index in (1, 0):
        if (array := get_const_array(get_optional_input(node, index))) is not None:
            return index, array
    return None


def get_name(item: ir.Value | ir.Node) -> str:
    assert item.name is not None
    return item.name


def get_rank(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def get_static_size(value: ir.Value, axis: int) -> int | None:
    """Return None if the size of `axis`, which is counted from the end, is dynamic or unknown."""
    size = value.shape[axis] if value.shape is not None and len(value.shape) >= -axis else None
    return size if isinstance(size, int) else None


def match_producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in op_types and node.domain == "" else None


def skip_data_movement(value: ir.Value) -> ir.Value:
    """Follow the first inputs of data-movement nodes upstream from `value`, and return the original tensor."""
    while node := match_producer(value, *DATA_MOVEMENT_OPS):
        value = get_input(node)
    return value


def list_data_consumers(value: ir.Value) -> list[ir.Node]:
    """Return the consumers of `value`, excluding Shape and Size nodes."""
    return [node for node in value.consumers() if node.op_type not in ("Shape", "Size")]


def get_sole_consumer(value: ir.Value, *op_types: str) -> ir.Node | None:
    nodes = list_data_consumers(value)
    if len(nodes) != 1 or value.is_graph_output() or (op_types and nodes[0].op_type not in op_types):
        return None
    return nodes[0]


def replace_uses(old: ir.Value, new: ir.Value, exclude: Iterable[ir.Node | None] = ()) -> None:
    """Replace all uses of `old` with `new`, except in the nodes in `exclude`. A graph output keeps its name."""
    excluded = set(exclude)
    for node, index in tuple(old.uses()):
        if node not in excluded:
            node.replace_input_with(index, new)
    if old.is_graph_output():
        assert old.graph is not None
        outputs = old.graph.outputs
        for index in [index for index, output in enumerate(outputs) if output is old]:
            outputs[index] = new
        name, old.name = old.name, f"{UNNAMED_PREFIX}{next(_name_counter)}"
        new.name, new.shape = name, old.shape


def append_node(value: ir.Value, op_type: str, *other_inputs: Any, **attributes: Any) -> ir.Value:
    """Insert an `op_type` node between `value` and all its consumers."""
    producer = value.producer()
    assert value.graph is not None
    op = Tape(value.graph[0]) if producer is None else Tape(producer, after=True)
    result = getattr(op, op_type)(value, *other_inputs, **attributes)
    replace_uses(value, result, exclude=[result.producer()])
    return result


def get_module_path(node: ir.Node) -> str:
    """Return the path of the PyTorch module that produced `node`; empty for the root module."""
    return node.metadata_props.get(MODULE_KEY, "")


def matches_module_pattern(path: str, pattern: str) -> bool:
    """A pattern has shell wildcards, and also matches the submodules of a module that it matches."""
    return path == pattern or fnmatch.fnmatchcase(path, pattern) or fnmatch.fnmatchcase(path, pattern + ".*")


def find_common_module(nodes: Iterable[ir.Node]) -> str:
    columns = zip(*(get_module_path(node).split(".") for node in nodes), strict=False)
    return ".".join(column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns))


def get_node_label(node: ir.Node) -> str:
    return get_module_path(node) or f"({node.op_type})"


def find_input_dependent_values(graph: ir.Graph) -> set[ir.Value]:
    """Return the values that depend on the graph's inputs."""
    dependents = set(graph.inputs)
    for node in graph:
        if not dependents.isdisjoint(node.inputs) or has_subgraph(node):
            dependents.update(node.outputs)
    return dependents


def has_subgraph(node: ir.Node) -> bool:
    return any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())


def list_subgraph_nodes(node: ir.Node) -> list[ir.Node]:
    graphs = [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]
    return [inner for graph in graphs for inner in graph.all_nodes()]
