"""Map an exception, a call or a graph node to the user's module and source line."""

from __future__ import annotations

import itertools
import linecache
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import FrameType
from typing import Any

import onnx_ir as ir
import torch
from torch import fx, nn
from torch.fx.proxy import TracerBase

from ...graphs import edit
from ..patching import patch_attribute
from .adapter import ROOT

STACK_TRACES_KEY = "actforge.traces"
"""In a captured model's `meta`: a stack trace for each module and kind of operator."""
_TORCH_DIRECTORY = Path(torch.__file__).parent
_LAYERS_DIRECTORY, _MODULE_FILE = str(_TORCH_DIRECTORY / "nn" / "modules"), nn.modules.module.__file__
_NOT_USER_CODE = (
    f"{_TORCH_DIRECTORY}/",
    str(_TORCH_DIRECTORY.with_name("torchvision") / "ops"),
    *(str(Path(__file__).parent / x) for x in ("adapter.py", "rewrites", Path(__file__).name)),
    str(Path(__file__).parents[1] / "recording"),
    "<",
)
_INTERACTIVE_CODE = ("<stdin", "<console", "<python-input", "<ipython-input")
_FRAME_PATTERN = re.compile(r'File "([^"]+)", line (\d+)')


def record_user_frames() -> AbstractContextManager[None]:
    """Keep each of the model's frames in a traced node's stack trace. torch keeps only functions named `forward`."""

    def filter_frames(_: Any, frames: traceback.StackSummary) -> traceback.StackSummary:
        model_frames = itertools.dropwhile(lambda frame: frame.name != "forward", frames)
        return traceback.StackSummary.from_list([frame for frame in model_frames if is_user_code(frame.filename)])

    return patch_attribute(TracerBase, "_filter_traceback_frames", filter_frames)


def locate_error(error: BaseException, root: nn.Module) -> str:
    """Describe where in the model `error` was raised: the innermost module, and the innermost line outside torch.

    The result is empty if that is unknown.
    """
    locations = (_locate_frames(traceback.walk_tb(cause.__traceback__), root) for cause in _list_causes(error))
    if location := next(filter(None, locations), None):
        return location
    return locate_fx_node(node) if (node := find_failed_node(error)) else ""


def locate_call(root: nn.Module) -> str:
    """Describe where in the model the current thread is."""
    return _locate_frames(reversed(list(traceback.walk_stack(sys._getframe()))), root)


def locate_node(node: ir.Node, model: ir.Model) -> str:
    """Describe the module and source line of a node in a captured graph."""
    module = edit.get_module_path(node)
    return _locate_stack_trace(module, model.meta.get(STACK_TRACES_KEY, {}).get((module, node.op_type), ""))


def locate_fx_node(node: fx.Node) -> str:
    stack = node.meta.get("nn_module_stack")
    module = strip_adapter_prefix(next(reversed(stack.values()))[0]) if stack else ""
    return _locate_stack_trace(module, node.stack_trace or "")


def get_operator_name(node: fx.Node) -> str:
    """Return the name without its namespace and overload."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def find_failed_node(error: BaseException) -> fx.Node | None:
    """Return the traced node that a pass of torch was processing when it raised `error`."""
    frames = (frame for cause in _list_causes(error) for frame, _ in traceback.walk_tb(cause.__traceback__))
    nodes = [frame.f_locals.get(name) for frame in frames for name in ("node", "n")]
    return next((node for node in reversed(nodes) if isinstance(node, fx.Node) and node.op == "call_function"), None)


def is_raised_in(error: BaseException, module: nn.Module) -> bool:
    return any(frame.f_locals.get("self") is module for frame, _ in traceback.walk_tb(error.__traceback__))


def describe_line(file: str, line_number: int) -> str:
    code = linecache.getline(file, line_number).strip()
    return f" at {file}:{line_number}" + (f": `{code}`" if code else "")


def is_user_code(file: str) -> bool:
    in_stdlib = file.startswith(sysconfig.get_path("stdlib")) and "site-packages" not in file
    return file.startswith(_INTERACTIVE_CODE) or not (file.startswith(_NOT_USER_CODE) or in_stdlib)


def strip_adapter_prefix(path: str) -> str:
    """Convert a module path relative to the adapter into one relative to the user's model."""
    return "" if path == ROOT else path.removeprefix(f"{ROOT}.")


def _locate_frames(frames: Iterable[tuple[FrameType, int]], root: nn.Module) -> str:
    """If the model is itself one of torch's layers, this falls back to that layer's line."""
    paths = {id(module): path for path, module in root.named_modules()}
    module, lines = "", list[tuple[str, int]]()
    for frame, line_number in frames:
        owner = frame.f_locals.get("self")
        if id(owner) in paths and (path := strip_adapter_prefix(paths[id(owner)])):
            module = f" in module {path} ({type(owner).__name__})"
        if lines or id(owner) in paths:
            lines.append((frame.f_code.co_filename, line_number))
    layer_lines = [line for line in lines if line[0].startswith(_LAYERS_DIRECTORY) and line[0] != _MODULE_FILE]
    return module + _describe_lines(lines) or (describe_line(*layer_lines[-1]) if layer_lines else "")


def _locate_stack_trace(module: str, stack_trace: str) -> str:
    lines = [(file, int(line_number)) for file, line_number in _FRAME_PATTERN.findall(stack_trace)]
    return (f" in module {module}" if module else "") + _describe_lines(lines)


def _describe_lines(lines: Sequence[tuple[str, int]]) -> str:
    """Describe the innermost line outside torch and, if that is in an installed library, the line that called it."""
    if not (user_lines := [line for line in lines if is_user_code(line[0])]):
        return ""
    editable_lines = [line for line in user_lines if not _is_library(line[0])]
    has_caller = editable_lines and editable_lines[-1] != user_lines[-1]
    return describe_line(*user_lines[-1]) + (f", called{describe_line(*editable_lines[-1])}" if has_caller else "")


def _is_library(file: str) -> bool:
    path = Path(file)
    return path.is_relative_to(Path(__file__).parents[1]) or bool({"site-packages", "dist-packages"} & set(path.parts))


def _list_causes(error: BaseException | None) -> list[BaseException]:
    chain = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain
