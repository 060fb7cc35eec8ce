"""Write fitted replacements into a copy of the graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from .. import cleanup, edit
from ..edit import get_name
from ..layers import WeightedLayer, reshape_along_axis
from .rules import ReplacementRule
from .sites import Site, find_sites


@dataclass(frozen=True)
class AffineTerms:
    """For each channel: `output_scale * new(input_scale * x + input_shift) + output_shift` approximates `old(x)`."""

    output_scale: np.ndarray
    input_scale: np.ndarray
    input_shift: np.ndarray
    output_shift: np.ndarray


@dataclass(frozen=True)
class LayerCorrection:
    """What to add to a layer's weight matrix, (outputs, inputs), and to its bias."""

    weights: np.ndarray | None
    bias: np.ndarray | None

    def scale(self, factor: float) -> LayerCorrection:
        return LayerCorrection(*(None if array is None else array * factor for array in (self.weights, self.bias)))


def replace_activations(
    model: ir.Model,
    rules: Sequence[ReplacementRule],
    terms: Mapping[str, AffineTerms],
    corrections: Mapping[str, LayerCorrection],
) -> ir.Model:
    """`terms` is keyed by the name of each activation's output, and `corrections` by the name of each layer."""
    model = model.clone()
    for node in model.graph:
        if correction := corrections.get(get_name(node)):
            _correct_layer(WeightedLayer(node, 1), correction)
    sites = {site: terms[get_name(site.output)] for site in find_sites(model.graph, rules)}
    for site, site_terms in sites.items():
        if site.output_fold:
            site.output_fold.apply(site_terms.output_scale, site_terms.output_shift * site.output_fold.can_shift)
    for site, site_terms in reversed(sites.items()):  # A site's output can be the next site's input.
        _replace_subgraph(site, site_terms)
    for site, site_terms in sites.items():
        if site.input_fold:
            site.input_fold.apply(site_terms.input_scale, site_terms.input_shift)
    cleanup.finalize_graph(model)
    return model


def _correct_layer(layer: WeightedLayer, correction: LayerCorrection) -> None:
    if correction.bias is not None:
        layer.add_bias(correction.bias)
    if correction.weights is not None:
        weights = layer.from_weight_matrix(layer.get_weight_matrix() + correction.weights)
        edit.set_constant(layer.node, 1, np.ascontiguousarray(weights))


def _replace_subgraph(site: Site, terms: AffineTerms) -> None:
    """Build the new activation, with a Mul or an Add for each term that is neither neutral nor folded."""
    anchor = site.nodes[-1]
    anchor.metadata_props[edit.MODULE_KEY] = site.module
    op = edit.Tape(anchor)

    def apply_term(op_type: str, x: ir.Value, term: np.ndarray) -> ir.Value:
        if (term == (op_type == "Mul")).all():
            return x
        return getattr(op, op_type)(x, reshape_along_axis(term, 0, -site.axis) if len(term) > 1 else term[0])

    x = site.input
    if site.input_fold is None:
        x = apply_term("Add", apply_term("Mul", x, terms.input_scale), terms.input_shift)
    y = site.rule.build_new_subgraph(op, x)
    if site.output_fold is None:
        y = apply_term("Add", apply_term("Mul", y, terms.output_scale), terms.output_shift)
    elif not site.output_fold.can_shift:
        y = apply_term("Add", y, terms.output_shift / terms.output_scale)
    edit.replace_uses(site.output, y)
