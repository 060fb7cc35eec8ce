"""Convert to and from torch tensors. torch is never imported here: a caller with a tensor has imported it."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from ..host import driver
from ..shapes import Shape, format_shape, get_dtype_name
from .device import ALIGNMENT, is_capturing
from .engine import DeviceTensor, EngineRunner


def is_tensor(x: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def get_output_device(inputs: Mapping[str, Any]) -> Any:
    """Return the device for the outputs: CUDA if any input is on it, else the first tensor's. None for arrays."""
    devices = [x.device for x in inputs.values() if is_tensor(x)]
    return next((device for device in devices if device.type == "cuda"), devices[0] if devices else None)


def to_numpy(x: Any) -> np.ndarray:
    return x.detach().cpu().numpy() if is_tensor(x) else x


def from_numpy(array: np.ndarray, device: Any) -> Any:
    return array if device is None else sys.modules["torch"].from_numpy(array).to(device)


def is_capturing_on(device: Any) -> bool:
    """Whether torch's current stream is being captured in a CUDA graph."""
    with driver.use_primary_context():
        return is_capturing(sys.modules["torch"].cuda.current_stream(device).cuda_stream)


def prepare_device_inputs(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Each input as a CUDA tensor that an engine can bind."""
    torch, device = sys.modules["torch"], get_output_device(inputs)
    if any(x.device.index for x in inputs.values() if is_tensor(x) and x.is_cuda):
        raise InputError("Engines run on cuda:0. Choose another GPU with CUDA_VISIBLE_DEVICES.")
    tensors = {name: (x.detach() if is_tensor(x) else torch.tensor(x)).to(device) for name, x in inputs.items()}
    return {
        name: x if _is_bindable(x) else x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items()
    }


def run_on_cuda_tensors(
    runner: EngineRunner, tensors: Mapping[str, Any], output_buffers: Sequence[Any]
) -> list[Any] | None:
    """Run on torch's current stream with no copy to the host. Return None if the engine does not support that.

    `tensors` come from `prepare_device_inputs`. Each output is written directly into its entry of `output_buffers`, if
    that entry is compatible.
    """
    torch, device = sys.modules["torch"], get_output_device(tensors)
    used_storages, outputs = {x.untyped_storage().data_ptr() for x in tensors.values()}, []

    def allocate_output(index: int, shape: Shape, dtype: str) -> int:
        y = output_buffers[index]
        is_compatible = is_tensor(y) and (tuple(y.shape), get_dtype_name(y), y.device) == (shape, dtype, device)
        if not (is_compatible and _is_bindable(y) and y.untyped_storage().data_ptr() not in used_storages):
            y = torch.empty(shape, dtype=getattr(torch, dtype), device=device)
        used_storages.add(y.untyped_storage().data_ptr())
        outputs.append(y)
        return y.data_ptr()

    device_inputs = {name: DeviceTensor(x.data_ptr(), tuple(x.shape)) for name, x in tensors.items()}
    return (
        outputs
        if runner.run_on_device(device_inputs, allocate_output, torch.cuda.current_stream(device).cuda_stream)
        else None
    )


def copy_into(targets: list[Any], results: list[Any]) -> list[Any]:
    for result, target in zip(results, targets, strict=True):
        is_array = is_tensor(target) or isinstance(target, np.ndarray)
        if not is_array or (tuple(target.shape), get_dtype_name(target)) != (
            tuple(result.shape),
            get_dtype_name(result),
        ):
            raise InputError(
                f"out= needs an array or tensor of {get_dtype_name(result)}, {format_shape(result.shape)}."
            )
    for result, target in zip(results, targets, strict=True):
        if not is_tensor(target):
            target[...] = to_numpy(result)
        elif result is not target:
            target.detach().copy_(result if is_tensor(result) else from_numpy(result, "cpu"))
    return targets


def _is_bindable(x: Any) -> bool:
    return x.is_contiguous() and x.data_ptr() % ALIGNMENT == 0
