"""The sweep's checkpoints that are deployed by name, and then called with raw texts or images."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import peft
import torch
import tower_models
import transformers
from language_models import create_byte_tokenizer, create_tiny_model
from PIL import Image

from actforge.exporters.data.readers.text import EXAMPLE_TEXT

ITEM_COUNT = 32


class SavedCheckpoint(NamedTuple):
    """A checkpoint in `model/`, below the working directory."""

    items: list[Any]
    run_library: Callable[[Any], torch.Tensor]
    """Maps one item to a batch of one result."""


def create_texts() -> list[str]:
    texts = [text[start : start + 6 + start] for start in range(0, 16, 4) for text in EXAMPLE_TEXT]
    return texts[:ITEM_COUNT]


def create_images(mode: str) -> list[Image.Image]:
    pixels = np.random.default_rng(0).integers(0, 256, (ITEM_COUNT, 4, 5, 3), np.uint8)
    return [Image.fromarray(x).resize((50, 40)).convert(mode) for x in pixels]


def save_adapter(**settings: Any) -> SavedCheckpoint:
    tokenizer = create_byte_tokenizer()
    for component in (create_tiny_model("llama", vocab_size=len(tokenizer)), tokenizer):
        component.save_pretrained("base")
    base_model = transformers.AutoModelForSequenceClassification.from_pretrained("base", num_labels=8)
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules="all-linear", init_lora_weights=False, **settings)
    (model := peft.get_peft_model(base_model, config).eval()).save_pretrained("model")
    return SavedCheckpoint(create_texts(), lambda text: model(**tokenizer(text, return_tensors="pt")).logits)


def save_text_tower(family: str) -> SavedCheckpoint:
    is_siglip = family == "siglip"
    tokenizer = tower_models.create_siglip_tokenizer() if is_siglip else tower_models.create_masking_tokenizer()
    model, _ = tower_models.save_two_towers(family, tokenizer)
    tokenize = functools.partial(tokenizer, padding="max_length" if is_siglip else False, return_tensors="pt")
    return SavedCheckpoint(create_texts(), lambda text: model.get_text_features(**tokenize(text)).pooler_output)


def save_image_tower(family: str) -> SavedCheckpoint:
    model, processor = tower_models.save_two_towers(family)
    return SavedCheckpoint(
        create_images("RGB"), lambda x: model.get_image_features(**processor(x, return_tensors="pt")).pooler_output
    )


def save_grayscale_vit() -> SavedCheckpoint:
    config = transformers.ViTConfig(**tower_models.SIZES, image_size=16, patch_size=8, num_channels=1, num_labels=8)
    model = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16}, image_mean=[0.5], image_std=[0.5])
    for component in (model, processor):
        component.save_pretrained("model")
    return SavedCheckpoint(create_images("L"), lambda image: model(**processor(image, return_tensors="pt")).logits)


CHECKPOINTS: dict[str, Callable[[], SavedCheckpoint]] = {
    "lora": save_adapter,
    "dora": functools.partial(save_adapter, use_dora=True),
    **{f"{family}-text": functools.partial(save_text_tower, family) for family in ("clip", "siglip")},
    **{f"{family}-image": functools.partial(save_image_tower, family) for family in ("clip", "siglip")},
    "vit-grayscale": save_grayscale_vit,
}
