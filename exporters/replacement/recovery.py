"""Fit each replaced activation, refit the layers after it, and find the subsets that meet a budget."""

from __future__ import annotations

import bisect
import collections
import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ...graphs.edit import get_name
from ...graphs.replacement.rewrite import AffineTerms, replace_activations
from ...graphs.replacement.rules import ReplacementRule
from ...graphs.replacement.sites import Site, find_sites
from ...runtime.bundle.manifest import Budget
from ...runtime.bundle.replacement import ReplacedActivation
from ...runtime.progress import iter_with_progress, log
from ..calibration.calibrator import TorchCalibrator
from ..calibration.devices import run_on_fastest_device
from ..calibration.interpreter import Interpreter
from ..data.splits import Feeds
from .curve_fit import create_original_function, create_replacement_function, fit_terms
from .layer_refit import refit_layers
from .statistics import ErrorAccumulator, GradientObserver, InputHistogram
from .summary import summarize_site

_HISTOGRAM_STRIDE, _MIN_HISTOGRAM_BATCHES = 2, 8
"""Four terms for each channel need far fewer samples than the refit of a layer does."""
_MIN_SHIFT_GAIN, _MIN_RELATIVE_SHIFT_GAIN = 0.003, 0.2
"""A shift that needs an Add must save this fraction of the budget, and this fraction of an activation's mean loss."""
_CORRECTION_FACTORS = (0, 0.6, 1)
"""The fractions of the layers' corrections to simulate. On few samples they overfit, and a part generalizes better."""


@dataclass(frozen=True)
class RecoveredModel:
    original: ir.Model
    graph: ir.Model
    """The FP32 graph with the replacements."""
    terms: dict[str, AffineTerms]
    activations: list[ReplacedActivation]

    def find_passing_rules(self, calibrator: TorchCalibrator, max_loss: float) -> tuple[list[ReplacementRule], int]:
        """Return rules for as many of the cheapest modules as `max_loss` allows, and their number of activations.

        No layer is refitted here, so a run with these rules has at most the simulated loss.
        """
        shares = collections.defaultdict[tuple[str, str, str], float](float)
        for item in self.activations:
            shares[item.old, item.new, item.module] += item.share
        # A pattern also selects submodules, which may be costlier or not have been requested.
        nameable = [
            key for key in shares if not any(key[0] == old and x.startswith(f"{key[2]}.") for old, _, x in shares)
        ]
        ordered = sorted(nameable, key=shares.__getitem__)

        def create_rules(count: int) -> list[ReplacementRule]:
            patterns = collections.defaultdict[tuple[str, str], list[str]](list)
            for old, new, module in (key for key in nameable if key in ordered[:count]):
                patterns[old, new].append(module)
            return [ReplacementRule(*names, tuple(modules)) for names, modules in patterns.items()]

        @functools.cache
        def is_over_max_loss(count: int) -> bool:
            log.debug("trying the replacement in %d of %d modules", count, len(shares))
            return (
                calibrator.simulate(replace_activations(self.original, create_rules(count), self.terms, {})).loss
                > max_loss
            )

        if not ordered or is_over_max_loss(1):
            return [], 0
        rules = create_rules(bisect.bisect_left(range(1, len(ordered) + 1), True, 1, key=is_over_max_loss))
        return rules, len(find_sites(self.original.graph, rules))


def recover_accuracy(
    model: ir.Model, rules: Sequence[ReplacementRule], calibrator: TorchCalibrator, requested_budget: Budget
) -> RecoveredModel:
    """The fit minimizes the loss under `calibrator.budget`. A search sample that fails `requested_budget` joins it."""
    sites, feeds = find_sites(model.graph, rules), calibrator.calibration_feeds
    histogram_feeds = feeds[:: _HISTOGRAM_STRIDE if len(feeds) >= _HISTOGRAM_STRIDE * _MIN_HISTOGRAM_BATCHES else 1]
    terms, activations = _fit_activations(model, sites, calibrator, histogram_feeds)
    outlier_calibrator = dataclasses.replace(calibrator, budget=requested_budget, outlier_feeds={})
    outlier_calibrator.simulate(replace_activations(model, rules, terms, {}))
    if outlier_feeds := [feed.copy for feed in outlier_calibrator.outlier_feeds.values()]:
        terms, activations = _fit_activations(model, sites, calibrator, [*histogram_feeds, *outlier_feeds])
    replacements = {site: create_replacement_function(site, terms[get_name(site.output)]) for site in sites}
    corrections = run_on_fastest_device(model, functools.partial(refit_layers, model, replacements, feeds))

    def simulate_corrections(factor: float) -> tuple[float, ir.Model]:
        scaled = {name: correction.scale(factor) for name, correction in corrections.items() if factor}
        simulation = calibrator.simulate(graph := replace_activations(model, rules, terms, scaled))
        log.debug("trying %.0f%% of each layer's correction: %s", 100 * factor, simulation.worst_check)
        return simulation.loss, graph

    _, graph = min(map(simulate_corrections, _CORRECTION_FACTORS if corrections else [0]), key=lambda pair: pair[0])
    return RecoveredModel(model, graph, terms, activations)


def _fit_activations(
    model: ir.Model, sites: Sequence[Site], calibrator: TorchCalibrator, feeds: Feeds
) -> tuple[dict[str, AffineTerms], list[ReplacedActivation]]:
    interpreter = Interpreter(model)
    histograms = calibrator.collect_with_gradients(
        model,
        feeds,
        lambda _: {site: [InputHistogram(site)] for site in sites},
        GradientObserver,
        "measuring activations",
    )
    originals = {site: create_original_function(site, interpreter) for site in sites}
    candidates = {
        site: [
            fit_terms(site, histograms[site][0], originals[site], adds_shift)
            for adds_shift in ((False, True) if site.output_fold and not site.output_fold.can_shift else (False,))
        ]
        for site in iter_with_progress(sites, "fitting activation")
    }
    errors = calibrator.collect_with_gradients(
        model,
        calibrator.search_feeds,
        lambda _: {
            site: [ErrorAccumulator(create_replacement_function(site, terms)) for terms in candidates[site]]
            for site in sites
        },
        GradientObserver,
        "ranking replacements",
    )
    min_gain = max(
        _MIN_SHIFT_GAIN * len(calibrator.search_feeds),
        _MIN_RELATIVE_SHIFT_GAIN * sum(errors[site][0].loss for site in sites) / len(sites),
    )
    indices = {site: int(errors[site][0].loss - errors[site][-1].loss > min_gain) for site in sites}
    terms = {site: candidates[site][index] for site, index in indices.items()}
    total_loss = sum(errors[site][index].loss for site, index in indices.items())
    activations = [
        summarize_site(
            site,
            histograms[site][0],
            (originals[site], create_replacement_function(site, terms[site])),
            errors[site][index],
            total_loss,
        )
        for site, index in indices.items()
    ]
    return {get_name(site.output): terms[site] for site in sites}, activations
