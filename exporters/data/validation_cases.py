"""Select the validation batches that a bundle stores."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from ...runtime.bundle.cases import Batch
from ...runtime.bundle.manifest import SHAPE_ROLES, Budget, Role
from ...runtime.errors import InputError
from ...runtime.execution.simulation import Simulation
from ...runtime.progress import iter_with_progress
from ...runtime.shape_rules import get_axis_sizes
from ...runtime.shapes import BOUNDS, Bound, Feed, InputSpec, Shape, cast_feed
from ...runtime.validation.comparator import Comparator
from ..calibration.row_dependence import has_independent_rows
from ..capture.shape_space import ShapeSpace
from .references import ReferenceRunner
from .samples import LazyBatch
from .splits import DatasetSplit
from .validation import are_close, is_varied_float

_MAX_COMPLETE_BATCH_BYTES = 64 << 20
"""Polygraphy's files store a batch as text, which is slow to write and read."""
_DISTINCT_MACS = 1.5e9
"""The MAC limit for distinct samples at one shape. The other samples are validated in separate batches."""
_GAINS = (16, -16, 4, -4)
"""With these gains, unit-scale inputs exceed both clamp bounds of ReLU6 and HardSwish without nearing overflow."""
_GAIN_SCALES = (1, 1 / 4)
"""At the second scale, the largest gain still reaches the clamp bounds."""
_MAX_AMPLIFIED_LOSS, _OVERFLOW_LOSS = 0.25, 1e12
"""Normalized losses of half the allowed error, which an engine's rounding may double, and of a non-finite value."""
_CLAMP_OPS = {"Clip", "HardSigmoid", "HardSwish"}
_INTERMEDIATE_BATCH_SIZE = 3
"""A batch size that is neither a special case nor expensive."""
_TRACED_SIZE = 5
"""The size of a dynamic axis when tracing row dependence. At size 1, an interleaving reshape would mix no rows."""


