import functools

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from support import (
    compute_mac_fraction,
    compute_relative_error,
    create_seeded,
    find_decisions,
    get_op_types,
    get_router_names,
    run_bundle,
    sample_normal,
)
from torch.nn import functional

import actforge
from actforge import nn
from actforge.exporters.replacement.curve_fit import _TorchBuilder
from actforge.exporters.sources.catalog_entry import create_reference_module
from actforge.graphs.replacement.rules import ReplacementRule
from actforge.runtime.formats import FP16

MINIMAL_SUBGRAPHS = {
    **{"sigmoid": "Sigmoid", "tanh": "Tanh", "relu": "Relu", "leaky_relu": "LeakyRelu", "prelu": "PRelu"},
    **{"rrelu": "LeakyRelu", "elu": "Elu", "selu": "Selu", "gelu": "Gelu", "gelu_tanh": "Gelu", "mish": "Mish"},
    **{"silu": "Sigmoid Mul", "swish": "Sigmoid Mul", "softplus": "Softplus", "sign": "Sign", "relu6": "Clip"},
    **{"hardsigmoid": "HardSigmoid", "hardtanh": "Clip", "hardswish": "HardSwish", "softmax": "Softmax"},
    **{"celu": "Elu", "softsign": "Softsign", "log_sigmoid": "Neg Softplus Neg", "sqrt_softplus": "Softplus Sqrt"},
    **{"tanhshrink": "Tanh Sub", "softshrink": "Clip Sub", "hardshrink": "Abs LessOrEqual Where"},
    **{"threshold": "LessOrEqual Where", "hardmish": "HardSigmoid Mul", "quick_gelu": "Mul Sigmoid Mul"},
    **{"clipped_gelu": "Gelu Clip", "relu2": "Relu Mul", "star_relu": "Relu Mul", "softmin": "Neg Softmax"},
    **{"xielu": "Relu Mul Add Mul Elu Sub Mul Add", "snake": "Sin Mul Add", "laplace": "Sub Div Erf Add Mul"},
    "log_softmax": "ReduceMax Sub Exp ReduceSum Log Sub",
    "maxout": "Gemm Reshape ReduceMax",
    "silu_and_mul": "Split Sigmoid Mul Mul",
    "gelu_and_mul": "Split Gelu Mul",
    "glu": "Gemm Gemm Sigmoid Mul Gemm",
    "swiglu": "Gemm Gemm Sigmoid Mul Mul Gemm",
    "geglu": "Gemm Gemm Gelu Mul Gemm",
    "reglu": "Gemm Gemm Relu Mul Gemm",
    "clamped_swiglu": "Gemm Slice Slice Clip Mul Sigmoid Mul Clip Add Mul Gemm",
    "moe_swiglu": None,
    "ffn_relu": "Gemm Relu Gemm",
    "ffn_gelu": "Gemm Gelu Gemm",
    "ffn_relu2": "Gemm Relu Mul Gemm",
}
SPECIAL_CASES = {"swish": "silu", "celu": "elu", "star_relu": "relu2"}
"""With its default parameters, each of these entries is the same function as a simpler one."""
QUICK_NAMES = {
    "silu",
    "prelu",
    "rrelu",
    "snake",
    "log_softmax",
    "maxout",
    "gelu_and_mul",
    "clamped_swiglu",
    "ffn_relu2",
}
FIXED_SUBGRAPH_NAMES = [name for name, op_types in MINIMAL_SUBGRAPHS.items() if op_types]


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    directory = tmp_path_factory.mktemp("all")
    result = actforge.deploy(
        list(actforge.CATALOG), precision="fp32,fp16,bf16,int8", hidden=64, max_samples=256, out=directory
    )
    return {(bundle.path.parent.name, bundle.path.name): bundle for bundle in result.bundles}


@pytest.fixture(scope="module")
def deploy_entry(tmp_path_factory):
    """Deploys one entry on first use, so that the quick tests do not depend on all `bundles`."""

    @functools.cache
    def deploy(name, precision):
        directory = tmp_path_factory.mktemp(name)
        return actforge.deploy(name, precision=precision, hidden=64, max_samples=256, out=directory).bundle

    return deploy


