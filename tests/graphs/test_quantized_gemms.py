"""Accumulation types of quantized GEMMs and convolutions, checked against the compiler's kernel list."""

import pathlib
import re
import shutil

import numpy as np
import onnx_ir as ir
import pytest
import tensorrt_rtx as trt
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    REPOSITORY,
    compute_relative_error,
    create_seeded,
    deploy_to_bundle,
    parse_onnx_text,
    run_cli,
    sample_normal,
    simulate_graph,
)
from torch import nn

import actforge
import actforge.nn
from actforge.graphs import edit
from actforge.graphs.layers import find_weighted_layers
from actforge.graphs.precision.measurements import BINS_PER_OCTAVE, InsertionPointStats
from actforge.graphs.precision.quantize import scale_lowering
from actforge.graphs.precision.quantize.epilogue import can_quantize_accumulators
from actforge.graphs.precision.quantizers.outputs import AccumulatorQuantizerFitter
from actforge.graphs.precision.quantizers.quantizer import Quantizer
from actforge.graphs.precision.quantizers.weights import HessianFactor, WeightQuantizer, WeightStorage
from actforge.runtime.engine.builder import EngineBuilder
from actforge.runtime.formats import INT8


class RecordingLogger(trt.ILogger):
    lines = []  # noqa: RUF012

    def log(self, severity, message):
        self.lines.append(message)


LOGGER = RecordingLogger()


def compile_engine(path):
    """Return the serialized engine, and the output dtype of each INT8 GEMM or convolution by node name."""
    LOGGER.lines.clear()
    builder = trt.Builder(LOGGER)
    network, config = builder.create_network(0), builder.create_builder_config()
    assert trt.OnnxParser(network, LOGGER).parse_from_file(str(path))
    network.get_input(0).shape = [64, *tuple(network.get_input(0).shape)[1:]]
    config.profiling_verbosity, config.num_compute_capabilities = trt.ProfilingVerbosity.DETAILED, 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    engine = bytes(builder.build_serialized_network(network, config))
    kernel_pattern = (
        r"LayerType: (?:gemm|correlation), [^\n]*?Datatype: Int8[^\n]*?Outputs: [^\n]*?Datatype: (\w+)([^\n]*)"
    )
    kernels = re.findall(kernel_pattern, "\n".join(LOGGER.lines))
    return engine, {node: dtype for dtype, metadata in kernels for node in re.findall(r"ONNX Layer: (.*?)\]", metadata)}


def assert_no_accumulator_overflow(path):
    """Each layer outputs FP32, or applies both scales as one FP32 factor that keeps its output in FP16 range."""
    (engine, output_dtypes), layers = compile_engine(path), find_weighted_layers(ir.load(path).graph).values()
    for layer in layers:
        if output_dtypes[layer.node.name] == "Half":
            (_, input_scale, *_), (quantized_weights, weight_scale, *_) = (
                map(edit.get_const_array, x.producer().inputs) for x in layer.node.inputs[:2]
            )
            assert weight_scale.size == 1
            factor = np.float32(input_scale) * np.float32(weight_scale)
            assert factor.tobytes() in engine
            rows = np.abs(np.moveaxis(quantized_weights, layer.weight_axis, 0).astype(int))
            assert 128 * rows.reshape(len(rows), -1).sum(1).max() * factor <= 65504
    return [output_dtypes[layer.node.name] for layer in layers]


def test_ffn_outputs_fp16_without_overflow():
    bundle = actforge.export("swiglu", hidden=256, precision="int8", max_samples=256).bundle
    assert assert_no_accumulator_overflow(bundle.path / "model.onnx")[-1] == "Half"


def export_for_large_batches(module, precision, budget):
    """Return each kernel's kind and output type. The error must be within the search's target, `budget` / 5."""
    data, x = sample_normal(256, 128), sample_normal(64, 128, seed=1)
    shapes = {
        "opt_shapes": "input:1024x128",
        "max_shapes": "input:1024x128",
        "gpu": "l4",
    }
    bundle = actforge.export(
        module, torch.from_numpy(data[:2]), data=data, precision=precision, budget=budget, **shapes
    ).bundle
    actual = simulate_graph(bundle.load_model(), input=x)
    assert compute_relative_error(actual, module(torch.from_numpy(x)).detach()) < budget / 5
    with EngineBuilder("rtx", "sm89", allow_cross_build=True) as builder:
        plan = builder.list_kernels(bundle.path / "model.onnx", {"input": (1024, 128)}, bundle.manifest.recipe)
    return [(kernel.kind, kernel.writes[0].partition("[")[0]) for kernel in plan.kernels]


