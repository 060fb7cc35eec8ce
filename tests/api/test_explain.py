import json
import pathlib
import shlex

import numpy as np
import pytest
import torch
from support import (
    CatastrophicCancellation,
    FunctionModule,
    create_seeded,
    create_stack_with,
    deploy_expecting_failure,
    deploy_to_bundle,
    find_first_node,
    inject_fault,
    run_cli,
    sample_normal,
)
from torch import nn

import actforge
from actforge.graphs import edit

DATA = sample_normal(256, 32)


def get_top_finding(bundle):
    (explanation,) = actforge.explain(bundle)
    return explanation.findings[0]


@pytest.mark.parametrize(
    "lowering", [{}, pytest.param({"lowering": "plugin", "plugin_fallback": True}, marks=pytest.mark.slow)]
)
def test_faulty_layer_is_identified_and_downstream_layers_only_inherit_error(lowering):
    bundle = deploy_expecting_failure(
        create_stack_with(CatastrophicCancellation()), DATA, pin={"bad": "fp16"}, **lowering
    )
    process = run_cli("explain", bundle.path, "--json")
    (report,) = json.loads(process.out)
    modules = {item["module"]: item for item in report["modules"]}
    assert (process.code, report["modules"][0]["module"]) == (0, "bad")
    assert set(modules) == {"0", "1", "2", "bad", "tail.0", "tail.1", "tail.2"}
    assert modules["bad"]["share"] > 0.99
    assert modules["bad"]["inherited"] < 0.002 < 0.5 < modules["bad"]["added"]
    assert modules["tail.0"]["added"] < 0.002 < 0.5 < modules["tail.0"]["inherited"]
    assert "bad adds the most error" in run_cli("explain", bundle.path).out


def test_repaired_layer_is_reported_with_its_action():
    bundle = deploy_to_bundle(create_stack_with(CatastrophicCancellation()), DATA)
    (explanation,) = actforge.explain(bundle)
    assert explanation.repairs[0].module == "bad"
    assert "Without its repair, bad would have used" in explanation.summary[1]
    assert "kept in FP32" in next(x for x in explanation.findings if x.trace.module == "bad").actions[0]


def test_overflow_is_attributed_to_its_producer_and_the_suggested_pin_fixes_it():
    model, eval_data = create_stack_with(FunctionModule(lambda x: x.exp().sqrt().sqrt()), "it's"), DATA[:64].copy()
    eval_data[40] *= 40
    bundle = deploy_expecting_failure(model, DATA, eval_data=eval_data)
    finding = get_top_finding(bundle)
    assert (finding.trace.module, finding.trace.limit) == ("it's", 65504)
    assert finding.trace.peak > 65504
    pins = shlex.split(finding.advice.partition("in FP32:")[2])[1::2]
    assert deploy_to_bundle(model, DATA, eval_data=eval_data, pin=dict(pin.split("=") for pin in pins)).passed


def test_harmless_overflow_is_not_the_top_finding():
    model = create_stack_with(CatastrophicCancellation())
    model[1] = FunctionModule(lambda x: x * (1e5 * x * x + 1e5).tanh())
    assert get_top_finding(deploy_expecting_failure(model, DATA, pin={"*": "fp16"})).trace.module == "bad"


def test_clipped_int8_inputs_are_reported():
    eval_data = DATA[:64] * np.where(np.arange(32) == 5, 60, 1).astype(np.float32)
    finding = get_top_finding(
        deploy_expecting_failure(create_stack_with(nn.Identity()), DATA, "int8", eval_data=eval_data)
    )
    assert (finding.trace.module, finding.trace.precision) == ("0", "int8")
    assert finding.trace.peak > 5 * finding.trace.limit
    assert 0.01 < finding.trace.clipped < 0.04
    assert "--data" in finding.advice