def test_catalog_contains_all_entries():
    assert set(actforge.CATALOG) == set(MINIMAL_SUBGRAPHS)


def test_each_subgraph_is_differentiable_and_equals_its_reference():
    for entry in (entry for entry in actforge.CATALOG.values() if entry.build_subgraph):
        x = torch.linspace(-12.01, 12, 500, requires_grad=True)
        actual = ReplacementRule("relu", entry.name).build_new_subgraph(_TorchBuilder(), x)
        expected = create_reference_module(entry, 1, entry.params)(x)
        torch.testing.assert_close(actual, expected, msg=entry.name)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (actual, expected)), msg=entry.name)


def test_entries_refer_to_entries_of_the_right_kind():
    for entry in actforge.CATALOG.values():
        assert entry.mobile is None or actforge.CATALOG[entry.mobile].kind == "mobile"
        assert all(actforge.CATALOG[name].build_subgraph for name in entry.activations)
        assert entry.activations or entry.kind not in ("gate", "ffn")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "int8"])
@pytest.mark.parametrize("name", actforge.CATALOG)
def test_each_entry_passes_with_a_real_engine(bundles, name, precision):
    bundle = bundles[name, precision]
    assert bundle.passed
    assert (bundle.path / "model.engine").stat().st_size > 500
    onnx.checker.check_model(bundle.path / "model.onnx", full_check=True)
    if precision != "fp32" and bundle.manifest.layers:
        assert [layer.module for layer in bundle.manifest.layers if layer.precision != precision] == get_router_names(
            name
        )
    if precision != "fp32" and actforge.CATALOG[name].elementwise:
        sweep_measure = "every INT8 code" if precision == "int8" else f"every {precision.upper()} value"
        assert any(sweep_measure in check.measure for check in bundle.manifest.verdict.checks)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK_NAMES else pytest.mark.slow) for name in FIXED_SUBGRAPH_NAMES]
)
def test_each_entry_exports_its_minimal_subgraph_and_is_recognized(name):
    bundle = actforge.export(name, precision="fp32", hidden=64, max_samples=256).bundle
    assert sorted(get_op_types(bundle)) == sorted(MINIMAL_SUBGRAPHS[name].split())
    assert [activation.name for activation in bundle.manifest.activations] == [SPECIAL_CASES.get(name, name)]


@pytest.mark.slow
@pytest.mark.parametrize("name", FIXED_SUBGRAPH_NAMES)
def test_fp16_adds_only_casts_to_each_entry(bundles, name):
    op_types = get_op_types(bundles[name, "fp16"])
    # A threshold reads the unrounded input, so it has only the two Casts that round its output.
    has_fp32_intermediates = actforge.CATALOG[SPECIAL_CASES.get(name, name)].has_fp32_intermediates
    cast_count = 4 if has_fp32_intermediates and "Where" not in op_types else 2
    assert sorted(op_types) == sorted([*MINIMAL_SUBGRAPHS[name].split(), *["Cast"] * cast_count])


def test_moe_gate_and_router_are_recognized(deploy_entry):
    activations = deploy_entry("moe_swiglu", "fp32").manifest.activations
    assert [activation.name for activation in activations] == ["swiglu", "softmax"]


def test_standalone_int8_activation_has_quantized_input_and_output(deploy_entry):
    pair = ["QuantizeLinear", "DequantizeLinear"]
    assert get_op_types(deploy_entry("gelu", "int8")) == ["Cast", *pair, "Gelu", *pair, "Cast"]


def test_weights_are_the_same_at_each_precision(deploy_entry):
    x = sample_normal(4, 64)
    assert (
        compute_relative_error(
            run_bundle(deploy_entry("swiglu", "fp16"), x), run_bundle(deploy_entry("swiglu", "fp32"), x)
        )
        < 2e-3
    )


