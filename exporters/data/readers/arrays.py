"""Samples from arrays: `.npy`, `.npz`, Polygraphy's input JSON, and any iterable of batches."""

from __future__ import annotations

import contextlib
import difflib
import importlib
import math
import os
import re
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from ....runtime.errors import ActforgeError, InputError, create_unknown_name_error, import_extra, summarize_exception
from ....runtime.shapes import Feed
from ...capture.adapter import iter_named_tensors, to_numpy
from ..samples import Label, SampleLayout, Samples
from .records import open_text

_LABEL_KEYS = ("label", "labels", "y")
_CHECKED_BYTES, _SCANNED_CHUNKS = 32 << 20, 64
"""Limits the up-front validation to about 1 s: full checks of 32 MB, and a NaN scan of 2 GB more."""


class Spool:
    """A list of byte strings, which moves to an unnamed temporary file once it exceeds `max_memory_bytes`."""

    def __init__(self, max_memory_bytes: int = 0) -> None:
        self._max_memory_bytes, self._end_offsets = max_memory_bytes, [0]
        self._items: list[bytes] = []
        self._file: IO[bytes] | None = None

    def __len__(self) -> int:
        return len(self._end_offsets) - 1

    def __getitem__(self, index: int) -> bytes:
        if self._file is None:
            return self._items[index]
        self._file.flush()
        return os.pread(
            self._file.fileno(), self._end_offsets[index + 1] - self._end_offsets[index], self._end_offsets[index]
        )

    @property
    def size(self) -> int:
        return self._end_offsets[-1]

    @property
    def is_on_disk(self) -> bool:
        return self._file is not None

    def append(self, data: bytes) -> None:
        self._items.append(data)
        self._end_offsets.append(self.size + len(data))
        if self.size > self._max_memory_bytes:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._file.writelines(self._items)
            self._items.clear()

    def close(self) -> None:
        self._items.clear()
        if self._file is not None:
            self._file.close()


def read_arrays(path: Path, layout: SampleLayout, label_column: str | None) -> Samples:
    try:
        arrays = (
            _map_npz(path, layout, label_column)
            if path.suffix.lower() == ".npz"
            else {"": np.load(path, mmap_mode="r")}
        )
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not a NumPy file of plain arrays: {summarize_exception(error)}") from error
    return from_arrays(arrays, layout, str(path), label_column)


