"""Describe how a module was called, for `load_module`: its constants and the containers of its outputs."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ...runtime.bundle.manifest import CallSpec, OutputNode
from ...runtime.errors import InputError
from ..capture.adapter import Adapter, get_named_arguments, iter_named_tensors
from . import arguments
from .arguments import RETURN_DICT
from .outputs import describe_output

UPDATED_SUFFIX = "_updated"
"""Names the graph output that has the new value of an input which the module modifies in place."""
_GENERATOR = "generator"
"""A diffusers pipeline passes its generator under this name, even to a method that does not use it."""


@torch.no_grad()
def describe_call(adapter: Adapter, includes_hooks: bool, generator_names: Collection[str] = ()) -> CallSpec:
    """Run the example with each `return_dict`, and with and without generators, to find which results are the same.

    `generator_names` are arguments that held a generator. Raise InputError if a replacement could not act the same.
    """
    named = arguments.get_arguments_with_defaults(adapter.call)
    constants = arguments.describe_constants(arguments.flatten_arguments(named, generator_names), adapter.example)
    baseline_result, baseline = _run_example(adapter, {})
    indices = range(len(baseline)) if adapter.output_indices is None else adapter.output_indices

    def describe_variant(overrides: dict[str, Any]) -> OutputNode | None:
        try:
            result, tensors = _run_example(adapter, overrides) if overrides else (baseline_result, baseline)
        except Exception:  # The module does not accept `overrides`.
            return None
        if len(tensors) != len(baseline) or not all(map(_are_identical, tensors, baseline)):
            return None
        names = {id(tensors[index]): name for index, name in zip(indices, adapter.output_names, strict=True)}
        return describe_output(result, names, adapter.wrapped, not adapter.has_varying_constants)

    outputs = {
        arguments.describe_constant(RETURN_DICT, value): node
        for value, overrides in _list_return_dict_variants(adapter, named)
        if (node := describe_variant(overrides))
    }
    unused_generators = []
    for name in {*generator_names, *([_GENERATOR] if named.get(_GENERATOR, False) is None else [])}:
        if describe_variant({name: torch.Generator() if named[name] is None else None}):
            unused_generators.append(name)
        elif name in generator_names:
            raise InputError(f"The module's result depends on the generator {name!r}. Pass the noise as a tensor.")
    return CallSpec(
        module=type(adapter.wrapped).__name__,
        method=adapter.method,
        includes_hooks=includes_hooks,
        constants=constants,
        unused_generators=sorted(unused_generators),
        updated_inputs={name: f"{name}{UPDATED_SUFFIX}" for name in adapter.updated_inputs},
        outputs=outputs,
    )


def _list_return_dict_variants(adapter: Adapter, named: dict[str, Any]) -> list[tuple[Any, dict[str, Any]]]:
    """Return each value of `return_dict` with the arguments that select it. None also stands for an absent one."""
    signature, recorded = adapter.call.signature, named.get(RETURN_DICT)
    is_implicit = arguments.accepts_any_keyword(signature) and hasattr(adapter.wrapped, "config")
    values = (True, False, None) if RETURN_DICT in named or is_implicit else ()
    return [(recorded, {}), *((value, {RETURN_DICT: value}) for value in values if value is not recorded)]


def _run_example(adapter: Adapter, overrides: dict[str, Any]) -> tuple[Any, list[Tensor]]:
    """Return the module's result and its tensors. Raise InputError if it has a side effect that a graph lacks."""
    args, kwargs = adapter.build_arguments(map(torch.from_numpy, adapter.example.values()))
    call = arguments.bind_arguments(adapter.call.signature, args, kwargs)
    positional = dict(zip(call.signature.parameters, args, strict=False))
    if overrides.keys() & positional.keys():
        args = tuple((positional | overrides)[name] for name in positional)
    kwargs |= {name: value for name, value in overrides.items() if name not in positional}
    if overrides.get(RETURN_DICT, False) is None and RETURN_DICT not in call.signature.parameters:
        del kwargs[RETURN_DICT]
    before = _snapshot_arguments(call, adapter)
    result, leaves = adapter.run_module(args, kwargs)
    if difference := arguments.find_difference(_snapshot_arguments(call, adapter), before):
        raise InputError(f"The module modifies its argument {difference[0]!r}, and its graph would not.")
    return result, [leaf for _, leaf in leaves if arguments.is_array(leaf)]


def _snapshot_arguments(call: inspect.BoundArguments, adapter: Adapter) -> dict[str, str]:
    """Describe each tensor and object in the arguments. A module may pop a plain value from a dict of options."""
    named = {name: x for name, x in get_named_arguments(call).items() if not arguments.is_generator(x)}
    objects = {name: x for name, x in arguments.flatten_arguments(named).items() if hasattr(x, "__dict__")}
    tensors = {
        name: f"{id(x)} {name in adapter.updated_inputs or x._version}" for name, x in iter_named_tensors(named, "")
    }
    return arguments.describe_constants(objects, tensors) | tensors


def _are_identical(actual: Tensor, expected: Tensor) -> bool:
    return actual.shape == expected.shape and bool(((actual == expected) | (expected != expected)).all())
