"""A strict CPU simulation of FP16 and BF16, which rounds every tensor that an engine would."""

from __future__ import annotations

import contextlib
import functools
import math
import mmap
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ..bundle.onnx_io import ArrayTensor, to_contiguous
from ..formats import BF16, FP16
from ..sessions.creation import create_session_options
from ..shapes import Feed, is_broadcast_zeros
from .fp32_emulation import HALF_DTYPES, emulate_in_fp32

_INLINE_BYTES = 4096
"""Smaller constants stay in the graph, where shape inference can read them."""


def create_cpu_session(model: ir.Model) -> ort.InferenceSession:
    """Return a session without graph optimizations: fusions would skip casts and reinterpret Q/DQ pairs."""
    options = create_session_options(optimized=False)
    options.enable_mem_pattern = False  # A memory pattern would allocate a second set of buffers per shape.
    options.intra_op_num_threads = 1 if len(model.graph) == 1 else 0
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(ir.to_proto(model).SerializeToString(), options, providers=["CPUExecutionProvider"])


class Simulation:
    """Runs a copy of `model` in which each FP16 or BF16 tensor is rounded explicitly."""

    def __init__(self, model: ir.Model) -> None:
        self._half_output_dtypes = {
            y.name: y.dtype.numpy() for y in model.graph.outputs if y.dtype and y.dtype in HALF_DTYPES
        }
        self._output_names = [str(y.name) for y in model.graph.outputs]
        self.aliases = {str(y.name): str(x.name) for y in model.graph.outputs if (x := get_aliased_input(y))}
        model = emulate_in_fp32(model)
        self._session_output_names = dict(zip(self._output_names, (y.name for y in model.graph.outputs), strict=True))
        self._weights = _detach_weights(model.graph)
        self._session = create_cpu_session(model)

    def run(self, feed: Feed) -> list[np.ndarray]:
        outputs = self._session.run(None, {name: _cast_to_fp32(x) for name, x in feed.items()} | self._weights)
        return [self._cast_output(name, np.asarray(y)) for name, y in zip(self._output_names, outputs, strict=True)]

    def copy_as_fp32(self, array: np.ndarray) -> np.ndarray:
        """Return a copy of `array` in the format that `step` requires for `state`."""
        dtype = _cast_to_fp32(np.zeros((), array.dtype)).dtype
        return (
            _allocate_lazy_zeros(array.shape, dtype) if is_broadcast_zeros(array) else np.array(array, dtype, order="C")
        )

    def step(self, feed: Feed, state: Feed, feedback: Mapping[str, str], names: Sequence[str]) -> list[np.ndarray]:
        """Run once and update `state`. A cache is updated in place, as in an engine."""
        binding, inputs = self._binding, state | {name: _cast_to_fp32(x) for name, x in feed.items()}
        binding.clear_binding_outputs()
        for name, x in inputs.items():
            binding.bind_cpu_input(name, x)
        allocated_names = [
            name for name in self._output_names if name not in feedback or self.aliases.get(name) != feedback[name]
        ]
        for name in allocated_names:
            binding.bind_output(self._session_output_names[name])
        aliased_outputs = {name: state[feedback[name]] for name in self._output_names if name not in allocated_names}
        for name, y in aliased_outputs.items():
            binding.bind_output(self._session_output_names[name], "cpu", 0, y.dtype.type, y.shape, y.ctypes.data)
        self._session.run_with_iobinding(binding)
        outputs = aliased_outputs | {
            name: np.array(y.numpy()) for name, y in zip(allocated_names, binding.get_outputs(), strict=False)
        }
        state |= {name: outputs[output] for output, name in feedback.items()}
        return [self._cast_output(name, outputs[name].copy()) for name in names]

    @functools.cached_property
    def _binding(self) -> ort.IOBinding:
        binding = self._session.io_binding()
        for name, weight in self._weights.items():
            binding.bind_cpu_input(name, weight)
        return binding

    def _cast_output(self, name: str, y: np.ndarray) -> np.ndarray:
        return y.astype(self._half_output_dtypes[name]) if name in self._half_output_dtypes else y


def get_aliased_input(output: ir.Value) -> ir.Value | None:
    """Return the graph input that `output` may alias: a cache whose only consumer, apart from Shape, is its update."""
    node = output.producer()
    cache = node.inputs[0] if node is not None and node.op_type == "TensorScatter" else None
    if cache is None or not cache.is_graph_input():
        return None
    return cache if sum(use.node.op_type != "Shape" for use in cache.uses()) == 1 else None


def _allocate_lazy_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Allocate zeros whose pages are committed on write. NumPy requests huge pages, all of which a few rows touch."""
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, dtype).reshape(shape)


def _cast_to_fp32(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float32) if x.dtype in (FP16.dtype, BF16.dtype) else x


def _detach_weights(graph: ir.Graph) -> Feed:
    """Convert large initializers to graph inputs, which avoid protobuf's 2 GB limit and are never copied."""
    weights = {}
    for name, value in list(graph.initializers.items()):
        assert value.const_value is not None
        array, dtype = to_contiguous(value.const_value.numpy()), value.const_value.dtype
        if array.nbytes > _INLINE_BYTES and not value.is_graph_output():
            weights[name] = array
            del graph.initializers[name]
            value.const_value, value.shape, value.type = None, ir.Shape(array.shape), ir.TensorType(dtype)
            if not value.is_graph_input():
                graph.inputs.append(value)
        else:
            value.const_value = ArrayTensor(array)
    return weights
