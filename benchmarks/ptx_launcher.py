"""Launch a plugin's PTX through the CUDA driver, with the arguments and launch parameters that TensorRT receives."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch

from actforge.runtime.host import machine
from actforge.runtime.kernels.ptx import compile_plugin
from actforge.runtime.kernels.spec import KernelSpec


class PtxLauncher:
    def __init__(self, spec: KernelSpec) -> None:
        self._plugin = compile_plugin(spec.name, spec, machine.get_local_gpu().arch)
        self._cuda, module, self._function = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
        torch.zeros(1, device="cuda")  # Makes the CUDA context current.
        self._call("cuModuleLoadData", ctypes.byref(module), self._plugin.ptx.encode())
        self._call("cuModuleGetFunction", ctypes.byref(self._function), module, self._plugin.entry.encode())

    def __call__(self, inputs: Sequence[torch.Tensor], y: torch.Tensor) -> None:
        self.launch_with_pointers(
            [x.data_ptr() for x in inputs], y.data_ptr(), y.numel(), torch.cuda.current_stream().cuda_stream
        )

    def launch_with_pointers(self, inputs: Sequence[int], y: int, size: int, stream: int) -> None:
        """Launch the kernel on raw device pointers."""
        plugin = self._plugin
        grid, scalars = plugin.compute_launch_arguments(size)
        values = [*map(ctypes.c_void_p, inputs), *map(ctypes.c_int32, scalars), ctypes.c_void_p(y)]
        arguments = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        sizes = grid, 1, 1, plugin.threads, 1, 1, plugin.shared_bytes
        self._call("cuLaunchKernel", self._function, *sizes, ctypes.c_void_p(stream), arguments, None)

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._cuda, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA error {code}.")
