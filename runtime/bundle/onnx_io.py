"""Reading and writing ONNX files, with large weights stored as external data."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from google.protobuf.message import DecodeError

from ..errors import InputError

EXTERNAL_FROM_BYTES = 64 << 20
"""A single file is easier to distribute but is parsed in full, whereas external data is memory-mapped."""


class ArrayTensor(ir.Tensor):
    """A tensor that may be a transposed view, and is made contiguous only while it is written."""

    def tofile(self, file: Any) -> None:
        if self.dtype.bitwidth < 8:  # Sub-byte elements must be packed.
            file.write(self.tobytes())
        else:
            # BF16 and FP8 lack the buffer protocol.
            file.write(to_contiguous(self.numpy()).reshape(-1).view(np.uint8).data)


class _CheckedTensor(ir.ExternalTensor):
    """External data whose path `load_model` has checked. It has no base_dir, since onnx-ir would reject symlinks."""

    __slots__ = ("file_name",)

    @classmethod
    def from_external(cls, tensor: ir.ExternalTensor) -> _CheckedTensor:
        checked = cls(
            tensor.path, tensor.offset, tensor.length, tensor.dtype, shape=tensor.shape, name=str(tensor.name)
        )
        checked.file_name = str(tensor.location)
        return checked


def to_contiguous(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    """Return `array` in C order. A transposed matrix is copied in cache-sized blocks, which is five times faster."""
    if array.ndim != 2 or array.flags.c_contiguous:
        return np.asarray(array, dtype=dtype, order="C")
    result = np.empty(array.shape, dtype or array.dtype)
    for start in range(0, array.shape[1], 64):
        result[:, start : start + 64] = array[:, start : start + 64]
    return result


def iter_tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """Yield every initializer and tensor attribute, including those in subgraphs and functions."""
    for graph in model.graphs():
        yield from (value.const_value for value in graph.initializers.values() if value.const_value is not None)
    for owner in (model.graph, *model.functions.values()):
        for node in ir.traversal.RecursiveGraphIterator(owner):
            for attribute in node.attributes.values():
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    yield attribute.as_tensor()


def retype_attributes(node: ir.Node, old_dtype: ir.DataType, new_dtype: ir.DataType) -> None:
    """Change the attributes that set the node's output dtype from `old_dtype` to `new_dtype`."""
    for name, attribute in list(node.attributes.items()):
        if attribute.type == ir.AttributeType.TENSOR and attribute.as_tensor().dtype == old_dtype:
            node.attributes[name] = ir.AttrTensor(
                name, ArrayTensor(attribute.as_tensor().numpy().astype(new_dtype.numpy()))
            )
        elif name in ("to", "dtype", "output_dtype") and attribute.value == old_dtype:
            node.attributes[name] = ir.AttrInt64(name, new_dtype)


def list_weight_files(model: ir.Model) -> set[str]:
    external = (tensor for tensor in iter_tensors(model) if isinstance(tensor, ir.ExternalTensor))
    return {tensor.file_name if isinstance(tensor, _CheckedTensor) else str(tensor.location) for tensor in external}


def require_file_inside(directory: Path, name: str) -> Path:
    """Return `directory / name`. Raise InputError if it is not a file or if `name` points outside `directory`."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise InputError(f"{name!r} points outside {directory}.")
    if not (directory / name).is_file():
        raise InputError(f"{name!r} is missing from {directory}.")
    return directory / name


def load_model(path: Path, hashed_files: Collection[str] | None = None) -> ir.Model:
    """Load an ONNX file. External data is memory-mapped, not read.

    An external data file may be a symlink, as version control and model caches create, if it cannot expose an unrelated
    file: it must be in a bundle's `hashed_files`, or resolve to a path inside the graph file's directory.
    """
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    try:
        model = ir.load(path.absolute(), format="protobuf")
    except (DecodeError, ir.serde.SerdeError) as error:
        raise InputError(f"{path} is not an ONNX model: {error}") from error
    if not model.graph.outputs:
        raise InputError(f"{path} is not an ONNX model: it has no outputs.")
    for name in list_weight_files(model):
        target = require_file_inside(path.parent, name).resolve()
        if hashed_files is not None and name not in hashed_files:
            raise InputError(f"The bundle {path.parent} is damaged: its manifest has no hash for {name!r}.")
        if hashed_files is None and not any(map(target.is_relative_to, (path.parent.resolve(), path.resolve().parent))):
            raise InputError(f"{name!r} points outside {path.parent}.")
    for value in (value for graph in model.graphs() for value in graph.initializers.values()):
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            value.const_value = _CheckedTensor.from_external(tensor)
    return model


def save_model(model: ir.Model, path: Path) -> None:
    for value in (value for graph in model.graphs() for value in graph.initializers.values()):
        if isinstance(tensor := value.const_value, ir.ExternalTensor):  # onnx-ir would unmap it while it is in use.
            value.const_value = ArrayTensor(tensor.numpy(), tensor.dtype)
    is_large = sum(tensor.nbytes for tensor in iter_tensors(model)) >= EXTERNAL_FROM_BYTES
    ir.save(model, path, external_data=f"{path.name}.data" if is_large else None, size_threshold_bytes=1024)
