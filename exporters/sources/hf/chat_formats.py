"""Describe as data how sentence-transformers renders an item through a chat template."""

from __future__ import annotations

import contextlib
import itertools
import re
from typing import Any

from ....runtime.bundle.generation import TOKENS
from ....runtime.bundle.preprocessing import ChatFormat

_FIELD = re.compile(r"(\t?)ACTFORGE_FIELD_(\d)_\t?")
"""The tabs around a placeholder show whether the template strips its field."""
_SUFFIX_FILLERS = ("0", "1 2 3 4")
"""The library takes the tokens with which both renderings end for the template's suffix."""


def describe_chat_formats(transformer: Any) -> list[ChatFormat]:
    """One for each kind of item that the template accepts. `transformer` is the library's first module."""
    formats = []
    for text_count, has_prompt in itertools.product((1, 2), (False, True)):
        with contextlib.suppress(Exception):  # A template may raise anything for a role that it does not know.
            formats.append(_describe_format(transformer, text_count, has_prompt))
    return formats


def _describe_format(transformer: Any, text_count: Any, has_prompt: bool) -> ChatFormat:
    prompt, *texts = (f"\tACTFORGE_FIELD_{index}_\t" for index in range(text_count + 1))
    formatter = transformer.input_formatter
    messages = formatter.batch_to_message("text", {"text": [_create_item(texts)]})[1]["message"]
    messages = formatter.prepend_prompt_to_messages(messages, prompt) if has_prompt else messages
    options = dict(transformer.processing_kwargs.get("chat_template", {}))
    restores_suffix = options.pop("restore_suffix", True)
    rendered = transformer.tokenizer.apply_chat_template(messages[0], tokenize=False, **options)
    parts, stripped_fields, start = list[Any](), [], 0
    for match in _FIELD.finditer(rendered):
        parts += [rendered[start : match.start()], int(match[2])]
        stripped_fields += [] if match[1] else [int(match[2])]
        start = match.end()
    rows = [
        transformer.preprocess([_create_item([text] * text_count)], prompt=text if has_prompt else None)[TOKENS][0]
        for text in _SUFFIX_FILLERS
    ]
    id_pairs = zip(*(reversed(row.tolist()) for row in rows), strict=False)
    suffix_ids = [pair[0] for pair in itertools.takewhile(lambda pair: pair[0] == pair[1], id_pairs)][::-1]
    has_suffix = restores_suffix and len(suffix_ids) < min(map(len, rows))
    return ChatFormat(
        text_count=text_count,
        has_prompt=has_prompt,
        parts=[*parts, rendered[start:]],
        stripped_fields=stripped_fields,
        suffix_ids=suffix_ids if has_suffix else [],
    )


def _create_item(texts: list[str]) -> str | tuple[str, ...]:
    return texts[0] if len(texts) == 1 else tuple(texts)
