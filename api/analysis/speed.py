"""Compare a quantized bundle's latency with its FP16 baseline: estimated from kernel lists, or measured on a GPU."""

from __future__ import annotations

import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ...runtime.bundle import staging
from ...runtime.bundle.cases import read_batch
from ...runtime.bundle.directory import ENGINE, MODEL, Bundle, hash_files
from ...runtime.bundle.input_limits import ValueRange
from ...runtime.bundle.manifest import AnalysisRecord, Budget, DecisionRecord, ExecutionRecord, Layer, Manifest
from ...runtime.bundle.replacement import OriginalLatency, Replacement
from ...runtime.decisions import Choice, ConversionFailure
from ...runtime.engine.builder import EngineBuilder
from ...runtime.engine.performance import KernelList, MeasuredLatency
from ...runtime.errors import BuildError, RunError
from ...runtime.execution.engine import EngineRunner
from ...runtime.generation.timing import measure_step_latency_us
from ...runtime.kernels.spec import read_plugin_specs
from ...runtime.progress import log
from ...runtime.report.decisions import render_choice, render_failure

_TIMING_SECONDS = 0.2
"""Per engine: hundreds of calls of most models, and short compared with a build."""


@dataclass
class FloatBaseline:
    """The same model with no quantized layers."""

    directory: Path
    """Contains only the graph's files."""
    layers: list[Layer]
    decisions: list[DecisionRecord]
    budget: Budget
    failure: ConversionFailure | None
    """Set if the graph failed its own simulation, which covers more samples than the bundle stores."""
    replacement: Replacement | None = None
    value_ranges: dict[str, ValueRange] = field(default_factory=dict)
    """Both are set for a fallback with replaced activations, and depend on `budget`."""

    def create_bundle(self, manifest: Manifest) -> Bundle:
        """Return a bundle that can run this graph. `manifest` belongs to the bundle that it is compared with."""
        return Bundle(self.directory, manifest.with_fields(files=hash_files(self.directory), budget=self.budget))

    def get_model_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.directory.rglob("*") if file.is_file())

    def replace_graph(self, bundle: Bundle, choice: Choice) -> None:
        """Replace the graph of the staged `bundle` with this baseline."""
        manifest, outdated_files = bundle.manifest, {*bundle.list_model_files(), *bundle.list_engine_files()}
        for name in outdated_files:
            (bundle.path / name).unlink()
        shutil.copytree(self.directory, bundle.path, dirs_exist_ok=True)
        retained_hashes = {name: digest for name, digest in manifest.files.items() if name not in outdated_files}
        bundle.manifest = manifest.clear_records(AnalysisRecord, ExecutionRecord).with_fields(
            files=retained_hashes | hash_files(self.directory),
            layers=self.layers,
            decisions=self.decisions,
            budget=self.budget,
            replacement=self.replacement,
            input_limits=manifest.input_limits.with_value_ranges(self.value_ranges),
            evaluation=None,
            loop_evaluation=None,
            **render_failure(self.failure, manifest.recipe, self.decisions),
            **render_choice(choice, manifest.recipe, self.layers),
        )


def compare_plans(
    bundle: Bundle, baseline: FloatBaseline, engine_builder: EngineBuilder, bound: Literal["opt", "max"] = "opt"
) -> KernelList | None:
    """Return the kernel list at the `bound` shape, with the latency of `baseline`. Record it if `bound` is opt."""
    manifest = bundle.manifest
    shapes = {spec.name: getattr(spec, bound) for spec in manifest.profiles[-1]}
    log.debug("%s %s: reading the compiler's kernel lists", manifest.source, manifest.precision)
    plan, baseline_plan = (
        engine_builder.list_kernels(directory / MODEL, shapes, manifest.recipe)
        for directory in (bundle.path, baseline.directory)
    )
    if plan is None or baseline_plan is None:
        return None
    plan.set_fp16_baseline(baseline_plan)
    plan.shapes = manifest.describe_shapes(shapes)
    if bound == "opt":
        bundle.update_manifest(plan=plan)
    return plan


def check_estimated_speedup(bundle: Bundle, baseline: FloatBaseline, engine_builder: EngineBuilder) -> Choice | None:
    """Return the reason to prefer `baseline`, unless `bundle` is estimated to be faster.

    It must be faster at the opt and max shapes, with both FP16 and FP32 accumulation.
    """
    has_larger_shapes = any(spec.opt != spec.max for spec in bundle.manifest.profiles[-1])
    for bound in ("opt", "max") if has_larger_shapes else ("opt",):
        if (plan := compare_plans(bundle, baseline, engine_builder, bound)) is None:
            break
        if min(plan.list_speedups(), default=0) <= 1:
            return Choice("not_estimated_faster", shapes=plan.shapes)
    return None


def measure_latency(bundle: Bundle, baseline: FloatBaseline | None, engine_builder: EngineBuilder) -> None:
    """Time the engines of `bundle` and `baseline` at the opt shape."""
    manifest = bundle.manifest
    shapes = manifest.describe_shapes({spec.name: spec.opt for spec in manifest.profiles[-1]})

    def measure_microseconds(runner: EngineRunner) -> float:
        if manifest.generation:
            return measure_step_latency_us(runner, _TIMING_SECONDS)
        case = next(case for case in manifest.cases if case.role == "usual")
        feed = read_batch(bundle.path, manifest.inputs, case).build_feed()
        return runner.measure_latency_us(feed, _TIMING_SECONDS)

    try:
        with EngineRunner(bundle) as runner:
            measured = MeasuredLatency(device=runner.device, shapes=shapes, microseconds=measure_microseconds(runner))
        bundle.update_manifest(measured=measured)
        if baseline is not None:
            with staging.create_scratch_directory(baseline.directory.parent) as scratch_directory:
                has_plugins = manifest.lowering == "plugin"
                kernels = read_plugin_specs(baseline.create_bundle(manifest).load_model()) if has_plugins else {}
                engine = engine_builder.build_file(
                    baseline.directory / MODEL, manifest.profiles, scratch_directory / ENGINE, kernels
                )
                with EngineRunner(Bundle(scratch_directory, manifest.with_fields(engine=engine))) as runner:
                    measured.fp16_microseconds = measure_microseconds(runner)
    except (BuildError, RunError) as error:
        log.info("%s: an engine could not be timed. %s", manifest.source, error)


def get_original_latency(manifest: Manifest) -> OriginalLatency | None:
    """Read the latencies from a manifest that was compared with the graph that has the original activations."""
    measured, latency = manifest.measured, manifest.measured or manifest.plan
    original_microseconds = latency and (latency.fp16_microseconds or (measured and measured.fp32_microseconds))
    if not (latency and original_microseconds):
        return None
    return OriginalLatency(
        microseconds=latency.microseconds, original_microseconds=original_microseconds, is_measured=bool(measured)
    )
