"""Tiny CLIP and SigLIP checkpoints, which are saved below the working directory."""

import io
import pathlib

import sentencepiece
import tokenizers
import transformers
from language_models import create_byte_tokenizer
from support import create_seeded

from actforge.exporters.data.readers.text import EXAMPLE_TEXT

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
LENGTH = 24


def create_siglip_tokenizer():
    """SentencePiece with byte fallback and no attention mask, as in the published checkpoints."""
    model = io.BytesIO()
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=map(str.lower, EXAMPLE_TEXT),
        model_writer=model,
        vocab_size=330,
        byte_fallback=True,
        hard_vocab_limit=False,
        minloglevel=2,
        **ids,
    )
    pathlib.Path("spiece.model").write_bytes(model.getvalue())
    return transformers.SiglipTokenizer("spiece.model", model_max_length=LENGTH, model_input_names=["input_ids"])


def create_masking_tokenizer():
    tokenizer = create_byte_tokenizer()
    tokenizer.padding_side, tokenizer.model_max_length = "right", LENGTH
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A </s>", special_tokens=[("</s>", 2)]
    )
    return tokenizer


def save_two_towers(family, tokenizer=None):
    text = SIZES | {"vocab_size": 330, "max_position_embeddings": LENGTH, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(
        family, text_config=text, vision_config=SIZES | {"image_size": 16, "patch_size": 8}, projection_dim=8
    )
    model = create_seeded(lambda: transformers.AutoModel.from_config(config)).requires_grad_(False)
    processor = transformers.SiglipImageProcessor(size={"height": 16, "width": 16})
    if family == "clip":
        processor = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    for component in (model, processor, tokenizer or create_masking_tokenizer()):
        component.save_pretrained("model")
    return model, processor
