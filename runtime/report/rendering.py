"""Template rendering. HTML and SVG templates escape all text."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import jinja2

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader(str(__package__), "."),
    autoescape=lambda name: not str(name).endswith(".md.jinja"),
    keep_trailing_newline=True,
    trim_blocks=True,
    undefined=jinja2.StrictUndefined,
    auto_reload=False,
)
SIGNATURE = '<meta name="generator" content="actforge">'
"""Marks a page as one that may be replaced."""
INDEX = "index.html"


def is_generated_page(page: Path) -> bool:
    return page.is_file() and SIGNATURE.encode() in page.read_bytes()


def render_html(template: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(f"{template}.html.jinja").render(signature=SIGNATURE, **values)


def render_text(template: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(f"{template}.jinja").render(**values)
