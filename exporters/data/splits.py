"""Split the dataset into calibration, search and validation samples, with counts that depend on the model's MACs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ...graphs.signature import estimate_macs
from ...runtime.bundle.manifest import Role
from ...runtime.formats import Recipe
from ...runtime.shape_rules import get_axis_sizes
from ...runtime.shapes import BOUNDS, Bound, Feed, Shape
from .dataset import HELD_OUT_FRACTION, Dataset
from .rollouts import Rollouts
from .samples import LazyBatch, Samples, from_example, sample_stratified

Feeds = Sequence[Callable[[], Feed]]


@dataclass(frozen=True)
class _SampleLimits:
    """A stage uses as many samples as `macs` and `input_bytes` allow, clamped to [`min_samples`, `max_samples`].

    Two CPU cores compute about 5e10 MACs per second.
    """

    macs: float
    input_bytes: float
    min_samples: int
    max_samples: int


_VALIDATION_LIMITS = _SampleLimits(6e11, 2e8, 16, 4096)
"""Validation samples are stored, so `input_bytes` bounds the bundle size."""
_CALIBRATION_LIMITS = _SampleLimits(8e11, 1.3e8, 12, 2048)
"""The highest limits, since covariances need more rows than columns. Scales converge by 2,048 samples."""
_STATS_LIMITS = _SampleLimits(2.5e11, 4e7, 6, 4096)
"""Each tensor's amax is needed only to within the headroom factor of 4."""
_SEARCH_LIMITS = _SampleLimits(1.5e11, 4e7, 4, 512)
"""The search runs several times and only ranks quantizer configurations."""
_FLOAT_SIMULATION_LIMITS = _SampleLimits(5e10, 1e7, 4, 512)
"""Detects gross errors, which a large model shows on any sample and a small model on 1% of samples."""
_BATCH_LIMITS = _SampleLimits(2e10, 5e6, 1, 256)
"""A backward pass retains every activation of a batch, which takes about 1 GB at this size."""
_PROBE_LIMITS = _SampleLimits(4e9, 2e6, 2, 128)
"""The probe runs about 12 times, to find within a factor of 2 how far inputs may exceed their range."""
_SYNTHETIC_LIMITS = _SampleLimits(4e9, 2e6, 1, 512)
"""0.1 s per simulation. A model that is too large for this averages over many discontinuities in each sample."""
_CONFIRMATION_LIMITS = _SampleLimits(2e10, 1e7, 1, 2048)
"""A gross error that 512 samples show once is missed by 2,048 others with a probability of 2%."""
_TIMING_MACS = 4e9
"""About 0.1 s on two CPU cores."""
_SUFFICIENT_WINDOW_COUNT = 64
"""This much text covers several topics, so its vocabulary needs no variants."""
_EXAMPLE_ROWS = 8
"""The minimum number of rows over which validation computes a mean."""
_MIN_RECORDED_CALLS = 64
"""This many calls are validated however large the model is. It covers the 50 timesteps of a diffusion pipeline."""
_STATE_STRIDE = 4
"""Consecutive steps have similar states, so only every fourth is measured."""
_SEARCH_FRACTION = 0.2
"""The fraction of the samples that are not held out. Roughly the ratio of the search and calibration limits."""


