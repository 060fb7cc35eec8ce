"""`replace_activation=`: the rules, the exact folds, the recovered accuracy, and the verdict against the original."""

import collections
import shlex

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    compute_relative_error,
    create_seeded,
    deploy_expecting_failure,
    deploy_to_bundle,
    get_op_types,
    parse_onnx_text,
    run_cli,
    sample_normal,
    simulate_graph,
)
from torch import nn

import actforge
from actforge.api.backends.registry import open_driver
from actforge.api.pipeline.finishing import BuildRequest
from actforge.api.pipeline.options import Options
from actforge.api.pipeline.stages import capture
from actforge.api.pipeline.stages.staging import stage_bundles
from actforge.exporters.calibration.interpreter import Interpreter
from actforge.exporters.data.samples import sample_stratified
from actforge.exporters.replacement.curve_fit import create_replacement_function
from actforge.exporters.replacement.layer_refit import ReplacingObserver
from actforge.graphs import cleanup
from actforge.graphs.replacement.rewrite import AffineTerms, replace_activations
from actforge.graphs.replacement.rules import ReplacementRule, parse_rules
from actforge.graphs.replacement.sites import find_sites


def create_mlp(activation=nn.SiLU):
    def create():
        module = nn.Sequential(nn.Linear(16, 48), activation(), nn.Linear(48, 48), activation(), nn.Linear(48, 8))
        module[0].weight.data *= 3
        module[2].weight.data *= 3
        return module

    return create_seeded(create)


def compute_bundle_error(bundle, module, x):
    with actforge.load(bundle) as model:
        return compute_relative_error(model(x), module(torch.from_numpy(x)).detach())


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("SiLU=hardswish", [("silu", "hardswish")]),
        ({"silu": "hardswish@a.*"}, [("silu", "hardswish", ("a.*",))]),
        ("silu=relu6@a,b, sigmoid=hardsigmoid", [("silu", "relu6", ("a", "b")), ("sigmoid", "hardsigmoid")]),
    ],
)
def test_rules_are_parsed_and_formatted(option, expected):
    rules = parse_rules(option)
    assert rules == [ReplacementRule(*item) for item in expected] == parse_rules(list(map(str, rules)))


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("silu", "OLD=NEW"),
        ("silu=hardswish,conv", "OLD=NEW"),
        ("silu=hardswsh", "hardswish"),
        ("silu=silu", "two different"),
        ("swiglu=reglu", "elementwise"),
        ("gelu=hardswish", "no gelu to replace.*silu"),
        ("silu=hardswish@2", "module with silu"),
    ],
)
def test_invalid_rule_is_rejected(option, message):
    with pytest.raises(actforge.InputError, match=message):
        deploy_to_bundle(create_mlp(), sample_normal(32, 16), replace_activation=option)


def test_replacement_needs_data():
    with pytest.raises(actforge.InputError, match="`replace_activation=` needs `data=`"):
        actforge.export(create_mlp(), torch.ones(2, 16), replace_activation="silu=hardswish")


def test_replacement_is_not_validated_on_too_few_samples():
    with pytest.raises(actforge.InputError, match="`replace_activation=` needs `max_samples=` of at least 16"):
        deploy_to_bundle(create_mlp(), sample_normal(32, 16), replace_activation="silu=hardswish", max_samples=2)


SILU = "s = Sigmoid(h) a = Mul(h, s)"
PRODUCERS = {
    "conv": (f"h = Conv(x, w1, b) {SILU}", 0),
    "norm": (f"c = Conv(x, w1) h = BatchNormalization(c, b, b, b, positive) {SILU}", 0),
    "shared": (f"h = Conv(x, w1) {SILU} unused = Neg(h)", 2),
    "residual": (f"c = Conv(x, w1) h = Add(c, x) {SILU}", 2),
}
CONSUMERS = {
    "pointwise": ("y = Conv(a, w1)", 0),
    "padded": ("y = Conv<pads=[1,1,1,1], group=4>(a, depthwise)", 1),
    "gated": ("m = GlobalAveragePool(a) e = Conv(m, w1) g = Tanh(e) p = Mul(a, g) y = Conv(p, w1)", 1),
    "squared": ("m = GlobalAveragePool(a) p = Mul(a, m) y = Conv(p, w1)", 2),
    "concat": ("p = MaxPool<kernel_shape=[1,1]>(a) j = Concat<axis=1>(x, p) y = Conv(j, wide)", 0),
    "output": ("y = Add(a, x)", 2),
}


def assert_fold_is_exact(text, constants, x, seed):
    """Return the number of nodes that the rewrite adds to the one of the new activation."""
    model, rules, generator = (
        parse_onnx_text(text, constants=constants),
        parse_rules("silu=hardswish"),
        np.random.default_rng(seed),
    )
    for index, node in enumerate(model.graph):
        node.name = str(index)
    (site,) = find_sites(model.graph, rules)
    terms = AffineTerms(*generator.uniform(0.5, 1.5, (4, site.channel_count)).astype(np.float32))
    expected = Interpreter(model).run({"x": x}, ReplacingObserver({site: create_replacement_function(site, terms)}))[0]
    replaced = replace_activations(model, rules, {site.output.name: terms}, {})
    np.testing.assert_allclose(simulate_graph(replaced, x=x), expected, rtol=1e-4, atol=1e-3)
    cleanup.finalize_graph(model)
    return len(replaced.graph) - len(model.graph) + 1


