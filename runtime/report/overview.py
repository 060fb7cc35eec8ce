"""The sentences that start a report and the terminal output: the verdict, the changes, and the speedup."""

from __future__ import annotations

from ..bundle.manifest import Manifest, compute_mac_fraction
from ..formats import RECIPES
from . import speed
from .formatting import format_count, format_list
from .graph_faults import describe_graph_fault

_SAMPLE_NOUNS = {"held out": "held-out sample", "generated": "generated sample", "example": "example input"}


def describe_bundle(manifest: Manifest) -> list[str]:
    sentences = (
        _describe_verdict(manifest),
        describe_half_precision(manifest),
        describe_graph_fault(manifest) or _describe_changes(manifest),
        _describe_speedup(manifest),
    )
    return list(filter(None, sentences))


def describe_half_precision(manifest: Manifest) -> str:
    if (record := manifest.half_precision) is None:
        return ""
    titles = format_list([RECIPES[name].title for name in record.formats])
    comparison = (
        "The model as written was not compared with that reference."
        if record.error is None
        else f"The model as written has a relative error of {record.error:.2g} against that reference."
    )
    return f"The model's code uses {titles}, and the reference is the same code computed in FP32. {comparison}"


def format_main_metrics(manifest: Manifest) -> str:
    """Return the verdict's task-level metrics, or otherwise its overall error."""
    verdict = manifest.verdict
    overall = verdict and verdict.find_overall_check()
    return (verdict and verdict.format_task_metrics()) or (f"{overall.measure} {overall.value:.2g}" if overall else "")


def _describe_verdict(manifest: Manifest) -> str:
    verdict = manifest.verdict
    if verdict is None:
        return "This bundle is not validated, so nothing shows yet that it computes what the model does."
    samples = format_count(
        verdict.samples, "new sample" if manifest.later_evaluation else _SAMPLE_NOUNS[manifest.samples]
    )
    metrics = f": {text}" if (text := format_main_metrics(manifest)) else ""
    return f"This bundle {'had only a ' * (verdict.status == 'smoke test')}{verdict.describe()} on {samples}{metrics}."


def _describe_changes(manifest: Manifest) -> str:
    recipe = manifest.recipe
    if not recipe.is_reduced_precision:
        return "actforge wrote the model as an FP32 graph, and rounded nothing."
    fractions = sorted(
        (fraction, x.title) for x in RECIPES.values() if (fraction := compute_mac_fraction(manifest.layers, x.name))
    )
    parts = [f"{fraction:.1%} in {title}" for fraction, title in reversed(fractions)]
    if len(parts) > 1:
        description = f"Of the layers' MACs, actforge put {format_list(parts)}"
    else:
        description = (
            f"actforge put {'every layer' if parts else 'the graph'} in {fractions[0][1] if parts else recipe.title}"
        )
    transformed_modules = {
        name for item in manifest.decisions if item.averted for name in item.modules or [item.module]
    }
    return (
        f"{description}, and gave {format_count(len(transformed_modules), 'module')} extra care for accuracy."
        if transformed_modules
        else f"{description}."
    )


def _describe_speedup(manifest: Manifest) -> str:
    kernel_list, measured = manifest.plan, manifest.measured
    if manifest.failures:
        return "It gains nothing as it is, since a bundle that failed does not load."
    if measured is None and not manifest.uses_engine:
        return "Its speed is not known, since only `deploy` measures it."
    if (latency := measured or kernel_list) is None:
        return "Its speed is not known, since " + (
            "the builder listed no kernels." if manifest.engine else "it has no engine."
        )
    device_text = f"On {measured.device}" if measured else f"On NVIDIA's {kernel_list and kernel_list.gpu_model}"
    subject = "its speed is" if speed.list_speedups(manifest) else "a call takes"
    article = "a" if measured else "an"
    return f"{device_text}, at the shape {latency.shapes}, {subject} {article} {speed.summarize_speed(manifest)}."
