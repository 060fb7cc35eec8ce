"""Tiny language models of each family, with weights large enough that positions and sliding windows affect output."""

import copy

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import actforge
from actforge.runtime.generation.text import IncrementalDecoder

VOCABULARY_SIZE = 96
_BASE_CONFIG = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MIXED_ATTENTION_CONFIG = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
_MOE_CONFIG = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SEQ2SEQ_CONFIG = {"init_std": 0.3, "decoder_start_token_id": 2, "forced_eos_token_id": None} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
}
_VISION_CONFIG = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION_CONFIG |= {"image_size": 16, "patch_size": 8}
_VISION_LANGUAGE_FAMILIES = {
    "gemma3": {"text_config": _BASE_CONFIG | _MIXED_ATTENTION_CONFIG, "mm_tokens_per_image": 4},
    "mistral3": {"text_config": _BASE_CONFIG | {"model_type": "mistral", "head_dim": 8}},
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "qwen2": {},
    "qwen3": {"head_dim": 12},
    "gemma": {"head_dim": 8},
    "gemma2": _MIXED_ATTENTION_CONFIG | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gemma3_text": _MIXED_ATTENTION_CONFIG,
    "phi3": {},
    "gpt2": {},
    "t5": {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 2, "decoder_start_token_id": 0, "tie_word_embeddings": False},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": _MOE_CONFIG | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    "qwen3_moe": _MOE_CONFIG | {"num_experts": 4},
    "deepseek_v3": _MOE_CONFIG
    | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1, "num_key_value_heads": 4}
    | {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
    **dict.fromkeys(("bart", "mbart", "marian", "m2m_100", "pegasus", "blenderbot"), _SEQ2SEQ_CONFIG),
    **_VISION_LANGUAGE_FAMILIES,
}
SWITCH_LENGTH = 16
_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 4, "long_factor": [4.0] * 4}
_LONGROPE |= {"original_max_position_embeddings": SWITCH_LENGTH}
_DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
ROTARY_CONFIGS = {
    "llama": {"rope_parameters": _DYNAMIC, "max_position_embeddings": SWITCH_LENGTH},
    "phi3": {"rope_parameters": _LONGROPE, "original_max_position_embeddings": SWITCH_LENGTH},
    "phimoe": {"rope_parameters": _LONGROPE | {"short_mscale": 1.1, "long_mscale": 1.4}, "num_local_experts": 4},
    "gemma3_text": {
        "rope_parameters": {
            "full_attention": _DYNAMIC,
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
        "max_position_embeddings": SWITCH_LENGTH,
    },
}


CHAT_TEMPLATE = "{% for m in messages %}{{ bos_token }}{{ m.content }}{{ eos_token }}{% endfor %}{{ bos_token }}"


def create_byte_tokenizer():
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special_tokens = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "padding_side": "left"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE, **special_tokens
    )


def save_model_and_text(model, directory, line_count):
    """Write `model` with the byte tokenizer to `directory`/model, and random lines to `directory`/text.txt."""
    model.save_pretrained(directory / "model")
    create_byte_tokenizer().save_pretrained(directory / "model")
    letters = np.random.default_rng(0).choice(list("abcdefgh ij"), (line_count, 40))
    (directory / "text.txt").write_text("\n".join(map("".join, letters)))


def create_tiny_model(family, **overrides):
    torch.manual_seed(0)
    if values := _VISION_LANGUAGE_FAMILIES.get(family):
        values = values | {"text_config": values["text_config"] | overrides, "vision_config": dict(_VISION_CONFIG)}
        config = transformers.AutoConfig.for_model(family, **values)
        return transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    config = transformers.AutoConfig.for_model(family, **_BASE_CONFIG | FAMILIES.get(family, {}) | overrides)
    auto_class = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return auto_class.from_config(config, attn_implementation="eager").eval()


def create_rotary_model(family, **overrides):
    """Its rotary frequencies change above `SWITCH_LENGTH` tokens."""
    return create_tiny_model(family, use_cache=False, **copy.deepcopy(ROTARY_CONFIGS[family]) | overrides)


def create_token_data(model, rows=32, length=40):
    ids = np.random.default_rng(0).integers(3, VOCABULARY_SIZE, (rows, length))
    data = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    return data | ({"decoder_input_ids": ids[:, ::-1].copy()} if model.config.is_encoder_decoder else {})


def deploy_language_model(model, precision="fp32", entry_point=actforge.deploy, **options):
    example = {"input_ids": torch.ones(1, 4, dtype=torch.long)}
    return entry_point(
        model, example, generate=True, precision=precision, **{"data": create_token_data(model)} | options
    ).bundle


def create_prompts(*lengths):
    return [np.random.default_rng(length).integers(3, VOCABULARY_SIZE, length).tolist() for length in lengths]


def generate_greedy(model, prompt, max_new_tokens):
    token_ids = model.generate(torch.tensor([prompt]), max_new_tokens=max_new_tokens, do_sample=False)[0].tolist()
    return token_ids[1 if model.config.is_encoder_decoder else len(prompt) :]


def decode_incrementally(codec, prefix, tokens):
    decoder = IncrementalDecoder(codec, prefix)
    return "".join(map(decoder.add_token, tokens)) + decoder.flush()


MULTILINGUAL = {
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": 59, "<|fr|>": 60},
    "task_to_id": {"transcribe": 61, "translate": 62},
}


def create_whisper(**values):
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    tokens = {"pad_token_id": 3, "bos_token_id": 3, "eos_token_id": 3, "decoder_start_token_id": 58}
    config = transformers.WhisperConfig(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **{"vocab_size": 64, "d_model": 32, "num_mel_bins": 16, "init_std": 0.3},
        **{"max_source_positions": 50, "max_target_positions": 24, **tokens},
    )
    model = transformers.WhisperForConditionalGeneration(config).eval().requires_grad_(False)
    model.model.decoder.layers[0].self_attn.out_proj.weight.mul_(8)  # The text then depends on the forced tokens.
    model.generation_config = transformers.GenerationConfig(
        no_timestamps_token_id=63, suppress_tokens=list(range(58, 64)), max_length=8, **tokens, **values
    )
    return model
