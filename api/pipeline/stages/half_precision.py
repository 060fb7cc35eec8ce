"""Check that the FP32 reference represents a model whose own code computes in 16 bits."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path

from ....exporters.sources.base import ModuleSource
from ....exporters.sources.detector import DetectorSource
from ....runtime.bundle.cases import read_batch
from ....runtime.bundle.manifest import Budget, Case, HalfPrecision, Precision
from ....runtime.errors import InputError, summarize_exception
from ....runtime.formats import RECIPES
from ....runtime.progress import log
from ....runtime.report.formatting import format_list
from ....runtime.validation.comparator import Comparator
from .capture import CapturedModel, ExportInputs

_COMPARED_ROLES = ("smallest", "usual", "data", "odd", "example")
"""The batches that are one forward pass each, except the max shape: 16-bit arithmetic is slow on a CPU."""


def compare_with_fp32(model: CapturedModel, directory: Path, cases: Sequence[Case]) -> HalfPrecision | None:
    """Run the model as written on `cases`, and raise InputError if it is too far from their FP32 references."""
    inputs = model.inputs
    source = inputs.source.full_source if isinstance(inputs.source, DetectorSource) else inputs.source
    if not isinstance(source, ModuleSource) or not (locations := source.eager_runner.half_precision_locations):
        return None
    if source is not inputs.source:  # The cases hold a detector's candidates, which PyTorch does not return.
        return HalfPrecision(formats=list(locations))
    comparator = Comparator(model.outputs, _create_budget(inputs, locations))
    for case in (case for case in cases if case.role in _COMPARED_ROLES):
        batch = dataclasses.replace(read_batch(directory, inputs.profile, case), copies=1)
        try:
            outputs = source.eager_runner.run_as_written(batch.inputs)
        except Exception as error:
            log.warning(
                "%s does not run here with its own 16-bit types, so it is validated only as FP32 code. %s",
                source.name,
                summarize_exception(error),
            )
            return HalfPrecision(formats=list(locations))
        comparator.add(batch, outputs, case.title)
    checks = comparator.compute_checks()
    if failures := comparator.list_failures(checks):
        uses = format_list([f"{RECIPES[name].title}{location}" for name, location in locations.items()])
        raise InputError(
            f"The model uses {uses}. actforge deploys that code as FP32, but the model's results depend on those 16 "
            f"bits. As written, it differs from its FP32 form: {failures[0]}.\nRemove the cast or the autocast, or "
            "accept the difference with a larger `budget=`."
        )
    errors = (check.value for check in checks if check.kind == "error")
    return HalfPrecision(formats=list(locations), error=max(errors, default=0))


def _create_budget(inputs: ExportInputs, formats: Iterable[Precision]) -> Budget:
    """Return the default budget of the least precise of `formats`, unless every bundle has a larger one."""
    options = inputs.options
    bundle_errors = (
        options.create_budget(name, RECIPES[name].policy.has_float_fallback).error for name in options.precisions
    )
    error = max(min(bundle_errors), *(RECIPES[name].max_error for name in formats))
    return Budget(error=error, about_mean=inputs.dataset.origin != "example")
