"""Load samples from any supported path or object."""

from __future__ import annotations

import itertools
import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

from ....runtime.errors import InputError
from ....runtime.host.paths import list_files
from ...recording.recorder import Recording
from ...recording.samples import RecordedSamples
from ..samples import SampleLayout, Samples
from ..transcribed import TranscribedSamples, Transcriber
from . import arrays, audio, directories, images, iterables, records, text

_MAX_TEXTS = 1 << 20
"""An iterable may be infinite."""


@dataclass
class SampleLoader:
    layout: SampleLayout
    preprocess: images.Preprocess | None = None
    tokenizer: text.Tokenizer | None = None
    label_column: str | None = None
    max_samples: int | None = None
    """The user's limit on the number of samples per stage."""
    text_columns: Sequence[str] = ()
    audio_spec: audio.AudioSpec | None = None
    transcriber: Transcriber | None = None

    def load(self, data: Any, is_complete: bool = False) -> Samples:
        """Unless `is_complete`, retain only as many samples of an iterable as the stages can use."""
        if self.transcriber:
            layout = SampleLayout(self.layout.profile[:1], self.layout.example)
            features = replace(self, layout=layout, tokenizer=None, transcriber=None).load(data, is_complete)
            return TranscribedSamples(self.layout, features, self.transcriber)
        max_retained = (
            None
            if is_complete and self.max_samples is None
            else max(iterables.MAX_RETAINED_SAMPLES, 2 * (self.max_samples or 0))
        )
        if isinstance(data, str | os.PathLike):
            samples, origin = self._load_path(Path(data), max_retained), str(data)
        else:
            samples, origin = self._load_object(data, max_retained), "The data"
        if not len(samples):
            raise InputError(f"{origin} holds no samples.")
        return samples

    def _load_path(self, path: Path, max_retained: int | None) -> Samples:
        path, layout = _resolve_unicode_path(path), self.layout
        suffix = path.suffix.lower()
        if path.is_dir():
            return self._load_directory(path, list_files(path))
        if suffix in audio.SUFFIXES and path.is_file():
            return self._load_directory(path.parent, [path])
        if not path.is_file():
            raise InputError(f"The data {path} does not exist.")
        if suffix in (".npy", ".npz"):
            return arrays.read_arrays(path, layout, self.label_column)
        if suffix in (".safetensors", ".pt", ".pth"):
            return self._load_object(arrays.read_tensors(path), max_retained, str(path))
        if suffix == ".json":
            return self._load_object(arrays.read_json(path), max_retained, str(path))
        if suffix in (*records.TABLE_SUFFIXES, *records.JSON_LINES_SUFFIXES, ".parquet"):
            return self._load_texts(records.read_records(path), str(path))
        if suffix in (".txt", ".md", ".text", ".raw", ".tokens", ""):
            return text.TextSamples(layout, text.read_lines(path), self._require_tokenizer(str(path)))
        raise InputError(
            f"Cannot read {path}. Data is a directory of images or clips; arrays in .npy, .npz, .safetensors, .pt "
            "or .json; or text in .txt, .csv, .tsv, .json, .jsonl or .parquet."
        )

    def _load_directory(self, directory: Path, all_files: list[Path]) -> Samples:
        """Read audio if `audio_spec` is set, and otherwise whichever of audio and images has more files."""
        suffixes = [file.suffix.lower() for file in all_files]
        if self.audio_spec or sum(x in audio.SUFFIXES for x in suffixes) > sum(x in images.SUFFIXES for x in suffixes):
            clips = directories.filter_supported_files(directory, all_files, audio.SUFFIXES, "clips")
            return audio.read_clips(directory, clips, self.layout, self.preprocess, self.audio_spec)
        files = directories.filter_supported_files(directory, all_files, images.SUFFIXES, "images")
        return images.read_images(directory, files, self.layout, self.preprocess)

    def _load_object(self, data: Any, max_retained: int | None, origin: str = "The data") -> Samples:
        layout = self.layout
        if isinstance(data, Recording):
            return RecordedSamples(data, layout)
        if isinstance(data, np.ndarray | Tensor | Mapping):
            return arrays.from_arrays(
                data if isinstance(data, Mapping) else {"": data}, layout, origin, self.label_column
            )
        try:
            items: Iterable[Any] = iter(data)
        except TypeError as error:
            raise InputError(f"Data must be a path, an array or an iterable, not {type(data).__name__}.") from error
        head = list(itertools.islice(items, 1))
        items, first = itertools.chain(head, items), head[0] if head else None
        if _is_text(first, layout):
            is_collated = isinstance(data, DataLoader) and data.batch_sampler is not None
            items = itertools.chain.from_iterable(map(_split_collated_batch, items)) if is_collated else items
            numbered = enumerate(itertools.islice(items, _MAX_TEXTS))
            return self._load_texts(((f"{origin}, item {number}", item) for number, item in numbered), origin)
        reservoir = images.ImageReservoir()
        if isinstance(_strip_label(first), Image.Image):
            items = (self._preprocess_image(item, reservoir) for item in items)
        elif loader_samples := iterables.from_loader(data, layout, origin, self.label_column):
            return loader_samples
        samples = iterables.from_iterable(
            items, layout, origin, self.label_column, max_retained, is_finite=isinstance(data, Sized)
        )
        samples.read_raw = reservoir.get_image if reservoir.images else None
        return samples

    def _load_texts(self, numbered: records.LocatedRecords, origin: str) -> Samples:
        parser = text.RecordParser(self._require_tokenizer(origin), self.text_columns, self.label_column)
        return text.TextSamples(self.layout, parser.iter_entries(numbered), parser.tokenizer)

    def _require_tokenizer(self, origin: str) -> text.Tokenizer:
        if self.tokenizer is None:
            raise InputError(
                f"{origin} is text, and this model has no tokenizer. Give `tokenizer=`, or token IDs as in .npz."
            )
        return self.tokenizer

    def _preprocess_image(self, item: Any, reservoir: images.ImageReservoir) -> Any:
        sample = images.preprocess_image(self.preprocess, _strip_label(item), "an image")
        reservoir.add_image(_strip_label(item))
        return sample if item is _strip_label(item) else (arrays.to_named_inputs(sample, self.layout), *item[1:])


def _resolve_unicode_path(path: Path) -> Path:
    """Try both Unicode normal forms: macOS stores accents decomposed (NFD), and typed paths are composed (NFC)."""
    variants = (path, *(Path(unicodedata.normalize(form, str(path))) for form in ("NFD", "NFC")))
    return next((variant for variant in variants if variant.exists()), path)


def _strip_label(item: Any) -> Any:
    return item[0] if isinstance(item, tuple | list) and item else item


def _is_text(item: Any, layout: SampleLayout) -> bool:
    if isinstance(item, Mapping):
        return layout.batched_inputs[0].name not in item and any(_is_text(value, layout) for value in item.values())
    return isinstance(item, str) or (_strip_label(item) is not item and _is_text(item[0], layout))


def _split_collated_batch(batch: Any) -> Iterable[Any]:
    """Split a DataLoader batch, which has one sequence per field, into samples."""
    if isinstance(batch, Mapping):
        return (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=False))
    return batch if isinstance(batch[0], str | Mapping) else zip(*batch, strict=False)