class DatasetSplit:
    def __init__(
        self, model: ir.Model, dataset: Dataset, max_samples: int | None, rollouts: Rollouts | None = None
    ) -> None:
        """If `dataset` has real samples and no evaluation samples, hold out some of them for validation."""
        data, evaluation, hold_out = dataset.samples, dataset.evaluation, dataset.is_real
        self.layout, self._max_samples = data.layout, max_samples
        self._model, self._dataset, self._rollouts = model, dataset, rollouts
        fitting, self.validation_samples = data, evaluation or data
        if hold_out and evaluation is None:
            fitting, self.validation_samples = data.split(HELD_OUT_FRACTION)
        self._fitting_samples = fitting
        self._calibration_samples, self._search_samples = (
            fitting.split(_SEARCH_FRACTION) if hold_out and len(fitting) > 4 else (fitting,) * 2
        )
        typical_batch = data.read_batch(
            np.resize(sample_stratified(len(data), self.get_batch_size("opt")), self.get_batch_size("opt")).tolist()
        )
        row_count = len(typical_batch[self.layout.batched_inputs[0].name])
        self._macs_per_sample = (
            estimate_macs(model, {name: array.shape for name, array in typical_batch.items()}) / row_count
        )
        self._bytes_per_sample = sum(array.nbytes for array in typical_batch.values()) / row_count

    def get_shapes(self, bound: Bound) -> dict[str, Shape]:
        return {spec.name: getattr(spec, bound) for spec in self.layout.profile}

    def get_batch_size(self, bound: Bound) -> int:
        return self.layout.batch_range[BOUNDS.index(bound)]

    def select_row_count(self, preferred_count: int, bound: Bound) -> int:
        """Return the row count for a batch whose other axes are at `bound`. One of those may determine it."""
        return self.get_batch_size(bound) if self.layout.tied_axis else self.layout.round_batch_size(preferred_count)

    def count_macs(self, bound: Bound) -> int:
        return estimate_macs(self._model, self.get_shapes(bound))

    def get_example_batches(self) -> list[LazyBatch]:
        """Return the user's example at the nearest allowed shape, if it is a real input."""
        if not self._dataset.validates_example:
            return []
        layout, example = self.layout, self.layout.example
        shapes = {
            x.name: tuple(layout.get_next_allowed_size(x, *item) for item in enumerate(example[x.name].shape))
            for x in layout.profile
        }
        # Either distribution may be the real one, so the example needs a separate mean.
        if self._dataset.mismatch_reason:
            shapes |= {
                x.name: (layout.round_batch_size(_EXAMPLE_ROWS), *shapes[x.name][1:]) for x in layout.batched_inputs
            }
        satisfies_rules = all(rule.evaluate(get_axis_sizes(shapes)) for rule in layout.rules)
        return [
            LazyBatch.from_shapes(
                from_example(layout), shapes if satisfies_rules else self.get_shapes("opt"), role="example"
            )
        ]

    def get_length_variant_batches(self, samples: Samples) -> list[LazyBatch]:
        variants = samples.create_length_variants() if self._dataset.origin == "held out" else None
        return list(self.iter_batches(variants, list(range(len(variants))), "lengths")) if variants else []

    def get_rollout_batches(self, samples: Samples) -> list[LazyBatch]:
        return list(self._rollouts.iter_steps(samples)) if self._rollouts else []

    def get_recorded_batches(self) -> list[LazyBatch]:
        """Return whole recorded calls, since the held-out samples have only some of the recorded scalars."""
        calls = self._dataset.recorded_calls
        count = self._max_samples or self._count_samples(_VALIDATION_LIMITS) // self.get_batch_size("opt")
        return [calls[index] for index in sample_stratified(len(calls), max(count, _MIN_RECORDED_CALLS))]

    def get_real_batches(self) -> list[LazyBatch]:
        """Return the unmodified samples that calibration, the search and validation use."""
        return [
            *self._collect_batches(self._calibration_samples, _CALIBRATION_LIMITS),
            *self._collect_batches(self._search_samples, _SEARCH_LIMITS),
            *self.iter_batches(self.validation_samples, self.get_validation_positions()),
            *self.get_recorded_batches(),
            *self.get_example_batches(),
        ]

    def get_validation_positions(self) -> list[int]:
        return self._select_positions(self.validation_samples, _VALIDATION_LIMITS)

    def count_calibration_samples(self) -> int:
        return len(self._select_positions(self._calibration_samples, _CALIBRATION_LIMITS))

    def get_calibration_batches(self) -> list[LazyBatch]:
        return (
            self._collect_batches(self._calibration_samples, _CALIBRATION_LIMITS)
            + self._get_vocabulary_batches()
            + self._get_min_length_batches(self._calibration_samples)
            + self._get_out_of_range_example()
        )

    def get_timing_batch(self) -> LazyBatch:
        """Return a batch at the opt shape, with fewer rows if it exceeds `_TIMING_MACS`."""
        row_count = int(
            np.clip(
                self.get_batch_size("opt") * _TIMING_MACS // max(self.count_macs("opt"), 1),
                1,
                self.get_batch_size("opt"),
            )
        )
        shapes = self.get_shapes("opt")
        if row_count < self.get_batch_size("opt"):
            shapes |= {
                spec.name: (self.select_row_count(row_count, "opt"), *spec.opt[1:])
                for spec in self.layout.batched_inputs
            }
        return LazyBatch.from_shapes(self._calibration_samples, shapes)

    def get_probe_batch(self) -> LazyBatch:
        """Return a batch of samples that calibration did not use, small enough to run about 12 times."""
        row_count = self.select_row_count(min(self._count_samples(_PROBE_LIMITS), len(self._search_samples)), "opt")
        shapes = self.get_shapes("opt") | {spec.name: (row_count, *spec.opt[1:]) for spec in self.layout.batched_inputs}
        return LazyBatch.from_shapes(self._search_samples, shapes)

    def get_tail_batches(self) -> list[LazyBatch]:
        return list(
            self.iter_batches(
                self._calibration_samples, self._select_positions(self._calibration_samples, _FLOAT_SIMULATION_LIMITS)
            )
        )

    def get_stats_batches(self) -> list[LazyBatch]:
        """Activation ranges grow with sequence length, so add the min and max shapes if a non-batch axis is dynamic."""
        batches = self._collect_batches(self._fitting_samples, _STATS_LIMITS)
        if any(set(spec.dynamic_axes) - {0} for spec in self.layout.profile):
            batches += [
                LazyBatch(self._fitting_samples, range(self.select_row_count(1, bound)), self.get_shapes(bound))
                for bound in ("min", "max")
            ]
        return batches + self.get_example_batches()

    def get_search_batches(self, recipe: Recipe) -> list[LazyBatch]:
        """Float recipes fit no parameters, so they are simulated on all fitting samples and on synthetic ones.

        A saturated softmax or a sign amplifies rounding into a gross error on only about 1% of samples.
        """
        if recipe.is_quantized:
            return (
                self._collect_batches(self._search_samples, _SEARCH_LIMITS)
                + self._get_min_length_batches(self._search_samples)
                + self._get_out_of_range_example()
            )
        return (
            self._collect_batches(
                self._fitting_samples.with_synthetic_samples(self._count_samples(_FLOAT_SIMULATION_LIMITS)),
                _FLOAT_SIMULATION_LIMITS,
            )
            + self.get_example_batches()
            + self._get_synthetic_example_batches()
        )

    def iter_synthetic_batches(self, recipe: Recipe, is_confirmation: bool = False) -> Iterator[LazyBatch]:
        """Yield mixtures of the samples that `recipe` is simulated on, to reveal a rare gross error.

        Their distribution is not exactly the data's, so they count toward the worst sample and not toward the mean.
        With `is_confirmation`, there are more of them, and all differ from those of the other batches.
        """
        originals = self._search_samples if recipe.is_quantized else self._fitting_samples
        start = len(originals)
        stop = self._count_samples(_SYNTHETIC_LIMITS if recipe.is_quantized else _FLOAT_SIMULATION_LIMITS)
        if is_confirmation:
            start, stop = max(start, stop), stop + self._count_samples(_CONFIRMATION_LIMITS)
        samples = originals.with_synthetic_samples(stop)
        yield from self.iter_batches(samples, list(range(start, len(samples))), "odd")

    def get_synthetic_calibration_batches(self) -> list[LazyBatch]:
        """Return mixtures of the calibration samples, which activate channels that few real samples do."""
        samples = self._calibration_samples.with_synthetic_samples(self._count_samples(_CONFIRMATION_LIMITS))
        return list(self.iter_batches(samples, list(range(len(self._calibration_samples), len(samples)))))

    def iter_batches(self, samples: Samples, positions: list[int], role: Role = "data") -> Iterator[LazyBatch]:
        min_rows, _, max_rows = self.layout.batch_range
        batch_size = int(np.clip(self._count_samples(_BATCH_LIMITS), min_rows, max_rows))
        positions, start = samples.sort_by_size(positions), 0
        while start < len(positions):
            stop, required_size = start + 1, samples.get_required_batch_size(positions[start])
            while stop < min(start + (required_size or batch_size), len(positions)) and samples.can_batch_together(
                positions[start], positions[stop]
            ):
                stop += 1
            yield LazyBatch(
                samples,
                np.resize(positions[start:stop], self.layout.round_batch_size(required_size or stop - start)).tolist(),
                role=role,
            )
            start = stop

    def _get_vocabulary_batches(self) -> list[LazyBatch]:
        """If there is less text than calibration could use, add up to as many variants as there are samples."""
        sample_count = len(self._calibration_samples)
        max_count = min(self._max_samples or self._count_samples(_CALIBRATION_LIMITS), _SUFFICIENT_WINDOW_COUNT)
        count = min(sample_count, max_count - sample_count)
        variants = self._calibration_samples.create_vocabulary_variants(count)
        return list(self.iter_batches(variants, list(range(len(variants))))) if variants else []

    def _get_min_length_batches(self, samples: Samples) -> list[LazyBatch]:
        """For text, return a batch at the min shape, which is shorter than any real text and is also validated."""
        return (
            [LazyBatch(samples, range(self.get_batch_size("min")), self.get_shapes("min"))]
            if self.get_length_variant_batches(samples)
            else []
        )

    def _get_synthetic_example_batches(self) -> list[LazyBatch]:
        """If the data does not match the example, either may be the real distribution, so both need many samples."""
        if not self._dataset.mismatch_reason or not (example_batches := self.get_example_batches()):
            return []
        first, count = example_batches[0], self._count_samples(_FLOAT_SIMULATION_LIMITS)
        samples, row_count = first.samples.with_synthetic_samples(count), len(first.positions)
        return [
            LazyBatch(samples, range(start, start + row_count), first.shapes, first.role)
            for start in range(row_count, min(count, len(samples)), row_count)
        ]

    def _get_out_of_range_example(self) -> list[LazyBatch]:
        return [] if self._dataset.covers_example else self.get_example_batches()

    def _collect_batches(self, samples: Samples, limits: _SampleLimits) -> list[LazyBatch]:
        states = self.get_rollout_batches(samples)[::-_STATE_STRIDE]
        return [
            *self.iter_batches(samples, self._select_positions(samples, limits)),
            *self.get_length_variant_batches(samples),
            *states,
        ]

    def _select_positions(self, samples: Samples, limits: _SampleLimits) -> list[int]:
        return sample_stratified(len(samples), self._max_samples or self._count_samples(limits))

    def _count_samples(self, limits: _SampleLimits) -> int:
        count = min(limits.macs / max(self._macs_per_sample, 1), limits.input_bytes / max(self._bytes_per_sample, 1))
        return int(np.clip(round(count), limits.min_samples, limits.max_samples))
