"""Weighted layers: convolutions and GEMMs with one constant operand."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..runtime.formats import FLOAT_FORMATS, FP32, QUANTIZED_DTYPES
from . import edit
from .edit import get_const_array, get_input, get_optional_input, match_producer

WEIGHTED_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum")
RECURRENT_OPS = ("LSTM", "GRU", "RNN")
"""Their weights are never quantized, but their MACs are counted."""


@dataclass(frozen=True)
class WeightedLayer:
    node: ir.Node
    weight_index: int

    @property
    def input(self) -> ir.Value:
        return get_input(self.node, 1 - self.weight_index)

    @property
    def weight(self) -> ir.Value:
        return get_input(self.node, self.weight_index)

    @property
    def output(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def expert_gather(self) -> ir.Node | None:
        """In a mixture of experts: the Gather that selects this MatMul's weight matrices."""
        return find_expert_gather(self.node)

    @property
    def is_conv(self) -> bool:
        return self.node.op_type.startswith("Conv")

    @property
    def groups(self) -> int:
        return self.node.attributes.get_int("group", 1)

    @property
    def channel_axis(self) -> int:
        """The channel axis of the input and output tensors."""
        return 1 if self.is_conv else -1

    @property
    def weight_axis(self) -> int:
        """The output-channel axis of the weight: the only axis on which TensorRT accepts per-channel scales."""
        if self.node.op_type == "Conv" or self.node.attributes.get_int("transB", 0):
            return 0
        return -2 if self.weight_index == 0 and not self.is_conv else 1 if self.is_conv else -1

    @property
    def pads(self) -> Sequence[int]:
        return self.node.attributes.get_ints("pads", ())

    @property
    def is_padded(self) -> bool:
        return any(self.pads) or self.node.attributes.get_string("auto_pad", "").startswith("SAME")

    @property
    def is_rewritable(self) -> bool:
        """Whether this is `x @ W + b` or a convolution, with FP32 constants that a pass can rewrite."""
        weight, attributes, bias = get_const_array(self.weight), self.node.attributes, get_optional_input(self.node, 2)
        if weight is None or weight.dtype != np.float32 or self.weight_index != 1 or self.node.op_type == "Einsum":
            return False
        if bias is not None and (bias.const_value is None or len(bias.const_value.shape) > 1):
            return False
        if self.is_conv:
            return self.node.op_type == "Conv" or self.groups == 1
        is_scaled = attributes.get_float("alpha", 1.0) != 1 or attributes.get_float("beta", 1.0) != 1
        return weight.ndim == 2 and not is_scaled and not attributes.get_int("transA", 0)

    @property
    def precision(self) -> str:
        """The name of the compute dtype, or of the weight dtype if the layer has weight-only quantization."""
        data, weights = map(
            find_dequantizer, (self.input, get_input(self.expert_gather) if self.expert_gather else self.weight)
        )
        has_float_input = self.expert_gather or (weights and weights.attributes.get_int("block_size", 0))
        dtypes = {get_input(node).dtype if node else None for node in (weights, weights if has_float_input else data)}
        dtypes = {ir.DataType.INT8} if dtypes == {ir.DataType.INT8, ir.DataType.UINT8} else dtypes
        format_names = [
            name for name, quantized_dtype in QUANTIZED_DTYPES.items() if dtypes == {edit.to_ir_dtype(quantized_dtype)}
        ]
        format_names += [
            name for name, float_format in FLOAT_FORMATS.items() if self.output.dtype == edit.to_ir_dtype(float_format)
        ]
        return format_names[0] if format_names else FP32.name

    def get_weights(self) -> np.ndarray:
        array = get_const_array(get_input(self.expert_gather) if self.expert_gather else self.weight)
        assert array is not None
        return array

    def get_expert_weights(self) -> np.ndarray:
        """Return a GEMM's weights as (experts, outputs, inputs). A dense layer has one expert."""
        weights = np.moveaxis(self.get_weights(), self.weight_axis, -2)
        return weights if weights.ndim == 3 else weights[None]

    def from_expert_weights(self, stack: np.ndarray) -> np.ndarray:
        return np.moveaxis(stack if self.expert_gather else stack[0], -2, self.weight_axis)

    def get_weight_matrix(self) -> np.ndarray:
        """Return the weights as (groups, outputs, inputs × kernel)."""
        weights = np.moveaxis(self.get_weights(), self.weight_axis, 0)
        return weights.reshape(self.groups, len(weights) // self.groups, -1)

    def from_weight_matrix(self, matrix: np.ndarray) -> np.ndarray:
        outputs, _, *kernel = np.moveaxis(self.get_weights(), self.weight_axis, 0).shape
        return np.moveaxis(matrix.reshape(outputs, -1, *kernel), 0, self.weight_axis)

    def expand_to_columns(self, per_channel: np.ndarray) -> np.ndarray:
        """Repeat the `per_channel` input values over the columns of `get_weight_matrix`: (groups, inputs × kernel)."""
        return np.repeat(per_channel, math.prod(self.get_weights().shape[2:])).reshape(self.groups, -1)

    def find_bias_input(self) -> tuple[ir.Node, int] | None:
        """Return the node and input index for the bias: in the layer's node, or in the Add after a MatMul."""
        if self.node.op_type != "MatMul":
            return self.node, 2
        add = edit.get_sole_consumer(self.output, "Add")
        constant_input = edit.find_constant_input(add) if add else None
        return (add, constant_input[0]) if add and constant_input and constant_input[1].ndim == 1 else None

    def get_bias(self) -> np.ndarray:
        bias_input = self.find_bias_input()
        bias = get_const_array(get_optional_input(*bias_input)) if bias_input else None
        return np.zeros(1, np.float32) if bias is None else bias

    def add_bias(self, delta: np.ndarray) -> None:
        if bias_input := self.find_bias_input():
            edit.set_constant(*bias_input, self.get_bias() + delta)
        else:
            edit.append_node(self.output, "Add", delta)

    def scale_outputs(self, factor: np.ndarray | float) -> None:
        """Scale the weights and bias so that the node's output is multiplied by `factor`, a scalar or per channel."""
        weights, factor = self.get_weights(), np.asarray(factor, np.float32)
        edit.set_constant(self.node, 1, weights * reshape_along_axis(factor, self.weight_axis, weights.ndim))
        if (bias := get_const_array(get_optional_input(self.node, 2))) is not None:
            edit.set_constant(self.node, 2, bias * factor)


def reshape_along_axis(vector: np.ndarray, axis: int, rank: int) -> np.ndarray:
    """Shape `vector` to broadcast along `axis` of a tensor of `rank` dimensions."""
    return vector.reshape(-1, *[1] * (rank - 1 - axis % rank))


def find_dequantizer(value: ir.Value) -> ir.Node | None:
    while node := match_producer(value, "Transpose", "Reshape", "Identity"):
        value = get_input(node)
    return match_producer(value, "DequantizeLinear")


def find_expert_gather(matmul: ir.Node) -> ir.Node | None:
    """Return the Gather in `MatMul(x, Gather(constant 3-D weights, 1-D indices))`."""
    weight = matmul.inputs[1] if matmul.op_type == "MatMul" else None
    while cast := match_producer(weight, "Cast"):
        weight = get_input(cast)
    if (gather := match_producer(weight, "Gather")) is None or gather.attributes.get_int("axis", 0):
        return None
    stack = get_input(find_dequantizer(get_input(gather)) or gather).const_value
    return gather if stack is not None and len(stack.shape) == 3 and edit.get_rank(get_input(gather, 1)) == 1 else None


def find_weighted_layers(graph: ir.Graph) -> dict[ir.Node, WeightedLayer]:
    input_dependent = edit.find_input_dependent_values(graph)
    layers = {}
    for node in graph:
        if node.op_type in WEIGHTED_OPS and node.domain == "" and len(node.inputs) > 1:
            first, second = (value in input_dependent for value in node.inputs[:2])
            if first != second:
                layers[node] = WeightedLayer(node, int(first))
            elif first and find_expert_gather(node):
                layers[node] = WeightedLayer(node, 1)
    return layers


def count_macs(node: ir.Node, shapes: list[tuple[int, ...]]) -> int:
    """Return the MACs of a convolution or GEMM. `shapes` are those of its two inputs and its output."""
    a, b, result = shapes
    if node.op_type == "Conv":
        return math.prod(result) * math.prod(b[1:])
    if node.op_type == "ConvTranspose":
        return math.prod(a) * math.prod(b[1:])
    if node.op_type == "Einsum":
        return math.isqrt(math.prod(a) * math.prod(b) * math.prod(result))
    return math.prod(result) * (a[0] if node.attributes.get_int("transA", 0) else a[-1])
