import numpy as np
import onnx_ir as ir
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    FunctionModule,
    compute_mac_fraction,
    compute_relative_error,
    create_seeded,
    deploy_expecting_failure,
    deploy_to_bundle,
    find_first_node,
    get_op_types,
    list_quantizer_features,
    parse_onnx_text,
    run_bundle,
    run_cli,
    sample_around,
    sample_normal,
    simulate_graph,
    with_weights,
)
from torch import nn

import actforge
from actforge.exporters.calibration.calibrator import TorchCalibrator
from actforge.exporters.calibration.collectors import InsertionPointCollector
from actforge.graphs import edit, rules
from actforge.graphs.layers import find_weighted_layers
from actforge.graphs.precision.measurements import InsertionPoint
from actforge.graphs.precision.quantizers.weights import _factorize_cholesky
from actforge.graphs.precision.transforms.borders import compute_border_correction
from actforge.graphs.precision.transforms.rotation import rotate_streams
from actforge.runtime.bundle.manifest import Budget, OutputSpec


def create_images(channels, count=64):
    return sample_around(np.float32(channels).reshape(-1, 1, 1) * np.ones((4, 4), np.float32), count)


def build_mlp(depth=4, width=32):
    return create_seeded(
        lambda: nn.Sequential(*(part for _ in range(depth) for part in (nn.Linear(width, width), nn.SiLU())))
    )


def test_hardswish_negative_lobe_is_preserved():
    module = nn.Sequential(nn.Hardswish(), with_weights(nn.Conv2d(3, 3, 1), np.eye(3)))
    data = create_images([100, -1.5, -1])
    bundle = deploy_to_bundle(module, data, "int8")
    assert compute_mac_fraction(bundle, "int8") == 1
    np.testing.assert_allclose(run_bundle(bundle, data[:8]), module(torch.from_numpy(data[:8])).detach(), rtol=0.03)


def test_channels_with_a_100x_range_ratio_are_both_accurate():
    depthwise = with_weights(nn.Conv2d(2, 2, 1, groups=2), [100, 1])
    module, data = (
        nn.Sequential(depthwise, nn.SiLU(), with_weights(nn.Conv2d(2, 2, 1), np.eye(2))),
        sample_normal(128, 2, 8, 8),
    )
    bundle = deploy_to_bundle(module, data, "int8")
    actual, expected = run_bundle(bundle, data[:8]), module(torch.from_numpy(data[:8])).detach().numpy()
    assert compute_mac_fraction(bundle, "int8") == 1
    assert max(compute_relative_error(actual[:, channel], expected[:, channel]) for channel in (0, 1)) < 0.05


@pytest.mark.parametrize("weights", [[0.001, 1, 1, 1], pytest.param([0.01, 1, 1, 1], marks=pytest.mark.slow)])
def test_small_inputs_next_to_an_outlier_affect_the_output(weights):
    bundle = deploy_to_bundle(
        with_weights(nn.Linear(4, 1, bias=False), weights), sample_around([1000, 1, -2, 3], spread=0.3), "int8"
    )
    with_small, without_small = run_bundle(bundle, [[1000, 1, -2, 3], [1000, 0, 0, 0]])[:, 0]
    assert compute_mac_fraction(bundle, "int8") == 1
    assert with_small - without_small == pytest.approx(2, abs=0.1)


def test_relu_after_convolution_is_not_removed():
    module = nn.Sequential(with_weights(nn.Conv1d(1, 1, 1), 1, bias=0.5), nn.ReLU())
    actual = run_bundle(deploy_to_bundle(module, sample_around([[-1, 5]], spread=0.2), "int8"), [[[-1, 5]]])
    assert actual[0, 0, 0] == 0
    assert actual[0, 0, 1] == pytest.approx(5.5, abs=0.05)