@pytest.mark.parametrize(
    ("create_ffn", "precision", "gemm_outputs"),
    [
        (lambda: actforge.nn.GELUFFN(128), "int8", ["int8", "fp16"]),
        pytest.param(lambda: actforge.nn.SwiGLU(128), "int8", ["int8", "int8", "fp16"], marks=pytest.mark.slow),
        pytest.param(lambda: actforge.nn.SwiGLU(128, packed=True), "int8", ["int8", "fp16"], marks=pytest.mark.slow),
        pytest.param(lambda: actforge.nn.GELUFFN(128), "fp8", ["fp8", "fp16"], marks=pytest.mark.slow),
    ],
)
def test_inner_gemms_write_8_bits_and_the_model_output_does_not(create_ffn, precision, gemm_outputs):
    module = create_seeded(lambda: nn.Sequential(create_ffn()))
    kernels = export_for_large_batches(module, precision, budget=0.4)
    assert [dtype for kind, dtype in kernels if kind == "product"] == gemm_outputs


def test_8_bit_output_of_a_rarely_active_neuron_is_not_clipped_past_its_calibrated_range():
    """Channel 0 has almost no gradient on the calibration samples, so clipping it adds almost no measured loss."""
    model = parse_onnx_text(
        "g (float[N,4] x) => (float[N,4] y) { y = MatMul(x, w) }", constants={"w": np.eye(4, dtype=np.float32)}
    )
    (layer,) = find_weighted_layers(model.graph).values()
    amax, magnitudes = np.linspace(1, 1.3, 4), np.append(0, 2.0 ** (np.arange(-16, 2) / BINS_PER_OCTAVE))
    histogram = np.ones((4, 2, len(magnitudes)))
    histogram[0] = 1e-3
    stats = InsertionPointStats(-np.array([amax, amax]), np.array([amax, amax]), magnitudes, histogram, rank=2)
    hessian, storage = HessianFactor(np.arange(4), None, np.ones((1, 4))), WeightStorage(127, has_fp16_parameters=True)
    weight_quantizer = WeightQuantizer(layer, np.zeros((1, 4)), hessian, np.ones((2, 4)), INT8, storage)
    fitter = AccumulatorQuantizerFitter(weight_quantizer, stats)
    limits = INT8.max_value * fitter.fit_quantizer(Quantizer(np.ones(4), np.zeros(4), 0)).scale
    assert limits[0] > 2 * amax[0]
    assert (1.2 * amax[1:] < limits[1:]).all() and (limits[1:] < 4 * amax[1:]).all()


def test_relu_after_a_layer_norm_fuses_into_the_int8_gemm_despite_its_bias():
    module = create_seeded(lambda: nn.Sequential(nn.LayerNorm(128), actforge.nn.ReLUFFN(128)))
    module[0].bias.data += 0.3
    kernels = export_for_large_batches(module, "int8", budget=0.2)
    assert kernels == [("other", "int8"), ("product", "int8"), ("product", "fp16"), ("other", "fp32")]


def test_wide_head_after_a_layer_norm_writes_the_fp32_output_itself():
    module = create_seeded(lambda: nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 1024)))
    assert export_for_large_batches(module, "int8", budget=0.2) == [("other", "int8"), ("product", "fp32")]


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["t4", "l4,t4"])
def test_wide_head_builds_for_turing(gpu):
    module = create_seeded(lambda: nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 1024)))
    shapes = {"opt_shapes": "input:1024x128", "max_shapes": "input:1024x128"}
    bundle = deploy_to_bundle(module, sample_normal(256, 128), "int8", budget=0.2, gpu=gpu, **shapes)
    assert bundle.passed and "sm75" in bundle.manifest.engine.gpus


@pytest.mark.parametrize(
    ("consumers", "is_allowed"),
    [
        ("a = Gelu(h) y = MatMul(a, w)", True),
        ("s = Add(h, x) y = LayerNormalization(s, b)", True),
        ("y = Sigmoid(h)", False),
        ("p = Softmax(h) y = MatMul(p, w)", False),
        ("t = Transpose(x) s = MatMul(t, h) y = MatMul(x, s)", False),
    ],
)
def test_accumulators_are_quantized_only_before_layers_norms_and_residual_sums(consumers, is_allowed):
    constants = {"w": sample_normal(4, 4), "b": sample_normal(4)}
    text = f"g (float[N,4] x) => (float[N,4] y) {{ h = MatMul(x, w) {consumers} }}"
    layer = next(iter(find_weighted_layers(parse_onnx_text(text, constants=constants).graph).values()))
    assert can_quantize_accumulators(layer, excluded=()) == is_allowed


def test_accumulators_canceled_by_a_large_bias_stay_fp32():
    module, data = (
        create_seeded(lambda: nn.Sequential(nn.Sigmoid(), nn.Conv2d(2048, 16, 1))),
        sample_normal(48, 2048, 4, 4),
    )
    module[1].weight.data -= 0.05
    module[1].bias.data -= module(torch.from_numpy(data)).mean((0, 2, 3)).detach()
    assert assert_no_accumulator_overflow(deploy_to_bundle(module, data, "int8").path / "model.onnx") == ["Float"]


