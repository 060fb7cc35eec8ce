"""Preserve the scales of a model trained with fake quantization, as constants."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from onnxscript import opset18
from torch import Tensor, nn

from ....runtime.formats import INT8
from ...patching import patch_attribute


@torch.library.custom_op("actforge::quantize_dequantize", mutates_args=())
def _quantize_dequantize(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int) -> Tensor:
    """Replaces torch's fake-quantize operator, which cannot be captured."""
    scale_tensor = scale.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if scale.ndim else scale
    return INT8.quantize(x / scale_tensor) * scale_tensor


@_quantize_dequantize.register_fake
def _(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int) -> Tensor:
    return torch.empty_like(x)


def _translate_qdq(x: Any, scale: Any, zero_point: Any, axis: int) -> Any:
    quantized: Any = opset18.QuantizeLinear(x, scale, zero_point, axis=axis)
    return opset18.DequantizeLinear(quantized, scale, zero_point, axis=axis)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {torch.ops.actforge.quantize_dequantize.default: _translate_qdq}


def _find_quantizers(root: nn.Module) -> list[Any]:
    attribute_names = "fake_quant_enabled", "observer_enabled", "activation_post_process", "scale", "zero_point"
    return [submodule for submodule in root.modules() if all(hasattr(submodule, name) for name in attribute_names)]


def disable_observers(root: nn.Module) -> None:
    """`eval()` leaves the observers enabled, so each sample would update the scales."""
    for submodule in _find_quantizers(root):
        submodule.observer_enabled.zero_()


@contextlib.contextmanager
def freeze_scales(root: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for submodule in _find_quantizers(root):
            observer = submodule.activation_post_process
            qparams = (
                submodule.scale.detach().numpy(),
                submodule.zero_point.detach().numpy(),
                observer.quant_min,
                observer.quant_max,
            )
            axis = submodule.ch_axis if len(submodule.scale) > 1 else None
            forward = (
                functools.partial(_apply_fake_quantization, *qparams, axis)
                if submodule.fake_quant_enabled[0]
                else torch.clone
            )
            stack.enter_context(patch_attribute(submodule, "forward", forward))
        yield


def _apply_fake_quantization(
    scale: np.ndarray, zero_point: np.ndarray, quant_min: int, quant_max: int, axis: int | None, x: Tensor
) -> Tensor:
    """Symmetric INT8 becomes Q/DQ. TensorRT has no other scheme, so the rest decompose into float operators."""
    if not zero_point.any() and (quant_min, quant_max) == (INT8.min_value, INT8.max_value):
        scale_tensor = torch.tensor(scale[0] if axis is None else scale)
        return _quantize_dequantize(x, scale_tensor, torch.tensor(np.zeros(scale_tensor.shape, np.int8)), axis or 0)
    shape = [] if axis is None else [-1, *[1] * (x.ndim - 1 - axis % x.ndim)]
    scale_tensor, offset = (torch.tensor(array, dtype=x.dtype).reshape(shape) for array in (scale, zero_point))
    return ((x / scale_tensor).round() + offset).clamp(float(quant_min), float(quant_max)).sub(offset) * scale_tensor
