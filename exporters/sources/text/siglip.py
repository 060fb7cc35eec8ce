"""SigLIP's text conventions: padding to one length, and a tokenizer that has no fast form in Transformers."""

from __future__ import annotations

import importlib
import re
import string
from typing import Any


def pads_to_max_length(hf_tokenizer: Any, config: Any) -> bool:
    """SigLIP pools the last position, and is trained on padded texts. Transformers also detects it by name."""
    names = (
        type(hf_tokenizer).__name__,
        hf_tokenizer.init_kwargs.get("processor_class"),
        getattr(config, "model_type", ""),
    )
    return any(str(name).lower().startswith("siglip") for name in names)


def convert_to_fast_tokenizer(hf_tokenizer: Any) -> Any:
    """Return an equivalent of a SiglipTokenizer that can be saved as tokenizer.json, or any other one unchanged.

    The tokenizer.json that is published with SigLIP is not equivalent: it keeps the characters `/`, `<` and `>`.
    """
    if type(hf_tokenizer).__name__ != "SiglipTokenizer":
        return hf_tokenizer
    tokenizers, transformers = map(importlib.import_module, ("tokenizers", "transformers"))
    proto = importlib.import_module("sentencepiece.sentencepiece_model_pb2").ModelProto()
    proto.ParseFromString(hf_tokenizer.sp_model.serialized_model_proto())
    pieces = [(piece.piece, piece.score) for piece in proto.pieces]
    backend = tokenizers.Tokenizer(
        tokenizers.models.Unigram(pieces, proto.trainer_spec.unk_id, proto.trainer_spec.byte_fallback)
    )
    backend.normalizer = _create_normalizer(
        tokenizers, hf_tokenizer.do_lower_case, proto.normalizer_spec.precompiled_charsmap
    )
    backend.pre_tokenizer = _create_pre_tokenizer(tokenizers)
    backend.decoder, eos = tokenizers.decoders.Metaspace(), hf_tokenizer.eos_token
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"$A {eos}", pair=f"$A {eos} $B {eos}", special_tokens=[(eos, hf_tokenizer.eos_token_id)]
    )
    backend.add_tokens([token for _, token in sorted(hf_tokenizer.added_tokens_decoder.items())])
    settings = ("model_max_length", "model_input_names", "padding_side", "truncation_side")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **hf_tokenizer.special_tokens_map,
        **{name: getattr(hf_tokenizer, name) for name in settings},
    )


def _create_normalizer(tokenizers: Any, is_lowercase: bool, charsmap: bytes) -> Any:
    """Each part of a text between special tokens gets one `▁` before each word."""
    normalizers = tokenizers.normalizers

    def replace_matches(pattern: str, replacement: str) -> Any:
        return normalizers.Replace(tokenizers.Regex(pattern), replacement)

    # Python's `lower` has a rule for a final sigma, and `Lowercase` does not.
    final_sigma = replace_matches(r"(?<=\p{Cased})Σ(?!\p{Case_Ignorable}*\p{Cased})", "ς")
    return normalizers.Sequence(
        [
            normalizers.Prepend(" "),
            *([final_sigma, normalizers.Lowercase()] if is_lowercase else []),
            replace_matches(f"[{re.escape(string.punctuation)}]", ""),
            replace_matches(r"[\s\x1c-\x1f]", " "),
            *([normalizers.Precompiled(charsmap)] if charsmap else []),
            replace_matches(" ", "▁"),
            replace_matches(r"(?<=▁)▁+", ""),
            replace_matches(r"▁\z", ""),
        ]
    )


def _create_pre_tokenizer(tokenizers: Any) -> Any:
    """Remove the leading `▁` of a part that follows a special token. Only Metaspace can tell the first part."""
    pre_tokenizers, first_part_marker = tokenizers.pre_tokenizers, "\x1c"  # The normalizer removes this character.
    return pre_tokenizers.Sequence(
        [
            pre_tokenizers.Metaspace(first_part_marker, prepend_scheme="first", split=False),
            pre_tokenizers.Split(tokenizers.Regex(rf"\A[▁{first_part_marker}]"), "removed"),
            pre_tokenizers.Metaspace(prepend_scheme="never"),
        ]
    )
