"""Flatten the arguments of a call into named inputs and constants, and compare constants by their text."""

from __future__ import annotations

import enum
import inspect
import pathlib
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...runtime.errors import InputError
from ..capture.adapter import get_named_arguments, iter_named_leaves

RETURN_DICT = "return_dict"
"""In Transformers and diffusers, this argument selects only the container of the outputs."""
_LITERAL_TYPES = int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.Size, slice, range, pathlib.PurePath
_MAX_OBJECT_DEPTH = 8
"""Deeper than any configuration object. It ends the recursion on a reference cycle."""


def bind_arguments(signature: inspect.Signature, args: Any, kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
    """Like `signature.bind`, but accept unknown keywords, which a decorator of the method may consume."""
    try:
        return signature.bind(*args, **kwargs)
    except TypeError:
        if accepts_any_keyword(signature):
            raise
    keywords = inspect.Parameter("_keywords", inspect.Parameter.VAR_KEYWORD)
    return signature.replace(parameters=[*signature.parameters.values(), keywords]).bind(*args, **kwargs)


def accepts_any_keyword(signature: inspect.Signature) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())


def get_arguments_with_defaults(call: inspect.BoundArguments) -> dict[str, Any]:
    """Return the arguments by name. An omitted one has its default, unless that default is an arbitrary object."""
    arguments = get_named_arguments(call)
    return arguments | {
        name: parameter.default
        for name, parameter in call.signature.parameters.items()
        if name not in arguments and _is_literal(parameter.default)
    }


def flatten_arguments(arguments: Mapping[str, Any], generator_names: Collection[str] = ()) -> dict[str, Any]:
    """Return each leaf by its path, except for `return_dict`. A random generator in `generator_names` becomes None."""
    return dict(
        iter_named_leaves(
            {
                name: None if name in generator_names and is_generator(value) else value
                for name, value in arguments.items()
                if name != RETURN_DICT
            },
            "",
        )
    )


def is_generator(value: Any) -> bool:
    """Whether `value` is a torch.Generator, or a list with one for each sample."""
    items = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(item, torch.Generator) for item in items)


def is_array(value: Any) -> bool:
    return isinstance(value, Tensor) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf")


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool | enum.Enum)


def describe_constant(name: str, value: Any, depth: int = 0) -> str:
    """Return a text that is the same for equal values, in any process."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and value.is_integer():
        return repr(int(value))
    if value is None or isinstance(value, _LITERAL_TYPES):
        return repr(value)
    if isinstance(value, torch.device):
        return "a device"
    if isinstance(value, set | frozenset):
        return f"{{{', '.join(sorted(describe_constant(name, item) for item in value))}}}"
    if inspect.isfunction(value) or inspect.isbuiltin(value) or inspect.isclass(value):
        if "<" not in value.__qualname__:  # A lambda or a local function is not identified by its name.
            return f"{value.__module__}.{value.__qualname__}"
    elif hasattr(value, "__dict__") and not (callable(value) or is_array(value)) and depth < _MAX_OBJECT_DEPTH:
        fields = (
            f"{key}={describe_constant(f'{name}.{key}', leaf, depth + 1)}"
            for key, leaf in iter_named_leaves(vars(value), "")
        )
        return f"{type(value).__name__}({', '.join(fields)})"
    raise InputError(
        f"The argument {name!r} is a {type(value).__name__}, which can be neither an input nor a constant of a graph. "
        "Pass tensors directly or in tuples, lists, dicts and dataclasses, and constants as plain values."
    )


def describe_constants(leaves: Mapping[str, Any], input_names: Collection[str]) -> dict[str, str]:
    """Describe each of `leaves` that is not in `input_names`."""
    return {
        name: "a tensor" if is_array(leaf) else describe_constant(name, leaf)
        for name, leaf in leaves.items()
        if name not in input_names
    }


def find_difference(actual: Mapping[str, str], expected: Mapping[str, str]) -> tuple[str, str, str] | None:
    """Return the name and both descriptions of the first constant that differs, preferring one that `actual` has."""
    if actual == expected:
        return None
    name = next(name for name in (*actual, *expected) if actual.get(name) != expected.get(name))
    return name, actual.get(name, "absent"), expected.get(name, "absent")


def check_constants(actual: Mapping[str, str], expected: Mapping[str, str]) -> None:
    if difference := find_difference(actual, expected):
        name, actual_text, expected_text = difference
        raise InputError(
            f"The argument {name!r} is {actual_text}, but it is {expected_text} in the deployed calls, and so is a "
            "constant of the graph. Record calls with this value, and deploy them."
        )


def _is_literal(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_literal, value))
    return value is None or isinstance(value, _LITERAL_TYPES)
