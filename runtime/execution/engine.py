"""Run a TensorRT engine on host arrays or on GPU memory. Validation, `load` and `bench` all use this runner."""

from __future__ import annotations

import contextlib
import json
import math
import mmap
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..bundle.directory import ENGINE, Bundle
from ..bundle.manifest import Engine
from ..engine import library
from ..errors import InputError, RunError, UnavailableError
from ..host import driver, machine
from ..host.machine import BUILDER_MODULES, BUILDER_TITLES, Gpu
from ..shapes import Feed, Shape, create_broadcast_zeros, is_broadcast_zeros
from . import timing
from .contexts import ContextPool, Shapes
from .device import ALIGNMENT, Device
from .runner import Runner, require_gpu

_DTYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}
"""The TensorRT dtype names that differ from NumPy's."""


@dataclass(frozen=True)
class DeviceTensor:
    """A contiguous, aligned tensor in GPU memory."""

    address: int
    shape: Shape


OutputAllocator = Callable[[int, Shape, str], int]
"""`allocate_output(index, shape, dtype)` returns the device address for one output."""


class EngineRunner(Runner):
    """Not thread-safe."""

    name = "engine"

    def __init__(self, bundle: Bundle, cuda_graphs: bool = True) -> None:
        self._cuda_graphs, self._exit_stack = cuda_graphs, contextlib.ExitStack()
        self._state_addresses: dict[str, int] = {}
        """The device address of each state input."""
        self._first_row_addresses: dict[str, int] = {}
        """`_state_addresses` before any rows were selected."""
        self._state_buffer_index = 0
        super().__init__(bundle)

    def __del__(self) -> None:
        if not sys.is_finalizing():  # At exit the driver may be unloaded, and the OS frees the memory.
            self.close()

    def run_on_device(self, inputs: Mapping[str, DeviceTensor], allocate_output: OutputAllocator, stream: int) -> bool:
        """Enqueue a run on `stream`. Return False, with no effect, if the outputs must go through host memory."""
        shapes = tuple((name, x.shape) for name, x in inputs.items())
        with driver.use_primary_context():
            context = self._contexts.get_context(shapes, stream)
            output_shapes = self._get_output_shapes(context)
            if self._host_outputs or self._aliases or any(map(_is_data_dependent, output_shapes.values())):
                return False
            addresses = {name: x.address for name, x in inputs.items()}
            for index, (name, shape) in enumerate(output_shapes.items()):
                # An empty tensor has a null address, which TensorRT rejects.
                addresses[name] = allocate_output(index, shape, self._dtypes[name]) or self._device.reserve_buffer(
                    "empty", 0
                )
            self._contexts.launch(context, shapes, addresses, stream, replayable=True)
        return True

    def run_kernel_variants(self, feed: Feed) -> Iterator[list[np.ndarray]]:
        self.check(feed)
        for specialized in (False, True) if self.has_generic_kernels else (None,):
            yield self._run_translating_errors(
                feed, lambda contiguous_feed, variant=specialized: self._run(contiguous_feed, variant)
            )

    def measure_latency_us(self, feed: Feed, seconds: float) -> float:
        """Return the median latency in microseconds. Copies are included only if an output shape is data-dependent."""
        self.check(feed)
        device = self._device
        with driver.use_primary_context():
            arrays = {name: np.asarray(array, order="C") for name, array in feed.items()}
            inputs = {name: DeviceTensor(device.upload(("input", name), x), x.shape) for name, x in arrays.items()}
            device.synchronize()

        def allocate_output(index: int, shape: Shape, dtype: str) -> int:
            return device.reserve_buffer(("timed", index), math.prod(shape) * np.dtype(dtype).itemsize)

        def run_once(_: object) -> None:
            if not self.run_on_device(inputs, allocate_output, device.stream):
                self._run(arrays)

        return 1e3 * float(np.median(timing.measure_latencies(run_once, [None], seconds, device.stream)))

    def get_layer_information(self) -> list[Any]:
        """Return the engine inspector's description of each layer."""
        shapes = tuple((spec.name, spec.opt) for spec in self.manifest.inputs)
        with driver.use_primary_context():
            inspector = self._engine.create_engine_inspector()
            # TensorRT-RTX has no kernels without a context.
            inspector.execution_context = self._contexts.get_context(shapes, 0)
            engine_json = inspector.get_engine_information(self._library.trt.LayerInformationFormat.JSON)
        return json.loads(engine_json)["Layers"]

    def release(self) -> None:
        super().release()
        with driver.use_primary_context():
            self._contexts.release()

    def _close(self) -> None:
        if hasattr(self, "_runtime"):
            with driver.use_primary_context():
                self._exit_stack.close()
                for name in ("_contexts", "_engine", "_runtime"):  # Destroy each object before its creator.
                    vars(self).pop(name, None)

    def _open(self, bundle: Bundle) -> None:
        engine = bundle.manifest.engine
        if engine is None:
            raise InputError(f"{bundle.path} has no engine. Run `actforge build` on it first.")
        gpu, title = require_gpu("Running an engine", engine.builder), BUILDER_TITLES[engine.builder]
        self.device, self._library = str(gpu), _load_library(engine)
        self.has_generic_kernels = self._library.is_rtx and any(spec.dynamic_axes for spec in self.manifest.inputs)
        trt = self._library.trt
        check_engine(engine, trt.__version__, gpu)
        with driver.use_primary_context(), (bundle.path / ENGINE).open("rb") as file:
            # By default, a runtime forbids host code in engines.
            self._runtime = trt.Runtime(self._library.logger)
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as serialized:
                self._engine = self._runtime.deserialize_cuda_engine(serialized)
            if self._engine is None:
                details = self._library.summarize_last_errors()
                raise RunError(f"{title} cannot load {bundle.path / ENGINE} on {gpu}. {details}".strip())
            self._device = Device()
            self._exit_stack.callback(self._device.close)
            self._contexts = ContextPool(self._library, self._engine, self._device, self._cuda_graphs, self.manifest)
            self._exit_stack.callback(self._contexts.release)
        trt_dtypes: dict[str, str] = {name: self._engine.get_tensor_dtype(name).name for name in self._output_names}
        # A cache output must share its input's address. Older TensorRT versions have no aliased outputs.
        get_alias = getattr(self._engine, "get_aliased_input_tensor", lambda _: None)
        self._aliases = {name: alias for name in trt_dtypes if (alias := get_alias(name))}
        self._dtypes: dict[str, str] = {
            name: _DTYPES.get(trt_dtype, trt_dtype.lower()) for name, trt_dtype in trt_dtypes.items()
        }
        self._host_outputs = {
            name for name in trt_dtypes if self._engine.get_tensor_location(name) == trt.TensorLocation.HOST
        }

    def _run(self, feed: Feed, specialized: bool | None = None) -> list[np.ndarray]:
        return self._execute(feed, list(self._dtypes), specialized, {}, {})

    def _set_state(self, state: Feed) -> Feed:
        device, self._state_buffer_index = self._device, 0
        with driver.use_primary_context():
            self._state_addresses = {
                name: device.reserve_zeroed_buffer(("held", name, 0), x.nbytes)
                if is_broadcast_zeros(x)
                else device.upload(("held", name, 0), np.asarray(x, order="C"))
                for name, x in state.items()
            }
        self._first_row_addresses = dict(self._state_addresses)
        return {name: create_broadcast_zeros(x.shape, x.dtype.name) for name, x in state.items()}

    def _widen_rows(self, rows: range) -> range:
        """Several rows start at row 0, since each range needs its own CUDA graph. So does a row that is unaligned."""
        is_aligned = all(rows.start * x[0].nbytes % ALIGNMENT == 0 for x in self._full_state.values())
        return rows if len(rows) == 1 and is_aligned else range(rows.stop)

    def _bind_rows(self, rows: range) -> None:
        self._state_addresses = {
            name: self._first_row_addresses[name] + rows.start * x[0].nbytes for name, x in self._full_state.items()
        }

    def _step(self, feed: Feed, names: Sequence[str], generic: bool) -> list[np.ndarray]:
        outputs = self._execute(feed, names, False if generic else None, self._state_inputs, self.manifest.feedback)
        self._state_buffer_index = (
            1 - self._state_buffer_index
        )  # State that is not updated in place is double-buffered.
        return outputs

    def _execute(
        self, feed: Feed, names: Sequence[str], specialized: bool | None, state: Feed, feedback: Mapping[str, str]
    ) -> list[np.ndarray]:
        inputs = state | feed
        shapes: Shapes = tuple((spec.name, inputs[spec.name].shape) for spec in self.manifest.inputs)
        device, outputs, allocators = self._device, dict[str, np.ndarray](), dict[str, Any]()
        with driver.use_primary_context():
            context = self._contexts.get_context(shapes, device.stream, specialized)
            addresses = {name: self._state_addresses[name] for name in state}
            addresses |= {name: device.upload(("input", name), x) for name, x in feed.items()}
            output_shapes = self._get_output_shapes(context)
            if invalid_outputs := [
                x for x in feedback if x in self._host_outputs or _is_data_dependent(output_shapes[x])
            ]:
                raise RunError(
                    f"The output {invalid_outputs[0]!r} cannot feed back: it is a shape tensor or has a dynamic size."
                )
            for name, shape in output_shapes.items():
                if _is_data_dependent(shape):
                    allocators[name] = self._contexts.get_output_allocator(context, name)
                elif name in self._host_outputs:
                    addresses[name] = outputs.setdefault(name, np.empty(shape, self._dtypes[name])).ctypes.data
                elif name in self._aliases:
                    addresses[name] = addresses[self._aliases[name]]
                else:
                    key = (
                        ("held", feedback[name], 1 - self._state_buffer_index) if name in feedback else ("output", name)
                    )
                    addresses[name] = device.reserve_buffer(
                        key, math.prod(shape) * np.dtype(self._dtypes[name]).itemsize
                    )
            try:
                self._contexts.launch(context, shapes, addresses, device.stream, not (allocators or self._host_outputs))
                for name, output in allocators.items():
                    output_shapes[name], addresses[name] = output.shape, output.address
                for name in (name for name in names if name not in self._host_outputs):
                    outputs[name] = np.empty(output_shapes[name], self._dtypes[name])
                    device.download(addresses[name], outputs[name])
            finally:
                device.synchronize()
        for output, name in feedback.items():
            self._state_addresses[name] = addresses[output]
            if state[name].shape != output_shapes[output]:
                state[name] = create_broadcast_zeros(output_shapes[output], self._dtypes[output])
        return [outputs[name] for name in names]

    def _get_output_shapes(self, context: Any) -> dict[str, Shape]:
        return {name: tuple(context.get_tensor_shape(name)) for name in self._dtypes}


