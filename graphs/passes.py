"""Run an ordered list of graph passes."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from ..runtime.bundle import onnx_io

DUMP_VARIABLE = "ACTFORGE_DUMP_PASSES"
"""The environment variable that names a directory, into which each pass's result is saved and checked."""
_dump_indices = itertools.count()


def run_passes(model: ir.Model, **passes: Callable[[ir.Model], object]) -> None:
    """Apply each pass to `model` in place, in keyword order. An exception gets a note that names its pass."""
    for name, apply_pass in passes.items():
        try:
            apply_pass(model)
            if directory := os.environ.get(DUMP_VARIABLE):
                _dump_model(model, Path(directory, f"{next(_dump_indices):03}_{name}.onnx"))
        except Exception as error:
            error.add_note(f"The graph pass {name} failed.")
            raise


def _dump_model(model: ir.Model, path: Path) -> None:
    snapshot = model.clone()
    NameFixPass()(snapshot)  # Passes leave new nodes unnamed until the graph is finalized.
    for node in snapshot.graph.all_nodes():
        snapshot.opset_imports.setdefault(node.domain, 1)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx_io.save_model(snapshot, path)
    onnx.checker.check_model(path)
