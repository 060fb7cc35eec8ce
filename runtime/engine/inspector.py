"""Determine from TensorRT's engine inspector which weighted layers actually compute in INT8 or FP8."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from ..formats import FP8, INT8
from .kernel_log import ONNX_NODE

_TACTIC_DTYPE_NAMES = {INT8.name: "i8", FP8.name: "e4m3"}


def check_node_precisions(number_format: str, layers: Sequence[Any], nodes: Iterable[str]) -> dict[str, bool | None]:
    """Return whether each of `nodes` computes in `number_format`, or None if no engine layer lists it."""
    layer_results: dict[str, list[bool]] = {}
    for layer in layers:
        if isinstance(layer, dict):  # An engine that was built without details lists only names.
            for name in ONNX_NODE.findall(layer.get("Metadata", "")):
                layer_results.setdefault(name, []).append(_has_compute_precision(number_format, layer))
    return {name: any(layer_results[name]) if name in layer_results else None for name in nodes}


def _has_compute_precision(number_format: str, layer: dict[str, Any]) -> bool:
    """Check the operand types in the tactic name first, since a quantized input may be a weight that is dequantized."""
    if operands := re.search(
        r"_(i8|f16|bf16|tf32|f32|e4m3)(?:i8|f16|bf16|tf32|f32|e4m3)_", layer.get("TacticName", "")
    ):
        return operands[1] == _TACTIC_DTYPE_NAMES[number_format]
    types = [str(item.get("Format/Datatype") or item.get("Datatype")).lower() for item in layer.get("Inputs", ())]
    is_gemm = re.search("conv|gemm|correlation|matrixmultiply", layer.get("LayerType", ""), re.IGNORECASE)
    return bool(is_gemm and types and number_format in types[0])
