"""Serialize matrix outcomes as JUnit XML, for CI systems."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass
class Outcome:
    model: str
    gpu: str | None
    precision: str
    path: str
    status: Literal["passed", "smoke test", "failed", "error"]
    """`failed` means that the bundle exceeded its budget; `error` means that it has no verdict."""
    message: str
    up_to_date: bool
    seconds: float


def to_xml(outcomes: Sequence[Outcome]) -> str:
    statuses = [outcome.status for outcome in outcomes]
    status_by_attribute = {"failures": "failed", "errors": "error", "skipped": "smoke test"}
    totals = {key: str(statuses.count(status)) for key, status in status_by_attribute.items()}
    totals |= {"tests": str(len(outcomes)), "time": f"{sum(outcome.seconds for outcome in outcomes):.2f}"}
    root = ElementTree.Element("testsuites", totals)
    suite = ElementTree.SubElement(root, "testsuite", totals, name="actforge")
    for outcome in outcomes:
        name = " ".join(filter(None, (outcome.precision, outcome.gpu)))
        case = ElementTree.SubElement(
            suite, "testcase", classname=outcome.model, name=name, time=f"{outcome.seconds:.2f}"
        )
        message = _INVALID_XML_CHARACTERS.sub("?", outcome.message)
        if tag := {"failed": "failure", "error": "error", "smoke test": "skipped"}.get(outcome.status):
            ElementTree.SubElement(case, tag, message=message.partition("\n")[0]).text = message
        else:
            ElementTree.SubElement(case, "system-out").text = message + "; up to date" * outcome.up_to_date
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode", xml_declaration=True)