def test_dead_channels_and_zero_rows_build_a_valid_engine():
    module, data = build_mlp(2, 8), sample_normal(64, 8)
    module[0].weight.data[3], module[0].bias.data[3], data[:, 2] = 0, 0, 0
    bundle = deploy_to_bundle(module, data, "int8")
    assert bundle.passed
    assert bundle.manifest.engine
    assert rules.find_violations(bundle.load_model()) == []


def test_all_zero_tensor_builds_a_valid_engine():
    module = create_seeded(lambda: nn.Sequential(nn.ReLU(), nn.Linear(4, 4)))
    assert deploy_to_bundle(module, -np.abs(sample_normal(32, 4)), "int8").passed


def test_unquantized_tensors_are_fp16():
    graph = deploy_to_bundle(build_mlp(), sample_normal(128, 32), "int8").load_model().graph
    intermediate_dtypes = {value.dtype for node in graph for value in node.outputs if not value.is_graph_output()}
    assert intermediate_dtypes == {ir.DataType.FLOAT16, ir.DataType.INT8}


def test_pre_quant_scale_folds_into_the_up_projection_and_the_norm():
    module = create_seeded(lambda: nn.Sequential(nn.LayerNorm(32), actforge.nn.SwiGLU(32, 64)))
    module[0].weight.data[:4] *= 300
    for projection in (module[1].gate_proj, module[1].up_proj):
        projection.weight.data[:, :4] /= 300
    module[1].up_proj.weight.data[:4] *= 300
    module[1].down_proj.weight.data[:, :4] /= 300
    bundle = deploy_to_bundle(module, sample_normal(512, 32), "int8")
    assert compute_mac_fraction(bundle, "int8") == 1
    assert (
        get_op_types(bundle).count("Mul") == 5
    )  # One in SiLU, one for the gate, and one per layer for channel scales.


def test_residual_block_shares_its_quantizer_with_the_skip_branch():
    def forward(x, stem, a, b):
        x = stem(x).relu()
        return (b(a(x).relu()) + x).relu()

    module = create_seeded(lambda: FunctionModule(forward, *(nn.Conv2d(8, 8, 3, padding=1) for _ in range(3))))
    bundle, x = (
        deploy_to_bundle(module, sample_normal(64, 8, 32, 32), "int8", max_shapes="x:512x8x32x32"),
        sample_normal(4, 8, 32, 32, seed=1),
    )
    (add,) = (node for node in bundle.load_model().graph if node.op_type == "Add" and len(node.predecessors()) == 2)
    assert "Relu" not in [node.op_type for node in add.predecessors()]
    assert "quantized_skip" in list_quantizer_features(bundle)
    assert compute_relative_error(run_bundle(bundle, x), module(torch.from_numpy(x)).detach()) < 0.03


