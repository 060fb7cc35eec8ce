"""Render a model's chat template. It comes with the bundle, so it runs in a sandbox."""

from __future__ import annotations

import contextlib
import datetime
import functools
import json
import sys
import time
from collections.abc import Iterator, Mapping, Sized
from types import FrameType
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from ...errors import InputError, summarize_exception

_RENDER_TIMEOUT_SECONDS = 2
"""Real templates take a few milliseconds for a chat of hundreds of messages."""
_MAX_PRODUCT, _MAX_EXPONENT = 1 << 24, 64
"""Templates multiply only to indent text or to count turns."""


class TemplateRejectionError(InputError):
    """The template failed for these variables, and may accept others."""


class _GenerationTag(ext.Extension):
    """Templates mark the assistant's output with this tag, for training. Here it renders its body unchanged."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _BoundedEnvironment(sandbox.ImmutableSandboxedEnvironment):
    """One multiplication or power could take any time or memory, without reaching a check of the timeout."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(x) if isinstance(x, Sized) else abs(x) for x in (left, right)]
        if sizes[0] * sizes[1] > _MAX_PRODUCT or (operator == "**" and sizes[1] > _MAX_EXPONENT):
            raise sandbox.SecurityError(f"the operands of {operator} are too large")
        return super().call_binop(context, operator, left, right)


@contextlib.contextmanager
def _limit_cpu_time(seconds: float) -> Iterator[None]:
    """A trace function works in any thread, which a signal does not. Only a template's own lines are traced."""
    deadline, previous = time.thread_time() + seconds, sys.gettrace()

    def trace(frame: FrameType, _event: str, _argument: object) -> Any:
        if time.thread_time() > deadline:
            raise TimeoutError(f"rendering took over {seconds} s")
        return trace if frame.f_code.co_filename == "<template>" else None

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


def render_template(template: str, variables: Mapping[str, Any]) -> str:
    """Render `template` with the same Jinja settings as Transformers."""
    helpers = {"raise_exception": _raise_template_error, "strftime_now": datetime.datetime.now().strftime}
    try:
        compiled = _compile_template(template)
        with _limit_cpu_time(_RENDER_TIMEOUT_SECONDS):
            return compiled.render({**helpers, **variables})
    except Exception as error:
        error_type = InputError if isinstance(error, TimeoutError) else TemplateRejectionError
        raise error_type(f"The bundle's chat template failed. {summarize_exception(error)}") from error


@functools.lru_cache
def _compile_template(template: str) -> jinja2.Template:
    environment = _BoundedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _format_json
    return environment.from_string(template)


def _format_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Transformers' `tojson`. Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
