"""Fake torch CUDA tensors and streams. Tensors use fake GPU memory, and operators run on the current stream."""

import contextlib
import functools
import sys
import threading

import torch
from torch.utils import _pytree as pytree

from . import device, log_event, require_valid_use, settings

GPU = torch.device("cuda", 0)
_METADATA_OPS = {
    *("__get__", "data_ptr", "is_contiguous", "untyped_storage", "detach", "size", "dim", "numel", "stride"),
    *("is_floating_point", "__len__"),
}
_CROSS_DEVICE_OPS = {"copy_", "__getitem__", "__setitem__"}
_thread_state = threading.local()


class CudaTensor(torch.Tensor):
    device, is_cuda, is_cpu = GPU, True, False

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy.")
        if name == "to" and _has_cuda_device(*args[1:], kwargs.get("device")):
            return _convert_tensor(*args, **kwargs)
        if name == "register_hook":
            args = args[0], lambda gradient, hook=args[1]: hook(_to_gpu(gradient))
        with torch._C.DisableTorchFunctionSubclass():
            if name not in _CROSS_DEVICE_OPS and any(map(_is_on_host, pytree.tree_leaves((args, kwargs)))):
                raise RuntimeError(f"Expected all tensors of {name} to be on the same device")
            spans = [_get_span(x) for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, CudaTensor)]
            if name not in _METADATA_OPS:
                _synchronize_operator(name, spans)
            result = function(*args, **kwargs)
            if name == "cpu" or (name == "to" and any(isinstance(x, str) and x == "cpu" for x in args[1:])):
                return result.as_subclass(torch.Tensor).clone()
            if result is args[0]:
                return result
            return pytree.tree_map_only(torch.Tensor, lambda y: _to_gpu(y, _get_span(y) in spans), result)


def _is_on_host(x):
    return isinstance(x, torch.Tensor) and not isinstance(x, CudaTensor) and x.ndim > 0


def _get_span(x):
    return x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()


def _synchronize_operator(name, spans):
    if settings.arch < 75:
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
    if name in ("matmul", "__matmul__"):
        log_event(f"matmul in {torch.backends.cuda.matmul.fp32_precision}")
    stream = device.get_stream(current_stream().cuda_stream)
    require_valid_use(stream.recording is None, f"the fake GPU does not capture torch's {name}")
    stream.enqueue(lambda: None, (), spans)
    stream.finish()


def _allocate_tensor(shape, dtype):
    if 0 in tuple(shape):
        return torch.ones(shape, dtype=dtype)
    return (
        torch.from_numpy(device.allocate_memory(torch.Size(shape).numel() * dtype.itemsize))
        .view(dtype)
        .view(tuple(shape))
    )


def _to_gpu(x, in_place=False):
    return (x if in_place else _allocate_tensor(x.shape, x.dtype).copy_(x)).as_subclass(CudaTensor)


def _has_cuda_device(*arguments):
    return any(isinstance(x, str | torch.device) and str(x).startswith("cuda") for x in arguments)


def _convert_tensor(x, *arguments, **options):
    dtype = next((item for item in (*arguments, options.get("dtype")) if isinstance(item, torch.dtype)), x.dtype)
    if isinstance(x, CudaTensor):
        return x if dtype == x.dtype else x.type(dtype)
    return _to_gpu(x.type(dtype))


class Stream:
    def __init__(self, handle=None):
        self.cuda_stream = device.create_stream() if handle is None else handle

    def synchronize(self):
        device.get_stream(self.cuda_stream).finish()


class CUDAGraph:
    def replay(self):
        device.replay_recording(self.recording, current_stream().cuda_stream)


def current_stream(device=None):
    return getattr(_thread_state, "stream", None) or Stream(0)


@contextlib.contextmanager
def stream(selected_stream):
    previous_stream, _thread_state.stream = current_stream(), selected_stream or current_stream()
    try:
        yield
    finally:
        _thread_state.stream = previous_stream


@contextlib.contextmanager
def graph(target):
    current_stream().synchronize()
    with stream(capture_stream := Stream()):
        device.start_capture(capture_stream.cuda_stream)
        try:
            yield
        finally:
            target.recording = device.finish_capture(capture_stream.cuda_stream)


def synchronize(device=None):
    current_stream().synchronize()


def is_available():
    """Return False to torch, transformers and timm, so that they do not initialize the real CUDA runtime."""
    inside_torch = sys._getframe(1).f_globals.get("__name__", "").startswith(("torch", "transformers", "timm"))
    return settings.cuda >= 13000 and not inside_torch


def _patch_factory(name):
    original = getattr(torch, name)

    @functools.wraps(original)
    def create_tensor(*arguments, **options):
        options.pop("pin_memory", None)
        if not _has_cuda_device(options.get("device")):
            return original(*arguments, **options)
        x = original(*arguments, **options | {"device": "cpu"})
        return _to_gpu(_allocate_tensor(x.shape, x.dtype), in_place=True) if name == "empty" else _to_gpu(x)

    setattr(torch, name, create_tensor)


def patch_module(_):
    if not (settings.arch and settings.torch_cuda):
        return
    to, module_to = torch.Tensor.to, torch.nn.Module.to
    CudaTensor.cuda = lambda x: x
    torch.Tensor.cuda = _to_gpu

    def move_tensor(x, *arguments, **options):
        return (_convert_tensor if _has_cuda_device(*arguments, options.get("device")) else to)(
            x, *arguments, **options
        )

    def move_module(module, *arguments, **options):
        module_to(module, *(x for x in arguments if x is not None and not _has_cuda_device(x)), **options)
        for submodule in module.modules() if _has_cuda_device(*arguments) else ():
            for tensors in (submodule._parameters, submodule._buffers):
                tensors.update({name: _to_gpu(x.detach()) for name, x in tensors.items() if x is not None})
            for parameter in submodule.parameters(recurse=False):
                parameter._is_param = True  # This makes a tensor subclass an instance of nn.Parameter.
        return module

    torch.Tensor.to, torch.nn.Module.to = functools.wraps(to)(move_tensor), move_module
    for name in ("empty", "zeros", "full"):
        _patch_factory(name)
    for item in (Stream, CUDAGraph, current_stream, stream, graph, is_available, synchronize):
        setattr(torch.cuda, item.__name__, item)
