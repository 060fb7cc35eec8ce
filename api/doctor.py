"""`doctor`: report the installed packages, and whether this machine can build and run engines."""

from __future__ import annotations

import platform
from dataclasses import dataclass

from ..runtime.engine.builder import EngineBuilder, NoTargetError
from ..runtime.errors import ActforgeError
from ..runtime.host import machine


@dataclass
class Diagnosis:
    versions: dict[str, str]
    gpu: str | None
    builders: dict[str, str]
    """For each builder, its version and target GPUs, or the reason that it is unavailable."""
    can_build: bool
    verdicts: str
    runs_engines: bool
    missing_extra: str | None
    """The extra that this machine's GPU needs, if it is not installed."""


def doctor() -> Diagnosis:
    builders, usable_builders, lacks_target = {}, list[machine.BuilderName](), False
    for name, title in machine.BUILDER_TITLES.items():
        try:
            with EngineBuilder(name) as builder:
                builders[title] = f"{builder.version}, builds for {', '.join(builder.gpus)}"
                usable_builders.append(name)
        except ActforgeError as error:
            builders[title], lacks_target = str(error), lacks_target or isinstance(error, NoTargetError)
    gpu, versions = machine.get_local_gpu(), {"python": platform.python_version(), **machine.get_library_versions()}
    missing_extra = "tensorrt" if lacks_target and not usable_builders else None
    runs_engines = gpu is not None and any(
        machine.explain_gpu_incompatibility(name) is None for name in usable_builders
    )
    verdicts = "engines run on the GPU" if runs_engines else _describe_simulation()
    return Diagnosis(versions, gpu and str(gpu), builders, bool(usable_builders), verdicts, runs_engines, missing_extra)


def _describe_simulation() -> str:
    default_reason = (
        "no TensorRT here serves the GPU" if machine.get_local_gpu() else "running an engine needs an NVIDIA GPU"
    )
    return f"simulated on the CPU, since {machine.explain_gpu_incompatibility('rtx') or default_reason}"
