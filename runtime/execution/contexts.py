"""An engine's execution contexts, and the CUDA graphs that were captured from them.

TensorRT-RTX has two kinds of kernel for a dynamic shape. *Generic* kernels are available immediately, and are replaced
by faster ones in the background. *Specialized* kernels are compiled before the first call at their shape and never
change, so only they may be captured. The first `MAX_CUDA_GRAPHS` shapes get specialized contexts, and the others share
a generic context. A context must not change after capture, so each CUDA graph has a dedicated context.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping
from typing import Any

from ..bundle.directory import ENGINE
from ..bundle.manifest import Manifest
from ..engine.caches import RuntimeCache
from ..engine.library import Library
from ..errors import InputError, RunError
from ..host import driver
from ..shapes import Shape
from .device import Device, is_capturing

MAX_CUDA_GRAPHS = 8
"""Also limits the specialized shapes. Each needs a context, and a program that exceeds this has no stable shapes."""
_CALLS_BEFORE_CAPTURE = 3
"""A capture takes as long as several calls, so it is done only once the same addresses have recurred."""
_MAX_TRACKED_CALLS = 256
"""Bounds the size of `_call_counts` for a caller whose addresses never repeat."""

Shapes = tuple[tuple[str, Shape], ...]
Addresses = Mapping[str, int]


class ContextPool:
    def __init__(self, library: Library, engine: Any, device: Device, cuda_graphs: bool, manifest: Manifest) -> None:
        self._profiles = manifest.profiles
        self._library, self._engine, self._device, self._capture_enabled = library, engine, device, cuda_graphs
        self._configs = {specialized: self._create_config(specialized) for specialized in (False, True)}
        self._runtime_cache = (
            RuntimeCache(library, list(self._configs.values()), manifest.files[ENGINE]) if library.is_rtx else None
        )
        self._has_unsaved_kernels = False
        self._output_allocators: dict[tuple[Any, str], Any] = {}
        self._generic_contexts: dict[int, Any] = {}
        self._specialized_contexts: dict[Shapes, Any] = {}
        self._captured_contexts: list[Any] = []
        self._graphs: dict[object, int] = {}
        self._call_counts: collections.Counter[object] = collections.Counter()

    def get_context(self, shapes: Shapes, stream: int, specialized: bool | None = None) -> Any:
        """Return a context set to `shapes`. With `specialized=None`, specialize up to `MAX_CUDA_GRAPHS` shapes."""
        if shapes in self._specialized_contexts and specialized is not False:
            return self._specialized_contexts[shapes]
        if is_capturing(stream):
            raise InputError(
                "Call the bundle once at this shape before each capture in a CUDA graph. If it has run at more than "
                f"{MAX_CUDA_GRAPHS} other shapes, load it again for the graph."
            )
        if specialized or (specialized is None and len(self._specialized_contexts) < MAX_CUDA_GRAPHS):
            self._specialized_contexts[shapes] = self._set_input_shapes(
                self._create_context(shapes, specialized=True), shapes
            )
            return self._specialized_contexts[shapes]
        if (profile := self._select_profile(shapes)) not in self._generic_contexts:
            self._generic_contexts[profile] = self._create_context(shapes, specialized=False)
        return self._set_input_shapes(self._generic_contexts[profile], shapes)

    def get_output_allocator(self, context: Any, name: str) -> Any:
        """Return the allocator of the output `name`. It is set once, since `context` retains each one that is set."""
        if (context, name) not in self._output_allocators:
            self._output_allocators[context, name] = _create_dynamic_allocator(self._library.trt, self._device, name)
            context.set_output_allocator(name, self._output_allocators[context, name])
        return self._output_allocators[context, name]

    def launch(self, context: Any, shapes: Shapes, addresses: Addresses, stream: int, replayable: bool) -> None:
        """Enqueue one run of a `context` from `get_context`. `replayable` is false if a shape is data-dependent."""
        if is_capturing(stream):
            if not (replayable and self._is_capturable(context, stream)):
                raise InputError("This engine cannot be captured in a CUDA graph: its execution is data-dependent.")
            self._captured_contexts.append(self._specialized_contexts.pop(shapes))
            self._enqueue(context, addresses, stream)
            return
        key = shapes, tuple(addresses.values())
        with self._device.serialize_launch(stream) as launch_stream:
            if key in self._graphs:
                driver.call_function("cuGraphLaunch", self._graphs[key], launch_stream)
            elif replayable and context not in self._generic_contexts.values() and self._should_capture(key):
                self._run_and_capture(key, shapes, addresses, launch_stream)
            else:
                self._enqueue(context, addresses, launch_stream)
        self._save_kernels()  # A server may be killed without closing the engine.

    def release(self) -> None:
        """Free all contexts, CUDA graphs and device memory. Later calls recreate them."""
        self._device.release()
        self._has_unsaved_kernels |= bool(self._generic_contexts)  # They compile in the background.
        for container in (
            self._output_allocators,
            self._generic_contexts,
            self._specialized_contexts,
            self._captured_contexts,
            self._graphs,
            self._call_counts,
        ):
            container.clear()
        self._save_kernels()

    def _save_kernels(self) -> None:
        if self._has_unsaved_kernels and self._runtime_cache:
            self._has_unsaved_kernels = False
            self._runtime_cache.save()

    def _should_capture(self, key: object) -> bool:
        """Count a call with `key`. A CUDA graph fixes its addresses, which torch's caching allocator soon reuses."""
        if not self._capture_enabled or len(self._graphs) >= MAX_CUDA_GRAPHS:
            return False
        if len(self._call_counts) > _MAX_TRACKED_CALLS:
            self._call_counts.clear()
        self._call_counts[key] += 1
        return self._call_counts[key] >= _CALLS_BEFORE_CAPTURE

    def _run_and_capture(self, key: object, shapes: Shapes, addresses: Addresses, stream: int) -> None:
        context = self._set_input_shapes(self._create_context(shapes, specialized=True), shapes)
        self._captured_contexts.append(context)
        # A context's first run initializes it and cannot be captured.
        self._enqueue(context, addresses, stream)
        enqueue = functools.partial(self._enqueue, context, addresses)
        if self._is_capturable(context, self._device.stream) and (graph := self._device.capture(enqueue)):
            self._graphs[key] = graph
        else:
            self._capture_enabled = False

    def _is_capturable(self, context: Any, stream: int) -> bool:
        """Only TensorRT-RTX has this query. In standard TensorRT, an unsupported capture fails when attempted."""
        return not self._library.is_rtx or context.is_stream_capturable(stream)

    def _create_config(self, specialized: bool) -> Any:
        trt, config = self._library.trt, self._engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if specialized and self._library.is_rtx:
            config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        return config

    def _select_profile(self, shapes: Shapes) -> int:
        """Return the index of the last profile that accepts `shapes`. Each profile is a subset of the previous one."""
        shapes_by_name = dict(shapes)
        return max(
            index
            for index, inputs in enumerate(self._profiles)
            if all(x.contains_shape(shapes_by_name[x.name]) for x in inputs)
        )

    def _create_context(self, shapes: Shapes, specialized: bool) -> Any:
        size = self._engine.device_memory_size_v2
        workspace = self._device.reserve_buffer("workspace", size)
        context = self._engine.create_execution_context(self._configs[specialized])
        if context is None:
            raise self._create_error("create an execution context")
        self._has_unsaved_kernels = True
        if profile := self._select_profile(shapes):
            if not context.set_optimization_profile_async(profile, self._device.stream):
                raise self._create_error("select the single-token optimization profile")
            self._device.synchronize()
        context.set_device_memory(workspace, size)
        context.nvtx_verbosity = self._library.trt.ProfilingVerbosity.NONE
        return context

    def _set_input_shapes(self, context: Any, shapes: Shapes) -> Any:
        if not all(context.set_input_shape(name, shape) for name, shape in shapes) or context.infer_shapes():
            raise self._create_error(f"set the input shapes {dict(shapes)}")
        return context

    def _enqueue(self, context: Any, addresses: Addresses, stream: int) -> None:
        is_bound = all(context.set_tensor_address(name, address) for name, address in addresses.items())
        if not (is_bound and context.execute_async_v3(stream)):
            raise self._create_error("run the engine")

    def _create_error(self, operation: str) -> RunError:
        return RunError(f"TensorRT could not {operation}. {self._library.summarize_last_errors()}".strip())


def _create_dynamic_allocator(trt: Any, device: Device, name: str) -> Any:
    """Return an allocator for the output `name`, whose shape TensorRT determines only during execution."""

    class DynamicOutputAllocator(trt.IOutputAllocator):
        address, shape = 0, ()

        def reallocate_output_async(self, _name: str, _memory: int, size: int, _alignment: int, _stream: int) -> int:
            self.address = device.reserve_buffer(("output", name), size)
            return self.address

        def notify_shape(self, _name: str, shape: Any) -> None:
            self.shape = tuple(shape)

    return DynamicOutputAllocator()
