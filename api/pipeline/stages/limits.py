"""Generate tail inputs beyond a bundle's samples, and measure the input limits that it must enforce."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from ....exporters.data.references import ReferenceRunner
from ....exporters.data.samples import LazyBatch
from ....exporters.data.splits import DatasetSplit
from ....exporters.data.validation import is_varied_float
from ....exporters.limits.indices import find_index_ranges
from ....exporters.limits.probing import LimitSearch
from ....exporters.limits.ranges import InputStatistics, collect_statistics, compute_input_gradients
from ....exporters.limits.scalars import measure_scalar_range
from ....graphs import edit
from ....runtime.bundle.directory import Bundle
from ....runtime.bundle.input_limits import InputLimits, ValueRange
from ....runtime.errors import InputError, RunError
from ....runtime.execution.onnx_runtime import CpuRunner, SimulationRunner
from ....runtime.progress import log
from ....runtime.shapes import Feed, cast_feed
from ....runtime.validation.comparator import Comparator

_MEAN_CHECKS = ("error", "divergence", "mismatch")
_POPULATION_SIZE = 10_000
"""Quantized ranges should cover the maximum of this many samples. For n normal samples it grows as sqrt(log n)."""
_MAX_TAIL_GAIN = 2
"""The gain for ten calibration samples, which is the minimum count."""
_ACCEPTED_GAIN = 1.25
"""Unseen data often exceeds the calibration range by this factor, so `load` accepts it."""


@dataclass
class _TailBatch(LazyBatch):
    means: dict[str, float] = field(default_factory=dict)
    gain: float = 1

    def __call__(self) -> Feed:
        feed = super().__call__()
        return feed | {name: mean + self.gain * (feed[name] - mean) for name, mean in self.means.items()}


@dataclass
class InputAnalyzer:
    model: ir.Model
    """The FP32 graph."""
    reference_runner: ReferenceRunner
    split: DatasetSplit
    state_names: list[str]
    """The names of the recurrent state inputs."""

    @functools.cached_property
    def model_limits(self) -> InputLimits:
        """The limits that hold at every precision."""
        split, graph = self.split, self.model.graph
        feed = split.validation_samples.read_batch(range(split.get_batch_size("min")), split.get_shapes("min"))
        index_ranges = find_index_ranges(graph, feed, self.reference_runner.source.run_reference)
        return InputLimits(index_ranges=index_ranges, handles_nan=self._has_nan_check())

    @functools.cached_property
    def tail_batches(self) -> list[_TailBatch]:
        """Calibration batches, scaled up to represent the tail of their distribution.

        Empty for token IDs and bounded inputs such as pixels, and if the model is undefined on the scaled inputs.
        """
        means = {name: item.mean for name, item in self._statistics.items() if not item.is_bounded}
        sample_count = max(2, self.split.count_calibration_samples())
        gain = min(math.sqrt(math.log(_POPULATION_SIZE, sample_count)), _MAX_TAIL_GAIN)
        lazy_batches = [
            _TailBatch(x.samples, x.positions, means=means, gain=gain) for x in self.split.get_tail_batches()
        ]
        try:
            outputs = (
                y
                for lazy_batch in lazy_batches
                if means
                for y in self.reference_runner.source.run_reference(lazy_batch())
            )
            return lazy_batches if means and not any(np.isnan(y).any() for y in outputs) else []
        except InputError:
            return []

    def measure_value_ranges(self, bundle: Bundle, is_elementwise: bool) -> dict[str, ValueRange]:
        scalars = (spec for spec in self.split.layout.profile if not spec.min and spec.dtype != "bool")
        scalar_names = [spec.name for spec in scalars if spec.name not in self.state_names]
        if not self._statistics and not scalar_names:
            return {}
        manifest, reference_runner, feed = bundle.manifest, self.reference_runner, self._probe_feed
        log.debug("%s %s: measuring the input limits", manifest.source, manifest.precision)
        gradients = functools.cache(
            lambda: compute_input_gradients(self.model, feed, manifest.outputs, manifest.budget)
        )
        ranges = {name: x.create_range(lambda name=name: gradients().get(name)) for name, x in self._statistics.items()}
        with (CpuRunner if manifest.backend == CpuRunner.name else SimulationRunner)(bundle) as runner:

            def is_within_budget(probe: Feed) -> bool:
                comparator = Comparator(manifest.outputs, manifest.budget)
                try:
                    with np.errstate(all="ignore"):
                        batch = reference_runner.create_batch(
                            "data", probe, reference_runner.source.run_reference(probe)
                        )
                        comparator.add(batch, runner.run(cast_feed(manifest.inputs, probe)), "")
                except (InputError, RunError):  # The model itself is undefined for `probe`.
                    return False
                return not comparator.errors and all(
                    check.passed for check in comparator.compute_checks() if check.kind in _MEAN_CHECKS
                )

            feeds = self.split.get_real_batches() if scalar_names else []
            scalar_ranges = {name: measure_scalar_range(name, feeds, is_within_budget) for name in scalar_names}
            if not ranges:
                return scalar_ranges
            search = LimitSearch(ranges, feed, is_within_budget)
            bounded_names = [name for name, item in self._statistics.items() if item.is_bounded]
            realistic_batches = [
                *self.split.get_search_batches(manifest.recipe),
                *(replace(x, gain=_ACCEPTED_GAIN) for x in self.tail_batches),
            ]
            limits = search.find_limits(bounded_names, (lazy_batch() for lazy_batch in realistic_batches))
            if is_elementwise:
                search.disable_redundant_bounds()
        return limits | scalar_ranges

    def _has_nan_check(self) -> bool:
        """Whether the graph tests for NaN, other than in an attention's guard against a fully masked row."""
        nan_checks = (
            node
            for node in self.model.graph.all_nodes()
            if node.op_type == "IsNaN" or (node.op_type == "Equal" and node.inputs[0] is node.inputs[1])
        )
        return any(
            not edit.match_producer(edit.skip_data_movement(edit.get_input(node)), "Softmax") for node in nan_checks
        )

    @functools.cached_property
    def _probe_feed(self) -> Feed:
        return self.split.get_probe_batch()()

    @functools.cached_property
    def _statistics(self) -> dict[str, InputStatistics]:
        """Statistics of the float inputs, excluding masks and states."""
        float_specs = [
            x for x in self.split.layout.batched_inputs if x.dtype == "float32" and x.name not in self.state_names
        ]
        specs = [spec for spec in float_specs if is_varied_float(self._probe_feed[spec.name])]
        return (
            collect_statistics(specs, (lazy_batch() for lazy_batch in self.split.get_calibration_batches()))
            if specs
            else {}
        )
