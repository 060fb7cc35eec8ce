"""The runners based on ONNX Runtime: its CPU and CUDA providers, and the simulation of an engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from ..bundle.directory import MODEL, Bundle
from ..host.cpu import describe_cpu
from ..sessions.creation import create_session
from ..shapes import Feed, create_broadcast_zeros
from .runner import Runner, require_gpu
from .simulation import Simulation, get_aliased_input


class SimulationRunner(Runner):
    name = "simulation"

    def _open(self, bundle: Bundle) -> None:
        self.device = "CPU"
        self._simulation = Simulation(bundle.load_model())
        self._aliases = self._simulation.aliases

    def _run(self, feed: Feed) -> list[np.ndarray]:
        return self._simulation.run(feed)

    def _set_state(self, state: Feed) -> Feed:
        return {name: self._simulation.copy_as_fp32(array) for name, array in state.items()}

    def _step(self, feed: Feed, names: Sequence[str], generic: bool) -> list[np.ndarray]:
        return self._simulation.step(feed, self._state_inputs, self.manifest.feedback, names)

    def _close(self) -> None:
        del self._simulation


class SessionRunner(Runner):
    """Runs a bundle in a session with default options. A graph for TensorRT runs unoptimized, as it is written."""

    _device_type: str

    def __init__(self, bundle: Bundle, **session_settings: Any) -> None:
        """`session_settings` are keywords of `create_session`."""
        self._settings = session_settings
        self._device_state: dict[str, ort.OrtValue] = {}
        super().__init__(bundle)

    def release(self) -> None:
        super().release()
        self._device_state, self._binding = {}, self.session.io_binding()

    def _open(self, bundle: Bundle) -> None:
        is_native, outputs = not self.manifest.uses_engine, bundle.load_model().graph.outputs
        self._aliases = {str(y.name): str(x.name) for y in outputs if (x := get_aliased_input(y))}
        self.runtime_version = ort.__version__ if is_native else None
        cuda = self._device_type == "cuda"
        self.session = create_session(bundle.path / MODEL, cuda=cuda, optimized=is_native, **self._settings)
        self.release()

    def _create_similar_runner(self, bundle: Bundle) -> Runner:
        return type(self)(bundle, **self._settings)

    def _run(self, feed: Feed) -> list[np.ndarray]:
        return [np.asarray(output) for output in self.session.run(None, feed)]

    def _set_state(self, state: Feed) -> Feed:
        return self._adopt_state({name: np.array(array, order="C") for name, array in state.items()})

    def _adopt_state(self, state: Feed) -> Feed:
        self.release()
        for name, array in state.items():
            self._bind_state(name, self._upload(array))
        aliased_names = [name for name, cache in self._aliases.items() if self.manifest.feedback.get(name) == cache]
        for name in aliased_names:
            self._binding.bind_ortvalue_output(name, self._device_state[self._aliases[name]])
        self._allocated_outputs = [name for name in self._output_names if name not in aliased_names]
        self._first_allocated_index = len(aliased_names)
        return {name: create_broadcast_zeros(array.shape, array.dtype.name) for name, array in state.items()}

    def _step(self, feed: Feed, names: Sequence[str], generic: bool) -> list[np.ndarray]:
        """A cache stays on the device, since its output is bound to the memory of its input."""
        if not self._device_state:
            outputs = dict(zip(self._output_names, self._run(feed), strict=True))
            return [outputs[name] for name in names]
        binding, feedback = self._binding, self.manifest.feedback
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        for name in self._allocated_outputs:
            binding.bind_output(name)
        self.session.run_with_iobinding(binding)
        values = binding.get_outputs()
        results = dict[str, np.ndarray]()
        for index, name in enumerate(self._allocated_outputs, self._first_allocated_index):
            value = values[index]
            if name in names:
                results[name] = np.array(value.numpy())
            if name in feedback:
                # `value` refers into the binding, whose entry the next step overwrites.
                self._bind_state(feedback[name], self._upload(np.array(value.numpy())))
                self._state_inputs[feedback[name]] = create_broadcast_zeros(
                    tuple(value.shape()), self._state_inputs[feedback[name]].dtype.name
                )
        return [
            results[name] if name in results else np.array(self._device_state[feedback[name]].numpy()) for name in names
        ]

    def _upload(self, array: np.ndarray) -> ort.OrtValue:
        """On the CPU, the result shares the memory of `array`."""
        return ort.OrtValue.ortvalue_from_numpy(array, self._device_type, 0)

    def _bind_rows(self, rows: range) -> None:
        outputs = {name: output for output, name in self.manifest.feedback.items()}
        for name, x in self._state_inputs.items():
            value = self._device_state[name]
            address = value.data_ptr() + rows.start * x[0].nbytes
            self._binding.bind_input(name, self._device_type, 0, value.element_type(), x.shape, address)
            if name in outputs:
                self._binding.bind_output(outputs[name], self._device_type, 0, value.element_type(), x.shape, address)

    def _bind_state(self, name: str, value: ort.OrtValue) -> None:
        self._device_state[name] = value
        self._binding.bind_ortvalue_input(name, value)

    def _read_state(self) -> Feed:
        cache_names = set(self.manifest.feedback.values())
        return {name: x.numpy() if name in cache_names else x.numpy().copy() for name, x in self._device_state.items()}

    def _close(self) -> None:
        self._device_state.clear()
        del self._binding, self.session


class CpuRunner(SessionRunner):
    name, _device_type = "onnxruntime-cpu", "cpu"

    def _open(self, bundle: Bundle) -> None:
        self.device = describe_cpu()
        super()._open(bundle)


class CudaRunner(SessionRunner):
    name, _device_type = "onnxruntime-cuda", "cuda"

    def _open(self, bundle: Bundle) -> None:
        self.device = str(require_gpu("ONNX Runtime's CUDA provider"))
        super()._open(bundle)


SESSION_RUNNERS: dict[str, type[SessionRunner]] = {runner.name: runner for runner in (CpuRunner, CudaRunner)}
"""Keyed by backend name, which is also the runner's name."""