def check_engine(engine: Engine, installed_version: str, gpu: Gpu) -> None:
    """Raise UnavailableError if the installed TensorRT version or `gpu` cannot load `engine`."""
    title = BUILDER_TITLES[engine.builder]
    remedy = "Run `actforge build` on the bundle here."
    if engine.version != installed_version:
        raise UnavailableError(
            f"The engine was built by {title} {engine.version}, and this machine has {installed_version}. {remedy}"
        )
    if gpu.arch not in engine.gpus:
        raise UnavailableError(f"The engine was built for {', '.join(engine.gpus)}, and this GPU is {gpu}. {remedy}")
    if engine.gpu_model not in (None, gpu.name):
        raise UnavailableError(
            f"{title} built the engine for the GPU model {engine.gpu_model}, and this GPU is {gpu}. {remedy}"
        )


def _load_library(engine: Engine) -> library.Library:
    title = BUILDER_TITLES[engine.builder]
    if not machine.has_builder(engine.builder):
        raise UnavailableError(
            f"The engine needs {title} {engine.version}, which is not installed. Install it, or run `actforge build` "
            "on the bundle here."
        )
    if library.load_library.cache_info().currsize and BUILDER_MODULES[engine.builder] not in sys.modules:
        raise UnavailableError(f"This process uses the other TensorRT already. Run {title}'s engines in a new one.")
    return library.load_library(engine.builder)


def _is_data_dependent(shape: Shape) -> bool:
    return any(size < 0 for size in shape)