@pytest.mark.parametrize("precision", ["fp32", pytest.param("fp16", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("name", "inputs", "expected"),
    [
        ("sigmoid", [-2, -1, 0, 1, 2], [0.1192, 0.2689, 0.5, 0.7311, 0.8808]),
        ("tanh", [-2, -1, 0, 1, 2], [-0.9640, -0.7616, 0, 0.7616, 0.9640]),
        ("gelu", [-2, -1, 0, 1, 2], [-0.0455, -0.1587, 0, 0.8413, 1.9545]),
        ("silu", [-2, -1, 0, 1, 2], [-0.2384, -0.2689, 0, 0.7311, 1.7616]),
        ("hardsigmoid", [2.5], [0.9167]),
        ("rrelu", [-1, -1], [-0.22917, -0.22917]),
    ],
)
def test_reference_values(deploy_entry, name, inputs, expected, precision):
    x = np.resize(np.float32(inputs), (1, 64))
    for _ in range(2):
        actual = run_bundle(deploy_entry(name, precision), x)[0, : len(expected)]
        np.testing.assert_allclose(actual, expected, atol=6e-5 if precision == "fp32" else 1e-3)


def test_packed_gate_activates_the_first_half():
    assert run_bundle(actforge.deploy("silu_and_mul", hidden=2, precision="fp32"), [[1, 2]]) == pytest.approx(
        1.4621, abs=1e-4
    )


def test_torch_glu_activates_the_second_half():
    result = actforge.deploy(torch.nn.GLU(), torch.ones(1, 2), precision="fp32")
    assert run_bundle(result, [[1, 2]]) == pytest.approx(0.8808, abs=1e-4)


def test_packed_gate_rejects_odd_width():
    with pytest.raises(actforge.InputError, match="even width, not 3"):
        actforge.export("silu_and_mul", hidden=3)
    with pytest.raises(ValueError, match="even width"):
        nn.GELUAndMul()(torch.ones(1, 3))


@pytest.mark.parametrize(
    ("name", "params", "reference"),
    [
        ("leaky_relu", {"negative_slope": "0.3"}, lambda x: functional.leaky_relu(x, 0.3)),
        ("elu", {"alpha": 0.4}, lambda x: functional.elu(x, 0.4)),
        ("swish", {"beta": 1.7}, lambda x: x * torch.sigmoid(1.7 * x)),
        ("swish", {"beta": 0.5, "learned": "true"}, lambda x: x * torch.sigmoid(0.5 * x)),
        ("rrelu", {"lower": 0.1, "upper": 0.5}, lambda x: functional.leaky_relu(x, 0.3)),
        ("hardtanh", {"min_val": -20, "max_val": 0.5}, lambda x: x.clamp(-20, 0.5)),
        ("softplus", {"beta": 3}, lambda x: functional.softplus(x, 3)),
        ("gelu", {"approximate": "tanh"}, lambda x: functional.gelu(x, approximate="tanh")),
        ("prelu", {"init": 0.1}, lambda x: functional.leaky_relu(x, 0.1)),
        ("softmax", {"axis": 0}, lambda x: x.softmax(0)),
        ("gelu_and_mul", {"approximate": "tanh"}, lambda x: functional.gelu(x[:, :8], approximate="tanh") * x[:, 8:]),
    ],
)
@pytest.mark.parametrize("precisions", ["fp32", pytest.param("fp32,fp16,int8", marks=pytest.mark.slow)])
def test_parameters_are_applied_in_the_graph(name, params, reference, precisions):
    result = actforge.deploy(name, hidden=16, params=params, precision=precisions)
    x = 3 * sample_normal(8, 16)
    assert result.passed
    assert compute_relative_error(run_bundle(result.bundles[0], x), reference(torch.from_numpy(x))) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("celu", {"alpha": 0.3}),
        ("hardshrink", {"lambd": 0.3}),
        ("softshrink", {"lambd": 2.3}),
        ("threshold", {"threshold": 0.1, "value": 20}),
        ("star_relu", {"scale": 0.8944, "bias": -0.4472}),
        ("xielu", {"alpha_p": 166, "alpha_n": 40, "beta": 0.25}),
        ("snake", {"alpha": 2.7}),
        ("laplace", {"mu": -1, "sigma": 2}),
        ("clipped_gelu", {"limit": 3}),
        ("clamped_swiglu", {"alpha": 1.25, "limit": 0.5, "packed": False}),
    ],
)
def test_parameters_are_recognized_and_pass_at_each_precision(name, params):
    result = actforge.deploy(name, hidden=32, params=params, precision="fp32,fp16,bf16,int8", max_samples=256)
    (activation,) = result.bundles[0].manifest.activations
    assert result.passed
    assert (activation.name, activation.params) == (name, params)


