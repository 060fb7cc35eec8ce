"""Read a model's generation settings. Each is applied, ignored as irrelevant to the tokens, or rejected by name."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import ValidationError

from ...runtime.bundle.generation import DecodingSettings, Generation
from ...runtime.errors import InputError, import_extra
from .speech import is_whisper, read_forced_tokens, read_speech_settings
from .translation import read_translation_settings

_APPLIED_SETTINGS = {
    *DecodingSettings.model_fields,
    *("bos_token_id", "eos_token_id", "decoder_start_token_id"),
    *("suppress_tokens", "begin_suppress_tokens", "repetition_penalty"),
}
_IGNORED_SETTINGS = {
    # Sampling, which is enabled only by call arguments.
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    # Memory and compilation.
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config"),
    # Speculative decoding, which accepts only the tokens that greedy search selects.
    *("use_mtp", "speculation_type", "prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_early_exit"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind"),
    # The form of the result, and metadata.
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("pad_token_id", "transformers_version"),
    # Read only if num_beam_groups is above 1, which is rejected.
    "diversity_penalty",
}
_NEUTRAL_VALUES = {
    **dict.fromkeys(("num_return_sequences", "num_beam_groups", "guidance_scale"), 1),
    **dict.fromkeys(("penalty_alpha", "token_healing", "is_assistant"), 0),
    **dict.fromkeys(("return_timestamps", "condition_on_prev_tokens", "force_unique_generate_call"), 0),
}
"""The value, besides None, at which an unsupported setting is off. False equals 0."""
_WHISPER_SUPPORTED = {
    *("language", "task", "forced_decoder_ids", "lang_to_id", "task_to_id", "is_multilingual"),
    *("no_timestamps_token_id", "max_initial_timestamp_index"),
    # Read only for token timestamps, a prompt, or temperature fallback, which need call arguments.
    *("alignment_heads", "num_frames", "prev_sot_token_id"),
    *("prompt_condition_type", "compression_ratio_threshold", "logprob_threshold"),
}


def read_generation(model: Any, tokenizer: Any, context: int) -> Generation:
    """Read the generation config of `model`. `sample_inputs` and `encoder` are filled in after capture."""
    _check_supported(model)
    try:
        return _build_generation(model, tokenizer, context)
    except ValidationError as error:
        first = error.errors()[0]
        raise _create_unsupported_setting_error(str(first["loc"][0]), first["input"]) from error


def _check_supported(model: Any) -> None:
    transformers, config = import_extra("transformers", "hf"), model.generation_config
    if "generate" in vars(model) or not (
        is_whisper(model) or type(model).generate is transformers.GenerationMixin.generate
    ):
        raise InputError(f"{type(model).__name__} overrides `generate`, and a bundle cannot run that code.")
    defaults, supported = vars(transformers.GenerationConfig()), _APPLIED_SETTINGS | _IGNORED_SETTINGS
    # The common `generate` reads only the fields that the installed GenerationConfig declares.
    names = set(vars(config)) - _WHISPER_SUPPORTED if is_whisper(model) else set(defaults)
    for name in sorted(name for name in names - supported if not name.startswith("_")):
        if (value := getattr(config, name, None)) not in (None, _NEUTRAL_VALUES.get(name, defaults.get(name))):
            raise _create_unsupported_setting_error(name, value)
    if config.cache_implementation == "quantized":
        raise _create_unsupported_setting_error("cache_implementation", config.cache_implementation)


def _create_unsupported_setting_error(name: str, value: Any) -> InputError:
    return InputError(
        f"The model's generation config sets {name}={value!r}, which a bundle cannot apply. Remove it from "
        "generation_config.json, or from `model.generation_config`, to deploy without it."
    )


def _build_generation(model: Any, tokenizer: Any, context: int) -> Generation:
    config, vocabulary_size = model.generation_config, len(model.get_output_embeddings().weight)
    input_size = len(model.get_input_embeddings().weight) if model.main_input_name == "input_ids" else vocabulary_size

    def list_valid_ids(value: Any) -> list[int]:
        """An id outside the vocabulary is never generated, so it has no effect."""
        return [token for token in _list_ids(value) if 0 <= token < vocabulary_size]

    start = config.decoder_start_token_id if model.config.is_encoder_decoder else None
    start_tokens = list_valid_ids(config.bos_token_id if start is None else start)
    if model.config.is_encoder_decoder and len(start_tokens) != 1:
        raise InputError(f"The model's generation config needs one valid decoder_start_token_id; got {start!r}.")
    speech = read_speech_settings(config) if is_whisper(model) else None
    template = getattr(tokenizer, "chat_template", None)
    templates = template if isinstance(template, dict) else {"default": template}
    special_tokens = tokenizer.special_tokens_map if tokenizer else {}
    return Generation(
        context=context,
        vocabulary=vocabulary_size,
        input_vocabulary=None if input_size == vocabulary_size else input_size,
        sample_inputs=[],
        start_token=start_tokens[0] if start_tokens else None,
        stop_tokens=list_valid_ids(config.eos_token_id),
        opening=read_forced_tokens(model, speech) if speech else [],
        suppressed=list_valid_ids(config.suppress_tokens),
        suppressed_first=list_valid_ids(config.begin_suppress_tokens),
        repetition_penalty=1 if config.repetition_penalty is None else config.repetition_penalty,
        decoding=_read_decoding_settings(config, max_length_counts_prefix=speech is None),
        speech=speech,
        translation=read_translation_settings(model, tokenizer, vocabulary_size),
        clean_up_tokenization_spaces=bool(tokenizer) and _should_clean_up_spaces(tokenizer),
        chat_template=templates.get("default"),
        tool_chat_template=templates.get("tool_use"),
        special_tokens={name: token for name, token in special_tokens.items() if isinstance(token, str)},
    )


def _list_ids(value: Any) -> list[int]:
    return [] if value is None else np.ravel(value).tolist()


def _read_decoding_settings(config: Any, max_length_counts_prefix: bool) -> DecodingSettings:
    values = {name: x for name in DecodingSettings.model_fields if (x := getattr(config, name, None)) is not None}
    values["forced_eos_token_id"] = _list_ids(config.forced_eos_token_id)
    if not max_length_counts_prefix and "max_length" in values:
        values.setdefault("max_new_tokens", values.pop("max_length"))
    pairs = values.get("sequence_bias", [])
    biases = dict(pairs) if isinstance(pairs, Mapping) else {tuple(tokens): bias for tokens, bias in pairs}
    # JSON has no infinity. The largest FP32 value has the same effect on a comparison of scores.
    limit = float(np.finfo(np.float32).max)
    values["sequence_bias"] = [
        (tokens, math.copysign(limit, bias) if math.isinf(bias) else bias) for tokens, bias in biases.items()
    ]
    return DecodingSettings.model_validate(values)


def _should_clean_up_spaces(tokenizer: Any) -> bool:
    """Transformers ignores `clean_up_tokenization_spaces` for BPE, unless a second setting forces it."""
    is_bpe = tokenizer.is_fast and type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
    is_forced = getattr(tokenizer, "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output", False)
    return bool(tokenizer.clean_up_tokenization_spaces and (is_forced or not is_bpe))
