"""A failed FP32 verdict is reported as a fault in capture, and never as rounding."""

import pathlib
import re

import pytest
import torch
from support import FunctionModule, create_stack_with, deploy_expecting_failure, run_cli, sample_normal
from torch import nn

import actforge

DATA = sample_normal(64, 32)
ROUNDING_TERMS = re.compile(r"\bround(ed|ing)|accuracy|--pin", re.IGNORECASE)


def create_mismatched_model():
    return create_stack_with(FunctionModule(lambda x: x.sigmoid() if torch.compiler.is_exporting() else x.tanh()))


@pytest.mark.parametrize("backend", ["onnxruntime-cpu", pytest.param("tensorrt", marks=pytest.mark.slow)])
def test_every_description_of_a_failed_fp32_verdict_blames_capture(backend):
    with pytest.raises(actforge.DeployError) as exception_info:
        actforge.deploy(create_mismatched_model(), DATA[:2], data=DATA, precision="fp32", backend=backend, out="out")
    pages = [pathlib.Path("out/fp32", name).read_text() for name in ("report.html", "README.md")]
    for text in (str(exception_info.value), *pages, run_cli("explain", "out").out, run_cli("validate", "out").out):
        assert "This is a fault in capture:" in text
        assert not ROUNDING_TERMS.search(text)


@pytest.mark.gpu
@pytest.mark.slow
def test_capture_fault_is_not_blamed_on_the_gpu():
    bundle = deploy_expecting_failure(create_mismatched_model(), DATA, "fp32")
    assert bundle.manifest.verdict.runner == "engine"
    assert actforge.explain(bundle)[0].summary[0].startswith("This is a fault in capture:")


@pytest.mark.slow
def test_capture_fault_at_fp16_gets_no_advice_to_pin():
    (explanation,) = actforge.explain(deploy_expecting_failure(create_mismatched_model(), DATA))
    assert "fault in capture" in explanation.summary[0]
    assert explanation.findings and not any(finding.advice for finding in explanation.findings)


@pytest.mark.slow
def test_budget_below_fp32_resolution_is_not_blamed_on_capture():
    model = create_stack_with(nn.Sequential(FunctionModule(lambda x: x * 30), nn.GELU(), FunctionModule(torch.sin)))
    with pytest.raises(actforge.DeployError, match="fails only the stricter budget"):
        actforge.deploy(model, DATA[:2], data=DATA, precision="fp32", budget=1e-9)
