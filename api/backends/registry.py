"""Create the driver for `options.backend`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ...runtime.engine.builder import EngineBuilder
from ...runtime.execution import runners
from ...runtime.execution.engine import EngineRunner
from ..pipeline.options import Options
from .base import BackendDriver
from .onnxruntime import OnnxRuntimeDriver
from .tensorrt import TensorRtDriver


@contextlib.contextmanager
def open_driver(
    options: Options, builder: str | None, gpus: str | list[str] | None, plugin_fallback: bool, require: str | None
) -> Iterator[BackendDriver]:
    runners.check_required_runner(require)
    options.check_engine_options(builder=builder, gpu=gpus, plugin_fallback=plugin_fallback)
    if not options.selected_backend.builds_engines:
        yield OnnxRuntimeDriver(options.selected_backend, require)
        return
    with EngineBuilder(
        builder, gpus, plugin_fallback, allow_cross_build=require not in (None, EngineRunner.name)
    ) as engine_builder:
        yield TensorRtDriver(engine_builder, require, options.lowering)
