"""`bench`: compare a bundle's latency with PyTorch, ONNX Runtime and its FP16 engine."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field

from ..exporters.settings import is_gpu_usable
from ..exporters.sources.base import ModuleSource
from ..exporters.sources.loader import open_bundle_source
from ..graphs import edit
from ..graphs.layers import find_weighted_layers
from ..runtime.backends import BACKENDS
from ..runtime.bundle.cases import read_batch
from ..runtime.bundle.directory import MANIFEST, MODEL, Bundle, find_bundles, read_manifest
from ..runtime.bundle.manifest import SHAPE_ROLES, Latency, Timing
from ..runtime.engine.inspector import check_node_precisions
from ..runtime.errors import InputError, create_unknown_name_error, summarize_exception
from ..runtime.execution import runners, timing
from ..runtime.execution.contexts import MAX_CUDA_GRAPHS
from ..runtime.execution.engine import EngineRunner
from ..runtime.execution.loading import LoadedBundle
from ..runtime.execution.onnx_runtime import CpuRunner, SimulationRunner
from ..runtime.formats import FP32, FloatFormat, Recipe
from ..runtime.host import machine
from ..runtime.host.cpu import describe_cpu
from ..runtime.keywords import validate_keywords
from ..runtime.progress import log
from ..runtime.sessions.creation import create_session
from ..runtime.shapes import Feed, format_shapes
from .analysis.token_speed import GenerationBenchmark

PEERS = ("eager", "compile", "onnxruntime", "fp16")
_MIN_SPEEDUP = 1.05
"""Repeated timings of one engine differ by a few percent."""
_BenchmarkCase = contextlib.AbstractContextManager[tuple[Callable[[Any], object], Sequence[Any]]]


@validate_keywords
def bench(
    target: Any,
    source: Any = None,
    example_inputs: Any = None,
    *,
    peers: str | Sequence[str] = PEERS,
    shape: str = "usual",
    seconds: Annotated[float, Field(gt=0, le=3600)] = 1.0,
) -> list[Bundle]:
    """Time each bundle under `target`, and record the result as its manifest's `latency`.

    Catalog, timm: and hf: sources are reloaded by name. Pass any other PyTorch model as `source`.
    """
    peers = [peer.strip() for peer in (peers.split(",") if isinstance(peers, str) else peers) if peer.strip()]
    if unknown_peers := [peer for peer in peers if peer not in PEERS]:
        raise create_unknown_name_error("peer", unknown_peers[0], PEERS)
    if shape not in SHAPE_ROLES:
        raise create_unknown_name_error("shape", shape, SHAPE_ROLES)
    bundles = [Bundle.open(path) for path in find_bundles(target)]
    for bundle in bundles:
        open_model = functools.cache(functools.partial(open_bundle_source, bundle.manifest, source, example_inputs))
        if source is not None:
            open_model()  # Raise for an invalid `source` instead of skipping its peers.
        sibling = _find_baseline_sibling(bundle) if "fp16" in peers else None
        benchmark_type = GenerationBenchmark if bundle.manifest.generation else _LatencyBenchmark
        bundle.update_manifest(latency=benchmark_type(bundle, shape, open_model).run(peers, sibling, seconds))
        bundle.save_unless_read_only()
    return bundles


@dataclass
class _LatencyBenchmark:
    bundle: Bundle
    shape: str
    open_model: Callable[[], Any]

    def __post_init__(self) -> None:
        runner_selection = runners.select_for_bundle(None, self.bundle.manifest)
        self._runner_type, self._simulation_reason = (
            runner_selection.runner,
            runner_selection.simulation_reason or "no GPU was found",
        )
        self._runs_bundle = runner_selection.runner is not SimulationRunner
        self._uses_gpu = runner_selection.runner not in (SimulationRunner, CpuRunner)
        self.uses_torch_cuda = self._uses_gpu and is_gpu_usable()

    def run(self, peers: Sequence[str], sibling: Bundle | None, seconds: float) -> Latency:
        manifest, timings, notes = self.bundle.manifest, list[Timing](), list[str]()
        float_format = manifest.recipe.float_format if self.uses_torch_cuda else FP32
        title, kind = manifest.recipe.title, "engine" if manifest.uses_engine else "session"
        cases: dict[str, Callable[[], _BenchmarkCase]] = {}
        if self._runs_bundle:
            cases[f"{title} {kind}"] = functools.partial(self._load_bundle, self.bundle)
        if self._runs_bundle and sibling:
            cases[f"{sibling.manifest.recipe.title} {kind}"] = functools.partial(self._load_bundle, sibling)
        if self._uses_gpu and not self.uses_torch_cuda:
            peers = []
            notes.append("This torch cannot use the GPU, so only engines were timed, with copies to and from the host.")
        for peer, name in (("eager", "PyTorch eager"), ("compile", "torch.compile")):
            if peer in peers:
                cases[f"{name}, {float_format.title}"] = functools.partial(self._load_pytorch, peer, float_format)
        if "onnxruntime" in peers and manifest.uses_engine:
            cases[f"ONNX Runtime, {title}"] = self._load_onnxruntime
        stream = torch.cuda.Stream() if self.uses_torch_cuda else None
        with torch.cuda.stream(stream), torch.no_grad():
            for name, open_case in cases.items():
                log.debug("%s: timing %s", self.bundle.path, name)
                try:
                    with open_case() as (call, inputs):
                        latencies = timing.measure_latencies(call, inputs, seconds, stream and stream.cuda_stream)
                except Exception as error:
                    if name == f"{title} {kind}":
                        raise
                    notes.append(
                        f"{name} is left out. {error if isinstance(error, InputError) else summarize_exception(error)}"
                    )
                    continue
                timings.append(Timing.from_milliseconds(name, latencies))
        if not self._runs_bundle:
            notes.append(
                f"No engine ran, since {self._simulation_reason}. These CPU latencies do not predict "
                "the engine's latency."
            )
        elif manifest.recipe.is_quantized:
            notes.append(compare_with_baseline(timings, manifest.recipe, kind))
            if manifest.recipe.activations and manifest.uses_engine:
                notes.append(self._describe_quantized_layers(manifest.lowest_precision))
        shapes = format_shapes({name: array.shape for name, array in self._feeds[0].items()})
        device = str(machine.get_local_gpu()) if self._uses_gpu else describe_cpu() if self._runs_bundle else "CPU"
        return Latency(device=device, shapes=shapes, timings=timings, notes=notes)

    @functools.cached_property
    def _feeds(self) -> list[Feed]:
        manifest = self.bundle.manifest
        case = next(case for case in manifest.cases if case.role == self.shape)
        feed = read_batch(self.bundle.path, manifest.inputs, case).build_feed()
        copy_count = timing.count_input_copies(sum(array.nbytes for array in feed.values()), MAX_CUDA_GRAPHS)
        return [{name: array.copy() for name, array in feed.items()} for _ in range(copy_count)]

    def _create_tensors(self, dtype: torch.dtype | None = None) -> list[list[torch.Tensor]]:
        device = "cuda" if self.uses_torch_cuda else "cpu"
        input_sets = [[torch.from_numpy(array).to(device) for array in feed.values()] for feed in self._feeds]
        return [[x.to(dtype) if dtype and x.is_floating_point() else x for x in tensors] for tensors in input_sets]

    @contextlib.contextmanager
    def _load_bundle(self, bundle: Bundle) -> Iterator[Any]:
        """A session is timed with NumPy arrays, which it accepts without conversion."""
        input_sets = (
            self._create_tensors() if bundle.manifest.uses_engine else [list(feed.values()) for feed in self._feeds]
        )
        with LoadedBundle(bundle, self._runner_type(bundle)) as loaded:
            yield (lambda tensors: loaded(*tensors)), input_sets

    @contextlib.contextmanager
    def _load_pytorch(self, peer: str, float_format: FloatFormat) -> Iterator[Any]:
        source = self.open_model()
        if not isinstance(source, ModuleSource):
            raise InputError("The source is not a PyTorch model.")
        adapter, dtype = source.adapter, getattr(torch, np.dtype(float_format.dtype).name)
        # Copy first, because `to` would modify weights shared with the caller's module.
        module = copy.deepcopy(adapter.wrapped).to("cuda", dtype) if self.uses_torch_cuda else adapter.wrapped
        function = adapter.get_function(module)
        call = torch.compile(function, dynamic=False) if peer == "compile" else function
        try:
            yield (
                (lambda arguments: call(*arguments[0], **arguments[1])),
                [adapter.build_arguments(tensors) for tensors in self._create_tensors(dtype)],
            )
        finally:
            if peer == "compile":
                torch.compiler.reset()  # Otherwise many bundles would exceed the recompilation limit.

    @contextlib.contextmanager
    def _load_onnxruntime(self) -> Iterator[Any]:
        stream = torch.cuda.current_stream().cuda_stream if self.uses_torch_cuda else 0
        self.bundle.load_model()  # Validates that the weight files are inside the bundle.
        session = create_session(self.bundle.path / MODEL, cuda=self.uses_torch_cuda, stream=stream)
        device, input_sets, bindings = "cuda" if self.uses_torch_cuda else "cpu", self._create_tensors(), []
        for tensors in input_sets:
            bindings.append(binding := session.io_binding())
            for spec, x in zip(self.bundle.manifest.inputs, tensors, strict=True):
                binding.bind_input(spec.name, device, 0, np.dtype(spec.dtype).type, tuple(x.shape), x.data_ptr())

        def call(binding: Any) -> None:
            for spec in self.bundle.manifest.outputs:
                binding.bind_output(spec.name, device)
            session.run_with_iobinding(binding)
            binding.clear_binding_outputs()

        yield call, bindings

    def _describe_quantized_layers(self, number_format: str) -> str:
        layers, title = find_weighted_layers(self.bundle.load_model().graph).items(), number_format.upper()
        labels = {
            edit.get_name(node): edit.get_node_label(node) for node, layer in layers if layer.precision == number_format
        }
        with EngineRunner(self.bundle) as runner:
            statuses = check_node_precisions(number_format, runner.get_layer_information(), labels)
        note = (
            f"The engine runs {sum(map(bool, statuses.values()))} of the graph's {len(labels)} {title} layers "
            f"in {title}."
        )
        for status, heading in ((False, "In floating point"), (None, "Not found in the engine's listing")):
            if names := [labels[name] for name in statuses if statuses[name] is status]:
                note += f" {heading}: {', '.join(names)}."
        return note


def _find_baseline_sibling(bundle: Bundle) -> Bundle | None:
    """Return the same model's FP16 bundle, or its FP32 bundle if the backend has no FP16."""
    manifest, baseline = bundle.manifest, BACKENDS[bundle.manifest.backend].default_float_format.name
    path = bundle.path.resolve().with_name(baseline)
    if manifest.precision == baseline or not (path / MANIFEST).is_file():
        return None
    sibling = read_manifest(path)
    is_same_model = all(
        getattr(manifest, name) == getattr(sibling, name) for name in ("source", "params", "inputs", "backend")
    )
    return Bundle.open(path) if is_same_model and sibling.precision == baseline else None


def compare_with_baseline(timings: Sequence[Timing], recipe: Recipe, kind: str = "engine") -> str:
    medians, title, baseline = {item.name: item.median_ms for item in timings}, recipe.title, recipe.float_format.title
    if f"{baseline} {kind}" not in medians:
        return f"To time {title} beside {baseline}, deploy with --precision {recipe.float_format.name},{recipe.name}."
    speedup = medians[f"{baseline} {kind}"] / medians[f"{title} {kind}"]
    if speedup < _MIN_SPEEDUP:
        return (
            f"{title} is not faster than {baseline} here: it runs at {speedup:.2f} times its speed. "
            f"Use the {baseline} bundle."
        )
    return f"{title} runs at {speedup:.2f} times the speed of {baseline}."
