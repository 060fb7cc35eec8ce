"""Read a multilingual translation model's language tokens from its tokenizer."""

from __future__ import annotations

from typing import Any

import torch

from ...runtime.bundle.generation import TOKENS, SourceTemplate, TranslationSettings
from ...runtime.generation.translation import normalize_language

_PROBE_TEXT = "a"


def read_translation_settings(model: Any, tokenizer: Any, vocabulary_size: int) -> TranslationSettings | None:
    """Return None unless `tokenizer` has language tokens. A token whose id has no logit is left out."""
    if tokenizer is None or not model.config.is_encoder_decoder:
        return None
    if codes := getattr(tokenizer, "supported_language_codes", None):  # Marian's, such as >>fr<<.
        tokens = {normalize_language(code): tokenizer.convert_tokens_to_ids(code) for code in codes}
        return TranslationSettings(language_tokens=tokens, target_setting="source_prefix")
    if not hasattr(tokenizer, "src_lang"):
        return None
    # Of several names for one id, the tokenizer's `src_lang` takes the one in `lang_code_to_id`.
    codes_by_id = {tokenizer.convert_tokens_to_ids(str(token)): str(token) for token in tokenizer.extra_special_tokens}
    codes_by_id |= {token_id: code for code, token_id in getattr(tokenizer, "lang_code_to_id", {}).items()}
    excluded_ids = tokenizer.unk_token_id, tokenizer.mask_token_id
    codes_by_id = {x: code for x, code in codes_by_id.items() if x < vocabulary_size and x not in excluded_ids}
    if not codes_by_id:
        return None
    language_id = min(codes_by_id)
    template = _read_source_template(tokenizer, codes_by_id[language_id], language_id)
    starts_decoder = _is_language_the_start_token(model, template, language_id, tokenizer.unk_token_id)
    return TranslationSettings(
        language_tokens={normalize_language(code): token_id for token_id, code in codes_by_id.items()},
        target_setting="decoder_start_token_id" if starts_decoder else "forced_bos_token_id",
        source_template=template,
    )


def split_special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return the ids that `tokenizer` adds before and after a text."""
    ids, text_ids = (tokenizer(_PROBE_TEXT, add_special_tokens=flag)[TOKENS] for flag in (True, False))
    start = next((index for index in range(len(ids)) if ids[index : index + len(text_ids)] == text_ids), 0)
    return ids[:start], ids[start + len(text_ids) :]


def _read_source_template(tokenizer: Any, code: str, language_id: int) -> SourceTemplate:
    saved_code = tokenizer.src_lang
    try:
        tokenizer.src_lang = code
        prefix, suffix = split_special_tokens(tokenizer)
    finally:
        tokenizer.src_lang = saved_code
    return ["language" if token == language_id else token for token in (*prefix, "text", *suffix)]


def _is_language_the_start_token(model: Any, template: SourceTemplate, language_id: int, text_id: int) -> bool:
    """Whether training starts the decoder with the language. mBART moves it there from the end of the labels."""
    if not hasattr(model, "prepare_decoder_input_ids_from_labels") or template[-1] != "language":
        return False
    labels = torch.tensor([[text_id, language_id]])
    return int(model.prepare_decoder_input_ids_from_labels(labels=labels)[0, 0]) == language_id
