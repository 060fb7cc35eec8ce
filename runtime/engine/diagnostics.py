"""Reduce TensorRT's messages to the part that concerns the model, without its C++ conditions and source paths."""

from __future__ import annotations

import re
from collections.abc import Iterable

_NODE_PREFIX = re.compile(r"node '.*?' \(\w+\): ")
_SOURCE_LOCATION = re.compile(r"\s*(?:In \S+ at \S+:\d+|\[\S+\.(?:cpp|cu|h)::[^\]]*\]|Instruction: [^.]*\.)")
_ERROR_CODE = re.compile(r".*?Error Code:? \d+: [^(]*\((.*)\)\s*$", re.DOTALL)
_EXPLAINED_CONDITION = re.compile(r'.*&& "(.*)"', re.DOTALL)
_ASSERTION = re.compile(r"Assertion failed: .*?(?:(?<!:): |$)|Assertion .*? failed\.?\s*", re.DOTALL)
_BARE_CONDITION = re.compile(r"false|[^ ]*\(.*\)|\S+ (?:[=!<>]=|[<>]) \S+")


def summarize_message(message: str) -> str:
    node_prefix = match[0] if (match := _NODE_PREFIX.match(message)) else ""
    text = _SOURCE_LOCATION.sub("", message.removeprefix(node_prefix)).strip()
    if match := _ERROR_CODE.match(text):
        text = match[1].strip()
    text = match[1] if (match := _EXPLAINED_CONDITION.match(text)) else _ASSERTION.sub("", text).strip()
    if not text or _BARE_CONDITION.fullmatch(text):
        text = "This operator, or this form of it, is not supported." if node_prefix else "An internal check failed."
    return node_prefix + text


def summarize_messages(messages: Iterable[str]) -> list[str]:
    """Return the distinct summaries, in order."""
    return list(dict.fromkeys(map(summarize_message, messages)))
