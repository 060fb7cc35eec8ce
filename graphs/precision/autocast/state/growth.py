"""Classify each state by its loop gain, and find the tensors whose range calibration cannot observe.

A tensor of *degree* d grows like step**d: a sum and a counter have degree 1, and their ratio has degree 0.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from .... import edit
from ...measurements import TensorRange
from ..limits import HEADROOM
from .gains import GainAnalysis
from .horizon import VALIDATED_STEP_COUNT

_MAX_RESIDUAL = 0.05
"""A state has converged once this fraction of the distance to its steady state is left."""
_MAX_UNIT_GAIN = 1 + 1e-5
"""A rotation's eigenvalues are this close to 1 after FP32 rounding."""
_SUPERLINEAR_DEGREE = 8
"""Stands for exponential growth. It is finite, so that the ratio of two such tensors has degree 0."""
_PRODUCT_OPS = ("Mul", "MatMul", "Einsum")


class GrowthAnalysis:
    def __init__(
        self, graph: ir.Graph, updates: Mapping[ir.Value, ir.Value], ranges: Mapping[str, TensorRange], step_count: int
    ) -> None:
        """`updates` maps each state input to its next value. Calibration observed `step_count` steps."""
        self._graph, self._updates, self._states = graph, updates, list(updates)
        self.gains = GainAnalysis(graph, self._states, ranges)
        factors, is_additive = map(np.array, zip(*map(self.gains.get_gain, updates.values()), strict=True))
        reaches = np.eye(len(updates), dtype=bool) | (factors > 0)
        for index in range(len(updates)):
            reaches |= reaches[:, index, None] & reaches[index]
        self._loops = reaches & reaches.T
        """Row i marks the states in the same feedback loop as state i."""
        radii = np.array([np.abs(np.linalg.eigvals(factors[np.ix_(x, x)])).max() for x in self._loops])
        accumulates = np.array([is_additive[np.ix_(x, x)].any() for x in self._loops]) | (radii > _MAX_UNIT_GAIN)
        residuals = np.minimum(radii, 1) ** step_count
        self.is_slow = np.minimum(radii, 1) ** VALIDATED_STEP_COUNT > _MAX_RESIDUAL
        """For each state: whether a rounding error outlasts the steps that validation runs."""
        grows = accumulates & (1 - residuals < 1 / HEADROOM)
        self.degrees = self._solve_degrees(grows * np.where(radii > _MAX_UNIT_GAIN, _SUPERLINEAR_DEGREE, 1))
        """The degree of each tensor, where it is not 0."""
        is_drifting = accumulates & (residuals > _MAX_RESIDUAL)
        self.uncalibrated = self._find_uncalibrated({x for x, flag in zip(updates, is_drifting, strict=True) if flag})
        """The tensors that may later leave the range that calibration measured."""

    def _solve_degrees(self, loop_degrees: np.ndarray) -> dict[ir.Value, float]:
        """A state's degree is that of its own loop plus that of what flows into the loop from other states."""
        degrees = loop_degrees.astype(float)
        for _ in self._states if degrees.any() else ():
            previous = degrees.copy()
            for loop in np.unique(self._loops, axis=0):
                inflow = self._propagate_degrees(degrees * ~loop)
                outputs = [self._updates[self._states[index]] for index in np.flatnonzero(loop)]
                degrees[loop] = loop_degrees[loop] + max(0, *(inflow.get(output, 0) for output in outputs))
            if (degrees == previous).all():
                break
        return self._propagate_degrees(degrees)

    def _propagate_degrees(self, state_degrees: np.ndarray) -> dict[ir.Value, float]:
        degrees = {state: float(degree) for state, degree in zip(self._states, state_degrees, strict=True) if degree}
        for node in self._graph:
            for output in node.outputs:
                operand_degrees = [degrees.get(x, 0) for x in self.gains.list_data_operands(node, output)]
                if any(operand_degrees) and (degree := _compute_degree(node, operand_degrees)):
                    degrees[output] = degree
        return degrees

    def _find_uncalibrated(self, states: set[ir.Value]) -> set[ir.Value]:
        while True:
            values = states | {value for value, degree in self.degrees.items() if degree > 0}
            for node in self._graph:
                operands = [
                    x for consumer in (node, *edit.list_subgraph_nodes(node)) for x in edit.list_inputs(consumer)
                ]
                is_ratio = node.op_type in ("Div", *_PRODUCT_OPS) and any(x in self.degrees for x in operands)
                if not values.isdisjoint(operands) and not is_ratio and not self.gains.has_calibrated_range(node):
                    values.update(node.outputs)
            reached = {state for state, update in self._updates.items() if update in values}
            if reached <= states:
                return values
            states = states | reached


def _compute_degree(node: ir.Node, degrees: list[float]) -> float:
    if node.op_type in _PRODUCT_OPS:
        return sum(degrees)
    if node.op_type == "Pow" and (exponent := edit.get_const_scalar(node.inputs[1])) is not None:
        return degrees[0] * exponent
    match node.op_type:
        case "Div":
            return degrees[0] - degrees[1]
        case "Reciprocal":
            return -degrees[0]
        case "Sqrt":
            return degrees[0] / 2
        case "Exp" | "Pow":
            return _SUPERLINEAR_DEGREE * (max(degrees) > 0)
        case "Log":
            return 0
        case _:
            return max(degrees)
