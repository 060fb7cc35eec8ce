"""Call a loaded bundle with the arguments of the method that it was deployed from."""

from __future__ import annotations

import itertools
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from ...runtime.bundle.directory import Bundle
from ...runtime.bundle.manifest import CallSpec
from ...runtime.errors import InputError
from ...runtime.execution.loading import LoadedBundle
from ...runtime.shapes import InputSpec, format_shape, get_dtype_name
from . import arguments
from .methods import MethodOverride
from .outputs import create_output_builder


class BundleCall(MethodOverride):
    def __init__(self, module: nn.Module, loaded_bundle: LoadedBundle) -> None:
        self.loaded_bundle, self._spec = loaded_bundle, require_call_spec(loaded_bundle.bundle)
        super().__init__(module, self._spec.method)
        self._inputs = {spec.name: spec for spec in loaded_bundle.bundle.manifest.inputs}
        self._builders = {key: create_output_builder(node, module) for key, node in self._spec.outputs.items()}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        named = arguments.get_arguments_with_defaults(arguments.bind_arguments(self.__signature__, args, kwargs))
        leaves = arguments.flatten_arguments(named, self._spec.unused_generators)
        arguments.check_constants(arguments.describe_constants(leaves, self._inputs), self._spec.constants)
        return_dict = arguments.describe_constant(arguments.RETURN_DICT, named.get(arguments.RETURN_DICT))
        if return_dict not in self._builders:
            arguments.check_constants(*({arguments.RETURN_DICT: x} for x in (return_dict, next(iter(self._builders)))))
        inputs = {name: _convert_input(spec, leaves.get(name)) for name, spec in self._inputs.items()}
        for name, x in inputs.items():
            if not self._inputs[name].contains_shape(x.shape):
                raise InputError(
                    f"Input {name!r} has shape {format_shape(x.shape)}, outside the profile "
                    f"{self._inputs[name].describe()}. Record calls with this shape too, or deploy with `min_shapes=` "
                    "and `max_shapes=`."
                )
        outputs, names = self.loaded_bundle(*inputs.values()), self.loaded_bundle.output_names
        tensors = [leaves[name] for name in inputs if isinstance(leaves[name], Tensor)]
        dtype, differentiable = self._get_output_dtype(tensors), [x for x in tensors if x.requires_grad]
        results = dict[str, Tensor]()
        for name, y in zip(names, outputs if len(names) > 1 else [outputs], strict=True):
            results[name] = y = y.to(dtype) if y.is_floating_point() else y
            if differentiable and y.is_floating_point() and torch.is_grad_enabled():
                results[name] = _NoGradient.apply(y, *differentiable)
        for name, output_name in self._spec.updated_inputs.items():
            torch.as_tensor(leaves[name]).copy_(results[output_name])
        return self._builders[return_dict](results)

    def _get_output_dtype(self, tensors: list[Tensor]) -> torch.dtype:
        """Return the dtype of the weights, unless the float inputs have only other dtypes. Scalars do not count."""
        floats = sorted((x for x in tensors if x.is_floating_point() and x.ndim), key=lambda x: -x.numel())
        weights = itertools.chain(self.__self__.parameters(), floats)
        dtype = next((x.dtype for x in weights if x.is_floating_point()), torch.get_default_dtype())
        return dtype if not floats or any(x.dtype == dtype for x in floats) else floats[0].dtype


class _NoGradient(torch.autograd.Function):
    """Raises in the backward pass. A detached output would silently drop the module's term from a gradient."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, *inputs: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise InputError("A bundle has no backward pass. Use the original module to compute gradients.")


def require_call_spec(bundle: Bundle) -> CallSpec:
    if bundle.manifest.call is None:
        raise InputError(
            f"{bundle.path} does not describe a module's call, so it cannot replace one. Deploy the module with a "
            "recording from `record_inputs` as `data=`."
        )
    return bundle.manifest.call


def _convert_input(spec: InputSpec, value: Any) -> Tensor:
    """Cast between float types, and from any other type to an integer one if no value changes."""
    if not (arguments.is_array(value) or arguments.is_number(value)):
        actual = "None or absent" if value is None else arguments.describe_constant(spec.name, value)
        raise InputError(f"The argument {spec.name!r} is {actual}, but it is a tensor input of the graph.")
    x = value.detach() if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    dtype: torch.dtype = getattr(torch, spec.dtype)
    if x.dtype == dtype or (x.is_floating_point() and dtype.is_floating_point):
        return x.to(dtype)
    # A mask means something else in each type, and a module may scale integer pixels.
    is_same_kind = torch.bool not in (x.dtype, dtype) and (
        x.ndim == 0 or {x.dtype, dtype} == {torch.int32, torch.int64}
    )
    if not (is_same_kind and (dtype.is_floating_point or bool((x.to(dtype) == x).all()))):
        raise InputError(
            f"The argument {spec.name!r} is {get_dtype_name(x)}, but it is {spec.dtype} in the deployed calls. Record "
            "calls with this type, and deploy them."
        )
    return x.to(dtype)
