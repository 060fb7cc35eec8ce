"""Validate chat messages, and convert them to the forms that templates expect."""

from __future__ import annotations

import dataclasses
import json
import reprlib
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from ...errors import InputError

Message = dict[str, Any]
_TOOL_ROLES = ("tool", "ipython")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def copy_as_plain_data(value: Any) -> Any:
    """A template must receive no object whose methods it could call."""
    if isinstance(value, str):
        return "".join(value)
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Mapping):
        return {copy_as_plain_data(key): copy_as_plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [copy_as_plain_data(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return copy_as_plain_data(dataclasses.asdict(value))
    if isinstance(value, BaseModel):  # Such as a message of the `openai` package.
        return copy_as_plain_data(value.model_dump())
    raise InputError(f"A chat may hold only text, numbers, lists and mappings; got {type(value).__name__}.")


def parse_message(value: Any, index: int) -> Message:
    """As in Transformers, keys whose value is None are dropped, and the reasoning is copied to its usual keys."""
    value = copy_as_plain_data(value)
    message = {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else {}
    role, content, calls = message.get("role"), message.get("content"), message.get("tool_calls", [])
    if not isinstance(role, str) or (content is None and not calls):
        raise InputError(
            'Each message of a chat must be like {"role": "user", "content": "Hello"}, or have "tool_calls"; '
            f"message {index} is {reprlib.repr(value)}."
        )
    if not (isinstance(content, str | None) or has_text_parts(message) or role in _TOOL_ROLES):
        raise InputError(
            f'The content of message {index} must be a string or a list of parts like {{"type": "text", "text": '
            f'"Hello"}}, since the bundle takes only text; got {reprlib.repr(content)}.'
        )
    if not (isinstance(calls, list) and all(isinstance(_get_function(call).get("name"), str) for call in calls)):
        raise InputError(
            f'The tool_calls of message {index} must be like [{{"type": "function", "function": {{"name": "add", '
            f'"arguments": {{"x": 1}}}}}}]; got {reprlib.repr(calls)}.'
        )
    if reasonings := [message[key] for key in _REASONING_KEYS if key in message]:
        return {"thinking": reasonings[0], **message, "reasoning_content": reasonings[0]}
    return message


def has_text_parts(message: Message) -> bool:
    content = message.get("content")
    if not isinstance(content, list) or (not content and message["role"] in _TOOL_ROLES):
        return False
    return all(isinstance(x, dict) and x.get("type") == "text" and isinstance(x.get("text"), str) for x in content)


def join_text_parts(message: Message) -> Message:
    return message | {"content": "".join(part["text"] for part in message["content"])}


def decode_tool_arguments(message: Message) -> Message:
    """Return a copy with the arguments of each call as a mapping. OpenAI's API gives them as a JSON string."""
    message = copy_as_plain_data(message)
    for function in map(_get_function, message.get("tool_calls", [])):
        if isinstance(arguments := function.get("arguments"), str):
            try:
                function["arguments"] = json.loads(arguments or "{}")
            except ValueError as error:
                raise InputError(f"The arguments of the tool call {function['name']!r} are not JSON: {error}") from None
    return message


def _get_function(call: Any) -> dict[str, Any]:
    """Templates also accept a call that has `name` and `arguments` at its top level."""
    function = call.get("function", call) if isinstance(call, dict) else None
    return function if isinstance(function, dict) else {}
