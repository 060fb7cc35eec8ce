"""Trace code that was written for a Python number, when that number is a scalar input of the graph."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ..patching import patch_attribute

_MATH_FUNCTIONS = ("sin", "cos", "tan", "tanh", "exp", "expm1", "log", "log1p", "log2", "log10", "sqrt")
"""Each has a torch function of the same name."""


class _ScalarListMode(TorchFunctionMode):
    """`torch.tensor([t])` would read the value of `t`, so stack it instead."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and args and isinstance(args[0], list | tuple):
            leaves = pytree.tree_leaves(args[0])
            if any(isinstance(x, Tensor) for x in leaves) and not any(getattr(x, "ndim", 0) for x in leaves):
                stacked = _stack_scalars(args[0])
                return stacked.to(kwargs.get("dtype") or stacked.dtype)
        return func(*args, **kwargs)


@contextlib.contextmanager
def trace_scalars() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in _MATH_FUNCTIONS:
            function = functools.partial(_call_math_function, getattr(math, name), getattr(torch, name))
            stack.enter_context(patch_attribute(math, name, function))
        with _ScalarListMode():
            yield


def _call_math_function(math_function: Any, torch_function: Any, *args: Any) -> Any:
    return torch_function(args[0].float()) if len(args) == 1 and isinstance(args[0], Tensor) else math_function(*args)


def _stack_scalars(value: Any) -> Tensor:
    return torch.stack(list(map(_stack_scalars, value))) if isinstance(value, list | tuple) else torch.as_tensor(value)
