"""Validation fails on injected faults and passes on rounding noise."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    FunctionModule,
    create_seeded,
    deploy_to_bundle,
    find_first_node,
    inject_fault,
    parse_onnx_text,
    run_cli,
    sample_normal,
    simulate_graph,
)
from torch import nn

import actforge
from actforge.graphs import edit
from actforge.runtime.bundle.cases import Batch, ExpectedOutput
from actforge.runtime.bundle.manifest import Budget, OutputSpec
from actforge.runtime.validation.comparator import Comparator


def inject_wrong_slope(graph):
    find_first_node(graph, "HardSigmoid").attributes["alpha"] = ir.AttrFloat32("alpha", 0.2)


def swap_split_outputs(graph):
    gate, value = find_first_node(graph, "Split").outputs
    for uses, other in [(tuple(gate.uses()), value), (tuple(value.uses()), gate)]:
        for node, index in uses:
            node.replace_input_with(index, other)


def remove_clip_max(graph):
    find_first_node(graph, "Clip").resize_inputs(2)


def inject_intermediate_overflow(graph):
    product = edit.append_node(find_first_node(graph, "Tanh").outputs[0], "Mul", np.float16(1024))
    for op_type, factor in (("Mul", 1024), ("Div", 1024), ("Div", 1024)):
        product = edit.append_node(product, op_type, np.float16(factor))


def clamp_large_values(graph):
    edit.append_node(find_first_node(graph, "Relu").outputs[0], "Min", np.float16(30000))


def replace_tanh_with_erf(graph):
    find_first_node(graph, "Gelu").attributes["approximate"] = ir.AttrString("approximate", "none")


@pytest.mark.parametrize(
    ("name", "precision", "fault"),
    [
        *[("hardsigmoid", precision, inject_wrong_slope) for precision in ("fp32", "fp16", "bf16", "int8")],
        *[("silu_and_mul", precision, swap_split_outputs) for precision in ("fp32", "fp16", "int8")],
        *[("relu6", precision, remove_clip_max) for precision in ("fp32", "fp16")],
        ("tanh", "fp16", inject_intermediate_overflow),
        ("relu", "fp16", clamp_large_values),
        ("gelu_tanh", "fp16", replace_tanh_with_erf),
    ],
)
def test_injected_fault_fails_validation(name, precision, fault):
    bundle = actforge.export(name, hidden=64, precision=precision).bundle
    assert run_cli("validate", bundle.path, "--require", "simulation").code == 0
    inject_fault(bundle, fault)
    result = run_cli("validate", bundle.path, "--require", "simulation")
    assert result.code == 1
    assert "failed" in result.out
    with pytest.raises(actforge.InputError, match="failed its verdict"):
        actforge.load(bundle)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_validation_exercises_the_clip_maximum_after_a_linear_layer(precision):
    module = create_seeded(lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU6()))
    bundle = deploy_to_bundle(module, sample_normal(32, 8), precision)
    inject_fault(bundle, remove_clip_max)
    with pytest.raises(actforge.DeployError):
        actforge.validate(bundle, require="simulation")


def test_fault_only_at_the_max_shape_fails():
    def scale_output_at_32_rows(graph):
        op = edit.Tape(graph[-1], after=True)
        row_count = op.Cast(op.Shape(graph.inputs[0], end=1, dtype=ir.DataType.INT64), to=edit.FLOAT)
        factor = op.Max(op.Sub(row_count, 30.0), 1.0)
        for node in op.nodes:
            node.outputs[0].shape = None
        edit.replace_uses(graph.outputs[0], product := op.Mul(graph.outputs[0], factor), exclude=[product.producer()])

    bundle = deploy_to_bundle(nn.Tanh(), sample_normal(64, 4), "fp32")
    inject_fault(bundle, scale_output_at_32_rows)
    with pytest.raises(actforge.DeployError, match=r"worst sample's error is 1, .*largest shape"):
        actforge.validate(bundle, require="simulation")


def test_simulation_rounds_between_nodes():
    model = parse_onnx_text("g (float16[N] x) => (float16[N] y) { square = Mul(x, x)  y = Sqrt(square) }")
    assert simulate_graph(model, x=np.float16([300, 3])).tolist() == [np.inf, 3]


def test_simulation_lowers_log_softmax_like_tensorrt():
    model = parse_onnx_text("g (float16[N] x) => (float16[N] y) { y = LogSoftmax(x) }")
    assert simulate_graph(model, x=np.float16([0, -20])).tolist() == [0, -np.inf]


@given(st.lists(st.sampled_from(["Add", "Sub", "Mul", "Div"]), min_size=1, max_size=5), st.integers(-12, 12))
def test_simulation_matches_numpy_in_fp16(steps, exponent):
    body = " ".join(f"v{index + 1} = {step}(v{index}, w)" for index, step in enumerate(steps))
    model = parse_onnx_text(f"g (float16[N] v0, float16[N] w) => (float16[N] v{len(steps)}) {{ {body} }}")
    x = expected = (sample_normal(99) * 2.0**exponent).astype(np.float16)
    w = (sample_normal(99, seed=1) * 30).astype(np.float16)
    with np.errstate(all="ignore"):
        for step in steps:
            expected = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}[step](expected, w)
    np.testing.assert_array_equal(simulate_graph(model, v0=x, w=w), expected)


def is_within_budget(actual, expected, budget=None, kind="values"):
    actual, expected = (item if isinstance(item, list) else [item] for item in (actual, expected))
    comparator = Comparator(
        [OutputSpec(name=str(i), kind=kind) for i in range(len(actual))], budget or Budget(error=0.01)
    )
    comparator.add(Batch("data", {"x": expected[0]}, [ExpectedOutput(y, y.shape) for y in expected]), actual, "batch")
    return not comparator.list_failures(comparator.compute_checks())


def test_rounding_noise_passes_and_gross_error_fails():
    y = sample_normal(50, 1000)
    assert is_within_budget(y.astype(np.float16), y)
    assert not is_within_budget(y * 1.02, y)
    assert not is_within_budget(y[:, :-1], y)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("budget", [Budget(error=0.1), Budget(error=0.1, kl=0.03)])
def test_single_non_finite_value_fails(value, budget):
    y = sample_normal(50, 100)
    actual = y.copy()
    actual[7, 7] = value
    assert not is_within_budget(actual, y, budget, "classes")


def test_large_output_does_not_mask_errors_in_a_small_output():
    large, small = 1e4 * sample_normal(20, 8), 1e-3 * sample_normal(20, 8)
    assert not is_within_budget([large, 0 * small], [large, small])


@pytest.mark.parametrize("budget", [0.01, 0.1])
@pytest.mark.parametrize(("shape", "axis"), [((20, 50, 6), 2), ((20, 84, 300), 1), ((20, 5), 1), ((1, 6), 1)])
def test_box_coordinates_do_not_mask_score_errors(shape, axis, budget):
    y = np.abs(sample_normal(*shape)) / 3
    np.moveaxis(y, axis, 0)[:4] *= 1000
    actual = y.copy()
    np.moveaxis(actual, axis, 0)[4] = 0
    assert is_within_budget(y.astype(np.float16), y, Budget(error=budget))
    assert not is_within_budget(actual, y, Budget(error=budget))


def test_randomly_small_slices_pass():
    logits = 10 * sample_normal(1000) + 0.5 * sample_normal(20, 1000, seed=1)
    assert is_within_budget(logits + 0.03 * sample_normal(20, 1000, seed=2), logits, kind="classes")
    features = sample_normal(200, 64) - np.linspace(0, 3, 64, dtype=np.float32)
    assert is_within_budget(np.maximum(features + 0.003 * sample_normal(200, 64, seed=1), 0), np.maximum(features, 0))


@pytest.mark.parametrize("budget", [Budget(error=0.1), Budget(error=0.1, kl=0.03)])
def test_one_outlier_sample_in_a_hundred_fails(budget):
    y = 1.5 * sample_normal(100, 100)
    actual = y.copy()
    actual[42] = 0.1 * y[42]
    assert not is_within_budget(actual, y, budget, "classes")


def test_single_logit_is_compared_by_value():
    module = FunctionModule(lambda x, head: {"logits": head(x)}, create_seeded(lambda: nn.Linear(16, 1)))
    bundle = deploy_to_bundle(module, sample_normal(64, 16), "int8")
    inject_fault(bundle, lambda graph: edit.append_node(graph.outputs[0], "Neg"))
    with pytest.raises(actforge.DeployError, match="relative error"):
        actforge.validate(bundle, require="simulation")


@pytest.mark.parametrize("select", [lambda x: x.topk(3).indices, lambda x: tuple(x.topk(3)), lambda x: x.argmax(-1)])
def test_indices_may_differ_only_between_ties(select):
    data = np.tile(np.float32([0, 5, 5.0001, 1, 4, -3]), (16, 1))  # The top two values are equal in FP16.
    data[:, 0] = sample_normal(16)
    bundle = deploy_to_bundle(FunctionModule(lambda x: select(x * 2)), data)
    assert bundle.passed
    inject_fault(
        bundle,
        lambda graph: edit.append_node(find_first_node(graph, "Mul").outputs[0], "Mul", np.float16([1, 0, 0, 5, 1, 1])),
    )
    with pytest.raises(actforge.DeployError):
        actforge.validate(bundle, require="simulation")


def test_simulated_verdict_is_not_reported_as_an_engine_run(bundle):
    verdict = actforge.validate(bundle, require="simulation").bundle.manifest.verdict
    assert (verdict.runner, verdict.engine_sha256) == ("simulation", None)
    assert "engine not run" in run_cli("validate", bundle, "--require", "simulation").out


def test_fp16_without_data_is_only_a_smoke_test():
    result = actforge.deploy(create_seeded(lambda: nn.Linear(8, 8)), torch.randn(1, 8), precision="fp32,fp16")
    assert [bundle.manifest.verdict.status for bundle in result.bundles] == ["passed", "smoke test"]
    assert not result.passed


def test_evaluation_data_affects_only_the_verdict():
    module, data = create_seeded(lambda: nn.Linear(8, 8)), sample_normal(64, 8)
    in_range = deploy_to_bundle(module, data, "int8", eval_data=sample_normal(20, 8, seed=1), out="near")
    with pytest.raises(actforge.DeployError) as failure:
        deploy_to_bundle(module, data, "int8", eval_data=50 * sample_normal(20, 8, seed=1), out="far")
    assert failure.value.result.bundle.manifest.files["model.onnx"] == in_range.manifest.files["model.onnx"]
    assert in_range.manifest.verdict.samples == 20


def test_missing_object_in_a_mask_fails():
    mask = np.zeros((32, 64, 64), bool)
    mask[:, :6, :6] = True
    assert is_within_budget(mask, mask)
    assert not is_within_budget(np.zeros_like(mask), mask, Budget(error=0.1))


@pytest.mark.parametrize("threshold", [0, 0.6], ids=["dense", "thresholded"])
def test_low_variance_box_coordinates_do_not_mask_score_errors(threshold):
    y = 320 + 50 * sample_normal(32, 100, 5)
    y[..., 4] = np.maximum(np.random.default_rng(0).uniform(size=(32, 100)) - threshold, 0)
    assert not is_within_budget(y * np.float32([1, 1, 1, 1, 0]), y, Budget(error=0.1))


def test_slices_along_the_first_axis_are_checked():
    bundle = deploy_to_bundle(FunctionModule(lambda x: torch.stack([x * 600, x.sigmoid()])), sample_normal(64, 8))
    inject_fault(bundle, lambda graph: edit.append_node(find_first_node(graph, "Sigmoid").outputs[0], "Neg"))
    with pytest.raises(actforge.DeployError, match="worst slice"):
        actforge.validate(bundle, require="simulation")


def test_simulation_does_not_clear_a_failed_engine_verdict(bundle):
    opened = actforge.Bundle.open(bundle)
    failed = {"runner": "engine", "status": "failed", "failures": ["wrong at batch 1"]}
    opened.update_manifest(verdict=opened.manifest.verdict.model_copy(update=failed))
    opened.save()
    with pytest.raises(actforge.DeployError, match="wrong at batch 1"):
        actforge.validate(bundle, require="simulation")
