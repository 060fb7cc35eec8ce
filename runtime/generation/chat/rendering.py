"""Render a chat with a bundle's template, in the form of the messages that the template accepts."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...bundle.generation import Generation
from ...errors import InputError
from ...progress import log
from .escaping import SpecialTokenEscaper
from .messages import Message, copy_as_plain_data, decode_tool_arguments, has_text_parts, join_text_parts, parse_message
from .template import TemplateRejectionError, render_template

_RESERVED_VARIABLES = ("messages", "tools", "continue_final_message")
_Renderer = Callable[[list[Message]], str]


def render_chat_prompt(
    generation: Generation,
    escaper: SpecialTokenEscaper,
    messages: Sequence[Any],
    tools: Sequence[Any] | None,
    template_variables: Mapping[str, Any],
) -> str:
    """Return the prompt for the assistant's reply, with each special token in the caller's strings escaped."""
    template = (tools is not None and generation.tool_chat_template) or generation.chat_template
    if template is None:
        raise InputError("The bundle has no chat template. Give the prompt without chat.")
    if names := [name for name in template_variables if name in _RESERVED_VARIABLES]:
        raise InputError(f"`template_variables=` cannot set {names[0]!r}.")
    if tools and "tools" not in template:
        log.warning("The model's chat template does not use `tools=`, so the prompt does not include them.")
    variables = {**generation.special_tokens, "add_generation_prompt": True, "documents": None}

    def render_messages(chat: list[Message]) -> str:
        return render_template(template, variables | {"messages": escaper.escape_strings(chat)})

    try:
        for name, value in {**template_variables, "tools": tools}.items():
            variables[name] = escaper.escape_strings(copy_as_plain_data(value))
        original = [parse_message(message, index) for index, message in enumerate(messages)]
        decoded = [decode_tool_arguments(message) for message in original]
        # Some templates concatenate the content of a message that has none, or its arguments as a string.
        forms = [form for chat in (decoded, original) for form in (chat, [{"content": ""} | x for x in chat])]
        return _render_first_accepted(functools.partial(_render_with_parts, render_messages), forms)
    except RecursionError:
        raise InputError("The messages, `tools=` or `template_variables=` are nested too deeply.") from None


def _render_first_accepted(render_messages: _Renderer, forms: list[list[Message]]) -> str:
    """If the template rejects every form, raise its error for the first."""
    try:
        return render_messages(forms[0])
    except TemplateRejectionError:
        for index, form in enumerate(forms):
            if form not in forms[:index] and index > 0:
                with contextlib.suppress(TemplateRejectionError):
                    return render_messages(form)
        raise


def _render_with_parts(render_messages: _Renderer, messages: list[Message]) -> str:
    """Join the parts of each message for which the template would fail, omit their text, or print the list itself."""
    # `repr` and JSON both escape a control character, so a probe appears intact only if the template reads the part.
    probes = {index: f"\x01{index}\x01" for index, message in enumerate(messages) if has_text_parts(message)}
    probe_text = ""
    if probes:
        probe_contents = {index: {"content": [{"type": "text", "text": probe}]} for index, probe in probes.items()}
        with contextlib.suppress(TemplateRejectionError):
            probe_text = render_messages(
                [message | probe_contents.get(index, {}) for index, message in enumerate(messages)]
            )
    unread_indices = {index for index, probe in probes.items() if probe not in probe_text}
    return render_messages([join_text_parts(x) if index in unread_indices else x for index, x in enumerate(messages)])
