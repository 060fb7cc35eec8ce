"""Export PyTorch activations, gated FFNs and models to TensorRT at FP16 and INT8, and validate them against PyTorch.

Public names are imported lazily, so importing this package imports neither torch nor ONNX.
"""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import nn
    from .api.bench import bench
    from .api.build import build
    from .api.deploy import deploy
    from .api.doctor import doctor
    from .api.explain import explain
    from .api.export import export
    from .api.inspect import inspect
    from .api.load import load, load_module
    from .api.matrix.run import deploy_matrix
    from .api.package import package
    from .api.pipeline.result import DeployError, Result
    from .api.register import register
    from .api.validate import validate
    from .exporters.recording.recorder import Recording, record_inputs
    from .graphs.catalog import CATALOG
    from .runtime.bundle.directory import Bundle
    from .runtime.errors import ActforgeError, BuildError, InputError, UnavailableError

__all__ = [
    "CATALOG",
    "ActforgeError",
    "BuildError",
    "Bundle",
    "DeployError",
    "InputError",
    "Recording",
    "Result",
    "UnavailableError",
    "bench",
    "build",
    "deploy",
    "deploy_matrix",
    "doctor",
    "explain",
    "export",
    "inspect",
    "load",
    "load_module",
    "nn",
    "package",
    "record_inputs",
    "register",
    "validate",
]
_EXPORTS_BY_MODULE = {
    **{f".api.{verb}": (verb,) for verb in ("bench", "build", "deploy", "doctor", "explain", "export", "inspect")},
    **{f".api.{verb}": (verb,) for verb in ("package", "register", "validate")},
    ".api.load": ("load", "load_module"),
    ".api.matrix.run": ("deploy_matrix",),
    ".api.pipeline.result": ("DeployError", "Result"),
    ".exporters.recording.recorder": ("Recording", "record_inputs"),
    ".graphs.catalog": ("CATALOG",),
    ".runtime.bundle.directory": ("Bundle",),
    ".runtime.errors": ("ActforgeError", "BuildError", "InputError", "UnavailableError"),
}

# ONNX Runtime reads this on import. Otherwise it writes a device ID and queues telemetry events for Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> Any:
    if name == "nn":
        return importlib.import_module(".nn", __name__)
    for module, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
