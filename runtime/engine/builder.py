"""Engine builds. TensorRT-RTX and standard TensorRT share one code path: a strongly typed network."""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import onnx_ir as ir

from ..bundle import onnx_io, staging
from ..bundle.directory import ENCODER, ENGINE, MODEL, Bundle
from ..bundle.manifest import Engine
from ..errors import BuildError, InputError, UnavailableError, create_unknown_name_error
from ..formats import Recipe
from ..host import machine, subprocesses
from ..host.machine import BUILDER_MODULES, BUILDER_TITLES, BuilderName
from ..kernels.spec import KernelSpec, read_plugin_specs
from ..progress import log, log_warning_once
from ..shapes import InputSpec, Shape, format_shapes
from . import kernel_log
from .diagnostics import summarize_message, summarize_messages
from .gpu_specs import GpuSpec
from .gpus import (
    DEFAULT_GPU,
    Target,
    get_gpu_spec,
    is_architecture,
    matches_local_gpu,
    parse_gpu_names,
    resolve_gpu_spec,
)
from .performance import KernelList

_NOT_IN_DEFAULT_TARGETS = {"none", "current", "sm75"}
_MIN_VERSIONS: dict[BuilderName, tuple[int, int]] = {"tensorrt": (11, 1), "rtx": (1, 5)}
"""As in actforge's requirements. Older versions lack APIs that building and running use."""
_MAX_ERRORS_PER_BUILD = 5
"""Later errors follow from the first few."""
_MAX_WARNINGS_PER_BUILD = 5
"""TensorRT can repeat a warning for each layer. The rest are logged at DEBUG level."""
_PROBE_GRAPH = """<ir_version: 10, opset_import: ["": 20]>
probe (float16[64, 64] x) => (float16[64, 64] y) { product = MatMul(x, x)  y = Sigmoid(product) }"""
TENSORRT_INSTALL_HINT = 'Install actforge\'s `tensorrt` extra: pip install ".[tensorrt]" in its source directory.'


class NoTargetError(UnavailableError):
    """This machine's GPU needs standard TensorRT."""


