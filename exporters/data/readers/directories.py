"""A directory of images or audio clips. A subdirectory's name is the class label of its files."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from ....runtime.errors import InputError
from ....runtime.progress import log
from ....runtime.shapes import Feed
from ..samples import SampleLayout, Samples
from .arrays import from_arrays, to_named_inputs

_CACHE_BYTES = 128 << 20
"""Several stages read the same files. This fits a small CNN's calibration set, so each file is decoded once."""
_MAX_LISTED_SUFFIXES = 4
"""Keeps the warning to a line or two."""


def filter_supported_files(directory: Path, all_files: list[Path], suffixes: Collection[str], kind: str) -> list[Path]:
    """Return the files with one of `suffixes`. Warn about the rest, with a count and an example per suffix."""
    unsupported: dict[str, list[Path]] = {}
    for file in (file for file in all_files if file.suffix.lower() not in suffixes):
        unsupported.setdefault(file.suffix.lower() or "without a suffix", []).append(file.relative_to(directory))
    top_suffixes = sorted(unsupported.items(), key=lambda item: -len(item[1]))[:_MAX_LISTED_SUFFIXES]
    listing = "; ".join(f"{len(paths)} {suffix}, such as {paths[0]}" for suffix, paths in top_suffixes)
    files = [file for file in all_files if file.suffix.lower() in suffixes]
    skipped = (
        f" Files in no known format were skipped, {len(all_files) - len(files)} in all: {listing}."
        if unsupported
        else ""
    )
    if not files:
        raise InputError(f"{directory} holds no {kind} that actforge reads.{skipped}")
    if unsupported:
        log.warning("%s:%s", directory, skipped)
    return files


def to_sample(preprocessed: Any, layout: SampleLayout, file: Path) -> Feed:
    sample = to_named_inputs(preprocessed, layout)
    return {name: x[0] for name, x in from_arrays(sample, layout, str(file)).read_batch([0]).items() if name in sample}


def create_labeled_samples(
    directory: Path,
    files: list[Path],
    layout: SampleLayout,
    read: Callable[[int], Feed],
    content: Callable[[int], bytes],
) -> Samples:
    """`files` has one path per sample."""
    sample_bytes = sum(array.nbytes for array in read(0).values())
    read = functools.lru_cache(_CACHE_BYTES // max(1, sample_bytes))(read)
    classes = [parts[0] if len(parts := file.relative_to(directory).parts) > 1 else None for file in files]
    samples = Samples(layout, len(files), read, classes.__getitem__, content)
    samples.label_names = sorted(set(filter(None, classes)))
    return samples