@pytest.mark.parametrize("gated", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_outlier_channel_splitting_preserves_weight_resolution(gated):
    """As in BERT, one channel is an outlier on 1 token in 20 and has a bounded effect on the output."""

    def forward(x, gate, up, down):
        return down(nn.functional.gelu(gate(x)) * (up(x) if gated else 1)).tanh()

    def create_samples(count, seed):
        x = sample_normal(count, 32, seed=seed)
        x[:, 0] = np.arange(count) % 20 == 0
        return x

    module = create_seeded(lambda: FunctionModule(forward, nn.Linear(32, 64), nn.Linear(32, 64), nn.Linear(64, 32)))
    gate = module.parts[0]
    gate.weight.data[:, 0] = gate.weight.data[5] = gate.bias.data[5] = 0
    gate.weight.data[5, 0] = 300
    bundle, x = deploy_to_bundle(module, create_samples(512, 0), "int8"), create_samples(32, 1)
    assert "split_channels" in list_quantizer_features(bundle)
    assert compute_mac_fraction(bundle, "int8") == 1
    assert compute_relative_error(run_bundle(bundle, x), module(torch.from_numpy(x)).detach()) < 0.08
    *_, down = find_weighted_layers(bundle.load_model().graph).values()
    quantized_weights = edit.get_const_array(down.weight.producer().inputs[0])
    assert quantized_weights.shape == (32, 64 + 16)
    assert np.median(np.abs(quantized_weights.astype(int))) > 10


@settings(max_examples=30)
@given(*(st.tuples(st.integers(low, 3), st.integers(low, 3)) for low in (1, 1, 1, 0)), st.sampled_from([1, 2]))
def test_border_correction_equals_padding_with_the_shift(kernel, stride, dilation, padding, groups):
    conv = nn.Conv2d(4, 6, kernel, stride, padding, dilation, groups, bias=False).requires_grad_(False)
    attributes = f"strides={list(stride)}, dilations={list(dilation)}, pads={[*padding, *padding]}, group={groups}"
    model = parse_onnx_text(
        f"g (float[1,4,9,8] x) => (float[1,6,H,W] y) {{ y = Conv<{attributes}>(x, w) }}", constants={"w": conv.weight}
    )
    (layer,), shift = find_weighted_layers(model.graph).values(), torch.arange(1.0, 5)
    padded = shift[:, None, None].expand(4, 9 + 2 * padding[0], 8 + 2 * padding[1])
    expected = nn.functional.conv2d(padded, conv.weight, None, stride, 0, dilation, groups) - conv(
        shift[:, None, None].expand(4, 9, 8)
    )
    np.testing.assert_allclose(
        compute_border_correction(layer, layer.get_weight_matrix(), shift.numpy(), (9, 8)), expected, atol=1e-5
    )


LAYERS = {
    "pointwise": lambda: nn.Conv2d(8, 8, 1),
    "padded": lambda: nn.Conv2d(8, 8, 3, padding=1, bias=False),
    "grouped": lambda: nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=2),
    "depthwise": lambda: nn.Conv2d(8, 8, (1, 3), stride=(2, 1), padding=(0, 1), groups=8),
    "unpadded": lambda: nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(8, 8, 3)),
    "transposed": lambda: nn.ConvTranspose2d(8, 8, (2, 1), stride=(2, 1)),
    "linear": lambda: nn.Linear(6, 6),
    "unbiased": lambda: nn.Linear(6, 6, bias=False),
}


@pytest.mark.slow
@settings(max_examples=15)
@given(st.lists(st.sampled_from(sorted(LAYERS)), min_size=2, max_size=3), st.sampled_from([nn.ReLU, nn.Hardswish]))
def test_random_stacks_are_accurate_on_held_out_inputs(kinds, activation):
    module = create_seeded(lambda: nn.Sequential(*(part for kind in kinds for part in (activation(), LAYERS[kind]()))))
    channel_scales = np.geomspace(0.1, 10, 8, dtype=np.float32).reshape(8, 1, 1)
    # Clip the inputs, because any INT8 graph saturates far outside its calibration range.
    data, held_out = (sample_normal(count, 8, 6, 6, seed=count).clip(-2.5, 2.5) * channel_scales for count in (96, 16))
    # A tight budget makes the search keep every smoothing and shift transform.
    bundle = actforge.export(module, torch.from_numpy(held_out), precision="int8", data=data, budget=0.05).bundle
    assert compute_mac_fraction(bundle, "int8") >= 0.5
    assert compute_relative_error(run_bundle(bundle, held_out), module(torch.from_numpy(held_out)).detach()) < 0.05


@pytest.mark.slow
def test_unreachable_budget_error_names_the_layers():
    with pytest.raises(actforge.DeployError, match=r"Even with only \d+% .* cannot be met.*comes from: \d") as failure:
        deploy_to_bundle(build_mlp(), sample_normal(128, 32), "int8", budget=1e-4)
    assert compute_mac_fraction(failure.value.result.bundle, "int8") >= 0.5


@pytest.mark.slow
def test_tighter_budget_keeps_more_layers_in_fp16():
    module = build_mlp(8)
    # At the default budget the last two layers already stay FP32, as they do at 0.06.
    loose = deploy_to_bundle(module, sample_normal(256, 32), "int8", budget=0.3, out="loose")
    tight = deploy_to_bundle(module, sample_normal(256, 32), "int8", budget=0.06, out="tight")
    assert 0.5 <= compute_mac_fraction(tight, "int8") < compute_mac_fraction(loose, "int8")


