"""Keep the text of a special token in a caller's string from being encoded as that token."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Callable
from typing import Any

import tokenizers

_MARKER = "\ufdd0"
"""A Unicode noncharacter, reserved for internal use. It follows each character of an escaped special token."""
_MARKER_LITERAL = r"\ufdd0"
"""What `repr` and ASCII-only JSON convert `_MARKER` to."""


class SpecialTokenEscaper:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added_tokens = tokenizer.get_added_tokens_decoder()
        self._special_tokens = {token_id: token for token_id, token in added_tokens.items() if token.special}
        self._token_ids = {token.content: token_id for token_id, token in self._special_tokens.items()}
        texts = sorted([*self._token_ids, _MARKER_LITERAL], key=len, reverse=True)
        self._escape_pattern = re.compile("|".join(map(re.escape, texts)))
        token_pattern = "|".join(re.escape(text) for text in texts if text in self._token_ids) or "(?!)"
        self._token_pattern = re.compile(f"({token_pattern})(?!{_MARKER})")
        self._prefixes = tuple({text[:length] for text in self._token_ids for length in range(1, len(text))})

    def escape_strings(self, value: Any) -> Any:
        """Escape each string in `value`, which is plain data."""
        if isinstance(value, dict):
            return {self.escape_strings(key): self.escape_strings(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape_strings(item) for item in value]
        if not isinstance(value, str):
            return value
        text = self._escape_pattern.sub(lambda match: _MARKER.join(match[0]) + _MARKER, value.replace(_MARKER, ""))
        stripped = text.rstrip()  # A template may strip a string, and append another that completes a special token.
        return stripped + _MARKER + text[len(stripped) :] if stripped.endswith(self._prefixes) else text

    def encode_escaped(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        """Encode a rendered chat. `encode` is the ordinary encoder, which also validates the text."""
        escaped_parts = self._token_pattern.split(text.replace(_MARKER_LITERAL, _MARKER))
        parts = [part.replace(_MARKER, "") for part in escaped_parts]  # The odd parts are the template's tokens.
        ids = encode("".join(parts))
        if self._token_pattern.split("".join(parts)) == parts:
            return ids
        tokenizer, original_ids = self._plain_text_tokenizer
        if not isinstance(tokenizer, tokenizers.Tokenizer):  # SentencePiece encodes each part separately anyway.
            return [
                token
                for index, part in enumerate(parts)
                for token in ([self._token_ids[part]] if index % 2 else tokenizer.encode(part, False).ids)
            ]
        parts[1::2] = [_format_alias(self._token_ids[part]) for part in parts[1::2]]
        return [original_ids.get(x, x) for x in tokenizer.encode("".join(parts), add_special_tokens=False).ids]

    @functools.cached_property
    def _plain_text_tokenizer(self) -> tuple[Any, dict[Any, int]]:
        """A copy that matches special tokens only by an alias, and the original id for the id of each alias.

        The chat is thus encoded in one call, in which whitespace next to a special token is handled as usual.
        """
        tokenizer, original_ids = copy.copy(self._tokenizer), {}
        tokenizer.encode_special_tokens = True  # True encodes them as plain text.
        if isinstance(tokenizer, tokenizers.Tokenizer):
            aliases = {
                token_id: tokenizers.AddedToken(
                    _format_alias(token_id), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
                for token_id, token in self._special_tokens.items()
            }
            tokenizer.add_tokens(list(aliases.values()))
            original_ids = {tokenizer.token_to_id(alias.content): token_id for token_id, alias in aliases.items()}
        return tokenizer, original_ids


def _format_alias(token_id: int) -> str:
    return f"{_MARKER}{token_id}{_MARKER}"
