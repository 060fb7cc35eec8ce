"""Checks of an elementwise activation on every value that its input can hold, against PyTorch in float64."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..bundle.manifest import Check, CheckKind, OutputSpec
from ..formats import FP16, INT8, FloatFormat

ULP_LIMIT = 4
"""A catalog entry has up to five nodes, each of which may be off by half a ULP at its output's magnitude."""
_MIN_BOUND_EPSILONS = 1 / 8
"""In ULPs at 1. Near zero a ULP is tiny, but intermediates (a sigmoid, x / 6 + 0.5) round at a larger magnitude."""
_MIN_GPU_BOUND = 2.0**-9
"""A GPU may use its approximate tanh, which is accurate to 2^-11 and is then multiplied by x."""


@dataclass(frozen=True)
class ErrorBound:
    float_format: FloatFormat
    on_gpu: bool

    def compute_tolerance(self, exact: np.ndarray) -> np.ndarray:
        floor = max(_MIN_BOUND_EPSILONS * self.float_format.epsilon, _MIN_GPU_BOUND * self.on_gpu)
        return np.maximum(ULP_LIMIT * self.float_format.compute_ulp(exact), floor)

    def compute_errors(self, actual: np.ndarray, exact: np.ndarray) -> np.ndarray:
        """Return the absolute error. Infinity is correct only if `exact` is within `ULP_LIMIT` ULPs of overflow."""
        overflow_threshold = self.float_format.max_value - ULP_LIMIT * self.float_format.compute_ulp(exact)
        overflowed = np.isinf(actual) & (exact * np.sign(actual) >= overflow_threshold)
        return np.where(overflowed, 0, np.nan_to_num(np.abs(actual - exact), nan=np.inf, posinf=np.inf))


def list_dequantized_int8_values(scale: float) -> np.ndarray:
    """Return the real value of each INT8 value at `scale`, after DequantizeLinear has rounded it to FP16."""
    return FP16.round_values(INT8.enumerate_values() * scale).astype(np.float32)


def check_float_sweep(
    spec: OutputSpec, x: np.ndarray, actual: np.ndarray, exact: np.ndarray, bound: ErrorBound
) -> list[Check]:
    error, measure = (
        bound.compute_errors(actual, exact),
        f"error on every {bound.float_format.title} value, over its bound",
    )
    return [
        _create_max_check(spec, "sweep", measure, error / bound.compute_tolerance(exact), x),
        _create_max_check(spec, "worst_ulps", "worst error in ULPs", error / bound.float_format.compute_ulp(exact), x),
        _create_max_check(spec, "worst_absolute", "worst absolute error", error, x),
    ]


def check_int8_sweep(
    spec: OutputSpec, x: np.ndarray, actual: np.ndarray, exact: np.ndarray, bound: ErrorBound
) -> list[Check]:
    """The tolerance is half the output's quantization scale, plus `bound` for the surrounding float operations."""
    error, tolerance = bound.compute_errors(actual, exact), spec.step / 2 + bound.compute_tolerance(exact)
    return [
        _create_max_check(spec, "sweep", "error on every INT8 code, over its bound", error / tolerance, x),
        _create_max_check(
            spec, "worst_absolute", "worst absolute error, only on inputs that are exact quantized values", error, x
        ),
    ]


def _create_max_check(spec: OutputSpec, kind: CheckKind, measure: str, values: np.ndarray, x: np.ndarray) -> Check:
    index, limit = int(values.argmax()), 1 if kind == "sweep" else None
    return Check(
        output=spec.name, kind=kind, measure=measure, value=values[index], limit=limit, where=f"at x = {x[index]:.6g}"
    )