@settings(max_examples=24)
@given(st.sampled_from(list(PRODUCERS)), st.sampled_from(list(CONSUMERS)), st.integers(0, 9))
def test_terms_fold_exactly_around_convolutions(producer, consumer, seed):
    (before, nodes_before), (after, nodes_after) = PRODUCERS[producer], CONSUMERS[consumer]
    shapes = {"w1": (4, 4, 1, 1), "wide": (4, 8, 1, 1), "depthwise": (4, 1, 3, 3), "b": (4,)}
    constants = {name: sample_normal(*shape, seed=seed) for name, shape in shapes.items()}
    text = f"g (float[N,4,3,3] x) => (float[N,4,3,3] y) {{ {before} {after} }}"
    added_count = assert_fold_is_exact(
        text, constants | {"positive": np.ones(4, np.float32)}, sample_normal(2, 4, 3, 3), seed
    )
    assert added_count == nodes_before + nodes_after


@pytest.mark.parametrize(
    ("body", "added_count"),
    [
        (f"m = MatMul(x, w) h = Add(m, b) {SILU} n = MatMul(a, w) y = Add(n, b)", 0),
        (f"h = MatMul(x, w) {SILU} y = MatMul(a, w)", 2),
        (f"h = LayerNormalization(x, b, b) {SILU} y = Gemm<transB=1>(a, w)", 0),
        (f"p = Gemm(x, wide) u, h = Split<axis=1, num_outputs=2>(p) {SILU} g = Mul(a, u) y = MatMul(g, w)", 1),
        (f"p = Gemm(x, wide) h = Slice(p, last4, end, one) {SILU} y = Gemm(a, w, b)", 0),
        (f"p = Gemm(x, wide) h = Slice(p, one, end, one, two) {SILU} y = Gemm(a, w, b)", 0),
    ],
)
def test_terms_fold_exactly_around_linear_layers(body, added_count):
    constants = {"w": sample_normal(4, 4), "wide": sample_normal(4, 8), "b": sample_normal(4, seed=1)}
    constants |= {"last4": [-4], "end": [8], "one": [1], "two": [2]}
    text = f"g (float[N,4] x) => (float[N,4] y) {{ {body} }}"
    assert assert_fold_is_exact(text, constants, sample_normal(3, 4, seed=2), 0) == added_count


def test_replacement_recovers_accuracy_adds_no_node_and_is_timed():
    module, x = create_mlp(), sample_normal(32, 16, seed=1)
    options = {"backend": "onnxruntime-cpu", "replace_activation": "silu=hardswish", "budget": 0.1}
    bundle = deploy_to_bundle(module, sample_normal(512, 16), "fp32", **options)
    plain_error = compute_relative_error(
        *(m(torch.from_numpy(x)).detach().numpy() for m in (create_mlp(nn.Hardswish), module))
    )
    assert bundle.passed and compute_bundle_error(bundle, module, x) < 2 * plain_error / 3
    assert collections.Counter(get_op_types(bundle)) == {"Gemm": 3, "HardSwish": 2}
    manifest = bundle.manifest
    assert [(item.module, item.old, item.new) for item in manifest.replacement.activations] == [
        (name, "silu", "hardswish") for name in "13"
    ]
    assert manifest.original_latency.is_measured and [item.name for item in manifest.activations] == ["hardswish"] * 2
    assert "with the original activations at FP32" in run_cli("validate", bundle.path).out
    assert (bundle.path / "report.html").read_text().count('<polyline class="mobile"') == 2
    # New samples are compared with the original model, and inputs beyond the fitted range are rejected.
    checked = actforge.validate(bundle.path, eval_data=x).bundle.manifest.later_evaluation
    assert next(check.value for check in checked.checks if check.kind == "error") > 1e-3
    with actforge.load(bundle) as model, pytest.raises(actforge.InputError):
        model(1000 * x)


@pytest.mark.slow
def test_failed_replacement_names_its_costliest_module_and_offers_a_set_that_passes():
    module, data = create_mlp(), sample_normal(512, 16)
    module[2].weight.data *= 0.02  # The second activation then sees only its nearly linear part.
    manifest = deploy_expecting_failure(module, data, "fp16", replace_activation="silu=hardswish", budget=0.01).manifest
    assert manifest.shortfall_kind == "replacement"
    assert max(manifest.replacement.activations, key=lambda item: item.share).module == "1"
    assert manifest.replacement.passing_rules == ["silu=hardswish@3"]
    assert shlex.quote("silu=hardswish@3") in manifest.shortfall
    assert {layer.precision for layer in manifest.layers} == {"fp16"}
    bundle = deploy_to_bundle(
        module, data, replace_activation=manifest.replacement.passing_rules, budget=0.01, out="subset"
    )
    assert bundle.passed and {"Sigmoid", "HardSwish"} <= set(get_op_types(bundle))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "backend"),
    [*((name, "tensorrt") for name in ("fp16", "bf16", "int8", "fp8", "int4", "auto")), ("int8", "onnxruntime-cpu")],
)
def test_gate_is_replaced_at_each_precision(precision, backend):
    options = {"precision": precision, "backend": backend, "hidden": 64, "budget": 0.3}
    bundle = actforge.deploy("swiglu", replace_activation="silu=hardswish", **options).bundle
    assert bundle.passed and "Sigmoid" not in get_op_types(bundle) and bundle.manifest.original_latency


