"""Run a model in FP32, whatever 16-bit casts and autocast regions its code has."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ....runtime.formats import BF16, FP16
from ...patching import patch_attribute
from ..source_location import locate_call

FORMAT_NAMES = {torch.float16: FP16.name, torch.bfloat16: BF16.name}
_CAST_METHODS: dict[Any, torch.dtype] = {Tensor.half: torch.float16, Tensor.bfloat16: torch.bfloat16}
_LEGACY_TYPE_NAMES = {"HalfTensor": torch.float16, "BFloat16Tensor": torch.bfloat16}


class _Fp32Mode(TorchFunctionMode):
    def __init__(self, on_use: Callable[[torch.dtype], None]) -> None:
        super().__init__()
        self._on_use = on_use

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.view:  # With a dtype, it reinterprets bits.
            return func(*args, **kwargs)
        if func is Tensor.type and (dtype := _parse_legacy_type(args[1] if len(args) > 1 else kwargs.get("dtype"))):
            func, args, kwargs = Tensor.to, (args[0], dtype), {}
        elif func in _CAST_METHODS:
            func, args = Tensor.to, (args[0], _CAST_METHODS[func])
        if func is Tensor.to and any(map(_is_16_bit_dtype, (*args, *kwargs.values()))):
            # A cast returns a new tensor, which the model may then mutate.
            args = (args[0].clone(), *args[1:])
        return func(*map(self._promote, args), **{name: self._promote(value) for name, value in kwargs.items()})

    def _promote(self, argument: Any) -> Any:
        if _is_16_bit_dtype(argument):
            self._on_use(argument)
            return torch.float32
        if isinstance(argument, Tensor) and argument.dtype in FORMAT_NAMES:  # The module's copy did not convert it.
            self._on_use(argument.dtype)
            return argument.float()
        if type(argument) in (list, tuple) and any(isinstance(item, Tensor) for item in argument):
            return type(argument)(map(self._promote, argument))
        return argument


@contextlib.contextmanager
def compute_in_fp32(root: nn.Module) -> Iterator[dict[str, str]]:
    """Yield a dict that receives each 16-bit format that `root` requests, with the location of its first use."""
    locations, thread_id = dict[str, str](), threading.get_ident()
    original_enter, original_exit, original_apply = torch.autocast.__enter__, torch.autocast.__exit__, nn.Module._apply

    def record_use(dtype: torch.dtype) -> None:
        if (name := FORMAT_NAMES.get(dtype)) and name not in locations:
            locations[name] = locate_call(root)

    def enter_autocast(autocast: Any) -> Any:
        if threading.get_ident() != thread_id:
            return original_enter(autocast)
        if autocast._enabled:
            record_use(autocast.fast_dtype)
        return autocast

    def exit_autocast(autocast: Any, *exception_info: Any) -> Any:
        return threading.get_ident() != thread_id and original_exit(autocast, *exception_info)

    def convert_module(module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """`Module.half()` then changes nothing, but torch could not replace the parameters during a trace."""
        is_noop = threading.get_ident() == thread_id and convert(torch.empty(0)).dtype == torch.float32
        return module if is_noop else original_apply(module, convert, recurse)

    # A decorator holds its own instance, so the methods are patched and not the class.
    with (
        patch_attribute(torch.autocast, "__enter__", enter_autocast),
        patch_attribute(torch.autocast, "__exit__", exit_autocast),
        patch_attribute(nn.Module, "_apply", convert_module),
        _Fp32Mode(record_use),
    ):
        yield locations


def promote_initializers(graph: ir.Graph) -> None:
    """Convert 16-bit constants to FP32. Under `compute_in_fp32`, their only consumers are casts to FP32."""
    for value in graph.initializers.values():
        if value.const_value is not None and value.const_value.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
            value.const_value = ir.tensor(value.const_value.numpy().astype("float32"), name=value.name)
            value.type = ir.TensorType(ir.DataType.FLOAT)


def _is_16_bit_dtype(argument: Any) -> bool:
    return isinstance(argument, torch.dtype) and argument in FORMAT_NAMES


def _parse_legacy_type(argument: Any) -> torch.dtype | None:
    """Return the 16-bit dtype that an argument of `Tensor.type` names, such as `torch.HalfTensor`."""
    if _is_16_bit_dtype(argument):
        return argument
    return _LEGACY_TYPE_NAMES.get(str(getattr(argument, "__name__", argument)).rpartition(".")[2])
