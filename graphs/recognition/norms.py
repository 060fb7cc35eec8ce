"""Find decomposed norms: x * rsqrt(mean(x²) + eps), x / sqrt(sum(x²)), and their variants."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from .. import edit

_STATISTIC_OPS = {"ReduceMean", "ReduceSum", "Add", "Clip", "Max", "Sqrt", "Reciprocal", "Pow", "Expand", "Mul", "Div"}


@dataclass
class DecomposedNorm:
    x: ir.Value
    statistics: list[ir.Node]
    """The nodes from the square to the normalization factor or divisor."""
    scaling_node: ir.Node | None
    """The Mul or Div that applies the statistic to `x`."""

    def find_epsilon(self) -> tuple[ir.Node, int, float] | None:
        """Return the node, input index and value of `eps` if this is the scale-invariant x / sqrt(mean(x²) + eps)."""
        op_types = [node.op_type for node in self.statistics[1:]]
        is_division = (
            op_types == ["ReduceMean", "Add", "Sqrt"] and self.scaling_node and self.scaling_node.op_type == "Div"
        )
        is_reciprocal = op_types == ["ReduceMean", "Add", "Sqrt", "Reciprocal"] or (
            op_types == ["ReduceMean", "Add", "Pow"] and edit.get_const_scalar(self.statistics[-1].inputs[1]) == -0.5
        )
        if not (is_division or (is_reciprocal and self.scaling_node and self.scaling_node.op_type == "Mul")):
            return None
        constant_input = edit.find_constant_input(self.statistics[2])
        return (
            (self.statistics[2], constant_input[0], constant_input[1].item())
            if constant_input and constant_input[1].size == 1
            else None
        )


def find_decomposed_norms(graph: ir.Graph) -> list[DecomposedNorm]:
    norms = []
    for node in graph:
        is_square = (node.op_type == "Pow" and edit.get_const_scalar(node.inputs[1]) == 2) or (
            node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
        )
        if not (
            node.op_type == "ReduceL2"
            or (is_square and edit.get_sole_consumer(node.outputs[0], "ReduceMean", "ReduceSum"))
        ):
            continue
        x, chain, scaling_node = edit.get_input(node), [node], None
        while consumer := edit.get_sole_consumer(chain[-1].outputs[0], *_STATISTIC_OPS):
            others = [value for value in edit.list_inputs(consumer) if value is not chain[-1].outputs[0]]
            if any(value.dtype == edit.FLOAT and value.const_value is None for value in others):
                scales_input = others == [x] and (consumer.op_type == "Mul" or consumer.inputs[0] is x)
                scaling_node = consumer if scales_input and consumer.op_type in ("Mul", "Div") else None
                break
            chain.append(consumer)
        norms.append(DecomposedNorm(x, chain, scaling_node))
    return norms
