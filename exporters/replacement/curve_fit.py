"""Fit `a * new(b * x + c) + d` to the old activation, for each channel, by weighted least squares on its histogram."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...graphs.replacement.rewrite import AffineTerms
from ...graphs.replacement.rules import ReplacementRule
from ...graphs.replacement.sites import Site
from ..calibration.interpreter import Interpreter
from ..calibration.operators import OPERATORS
from .statistics import InputHistogram, to_rows

_START_SCALES, _START_SHIFTS = (1, 0.75, 1.4, 0.5, 2, 0.2, 0.05), (0, -0.5, 0.5, 1.5)
"""The starting points for b and c. The error has several local minima, since the new activation has kinks."""
_ITERATION_COUNT = 10
"""Levenberg-Marquardt steps. More reduce the error by under 1%."""
_LOWER_BOUNDS, _UPPER_BOUNDS = (1 / 64, 1 / 64, -16, -np.inf), (64, 16, 16, np.inf)
"""For a, b, c and d. The scales stay positive, so that they fold through a max pool, and moderate enough for FP16."""
_DERIVATIVE_STEP = 0.02
"""Large enough for FP32, and it smooths the kinks."""
_COUNT_WEIGHT, _POOLED_WEIGHT = 2.0, 1e-3
"""Added to a channel's noisy sensitivities: its own counts, and all channels' counts to cover unseen values.

A larger pooled weight would outweigh the small errors of a channel whose values lie in a narrow range.
"""
_MAX_UNFOLDED_ERROR_RATIO = 0.5
"""Terms that need new nodes are used only if they reduce the squared error to this fraction."""
_NEGLIGIBLE_ERROR = 1e-8
"""A relative squared error that is below the rounding error of FP16."""


class _TorchBuilder:
    """Evaluates a catalog entry's subgraph on tensors."""

    def __getattr__(self, op_type: str) -> Callable[..., Tensor]:
        def run_operator(x: Tensor, *inputs: Any, **attributes: Any) -> Tensor:
            dtype = next(item.dtype for item in (x, *inputs) if isinstance(item, Tensor) and item.is_floating_point())
            tensors = (item if isinstance(item, Tensor) else torch.as_tensor(item, dtype=dtype) for item in inputs)
            # The interpreter has no Sign, since its zero gradient would hide the sensitivity of earlier layers.
            return (torch.sign if op_type == "Sign" else OPERATORS[op_type])(x, *tensors, **attributes)

        return run_operator


def create_replacement_function(site: Site, terms: AffineTerms) -> Callable[[Tensor], Tensor]:
    shape = (-1, *[1] * (-site.axis - 1)) if site.channel_count > 1 else ()

    def run_replacement(x: Tensor) -> Tensor:
        a, b, c, d = (torch.from_numpy(term).to(x.device).reshape(shape) for term in vars(terms).values())
        return torch.addcmul(d, site.rule.build_new_subgraph(_TorchBuilder(), torch.addcmul(c, x, b)), a)

    return run_replacement


