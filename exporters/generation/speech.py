"""Read Whisper's language, task and forced decoder tokens from a model."""

from __future__ import annotations

import importlib
from typing import Any, cast

from ...runtime.bundle.generation import SpeechSettings
from ...runtime.errors import InputError
from ...runtime.generation.speech import build_forced_tokens


def is_whisper(model: Any) -> bool:
    """Whether the model has Whisper's `generate`, which reads settings that the common one does not."""
    return type(model).generate.__qualname__ == "WhisperGenerationMixin.generate"


def read_speech_settings(config: Any) -> SpeechSettings:
    """`config` is a GenerationConfig."""
    language_codes = importlib.import_module("transformers.models.whisper.tokenization_whisper").TO_LANGUAGE_CODE
    by_token = dict(getattr(config, "lang_to_id", None) or {})
    by_code = {token.strip("<|>"): token_id for token, token_id in by_token.items()}
    by_name = {name: by_code[code] for name, code in language_codes.items() if code in by_code}
    language: Any = getattr(config, "language", None)
    if isinstance(language, list | tuple) and len(language) == 1:
        language = language[0]
    return SpeechSettings(
        is_multilingual=bool(getattr(config, "is_multilingual", True)),
        language_tokens=by_code | by_name | by_token,
        task_tokens=getattr(config, "task_to_id", None) or {},
        no_timestamps_token=getattr(config, "no_timestamps_token_id", None),
        max_initial_timestamp_index=getattr(config, "max_initial_timestamp_index", None),
        language=cast("str | None", language),  # Validation rejects any other type.
        task=getattr(config, "task", None),
    )


def read_forced_tokens(model: Any, speech: SpeechSettings) -> list[list[int]]:
    """Return the forced decoder tokens. `language` and `task` take precedence over the legacy `forced_decoder_ids`."""
    configs = (model.generation_config, model.config) if speech.language is None and speech.task is None else ()
    pairs = next((x for config in configs if (x := getattr(config, "forced_decoder_ids", None)) is not None), [])
    positions = [position for position, _ in pairs]
    if positions[:1] != [1]:  # Transformers ignores such a list.
        return build_forced_tokens(speech, speech.language, speech.task)
    if positions != list(range(1, len(pairs) + 1)):
        raise InputError(f"forced_decoder_ids must have consecutive positions from 1; got {pairs}.")
    return build_forced_tokens(speech, None, None, [token for _, token in pairs])
