"""Apply the languages and the first decoder tokens that a call selects."""

from __future__ import annotations

from ..bundle.generation import Generation, TranslationSettings
from ..errors import InputError, create_unknown_name_error
from .sampling import Sampler

_FORCED_TOKEN, _START_TOKEN = "forced_bos_token_id", "decoder_start_token_id"


def normalize_language(name: str) -> str:
    """Return the code in a language token, such as `fr` for `__fr__` or `>>fr<<`."""
    return name.strip("_<>")


def apply_decoder_tokens(generation: Generation, sampler: Sampler) -> Generation:
    """Return `generation` with the start token and the forced first token of a call."""
    tokens = {name: x for name in (_FORCED_TOKEN, _START_TOKEN) if (x := getattr(sampler, name)) is not None}
    for name, token in tokens.items():
        if generation.encoder is None or generation.opening:
            raise InputError(f"`{name}=` needs an encoder-decoder model other than Whisper.")
        if token >= generation.vocabulary:
            raise InputError(f"`{name}=` must be from 0 to {generation.vocabulary - 1}; got {token}.")
    if (translation := generation.translation) and sampler.language is not None:
        if translation.target_setting in tokens:
            raise InputError(f"`language=` sets `{translation.target_setting}=` for this model. Give only one of them.")
        tokens[translation.target_setting] = _get_language_token(translation, sampler.language)
    if _START_TOKEN in tokens:
        generation = generation.model_copy(update={"start_token": tokens[_START_TOKEN]})
    if _FORCED_TOKEN in tokens:
        settings = generation.settings.model_copy(update={_FORCED_TOKEN: tokens[_FORCED_TOKEN]})
        generation = generation.model_copy(update={"decoding": settings})
    return generation


def add_source_language(generation: Generation, text_ids: list[int], language: str) -> list[int]:
    """Add the special tokens of a source text in `language` to `text_ids`."""
    translation = generation.translation
    if translation is None or translation.source_template is None:
        raise InputError("`source_language=` needs a model whose tokenizer marks it, such as M2M100, NLLB or mBART.")
    fields = {"text": text_ids, "language": [_get_language_token(translation, language)]}
    return [x for part in translation.source_template for x in (fields[part] if isinstance(part, str) else [part])]


def add_target_prefix(generation: Generation, source_ids: list[int], language: str | None) -> list[int]:
    """Marian reads the target language from the first source token. It replaces one that the prompt has there."""
    translation = generation.translation
    if language is None or translation is None or translation.target_setting != "source_prefix" or not source_ids:
        return source_ids
    has_prefix = source_ids[0] in translation.language_tokens.values()
    return [_get_language_token(translation, language), *source_ids[has_prefix:]]


def _get_language_token(translation: TranslationSettings, language: str) -> int:
    if (code := normalize_language(language)) not in translation.language_tokens:
        raise create_unknown_name_error("language", language, translation.language_tokens)
    return translation.language_tokens[code]
