"""Create the module that `load_module` returns: a shallow copy of the original, in which one method runs a bundle."""

from __future__ import annotations

import copy
import functools
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from ...runtime.bundle.directory import Bundle
from ...runtime.errors import InputError
from ...runtime.execution.loading import LoadedBundle
from ..capture.adapter import unwrap_module
from .bundle_call import BundleCall, require_call_spec
from .methods import FORWARD, resolve_method


def check_original(bundle: Bundle, like: Any) -> None:
    """Raise InputError unless `like` has the class that `bundle` was deployed from, or is the deployed method."""
    spec, (module, method) = require_call_spec(bundle), resolve_method(like)
    classes = type(unwrap_module(module)).__mro__
    if spec.module not in (cls.__name__ for cls in classes) or (like is not module and method != spec.method):
        actual = classes[0].__name__ + ("" if like is module else f".{method}")
        raise InputError(f"{bundle.path} was deployed from {spec.module}.{spec.method}, and `like=` is {actual}.")


def create_replacement(loaded_bundle: LoadedBundle, like: Any) -> nn.Module:
    """The copy shares the original's submodules and weights, so all other attributes and methods keep working."""
    module, spec = resolve_method(like)[0], require_call_spec(loaded_bundle.bundle)
    original = unwrap_module(module)
    replacement = object.__new__(type(original))
    attributes = vars(replacement)
    module_state = vars(nn.Module())
    attributes.update({name: copy.copy(x) if name in module_state else x for name, x in vars(original).items()})
    attributes.pop("_compiled_call_impl", None)  # `module.compile()` binds it to the original.
    attributes[spec.method] = BundleCall(replacement, loaded_bundle)
    if like is not module:
        attributes[FORWARD] = attributes[spec.method]
        _enable_method_assignment()
    # The graph includes these hooks, or they belong to another method, or the module that owns the method runs them.
    if spec.includes_hooks or like is not module:
        attributes["_forward_pre_hooks"].clear()
        attributes["_forward_hooks"].clear()
    return replacement


@functools.cache
def _enable_method_assignment() -> None:
    """Make `vae.decode = replacement` override the method. torch would add a submodule, which the method shadows."""

    def override_method(owner: nn.Module, name: str, submodule: nn.Module | None) -> None:
        call = getattr(submodule, "__dict__", {}).get(FORWARD)
        if isinstance(call, BundleCall) and call.__name__ == name and hasattr(type(owner), name):
            # torch then adds the submodule to the dict that this replaces, so the state dict does not change.
            vars(owner).update({name: call, "_modules": copy.copy(owner._modules)})

    register_module_module_registration_hook(override_method)
