"""Describe a text model's preprocessing as data. A description is kept only if it matches the model's own library."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...runtime.bundle.directory import TOKENIZER
from ...runtime.bundle.preprocessing import TextPreprocessing, UnsupportedPreprocessing
from ...runtime.errors import InputError
from ...runtime.media.items import ItemReader
from ...runtime.media.prompts import MASK, TEXT_FIELDS, resolve_prompt
from ...runtime.shapes import InputSpec
from ..capture.rewrites import rotary
from ..data.readers.text import EXAMPLE_PROMPT, EXAMPLE_TEXT, TextItem
from ..sources.base import ModuleSource, Source
from .padding import select_padding

_PROBE_ITEMS = (*EXAMPLE_TEXT, "  ÉCOLE naïve\tStraße 東京 😀 ", "a", EXAMPLE_TEXT[:2])


def describe_text(
    source: Source, inputs: Sequence[InputSpec], directory: Path, raw_items: Sequence[TextItem]
) -> TextPreprocessing | UnsupportedPreprocessing | None:
    """`directory` holds the tokenizer's files, as a bundle does. None if a text alone cannot fill the inputs."""
    tokenizer = source.get_tokenizer()
    encode, class_name = tokenizer.encode, type(tokenizer.encode).__name__
    if any(tokenizer.get_steps().get_field(spec.name) not in TEXT_FIELDS for spec in inputs):
        return None
    if (length := tokenizer.padded_length) and inputs[0].axes[1] != (length,) * 3:
        return UnsupportedPreprocessing(reason=f"The model pads each text to {length} tokens, and the shapes differ.")
    if not (directory / TOKENIZER / "tokenizer.json").is_file():
        return UnsupportedPreprocessing(reason=f"{class_name} has no tokenizer.json, so it cannot be written as data.")
    settings = {
        "truncates_left": encode.truncation_side == "left",
        "splits_special_tokens": encode.split_special_tokens,
    }
    steps = tokenizer.get_steps().model_copy(update=settings)
    reader, input_limit = ItemReader(steps, inputs, directory), inputs[0].max[-1]
    long_text = " ".join(itertools.islice(itertools.cycle(" ".join(EXAMPLE_TEXT).split()), input_limit + 1))
    items = [*raw_items, *_PROBE_ITEMS, " a ".join(encode.all_special_tokens[:4]), long_text, (long_text, "a")]
    for item, options in itertools.product(items, list_call_options(steps)):
        try:
            actual = reader.read(item, 0, truncate=True, prompt=resolve_prompt(steps, **options))
        except InputError:  # The bundle refuses this item too.
            continue
        actual = {steps.get_field(name): row for name, row in actual.items()}
        if MASK in actual:
            actual[MASK] = np.minimum(actual[MASK], 1)  # The library passes the prompt's length separately.
        expected = source.tokenize_with_library(item, input_limit, **options)
        if differing := [name for name, row in actual.items() if list(expected.get(name, ())) != row.tolist()]:
            return UnsupportedPreprocessing(
                reason=f"tokenizer.json does not reproduce the {differing[0]} of {class_name} for {item!r:.60}."
            )
    return _verify_padding(source, steps, reader, raw_items, input_limit)


def list_call_options(steps: TextPreprocessing) -> list[dict[str, str]]:
    """The keywords of the default call, of one with a saved prompt, and of one with a prompt of its own."""
    if steps.prompts is None:
        return [{}]
    names = [name for name, prompt in steps.prompts.items() if prompt and name != steps.default_prompt_name]
    return [{}, *({"prompt_name": name} for name in names[:1]), {"prompt": EXAMPLE_PROMPT}]


def _verify_padding(
    source: Source, steps: TextPreprocessing, reader: ItemReader, raw_items: Sequence[TextItem], input_limit: int
) -> TextPreprocessing:
    """Pad the user's shortest item to the length of the longest. A language model's windows have one length."""
    tokenizer, name = source.get_tokenizer(), next(iter(source.example))
    switch_length = rotary.find_switch_length(source.adapter) if isinstance(source, ModuleSource) else None
    if switch_length and switch_length < input_limit and not tokenizer.padded_length:
        return steps.model_copy(update={"allows_padding": False})  # Padding could change a text's rotary frequencies.
    if not steps.allows_padding or tokenizer.continuous or tokenizer.padded_length:
        return steps
    try:
        rows = sorted((reader.read(item, 0, truncate=True) for item in raw_items), key=lambda row: len(row[name]))
    except InputError:
        return steps
    if not rows or len(rows[0][name]) == len(rows[-1][name]):
        return steps
    strips_padding = source.output_metadata.padding_mask is not None
    selected = select_padding(steps, [(rows[0], len(rows[-1][name]))], [], source.run_reference, strips_padding)
    return steps if selected == steps else steps.model_copy(update={"allows_padding": False})
