"""`package`: write bundles as a model repository for Triton Inference Server."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ..runtime.bundle import onnx_io
from ..runtime.bundle.directory import ENGINE, MODEL, Bundle, find_bundles
from ..runtime.bundle.manifest import Manifest
from ..runtime.bundle.preprocessing import TextPreprocessing
from ..runtime.errors import InputError
from ..runtime.keywords import validate_keywords
from ..runtime.sessions.creation import create_session
from ..runtime.shape_rules import ShapeRule
from .pipeline.triton_versions import ModelUpdate

_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")
_TRITON_DTYPES = {"FLOAT": "FP32", "FLOAT16": "FP16", "BFLOAT16": "BF16", "DOUBLE": "FP64"}
_WITHOUT_TF32 = """  execution_accelerators {
    gpu_execution_accelerator [ { name: "cuda" parameters { key: "use_tf32" value: "0" } } ]
  }
"""
_SESSION_SETTINGS = {
    # Level 2 disables ONNX Runtime's fusions, which would reinterpret TensorRT's Q/DQ pairs.
    "tensorrt": f"optimization {{\n  graph {{ level: 2 }}\n{_WITHOUT_TF32}}}\n",
    "onnxruntime-cpu": "instance_group { kind: KIND_CPU }\n",
    "onnxruntime-cuda": f"instance_group {{ kind: KIND_GPU }}\noptimization {{\n{_WITHOUT_TF32}}}\n",
}
"""For each backend, the settings that make the server's ONNX Runtime session match the validated one."""


@dataclass
class Packaged:
    bundle: Path
    path: Path
    backend: str
    note: str
    version: int


@validate_keywords
def package(target: Any, *, triton: str | os.PathLike[str], name: str | None = None) -> list[Packaged]:
    """For each bundle under `target`, add a model, or a new version of it, to the repository `triton`."""
    bundles, repository = [Bundle.open(path) for path in find_bundles(target)], Path(triton)
    if name is not None and (len(bundles) > 1 or not _NAME_PATTERN.fullmatch(name)):
        raise InputError("`name=` takes letters, digits, `_`, `.` and `-`, and requires exactly one bundle.")
    names = [name or _get_default_name(bundle, target, len(bundles)) for bundle in bundles]
    for bundle, model_name in zip(bundles, names, strict=True):
        if bundle.manifest.generation:
            raise InputError(f"{bundle.path} generates text, which Triton's backends cannot. Use `actforge.load`.")
        if bundle.manifest.postprocess:
            raise InputError(f"{bundle.path} ends in a step on the CPU, which is a second model. Use `actforge.load`.")
        if bundle.manifest.failures:
            raise InputError(f"{bundle.path} failed its verdict, so it is not packaged: {bundle.manifest.failures[0]}")
        if bundle.manifest.verdict is None:
            raise InputError(f"{bundle.path} has no verdict. Run `actforge validate` on it first.")
        if not bundle.passed:
            raise InputError(f"{bundle.path} had only a smoke test, so it is not packaged. Deploy it with `data=`.")
        if names.count(model_name) > 1:
            raise InputError(f"Two bundles would both be named {model_name}. Package each with its own `name=`.")
    writers = [_prepare_model(bundle, repository / x, bool(name)) for bundle, x in zip(bundles, names, strict=True)]
    return [write_model() for write_model in writers]


def _get_default_name(bundle: Bundle, target: Any, bundle_count: int) -> str:
    """Join the source and the precision. With several bundles, the relative directories replace the source."""
    directories = (
        bundle.path.relative_to(target).parts[:-1] if bundle_count > 1 and not hasattr(target, "bundles") else ()
    )
    raw_name = "_".join(
        [*(directories or [re.sub(r"^(timm:|hf:)(.*/)?", "", bundle.manifest.source)]), bundle.manifest.precision]
    )
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", raw_name).lstrip("_.-")


def _find_engine_exclusion_reason(manifest: Manifest) -> str | None:
    engine, verdict = manifest.engine, manifest.verdict
    if not manifest.uses_engine:
        return f"the bundle is for the backend {manifest.backend}"
    if engine is None:
        return "the bundle has no engine"
    if engine.builder != "tensorrt":
        return "Triton does not load TensorRT-RTX's engines"
    if not (verdict and verdict.status == "passed" and verdict.engine_sha256 == manifest.files[ENGINE]):
        return "the engine has not passed on a GPU"
    shapes = [*(spec.min for spec in manifest.inputs), *manifest.cases[0].output_shapes]
    return None if all(shapes) else "Triton's TensorRT backend takes no scalars"


