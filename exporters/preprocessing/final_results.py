"""Compare a bundle's results for a list of raw items with those of the user's library for each item alone.

PyTorch replaces the graph, which validation covers, so the comparison does not depend on the precision.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...runtime.bundle.directory import Bundle
from ...runtime.bundle.preprocessing import AudioPreprocessing, ImagePreprocessing, TextPreprocessing
from ...runtime.errors import InputError
from ...runtime.media.batching import Batcher
from ...runtime.media.items import ItemReader
from ...runtime.media.prompts import resolve_prompt
from ...runtime.shapes import Feed
from ..capture.adapter import to_numpy
from ..data.readers.images import Preprocess, read_image
from ..data.readers.text import EXAMPLE_TEXT, TextItem
from ..data.samples import Samples
from ..sources.base import Source
from .padding import measure_error
from .tokenization import list_call_options

_ITEM_COUNT = 3
"""Each item costs two forward passes. Three expose an ordering or padding bug, and inputs were compared on more."""
_MAX_WINDOW_CHARACTERS = 120
"""A language model returns a vocabulary of logits for each token, so its windows are shortened to a sentence."""
_TEXT_TOLERANCE = 1e-3
"""Both sides have the same tokens. Batching changes the FP32 accumulation order, which causes 1% of this error."""
_MEDIA_TOLERANCE = 2e-2
"""Two libraries round some resized pixels differently, which moves a result by about a tenth of this."""
_UNORDERED_KINDS = ("detections", "objects", "boxes", "indices")
"""One rounded pixel can reorder such an output."""


def verify_items(source: Source, preprocess: Preprocess | None, samples: Samples, bundle: Bundle) -> None:
    steps, items = bundle.manifest.preprocessing, samples.get_raw_items(_ITEM_COUNT)
    if isinstance(steps, TextPreprocessing):
        items = _prepare_texts(source, steps, items)
        for index, options in enumerate(list_call_options(steps)):
            _compare_results(source, bundle, items[-2:] if index else items, source.run_library, options)
    elif isinstance(steps, ImagePreprocessing | AudioPreprocessing) and preprocess and not bundle.manifest.postprocess:
        spec = bundle.manifest.inputs[0]

        def run_library(item: Any) -> list[np.ndarray]:
            array = to_numpy(
                preprocess(*item) if isinstance(steps, AudioPreprocessing) else preprocess(read_image(item))
            )
            batch = array if array.ndim == len(spec.min) else array[None]
            batch = np.repeat(batch, samples.layout.round_batch_size(1), 0).astype(source.example[spec.name].dtype)
            return [output[0] for output in source.run_reference({spec.name: batch})]

        _compare_results(source, bundle, items, run_library, {})


def _prepare_texts(source: Source, steps: TextPreprocessing, items: list[TextItem]) -> list[TextItem]:
    """A short text is added, so that the list needs padding and has an item within any length limit."""
    if source.get_tokenizer().continuous:
        items = [item[:_MAX_WINDOW_CHARACTERS] for item in items]
    first_text = next((item if isinstance(item, str) else item[0] for item in items), EXAMPLE_TEXT[1])
    short_text = " ".join(first_text.split()[:2])
    items = [*items, short_text]
    return [(short_text, item) if isinstance(item, str) else item for item in items] if steps.reads_pairs else items


def _compare_results(
    source: Source,
    bundle: Bundle,
    items: Sequence[Any],
    run_library: Callable[..., list[np.ndarray]],
    options: dict[str, str],
) -> None:
    manifest, steps = bundle.manifest, bundle.manifest.preprocessing
    assert steps is not None
    reader, is_text = ItemReader(steps, manifest.inputs, bundle.path), isinstance(steps, TextPreprocessing)
    prompt = resolve_prompt(steps, **options) if isinstance(steps, TextPreprocessing) else None
    accepted_items, expected_results = [], []
    for item in items:
        with contextlib.suppress(InputError):  # The bundle refuses this item, or the model takes it only padded.
            reader.read(item, 0, prompt=prompt)
            expected_results.append(run_library(item, **options))
            accepted_items.append(item)

    def run_reference(feed: Feed) -> list[np.ndarray]:
        return source.run_reference({name: feed[name].astype(x.dtype) for name, x in source.example.items()})

    try:
        outputs = Batcher(manifest, reader).run(accepted_items, run_reference, **options)  # pyright: ignore[reportArgumentType]
    except InputError:  # The loaded bundle raises the same error, so it returns no wrong result.
        return
    for index, (spec, actual) in enumerate(zip(manifest.outputs, outputs, strict=True)):
        expected = [np.asarray(result[index]) for result in expected_results]
        if not is_text and (spec.kind in _UNORDERED_KINDS or expected[0].dtype.kind != "f"):
            continue
        error = measure_error([np.asarray(row) for row in actual], expected)
        if not error <= (tolerance := _TEXT_TOLERANCE if is_text else _MEDIA_TOLERANCE):
            step = "prompt" if options else "tokenizer settings, padding or pooling" if is_text else "preprocessing"
            raise InputError(
                f"For a list of the samples, the output {spec.name!r} of {source.name} differs from its own library's "
                f"result for each item by {error:.2g}, and the tolerance is {tolerance:g}. actforge does not reproduce "
                f"its {step}. Deploy it from FILE.py:FUNCTION with preprocessed arrays."
            )
