"""Measure the values that each replaced activation receives, and the loss that its replacement adds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ...graphs.replacement.sites import Site
from ..calibration.collectors import find_coprime_stride
from ..calibration.interpreter import Observer
from ..calibration.sensitivity import track_gradient

_BIN_COUNT, _BIN_WIDTH = 255, 0.08
"""Bins are uniform in asinh(x / unit): 8% wide away from zero, out to 13,000 units."""
_UNIT_RANGE = 1e-4, 1.0
"""The unit is the median magnitude, but at most 1, the scale on which an activation's curvature changes."""
_MAX_VALUES_PER_BATCH = 1 << 20
"""A few hundred values for each channel of a wide layer."""


def to_rows(x: Tensor, site: Site) -> Tensor:
    return x.reshape(-1, 1) if site.channel_count == 1 else x.movedim(site.axis, -1).reshape(-1, site.channel_count)


class InputHistogram:
    """For each channel and bin: the number of inputs, and the sum of their outputs' squared gradients."""

    def __init__(self, site: Site) -> None:
        self._site, self._unit = site, 0.0
        self.counts, self.sensitivities = torch.zeros(2, site.channel_count, _BIN_COUNT, dtype=torch.float64)

    @property
    def centers(self) -> Tensor:
        return (self._unit or 1) * torch.sinh((torch.arange(_BIN_COUNT) - _BIN_COUNT // 2) * _BIN_WIDTH)

    def add(self, x: Tensor, _: Tensor, gradient: Tensor) -> None:
        stride = find_coprime_stride(x.numel() // _MAX_VALUES_PER_BATCH)
        rows, weights = (to_rows(tensor, self._site)[::stride] for tensor in (x, gradient))
        if not self._unit:
            self._unit = float(rows.abs().nanmedian().nan_to_num(1).clamp(*_UNIT_RANGE))
        offset = _BIN_COUNT // 2
        bins = (rows / self._unit).asinh_().div_(_BIN_WIDTH).nan_to_num_().round_().clamp_(-offset, offset).long()
        bins = bins.add_(torch.arange(rows.shape[1]).to(x.device) * _BIN_COUNT + offset).reshape(-1)
        squares = weights.double().square_().nan_to_num_(0, 0).reshape(-1)
        for total, mass in ((self.counts, None), (self.sensitivities, squares)):
            total += stride * torch.bincount(bins, mass, total.numel()).cpu().view_as(total)


class ErrorAccumulator:
    """Sums gradient × error over each sample before squaring, since a replacement's errors are correlated."""

    def __init__(self, replacement: Callable[[Tensor], Tensor]) -> None:
        self._replacement = replacement
        self.loss = self.squared_error = self.squared_output = 0.0

    def add(self, x: Tensor, y: Tensor, gradient: Tensor) -> None:
        error = torch.atleast_1d(self._replacement(x) - y).nan_to_num_(0, 0, 0)
        self.squared_error += float(torch.linalg.vector_norm(error)) ** 2
        self.squared_output += float(torch.linalg.vector_norm(y.nan_to_num(0, 0, 0))) ** 2
        effects = error.mul_(gradient).reshape(len(error), -1).sum(1)
        self.loss += float(effects.double().square().nan_to_num(0, 0).sum())


class SiteObserver(Observer):
    """Calls `on_site` with each activation's input and output."""

    needs_unfused_silu = False

    def __init__(self, sites: Mapping[Site, Any]) -> None:
        self._by_first_node = {site.nodes[0]: site for site in sites}
        self._by_output = {site.output: site for site in sites}
        self._inputs: dict[Site, Tensor] = {}

    def on_inputs(self, node: ir.Node, tensors: list[Any]) -> list[Any]:
        if site := self._by_first_node.get(node):
            self._inputs[site] = tensors[node.inputs.index(site.input)].detach()
        return tensors

    def on_output(self, value: ir.Value, tensor: Tensor, inputs: list[Any]) -> Tensor:
        return self.on_site(site, self._inputs.pop(site), tensor) if (site := self._by_output.get(value)) else tensor

    def on_site(self, site: Site, x: Tensor, y: Tensor) -> Tensor:
        raise NotImplementedError


class GradientObserver(SiteObserver):
    """Passes each activation's input, output and output gradient to its accumulators, for one batch."""

    def __init__(self, accumulators: Mapping[Site, Sequence[InputHistogram | ErrorAccumulator]]) -> None:
        super().__init__(accumulators)
        self._accumulators = accumulators

    def on_site(self, site: Site, x: Tensor, y: Tensor) -> Tensor:
        saved, tracked = [(x, y.detach())], track_gradient(y)  # Freed as soon as the hook has run.

        def accumulate(gradient: Tensor) -> None:
            tensors = saved.pop()
            for accumulator in self._accumulators[site]:
                accumulator.add(*tensors, gradient)

        tracked.register_hook(accumulate)
        return tracked