def build_per_channel_model(body, seed=0, scale_decades=1.0):
    """Parse a model whose `body` can use the dequantized input `d` and INT8 weights with per-channel scales."""
    generator = np.random.default_rng(seed)
    quantized_weights = generator.integers(-127, 128, (32, 32)).astype(np.int8)
    scales = (1e-3 * 10 ** generator.uniform(-scale_decades, scale_decades, 32)).astype(np.float16)
    constants = {"codes": quantized_weights, "scales": scales, "step": np.float16(0.03), "zero": np.int8(0)}
    constants |= {
        "floats": quantized_weights * scales,
        "zeros": np.zeros(32, np.int8),
        "bias": sample_normal(32).astype(np.float16),
    }
    model = parse_onnx_text(
        f"""g (float16[N, 32] x) => (float16[N, 32] y) {{
            q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)  {body} }}""",
        constants=constants,
    )
    for node in model.graph:
        node.name = f"the_{node.outputs[0].name}"
    return model


BODIES = [
    "w = DequantizeLinear<axis = 1>(codes, scales)  y = MatMul(d, w)",
    "w = DequantizeLinear<axis = 0>(codes, scales)  y = Gemm<transB = 1>(d, w, bias)",
    "w = DequantizeLinear<axis = 0>(codes, scales)  t = Transpose(w)  y = MatMul(d, t)",
    "c = QuantizeLinear<axis = 1>(floats, scales, zeros)  w = DequantizeLinear<axis = 1>(c, scales)  y = MatMul(d, w)",
    "w = DequantizeLinear<axis = 1>(codes, scales)  y = Gemm<alpha = 2.0>(d, w)",
    "w = DequantizeLinear<axis = 1>(codes, scales)  a = MatMul(d, w)  b = Gemm(d, w, bias)  y = Add(a, b)",
]


@settings(max_examples=30)
@given(st.sampled_from(BODIES), st.integers(0, 99), st.sampled_from([0.0, 1.0, 3.0]))
def test_rewrite_of_each_pattern_preserves_the_output(body, seed, scale_decades):
    model, x = build_per_channel_model(body, seed, scale_decades), sample_normal(8, 32).astype(np.float16)
    expected = simulate_graph(model, x=x)
    assert scale_lowering.repair_unsafe_gemms(model, "it")
    assert not scale_lowering.find_unsafe_gemms(model)
    assert compute_relative_error(simulate_graph(model, x=x), expected) < 1e-3


@pytest.mark.parametrize(
    "body",
    [BODIES[0], pytest.param(BODIES[1], marks=pytest.mark.slow), pytest.param(BODIES[3], marks=pytest.mark.slow)],
)
def test_build_rewrites_unsafe_gemms_without_modifying_the_onnx_file(body):
    ir.save(model := build_per_channel_model(body), "net.onnx")
    before, result = pathlib.Path("net.onnx").read_bytes(), run_cli("build", "net.onnx", "--out", "out")
    assert (result.code, "1 quantized layers to prevent FP16 accumulator overflow" in result.err) == (0, True)
    assert pathlib.Path("net.onnx").read_bytes() == before
    scale_lowering.repair_unsafe_gemms(model, "it")
    ir.save(model, "safe.onnx")
    assert assert_no_accumulator_overflow("safe.onnx")


def test_unsafe_gemm_in_a_subgraph_is_rejected():
    branch = "b () => (float16[N, 32] r) { w = DequantizeLinear<axis = 1>(codes, scales)  r = MatMul(d, w) }"
    body = f"""c = Constant<value = bool {{1}}>()
        y = If<then_branch = {branch}, else_branch = e () => (float16[N, 32] s) {{ s = Neg(d) }}>(c)"""
    ir.save(build_per_channel_model(body), "net.onnx")
    result = run_cli("build", "net.onnx")
    assert (result.code, "FP32 scales" in result.err) == (2, True)


def test_build_rewrites_an_older_bundle_and_keeps_user_files():
    old = shutil.copytree(REPOSITORY / "tests/format_1", pathlib.Path("old"))
    (old / "notes.txt").write_text("mine")
    assert scale_lowering.find_unsafe_gemms(actforge.Bundle.open(old).load_model())
    assert actforge.validate(actforge.build(old)).passed
    assert assert_no_accumulator_overflow(old / "model.onnx")
    assert {path.name for path in old.iterdir()} >= {"notes.txt", "model.engine", "README.md"}
    assert [path.name for path in pathlib.Path().iterdir()] == ["old"]
