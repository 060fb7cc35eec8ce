"""Determine which of a tokenizer's fields fills each input of a model."""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ....runtime.bundle.generation import TOKENS
from ....runtime.errors import InputError
from ....runtime.media.prompts import MASK, POSITIONS, TEXT_FIELDS, TOKEN_TYPES
from ....runtime.shapes import InputSpec
from ...capture.adapter import unwrap_module
from ...data.readers.text import DECODER_TOKENS, EXAMPLE_TEXT, Tokenizer
from ..adapters.merging import is_peft_model

_NAME_PATTERNS = {MASK: "mask", TOKEN_TYPES: "type|segment", POSITIONS: "position|(^|_)pos(_|$)"}
"""An input whose name matches none of these holds the token IDs."""
_EXAMPLE_LENGTH = 8
"""Within any position table, and longer than the usual convolution kernels."""


def infer_input_fields(profile: Sequence[InputSpec], padding_mask: str | None) -> dict[str, str]:
    """Return each input's field. `padding_mask` is the input that the user declared as the mask."""
    fields: dict[str, str] = {}
    for spec in profile:
        field = MASK if spec.name == padding_mask else _infer_field(spec.name)
        if len(spec.min) != 2 or not (field == MASK or np.issubdtype(spec.dtype, np.integer)):
            raise InputError(
                f"A tokenizer cannot fill the input {spec.name!r}, which is {spec.dtype} with {len(spec.min)} axes. It "
                "returns integers of shape (batch, sequence)."
            )
        if other_name := next((name for name in fields if fields[name] == field), None):
            raise InputError(
                f"The inputs {other_name!r} and {spec.name!r} would both get the tokenizer's {field}. Name the inputs "
                f"after its fields ({', '.join(TEXT_FIELDS)}), or give `padding_mask=`."
            )
        fields[spec.name] = field
    if TOKENS not in fields.values():
        raise InputError(f"None of the inputs {list(fields)} takes the tokenizer's {TOKENS}.")
    return fields


def create_text_example(module: Any, tokenizer: Tokenizer) -> dict[str, torch.Tensor]:
    """Fill the required parameters of `forward`, and the optional ones that the tokenizer returns by default."""
    module = unwrap_module(module)
    forward = module.get_base_model().forward if is_peft_model(module) else module.forward
    optional_names = {TOKENS, "mask", *tokenizer.encode.model_input_names}
    if getattr(getattr(module, "config", None), "is_encoder_decoder", False):
        optional_names.add(DECODER_TOKENS)
    names = [
        name
        for name, x in inspect.signature(forward).parameters.items()
        if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD) and (x.default is x.empty or name in optional_names)
    ]
    row = tokenizer.encode_item([" ".join(EXAMPLE_TEXT)], "", tokenizer.padded_length or _EXAMPLE_LENGTH)
    row[DECODER_TOKENS] = row[TOKENS]
    return {name: torch.tensor([row[_infer_field(name)]] * 2) for name in names}


def _infer_field(input_name: str) -> str:
    if input_name in (*TEXT_FIELDS, DECODER_TOKENS):
        return input_name
    return next((field for field, pattern in _NAME_PATTERNS.items() if re.search(pattern, input_name.lower())), TOKENS)
