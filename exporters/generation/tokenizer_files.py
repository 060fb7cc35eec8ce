"""Write a SentencePiece tokenizer that has no tokenizer.json as data, if that reproduces the tokenizer."""

from __future__ import annotations

from pathlib import Path
from typing import Any, get_args

import numpy as np

from ...runtime.bundle.directory import SENTENCEPIECE_SPEC
from ...runtime.bundle.generation import TOKENS
from ...runtime.media.sentencepiece_tokenizer import (
    DECODING_MODEL_FILE,
    ENCODING_MODEL_FILE,
    AddedToken,
    Detokenizer,
    SentencePieceSpec,
    SentencePieceTokenizer,
)
from ...runtime.progress import log
from ..data.readers.text import EXAMPLE_TEXT
from .transformers_runner import suppress_transformers_warnings
from .translation import split_special_tokens
from .verification import PROBE_TEXT


@suppress_transformers_warnings()
def write_sentencepiece_tokenizer(tokenizer: Any, logit_count: int, directory: Path) -> None:
    """`tokenizer` is a Transformers tokenizer. If it cannot be written, log a warning and write nothing."""
    models = _serialize_models(tokenizer)
    spec = models and _select_spec(tokenizer, logit_count, models)
    if not models or not spec:
        log.warning(
            "%s has no tokenizer.json, and is not a plain SentencePiece tokenizer. The bundle will take and return "
            "only token ids.",
            type(tokenizer).__name__,
        )
        return
    tokenizer.save_pretrained(directory)  # For the samples of a later validation.
    (directory / SENTENCEPIECE_SPEC).write_text(spec.model_dump_json(), encoding="utf-8")
    for name, model in zip((ENCODING_MODEL_FILE, DECODING_MODEL_FILE), models, strict=True):
        (directory / name).write_bytes(model)


def _serialize_models(tokenizer: Any) -> tuple[bytes, bytes] | None:
    """Return the models that encode and decode. Marian decodes with its source model if the vocabulary is shared."""
    encoder = getattr(tokenizer, "spm_source", None) or getattr(tokenizer, "sp_model", None)
    if encoder is None:
        return None
    decoder = tokenizer.spm_target if getattr(tokenizer, "separate_vocabs", False) else encoder
    return encoder.serialized_model_proto(), decoder.serialized_model_proto()


def _select_spec(tokenizer: Any, logit_count: int, models: tuple[bytes, bytes]) -> SentencePieceSpec | None:
    """Return the spec that encodes the probe texts and decodes every id as `tokenizer` does."""
    spec = _read_spec(tokenizer, logit_count)
    texts = [*EXAMPLE_TEXT, PROBE_TEXT, *(f"a{token}b {token} c" for token in list(spec.special_tokens)[:8])]
    candidate = SentencePieceTokenizer(spec, *models)
    if any(candidate.encode(text).ids != tokenizer(text)[TOKENS] for text in texts):
        return None
    ids = np.random.default_rng(0).permutation(len(spec.output_pieces)).tolist()
    expected = tokenizer.decode(ids, skip_special_tokens=True)
    clean_up = tokenizer.clean_up_tokenization if tokenizer.clean_up_tokenization_spaces else str
    specs = (spec.model_copy(update={"detokenizer": name}) for name in get_args(Detokenizer))
    return next((x for x in specs if clean_up(SentencePieceTokenizer(x, *models).decode(ids)) == expected), None)


def _read_spec(tokenizer: Any, logit_count: int) -> SentencePieceSpec:
    prefix_ids, suffix_ids = split_special_tokens(tokenizer)
    tokenizer.decode([])  # This selects the model with which Marian names the ids outside its vocabulary.
    output_pieces = []
    for token_id in range(logit_count):
        try:
            output_pieces.append(tokenizer.convert_ids_to_tokens(token_id))
        except IndexError:  # The model's vocabulary is padded, and the tokenizer cannot decode the padding.
            break
    special_tokens = {str(token): tokenizer.convert_tokens_to_ids(token) for token in tokenizer.all_special_tokens}
    added_tokens = {token_id: AddedToken(content=token, special=True) for token, token_id in special_tokens.items()}
    added_tokens |= {
        token_id: AddedToken.model_validate(token, from_attributes=True)
        for token_id, token in tokenizer.added_tokens_decoder.items()
    }
    return SentencePieceSpec(
        vocabulary=tokenizer.get_vocab(),
        unknown_id=tokenizer.unk_token_id or 0,
        added_tokens=added_tokens,
        prefix_ids=prefix_ids,
        suffix_ids=suffix_ids,
        has_language_prefix=hasattr(tokenizer, "remove_language_code"),
        output_pieces=output_pieces,
        special_tokens=special_tokens,
    )