def from_arrays(
    arrays: Mapping[str, Any], layout: SampleLayout, origin: str, label_column: str | None = None
) -> Samples:
    """Create samples from arrays by input name, with samples on the first axis. A single input needs no name."""
    if len(arrays) == 1 == len(layout.batched_inputs) and set(arrays) <= {"", "arr_0"}:
        arrays = {layout.batched_inputs[0].name: next(iter(arrays.values()))}
    rows = to_rows_by_input(arrays, layout, origin)
    count = len(rows[layout.batched_inputs[0].name])

    def read_sample(index: int) -> Feed:
        return extract_sample(rows, index, layout, f"{origin}, sample {index}")

    checked_count = min(count, _CHECKED_BYTES // (1024 + sum(x[:1].nbytes for x in rows.values() if x.ndim)))
    for index in range(checked_count):
        read_sample(index)
    for array in (rows[spec.name] for spec in layout.batched_inputs if rows[spec.name].dtype.kind == "f"):
        chunk_size = max(1, _CHECKED_BYTES // max(array[:1].nbytes, 1))
        for start in range(checked_count, min(count, chunk_size * _SCANNED_CHUNKS), chunk_size):
            if not (finite := np.isfinite(array[start : start + chunk_size])).all():
                read_sample(start + int(finite.argmin()) // finite[0].size)
    labels = parse_labels(
        arrays.get(find_label_key(arrays.keys() - layout.example.keys(), label_column, origin)), count
    )
    return Samples(layout, count, read_sample, labels.__getitem__ if labels else None)


def read_json(path: Path) -> list[Any]:
    """Read a list of records, texts, or inputs in Polygraphy's format."""
    with open_text(path) as file:
        text = file.read()
    try:
        items = importlib.import_module("polygraphy.json").from_json(text)
    except Exception as error:
        raise InputError(f"{path} is not JSON: {summarize_exception(error)}") from error
    if not isinstance(items, list):
        raise InputError(f"{path} must hold a list: of texts, of records, or of inputs in Polygraphy's format.")
    return items


def read_tensors(path: Path) -> Any:
    """Load a tensor, or dicts and lists of tensors, without executing code from the file."""
    try:
        if path.suffix.lower() == ".safetensors":
            return import_extra("safetensors.torch", "hf").load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except ActforgeError:
        raise
    except Exception as error:
        raise InputError(f"{path} is not a file of plain tensors ({type(error).__name__}).") from error


def find_label_key(keys: Iterable[Any], column: str | None, origin: str) -> Any:
    """Return `column`, or else a conventional label key. Inferring it is safe, since labels are only reported."""
    keys = list(keys)
    if column is not None and column not in keys:
        raise InputError(f"{origin}: {create_unknown_name_error('label column', column, map(str, keys))}")
    matches = (key for name in _LABEL_KEYS for key in keys if str(key).strip().casefold() == name)
    return column or next(matches, None)


def parse_labels(values: Any, count: int) -> list[Label] | None:
    """Return one integer or string label for each of `count` samples, or None if `values` has another form."""
    with contextlib.suppress(ValueError, TypeError):
        array = to_numpy(values).ravel()
        if array.size == count and array.dtype.kind == "f" and all(x.is_integer() for x in array.tolist()):
            array = array.astype(np.int64)  # pandas makes a column float if one of its values is missing.
        if array.size == count and array.dtype.kind in "iubU":
            return [re.sub(r"^(\d+)\.0+$", r"\1", x) if isinstance(x, str) else x for x in array.tolist()]
    return None


def to_named_inputs(item: Any, layout: SampleLayout) -> dict[str, Any]:
    if isinstance(item, tuple | list) and item and isinstance(item[0], Mapping) and layout.profile[0].name in item[0]:
        item = item[0]
    if isinstance(item, Mapping):
        return dict(item) | dict(iter_named_tensors(item, ""))
    tensors = [tensor for _, tensor in iter_named_tensors(item, "")]
    specs = layout.profile if len(tensors) >= len(layout.profile) else layout.batched_inputs
    return {spec.name: tensor for spec, tensor in zip(specs, tensors, strict=False)}


def to_rows_by_input(arrays: Mapping[str, Any], layout: SampleLayout, origin: str) -> Feed:
    if missing := [spec.name for spec in layout.batched_inputs if spec.name not in arrays]:
        hint = f"it holds {list(arrays)}" if "" not in arrays else "use .npz, keyed by input name"
        raise InputError(f"{origin} has nothing for the input {missing[0]!r}; {hint}.")
    rows, unused_names = {}, [name for name in arrays if isinstance(name, str) and name not in layout.example]
    for spec in layout.profile:
        if spec.name not in arrays and (similar_names := difflib.get_close_matches(spec.name, unused_names, 1, 0.75)):
            raise InputError(f"{origin} holds {similar_names[0]!r}, but the input is {spec.name!r}.")
        array = arrays.get(spec.name, layout.example[spec.name])
        try:
            array = array if isinstance(array, np.ndarray) else to_numpy(array)
        except ValueError as error:
            raise InputError(f"{origin}: the samples of {spec.name!r} differ in shape. Pass one at a time.") from error
        if spec in layout.batched_inputs and array.ndim == len(spec.min) - 1:
            array = array[None]
        elif spec in layout.batched_inputs and array.ndim == len(spec.min) + 1 and spec.contains_shape(array.shape[1:]):
            array = array.reshape(math.prod(array.shape[:2]), *array.shape[2:])  # A stack of whole batches.
        rows[spec.name] = array
    counts = {spec.name: len(np.atleast_1d(rows[spec.name])) for spec in layout.batched_inputs}
    if len(set(counts.values())) > 1:
        raise InputError(f"{origin}: the inputs have different numbers of samples: {counts}.")
    return {name: np.atleast_1d(array) if name in counts else array for name, array in rows.items()}


def extract_sample(rows: Feed, index: int, layout: SampleLayout, origin: str) -> Feed:
    def get_array(name: str, per_sample: bool) -> np.ndarray:
        return rows[name][index] if per_sample else rows[name]

    return {
        spec.name: layout.convert_sample(
            spec, get_array(spec.name, spec in layout.batched_inputs or rows[spec.name].ndim > len(spec.min)), origin
        )
        for spec in layout.profile
    }


def _map_npz(path: Path, layout: SampleLayout, label_column: str | None) -> dict[str, Any]:
    """Extract each input array to a temporary file and memory-map it. `np.load` would read it into memory."""
    with zipfile.ZipFile(path) as archive:
        arrays: dict[str, Any] = {member.removesuffix(".npy"): None for member in archive.namelist()}
        inputs = {"arr_0", *(spec.name for spec in layout.profile)}
        for name in arrays.keys() & {*inputs, *_LABEL_KEYS, str(label_column)}:
            with archive.open(f"{name}.npy") as member_file, tempfile.NamedTemporaryFile() as file:
                shutil.copyfileobj(member_file, file)
                file.flush()
                with contextlib.suppress(*[ValueError] * (name not in inputs)):  # Labels may be pickled objects.
                    arrays[name] = np.load(file.name, mmap_mode="r")
    return arrays
