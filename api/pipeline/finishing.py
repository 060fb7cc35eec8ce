"""Build, validate and trace staged bundles. `export`, `deploy` and a matrix's jobs share these steps."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from ...runtime.bundle.directory import Bundle
from ...runtime.bundle.manifest import Manifest, Precision
from ...runtime.engine.builder import EngineBuilder
from ...runtime.engine.gpus import Target
from ...runtime.errors import BuildError, RunError
from ...runtime.execution.onnx_runtime import CpuRunner, SimulationRunner
from ...runtime.formats import Recipe
from ..analysis.speed import FloatBaseline, check_estimated_speedup
from ..analysis.trace import ModelLoader, add_trace
from ..backends.base import BackendDriver, Validator

GraphKey = tuple[Precision, Target]


def create_graph_key(recipe: Recipe, target: Target) -> GraphKey:
    """Only a quantized graph depends on the GPU."""
    return recipe.name, target if recipe.is_quantized else replace(target, gpu_spec=Target().gpu_spec, other_archs=())


@dataclass(frozen=True, eq=False)
class BuildRequest:
    """A request for one bundle. Without a `driver`, the bundle is neither built nor validated."""

    recipe: Recipe
    driver: BackendDriver | None = None
    planner: EngineBuilder | None = None
    """Used without a `driver`, to confirm that the selection of `auto` is faster than its baseline."""
    default_target: Target = field(default_factory=Target)
    """Used without a `driver`: the GPU and the builder that the graph targets."""

    def __post_init__(self) -> None:
        self.target  # noqa: B018 - Raises early if the GPU does not support the precision.

    @property
    def precision(self) -> Precision:
        return self.recipe.name

    @property
    def target(self) -> Target:
        return self.driver.get_target(self.recipe) if self.driver else self.default_target

    @property
    def graph_key(self) -> GraphKey:
        """Requests with the same key share a graph."""
        return create_graph_key(self.recipe, self.target)


@dataclass
class BuildResult:
    request: BuildRequest
    bundle: Bundle
    error: str | None = None
    """The error message, if the build or the validation run raised."""


class StagedBundle(NamedTuple):
    bundle: Bundle
    baseline: FloatBaseline | None
    original: FloatBaseline | None
    """If activations are replaced: the float graph with the original ones."""


@dataclass(frozen=True)
class StagedExport:
    directory: Path
    bundles: dict[GraphKey, StagedBundle]
    validator: Validator


def finish_bundles(export: StagedExport, requests: Sequence[BuildRequest], model: ModelLoader) -> Iterator[BuildResult]:
    """Yield each request's bundle, in its own subdirectory of `export.directory`."""
    scratch_directory, validator, evaluate = export.directory, export.validator, export.validator.evaluate
    simulated_manifests: dict[GraphKey, Manifest] = {}
    for index, request in enumerate(requests):
        (bundle, baseline, original), driver = export.bundles[request.graph_key], request.driver
        if any(later_request.graph_key == request.graph_key for later_request in requests[index + 1 :]):
            bundle = Bundle(
                shutil.copytree(bundle.path, scratch_directory / str(index)), bundle.manifest.model_copy(deep=True)
            )
        has_fallback = request.recipe.policy.has_float_fallback
        try:
            if baseline and has_fallback:
                select_candidate(bundle, baseline, request, validator, model)
            elif driver and (validated := simulated_manifests.get(request.graph_key)) and driver.simulates:
                driver.build_with_verdict(bundle, baseline, validated)
            elif driver:
                driver.build_and_validate(bundle, baseline, validator, model)
            if driver and original:
                bundle.update_manifest(original_latency=driver.compare_with_original(bundle, original))
            if driver is None:
                if evaluate:
                    runner_type = CpuRunner if request.target.backend == CpuRunner.name else SimulationRunner
                    with runner_type(bundle) as runner:
                        evaluate(bundle, runner)
                add_trace(bundle, model)
        except (BuildError, RunError) as error:
            yield BuildResult(request, bundle, str(error))
            continue
        if driver and driver.simulates and not evaluate and not has_fallback:
            simulated_manifests[request.graph_key] = bundle.manifest
        bundle.save()
        yield BuildResult(request, bundle)


def select_candidate(
    bundle: Bundle, baseline: FloatBaseline, request: BuildRequest, validator: Validator, model: ModelLoader
) -> None:
    """Keep the quantized graph of `bundle` if it builds, passes and is faster. Otherwise replace it with `baseline`."""
    if request.driver:
        rejection = request.driver.evaluate_candidate(bundle, baseline, validator, model)
    else:
        rejection = request.planner and check_estimated_speedup(bundle, baseline, request.planner)
    if rejection:
        baseline.replace_graph(bundle, rejection)
        if request.driver:
            request.driver.build_and_validate(bundle, None, validator, model)
