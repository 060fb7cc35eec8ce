"""Wrap a module as a function from named tensors to named tensors, without modifying the caller's module."""

from __future__ import annotations

import collections
import copy
import dataclasses
import hashlib
import inspect
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ...runtime.errors import InputError, summarize_exception

ROOT = "wrapped"
Leaves = list[tuple[str, Any]]
"""The leaves of a pytree, each named by its path."""
_MIN_SHARED_ELEMENTS = 1 << 18
"""1 MB of FP32. Smaller weights are copied, since those are the ones that models mutate in place."""


class Adapter(nn.Module):
    """Calls `module` with the arguments of `example`, replacing their tensors. Other arguments are constants."""

    method = "forward"

    def __init__(self, module: nn.Module, example: Any) -> None:
        super().__init__()
        self.wrapped = module
        self.call = example if isinstance(example, inspect.BoundArguments) else _bind_example(module, example)
        named = list(iter_named_tensors(get_named_arguments(self.call), ""))
        self.example = {name: to_numpy(tensor) for name, tensor in named}
        self.example_options = {name: {"dtype": x.dtype, "device": x.device} for name, x in named if torch.is_tensor(x)}
        self.output_names: list[str] = []
        self.output_indices: list[int] | None = None
        """The indices of the outputs to return, or None for all."""
        self.updated_inputs: list[str] = []
        """The inputs that the module modifies in place, and whose new values are therefore outputs."""
        self._constant_outputs: set[str] = set()
        if not named or len(self.example) < len(named):
            raise InputError("The example inputs must hold at least one tensor, and no two with the same name.")

    @property
    def has_varying_constants(self) -> bool:
        """Whether the Python values among the module's outputs have differed between two calls."""
        return len(self._constant_outputs) > 1

    def get_function(self, module: nn.Module) -> Any:
        """Return the function that is captured. `module` is the wrapped module or a copy of it."""
        return module

    def build_arguments(self, tensors: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the module's positional and keyword arguments, with `tensors` substituted."""
        tensor_iterator = iter(tensors)

        def replace_leaf(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor | np.ndarray):
                return leaf
            x = next(tensor_iterator)
            return x.clone() if isinstance(x, Tensor) else x  # The model may mutate its inputs.

        call = inspect.BoundArguments(self.call.signature, map_leaves(dict(self.call.arguments), replace_leaf))
        return call.args, call.kwargs

    def run_module(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Leaves]:
        """Return the module's result, and its leaves."""
        result = self.get_function(self.wrapped)(*args, **kwargs)
        has_names = bool(_get_unregistered_fields(result)) or hasattr(result, "_fields")
        return result, list(iter_named_leaves(result, "" if has_names else "output"))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        result, leaves = self.run_module(*self.build_arguments(tensors))
        outputs: Leaves = [(name, leaf) for name, leaf in leaves if isinstance(leaf, Tensor | np.ndarray)]
        if not torch.compiler.is_exporting():
            self._constant_outputs.add(repr([item for item in leaves if _is_primitive(item[1])]))
        if not outputs:
            raise InputError(f"The model returned {type(result).__name__}, which holds no tensor.")
        outputs = outputs if self.output_indices is None else [outputs[index] for index in self.output_indices]
        self.output_names[:] = [f"{name}_out" if name in self.example else name for name, _ in outputs]
        return tuple(tensor for _, tensor in outputs)


def copy_module(module: nn.Module, converts_tensors: bool = True) -> nn.Module:
    """Return a copy in eval mode, in FP32 on the CPU if `converts_tensors`.

    Large weights that need no conversion share the original's storage.
    """
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError("TorchScript modules cannot be captured by torch.export. Pass the original nn.Module.")
    module = unwrap_module(module)
    memo: dict[int, Any] = {}
    for submodule in module.modules():
        attributes = [
            *submodule.parameters(recurse=False),
            *submodule.buffers(recurse=False),
            *vars(submodule).values(),
        ]
        for tensor in attributes:
            if isinstance(tensor, Tensor) and id(tensor) not in memo:
                is_parameter = isinstance(tensor, nn.Parameter)
                is_shared = (
                    is_parameter and tensor.numel() >= _MIN_SHARED_ELEMENTS and not getattr(submodule, "max_norm", None)
                )
                dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
                device, dtype = ("cpu", dtype) if converts_tensors else (tensor.device, tensor.dtype)
                data = tensor.detach().to(device, dtype, copy=not is_shared)
                memo[id(tensor)] = nn.Parameter(data, requires_grad=False) if is_parameter else data
    try:
        return copy.deepcopy(module, memo).eval()
    except Exception as error:
        raise InputError(
            f"The module cannot be copied (actforge works on a deep copy): {summarize_exception(error)}"
        ) from error


def unwrap_module(module: nn.Module) -> nn.Module:
    """Return the module inside a torch.compile or DataParallel wrapper, with the wrapper's hooks outermost."""
    parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    if (inner := module.module if parallel else module._modules.get("_orig_mod")) is None:
        return module
    inner = copy.copy(unwrap_module(inner))
    for name in ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"):
        vars(inner)[name] = collections.OrderedDict(vars(module)[name] | vars(inner)[name])
    for name in ("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"):
        vars(inner)[name] = collections.OrderedDict(vars(inner)[name] | vars(module)[name])
    return inner


def hash_module(module: nn.Module) -> str:
    """Hash the module's layers, attributes, functions and weights."""
    digest = hashlib.sha256()
    for path, submodule in module.named_modules():
        digest.update(f"{path} {type(submodule).__name__}".encode())
        for item in (
            *submodule.parameters(recurse=False),
            *submodule.buffers(recurse=False),
            submodule.forward,
            *vars(submodule).values(),
        ):
            if isinstance(item, Tensor) and item.layout == torch.strided:
                digest.update(np.ascontiguousarray(to_numpy(item)).data)
            elif isinstance(code := getattr(item, "__code__", None), types.CodeType):
                digest.update(
                    code.co_code + repr((code.co_names, list(filter(_is_primitive, code.co_consts)))).encode()
                )
            elif _is_primitive(item):
                digest.update(repr(item).encode())
    return digest.hexdigest()


def hash_weights(module: nn.Module) -> str:
    """Hash only the names and values of the module's state, which do not depend on its libraries' code."""
    digest = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(to_numpy(tensor)).data)
    return digest.hexdigest()