def create_ffn_with_large_pre_activations(activation):
    """The pre-activations reach about 800, as in the outlier channels of large language models."""
    ffn = nn.FFN(activation, 32, 128)
    ffn.up_proj.weight.data *= 300
    ffn.down_proj.weight.data /= 300
    return torch.nn.Sequential(ffn, torch.nn.LayerNorm(32))


@pytest.mark.parametrize(
    ("create_activation", "options"),
    [
        (nn.SquaredReLU, {}),
        (nn.XIELU, {"lowering": "plugin"}),
        *(
            pytest.param(create_activation, options, marks=pytest.mark.slow)
            for create_activation in (nn.SquaredReLU, lambda: nn.XIELU(166, 40), lambda: nn.StarReLU(0.9, -0.4))
            for options in ({}, {"lowering": "plugin"}, {"precision": "int8"}, {"precision": "fp8"})
        ),
    ],
)
def test_quadratic_activation_beyond_the_fp16_range_is_repaired(create_activation, options):
    module = create_seeded(lambda: create_ffn_with_large_pre_activations(create_activation()))
    x, precision = torch.from_numpy(sample_normal(32, 32, seed=1)), options.get("precision", "fp16")
    assert module[0].activation(module[0].up_proj(x)).max() > 2 * FP16.max_value
    bundle = actforge.export(module, x[:2], data=sample_normal(512, 32), **options | {"precision": precision}).bundle
    assert compute_mac_fraction(bundle, precision) == 1
    assert find_decisions(bundle, "rescaled")
    assert len(bundle.load_model().functions) == ("lowering" in options)
    error = compute_relative_error(run_bundle(bundle, x.numpy()), module(x).detach())
    assert error < (2e-3 if precision == "fp16" else 0.1)


def test_per_channel_prelu_has_a_slope_for_each_channel():
    result = actforge.deploy("prelu", hidden=16, params={"per_channel": True}, precision="fp16,int8")
    assert result.passed
    assert len(np.unique(run_bundle(result.bundles[0], -np.ones((1, 16), np.float32)))) > 12


@pytest.mark.parametrize(
    ("name", "params", "weight_shapes"),
    [
        ("swiglu", {"packed": True, "bias": True}, [(32,), (32, 48), (96,), (96, 32)]),
        pytest.param(
            "geglu",
            {"approximate": "tanh", "bias": True},
            [(32,), (32, 48), (48,), (48,), (48, 32), (48, 32)],
            marks=pytest.mark.slow,
        ),
        pytest.param("ffn_gelu", {"bias": False}, [(32, 48), (48, 32)], marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("precisions", ["fp32", pytest.param("fp32,int8", marks=pytest.mark.slow)])
def test_ffn_variants(name, params, weight_shapes, precisions):
    result = actforge.deploy(name, hidden=32, intermediate=48, params=params, precision=precisions)
    assert result.passed
    assert (
        sorted(value.shape.numpy() for value in result.bundles[0].load_model().graph.initializers.values())
        == weight_shapes
    )


def test_maxout_takes_the_largest_piece():
    module, x = nn.Maxout(4, 3, pieces=5), torch.randn(2, 4)
    assert torch.equal(module(x), module.linear(x).reshape(2, 3, 5).max(-1).values)
    assert actforge.deploy("maxout", hidden=8, params={"pieces": 3}).bundle.manifest.activations[0].params == {
        "pieces": 3
    }


@pytest.mark.parametrize(("hidden", "gated_size"), [(4096, 11008), (768, 2048), (576, 1536), (32, 96)])
def test_default_intermediate_sizes(hidden, gated_size):
    with torch.device("meta"):
        assert nn.SwiGLU(hidden).down_proj.in_features == gated_size
        assert nn.GELUFFN(hidden).down_proj.in_features == 4 * hidden


@pytest.mark.gpu
@pytest.mark.hardware
def test_onnx_runtime_cuda_provider_passes():
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    result = actforge.export("swiglu", hidden=64, precision="fp32,fp16,int8")
    for bundle in actforge.validate(result, require="onnxruntime-cuda").bundles:
        assert (bundle.passed, bundle.manifest.verdict.runner) == (True, "onnxruntime-cuda")