class EngineBuilder:
    """Builds engines in a worker process, which is reused until it crashes and never outlives this process.

    If `name` is None, it uses standard TensorRT if that works on this machine, and otherwise TensorRT-RTX. With
    `allow_cross_build`, the engine need not run on this machine's GPU.
    """

    def __init__(
        self,
        name: str | None = None,
        gpus: str | Sequence[str] | None = None,
        plugin_fallback: bool = False,
        allow_cross_build: bool = False,
    ) -> None:
        self._plugin_fallback, self._fallback_reason = plugin_fallback, ""
        self.unsupported_gpu_hint: str | None = None
        """Set if TensorRT-RTX is tried on a GPU for which it lists no target."""
        self.last_messages: list[str] = []
        """The builder's own errors and warnings for the last request."""
        self._process: subprocess.Popen[str] | None = None
        self._stack, self._kernel_log = contextlib.ExitStack(), list[str]()
        try:
            self._gpu_names = parse_gpu_names(gpus)
            requested = list(dict.fromkeys(get_gpu_spec(gpu_name).arch for gpu_name in self._gpu_names))
            supported = self._open(name) if name else self._open_default()
            self._targets, self.gpus = self._choose_targets(requested, supported, allow_cross_build)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def gpu_model(self) -> str | None:
        """The only GPU model that the engines support. Standard TensorRT selects its tactics for the local one."""
        gpu = machine.get_local_gpu()
        return gpu.name if gpu and self.name == "tensorrt" else None

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
        self._process = None
        with contextlib.suppress(BrokenPipeError):
            self._stack.close()

    def get_parser_errors(self, model: Path) -> list[str]:
        """Return the errors that TensorRT's parser reports for the ONNX file `model`."""
        return summarize_messages(self._send_request({"model": str(model.absolute()), "engine": None, "plugins": []}))

    def select_target(self, recipe: Recipe) -> Target:
        gpu_spec = self.select_gpu_spec(archs := self.select_gpus(recipe))
        return Target(gpu_spec, self.name == "tensorrt", other_archs=tuple(x for x in archs if x != gpu_spec.arch))

    def select_gpu_spec(self, archs: Sequence[str]) -> GpuSpec:
        """Select the GPU to optimize for, among `archs`.

        The order is: a requested model, the local GPU, a requested architecture, and `DEFAULT_GPU`.
        """
        models = [name for name in self._gpu_names if not is_architecture(name)]
        local_archs = [gpu.arch] if (gpu := machine.get_local_gpu()) else []
        names = (*models, *local_archs, *self._gpu_names, DEFAULT_GPU, *archs)
        return next(spec for spec in map(resolve_gpu_spec, names) if spec.arch in archs)

    def list_kernels(self, model: Path, shapes: Mapping[str, Shape], recipe: Recipe) -> KernelList | None:
        """Return the kernels for fixed `shapes`, from a build that is discarded. Only TensorRT-RTX lists them."""
        if self.name != "rtx":
            return None
        gpu_spec = self.select_target(recipe).gpu_spec
        request = {
            "model": str(model.absolute()),
            "engine": os.devnull,
            "fixed": shapes,
            "targets": self._get_build_targets(recipe),
        }
        if errors := self._send_request(request | {"profiles": [[]], "plugins": []}):
            log.debug("cannot list kernels: %s", errors[0])
            return None
        return kernel_log.parse_kernel_list(
            self._kernel_log, gpu_spec, f"{self.title} {self.version}", format_shapes(shapes)
        )

    def check_plugins(self) -> None:
        """Raise UnavailableError if the builder cannot embed plugin kernels and `plugin_fallback` is not set."""
        if self.name != "tensorrt" and not self._plugin_fallback:
            raise UnavailableError(
                f"{self.title} cannot hold plugin kernels; that takes standard TensorRT on a GPU. "
                "Pass `plugin_fallback=True` to build the plugins' subgraphs instead."
            )

    def select_gpus(self, recipe: Recipe) -> list[str]:
        """Return the GPUs that support `recipe`. Unsupported defaults are dropped; unsupported requested ones raise."""
        capable = [
            arch for arch in self.gpus if machine.parse_compute_capability(arch) >= recipe.min_compute_capability
        ]
        if not capable or (self._targets and capable != self.gpus):
            unsupported = ", ".join(arch for arch in self.gpus if arch not in capable)
            raise UnavailableError(
                f"{recipe.title} needs sm{recipe.min_compute_capability} or later, and the target is {unsupported}."
            )
        return capable

    def build_file(
        self,
        model: Path,
        profiles: Sequence[Sequence[InputSpec]],
        engine: Path,
        kernels: Mapping[str, KernelSpec],
        recipe: Recipe | None = None,
    ) -> Engine:
        gpus = self.select_gpus(recipe) if recipe else self.gpus
        plugins = []
        if kernels:
            self.check_plugins()
        if kernels and self.name == "tensorrt":
            from ..kernels.ptx import compile_plugin  # It imports Triton.

            plugins = [vars(compile_plugin(name, spec, self.gpus[0])) for name, spec in kernels.items()]
        errors = self._send_request(
            {
                "model": str(model.absolute()),
                "engine": str(engine.absolute()),
                "profiles": [[spec.model_dump() for spec in inputs if spec.min] for inputs in profiles],
                "targets": self._get_build_targets(recipe) if recipe else self._targets,
                "plugins": plugins,
            },
            logs_warnings=True,
        )
        if errors:
            reasons = "\n  ".join(summarize_messages(errors)[:_MAX_ERRORS_PER_BUILD])
            raise BuildError(f"{self.title} {self.version} did not build the engine:\n  {reasons}")
        plugin_mode = "kernels" if plugins else "subgraphs" if kernels else "none"
        return Engine(builder=self.name, version=self.version, gpus=gpus, gpu_model=self.gpu_model, plugins=plugin_mode)

    def build(self, bundle: Bundle, model: ir.Model | None = None) -> None:
        """Build a new engine for `bundle`, and replace its graph with `model` if provided. This clears its verdict.

        A failed build changes nothing. `manifest.plan` is regenerated unless it matches this builder, GPU and graph.
        """
        manifest = bundle.manifest
        kernels = read_plugin_specs(model or bundle.load_model()) if manifest.lowering == "plugin" else {}
        with staging.create_scratch_directory(bundle.path) as scratch:
            if model is not None:
                onnx_io.save_model(model, scratch / MODEL)
            source = (bundle.path if model is None else scratch) / MODEL
            if encoder := bundle.get_encoder_bundle():
                (scratch / ENCODER).mkdir()
                encoder_kernels = read_plugin_specs(encoder.load_model()) if manifest.lowering == "plugin" else {}
                encoder_engine = scratch / ENCODER / ENGINE
                self.build_file(
                    encoder.path / MODEL, encoder.manifest.profiles, encoder_engine, encoder_kernels, manifest.recipe
                )
            engine = self.build_file(source, manifest.profiles, scratch / ENGINE, kernels, manifest.recipe)
            engine_log, kernel_list = self._kernel_log, manifest.plan
            gpu_spec = self.select_target(manifest.recipe).gpu_spec
            build_key = gpu_spec.arch, gpu_spec.model, f"{self.title} {self.version}"
            opt_shapes = {spec.name: spec.opt for spec in manifest.profiles[-1]}
            stored_key = kernel_list and (kernel_list.gpu, kernel_list.gpu_model, kernel_list.compiler)
            if model is not None or stored_key != build_key:
                kernel_list = self.list_kernels(source, opt_shapes, manifest.recipe)
            if kernel_list:
                kernel_list.shapes = manifest.describe_shapes(opt_shapes)
                kernel_list.holds_for_engine = kernel_log.has_same_kernels(
                    kernel_list, engine_log, len(manifest.profiles) - 1
                )
            bundle.update_manifest(plan=kernel_list)
            bundle.install_engine(scratch, engine)

    def _get_build_targets(self, recipe: Recipe) -> list[str]:
        """Return the targets to request from the builder. A multi-GPU engine uses kernels that suit all of them."""
        gpus = self.select_gpus(recipe)
        return self._targets if gpus == self.gpus else gpus

    def _open_default(self) -> list[str]:
        if machine.get_local_gpu() and all(map(matches_local_gpu, self._gpu_names)) and machine.has_builder("tensorrt"):
            try:
                return self._open("tensorrt")
            except UnavailableError as error:
                self.close()
                self._fallback_reason = f" {error}"
                log.info("%s TensorRT-RTX is used instead.", error)
        return self._open("rtx")

    def _open(self, name: str) -> list[str]:
        """Start the builder `name`, and return the targets that it supports."""
        if name != "rtx" and name != "tensorrt":
            raise create_unknown_name_error("builder", name, BUILDER_MODULES)
        self.name: BuilderName = name
        self.title = BUILDER_TITLES[name]
        if not machine.has_builder(name):
            hint = TENSORRT_INSTALL_HINT if name == "tensorrt" else "Run: pip install tensorrt-rtx"
            raise UnavailableError(f"{self.title} is not installed. {hint}")
        if name == "tensorrt" and (machine.get_local_gpu() is None or machine.explain_gpu_incompatibility(name)):
            reason = machine.explain_gpu_incompatibility(name) or "there is none here"
            raise UnavailableError(f"Standard TensorRT builds only on a GPU that it can use, and {reason}.")
        handshake = self._start()
        self.version: str = handshake["version"]
        if tuple(map(int, re.findall(r"\d+", self.version)[:2])) < _MIN_VERSIONS[name]:
            min_version = ".".join(map(str, _MIN_VERSIONS[name]))
            raise UnavailableError(
                f"{self.title} {self.version} is installed, and actforge needs {min_version} or later."
            )
        return handshake["targets"]

    def _choose_targets(
        self, requested: list[str], supported: list[str], anywhere: bool
    ) -> tuple[list[str], list[str]]:
        """Return the compute capabilities to request, and the GPUs that the engine will run on."""
        gpu = machine.get_local_gpu()
        local_archs = [gpu.arch] if gpu else []
        if self.name == "tensorrt":
            if other_names := [name for name in self._gpu_names if not matches_local_gpu(name)]:
                raise UnavailableError(
                    f"Standard TensorRT builds for the GPU it runs on, {gpu}, not for {', '.join(other_names)}."
                )
            return [], local_archs
        names = ", ".join(name for name in supported if name.startswith("sm"))
        is_unlisted = gpu and gpu.arch not in supported and not machine.explain_gpu_incompatibility(self.name)
        if is_unlisted and (set(local_archs) <= set(requested) or not (requested or anywhere)):
            self.unsupported_gpu_hint = (
                f"{self.title} lists no target for {gpu}, which standard TensorRT supports.{self._fallback_reason} "
                f"{TENSORRT_INSTALL_HINT}"
            )
            if requested in ([], local_archs) and (targets := self._probe_local_gpu()) is not None:
                return targets, local_archs
            raise NoTargetError(f"{self.unsupported_gpu_hint} Or build for another GPU with `gpu=`, one of {names}.")
        if unknown_targets := [target for target in requested if target not in supported]:
            raise InputError(
                f"{self.title} {self.version} cannot target {unknown_targets[0]}. Choose from: {names}. "
                "A data-center GPU such as the H100 needs standard TensorRT, on a machine that has that GPU."
            )
        portable = [target for target in supported if target not in _NOT_IN_DEFAULT_TARGETS]
        selected = requested or [target for target in local_archs if target in supported and target not in portable]
        return selected, selected or portable

    def _probe_local_gpu(self) -> list[str] | None:
        """Return the first target list whose engine loads on the local GPU, or None.

        The empty list is the builder's default, which is forward compatible.
        """
        with tempfile.TemporaryDirectory() as directory:
            model, engine = Path(directory, MODEL), Path(directory, ENGINE)
            onnx_io.save_model(ir.from_onnx_text(_PROBE_GRAPH), model)
            request = {"model": str(model), "engine": str(engine), "profiles": [[]], "plugins": [], "load": True}
            for targets in (["current"], []):
                if not (errors := self._send_request(request | {"targets": targets})):
                    return targets
                log.debug("%s failed on the local GPU with the targets %s: %s", self.title, targets, errors[0])
        return None

    def _start(self) -> dict[str, Any]:
        self._log = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        worker = f"{__package__}.worker", self.name
        self._process = self._stack.enter_context(
            subprocesses.start_worker(*worker, stdout=subprocess.PIPE, stderr=self._log)
        )
        assert self._process.stdout is not None
        if line := self._process.stdout.readline():
            return json.loads(line)
        raise UnavailableError(
            f"{self.title} is installed but does not load: {self._collect_crash_report(self._process)}"
        )

    def _send_request(self, request: dict[str, Any], logs_warnings: bool = False) -> list[str]:
        """Return the errors. Without `logs_warnings`, as for a trial build, the warnings have DEBUG level."""
        if self._process is None:
            self._start()
        process = self._process
        assert process is not None and process.stdin is not None and process.stdout is not None
        self._log.seek(0)
        self._log.truncate()
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(request), file=process.stdin, flush=True)
        if not (line := process.stdout.readline()):
            self.last_messages = [f"The builder crashed: {self._collect_crash_report(process)}"]
            return self.last_messages
        reply = json.loads(line)
        self.last_messages = reply["errors"] + reply["warnings"]
        for message in self.last_messages:
            log.debug("%s", message)
        _log_warnings(reply["warnings"], _MAX_WARNINGS_PER_BUILD if logs_warnings else 0)
        if error_number := reply.get("errno"):
            raise OSError(error_number, os.strerror(error_number), request["engine"])
        self._kernel_log = reply.get("listing", [])
        return reply["errors"]

    def _collect_crash_report(self, process: subprocess.Popen[str]) -> str:
        exit_code = process.wait()
        self._log.seek(0)
        report = subprocesses.describe_exit(exit_code, self._log.read().decode(errors="replace"))
        self.close()
        return report


def _log_warnings(messages: Sequence[str], max_count: int) -> None:
    for message in messages[:max_count]:
        log_warning_once(summarize_message(message))
    if 0 < max_count < len(messages):
        log_warning_once(f"The builder logged {len(messages) - max_count} more warnings, at DEBUG level.")
