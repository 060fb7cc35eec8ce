"""Migration of manifests from earlier formats. It happens in memory and changes no file."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from ..formats import RECIPES

Fields = dict[str, Any]
_ERROR_MARGIN = 1.5
"""An engine rounds at different points than the simulation, so a correct engine's error may be somewhat larger."""

_KINDS_IN_FORMAT_1 = {
    "relative error": "error",
    "worst sample's error": "worst_sample",
    "worst part's error": "worst_part",
    "KL divergence": "divergence",
    "worst sample's KL divergence": "worst_divergence",
    "share of values that differ": "mismatch",
    "worst sample's share": "worst_mismatch",
    "top-1 agreement": "agreement",
    "error on every FP16 value, over its bound": "sweep",
    "error on every INT8 code, over its bound": "sweep",
    "worst error in ULPs": "worst_ulps",
    "worst absolute error": "worst_absolute",
}


def _from_format_1(fields: Fields) -> None:
    """Derive the fields that format 1 stored only as free text."""
    files = {}
    for case in fields["cases"]:
        case["role"] = {"every_fp16": "every_value", "every_int8": "every_code"}.get(case["role"], case["role"])
        files |= {f"{case['role']} shape": case["file"], case["file"]: case["file"]}
    for output in fields["outputs"]:
        if output.get("kind") == "logits":
            output["kind"] = "classes"
    for decision in fields.get("decisions", ()):
        decision["modules"] = decision["module"].split(", ")
    for check in (fields.get("verdict") or {}).get("checks", ()):
        check["kind"] = _KINDS_IN_FORMAT_1.get(check["measure"], "metric")
        if match := re.fullmatch(r"(.*?)(?:, copy \d+)?, sample (\d+)", check.get("where", "")):
            check["case"], check["sample"] = files.get(match[1]), int(match[2])
    _migrate_format_1_budget(fields)
    if trace := fields.get("trace"):
        trace["case"] = files.get(trace["case"], "")
        for module in trace["modules"]:
            module["is_module"] = not module["module"].startswith("(")


def _migrate_format_1_budget(fields: Fields) -> None:
    """Format 1 stored a custom metric's limit in `error`. Move it, and derive `error` from the recorded errors."""
    budget, checks = fields["budget"], (fields.get("verdict") or {}).get("checks", ())
    budget["about_mean"] = fields["samples"] != "example"
    if budget.get("metric"):
        errors = [_ERROR_MARGIN * float(check["value"]) for check in checks if check["kind"] == "error"]
        budget["metric_limit"], budget["error"] = (
            budget["error"],
            max([RECIPES[fields["precision"]].max_error, *errors]),
        )


def _from_format_2(fields: Fields) -> None:
    fields["backend"] = "tensorrt"


def _keep_fields(fields: Fields) -> None:
    """The next format adds settings that an earlier release would ignore. Their defaults are the earlier behavior."""


_MIGRATIONS: dict[int, Callable[[Fields], None]] = {
    1: _from_format_1,
    2: _from_format_2,
    3: _keep_fields,
    4: _keep_fields,
}


def migrate_manifest(fields: Fields) -> None:
    while isinstance(version := fields.get("format_version"), int) and version in _MIGRATIONS:
        _MIGRATIONS[version](fields)
        fields["format_version"] += 1
