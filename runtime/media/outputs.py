"""A bundle's named outputs, and the CPU postprocessing graph of a detector."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from ..errors import RunError, summarize_exception
from ..execution.simulation import create_cpu_session

PER_IMAGE_KEY = "actforge.per_image"
"""In the metadata of a postprocessing graph that takes one row of the engine's batch at a time."""


def is_per_image(postprocess: ir.Model) -> bool:
    return PER_IMAGE_KEY in postprocess.metadata_props


def slice_row(outputs: Sequence[np.ndarray], row: int) -> list[np.ndarray]:
    return [output[row : row + 1] for output in outputs]


class Outputs(tuple[Any, ...]):
    """A tuple whose items can be read by name too."""

    names: Sequence[str]

    def __new__(cls, values: Iterable[Any], names: Sequence[str] = ()) -> Self:
        self = super().__new__(cls, values)
        self.names = names
        return self

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self.names:
            raise KeyError(f"There is no output {key!r}. The outputs are {', '.join(self.names)}.")
        return super().__getitem__(self.names.index(key) if isinstance(key, str) else key)


class Postprocessor:
    """Runs in FP32 in ONNX Runtime. Its inputs are the engine's outputs, in their order."""

    def __init__(self, model: ir.Model) -> None:
        self._input_names, self._session = [value.name for value in model.graph.inputs], create_cpu_session(model)
        self.is_per_image = is_per_image(model)

    def select_detections(self, candidates: Sequence[np.ndarray]) -> list[Any]:
        """Run on a whole batch. If `is_per_image`, each output is a list with an array for each image."""
        if not self.is_per_image:
            return self(candidates)
        results = [self(slice_row(candidates, row)) for row in range(len(candidates[0]))]
        return [list(column) for column in zip(*results, strict=True)]

    def __call__(self, candidates: Sequence[np.ndarray]) -> list[Any]:
        arrays = (x.astype(np.float32) if x.dtype == np.float16 else x for x in candidates)
        try:
            return list(self._session.run(None, dict(zip(self._input_names, arrays, strict=True))))
        except Exception as error:
            raise RunError(f"The postprocessing graph failed. {summarize_exception(error)}") from error
