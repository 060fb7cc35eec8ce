"""Scales that are exactly representable in FP16."""

from __future__ import annotations

import numpy as np

from ....runtime.formats import FP16

MIN_SCALE = FP16.smallest_normal * FP16.epsilon
"""FP16's smallest positive number."""


def round_scale_to_fp16(scale: np.ndarray | float, bits: int = 11) -> np.ndarray:
    """The nearest positive FP16 number at or above `scale` with `bits` significant bits, as FP32.

    With 4 bits, its product with any INT8 value is exact in FP16 too.
    """
    clamped = np.clip(np.asarray(scale, np.float64), MIN_SCALE, FP16.max_value / 2)
    ulp = np.maximum(2.0 ** (np.floor(np.log2(clamped)) + 1 - bits), MIN_SCALE)
    return np.asarray(np.ceil(clamped / ulp) * ulp, np.float32)
