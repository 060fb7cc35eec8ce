"""`bench` for generative bundles: time to first token and tokens per second, compared with Transformers."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ...exporters.generation.source import GenerativeSource
from ...exporters.generation.transformers_runner import create_step_function
from ...exporters.settings import is_gpu_usable
from ...runtime.bundle.cases import read_batch
from ...runtime.bundle.directory import Bundle
from ...runtime.bundle.manifest import Latency, Timing
from ...runtime.errors import InputError, summarize_exception
from ...runtime.execution import runners
from ...runtime.execution.onnx_runtime import CpuRunner, SimulationRunner
from ...runtime.generation import timing
from ...runtime.generation.decoder import Decoder
from ...runtime.host import machine
from ...runtime.host.cpu import describe_cpu
from ...runtime.shapes import format_shapes

_STEP_COUNT = 32
"""Decoding steps per round: enough for a median, and a second or two on a CPU."""
_BOUND_BY_ROLE = {"smallest": "min", "usual": "opt", "largest": "max"}


class GenerationBenchmark:
    def __init__(self, bundle: Bundle, shape: str, open_model: Callable[[], Any]) -> None:
        manifest = bundle.manifest
        assert manifest.generation is not None
        self._bundle, self._open_model = bundle, open_model
        self._runner_selection = runners.select_for_bundle(None, manifest)
        self._simulates, has_encoder = (
            self._runner_selection.runner is SimulationRunner,
            manifest.generation.encoder is not None,
        )
        self._uses_gpu = self._runner_selection.runner not in (SimulationRunner, CpuRunner)
        generation, spec = manifest.generation, manifest.case_inputs[0]
        batch_size, *sizes = getattr(spec, _BOUND_BY_ROLE[shape])
        self._step_count = min(_STEP_COUNT, generation.context // 2)
        sizes = sizes if has_encoder else [min(sizes[0], generation.context - self._step_count)]
        case = next(case for case in manifest.cases if case.role == "largest")
        input_array = np.resize(
            read_batch(bundle.path, manifest.case_inputs, case).inputs[spec.name], (batch_size, *sizes)
        )
        self._encoder_inputs = (
            [input_array, np.ones_like(input_array)][: len(manifest.case_inputs) - 1] if has_encoder else []
        )
        self._prompt = np.full((batch_size, 1), generation.start_token or 0) if has_encoder else input_array
        self._shapes = format_shapes({spec.name: input_array.shape})

    def run(self, peers: Sequence[str], sibling: Bundle | None, seconds: float) -> Latency:
        manifest = self._bundle.manifest
        title = manifest.recipe.title
        kind = "simulation" if self._simulates else "engine" if manifest.uses_engine else "session"
        cases: dict[str, Any] = {f"{title} {kind}": lambda: self._load_bundle(self._bundle)}
        if sibling and not self._simulates:
            cases[f"{sibling.manifest.recipe.title} {kind}"] = lambda: self._load_bundle(sibling)
        if "eager" in peers:
            cases["Transformers"] = self._load_transformers
        timings, notes = list[Timing](), list[str]()
        for name, open_case in cases.items():
            try:
                with open_case() as start:
                    first_token_times, next_token_times = timing.measure_token_latencies(
                        start, self._prompt, self._step_count, seconds
                    )
            except Exception as error:
                if not timings:
                    raise
                notes.append(
                    f"{name} is left out. {error if isinstance(error, InputError) else summarize_exception(error)}"
                )
                continue
            timings += [
                Timing.from_milliseconds(f"{name}, first token", first_token_times),
                Timing.from_milliseconds(f"{name}, each further token", next_token_times),
            ]
            notes.append(f"{name} makes {len(self._prompt) * 1e3 / timings[-1].median_ms:.4g} tokens a second.")
        if self._simulates:
            reason = self._runner_selection.simulation_reason or "no GPU was found"
            notes.append(f"No engine ran, since {reason}. These CPU latencies do not predict the engine's latency.")
        device = str(machine.get_local_gpu()) if self._uses_gpu else "CPU" if self._simulates else describe_cpu()
        return Latency(device=device, shapes=self._shapes, timings=timings, notes=notes)

    @contextlib.contextmanager
    def _load_bundle(self, bundle: Bundle) -> Iterator[timing.DecoderFactory]:
        with self._runner_selection.runner(bundle) as runner:
            yield lambda: Decoder(runner, len(self._prompt), self._encoder_inputs).advance

    @contextlib.contextmanager
    def _load_transformers(self) -> Iterator[timing.DecoderFactory]:
        """Use Transformers' cache and default attention, and on a GPU the bundle's float format."""
        source = self._open_model()
        assert isinstance(source, GenerativeSource)
        if self._uses_gpu and not is_gpu_usable():
            raise InputError("This torch cannot use the GPU.")
        model: Any = copy.deepcopy(source.adapter.wrapped)
        with contextlib.suppress(ValueError):
            model.set_attn_implementation("sdpa")
        if self._uses_gpu:
            model.to("cuda", getattr(torch, np.dtype(self._bundle.manifest.recipe.float_format.dtype).name))
        yield lambda: create_step_function(model, self._encoder_inputs, only_last=True)
