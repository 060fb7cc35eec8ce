"""Remove no-op masks and NaN guards around a Softmax, since they can prevent attention fusion.

p = Softmax(scores + Where(all true, 0, -inf));  Where(IsNaN(p), 0, p)    ->    Softmax(scores)
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from ...runtime.formats import FP32, MASK_MAGNITUDE
from .. import edit
from ..edit import get_const_array, get_input, match_producer

_SCORE_PRODUCER_OPS = {"MatMul", "Gemm", "Einsum", "Conv"}


def remove_noop_masks(graph: ir.Graph) -> None:
    for softmax in [node for node in graph if node.op_type == "Softmax"]:
        while (add := match_producer(softmax.inputs[0], "Add")) and (scores := _match_zero_add(add)):
            edit.replace_uses(add.outputs[0], scores)
        if (guard := _match_nan_guard(softmax)) and _compute_mask_lower_bound(
            get_input(softmax), {}
        ) >= -FP32.max_value:
            edit.replace_uses(guard.outputs[0], softmax.outputs[0])


def _match_zero_add(add: ir.Node) -> ir.Value | None:
    """If one input of `add` is all zeros, return the other, provided that it already has the output shape."""
    for mask, scores in ((get_input(add, 1), get_input(add, 0)), (get_input(add, 0), get_input(add, 1))):
        same_shape = scores.shape is not None and scores.shape == add.outputs[0].shape
        if same_shape and _infer_uniform_value(mask) == 0 and not add.outputs[0].is_graph_output():
            return scores
    return None


def _infer_uniform_value(value: ir.Value) -> float | None:
    """Return the value that all elements of `value` have for every input shape, or None if it is unknown."""
    value = edit.skip_data_movement(value)
    node = value.producer()
    if node is not None and node.op_type == "ConstantOfShape":
        fill = node.attributes.get_tensor("value")
        return 0 if fill is None else float(fill.numpy().item())
    if (array := get_const_array(value)) is not None:
        return float(array.flat[0]) if array.size and (array == array.flat[0]).all() else None
    if node is None or node.domain != "":
        return None
    if (
        node.op_type == "GreaterOrEqual"
        and _infer_uniform_value(get_input(node, 1)) == 0
        and _is_arange(get_input(node))
    ):
        return 1
    if node.op_type not in ("Where", "Cast", "And", "Not", "Sub", "Mul"):
        return None
    input_values = [_infer_uniform_value(x) for x in edit.list_inputs(node)]
    if node.op_type == "Where":
        return None if input_values[0] is None else input_values[1 if input_values[0] else 2]
    numbers = [number for number in input_values if number is not None and np.isfinite(number)]
    if len(numbers) < len(input_values):
        return None
    if node.op_type == "Cast":
        return numbers[0] if numbers[0] in (0, 1) else None
    if node.op_type == "Sub":
        return 0 if numbers[0] == numbers[1] else None
    if node.op_type == "Mul":
        return 0 if 0 in numbers else None
    return float(all(numbers) if node.op_type == "And" else not numbers[0])


def _is_arange(value: ir.Value) -> bool:
    positions = match_producer(edit.skip_data_movement(value), "Range")
    return positions is not None and [edit.get_const_scalar(positions.inputs[index]) for index in (0, 2)] == [0, 1]


def _match_nan_guard(softmax: ir.Node) -> ir.Node | None:
    weights = softmax.outputs[0]
    for is_nan in (node for node in weights.consumers() if node.op_type == "IsNaN"):
        where = edit.get_sole_consumer(is_nan.outputs[0], "Where")
        if where and where.inputs[2] is weights and not where.outputs[0].is_graph_output():
            return where if where.outputs[0].shape == weights.shape else None
    return None


def _compute_mask_lower_bound(value: ir.Value, bounds: dict[ir.Value, float]) -> float:
    """Return a lower bound on the masks added to the scores `value`; -inf for a graph input or an unknown pattern."""
    if value not in bounds:
        source, node = edit.skip_data_movement(value), edit.skip_data_movement(value).producer()
        if (array := get_const_array(source)) is not None:
            minimum = float(array.min(initial=0))
            bounds[value] = minimum if minimum < -MASK_MAGNITUDE else 0
        elif node is not None and node.op_type in _SCORE_PRODUCER_OPS:
            bounds[value] = 0
        elif node is not None and node.op_type == "Where":
            bounds[value] = min(_compute_mask_lower_bound(x, bounds) for x in edit.list_inputs(node)[1:])
        elif node is not None and node.op_type == "Add":
            bounds[value] = sum(_compute_mask_lower_bound(x, bounds) for x in edit.list_inputs(node))
        elif node is not None and node.op_type == "Mul" and 0 < (edit.get_const_scalar(node.inputs[1]) or 0) <= 1:
            bounds[value] = _compute_mask_lower_bound(get_input(node), bounds)
        else:
            bounds[value] = -np.inf
    return bounds[value]
