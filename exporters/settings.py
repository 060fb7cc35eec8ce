"""Context managers that change process-wide settings and restore them on exit."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def use_torch_defaults() -> Iterator[None]:
    """Override the caller's torch settings.

    TF32 and autocast reduce FP32 precision, inference mode disables gradients, and new tensors must be on the CPU.
    """
    backends: Any = torch.backends
    required = dict.fromkeys((backends.mkldnn.matmul, backends.mkldnn.conv, backends.cuda.matmul), "ieee")
    if not _is_cudnn_flag_readable():
        required |= dict.fromkeys((backends.cudnn.conv, backends.cudnn.rnn), "tf32")
    previous = {backend: backend.fp32_precision for backend in required}
    cpu_context = contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    try:
        for backend, precision in required.items():
            backend.fp32_precision = precision
        with cpu_context, torch.autocast("cpu", enabled=False), torch.inference_mode(False):
            yield
    finally:
        for backend, precision in previous.items():
            backend.fp32_precision = precision


@contextlib.contextmanager
def suppress_logging_and_gc() -> Iterator[None]:
    """Suppress exporter logs and warnings, and disable garbage collection, which would rescan each new node."""
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    was_gc_enabled = gc.isenabled()
    gc.disable()
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
        if was_gc_enabled:
            gc.enable()


@functools.cache
def is_gpu_usable() -> bool:
    """Run a test kernel, because torch reports a GPU as available even if it has no kernels for it."""
    # An outdated driver or GPU is reported once, in the verdict.
    with warnings.catch_warnings(action="ignore"):
        try:
            return torch.cuda.is_available() and float((torch.ones(2, 2).cuda() @ torch.ones(2, 2).cuda()).sum()) == 8
        except RuntimeError:
            return False


def _is_cudnn_flag_readable() -> bool:
    """torch.export reads cuDNN's legacy `allow_tf32` flag, which raises once a caller has set `fp32_precision`."""
    try:
        return torch.backends.cudnn.allow_tf32 is not None
    except RuntimeError:
        return False
