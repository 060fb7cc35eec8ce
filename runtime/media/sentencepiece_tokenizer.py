"""Run a SentencePiece tokenizer that has no tokenizer.json, such as Marian's or M2M100's, without Transformers."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

import sentencepiece
from pydantic import BaseModel

from ..bundle.directory import SENTENCEPIECE_SPEC
from ..errors import InputError, summarize_exception

ENCODING_MODEL_FILE, DECODING_MODEL_FILE = "encoding.spm", "decoding.spm"
_SPACE_MARK = "▁"
_LANGUAGE_PREFIX = re.compile(">>.*?<<", re.DOTALL)

Detokenizer = Literal["sentencepiece", "marian", "concatenation"]


class AddedToken(BaseModel):
    """A token that is matched before SentencePiece runs. The fields are those of `tokenizers.AddedToken`."""

    content: str
    special: bool
    lstrip: bool = False
    rstrip: bool = False


class SentencePieceSpec(BaseModel):
    """What a Transformers tokenizer adds to its SentencePiece models, whose own ids it does not use."""

    vocabulary: dict[str, int]
    unknown_id: int
    added_tokens: dict[int, AddedToken]
    prefix_ids: list[int]
    suffix_ids: list[int]
    has_language_prefix: bool
    """Whether a leading `>>fr<<` is one token."""
    output_pieces: list[str]
    """The piece of each id that the model can generate."""
    special_tokens: dict[str, int]
    detokenizer: Detokenizer = "sentencepiece"


class _Encoding(list[int]):
    @property
    def ids(self) -> list[int]:
        return list(self)


class SentencePieceTokenizer:
    """Has the part of the interface of `tokenizers.Tokenizer` that `TextCodec` uses."""

    encode_special_tokens = False
    """Whether special tokens in a text are encoded as plain text."""

    def __init__(self, spec: SentencePieceSpec, encoding_model: bytes, decoding_model: bytes) -> None:
        self._spec, self._tokens_by_content = spec, {token.content: token for token in spec.added_tokens.values()}
        processor_class: Any = sentencepiece.SentencePieceProcessor
        self._encoder, self._decoder = (processor_class(model_proto=x) for x in (encoding_model, decoding_model))
        contents = sorted(self._tokens_by_content, key=len, reverse=True)
        self._added_token_pattern = re.compile(f"({'|'.join(map(re.escape, contents)) or '(?!)'})")
        self._special_ids = set(spec.special_tokens.values())

    @classmethod
    def open(cls, directory: Path) -> Self:
        try:
            spec = SentencePieceSpec.model_validate_json((directory / SENTENCEPIECE_SPEC).read_bytes())
            return cls(spec, *((directory / name).read_bytes() for name in (ENCODING_MODEL_FILE, DECODING_MODEL_FILE)))
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(f"The tokenizer in {directory} cannot be read. {summarize_exception(error)}") from error

    def get_added_tokens_decoder(self) -> dict[int, AddedToken]:
        return self._spec.added_tokens

    def encode(self, text: str, add_special_tokens: bool = True) -> _Encoding:
        spec, pieces = self._spec, list[str]()
        parts = [text] if self.encode_special_tokens else self._added_token_pattern.split(text)
        added_tokens = [None, *(self._tokens_by_content[content] for content in parts[1::2]), None]
        for part, (before, after) in zip(parts[::2], itertools.pairwise(added_tokens), strict=True):
            part = part.lstrip() if before and before.rstrip else part
            pieces += self._split_pieces(part.rstrip() if after and after.lstrip else part)
            pieces += [after.content] if after else []
        ids = [spec.vocabulary.get(piece, spec.unknown_id) for piece in pieces]
        return _Encoding([*spec.prefix_ids, *ids, *spec.suffix_ids] if add_special_tokens else ids)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        spec, skipped_ids = self._spec, self._special_ids if skip_special_tokens else ()
        pieces = [spec.output_pieces[x] for x in ids if x not in skipped_ids and x < len(spec.output_pieces)]
        if spec.detokenizer == "concatenation":
            return "".join(pieces).replace(_SPACE_MARK, " ").strip()
        text, separator = "", " " if spec.detokenizer == "marian" else ""
        # An id outside the vocabulary has the unknown token's piece, and is not skipped.
        for is_special, group in itertools.groupby(pieces, spec.special_tokens.__contains__):
            run = list(group)
            text += "".join(piece + separator for piece in run) if is_special else self._decoder.decode(run)
        return (text.replace(_SPACE_MARK, " ") if spec.detokenizer == "marian" else text).strip()

    def _split_pieces(self, text: str) -> list[str]:
        if self._spec.has_language_prefix and (match := _LANGUAGE_PREFIX.match(text)):
            return [match[0], *self._encoder.encode(text[match.end() :], out_type=str)]
        return self._encoder.encode(text, out_type=str)
