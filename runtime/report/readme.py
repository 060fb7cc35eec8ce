"""Render a bundle's `README.md`, for its recipient."""

from __future__ import annotations

import hashlib
import re
import shlex

from ..bundle.manifest import Manifest
from ..host.machine import BUILDER_TITLES
from ..shapes import BOUNDS, format_shape
from . import rendering
from .graph_faults import describe_graph_fault
from .overview import describe_half_precision

_CHECKSUM_COMMENT = "<!-- actforge rewrites this file until it is edited: {} -->\n"


def render_readme(manifest: Manifest) -> str:
    text = rendering.render_text(
        "readme.md",
        m=manifest,
        code=_format_code_span,
        notes=filter(None, (describe_half_precision(manifest), describe_graph_fault(manifest))),
        builder=BUILDER_TITLES[manifest.engine.builder] if manifest.engine else "",
        rtx_line=_format_build_command("tensorrt_rtx", manifest),
        trtexec_line=_format_build_command("trtexec", manifest, "--stronglyTyped", "--noTF32"),
    )
    return text + _format_checksum_comment(text)


def is_unedited(content: bytes) -> bool:
    *lines, last = content.decode(errors="replace").splitlines() or [""]
    return f"{last}\n" == _format_checksum_comment("".join(f"{line}\n" for line in lines))


def _format_checksum_comment(text: str) -> str:
    return _CHECKSUM_COMMENT.format(hashlib.sha256("\n".join(text.splitlines()).encode()).hexdigest()[:16])


def _format_build_command(program: str, manifest: Manifest, *flags: str) -> str:
    arguments = [program, "--onnx=model.onnx", "--saveEngine=rebuilt.engine", *flags]
    inputs = [spec for spec in manifest.inputs if spec.min]
    for bound in BOUNDS if any(spec.dynamic_axes for spec in inputs) else ():
        shapes = (f"{_quote_input_name(spec.name)}:{format_shape(getattr(spec, bound))}" for spec in inputs)
        arguments.append(f"--{bound}Shapes={','.join(shapes)}")
    return shlex.join(arguments).replace("\n", "\n    ")  # Each line of an indented block must be indented.


def _quote_input_name(name: str) -> str:
    """trtexec requires quotes around an input name that contains a colon."""
    return f"'{name}'" if ":" in name else name


def _format_code_span(text: object) -> str:
    """Return `text` as a code span, so that it cannot be interpreted as Markdown or HTML."""
    line = " ".join(str(text).splitlines())
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if len(fence) > 1 else f"`{line}`"
