"""The graphs of the CPU backend, in stock ONNX Runtime sessions."""

import collections
import logging

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.tools.mobile_helpers import usability_checker
from random_programs import Program, deploy_and_classify
from support import (
    FunctionModule,
    compute_relative_error,
    create_seeded,
    deploy_to_bundle,
    list_quantizer_features,
    parse_onnx_text,
    sample_normal,
    simulate_graph,
)
from torch import nn

import actforge
from actforge.graphs.backends.registry import GRAPH_BACKENDS
from actforge.runtime.formats import INT4

CPU = {"backend": "onnxruntime-cpu"}


def run_stock_session(path, feed, optimized=True):
    """Return the first output, and the operator counts of the optimized graph."""
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "optimized.onnx", 3
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    output = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run(None, feed)[0]
    return output, collections.Counter(node.op_type for node in onnx.load("optimized.onnx").graph.node)


def get_onnx_path(bundle):
    return bundle.path / "model.onnx"


def run_module(module, x):
    with torch.no_grad():
        return module(torch.from_numpy(x)).numpy()


def create_cnn():
    """A stem with pooling, an inverted residual, a squeeze-and-excitation gate and a head."""
    block = nn.Sequential(
        *(nn.Conv2d(16, 32, 1), nn.ReLU6(), nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.ReLU6()),
        nn.Conv2d(32, 16, 1),
    )
    block[0].weight.data *= 12 * torch.logspace(-1, 0, 32).reshape(-1, 1, 1, 1)  # Some channels reach the clamp.
    gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(24, 24, 1), nn.Hardsigmoid())
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), FunctionModule(lambda x, f: x + f(x), block)),
        *(nn.Conv2d(16, 24, 3, padding=1), nn.SiLU(), FunctionModule(lambda x, f: x * f(x), gate)),
        *(nn.Conv2d(24, 24, 1), nn.Hardswish(), nn.Flatten(), nn.Linear(24 * 16, 10)),
    )


@pytest.fixture(scope="module")
def cnn(tmp_path_factory):
    model = create_seeded(create_cnn)
    return model, deploy_to_bundle(
        model, sample_normal(256, 3, 8, 8), "int8", pin={"*": "int8"}, out=tmp_path_factory.mktemp("cnn"), **CPU
    )


def test_every_layer_of_a_cnn_runs_in_an_integer_kernel(cnn):
    model, bundle = cnn
    x = sample_normal(32, 3, 8, 8, seed=1)
    actual, operators = run_stock_session(get_onnx_path(bundle), {"input": x})
    assert (operators["QLinearConv"], operators["QGemm"], operators["NhwcMaxPool"]) == (7, 1, 1)
    assert not operators.keys() & {"Conv", "FusedConv", "Gemm", "Clip"}
    assert bundle.manifest.session_profile.unfused_layers == []
    assert compute_relative_error(actual, run_module(model, x)) < 0.05


def test_cnn_has_only_standard_operators_that_mobile_providers_support(cnn):
    model = onnx.load(get_onnx_path(cnn[1]))
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    assert [opset.domain for opset in model.opset_import] == [""]
    partitions = usability_checker.check_nnapi_partitions(model, require_fixed_input_sizes=False)
    assert partitions.unsupported_ops == {"ai.onnx:HardSigmoid", "ai.onnx:HardSwish"}  # NNAPI has neither.


def test_mobile_usability_checker_recommends_a_relu_cnn():
    model = create_seeded(
        lambda: nn.Sequential(*create_cnn()[:4], nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4))
    )
    bundle = deploy_to_bundle(model, sample_normal(64, 3, 8, 8), "int8", **CPU)
    assert usability_checker.analyze_model(get_onnx_path(bundle), False, logging.getLogger("checker"))


