"""A Transformers model that reads text, with its tokenizer."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from ....runtime.bundle.generation import TOKENS
from ....runtime.media.prompts import MASK, TOKEN_TYPES
from ...data.readers.text import DECODER_TOKENS, Tokenizer
from ..base import ModuleSource
from ..text.loading import attach_tokenizer
from ..text.siglip import pads_to_max_length


def open_text_model(name: str, model: Any, tokenizer: Tokenizer | None, task: str) -> ModuleSource:
    example = create_example(model, tokenizer and tokenizer.encode)
    if task == "text2text-generation":
        example[DECODER_TOKENS] = example[TOKENS][:, :6].clone()
    source = ModuleSource(name, model.eval(), example, borrowed=False)
    source.params = {"task": task}
    if tokenizer:
        attach_tokenizer(source, tokenizer)
    return source


def create_example(model: Any, hf_tokenizer: Any) -> dict[str, torch.Tensor]:
    """`hf_tokenizer` is a Transformers tokenizer, or None."""
    vocabulary_size = model.config.get_text_config().vocab_size
    ids = torch.randint(3, vocabulary_size, (2, 8), generator=torch.Generator().manual_seed(0))
    example = {TOKENS: ids, MASK: (torch.arange(8) < torch.tensor([[8], [5]])).long()}
    if hf_tokenizer is None:
        return example
    fields = hf_tokenizer("a")
    if TOKEN_TYPES in inspect.signature(model.forward).parameters and TOKEN_TYPES in fields:
        example[TOKEN_TYPES] = torch.zeros_like(ids)
    if MASK not in fields and pads_to_max_length(hf_tokenizer, model.config):  # It attends to its padding.
        del example[MASK]
    return example
