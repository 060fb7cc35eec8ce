"""Hash everything that a bundle depends on, so that a matrix can skip up-to-date bundles."""

from __future__ import annotations

import hashlib
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ...runtime.bundle import onnx_io
from ...runtime.bundle.directory import compute_sha256
from ...runtime.host import machine
from ...runtime.host.paths import list_files
from ...runtime.shapes import Feed

_PACKAGE_DIRECTORY = Path(__file__).parents[2]
_SOURCE_DIRECTORIES = ("api", "exporters", "graphs", "runtime")


def compute_fingerprint(
    models: Iterable[ir.Model], samples: Iterable[Feed], paths: Iterable[Path], settings: Any
) -> str:
    """`samples` capture the effect of the tokenizer or preprocessing. The locations of `paths` are not hashed."""
    paths, digest = list(paths), hashlib.sha256()
    source_files = [
        *_PACKAGE_DIRECTORY.glob("*.py"),
        *(file for name in _SOURCE_DIRECTORIES for file in (_PACKAGE_DIRECTORY / name).rglob("*.py")),
    ]
    parts = [
        settings,
        machine.get_library_versions(),
        sorted(map(compute_sha256, {*source_files, *_iter_user_modules(paths)})),
    ]
    parts += [
        [
            (str(file.relative_to(path if path.is_dir() else path.parent)), compute_sha256(file))
            for file in list_files(path)
        ]
        for path in paths
    ]
    digest.update(json.dumps(parts, sort_keys=True, default=str).encode())
    for part in (
        *(x for feed in samples for x in feed.values()),
        *(x for model in models for x in _iter_graph_parts(model)),
    ):
        digest.update(np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else part.encode())
    return digest.hexdigest()


def _iter_user_modules(paths: list[Path]) -> Iterator[Path]:
    """Yield the imported modules that are under the directory of a script in `paths`."""
    directories = [path.parent for path in paths if path.suffix == ".py"]
    for module in list(sys.modules.values()):
        file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        is_user_module = any(file.is_relative_to(directory) for directory in directories)
        if (
            is_user_module
            and "site-packages" not in file.parts
            and not file.is_relative_to(_PACKAGE_DIRECTORY)
            and file.is_file()
        ):
            yield file


def _iter_graph_parts(model: ir.Model) -> Iterator[np.ndarray | str]:
    """Yield the nodes and weights. A model's files and attributes alone do not determine what it computes."""
    for node in model.graph.all_nodes():
        attributes = {name: item.value for name, item in node.attributes.items() if item.type != ir.AttributeType.GRAPH}
        edges = [[value and value.name for value in values] for values in (node.inputs, node.outputs)]
        yield f"{node.name} {node.op_type} {edges} {attributes}"
    yield from (tensor.numpy().ravel("K") for tensor in onnx_io.iter_tensors(model))
