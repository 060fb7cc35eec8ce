"""Identify the processor type, which determines the integer kernels that ONNX Runtime selects."""

from __future__ import annotations

import contextlib
import functools
import platform
from pathlib import Path

_KERNEL_FEATURES = (
    *("avx2", "avx512bw", "avx_vnni", "avx512_vnni", "avx_vnni_int8", "amx_int8"),
    *("asimddp", "i8mm", "sve", "sme"),
)
"""The x86 and Arm extensions on which MLAS dispatches, as Linux names them."""


@functools.cache
def describe_cpu() -> str:
    """The model name and its instruction set extensions, such as `AMD EPYC (x86_64, avx2)`."""
    fields: dict[str, str] = {}
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines():
            key, _, value = line.partition(":")
            fields[key.strip()] = value.strip()
    flags = (fields.get("flags") or fields.get("Features", "")).split()
    features = [platform.machine(), *(feature for feature in _KERNEL_FEATURES if feature in flags)]
    return f"{fields.get('model name', 'CPU')} ({', '.join(features)})"
