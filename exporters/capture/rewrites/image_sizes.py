"""Keep an image's height and width symbolic in Transformers model code."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ...patching import patch_attribute


class _SymbolicIntMeta(type):
    def __instancecheck__(cls, item: Any) -> bool:
        return isinstance(item, int)

    def __call__(cls, *arguments: Any) -> Any:
        is_symbolic = any(isinstance(item, torch.SymInt | torch.SymFloat) for item in arguments)
        return torch.sym_int(*arguments) if is_symbolic else int(*arguments)


class _SymbolicInt(metaclass=_SymbolicIntMeta):
    """Replaces `int`, since `int(height * 2)` would specialize the height."""


def _call_as_traced(resize: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`resize` skips interpolating position embeddings to their current size unless `is_tracing()` is true."""
    with patch_attribute(torch.jit, "is_tracing", lambda: True):
        return resize(*args, **kwargs)


@contextlib.contextmanager
def keep_sizes_symbolic(root: nn.Module) -> Iterator[None]:
    submodules = [
        submodule for submodule in root.modules() if type(submodule).__module__.startswith("transformers.models.")
    ]
    with contextlib.ExitStack() as stack:
        for name in {type(submodule).__module__ for submodule in submodules}:
            stack.enter_context(patch_attribute(sys.modules[name], "int", _SymbolicInt, create=True))
        for submodule in submodules:
            if callable(resize := getattr(submodule, "interpolate_pos_encoding", None)):
                traced = functools.partial(_call_as_traced, resize)
                stack.enter_context(patch_attribute(submodule, "interpolate_pos_encoding", traced))
        yield
