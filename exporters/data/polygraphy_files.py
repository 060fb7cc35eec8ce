"""Samples and reference outputs in the files that `polygraphy run --load-inputs --load-outputs` reads."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...runtime.shapes import Feed


def write_files(
    output_directory: Path, batches: Sequence[tuple[Feed, list[np.ndarray]]], output_names: Sequence[str]
) -> None:
    to_json = importlib.import_module("polygraphy.json").to_json
    results = importlib.import_module("polygraphy.comparator").RunResults()
    results.add([dict(zip(output_names, outputs, strict=True)) for _, outputs in batches], runner_name="reference")
    output_directory.mkdir()
    (output_directory / "inputs.json").write_text(to_json([feed for feed, _ in batches]))
    (output_directory / "outputs.json").write_text(to_json(results))
