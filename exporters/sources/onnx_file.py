"""`FILE.onnx`: an FP32 ONNX file, which is its own reference."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxscript.version_converter
from onnx_ir.passes import common as passes

from ...graphs import cleanup, edit, signature
from ...runtime.bundle import onnx_io
from ...runtime.bundle.directory import compute_sha256
from ...runtime.errors import InputError, summarize_exception
from ...runtime.execution.simulation import Simulation
from ...runtime.host.paths import list_files
from ...runtime.shapes import DEFAULT_SEQUENCE, Feed, InputSpec, ShapeOption
from ..capture.randomness import reject_random_nodes
from ..capture.shape_space import ShapeSpace
from ..capture.translate import keep_module_paths
from ..eager.shape_limits import RejectedInputError
from .base import Source, get_output_indices


class OnnxSource(Source):
    def __init__(self, path: Path, hashed: Collection[str] | None = None) -> None:
        super().__init__(path.name, {})
        self.path, self._model = path, onnx_io.load_model(path, hashed)
        passes.RemoveInitializersFromInputsPass()(self._model)
        inputs = self._model.graph.inputs
        has_16_bit_floats = any(
            x.dtype in (edit.HALF, ir.DataType.BFLOAT16) for x in (*inputs, *onnx_io.iter_tensors(self._model))
        )
        if has_16_bit_floats or any(x.dtype == ir.DataType.DOUBLE for x in inputs):
            raise InputError(
                f"{path} is not an FP32 model, so it cannot be a reference. `actforge build` accepts it unchanged."
            )
        if passthrough_names := [value.name for value in inputs if value.is_graph_output()]:
            raise InputError(
                f"{path} has {passthrough_names[0]!r} as both input and output, which engines do not support. "
                "Add an Identity node."
            )

    @functools.cached_property
    def weights_hash(self) -> str | None:
        return hashlib.sha256(" ".join(map(compute_sha256, list_files(self.path))).encode()).hexdigest()

    @functools.cached_property
    def uses_nms(self) -> bool:
        return any(node.op_type == "NonMaxSuppression" for node in self._model.graph)

    def create_profile(self, shapes: Sequence[ShapeOption]) -> list[InputSpec]:
        profile = signature.infer_profile(self._model, shapes, self.sequence_range or DEFAULT_SEQUENCE)
        generator = np.random.default_rng(0)
        for spec in profile:
            if np.dtype(spec.dtype).kind == "f" and "mask" not in spec.name:
                self.example[spec.name] = generator.standard_normal(spec.opt).astype(spec.dtype)
            else:  # 0 and 1 are valid token IDs and token type IDs in any model.
                self.example[spec.name] = generator.integers("mask" in spec.name, 2, spec.opt).astype(spec.dtype)
        return profile

    def select_outputs(self, names: Sequence[str] | None) -> None:
        all_names = [edit.get_name(value) for value in self._model.graph.outputs]
        cleanup.select_outputs(self._model, get_output_indices(names, all_names) if names else None)

    @functools.cached_property
    def _simulation(self) -> Simulation:
        return Simulation(self._model)

    def run_reference(self, feed: Feed) -> list[np.ndarray]:
        try:
            return self._simulation.run(feed)
        except Exception as error:
            failure = f". {self.path} does not run in ONNX Runtime: {summarize_exception(error)}"
            raise RejectedInputError.from_feed(feed, failure) from error

    def capture_graph(self, sizes: ShapeSpace) -> ir.Model:
        model = self._model.clone()
        passes.InlinePass()(model)
        passes.NameFixPass()(model)
        passes.RemoveUnusedNodesPass()(model)
        reject_random_nodes(model)
        if model.opset_imports.get("", 0) < cleanup.OPSET:
            onnxscript.version_converter.convert_version(model, cleanup.OPSET, fallback=True)
        if model.opset_imports.get("", 0) < cleanup.OPSET:
            raise InputError(f"{self.path} cannot be converted to opset {cleanup.OPSET}. Export it at that opset.")
        model.ir_version = max(model.ir_version, 10)
        keep_module_paths(model)
        for node in model.graph:  # The TorchScript exporter names a node /layers.0/mlp/Gemm.
            scope = (node.name or "").strip("/").split("/")[:-1]
            parts = [
                part for part, inner in zip(scope, [*scope[1:], ""], strict=False) if not inner.startswith(f"{part}.")
            ]
            node.metadata_props.setdefault(edit.MODULE_KEY, ".".join(parts))
        for _ in range(2):  # Shape inference enables constant folding, which in turn resolves more shapes.
            passes.ShapeInferencePass(strict_mode=False)(model)
            cleanup.fold_constants(model)
        passes.OutputFixPass()(model)
        return model