def test_pins_override_layer_precision():
    bundle = deploy_to_bundle(build_mlp(), sample_normal(128, 32), "int8", pin={"0": "fp32", "[2]": "fp16"})
    assert [layer.precision for layer in bundle.manifest.layers] == ["fp32", "fp16", "int8", "int8"]
    assert {d.module for d in bundle.manifest.decisions if d.reason_kind == "pinned"} == {"0", "2"}
    bundle = deploy_expecting_failure(build_mlp(), sample_normal(128, 32), "int8", pin={"[024]": "fp16"})
    assert (bundle.manifest.shortfall_kind, compute_mac_fraction(bundle, "int8")) == ("low_mac_fraction", 0.25)
    with pytest.raises(actforge.InputError, match="Unknown module 'head'"):
        deploy_to_bundle(build_mlp(), sample_normal(128, 32), "int8", pin={"head": "fp16"})


@pytest.mark.slow
def test_custom_metric():
    def largest_difference(actual, expected):
        return np.abs(actual["output"] - expected["output"]).max()

    bundle = deploy_to_bundle(build_mlp(), sample_normal(128, 32), "int8", metric=largest_difference, budget=0.05)
    assert bundle.manifest.verdict.checks[0].measure == "largest_difference"
    assert actforge.validate(bundle, metric=largest_difference).passed
    assert "largest_difference" in run_cli("validate", bundle.path).err
    with pytest.raises(actforge.DeployError, match="largest_difference"):
        deploy_to_bundle(build_mlp(), sample_normal(128, 32), "int8", metric=largest_difference, budget=1e-6)


@pytest.mark.slow
def test_export_is_deterministic():
    manifest_a, manifest_b = (
        deploy_to_bundle(build_mlp(), sample_normal(128, 32), "int8", out=out).manifest for out in "ab"
    )
    assert manifest_a.files["model.onnx"] == manifest_b.files["model.onnx"]
    assert manifest_a.decisions == manifest_b.decisions


def test_existing_qdq_scales_are_preserved():
    model = parse_onnx_text(
        """g (float[N, 2] x) => (float[N, 2] y)
        <float step = {0.03125}, int8 zero = {0}, int8[2, 2] codes = {1, 2, -3, 4}, float[2] scales = {0.25, 0.5}> {
            q = QuantizeLinear(x, step, zero)  dq = DequantizeLinear(q, step, zero)
            w = DequantizeLinear<axis = 1>(codes, scales)  y = MatMul(dq, w) }"""
    )
    ir.save(model, "quantized.onnx")
    bundle = actforge.deploy("quantized.onnx", precision="int8", data=sample_normal(64, 2)).bundle
    nodes = [node for node in bundle.load_model().graph if node.op_type == "DequantizeLinear"]
    assert compute_mac_fraction(bundle, "int8") == 1
    input_scale, tensor_scale, channel_scales = (
        node.inputs[1].const_value.numpy() for node in (*nodes, find_first_node(bundle.load_model().graph, "Mul"))
    )
    assert (input_scale, (tensor_scale * channel_scales).tolist()) == (0.03125, [0.25, 0.5])


@pytest.mark.parametrize(
    ("activation", "shifted"), [pytest.param(nn.ReLU(), False, marks=pytest.mark.slow), (nn.Sigmoid(), True)]
)
def test_high_fan_in_layer_handles_a_large_bias_in_fp16(activation, shifted):
    module = create_seeded(lambda: nn.Sequential(activation, nn.Conv2d(2048, 8, 1), nn.AdaptiveAvgPool2d(1)))
    module[1].weight.data -= 0.02  # Same-sign weights make the zero-point term of the bias very large.
    data = sample_normal(48, 2048, 6, 6)
    module[1].bias.data -= module(torch.from_numpy(data)).mean((0, 2, 3)).detach()
    bundle = deploy_to_bundle(
        module, data, "int8", budget=0.05 if shifted else None
    )  # A shift is only added where needed.
    assert ("offset" in bundle.manifest.decisions[0].values.get("features", ())) == shifted
    assert bundle.manifest.verdict.checks[0].value < 0.03