def test_error_fractions_are_proportional_and_the_total_matches_the_verdict():
    def forward(x, a, b):
        return 3 * a(x) + b(x.flip(1))

    bundle = deploy_to_bundle(
        create_seeded(lambda: FunctionModule(forward, nn.Linear(32, 32), nn.Linear(32, 32))), DATA, "int8"
    )
    modules = {item.module: item for item in bundle.manifest.trace.modules}
    assert modules["parts.0"].share / modules["parts.1"].share == pytest.approx(9, rel=0.35)
    error = next(check.value for check in bundle.manifest.verdict.checks if check.kind == "error")
    assert bundle.manifest.trace.modules[-1].total == pytest.approx(error, rel=0.4)


def test_indices_are_traced_through_their_scores():
    model = FunctionModule(lambda x, inner: inner(x).topk(2).indices, create_stack_with(CatastrophicCancellation()))
    assert get_top_finding(deploy_expecting_failure(model, DATA, pin={"*bad": "fp16"})).trace.module == "parts.0.bad"


MISMATCHED_EXPORT_SCRIPT = """
import torch
from torch import nn

class Unlike(nn.Module):
    def forward(self, x):
        return x.sigmoid() if torch.compiler.is_exporting() else x.tanh()

def make():
    first = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)]
    first[1].running_var.fill_(3)
    block = nn.Sequential(nn.Conv2d(4, 4, 1), Unlike())
    return nn.Sequential(*first, block, nn.Conv2d(4, 2, 1)), torch.randn(2, 3, 6, 6)
"""


@pytest.mark.parametrize(
    "precision", ["fp32", pytest.param("fp16", marks=pytest.mark.slow), pytest.param("int8", marks=pytest.mark.slow)]
)
def test_module_whose_export_differs_from_eager_is_identified(precision):
    pathlib.Path("net.py").write_text(MISMATCHED_EXPORT_SCRIPT)
    np.save("x.npy", sample_normal(64, 3, 6, 6))
    process = run_cli("deploy", "net.py:make", "--precision", precision, "--data", "x.npy", "--out", "out")
    assert (process.code, "actforge explain out" in process.out) == (1, True)
    assert "That starts in 3.1." in run_cli("explain", "out").out
    assert "That starts in 3.1." in pathlib.Path("out", precision, "report.html").read_text()


def test_incorrect_graph_is_traced_when_the_source_model_is_provided():
    model = create_stack_with(nn.Hardsigmoid())
    bundle = deploy_to_bundle(model, DATA, "fp32")
    assert actforge.explain(bundle)[0].summary == ["No tensor is rounded at FP32."]
    inject_fault(bundle, lambda graph: find_first_node(graph, "HardSigmoid").attributes.clear())
    assert run_cli("validate", bundle.path).code == 1
    assert "--source" in " ".join(actforge.explain(bundle)[0].summary)
    assert "That starts in bad." in actforge.explain(bundle, model, torch.ones(1, 32))[0].summary[1]


def test_explain_preserves_graph_and_verdict_and_finds_failed_bundles():
    model = create_stack_with(CatastrophicCancellation())
    deploy_to_bundle(model, DATA, out="out")
    before = deploy_expecting_failure(model, DATA, pin={"bad": "fp16"}, out="out").manifest
    assert [item.path for item in actforge.explain("out")] == ["out/fp16", "out/fp16.failed"]
    after = actforge.Bundle.open("out/fp16.failed").manifest
    assert (after.files, after.verdict) == (before.files, before.verdict)


def test_nodes_outside_any_module_get_unique_labels():
    weights = create_seeded(lambda: nn.Linear(32, 32)).weight.detach()
    bundle = deploy_to_bundle(FunctionModule(lambda x: (x @ weights).relu() @ weights.T), DATA)
    assert [item.module for item in bundle.manifest.trace.modules] == ["(MatMul)", "(Relu)", "(MatMul_1)"]
    assert {edit.get_module_path(node) for node in bundle.load_model().graph} == {""}
    assert not get_top_finding(bundle).advice
