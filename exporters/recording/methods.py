"""Identify the method of a module that is recorded or replaced, and override it on one instance."""

from __future__ import annotations

import abc
import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import Any, Self

from torch import nn

from ...runtime.errors import InputError
from ..capture.adapter import unwrap_module

FORWARD = "forward"


class MethodOverride(abc.ABC):
    """An instance attribute of `module` that takes the place of the bound method `name`, with its signature."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.__self__, self.__name__, self.__signature__ = module, name, get_signature(module, name)

    @abc.abstractmethod
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        override = copy.copy(self)
        override.__self__ = copy.deepcopy(self.__self__, memo)
        return override


@contextlib.contextmanager
def install_override(override: MethodOverride) -> Iterator[None]:
    attributes, name = vars(override.__self__), override.__name__
    previous = attributes.get(name)
    attributes[name] = override
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update({} if previous is None else {name: previous})


def resolve_method(target: Any) -> tuple[nn.Module, str]:
    """Return the module and the method's name. `target` is a module, which stands for `forward`, or a bound method."""
    if isinstance(target, nn.Module):
        return target, FORWARD
    if isinstance(module := getattr(target, "__self__", None), nn.Module):
        function = getattr(target, "__func__", target)
        # A decorator may have changed `__name__`.
        namespaces = [vars(module), *map(vars, type(module).__mro__)]
        names = [name for namespace in namespaces for name, x in namespace.items() if x is target or x is function]
        if names:
            return module, target.__name__ if target.__name__ in names else names[0]
    raise InputError(f"Expected a torch.nn.Module or a bound method of one, but got {type(target).__name__}.")


def get_method(module: nn.Module, name: str) -> Any:
    if not callable(method := getattr(module, name, None)):
        raise InputError(f"{type(module).__name__} has no method {name!r}.")
    return method


def get_signature(module: nn.Module, name: str) -> inspect.Signature:
    return inspect.signature(get_method(unwrap_module(module), name))