def _prepare_model(bundle: Bundle, model_directory: Path, accepts_other_origin: bool) -> Callable[[], Packaged]:
    """Raise InputError if the model cannot take a new version. Otherwise return the function that writes it."""
    manifest, model, reason = bundle.manifest, bundle.load_model(), _find_engine_exclusion_reason(bundle.manifest)
    if manifest.engine and reason is None:
        backend, files = "tensorrt", {ENGINE: "model.plan"}
        gpus = manifest.engine.gpu_model or ", ".join(manifest.engine.gpus)
        note = f"Ships the engine, for TensorRT {manifest.engine.version} on {gpus}."
        ranks = map(len, manifest.cases[0].output_shapes)
        outputs = [value.shape or [None] * rank for value, rank in zip(model.graph.outputs, ranks, strict=True)]
    else:
        weight_files = sorted(onnx_io.list_weight_files(model))
        backend, files = (
            "onnxruntime",
            {file: f"{MODEL}/{file}" if weight_files else file for file in (MODEL, *weight_files)},
        )
        note = f"Ships the ONNX model, since {reason}."
        # This backend requires exactly the output shapes that ONNX Runtime infers.
        outputs = [item.shape for item in create_session(bundle.path / MODEL, optimized=False).get_outputs()]
    note += f" Verdict: {manifest.verdict and manifest.verdict.describe()}."
    inputs = [
        [min_size if min_size == max_size else None for min_size, _, max_size in spec.axes] for spec in manifest.inputs
    ]
    max_batch_size = _compute_max_batch_size(manifest, outputs)
    config = (
        f'name: "{model_directory.name}"\nbackend: "{backend}"\nmax_batch_size: {max_batch_size}\n'
        + "dynamic_batching {}\n" * bool(max_batch_size)
    )
    for section, values, shapes in (("input", model.graph.inputs, inputs), ("output", model.graph.outputs, outputs)):
        config += "".join(
            _format_tensor_config(section, value, list(shape), bool(max_batch_size))
            for value, shape in zip(values, shapes, strict=True)
        )
    config += _SESSION_SETTINGS[manifest.backend] * bool(reason)
    origin = _hash_bundle_path(bundle)
    update = ModelUpdate.prepare(model_directory, config, None if accepts_other_origin else origin)
    note = " ".join(filter(None, [note, _describe_batching(manifest, max_batch_size), update.describe()]))

    def write_model() -> Packaged:
        metadata = {"source": manifest.source, "precision": manifest.precision, "note": note, "origin": origin}
        update.apply({destination: bundle.path / file for file, destination in files.items()}, metadata)
        return Packaged(bundle.path, model_directory, backend, note, update.version)

    return write_model


def _describe_batching(manifest: Manifest, max_batch_size: int) -> str:
    """Say which requests the server will not batch. The result is empty for inputs of a fixed size."""
    if all(spec.min[1:] == spec.max[1:] for spec in manifest.inputs):
        return ""
    if not max_batch_size:
        return "Dynamic batching is off, so requests will not batch."
    steps, rule = manifest.preprocessing, "Triton batches only requests of equal shape"
    if not isinstance(steps, TextPreprocessing):
        return f"{rule}, so unpadded texts or other inputs of different sizes will not batch."
    remedy = (
        f"Pad them on the {'left' if steps.pads_left else 'right'} with token {steps.pad_token} to a few fixed lengths."
        if steps.allows_padding
        else "Do not pad them, since padding changes this model's results."
    )
    return f"{rule}, so unpadded texts of different lengths will not batch. {remedy}"


def _compute_max_batch_size(manifest: Manifest, outputs: Iterable[Any]) -> int:
    """Return `max_batch_size` for dynamic batching, or 0 if the server must not combine requests."""
    min_size, _, max_size = manifest.inputs[0].axes[0] if manifest.independent_rows else (0, 0, 0)
    has_dynamic_batch = all(len(shape) and not isinstance(shape[0], int) for shape in outputs)
    is_batch_unconstrained = not any(
        axis == 0 for text in manifest.shape_rules for _, axis in ShapeRule(text).axes if not _is_batch_equality(text)
    )
    return max_size if min_size == 1 and has_dynamic_batch and is_batch_unconstrained else 0


def _is_batch_equality(rule: str) -> bool:
    """Whether `rule` only equates two inputs' batch sizes, which the server enforces anyway."""
    return bool(re.fullmatch(r"\S+\.shape\[0\] == \S+\.shape\[0\]", rule))


def _format_tensor_config(section: str, value: ir.Value, shape: list[Any], is_batched: bool) -> str:
    """The server adds the batch axis itself, and requires at least one other axis."""
    dims = [size if isinstance(size, int) and size > 0 else -1 for size in shape[is_batched:]]
    reshape = " reshape { shape: [] }" if is_batched and not dims else ""
    dtype = value.dtype.name if value.dtype else "FLOAT"
    name = "".join(
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}" for byte in str(value.name).encode()
    )
    return (
        f"{section} "
        f'{{ name: "{name}" data_type: TYPE_{_TRITON_DTYPES.get(dtype, dtype)} dims: {dims or [1]}{reshape} }}\n'
    )


def _hash_bundle_path(bundle: Bundle) -> str:
    """Identify a bundle by its path without disclosing that path."""
    return hashlib.sha256(bytes(bundle.path.resolve())).hexdigest()[:16]
