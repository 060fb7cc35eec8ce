"""`load` and `load_module`: open a bundle as a callable, or as a module. Only `load_module` imports torch."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from ..runtime.bundle.directory import Bundle, read_manifest
from ..runtime.errors import InputError
from ..runtime.execution import runners
from ..runtime.execution.engine import EngineRunner
from ..runtime.execution.loading import LoadedBundle
from ..runtime.execution.onnx_runtime import CpuRunner, SimulationRunner
from ..runtime.keywords import validate_keywords
from ..runtime.progress import log
from ..runtime.validation.first_load import validate_on_first_load


@validate_keywords
def load(
    bundle: str | os.PathLike[str],
    *,
    require: str | None = None,
    allow_failed: bool = False,
    cuda_graphs: bool = True,
    threads: PositiveInt | None = None,
    check_values: bool = True,
) -> LoadedBundle:
    """Open a bundle to run it on its backend. An engine that the GPU cannot run is simulated.

    A bundle that has not passed on this device type is first validated on its samples, and rejected if it fails.
    `threads` is the size of the CPU backend's thread pool; the default is the number of physical cores. `check_values`
    rejects inputs outside the calibrated range, invalid token IDs, and non-finite outputs.
    """
    opened = Bundle.open(bundle)
    manifest = opened.manifest
    if not allow_failed:
        _raise_on_failures(opened, manifest.failures, "its verdict")
    runner_selection = runners.select_for_bundle(require, manifest)
    if threads is not None and runner_selection.runner is not CpuRunner:
        raise InputError(
            f"`threads=` applies to the backend {CpuRunner.name}, and this bundle's is {manifest.backend}."
        )
    validates_on_load = not manifest.uses_engine or (
        runner_selection.runner is EngineRunner and manifest.engine is not None
    )
    if manifest.verdict is None and not validates_on_load and not allow_failed:
        raise InputError(
            f"{opened.path} has no verdict. Run `actforge validate` on it, or pass allow_failed=True to run it anyway."
        )
    if runner_selection.runner is SimulationRunner and require is None:
        _warn_about_simulation(opened.path.resolve(), runner_selection.simulation_reason or "no GPU was found")
    if runner_selection.runner is EngineRunner:
        runner = EngineRunner(opened, cuda_graphs)
    else:
        runner = (
            CpuRunner(opened, threads=threads)
            if runner_selection.runner is CpuRunner
            else runner_selection.runner(opened)
        )
    try:
        if validates_on_load and not allow_failed:
            _raise_on_failures(opened, validate_on_first_load(opened, runner), f"on {runner.device}")
    except BaseException:
        runner.close()
        raise
    return LoadedBundle(opened, runner, check_values)


@validate_keywords
def load_module(
    bundle: str | os.PathLike[str],
    *,
    like: Any,
    require: str | None = None,
    allow_failed: bool = False,
    cuda_graphs: bool = True,
    threads: PositiveInt | None = None,
    check_values: bool = True,
) -> Any:
    """Return a torch.nn.Module that replaces `like`, which is the deployed module or its deployed method.

    It has the class and the attributes of that module, and the deployed method runs `bundle`. The other keywords are
    those of `load`.
    """
    from ..exporters.recording import replacement_module  # It imports torch.

    replacement_module.check_original(Bundle(Path(bundle), read_manifest(Path(bundle))), like)
    loaded_bundle = load(
        bundle,
        require=require,
        allow_failed=allow_failed,
        cuda_graphs=cuda_graphs,
        threads=threads,
        check_values=check_values,
    )
    return replacement_module.create_replacement(loaded_bundle, like)


@functools.cache  # Warn once per bundle and process.
def _warn_about_simulation(path: Path, reason: str) -> None:
    log.warning(
        "%s runs in simulation on the CPU, since %s. That is slower than PyTorch. To run fast on a CPU, deploy the "
        "model with `backend=%r`.",
        *(path, reason, CpuRunner.name),
    )


def _raise_on_failures(bundle: Bundle, failures: list[str], context: str) -> None:
    if failures:
        reason = failures[0].rstrip(".")
        raise InputError(f"{bundle.path} failed {context}: {reason}. Pass allow_failed=True to run it anyway.")
