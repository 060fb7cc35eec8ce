"""The graph backend of each backend name."""

from __future__ import annotations

from .base import GraphBackend
from .onnxruntime.backend import CpuGraphBackend, OnnxRuntimeGraphBackend
from .tensorrt import TensorRtGraphBackend

GRAPH_BACKENDS: dict[str, GraphBackend] = {
    "tensorrt": TensorRtGraphBackend(),
    "onnxruntime-cpu": CpuGraphBackend(),
    "onnxruntime-cuda": OnnxRuntimeGraphBackend(),
}
