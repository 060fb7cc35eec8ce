"""Apply a prompt and a chat format to a text. A loaded bundle and the export's samples share this code."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..bundle.generation import TOKENS
from ..bundle.preprocessing import PROMPT_MASK_VALUE, ChatFormat, TextPreprocessing
from ..errors import InputError, create_unknown_name_error

MASK, TOKEN_TYPES, POSITIONS = "attention_mask", "token_type_ids", "position_ids"
TEXT_FIELDS = (TOKENS, MASK, TOKEN_TYPES, POSITIONS)
"""What a text provides, by Transformers' names."""
TokenRow = dict[str, list[int]]
"""One item's values, by field."""
Tokenize = Callable[[Sequence[str], int | None], TokenRow]
"""From one text or a pair, and the token count to truncate at, to a row."""


def resolve_prompt(steps: TextPreprocessing | None, prompt: str | None = None, prompt_name: str | None = None) -> str:
    """As in sentence-transformers, `prompt` overrides `prompt_name`, which overrides the default prompt."""
    if steps is None or steps.prompts is None:
        if prompt is not None or prompt_name is not None:
            raise InputError("prompt and prompt_name apply only to a bundle of a sentence-transformers model.")
        return ""
    for name, value in (("prompt", prompt), ("prompt_name", prompt_name)):
        if not isinstance(value, str | None):
            raise InputError(f"{name} must be a string; got {type(value).__name__}.")
    if prompt is not None:
        return prompt
    name = steps.default_prompt_name if prompt_name is None else prompt_name
    if name is not None and name not in steps.prompts:
        raise create_unknown_name_error("prompt_name", name, steps.prompts)
    return "" if name is None else steps.prompts[name]


def encode_item(
    steps: TextPreprocessing, tokenize: Tokenize, texts: Sequence[str], prompt: str, max_tokens: int | None
) -> TokenRow:
    """Tokenize one text or a pair. With `max_tokens` of None, nothing is truncated."""
    if steps.chat_formats:
        chat_format = _select_chat_format(steps, len(texts), bool(prompt))
        row = tokenize([render_chat(chat_format, [prompt, *texts])], max_tokens)
        if len(row[TOKENS]) == max_tokens and (suffix := chat_format.suffix_ids[-len(row[TOKENS]) :]):
            row[TOKENS][-len(suffix) :] = suffix
        return row
    row = tokenize([prompt + texts[0], *texts[1:]], max_tokens)
    if prompt and not steps.pools_prompt:
        ids = tokenize([prompt], max_tokens)[TOKENS]
        prompt_length = len(ids) - (bool(ids) and ids[-1] in steps.special_ids)
        row[MASK] = [PROMPT_MASK_VALUE if index < prompt_length else 1 for index in range(len(row[TOKENS]))]
    return row


def render_chat(chat_format: ChatFormat, fields: Sequence[str]) -> str:
    values = [text.strip() if index in chat_format.stripped_fields else text for index, text in enumerate(fields)]
    return "".join(part if isinstance(part, str) else values[part] for part in chat_format.parts)


def _select_chat_format(steps: TextPreprocessing, text_count: int, has_prompt: bool) -> ChatFormat:
    for chat_format in steps.chat_formats:
        if (chat_format.text_count, chat_format.has_prompt) == (text_count, has_prompt):
            return chat_format
    item = "a pair of texts" if text_count == 2 else "a single text"
    raise InputError(
        f"The model's chat template does not accept {item} {'with' if has_prompt else 'without'} a prompt."
    )
