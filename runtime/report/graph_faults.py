"""Describe a failed verdict that reduced precision did not cause."""

from __future__ import annotations

from ..bundle.manifest import Manifest
from ..formats import FP32, RECIPES

LOW_SIMULATED_LOSS = 0.1
"""The normalized loss at a third of the allowed error. Rounding at other points does not triple an error."""
_GPU_RUNNERS = ("engine", "onnxruntime-cuda")


def describe_graph_fault(manifest: Manifest) -> str:
    """Return the cause, or an empty string if the bundle has not failed or its precision may be the cause."""
    verdict, trace = manifest.verdict, manifest.trace
    if verdict is None or not verdict.failures or manifest.replacement:
        return ""
    if manifest.recipe.is_reduced_precision:
        if trace is None or not trace.unexplained:
            return ""
        return (
            f"The graph differs from the model even when it is computed in FP32, so the cause is its "
            f"{manifest.recipe.title} weights or a fault in capture. If the precision fp32 fails too, it is the latter."
        )
    if _meets_default_budget(manifest):
        return (
            f"The graph meets FP32's default budget of {RECIPES[FP32.name].max_error:g}, and fails only the stricter "
            "budget or the metric that was given."
        )
    if is_kernel_fault(manifest):
        return "The FP32 graph matches the model in simulation, so this is a fault in a GPU kernel."
    suspect = " or in a GPU kernel" if verdict.runner in _GPU_RUNNERS and trace is None else ""
    return (
        f"This is a fault in capture{suspect}: the FP32 graph does not compute what the model does. "
        "No other precision, pin or budget corrects that."
    )


def is_kernel_fault(manifest: Manifest) -> bool:
    """Whether the run on a GPU failed although the simulation is well inside the budget."""
    verdict, trace = manifest.verdict, manifest.trace
    has_failed_on_gpu = verdict is not None and bool(verdict.failures) and verdict.runner in _GPU_RUNNERS
    return has_failed_on_gpu and not manifest.shortfall and trace is not None and trace.cost < LOW_SIMULATED_LOSS


def _meets_default_budget(manifest: Manifest) -> bool:
    checks = manifest.verdict.checks if manifest.verdict else []
    failed_checks, scale = [x for x in checks if not x.passed], RECIPES[FP32.name].max_error / manifest.budget.error
    return len(failed_checks) >= len(manifest.failures) and all(
        check.kind == "metric" or check.value <= (check.limit or 0) * scale for check in failed_checks
    )
