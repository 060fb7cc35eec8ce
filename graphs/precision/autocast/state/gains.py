"""Estimate by how much each tensor's magnitude depends on the magnitude of each state input.

next = 0.9 * state + tanh(state @ w)    ->    |next| <= 0.9 * |state| + constant: gain 0.9, additive
next = state + gate * (x - state)       ->    |next| <= max(|state|, |x|): gain 1, not additive
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from .... import edit
from ....edit import get_input, get_name, match_producer
from ....layers import RECURRENT_OPS, WeightedLayer, find_weighted_layers
from ...measurements import TensorRange
from ..limits import compute_range

SATURATING_OPS = frozenset({"Tanh", "Sigmoid", "HardSigmoid", "Softsign", "Erf"})
PERIODIC_OPS = frozenset({"Sin", "Cos"})
_SCALE_INVARIANT_OPS = frozenset(
    {
        *("Softmax", "LayerNormalization", "RMSNormalization", "InstanceNormalization", "GroupNormalization"),
        *("LpNormalization", "Sign", "ArgMax", "ArgMin", "Shape", "Size"),
    }
)
_NON_EXPANSIVE_OPS = edit.DATA_MOVEMENT_OPS | {
    *("Concat", "Where", "Max", "Min", "Clip", "Pad", "Cast", "Relu", "Abs", "Neg", "ScatterND", "ScatterElements"),
    *("ReduceMean", "ReduceMax", "ReduceMin", "MaxPool", "AveragePool"),
}
"""No output value has a larger magnitude than the largest input value."""
_MIN_SATURATION = 0.9
"""From this fraction of a function's bound, the rest of its range is inside the margin of a calibrated scale."""
_MAX_EIGENVALUE_SIZE = 1024
"""The eigenvalues of a square matrix of this size take about a second."""
_LSTM_CELL_INPUT, _LSTM_CELL_OUTPUT = 6, 2
"""The indices of `initial_c` and `Y_c`."""


class Gain(NamedTuple):
    """Each array has one element for each state input."""

    factors: np.ndarray
    is_additive: np.ndarray
    """Whether something is added to the state, so that a factor of 1 lets it grow."""


class GainAnalysis:
    def __init__(self, graph: ir.Graph, states: Sequence[ir.Value], ranges: Mapping[str, TensorRange]) -> None:
        self._ranges, self._layers = ranges, find_weighted_layers(graph)
        self._zero = Gain(np.zeros(len(states)), np.zeros(len(states), bool))
        self._gains = {
            state: Gain(row, self._zero.is_additive) for state, row in zip(states, np.eye(len(states)), strict=True)
        }
        for node in graph:
            for output in node.outputs:
                if operands := [x for x in self.list_data_operands(node, output) if x in self._gains]:
                    self._gains[output] = self._compute_gain(node, operands)

    def get_gain(self, value: ir.Value) -> Gain:
        return self._gains.get(value, self._zero)

    def list_data_operands(self, node: ir.Node, output: ir.Value) -> list[ir.Value]:
        """The operands whose magnitude propagates to `output`. A bounded output has none."""
        if node.op_type in RECURRENT_OPS:
            cell = edit.get_optional_input(node, _LSTM_CELL_INPUT)
            return [cell] if cell is not None and output.index() == _LSTM_CELL_OUTPUT else []
        is_bounded = node.op_type in SATURATING_OPS or node.op_type in PERIODIC_OPS
        if is_bounded or self.has_calibrated_range(node) or output.dtype == ir.DataType.BOOL:
            return []
        if node.op_type in edit.DATA_MOVEMENT_OPS:
            return [get_input(node)]
        operands = [x for consumer in (node, *edit.list_subgraph_nodes(node)) for x in edit.list_inputs(consumer)]
        ignores_indices = node.op_type.startswith("Scatter") and output.dtype == edit.FLOAT
        return [x for x in operands if not ignores_indices or x.dtype == edit.FLOAT]

    def has_calibrated_range(self, node: ir.Node) -> bool:
        """Whether no input can take `node`'s output much beyond the range that was measured."""
        output = node.outputs[0]
        if node.op_type in _SCALE_INVARIANT_OPS or output.dtype == ir.DataType.BOOL:
            return True
        if node.op_type == "Clip":
            bounds = [edit.get_const_scalar(edit.get_optional_input(node, index)) for index in (1, 2)]
            bound = max(np.inf if x is None else abs(x) for x in bounds)
        else:
            bound = 1 if node.op_type in SATURATING_OPS else np.inf
        return self._get_amax(output, 0) >= _MIN_SATURATION * bound

    def _get_amax(self, value: ir.Value, default: float = 1) -> float:
        if (array := edit.get_const_array(value)) is not None:
            return compute_range(array.astype(np.float32, copy=False)).amax
        measured = self._ranges.get(get_name(value))
        return measured.amax if measured and np.isfinite(measured.amax) else default

    def _compute_gain(self, node: ir.Node, operands: Sequence[ir.Value]) -> Gain:
        if interpolation := _match_interpolation(node):
            start, end, weight = interpolation
            if (array := edit.get_const_array(weight)) is not None:
                return self._sum_gains([(start, float(np.abs(1 - array).max())), (end, float(np.abs(array).max()))])
            if weight is None or self._get_amax(weight) <= 1:
                return self._select_gains([start, end])
        if node.op_type in _NON_EXPANSIVE_OPS and node.attributes.get_string("reduction", "none") == "none":
            return self._select_gains(operands)
        if node in self._layers:
            layer = self._layers[node]
            return self._sum_gains([(x, _estimate_layer_gain(layer) if x is layer.input else 1) for x in operands])
        if node.op_type == "Mul":
            scaled = self._sum_gains([(x, self._get_amax(edit.get_other_input(node, x))) for x in operands])
            return Gain(scaled.factors, self._select_gains(operands).is_additive)
        if node.op_type == "Div" and (divisor := edit.get_const_array(node.inputs[1])) is not None and divisor.all():
            gain = self.get_gain(get_input(node))
            return Gain(gain.factors / np.abs(divisor).min(), gain.is_additive)
        return self._sum_gains([(x, 1) for x in operands])

    def _sum_gains(self, terms: Sequence[tuple[ir.Value, float]]) -> Gain:
        with np.errstate(over="ignore"):
            factors = np.sum([self.get_gain(x).factors * coefficient for x, coefficient in terms], axis=0)
        return Gain(factors.clip(max=np.finfo(np.float32).max), factors > 0)

    def _select_gains(self, values: Sequence[ir.Value]) -> Gain:
        return Gain(*(functools.reduce(np.maximum, column) for column in zip(*map(self.get_gain, values), strict=True)))


