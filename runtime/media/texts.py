"""Load and run a bundle's tokenizer."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from ..bundle.generation import TOKENS
from ..bundle.preprocessing import TextPreprocessing
from ..errors import InputError, summarize_exception
from .prompts import MASK, POSITIONS, TOKEN_TYPES, TokenRow

_CHARACTERS_PER_TOKEN, _MIN_PREFIX_CHARACTERS = 8, 4096
"""Prose has about half as many, so the first prefix usually decides. A shorter text is encoded whole at no cost."""


def open_tokenizer(file: Path) -> Any:
    """Load the tokenizer in `file`, with padding and truncation disabled."""
    try:
        tokenizer: Any = tokenizers.Tokenizer.from_file(str(file))
    except Exception as error:
        raise InputError(f"{file} cannot be read. {summarize_exception(error)}") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def truncate_long_text(tokenizer: Any, text: str, max_tokens: int, keep_end: bool = False) -> str:
    """Return `text`, or a prefix of it (with `keep_end`, a suffix) that already has over twice `max_tokens` tokens.

    The part doubles until it has that many, so the time follows `max_tokens` and not the length of `text`.
    """
    length = max(_MIN_PREFIX_CHARACTERS, _CHARACTERS_PER_TOKEN * 2 * max_tokens)
    while length < len(text):
        part = text[-length:] if keep_end else text[:length]
        if _count_tokens(tokenizer, part) > 2 * max_tokens:
            return part
        length *= 2
    return text


def tokenize_texts(
    tokenizer: Any, steps: TextPreprocessing, input_limit: int, texts: Sequence[str], max_tokens: int | None
) -> TokenRow:
    """Tokenize one text or a pair. Past twice `input_limit` tokens, the row may be shorter than the whole text's."""
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = steps.splits_special_tokens
    parts = [truncate_long_text(tokenizer, text, input_limit, steps.truncates_left) for text in texts]
    if max_tokens and len(texts) == 2 and parts != list(texts):
        # Truncating a pair gives the odd token to the longer text, whose part must therefore stay the longer one.
        is_truncated = [part != text for part, text in zip(parts, texts, strict=True)]
        lengths = [_count_tokens(tokenizer, text) for text in texts] if all(is_truncated) else is_truncated
        longer = 0 if lengths[0] > lengths[1] else 1
        min_tokens = max(input_limit, _count_tokens(tokenizer, parts[1 - longer]))
        parts[longer] = truncate_long_text(tokenizer, texts[longer], min_tokens, steps.truncates_left)
    if max_tokens:
        tokenizer.enable_truncation(max_tokens, direction="left" if steps.truncates_left else "right")
    encoding = encode_texts(tokenizer, *parts, add_special_tokens=not steps.chat_formats)
    positions = list(range(len(encoding)))
    return {TOKENS: encoding.ids, MASK: encoding.attention_mask, TOKEN_TYPES: encoding.type_ids, POSITIONS: positions}


def _count_tokens(tokenizer: Any, text: str) -> int:
    return len(encode_texts(tokenizer, text, add_special_tokens=False))


def encode_texts(tokenizer: Any, *texts: str, add_special_tokens: bool = True) -> Any:
    """Encode one text or a pair. Raise InputError for invalid Unicode."""
    try:
        "".join(texts).encode()
    except UnicodeEncodeError as error:
        raise InputError(f"A text is not valid Unicode: {error.reason}.") from error
    return tokenizer.encode(*texts, add_special_tokens=add_special_tokens)