def _is_primitive(item: Any) -> bool:
    return all(map(_is_primitive, item)) if isinstance(item, tuple | list) else isinstance(item, int | float | str)


def to_numpy(value: Any) -> np.ndarray:
    """Convert a tensor or array to an array, with floats as FP32."""
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.is_floating_point() else value).numpy()
    array = np.asarray(value)
    return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array


def iter_named_tensors(tree: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield the tensors in a pytree of tuples, lists, mappings and dataclasses, each named by its path."""
    return (item for item in iter_named_leaves(tree, name) if isinstance(item[1], Tensor | np.ndarray))


def iter_named_leaves(tree: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its path, in the order in which `map_leaves` visits them."""
    for path, leaf in pytree.tree_leaves_with_path(tree, is_leaf=_lacks_keys):
        full_name = "_".join([*([name] if name else []), *map(_get_key_name, path)])
        if _lacks_keys(leaf):
            yield from iter_named_leaves(_name_children(leaf), full_name)
        elif fields := _get_unregistered_fields(leaf):
            yield from iter_named_leaves(fields, full_name)
        else:
            yield full_name, leaf


def _lacks_keys(node: Any) -> bool:
    """Whether the class of `node` is registered as a pytree without key paths, as diffusers' output classes are."""
    definition = pytree.SUPPORTED_NODES.get(type(node))
    return definition is not None and definition.flatten_with_keys_fn is None


def _name_children(node: Any) -> dict[Any, Any]:
    """Name the children of a keyless node by its fields if they are the same objects, and otherwise by index."""
    children, fields = pytree.SUPPORTED_NODES[type(node)].flatten_fn(node)[0], _get_unregistered_fields(node)
    return fields if list(map(id, fields.values())) == list(map(id, children)) else dict(enumerate(children))


def _get_key_name(key_entry: Any) -> str:
    """Return the key, index or attribute name of one pytree path entry."""
    return str(next(getattr(key_entry, name) for name in ("key", "idx", "name") if hasattr(key_entry, name)))


def map_leaves(tree: Any, function: Callable[[Any], Any]) -> Any:
    def replace_leaf(leaf: Any) -> Any:
        if not (fields := _get_unregistered_fields(leaf)):
            return function(leaf)
        new_fields = map_leaves(fields, function)
        return new_fields if isinstance(leaf, Mapping) else type(leaf)(**new_fields)

    return pytree.tree_map(replace_leaf, tree)


def _get_unregistered_fields(leaf: Any) -> dict[Any, Any]:
    """Return the fields of an unregistered mapping or dataclass, which torch's pytree treats as a leaf."""
    if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type | Mapping):
        return {field.name: getattr(leaf, field.name) for field in dataclasses.fields(leaf)}
    return dict(leaf) if isinstance(leaf, Mapping) else {}


def _bind_example(module: nn.Module, example: Any) -> inspect.BoundArguments:
    signature = inspect.signature(module.forward)
    try:
        if isinstance(example, Mapping):
            return signature.bind(**example)
        return signature.bind(*example) if isinstance(example, tuple | list) else signature.bind(example)
    except TypeError as error:
        raise InputError(f"The example inputs do not match {type(module).__name__}.forward: {error}.") from error


def get_named_arguments(call: inspect.BoundArguments) -> dict[str, Any]:
    named = {}
    for name, value in call.arguments.items():
        is_keywords = call.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        named |= value if is_keywords else {name: value}
    return named
