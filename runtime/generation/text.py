"""Encode and decode text with a bundle's tokenizer."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..bundle.directory import SENTENCEPIECE_SPEC, Bundle
from ..errors import InputError
from ..media.sentencepiece_tokenizer import SentencePieceTokenizer
from ..media.texts import encode_texts, open_tokenizer, truncate_long_text
from .chat.escaping import SpecialTokenEscaper
from .chat.rendering import render_chat_prompt

_REPLACEMENT_CHARACTER = "\ufffd"
"""What a tokenizer decodes an incomplete UTF-8 sequence to."""
_LOOKBACK = 8
"""A token's text depends only on the few tokens before it: a character's other bytes, or a word's start."""
_CLEANUPS = {
    **{f" {mark}": mark for mark in ".?!,"},
    " ' ": "'",
    **{f" {suffix}": suffix for suffix in ("n't", "'m", "'s", "'ve", "'re")},
}
"""The replacements of `clean_up_tokenization_spaces`, in order."""
_CLEANUP_LOOKBACK = max(map(len, _CLEANUPS)) - 1
_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")
"""Whisper's timestamp tokens are not marked as special, and its tokenizer omits them from the text."""


class TextCodec:
    def __init__(self, bundle: Bundle) -> None:
        file, generation = bundle.find_tokenizer_file(), bundle.manifest.generation
        assert generation is not None
        if file is None:
            raise InputError(f"{bundle.path} has no tokenizer. Give each prompt as a list of token ids.")
        is_sentencepiece = file.name == SENTENCEPIECE_SPEC
        self._tokenizer = SentencePieceTokenizer.open(file.parent) if is_sentencepiece else open_tokenizer(file)
        self._generation, self._escaper = generation, SpecialTokenEscaper(self._tokenizer)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        encoder = self._generation.encoder
        max_tokens = encoder.inputs[0].max[1] if encoder else self._generation.context
        if len(truncate_long_text(self._tokenizer, text, max_tokens)) < len(text):
            raise InputError(
                f"A prompt of {len(text):,} characters has over twice the {max_tokens} tokens that this bundle takes. "
                f"Shorten it, or deploy the model with {'larger `max_shapes=`' if encoder else 'a larger `context=`'}."
            )
        return encode_texts(self._tokenizer, text, add_special_tokens=add_special_tokens).ids

    def encode_chat(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None = None,
        template_variables: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """A special token in any of the arguments, such as an end-of-turn marker, is encoded as plain text."""
        text = render_chat_prompt(self._generation, self._escaper, messages, tools, template_variables or {})
        return self._escaper.encode_escaped(text, lambda prompt: self.encode(prompt, add_special_tokens=False))

    def decode_continuation(self, prefix: Sequence[int], tokens: Sequence[int]) -> str:
        """Return the text that `tokens` append to the text of `prefix`."""
        return self.clean_up_spaces(self.decode([*prefix, *tokens])[len(self.decode(prefix)) :])

    def decode_token(self, token: int) -> str:
        """The token is its own prefix, since a tokenizer may strip the leading space of a text."""
        return self.decode_continuation([token], [token])

    def clean_up_spaces(self, text: str) -> str:
        for pattern, replacement in _CLEANUPS.items() if self._generation.clean_up_tokenization_spaces else ():
            text = text.replace(pattern, replacement)
        return text

    def may_be_cleaned_up(self, text: str) -> bool:
        """Whether a continuation of `text` could make `clean_up_spaces` change its end."""
        return self._generation.clean_up_tokenization_spaces and " " in text[-_CLEANUP_LOOKBACK:]

    def get_lookback_window(self, ids: Sequence[int]) -> list[int]:
        """Return the last `_LOOKBACK` or more tokens of `ids`, starting at a character boundary."""
        suffixes = (ids[-count:] for count in range(_LOOKBACK, 2 * _LOOKBACK))
        return list(
            next((suffix for suffix in suffixes if self.decode(suffix)[:1] not in ("", _REPLACEMENT_CHARACTER)), ids)
        )

    def decode(self, ids: Sequence[int]) -> str:
        text = self._tokenizer.decode(ids, skip_special_tokens=True)
        return _TIMESTAMP.sub("", text) if self._generation.speech else text


class IncrementalDecoder:
    """Like `TextCodec.decode_continuation`, but returns each chunk as soon as later tokens cannot change it."""

    def __init__(self, codec: TextCodec, prefix: Sequence[int]) -> None:
        self._codec, self._pending = codec, ""
        self._reset_window(prefix)

    def add_token(self, token: int) -> str:
        self._window.append(token)
        text = self._codec.decode(self._window)
        if len(text) > self._decoded_length and not text.endswith(_REPLACEMENT_CHARACTER):
            self._pending += text[self._decoded_length :]
            self._reset_window(self._window)
        if self._codec.may_be_cleaned_up(self._pending):
            return ""
        chunk, self._pending = self._pending, ""
        return self._codec.clean_up_spaces(chunk)

    def flush(self) -> str:
        """Return the remaining text, after the last token."""
        return self._codec.clean_up_spaces(self._pending + self._codec.decode(self._window)[self._decoded_length :])

    def _reset_window(self, ids: Sequence[int]) -> None:
        self._window = self._codec.get_lookback_window(ids)
        self._decoded_length = len(self._codec.decode(self._window))
