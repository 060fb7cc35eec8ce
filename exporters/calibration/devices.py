"""Select the calibration device: the GPU if one is usable and the graph is large enough to benefit, else the CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir
import torch

from ...runtime.bundle import onnx_io
from ...runtime.progress import log
from ..settings import is_gpu_usable

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
_MIN_GPU_WEIGHT_COUNT = 1 << 20
"""A smaller model is measured on a CPU in less time than CUDA's libraries need to load."""


def run_on_fastest_device[Result](model: ir.Model, measure: Callable[[torch.device], Result]) -> Result:
    """Call `measure` on the fastest device. If the GPU runs out of memory, restart on the CPU."""
    if sum(tensor.size for tensor in onnx_io.iter_tensors(model)) >= _MIN_GPU_WEIGHT_COUNT and is_gpu_usable():
        try:
            with _use_deterministic_fp32():
                return measure(GPU)
        except torch.OutOfMemoryError:
            log.debug("out of GPU memory; calibrating on the CPU")
    return measure(CPU)


def release_gpu_cache() -> None:
    """Release torch's cached GPU memory, so that TensorRT can allocate it."""
    torch.cuda.empty_cache()


@contextlib.contextmanager
def _use_deterministic_fp32() -> Iterator[None]:
    """By default cuDNN rounds to TF32, and sums in an order that changes from run to run."""
    cudnn: Any = torch.backends.cudnn
    saved_settings = cudnn.conv.fp32_precision, cudnn.deterministic, cudnn.benchmark
    cudnn.conv.fp32_precision, cudnn.deterministic, cudnn.benchmark = "ieee", True, False
    try:
        with torch.autocast("cuda", enabled=False):
            yield
    finally:
        cudnn.conv.fp32_precision, cudnn.deterministic, cudnn.benchmark = saved_settings
