"""The result type of the API functions, and the exception for a failed bundle."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...runtime.bundle.directory import Bundle
from ...runtime.errors import ActforgeError, InputError
from ...runtime.report import speed
from ...runtime.report.graph_faults import describe_graph_fault


@dataclass
class Result:
    """The bundles of one call. A result with a single bundle can be used as that bundle's path."""

    bundles: list[Bundle] = field(default_factory=list)
    engines: list[Path] = field(default_factory=list)
    """Engines built from standalone ONNX files."""
    errors: list[str] = field(default_factory=list)
    """The error messages of failed builds and jobs."""
    skipped: list[Path] = field(default_factory=list)
    """The paths of the `bundles` that a matrix skipped as up to date."""
    pages: list[Path] = field(default_factory=list)
    """An index page, or a matrix's summaries."""

    @property
    def bundle(self) -> Bundle:
        if len(self.bundles) != 1:
            raise InputError(f"This result has {len(self.bundles)} bundles. Pick one of `result.bundles`.")
        return self.bundles[0]

    def __fspath__(self) -> str:
        return str(self.bundle.path)

    @property
    def passed(self) -> bool:
        """Whether every bundle has passed. A smoke test or a missing verdict is not a pass."""
        return not self.errors and bool(self.bundles) and all(bundle.passed for bundle in self.bundles)

    @property
    def failures(self) -> list[str]:
        return self.errors + [
            f"{bundle.path}: {failure}" for bundle in self.bundles for failure in bundle.manifest.failures
        ]

    def raise_on_failure(self) -> Result:
        if self.failures:
            raise DeployError(self)
        return self

    def to_json(self) -> dict[str, Any]:
        manifest_fields = {
            "source",
            "precision",
            "backend",
            "session_profile",
            "samples",
            "engine",
            "verdict",
            "shortfall",
            "choice",
        }
        bundles = [
            {
                "path": str(bundle.path),
                "share": bundle.manifest.low_precision_fraction,
                "speed": speed.get_latency_fields(bundle.manifest),
            }
            | json.loads(bundle.manifest.model_dump_json(include=manifest_fields))
            for bundle in self.bundles
        ]
        return {
            "passed": self.passed,
            "failures": self.failures,
            "bundles": bundles,
            "engines": list(map(str, self.engines)),
            "skipped": list(map(str, self.skipped)),
            "pages": list(map(str, self.pages)),
        }


class DeployError(ActforgeError):
    """A bundle exceeded its budget, or its engine failed to build. `result` contains every bundle of the call."""

    def __init__(self, result: Result) -> None:
        causes = dict.fromkeys(describe_graph_fault(bundle.manifest) for bundle in result.bundles)
        super().__init__("\n".join([*result.failures, *filter(None, causes)]))
        self.result = result


Target = str | os.PathLike[str] | Result