@settings(max_examples=10)
@given(kernel=st.sampled_from([1, 3]), block_count=st.integers(0, 2), adds_skip_twice=st.booleans())
def test_residual_stream_rotation_preserves_the_fp32_output(kernel, block_count, adds_skip_twice):
    def forward(x, first_layer, last_layer, *blocks):
        x = first_layer(x)
        for block in blocks:
            x = x + block(x) + x if adds_skip_twice else x + block(x)
        return last_layer(x)

    def build_model():
        blocks = [nn.Sequential(nn.Conv2d(6, 9, 1), nn.ReLU(), nn.Conv2d(9, 6, 1)) for _ in range(block_count)]
        first_layer = nn.Conv2d(3, 6, 1)
        first_layer.weight.data += 5 * torch.randn(1, 3, 1, 1)  # Makes the output channels almost perfectly correlated.
        return FunctionModule(forward, first_layer, nn.Conv2d(6, 4, kernel, padding=kernel // 2), *blocks)

    module, x = create_seeded(build_model), sample_normal(8, 3, 5, 5) + 1
    model = actforge.export(module, torch.from_numpy(x), precision="fp32").bundle.load_model()
    feeds = [lambda: {"x": x}]
    calibrator = TorchCalibrator(feeds, feeds, feeds, list, [OutputSpec(name="output")], Budget(error=0.1), None)
    assert rotate_streams(model, calibrator, calibrator.collect_stats(model).ranges, ())
    assert compute_relative_error(simulate_graph(model, x=x), module(torch.from_numpy(x)).detach()) < 1e-5


@pytest.mark.parametrize(
    ("factory", "shape"),
    [
        (lambda: nn.Linear(900, 2), (1200, 900)),
        (lambda: nn.Conv2d(4, 2, (3, 2), (2, 1), (2, 1), (2, 1), groups=2), (4, 4, 7, 6)),
    ],
)
def test_covariance_and_cholesky_factor_match_numpy(factory, shape):
    module, x = create_seeded(factory), torch.from_numpy(sample_normal(*shape))
    graph = actforge.export(module, x[:1], precision="fp32").bundle.load_model().graph
    (layer,) = find_weighted_layers(graph).values()
    observer = InsertionPointCollector(InsertionPoint(layer.input, (layer,)))
    observer.add_input(x)
    moments = observer.finalize(1, (layer,)).moments[0]
    if layer.is_conv:
        x = nn.functional.unfold(x, module.kernel_size, module.dilation, module.padding, module.stride).mT.flatten(0, 1)
    expected = np.stack([np.cov(group.T, bias=True) for group in x.chunk(layer.groups, 1)])
    np.testing.assert_allclose(moments.covariance, expected, atol=1e-5)
    np.testing.assert_allclose(_factorize_cholesky(moments.covariance), np.linalg.cholesky(expected), atol=1e-4)


def test_8_bit_pixel_input_is_quantized_losslessly():
    pixels = np.random.default_rng(0).integers(0, 256, (64, 3, 16, 16))
    data = ((pixels / 255 - np.reshape([0.485, 0.456, 0.406], (3, 1, 1))) / 0.225).astype(np.float32)
    bundle = deploy_to_bundle(with_weights(nn.Conv2d(3, 3, 1), np.eye(3).tolist()), data, "int8", budget=0.003)
    assert compute_mac_fraction(bundle, "int8") == 1
    assert (
        compute_relative_error(run_bundle(bundle, data[:8]), data[:8]) < 0.001
    )  # Any other qparams give an error >= 0.004.