def evaluate_curves(site: Site, function: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
    """Evaluate `function`, which takes a tensor in the site's layout. The result is (channels, points)."""
    x = points.reshape(-1, *[1] * -site.axis).expand(-1, site.channel_count, *[1] * (-site.axis - 1))
    return to_rows(function(x), site).T


def create_original_function(site: Site, interpreter: Interpreter) -> Callable[[Tensor], Tensor]:
    def run_original(x: Tensor) -> Tensor:
        values = {None: None, **interpreter.constants, site.input: x}
        for node in site.nodes:
            values[node.outputs[0]] = interpreter.run_node(node, [values[value] for value in node.inputs])[0]
        return values[site.output]

    return run_original


def fit_terms(
    site: Site, histogram: InputHistogram, original: Callable[[Tensor], Tensor], adds_shift: bool = False
) -> AffineTerms:
    """Fit the terms that fold into the neighboring weights, and the others if they are worth their nodes.

    Where `a` folds and `d` does not, as before a gate or a padded convolution, `d` is fitted only with `adds_shift`.
    """
    is_used = histogram.counts.any(0)
    is_used[len(is_used) // 2] = True  # An activation whose output has no gradient has an empty histogram.
    x, counts, sensitivities = (
        histogram.centers[is_used],
        histogram.counts[:, is_used],
        histogram.sensitivities[:, is_used],
    )
    weights = (
        _normalize_rows(sensitivities)
        + _COUNT_WEIGHT * _normalize_rows(counts)
        + _POOLED_WEIGHT * _normalize_rows(counts.sum(0))
    )
    problem = _CurveProblem(site.rule, x, evaluate_curves(site, original, x).nan_to_num(0, 0, 0), weights.float())
    input_fold, output_fold = site.input_fold, site.output_fold
    folded = (
        bool(output_fold),
        bool(input_fold),
        bool(input_fold and input_fold.can_shift),
        bool(output_fold and output_fold.can_shift) or adds_shift,
    )
    terms, errors = problem.solve(folded)
    importance = sensitivities.sum(1) + sensitivities.sum(1).mean() + 1e-30
    energy = importance @ (problem.weights * problem.y**2).sum(1).double()
    unfolded = True, True, True, folded[3] or not output_fold
    if unfolded != folded and importance @ errors.double() > _NEGLIGIBLE_ERROR * energy:
        free_terms, free_errors = problem.solve(unfolded)
        if importance @ free_errors.double() < _MAX_UNFOLDED_ERROR_RATIO * (importance @ errors.double()):
            terms = free_terms
    return AffineTerms(*terms.T.contiguous().numpy())


def _normalize_rows(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True).clamp_min(1e-300)


@dataclass
class _CurveProblem:
    """`x` is (bins,), and `y` and `weights` are (channels, bins). Terms are (channels, 4), in the order a, b, c, d."""

    rule: ReplacementRule
    x: Tensor
    y: Tensor
    weights: Tensor

    def solve(self, is_free: tuple[bool, bool, bool, bool]) -> tuple[Tensor, Tensor]:
        """Return the terms and each channel's squared error. A term that is not free stays neutral."""
        terms, errors = self._search_starting_points(is_free)
        mask, damping = torch.tensor(is_free).double(), torch.full_like(errors, 1e-3).double()
        for _ in range(_ITERATION_COUNT if any(is_free[1:3]) else 0):
            a, b, c, d = terms.T[:, :, None]
            u = b * self.x + c
            values = self._evaluate(u)
            slopes = (
                a
                * (self._evaluate(u + _DERIVATIVE_STEP) - self._evaluate(u - _DERIVATIVE_STEP))
                / (2 * _DERIVATIVE_STEP)
            )
            columns = torch.stack([values, slopes * self.x, slopes, torch.ones_like(u), self.y - a * values - d], 1)
            products = ((columns[:, :4] * self.weights[:, None]) @ columns.mT).double().nan_to_num_(0, 0, 0) * mask[
                :, None
            ]
            normal = products[:, :, :4] * mask
            normal += torch.diag_embed(damping[:, None] * normal.diagonal(0, 1, 2) + 1e-20)
            proposal = _clamp_terms(terms + torch.linalg.solve_ex(normal, products[:, :, 4])[0].float())
            proposal_errors = self._compute_errors(proposal)
            is_better = proposal_errors < errors
            terms, errors = (
                torch.where(is_better[:, None], proposal, terms),
                torch.where(is_better, proposal_errors, errors),
            )
            damping *= torch.where(is_better, 0.2, 10)
        return terms, errors

    def _search_starting_points(self, is_free: tuple[bool, bool, bool, bool]) -> tuple[Tensor, Tensor]:
        """Try each starting b and c, with the best a and d for it. The plain replacement wins a tie."""
        best_terms = torch.tensor([1.0, 1, 0, 0]).repeat(len(self.y), 1)
        best_errors, weights = self._compute_errors(best_terms).nan_to_num(np.inf), self.weights
        total = weights.sum(1).clamp_min(1e-30)
        y_mean = (weights * self.y).sum(1) / total * is_free[3]
        weighted_y = weights * (self.y - y_mean[:, None])
        for b, c in itertools.product(
            _START_SCALES[: None if is_free[1] else 1], _START_SHIFTS[: None if is_free[2] else 1]
        ):
            values = self._evaluate(b * self.x + c)
            mean = weights @ values / total * is_free[3]
            a = weighted_y @ values / (weights @ values**2 - total * mean**2).clamp_min(1e-20)
            a = a.clamp(_LOWER_BOUNDS[0], _UPPER_BOUNDS[0]) if is_free[0] else torch.ones_like(a)
            d = y_mean - a * mean
            errors = (weights * torch.addr(self.y - d[:, None], a, values, alpha=-1).square_()).sum(1)
            terms, is_better = (
                torch.stack([a, torch.full_like(a, b), torch.full_like(a, c), d], 1),
                errors < best_errors,
            )
            best_terms, best_errors = (
                torch.where(is_better[:, None], terms, best_terms),
                torch.where(is_better, errors, best_errors),
            )
        return best_terms, best_errors

    def _evaluate(self, u: Tensor) -> Tensor:
        return self.rule.build_new_subgraph(_TorchBuilder(), u)

    def _compute_errors(self, terms: Tensor) -> Tensor:
        a, b, c, d = terms.T[:, :, None]
        return (self.weights * (a * self._evaluate(b * self.x + c) + d - self.y).square_()).sum(1)


def _clamp_terms(terms: Tensor) -> Tensor:
    return terms.clamp(torch.tensor(_LOWER_BOUNDS), torch.tensor(_UPPER_BOUNDS))
