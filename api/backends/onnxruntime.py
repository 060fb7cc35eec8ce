"""Validate and time a bundle in a real ONNX Runtime session."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

from ...runtime.backends import Backend
from ...runtime.bundle.cases import read_batch
from ...runtime.bundle.directory import Bundle
from ...runtime.bundle.manifest import Role
from ...runtime.bundle.replacement import OriginalLatency
from ...runtime.decisions import Choice
from ...runtime.engine.gpus import Target
from ...runtime.engine.performance import MeasuredLatency
from ...runtime.execution import runners, timing
from ...runtime.execution.onnx_runtime import SESSION_RUNNERS, CudaRunner, SessionRunner
from ...runtime.formats import Recipe
from ...runtime.generation.timing import create_step_call
from ...runtime.host import machine, memory
from ...runtime.host.cpu import describe_cpu
from ...runtime.progress import log
from ...runtime.sessions.creation import load_cuda_libraries
from ...runtime.sessions.profiling import read_kernels, summarize_kernels
from ...runtime.shapes import Feed
from ..analysis.speed import FloatBaseline, get_original_latency
from ..analysis.trace import ModelLoader, add_trace
from .base import BackendDriver, Validator

_TIMING_SECONDS = 0.3
"""Total for a bundle and its baseline: hundreds of calls of a small model, or three calls of a large one."""
_MIN_SPEEDUP = 1.03
"""Repeated timings of one graph differ by about this ratio, so a smaller speedup may be noise."""
_MAX_PROFILED_RUNS = 10
"""Each kernel's median latency is stable after this many runs."""


class OnnxRuntimeDriver(BackendDriver):
    def __init__(self, backend: Backend, require: str | None) -> None:
        self._backend, self._runner_type = backend, SESSION_RUNNERS[backend.name]
        self.runner_selection = runners.select_for_session(require, backend.name)
        if self._runner_type is CudaRunner:
            load_cuda_libraries()
        self.times_pytorch = self._runner_type is not CudaRunner

    @property
    def identity(self) -> str:
        return f"{self._backend.name} {machine.get_local_gpu() if self._runner_type is CudaRunner else describe_cpu()}"

    def get_target(self, recipe: Recipe) -> Target:
        return Target(backend=self._backend.name)

    def build_and_validate(
        self, bundle: Bundle, baseline: FloatBaseline | None, validator: Validator, model: ModelLoader
    ) -> None:
        self._measure_latency(bundle, baseline, validator.run_pytorch)
        validator.record_verdict(self.runner_selection, bundle)
        self._analyze(bundle, model)

    def evaluate_candidate(
        self, bundle: Bundle, baseline: FloatBaseline, validator: Validator, model: ModelLoader
    ) -> Choice | None:
        checks_min_shape = not bundle.manifest.generation
        if not self._measure_latency(bundle, baseline, validator.run_pytorch, checks_min_shape):
            return Choice("not_measured_faster")
        validator.record_verdict(self.runner_selection, bundle)
        if bundle.manifest.failures:
            return Choice("validation_failed", detail=bundle.manifest.failures[0].rstrip("."))
        self._analyze(bundle, model)
        return None

    def compare_with_original(self, bundle: Bundle, original: FloatBaseline) -> OriginalLatency | None:
        self._measure_latency(timed := Bundle(bundle.path, bundle.manifest), original, None)
        return get_original_latency(timed.manifest)

    def _measure_latency(
        self,
        bundle: Bundle,
        baseline: FloatBaseline | None,
        run_pytorch: Callable[[Feed], object] | None,
        checks_min_shape: bool = False,
    ) -> bool:
        """Record the latency at the opt shape, and return whether `bundle` is faster than `baseline` there.

        With `checks_min_shape`, it must also be no slower at the min shape.
        """
        manifest, bundles = bundle.manifest, [bundle]
        memory.release_memory(bundle.count_model_bytes() * 4)
        log.debug("%s %s: measuring the latency", manifest.source, manifest.precision)
        if baseline:
            bundles.append(baseline.create_bundle(manifest))
        pytorch_latency = None
        # Timed separately: PyTorch's threads spin after each call and would slow down an interleaved session.
        if run_pytorch:
            call = functools.partial(run_pytorch, _read_feed(bundle, "usual"))
            (pytorch_latency,) = timing.compare_latencies([call], _TIMING_SECONDS / 2)
        with contextlib.ExitStack() as stack:
            shares_cores = baseline is not None
            sessions = [stack.enter_context(self._runner_type(item, shares_cores=shares_cores)) for item in bundles]
            calls = {"microseconds": _create_call(sessions[0], bundle, "usual")}
            baseline_field = f"{manifest.recipe.float_format.name}_microseconds"
            if baseline:
                calls[baseline_field] = _create_call(sessions[1], bundle, "usual")
            latencies = dict(zip(calls, timing.compare_latencies(list(calls.values()), _TIMING_SECONDS), strict=True))
            shapes = manifest.describe_shapes({spec.name: spec.opt for spec in manifest.profiles[-1]})
            measured = MeasuredLatency(device=sessions[0].device, shapes=shapes, **latencies)
            measured.pytorch_microseconds = pytorch_latency
            bundle.update_manifest(measured=measured)
            if not baseline or latencies[baseline_field] < _MIN_SPEEDUP * measured.microseconds:
                return False
            if not checks_min_shape:
                return True
            min_shape_calls = [_create_call(session, bundle, "smallest") for session in sessions]
            latency, float_latency = timing.compare_latencies(min_shape_calls, _TIMING_SECONDS)
            return latency <= float_latency

    def _analyze(self, bundle: Bundle, model: ModelLoader) -> None:
        """Record the latency and the error of each module."""
        with (
            tempfile.TemporaryDirectory() as directory,
            self._runner_type(bundle, profile_prefix=Path(directory, "profile")) as runner,
        ):
            timing.compare_latencies([_create_call(runner, bundle, "usual")], _TIMING_SECONDS, _MAX_PROFILED_RUNS)
            kernels = read_kernels(runner.session, bundle.load_model().graph)
        bundle.update_manifest(session_profile=summarize_kernels(kernels, on_cuda=self._runner_type is CudaRunner))
        add_trace(bundle, model)


def _create_call(runner: SessionRunner, bundle: Bundle, role: Role) -> Callable[[], object]:
    if bundle.manifest.generation:
        return create_step_call(runner)
    return functools.partial(runner.run_unchecked, _read_feed(bundle, role))


def _read_feed(bundle: Bundle, role: Role) -> Feed:
    case = next(case for case in bundle.manifest.cases if case.role == role)
    return read_batch(bundle.path, bundle.manifest.inputs, case).build_feed()
