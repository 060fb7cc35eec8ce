"""Expand a user-supplied path into a list of files."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from ..bundle import onnx_io

TOKENIZER_FILE = "tokenizer.json"
_TOKENIZER_PATTERNS = ("*token*.json", "config.json", "vocab.*", "merges.txt", "*.model", "chat_template.*")
"""The files that Transformers reads together with `TOKENIZER_FILE`."""


def list_files(path: Path) -> list[Path]:
    """Return a directory's non-hidden files recursively, following symlinks, or an ONNX file and its external data."""
    if path.is_dir():
        return sorted(_walk_files(path, set()))
    if path.is_file() and path.suffix.lower() == ".onnx":
        return [path, *(path.parent / name for name in sorted(onnx_io.list_weight_files(onnx_io.load_model(path))))]
    return [path] if path.is_file() else []


def find_tokenizer_file(onnx_path: Path) -> Path | None:
    """Look beside the file, and above a directory named `onnx`, which is the layout of a Hub repository."""
    directory = onnx_path.parent.resolve()  # The file itself may be a link to a cache's blob.
    directories = [directory, directory.parent] if directory.name == "onnx" else [directory]
    return next((path / TOKENIZER_FILE for path in directories if (path / TOKENIZER_FILE).is_file()), None)


def list_tokenizer_files(path: Path) -> list[Path]:
    """Return the tokenizer's files that loading `path` also reads, if it is an ONNX file or a tokenizer.json."""
    file = find_tokenizer_file(path) if path.suffix.lower() == ".onnx" else path
    if file is None or file.name != TOKENIZER_FILE:
        return []
    return sorted({match for pattern in _TOKENIZER_PATTERNS for match in file.parent.glob(pattern)})


def _walk_files(directory: Path, visited: set[Path]) -> Iterator[Path]:
    visited.add(directory.resolve())
    for path in sorted(directory.glob("[!.]*")):
        if path.is_file():
            yield path
        elif path.is_dir() and path.resolve() not in visited:
            yield from _walk_files(path, visited)
