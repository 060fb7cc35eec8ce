"""Importing a TensorRT, for building or for running."""

from __future__ import annotations

import functools
import importlib
import re
import sys
from typing import Any

from ..host.machine import BUILDER_MODULES, BUILDER_TITLES, BuilderName
from ..progress import log_warning_once
from .diagnostics import summarize_messages

NO_DRIVER_ERROR = "cudaError 35"
"""Without a GPU, TensorRT-RTX logs this error but still builds."""
_EXPECTED_WARNING = re.compile(r"has Int64 binding|A node named .* already exists")
"""The parser logs these for each INT64 input and output, and for the nodes of each repeated plugin subgraph."""
ENGINE_MARKER = "Built by actforge"
"""The network name, which distinguishes an engine that may be replaced from one that another tool wrote."""


class Library:
    """One TensorRT module, with the logger that it keeps for the life of the process. Warnings go to `log`."""

    def __init__(self, builder: BuilderName, in_worker: bool = False) -> None:
        """With `in_worker`, also print errors to stderr, where they survive a crash, and record the kernel log."""
        trt: Any = importlib.import_module(BUILDER_MODULES[builder])
        self.title = title = BUILDER_TITLES[builder]
        errors: list[str] = []
        kernel_lines: list[str] = []

        class Logger(trt.ILogger):
            def log(self, severity: Any, message: str) -> None:
                if NO_DRIVER_ERROR in message:
                    return
                if int(severity) <= int(trt.ILogger.ERROR):
                    errors.append(message)
                    if in_worker:
                        print(message, file=sys.stderr, flush=True)
                elif int(severity) == int(trt.ILogger.WARNING) and not _EXPECTED_WARNING.search(message):
                    log_warning_once(f"{title}: {message.strip()}")
                elif in_worker and ", LayerType: " in message:
                    kernel_lines.extend(line for line in message.split("\n") if line.startswith("Name: "))

        self.trt, self.logger, self._errors = trt, Logger(), errors
        self.kernel_log = kernel_lines
        """The log lines in which builds listed their kernels."""
        self.is_rtx = builder == "rtx"
        if not self.is_rtx:  # Standard TensorRT has built-in plugins for RoiAlign, DeformConv and ScatterElements.
            trt.init_libnvinfer_plugins(self.logger, "")

    def drain_errors(self) -> list[str]:
        """Return and clear the errors logged since the last call."""
        errors, self._errors[:] = list(self._errors), []
        return errors

    def summarize_last_errors(self) -> str:
        """Drain the errors, and summarize the last two: a cause and the call that it failed."""
        return " ".join(summarize_messages(self.drain_errors()[-2:]))


load_library = functools.cache(Library)
