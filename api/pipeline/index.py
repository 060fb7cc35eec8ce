"""`index.html`: the catalog bundles in one directory, with each activation's curve and errors."""

from __future__ import annotations

import collections
import contextlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ...graphs.catalog import CATALOG, CatalogEntry
from ...runtime.bundle import staging
from ...runtime.bundle.cases import read_batch
from ...runtime.bundle.directory import Bundle, read_manifest
from ...runtime.bundle.manifest import Manifest, Precision
from ...runtime.errors import InputError
from ...runtime.execution.simulation import Simulation
from ...runtime.formats import RECIPES
from ...runtime.progress import log
from ...runtime.report import rendering
from ...runtime.report.charts import Axis, Chart

_BIN_COUNT = 120
"""About one bin per two pixels of a chart."""
_POINTS_PER_UNIT = 100
"""The position of the largest difference is reported to two decimals."""
_Points = tuple[np.ndarray, np.ndarray]


@dataclass
class _EntrySummary:
    entry: CatalogEntry
    manifests: dict[Precision, Manifest] = field(default_factory=dict)
    curve: _Points | None = None
    points: _Points | None = None
    """All points from which `curve` is sampled, sorted by input."""
    errors: dict[Precision, _Points] = field(default_factory=dict)

    def get_error(self, precision: Precision) -> float:
        verdict = self.manifests[precision].verdict if precision in self.manifests else None
        return overall.value if verdict and (overall := verdict.find_overall_check()) else np.inf


def write_index(output_directory: Path) -> list[Path]:
    """Write the index page and return its path. An existing file that actforge did not write is not overwritten."""
    page = output_directory / rendering.INDEX
    if page.exists() and not rendering.is_generated_page(page):
        log.info("%s was not written by actforge, so it is not overwritten.", page)
        return []
    summaries = {
        name: summary
        for name, entry in CATALOG.items()
        if (summary := _summarize_entry(output_directory, entry)).manifests
    }
    manifests = [manifest for summary in summaries.values() for manifest in summary.manifests.values()]
    statuses = {manifest.verdict.status if manifest.verdict else "" for manifest in manifests}
    precisions = [name for name in RECIPES if any(manifest.precision == name for manifest in manifests)]
    ranked_by = max(
        precisions,
        key=lambda name: (sum(name in x.manifests for x in summaries.values()), RECIPES[name].max_error),
        default="",
    )
    plotted = [summary for summary in summaries.values() if summary.curve]
    pairs = [
        (summary, mobile)
        for summary in plotted
        if (mobile := summaries.get(summary.entry.mobile or "")) and mobile.curve
    ]
    text = rendering.render_html(
        "index",
        cards=sorted(summaries.values(), key=lambda summary: summary.get_error(ranked_by)),
        ranked_by=ranked_by,
        precisions=precisions,
        rounding=[name for name in precisions if RECIPES[name].is_reduced_precision],
        status="failed" if "failed" in statuses else "passed" if statuses == {"passed"} else "",
        verdicts=collections.Counter(m.verdict.describe() if m.verdict else "not validated" for m in manifests),
        pairs=[
            (smooth, mobile, _plot_curves(smooth, mobile), _describe_difference(smooth, mobile))
            for smooth, mobile in pairs
        ],
        curves=[
            (summary, _plot_curves(summary), _plot_errors(summary) if summary.errors else None) for summary in plotted
        ],
    )
    staging.write_text(page, text)
    for manifest in manifests:
        Bundle(output_directory / manifest.source / manifest.precision, manifest).write_report()
    return [page]


def _summarize_entry(output_directory: Path, entry: CatalogEntry) -> _EntrySummary:
    summary = _EntrySummary(entry)
    for precision in RECIPES:
        path = output_directory / entry.name / precision
        with contextlib.suppress(InputError):
            if (manifest := read_manifest(path)).source == entry.name:
                if entry.elementwise:
                    _measure_curves(summary, Bundle.open(path))
                summary.manifests[precision] = manifest
    return summary


def _measure_curves(summary: _EntrySummary, bundle: Bundle) -> None:
    """Compute the curve and errors from the max-shape batch, in equal-width bins of the input range."""
    manifest = bundle.manifest
    batch = read_batch(bundle.path, manifest.inputs, next(case for case in manifest.cases if case.role == "largest"))
    x, y = batch.inputs["x"].ravel(), batch.expected[0].values.ravel()
    order = np.argsort(x)
    bin_starts = np.unique(np.searchsorted(x[order], np.linspace(x.min(), x.max(), _BIN_COUNT)).clip(max=len(x) - 1))
    summary.curve, summary.points = (x[order[bin_starts]], y[order[bin_starts]]), (x[order], y[order])
    if manifest.recipe.is_reduced_precision:
        error = np.abs(Simulation(bundle.load_model()).run(batch.inputs)[0].ravel() - y)
        summary.errors[manifest.precision] = summary.curve[0], np.maximum.reduceat(error[order], bin_starts)


def _describe_difference(smooth: _EntrySummary, mobile: _EntrySummary) -> str:
    assert smooth.points is not None and mobile.points is not None
    bound = int(min(abs(summary[0][end]) for summary in (smooth.points, mobile.points) for end in (0, -1)))
    x = np.linspace(-bound, bound, 2 * bound * _POINTS_PER_UNIT + 1)
    deltas = np.abs(np.interp(x, *mobile.points) - np.interp(x, *smooth.points))
    return (
        f"From {-bound} to {bound}, {mobile.entry.name} differs from {smooth.entry.name} by {deltas.mean():.2g} on "
        f"average, and by at most {deltas.max():.2g}, at x = {x[deltas.argmax()]:.2f}."
    )


def _plot_curves(*summaries: _EntrySummary) -> Chart:
    curves = [summary.curve for summary in summaries if summary.curve]
    ranges = [(float(min(c[i].min() for c in curves)), float(max(c[i].max() for c in curves))) for i in (0, 1)]
    x, y = Axis.create_linear("Input", *ranges[0]), Axis.create_linear("Output", *ranges[1])
    chart = Chart(" and ".join(summary.entry.name for summary in summaries), 310, 165, x, y)
    for curve, style in zip(curves, ("curve", "mobile"), strict=False):
        chart.add_line(*curve, style)
    return chart


def _plot_errors(summary: _EntrySummary) -> Chart:
    x = next(iter(summary.errors.values()))[0]
    error_axis = Axis.create_logarithmic(
        "Absolute error", (value for _, error in summary.errors.values() for value in error.tolist())
    )
    chart = Chart(
        f"Errors of {summary.entry.name}",
        310,
        150,
        Axis.create_linear("Input", float(x.min()), float(x.max())),
        error_axis,
    )
    for precision, points in summary.errors.items():
        chart.add_line(*points, precision)
    return chart