@pytest.mark.parametrize(
    "layer",
    [
        nn.Linear(64, 16),
        pytest.param(nn.Conv2d(64, 16, 1), marks=pytest.mark.slow),
        pytest.param(nn.Conv2d(64, 64, 3, groups=64), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_integer_kernels_do_not_saturate_with_the_largest_weights_and_inputs(layer):
    """The unoptimized graph accumulates exactly, as a processor with VNNI does."""
    layer.weight.data.uniform_(0.9, 1, generator=torch.Generator().manual_seed(0))
    shape = (64,) if isinstance(layer, nn.Linear) else (64, 4, 4)
    data = np.abs(sample_normal(256, *shape))
    bundle = deploy_to_bundle(nn.Sequential(layer).eval(), data, "int8", budget=0.5, **CPU)
    feed = {"input": np.full((4, *shape), data.max(), np.float32) * np.float32(0.6)}
    fused, operators = run_stock_session(get_onnx_path(bundle), feed)
    assert operators.keys() & {"QLinearConv", "QGemm"}
    np.testing.assert_allclose(fused, run_stock_session(get_onnx_path(bundle), feed, optimized=False)[0], rtol=5e-3)
    weights = [x.const_value.numpy() for x in bundle.load_model().graph.initializers.values()]
    weight_amax = max(np.abs(x).max() for x in weights if x.dtype == np.int8)
    assert weight_amax == (127 if getattr(layer, "groups", 1) > 1 else 64)


def test_bias_much_larger_than_its_weights_does_not_overflow_int32():
    model = create_seeded(lambda: nn.Sequential(nn.Conv2d(8, 8, 1), nn.Flatten(), nn.Linear(32, 8)))
    for layer in (model[0], model[2]):
        layer.weight.data[0] *= 1e-12
        layer.bias.data[0] = 1
    bundle, x = deploy_to_bundle(model, sample_normal(128, 8, 2, 2), "int8", **CPU), sample_normal(16, 8, 2, 2, seed=1)
    actual = run_stock_session(get_onnx_path(bundle), {"input": x})[0]
    np.testing.assert_allclose(actual[:, 0], 1, rtol=1e-4)
    assert compute_relative_error(actual, run_module(model, x)) < 0.05


def test_rows_of_different_magnitude_get_dynamic_scales_and_stay_independent():
    model = create_seeded(lambda: nn.Sequential(nn.Linear(64, 64, bias=False), nn.LayerNorm(64), nn.Linear(64, 64)))
    magnitudes = np.float32(10 ** np.random.default_rng(0).uniform(-1, 2, (256, 1)))
    bundle = deploy_to_bundle(model, sample_normal(256, 64) * magnitudes, "int8", pin={"*": "int8"}, **CPU)
    assert "dynamic_scale" in list_quantizer_features(bundle)
    x = sample_normal(3, 64, seed=1) * np.float32([[0.1], [1e4], [0]])
    with actforge.load(bundle) as run:
        batched = run(x)
        np.testing.assert_array_equal(batched[:1], run(x[:1]))
    assert all(
        compute_relative_error(row, expected) < 0.05
        for row, expected in zip(batched, run_module(model, x), strict=True)
    )


@pytest.mark.parametrize(
    ("precision", "max_error"),
    [
        pytest.param("fp32", 1e-5, marks=pytest.mark.slow),
        ("int8", 0.05),
        pytest.param("int4", 0.1, marks=pytest.mark.slow),
    ],
)
def test_transformer_uses_fused_attention_with_its_padding_mask(precision, max_error):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=99, max_position_embeddings=16, initializer_range=0.06, **sizes)
    model = create_seeded(lambda: transformers.BertModel(config, add_pooling_layer=False))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.3)
    generator = np.random.default_rng(0)
    mask = np.int64(np.arange(16) < generator.integers(1, 17, (136, 1)))
    feed = {"input_ids": generator.integers(0, 99, (136, 16)), "attention_mask": mask}
    data, unseen_inputs = ({name: x[rows] for name, x in feed.items()} for rows in (slice(128), slice(128, None)))
    example = {name: torch.from_numpy(x) for name, x in unseen_inputs.items()}
    bundle = actforge.deploy(model, example, data=data, precision=precision, **CPU).bundle
    actual, operators = run_stock_session(get_onnx_path(bundle), unseen_inputs)
    assert (operators["MultiHeadAttention"], operators["Softmax"], operators["Erf"]) == (2, 0, 0)
    quantized_count = sum(layer.precision == precision for layer in bundle.manifest.layers)
    assert quantized_count == sum(operators[name] for name in ("QGemm", "MatMulIntegerToFloat", "MatMulNBits"))
    assert bundle.manifest.session_profile.unfused_layers == []
    is_token = unseen_inputs["attention_mask"] == 1
    assert compute_relative_error(actual[is_token], model(**example)[0].detach().numpy()[is_token]) < max_error


@pytest.mark.parametrize(
    ("index", "reads_all", "length"),
    [
        (0, False, 1),
        pytest.param(-1, False, 1, marks=pytest.mark.slow),
        pytest.param(2, False, 1, marks=pytest.mark.slow),
        pytest.param(0, True, 5, marks=pytest.mark.slow),
    ],
)
def test_only_the_position_that_a_classifier_reads_is_computed(index, reads_all, length):
    def classify(x, ffn, norm):
        mixed = x + x.mean(1, keepdim=True)
        hidden = norm(mixed + ffn(mixed))
        return hidden[:, index] + (hidden.mean(1) if reads_all else 0)

    model = create_seeded(lambda: FunctionModule(classify, actforge.nn.GELUFFN(8), nn.LayerNorm(8)))
    bundle = deploy_to_bundle(model, sample_normal(16, 5, 8), "fp32", **CPU)
    assert bundle.passed
    assert [node.outputs[0].shape[1] for node in bundle.load_model().graph if node.op_type == "MatMul"] == [length] * 2


def test_layer_that_does_not_fuse_is_reported():
    weights = {"q": np.int8(sample_normal(4, 4, 1, 1) * 30), "s": np.float32([0.01] * 4)}
    text = "g (float[N, 4, 2, 2] x) => (float[N, 4, 2, 2] y) { w = DequantizeLinear<axis = 0>(q, s)  y = Conv(x, w) }"
    onnx.save(ir.to_proto(parse_onnx_text(text, constants=weights)), "weights.onnx")
    bundle = actforge.deploy("weights.onnx", **CPU).bundle
    assert len(bundle.manifest.session_profile.unfused_layers) == 1
    assert "did not fuse 1 quantized layer" in (bundle.path / "report.html").read_text()


@settings(max_examples=12)
@given(st.sampled_from([16, 32, 64]), st.integers(1, 3), st.integers(1, 9), st.booleans(), st.integers(0, 99))
def test_matmul_nbits_preserves_the_weights(block_size, block_count, output_count, is_gemm, seed):
    generator, width = np.random.default_rng(seed), block_size * block_count
    quantized_weights = generator.integers(-8, 8, (width, output_count)).astype(INT4.dtype)
    scales, bias = np.abs(sample_normal(block_count, output_count, seed=seed)) + 0.1, sample_normal(output_count)
    constants = (
        {"q": quantized_weights.T.copy(), "s": scales.T.copy()} if is_gemm else {"q": quantized_weights, "s": scales}
    )
    layer = "y = Gemm<transB = 1>(x, w, b)" if is_gemm else "t = MatMul(x, w)  y = Add(t, b)"
    dequantize = f"w = DequantizeLinear<axis = {int(is_gemm)}, block_size = {block_size}>(q, s)"
    text = f"g (float[3, {width}] x) => (float[3, {output_count}] y) {{ {dequantize}  {layer} }}"
    model, x = parse_onnx_text(text, 21, constants | {"b": bias}), sample_normal(3, width, seed=seed)
    GRAPH_BACKENDS["onnxruntime-cuda"].lower(model)
    assert [node.op_type for node in model.graph] == ["MatMulNBits", "Add"]
    expected = x @ (quantized_weights.astype(np.float32) * np.repeat(scales, block_size, 0)) + bias
    assert compute_relative_error(simulate_graph(model, x=x), expected) < 1e-5


@pytest.mark.slow
def test_random_programs_are_accurate_on_unseen_inputs():
    results = [deploy_and_classify(Program.from_seed(seed), str(seed), "onnxruntime-cpu") for seed in range(3)]
    flat = [outcome for result in results for outcome in result.values()]
    assert all(outcome == "passed" or outcome.startswith("refused: ") for outcome in flat), flat
    assert flat.count("passed") >= len(flat) / 2, flat
