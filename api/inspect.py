"""`inspect`: list a model's activations and the operators that TensorRT does not support."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from ..graphs import rules
from ..graphs.catalog import CATALOG
from ..runtime.bundle import onnx_io
from ..runtime.bundle.directory import MODEL
from ..runtime.bundle.manifest import Activation
from ..runtime.engine.builder import EngineBuilder
from ..runtime.errors import UnavailableError
from ..runtime.progress import log
from ..runtime.shape_rules import narrow_profile
from .pipeline.options import OptionKeywords, Options


class InspectedActivation(Activation):
    activation: str | None = None
    """The elementwise entry that `replace_activation=` would name: this one, or the one inside this FFN or gate."""
    mobile: str | None = None
    """The mobile counterpart of `activation`, if it has one."""
    replacement: str | None = None
    """The value of `replace_activation=` that applies `mobile`."""


@dataclass
class Inspection:
    source: str
    activations: list[InspectedActivation]
    refusals: list[str]
    """An error message, with its location, for each construct that TensorRT would reject."""
    parser: str | None
    """The name and version of the TensorRT that parsed the model, or None if none is installed."""


def _add_mobile_counterpart(item: Activation) -> InspectedActivation:
    entry = CATALOG[CATALOG[item.name].get_activation_name(item.params)]
    return InspectedActivation(
        **item.model_dump(),
        activation=entry.name if entry.elementwise else None,
        mobile=entry.mobile,
        replacement=entry.mobile and f"{entry.name}={entry.mobile}",
    )


def inspect(source: Any, example_inputs: Any = None, **options: Unpack[OptionKeywords]) -> Inspection:
    """List a model's activations and FFNs with their mobile counterparts, and what TensorRT would reject."""
    from .analysis import buildable
    from .pipeline.stages import capture

    parsed_options = Options.from_mapping(options)
    loaded_source = capture.load_source(source, example_inputs, parsed_options)
    shape_rules = [*loaded_source.shape_rules, *parsed_options.rules]
    profile = narrow_profile(loaded_source.create_profile(parsed_options.shapes), shape_rules)
    model, activations = capture.capture_fp32_graph(loaded_source, profile, shape_rules)
    inspection = Inspection(
        loaded_source.name, list(map(_add_mobile_counterpart, activations)), rules.find_violations(model), None
    )
    try:
        with EngineBuilder(allow_cross_build=True) as builder, tempfile.TemporaryDirectory() as directory:
            build_errors = buildable.find_build_errors(model, profile, builder)
            onnx_io.save_model(model, Path(directory, MODEL))
            inspection.refusals += build_errors or builder.get_parser_errors(Path(directory, MODEL))
            inspection.parser = f"{builder.title} {builder.version}"
    except UnavailableError as error:
        log.info("Skipped the TensorRT parser check. %s", error)
    return inspection
