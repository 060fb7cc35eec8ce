"""Describe the containers of a call's outputs as data, and rebuild them around a bundle's tensors."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import json
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from torch import Tensor, nn

from ...runtime.bundle.manifest import OutputNode
from ...runtime.errors import InputError

OutputBuilder = Callable[[Mapping[str, Tensor]], Any]
"""Maps a graph's outputs by name to the value that the module would return."""


class MissingOutput:
    """Takes the place of an output that the graph does not compute. Any use of it raises."""

    def __init__(self, description: str) -> None:
        self._description = description

    def __repr__(self) -> str:
        return f"<{self._description} that the bundle does not compute>"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{self!r} has no attribute {name!r}.")

    def __bool__(self) -> NoReturn:
        raise InputError(f"{self!r} has no value.")


def get_constructor_fields(value: Any, module: nn.Module) -> dict[str, Any]:
    """Return the arguments that construct `value` again, if it is an object of the module's library that has tensors.

    Its other attributes are derived, as the `std` of a VAE's latent distribution is, and need no graph output.
    """
    if not hasattr(value, "__dict__") or isinstance(value, Tensor) or not _is_from_library(type(value), module):
        return {}
    names = list(inspect.signature(type(value).__init__).parameters)[1:]
    fields = {name: vars(value)[name] for name in names if name in vars(value)}
    return fields if len(fields) == len(names) and any(isinstance(x, Tensor) for x in fields.values()) else {}


def describe_output(value: Any, names: Mapping[int, str], module: nn.Module, has_constants: bool) -> OutputNode:
    """`names` maps a tensor's `id` to its graph output. Unless `has_constants`, Python values count as missing."""
    describe = functools.partial(describe_output, names=names, module=module, has_constants=has_constants)
    cls = type(value)
    class_name = f"{cls.__module__}:{cls.__qualname__}"
    if id(value) in names:
        return OutputNode(kind="tensor", value=names[id(value)])
    if value is None or (has_constants and cls in (bool, int, float, str)):
        return OutputNode(kind="constant", value=json.dumps(value))
    if _is_container(cls):
        items = (
            value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, tuple | list) else ()
        )
        fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
        attributes = {name: getattr(value, name, None) for name in fields} | getattr(value, "__dict__", {})
        if all(type(key) in (str, int) for key in (value if isinstance(value, dict) else ())):
            return OutputNode(
                kind="container",
                value=class_name,
                items=[(key, describe(item)) for key, item in items],
                attributes={name: describe(item) for name, item in attributes.items()},
            )
    elif (fields := get_constructor_fields(value, module)) and _is_reconstructible(value, fields):
        return OutputNode(kind="object", value=class_name, attributes={k: describe(x) for k, x in fields.items()})
    return OutputNode(kind="missing", value=cls.__name__)


def create_output_builder(node: OutputNode, module: nn.Module) -> OutputBuilder:
    """A manifest must not run arbitrary code, so nothing is imported, and only `module`'s library is called."""
    if node.kind == "tensor":
        return lambda outputs: outputs[node.value]
    if node.kind in ("constant", "missing"):
        constant = json.loads(node.value) if node.kind == "constant" else MissingOutput(node.value)
        return lambda _: constant
    cls = _find_class(node.value, module)
    if not (_is_container(cls) if node.kind == "container" else _is_from_library(cls, module)):
        raise InputError(
            f"The bundle names {node.value} as an output class of {type(module).__name__}, which it is not."
        )
    item_builders = {key: create_output_builder(item, module) for key, item in node.items}
    attribute_builders = {name: create_output_builder(item, module) for name, item in node.attributes.items()}

    def build_output(outputs: Mapping[str, Tensor]) -> Any:
        attributes = {name: build(outputs) for name, build in attribute_builders.items()}
        if node.kind == "object":
            return cls(**attributes)
        container = _create_container(cls, {key: build(outputs) for key, build in item_builders.items()})
        for name, value in attributes.items():
            object.__setattr__(container, name, value)
        return container

    return build_output


def _create_container(cls: Any, items: dict[Any, Any]) -> Any:
    """`__init__` is skipped, since a `__post_init__` would transform the fields a second time."""
    if issubclass(cls, tuple):
        return getattr(cls, "_make", cls)(list(items.values()))
    container = cls.__new__(cls)
    if isinstance(container, list):
        container.extend(items.values())
    for key, item in items.items() if isinstance(container, dict) else ():
        container[key] = item
    return container


def _is_container(cls: type) -> bool:
    return (issubclass(cls, tuple | list | Mapping) or dataclasses.is_dataclass(cls)) and not hasattr(cls, "__del__")


def _is_from_library(cls: type, module: nn.Module) -> bool:
    packages = {base.__module__.partition(".")[0] for base in type(module).__mro__}
    return cls.__module__.partition(".")[0] in packages - {"torch", *sys.stdlib_module_names}


def _is_reconstructible(value: Any, fields: dict[str, Any]) -> bool:
    """Whether the constructor gives the same attributes again. It does not if it transforms an argument."""
    try:
        actual, expected = vars(type(value)(**fields)), vars(value)
        return actual.keys() == expected.keys() and all(
            x.equal(expected[name]) if isinstance(x, Tensor) else bool(x == expected[name])
            for name, x in actual.items()
        )
    except Exception:
        return False


def _find_class(reference: str, module: nn.Module) -> Any:
    """Find a class that is already defined. A script is `__main__` in one process and has its own name in another."""
    module_name, _, qualified_name = reference.partition(":")
    module_names = [module_name, type(module).__module__]
    for name in module_names:
        if isinstance(cls := getattr(sys.modules.get(name), "__dict__", {}).get(qualified_name), type):
            return cls
    classes, seen = [object], set[int]()
    for base in classes:  # A nested or local class is no attribute of its Python module.
        subclasses = [cls for cls in type.__subclasses__(base) if id(cls) not in seen]
        seen.update(map(id, subclasses))
        classes += subclasses
    if matches := [cls for cls in classes if cls.__qualname__ == qualified_name and cls.__module__ in module_names]:
        return matches[-1]
    raise InputError(f"The output class {qualified_name} is not defined in this process. Import {module_name} first.")
