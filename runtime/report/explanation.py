"""Describe a manifest's trace and decisions: which modules lost accuracy, and what to try next."""

from __future__ import annotations

import math
import shlex
from dataclasses import dataclass

from ..bundle.manifest import Case, DecisionRecord, Manifest, ModuleTrace
from ..engine.performance import ModuleLatency
from ..formats import FP32, QUANTIZED_DTYPES, FloatFormat
from .formatting import format_budget_usage, format_module_name
from .graph_faults import LOW_SIMULATED_LOSS, describe_graph_fault, is_kernel_fault
from .replacement import describe_replacement
from .speed import ModuleTime, describe_speed, group_by_module

_MIN_ADVICE_FRACTION = 0.1
"""A module with a smaller fraction of the error cannot change a verdict, whatever its precision."""
_MIN_SUMMARY_LOSS = 0.5
"""A transform that avoided a smaller normalized loss did not decide the verdict."""
_HIGH_CLIPPED_FRACTION = 1e-3
"""Well-calibrated ranges clip about one value in ten thousand."""


@dataclass
class Finding:
    trace: ModuleTrace
    actions: list[str]
    """The decisions that actforge made for this module, with their reasons."""
    advice: str
    """Empty unless the bundle failed validation."""

    @property
    def range_summary(self) -> str:
        item = self.trace
        if item.limit is None:
            return ""
        clipped = f", so {100 * item.clipped:.2g}% of the values do not fit" if item.clipped else ""
        limit_text = f"{item.limit:,.0f}" if 100 <= item.limit < 1e6 else f"{item.limit:.3g}"
        return f"{item.peak:.3g}, where {item.precision.upper()} holds {limit_text}{clipped}"

    @property
    def action_summary(self) -> str:
        return "; ".join(self.actions) or f"computed it in {self.trace.precision.upper()}, with no repair"


@dataclass
class Explanation:
    path: str
    summary: list[str]
    findings: list[Finding]
    """In descending order of error fraction."""
    repairs: list[DecisionRecord]
    """In descending order of avoided loss."""
    speed: list[str]
    times: list[ModuleTime]
    """In descending order of estimated latency."""
    latencies: list[ModuleLatency]
    """Measured by ONNX Runtime, in descending order."""

    @classmethod
    def from_manifest(cls, path: str, manifest: Manifest) -> Explanation:
        actions: dict[str, list[str]] = {}
        for decision in manifest.decisions:
            for module in decision.modules or [decision.module]:
                actions.setdefault(module, []).append(f"{decision.action} ({decision.reason})")
        trace = manifest.trace
        modules = sorted(trace.modules if trace else [], key=lambda item: -item.share)
        needs_advice = (
            manifest.failures and manifest.shortfall_kind != "replacement" and not describe_graph_fault(manifest)
        )
        findings = [
            Finding(
                item,
                actions.get(item.module, []),
                _format_advice(item, modules, manifest.recipe.float_format) if needs_advice else "",
            )
            for item in modules
        ]
        repairs = sorted((item for item in manifest.decisions if item.averted), key=lambda item: -item.averted)
        times = group_by_module(manifest.plan) if manifest.plan else []
        latencies = manifest.session_profile.modules if manifest.session_profile else []
        return cls(
            path,
            describe_replacement(manifest) + _summarize_trace(manifest, modules, repairs),
            findings,
            repairs,
            describe_speed(manifest),
            times,
            latencies,
        )


def select_trace_case(manifest: Manifest) -> tuple[Case, int]:
    """Return the case and sample index where validation failed, or otherwise the opt-shape case and 0."""
    checks = manifest.verdict.checks if manifest.verdict and manifest.failures else []
    cases = {case.file: case for case in manifest.cases}
    for check in sorted(checks, key=lambda check: check.passed):
        if check.case is not None and check.case in cases:
            return cases[check.case], check.sample or 0
    return next(case for case in manifest.cases if case.role == "usual"), 0


def _summarize_trace(manifest: Manifest, modules: list[ModuleTrace], repairs: list[DecisionRecord]) -> list[str]:
    trace, lines = manifest.trace, []
    if fault := describe_graph_fault(manifest):
        return [fault, *_locate_graph_fault(manifest)]
    if trace is None:
        is_pure_fp32 = manifest.actual_precision == FP32.name and (
            manifest.recipe.is_reduced_precision or not manifest.failures
        )
        if (manifest.generation or not manifest.uses_engine) and not is_pure_fp32:
            return ["This bundle has no trace of its error. Its graph can be traced only while it is exported."]
        return [
            "No tensor is rounded at FP32."
            if is_pure_fp32
            else "The error is not traced yet. `actforge explain` does that."
        ]
    if is_kernel_fault(manifest):
        lines.append(
            "The simulation is well inside the budget where the GPU's run is not, which points to a kernel there. "
            "Try another TensorRT version, or pin suspect modules to fp32."
        )
    elif manifest.generation and manifest.failures and not manifest.shortfall and trace.cost < LOW_SIMULATED_LOSS:
        lines.append(
            "Without its cache the graph is well inside the budget, which points to the cache or to long texts."
        )
    elif modules and modules[0].share:
        worst = modules[0]
        lines.append(f"{worst.module} adds the most error: {worst.share:.0%} of it.")
    else:
        lines.append("No module adds any rounding error.")
    if trace.guessed:
        lines.append(f"The shares of the modules before {' and '.join(trace.guessed)} are only rough estimates.")
    if repairs and repairs[0].averted >= _MIN_SUMMARY_LOSS:
        repair = repairs[0]
        effect = "left FP16's range" if math.isinf(repair.averted) else f"used {format_budget_usage(repair.averted)}"
        lines.append(
            f"Without its repair, {format_module_name(repair.module)} would have {effect}. It was {repair.action}."
        )
    return lines


def _locate_graph_fault(manifest: Manifest) -> list[str]:
    trace = manifest.trace
    if trace is None or not trace.unexplained:
        return []
    if trace.diverges is None:
        return ["To find the module where that starts, run `actforge explain` with the model as --source."]
    location = format_module_name(trace.diverges)
    return [f"That starts in {location}. Look there for state, or code that acts differently when exported."]


def _format_advice(item: ModuleTrace, modules: list[ModuleTrace], float_format: FloatFormat) -> str:
    if item.share < _MIN_ADVICE_FRACTION:
        return ""
    title = item.precision.upper()
    if item.precision in QUANTIZED_DTYPES:
        clipping_advice = f"Give --data that covers these inputs, which lie past its {title} range. Or keep"
        return (
            f"{clipping_advice if item.clipped > _HIGH_CLIPPED_FRACTION else 'Keep'} it in {float_format.title}: "
            f"{_format_pin_flags(float_format.name, item)}"
        )
    if item.clipped:
        pins = _format_pin_flags("fp32", item, *(other for other in modules if other.fed_by == item.module))
        return f"It overflows {title}. Give --data with such inputs, so that it is rescaled. Or keep it in FP32: {pins}"
    producers = (other for other in modules if other.module == item.fed_by)
    return f"Keep it and its input in FP32: {_format_pin_flags('fp32', item, *producers)}"


def _format_pin_flags(precision: str, item: ModuleTrace, *others: ModuleTrace) -> str:
    if not item.is_module:
        return "--pin takes modules, and this operator is in none. To pin it, move this operator into a module."
    return " ".join(f"--pin {shlex.quote(f'{x.module}={precision}')}" for x in (item, *others) if x.is_module)