def _estimate_layer_gain(layer: WeightedLayer) -> float:
    """The largest row norm, which is the gain for uncorrelated inputs, or the spectral radius if that is larger."""
    if not layer.is_rewritable:
        return 1
    matrix = layer.get_weight_matrix()
    gain = float(np.linalg.norm(matrix, axis=-1).max())
    if matrix.shape[1] == matrix.shape[2] <= _MAX_EIGENVALUE_SIZE:
        return max(gain, float(np.abs(np.linalg.eigvals(matrix)).max()))
    # A kernel such as a blur sums correlated neighbors.
    return max(gain, float(np.abs(matrix.sum(-1)).max())) if layer.is_conv else gain


def _match_interpolation(node: ir.Node) -> tuple[ir.Value, ir.Value, ir.Value | None] | None:
    """Return (start, end, weight) if `node` computes start + weight * (end - start), in any of its usual forms.

    The weight is None for a division by a variable, such as the count of a running mean.
    """
    if node.op_type not in ("Add", "Sub"):
        return None
    is_sum, pair = node.op_type == "Add", (get_input(node), get_input(node, 1))
    for start, increment in (pair, pair[::-1]) if is_sum else (pair,):
        for difference, weight in _list_factor_pairs(increment):
            if (sub := match_producer(difference, "Sub")) and sub.inputs[is_sum] is start:
                return start, get_input(sub, not is_sum), weight
        for end, weight in _list_factor_pairs(increment) if is_sum else ():
            for value, complement in _list_factor_pairs(start):
                sub = match_producer(complement, "Sub")
                if sub and edit.get_const_scalar(sub.inputs[0]) == 1 and sub.inputs[1] is weight:
                    return value, end, weight
    return None


def _list_factor_pairs(value: ir.Value) -> list[tuple[ir.Value, ir.Value | None]]:
    if product := match_producer(value, "Mul"):
        return [(get_input(product), get_input(product, 1)), (get_input(product, 1), get_input(product))]
    if quotient := match_producer(value, "Div"):
        divisor = edit.get_const_array(quotient.inputs[1])
        weight = None if divisor is None else ir.val("reciprocal", const_value=ir.tensor(1 / divisor))
        return [(get_input(quotient), weight)]
    return []