@pytest.mark.slow
@pytest.mark.parametrize(
    ("activation", "rule"),
    [
        (lambda: nn.PReLU(init=0.05), "prelu=relu"),
        (nn.ReLU, "relu=relu6"),
        (nn.Mish, "mish=gelu"),
        (nn.Sigmoid, "sigmoid=hardsigmoid"),
    ],
)
def test_other_pairs_are_replaced(activation, rule):
    module, x = create_mlp(activation), sample_normal(32, 16, seed=1)
    options = {"backend": "onnxruntime-cpu", "replace_activation": rule, "budget": 0.4}
    bundle = deploy_to_bundle(module, sample_normal(512, 16), "fp32", **options)
    assert bundle.passed and compute_bundle_error(bundle, module, x) < 0.2
    assert len(get_op_types(bundle)) == 5


@pytest.mark.slow
def test_tied_layers_are_replaced_and_the_module_is_unchanged():
    layer = create_seeded(lambda: nn.Linear(16, 16))
    weights = layer.weight.data.mul_(3).clone()
    module = nn.Sequential(*[layer, nn.SiLU()] * 3, layer).eval()
    options = {"backend": "onnxruntime-cpu", "replace_activation": "silu=hardswish", "budget": 0.1}
    bundle = deploy_to_bundle(module, sample_normal(512, 16), "fp32", **options)
    assert torch.equal(layer.weight, weights) and bundle.manifest.calibration_samples
    assert compute_bundle_error(bundle, module, sample_normal(32, 16, seed=1)) < 0.1


@pytest.mark.slow
def test_exported_replacement_over_its_budget_fails_after_a_build_and_on_new_samples():
    data = sample_normal(128, 16)
    with pytest.raises(actforge.DeployError):
        actforge.export(create_mlp(), data[:2], data=data, replace_activation="silu=hardswish", out="out")
    for function in (actforge.build, actforge.validate, lambda path: actforge.validate(path, eval_data=data / 2)):
        with pytest.raises(actforge.DeployError, match="replaced activations exceed the budget"):
            function("out")


@pytest.mark.slow
def test_precisions_with_one_float_format_share_the_original_graph(tmp_path):
    data = sample_normal(64, 16)
    options = Options(data=data, precision="fp32,fp16,int8", replace_activation="silu=hardswish")
    model = capture.capture_model(capture.open_inputs(capture.load_source(create_mlp(), data[:2], options), options))
    with open_driver(options, None, "a100", False, None) as driver:
        requests = [BuildRequest(options.get_recipe(name), driver) for name in options.precisions]
        fp32, fp16, int8 = (item.original for item in stage_bundles(model, requests, tmp_path).bundles.values())
    assert fp16 is int8 and fp16.directory != fp32.directory
    assert {layer.precision for layer in fp16.layers} == {"fp16"}


@pytest.mark.parametrize(("offset", "add_count"), [(-1, 1), (6, 0)])
def test_shift_before_padded_convolution_gets_a_node_only_if_it_matters(offset, add_count):
    """HardSwish has no negative tail, and approximates SiLU's only with an output shift."""

    def create():
        module = nn.Sequential(nn.Conv2d(4, 8, 1), nn.SiLU(), nn.Conv2d(8, 8, 3, padding=1, groups=8))
        module[0].bias.data += offset
        return module

    options = {"replace_activation": "silu=hardswish", "precision": "fp32", "backend": "onnxruntime-cpu", "budget": 0.1}
    bundle = deploy_to_bundle(create_seeded(create), sample_normal(96, 4, 8, 8), **options)
    assert collections.Counter(get_op_types(bundle))["Add"] == add_count


def test_search_sample_that_exceeds_the_budget_joins_the_fit():
    """The other samples lie in a narrow range, so their fit extrapolates badly to this one."""
    module, data = nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 8)), sample_normal(1000, 8) / 4 - 2.5
    for layer in module[::2]:
        layer.weight.data, layer.bias.data = torch.eye(8), torch.zeros(8)
    data[sample_stratified(len(data), round(len(data) / 5))[0]] = -0.7
    options = {"backend": "onnxruntime-cpu", "replace_activation": "silu=hardswish", "budget": 0.1}
    evaluation = np.concatenate([sample_normal(255, 8, seed=1) / 4 - 2.5, np.full((1, 8), -0.71, np.float32)])
    assert deploy_to_bundle(module, data, "fp32", eval_data=evaluation, **options).passed