class ValidationCases:
    def __init__(
        self, reference_runner: ReferenceRunner, model: ir.Model, split: DatasetSplit, sizes: ShapeSpace
    ) -> None:
        self._reference_runner, self._model, self._split = reference_runner, model, split
        self._sizes = sizes
        self._has_dynamic_sample_axes = any(set(spec.dynamic_axes) - {0} for spec in split.layout.profile)
        self._alters_samples = self._has_dynamic_sample_axes or split.layout.batched_inputs != split.layout.profile
        """Whether a batch at a given shape crops or tiles its samples, or gives them another sample's scalars."""
        self.sample_count = 0
        """The number of distinct samples in the batches."""
        self.complete_batches: list[tuple[Feed, list[np.ndarray]]] = []
        """The min-shape batch, and the opt-shape batch unless it is very large, with complete outputs."""

    def iter_batches(self, every_sample: bool) -> Iterator[Batch]:
        """Yield the min, opt and max shapes, the unresized samples if `every_sample`, and the edge cases."""
        split, reference_runner, used_count = self._split, self._reference_runner, 0
        positions = split.get_validation_positions()
        for bound, role in iter_with_progress(
            list(zip(BOUNDS, SHAPE_ROLES, strict=True)), "running the reference, shape"
        ):
            rows = self._count_distinct_rows(bound)
            selected = [positions[(used_count + row) % len(positions)] for row in range(rows)]
            batch = self._run_at_bound(role, LazyBatch(split.validation_samples, selected, split.get_shapes(bound)))
            # An altered sample is not representative of the data.
            batch.copies, batch.counted = (
                split.get_batch_size(bound) // rows,
                not (self._alters_samples and every_sample),
            )
            yield batch
            used_count += rows
        self.sample_count = len(positions) if every_sample else min(used_count, len(positions))
        remaining = positions[0 if self._alters_samples else used_count :] if every_sample else []
        for lazy_batch in iter_with_progress(
            list(split.iter_batches(split.validation_samples, remaining)), "running the reference, batch"
        ):
            yield reference_runner.run(lazy_batch)
        yield from map(reference_runner.run, split.get_length_variant_batches(split.validation_samples))
        yield from map(reference_runner.run, split.get_rollout_batches(split.validation_samples))
        yield from map(reference_runner.run, split.get_recorded_batches())
        intermediate = [
            LazyBatch.from_shapes(split.validation_samples, shapes)
            for shapes in (*self._sizes.unverified_shapes, *self._sample_intermediate_shapes())
        ]
        for lazy_batch in (*intermediate, *split.get_example_batches()):
            with contextlib.suppress(InputError):  # The source model rejects this batch.
                yield reference_runner.run(lazy_batch)

    def scale_feed(self, feed: Feed, scale: float = 1) -> Feed | None:
        """Return `feed` with its float inputs amplified to reach clamp bounds that typical values may not."""
        float_names = [spec.name for spec in self._split.layout.batched_inputs if is_varied_float(feed[spec.name])]
        if not float_names or not any(node.op_type in _CLAMP_OPS for node in self._model.graph):
            return None
        gains = np.resize(np.array(_GAINS, np.float32) * scale, len(feed[float_names[0]]))
        return feed | {name: (feed[name].T * gains).T for name in float_names}

    def create_amplified_batch(
        self, converted: ir.Model | None, inputs: Sequence[InputSpec], budget: Budget, opt_batch: Batch
    ) -> Batch | None:
        """Create a batch that detects a clamp missing from a graph or engine, not out-of-range rounding error.

        The gains are reduced if the FP32 graph is accurate and the `converted` graph is finite but too inaccurate.
        `inputs` are the inputs of `converted`.
        """
        split = self._split
        rows, get_simulation = range(split.select_row_count(len(_GAINS), "opt")), functools.cache(Simulation)

        def compute_max_loss(model: ir.Model, batch: Batch) -> float:
            comparator = Comparator(self._reference_runner.outputs, budget)
            exact = [dataclasses.replace(expected, only_positions=True) for expected in opt_batch.expected]
            # This sets the scale.
            comparator.add(Batch("data", opt_batch.inputs, exact), [x.values for x in exact], "")
            comparator.add(
                batch,
                get_simulation(model).run(
                    cast_feed(inputs if model is converted else split.layout.profile, batch.inputs)
                ),
                "",
            )
            return comparator.find_worst_check().loss

        for scale in _GAIN_SCALES:
            feed = self.scale_feed(LazyBatch(split.validation_samples, rows, split.get_shapes("opt"))(), scale)
            outputs = self._reference_runner.source.run_reference(feed) if feed else []
            if not feed or not all(np.isfinite(y).all() for y in outputs):
                return None
            batch = dataclasses.replace(self._reference_runner.create_batch("amplified", feed, outputs), counted=False)
            if (
                not converted
                or not _MAX_AMPLIFIED_LOSS < compute_max_loss(converted, batch) < _OVERFLOW_LOSS
                or compute_max_loss(self._model, batch) > _MAX_AMPLIFIED_LOSS
            ):
                return batch
        return None

    def _run_at_bound(self, role: Role, lazy_batch: LazyBatch) -> Batch:
        feed = lazy_batch()
        outputs = self._reference_runner.source.run_reference(feed)
        if role == "smallest" or (
            role == "usual" and sum(x.nbytes for x in (*feed.values(), *outputs)) <= _MAX_COMPLETE_BATCH_BYTES
        ):
            self.complete_batches.append((feed, outputs))
        batch = self._reference_runner.create_batch(role, feed, outputs)
        if not self._alters_samples:
            self._reference_runner.add_labels(batch, lazy_batch)
        return batch

    def _sample_intermediate_shapes(self) -> list[dict[str, Shape]]:
        """Sample seeded shapes within the bounds: equal sizes, then varying by axis, then also by input."""
        layout, all_shapes = self._split.layout, list[dict[str, Shape]]()
        for seed, key_length in enumerate((0, 1, 1, 2) if self._has_dynamic_sample_axes else ()):

            def sample_size(spec: InputSpec, axis: int, seed: int = seed, key_length: int = key_length) -> int:
                low, opt, high = spec.axes[axis]
                if axis == 0 and spec in layout.batched_inputs:
                    return layout.round_batch_size(1 if seed else _INTERMEDIATE_BATCH_SIZE)
                key = [seed, low, high, *[axis, layout.profile.index(spec)][:key_length]]
                start, stop = (opt, min(high, 2 * opt)) if seed == 1 else (low, opt)
                sampled = math.exp(np.random.default_rng(key).uniform(math.log(start), math.log(stop + 1)))
                return layout.get_next_allowed_size(spec, axis, int(sampled) | (seed != 2))

            shapes = {
                spec.name: tuple(sample_size(spec, axis) for axis in range(len(spec.min))) for spec in layout.profile
            }
            if shapes not in all_shapes and self._sizes.contains(get_axis_sizes(shapes)):
                all_shapes.append(shapes)
        return all_shapes

    def _count_distinct_rows(self, bound: Bound) -> int:
        """An expensive batch repeats a few distinct samples, whose reference outputs are computed once."""
        rows, macs, layout = self._split.get_batch_size(bound), self._split.count_macs(bound), self._split.layout
        min_count = max(2, rows * _DISTINCT_MACS / max(macs, 1))
        divisors = (count for count in range(1, rows) if rows % count == 0 and layout.round_batch_size(count) == count)
        distinct = next((count for count in divisors if count >= min_count), rows)
        return distinct if distinct == rows or self._is_batch_invariant else rows

    @functools.cached_property
    def rows_are_independent(self) -> bool:
        """Whether no row depends on another (from the graph) or on its batch index (from samples)."""
        layout = self._split.layout
        if not self._is_batch_invariant:
            return False
        shapes = {
            spec.name: (
                layout.round_batch_size(max(_INTERMEDIATE_BATCH_SIZE, spec.min[0] + 1)),
                *(layout.get_next_allowed_size(spec, axis, _TRACED_SIZE) for axis in range(1, len(spec.min))),
            )
            for spec in layout.profile
        }
        for candidate in (shapes, self._split.get_shapes("opt"), self._split.get_shapes("max")):
            if min(shape[0] for shape in candidate.values()) > 1 and self._sizes.contains(get_axis_sizes(candidate)):
                with contextlib.suppress(InputError, RuntimeError):  # The model rejects these shapes.
                    return has_independent_rows(
                        self._model, LazyBatch.from_shapes(self._split.validation_samples, candidate)()
                    )
        return False

    @functools.cached_property
    def _is_batch_invariant(self) -> bool:
        """Whether each half of a batch gives the same outputs alone as in the full batch."""
        split, reference = self._split, self._reference_runner.source.run_reference
        rows, layout = split.get_batch_size("min"), split.layout
        if len(layout.batched_inputs) < len(layout.profile) or 2 * rows > split.get_batch_size("max"):
            return False
        feed = split.validation_samples.read_batch(range(2 * rows), split.get_shapes("min"))
        parts = slice(None), slice(rows), slice(rows, None)
        try:
            outputs = [reference({name: x[part] for name, x in feed.items()}) for part in parts]
        except InputError:  # The source model rejects this batch size.
            return False
        return all(
            combined.shape == (2 * rows, *first.shape[1:])
            and first.shape == second.shape == (rows, *combined.shape[1:])
            and are_close(np.concatenate([first, second]), combined)
            for combined, first, second in zip(*outputs, strict=True)
        )
