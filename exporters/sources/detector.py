"""Wraps a model that ends in non-maximum suppression (NMS) as a source that outputs the NMS candidates."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ...graphs import cleanup, postprocessing_split
from ...runtime.errors import InputError
from ...runtime.execution.simulation import Simulation
from ...runtime.media.outputs import Postprocessor
from ...runtime.shapes import Feed, InputSpec, ShapeOption
from ...runtime.validation.tasks.replay import list_nms_nodes
from ..capture import source_location
from ..capture.shape_space import ShapeSpace
from .base import ModuleSource, Source

_TOLERANCE = 1e-3
"""Relative to a column's amax. It is 10 times the FP32 budget, since single values are compared, not means."""
_MIN_MATCHED_FRACTION, _ALLOWED_UNMATCHED_ROWS = 0.95, 4
"""Even FP32 may resolve a near-tie differently, which changes one or two detections."""


class DetectorSource(Source):
    """PyTorch does not expose the candidates, so the FP32 graph provides the reference.

    On each sample, its postprocessed candidates are first checked against PyTorch's detections.
    """

    def __init__(self, full_source: Source) -> None:
        super().__init__(full_source.name, full_source.example)
        self.full_source, self.params, self.preprocess = full_source, full_source.params, full_source.preprocess
        self.has_user_example, self.weights_hash = full_source.has_user_example, full_source.weights_hash
        self._row_count = self._unmatched_count = 0

    def create_profile(self, shapes: Sequence[ShapeOption]) -> list[InputSpec]:
        """NMS processes one image at a time, so a module's batch size defaults to that of its example."""
        if isinstance(self.full_source, ModuleSource):
            self.full_source.default_axes = {name: list(array.shape) for name, array in self.example.items()}
        return self.full_source.create_profile(shapes)

    def select_outputs(self, names: Sequence[str] | None) -> None:
        self.full_source.select_outputs(names)

    def capture_graph(self, sizes: ShapeSpace) -> ir.Model:
        model = self.full_source.capture_graph(sizes)
        cleanup.convert_fp64_to_fp32(model)
        cleanup.fold_weights(model)
        cleanup.finalize_graph(model)
        if inner_nms := [
            node
            for node in list_nms_nodes(model.graph)
            if node in postprocessing_split.find_layers_and_ancestors(model.graph)
        ]:
            raise InputError(
                f"The model has weighted layers after the non-maximum suppression"
                f"{source_location.locate_node(inner_nms[0], model)}, and an engine cannot contain that step. "
                "Split the model there: deploy the part that computes the boxes and scores, and the part that "
                "follows, as two models."
            )
        self.postprocess_model = postprocessing_split.split_postprocessing(model)
        self._candidate_simulation, self._postprocess = Simulation(model.clone()), Postprocessor(self.postprocess_model)
        return model

    def run_reference(self, feed: Feed) -> list[np.ndarray]:
        expected_outputs = self.full_source.run_reference(feed)
        candidates = self._candidate_simulation.run(feed)
        for actual, expected in zip(self._postprocess(candidates), expected_outputs, strict=True):
            self._row_count += len(np.atleast_1d(expected))
            self._unmatched_count += count_unmatched_rows(np.atleast_1d(actual), np.atleast_1d(expected))
        if exceeds_unmatched_limit(self._unmatched_count, self._row_count, len(expected_outputs)):
            raise RuntimeError(
                f"The FP32 graph of {self.name} does not reproduce its detections: "
                f"{self._unmatched_count} of {self._row_count} differ."
            )
        return candidates


def exceeds_unmatched_limit(unmatched_count: int, row_count: int, output_count: int = 1) -> bool:
    return unmatched_count > _ALLOWED_UNMATCHED_ROWS * output_count + (1 - _MIN_MATCHED_FRACTION) * row_count


def count_unmatched_rows(actual: np.ndarray, expected: np.ndarray, tolerance: np.ndarray | None = None) -> int:
    """Count the rows that have no match in the other array. Order is ignored, since ties may come in any order.

    `tolerance` has an absolute value for each column.
    """
    if actual.shape[1:] != expected.shape[1:] or not (actual.size and expected.size):
        return 0 if actual.shape == expected.shape else max(len(actual), len(expected))
    a, b = (x.reshape(len(x), -1).astype(np.float64) for x in (actual, expected))
    tolerance = _TOLERANCE * np.abs(b).max(0) if tolerance is None else tolerance
    is_unmatched = np.ones(len(b), bool)
    if a.shape == b.shape and (np.abs(a - b) <= tolerance).all():
        return 0
    for row in a:
        is_unmatched[np.flatnonzero(is_unmatched & (np.abs(b - row) <= tolerance).all(1))[:1]] = False
    return max(len(a), len(b)) - int((~is_unmatched).sum())
