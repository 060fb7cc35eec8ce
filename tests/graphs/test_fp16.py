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
    find_decisions,
    get_op_types,
    run_bundle,
    sample_around,
    sample_normal,
    simulate_graph,
    with_weights,
)
from torch import nn

import actforge
from actforge.exporters.calibration.calibrator import TorchCalibrator
from actforge.graphs.precision.autocast.rescale import rescale_regions
from actforge.runtime.bundle.manifest import Budget
from actforge.runtime.formats import FP16


def apply_rms_norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def test_overflowing_gated_product_is_rescaled():
    ffn = actforge.nn.ReGLU(1, 1)
    for layer, weight in ((ffn.gate_proj, 1), (ffn.up_proj, 1), (ffn.down_proj, 0.01)):
        with_weights(layer, weight)
    bundle = deploy_to_bundle(ffn, sample_around([300], spread=0.3))
    assert run_bundle(bundle, [[300]]) == pytest.approx(900, rel=2e-3)
    assert compute_mac_fraction(bundle, "fp16") == 1
    assert find_decisions(bundle, "rescaled")[0].reason_kind == "overflow"
    assert not find_decisions(bundle, "kept_in_fp32")


@pytest.mark.parametrize("data", [sample_around([300, -300]), sample_normal(32, 2)], ids=["seen", "unseen"])
def test_decomposed_rms_norm_does_not_overflow(data):
    np.testing.assert_allclose(
        run_bundle(deploy_to_bundle(FunctionModule(apply_rms_norm), data), [[300, -300]]), [[1, -1]], atol=2e-3
    )


@pytest.mark.parametrize(
    "apply_mask",
    [
        lambda x: x + torch.finfo(torch.float32).min,
        pytest.param(lambda x: x + torch.finfo(torch.float16).min, marks=pytest.mark.slow),
        pytest.param(lambda x: x.masked_fill(x < -10, torch.finfo(torch.float32).min), marks=pytest.mark.slow),
        pytest.param(lambda x: x + (x < -10).float() * torch.finfo(torch.float32).min, marks=pytest.mark.slow),
    ],
)
def test_fully_masked_row_stays_finite(apply_mask):
    bundle = deploy_to_bundle(FunctionModule(lambda x: apply_mask(x).softmax(-1)), np.full((16, 2), -20, np.float32))
    np.testing.assert_allclose(run_bundle(bundle, [[-20, -20]]), [[0.5, 0.5]])
    assert find_decisions(bundle, "mask_clamped")


def test_large_non_mask_constant_is_not_clamped():
    bundle = deploy_to_bundle(
        FunctionModule(
            lambda x, layer: (layer(x) * -1e6).softmax(-1), create_seeded(lambda: nn.Linear(4, 4, bias=False))
        ),
        1e-6 * sample_normal(64, 4),
    )
    assert not find_decisions(bundle, "mask_clamped")


def test_decomposed_tanh_gelu_does_not_overflow_in_its_cubic_term():
    gelu = FunctionModule(lambda x: 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x**3))))
    bundle = deploy_to_bundle(gelu, sample_around([-41, 40, 41, 300]))
    assert run_bundle(bundle, [[-41, 40, 41, 300]]).tolist() == [[0, 40, 41, 300]]
    assert get_op_types(bundle) == ["Cast", "Gelu", "Cast"]


@pytest.mark.parametrize("module", [nn.LogSoftmax(-1), FunctionModule(lambda x: x.softmax(-1).log())])
def test_log_softmax_does_not_underflow(module):
    np.testing.assert_allclose(
        run_bundle(deploy_to_bundle(module, sample_around([1, -20])), [[0, -20]]), [[0, -20]], atol=1e-3
    )


def test_graph_with_no_fp16_node_fails():
    bundle = deploy_expecting_failure(FunctionModule(lambda x: x * 3), 1e9 * sample_normal(32, 4))
    assert bundle.manifest.shortfall_kind == "no_converted_tensor"


def test_overflow_only_on_evaluation_data_fails():
    ffn = create_seeded(lambda: actforge.nn.ReGLU(8, 16))
    with pytest.raises(actforge.DeployError, match="inf"):
        deploy_to_bundle(ffn, sample_normal(32, 8), eval_data=1000 * sample_normal(16, 8))


@pytest.mark.parametrize(
    "norm", [apply_rms_norm, pytest.param(lambda x: nn.functional.layer_norm(x, (16,)), marks=pytest.mark.slow)]
)
def test_residual_stream_beyond_fp16_range_is_rescaled(norm):
    def forward(x, embed, *blocks):
        x = embed(x)
        for block in blocks:
            x = x + block(norm(x))
        return norm(x)

    module = create_seeded(
        lambda: FunctionModule(forward, nn.Linear(16, 16), *(actforge.nn.GeGLU(16, 32) for _ in range(2)))
    )
    module.parts[0].weight.data *= 1e4
    for block in module.parts[1:]:
        block.up_proj.weight.data *= 1e3
        block.down_proj.weight.data *= 1e3
    bundle, x = deploy_to_bundle(module, sample_normal(64, 16)), sample_normal(8, 16, seed=1)
    assert compute_relative_error(run_bundle(bundle, x), module(torch.from_numpy(x)).detach()) < 3e-3
    assert compute_mac_fraction(bundle, "fp16") == 1


def test_underflowing_tensors_are_scaled_up():
    module = create_seeded(lambda: nn.Sequential(nn.Linear(8, 8, bias=False), nn.ReLU(), nn.Linear(8, 8, bias=False)))
    module[0].weight.data *= 1e-7
    module[2].weight.data *= 1e7
    bundle = deploy_to_bundle(module, sample_normal(64, 8))
    assert compute_mac_fraction(bundle, "fp16") == 1
    assert bundle.manifest.verdict.checks[0].value < 2e-3


def test_cancellation_gets_a_small_fp32_region():
    def forward(x, before, after):
        y = before(x) + 500
        return after(y - y.mean(-1, keepdim=True))

    bundle = deploy_to_bundle(
        create_seeded(lambda: FunctionModule(forward, nn.Linear(16, 16), nn.Linear(16, 16))), sample_normal(64, 16)
    )
    assert bundle.passed
    assert compute_mac_fraction(bundle, "fp16") == 1
    assert find_decisions(bundle, "kept_in_fp32")


def test_position_angles_stay_fp32():
    def forward(x, layer):
        return layer(x) * (torch.arange(x.shape[0]).float()[:, None] * 77.7).cos()

    bundle = deploy_to_bundle(create_seeded(lambda: FunctionModule(forward, nn.Linear(4, 4))), sample_normal(64, 4))
    assert {node.outputs[0].dtype for node in bundle.load_model().graph if node.op_type == "Cos"} == {ir.DataType.FLOAT}


def test_control_flow_converts():
    def forward(x, layer):
        y = layer(x)
        return torch.cond(x.sum() > -1e4, lambda y: y.sin(), lambda y: y.cos(), (y,))

    assert deploy_to_bundle(
        create_seeded(lambda: FunctionModule(forward, nn.Linear(4, 4))), sample_normal(32, 4)
    ).passed


STEPS = {
    "linear": lambda x, layer: layer(x),
    "residual": lambda x, layer: x + layer(x),
    "gate": lambda x, layer: layer(x) * x.sigmoid(),
    "relu": lambda x, layer: x.relu(),
    "clamp": lambda x, layer: x.clamp(min=-3e4),
    "square": lambda x, layer: x * x * 1e-4,
    "shuffle": lambda x, layer: torch.cat(x.chunk(2, -1)[::-1], -1),
    "rms": lambda x, layer: apply_rms_norm(x),
    "layer_norm": lambda x, layer: nn.functional.layer_norm(x, (8,)),
    "softmax": lambda x, layer: x * (x / 1e6).softmax(-1),
}


@pytest.mark.slow
def test_rescaling_preserves_the_fp32_output():
    rescaled = []
    check_rescaling(rescaled)
    assert len(rescaled) >= 12


@settings(max_examples=16)
@given(
    steps=st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=5),
    weight_factor=st.sampled_from([1e-6, 1e5, 1e6]),
)
def check_rescaling(rescaled, steps, weight_factor):
    def forward(x, first_layer, *layers):
        x = first_layer(x)
        for step, layer in zip(steps, layers, strict=True):
            x = STEPS[step](x, layer)
        return x

    module = create_seeded(
        lambda: FunctionModule(forward, nn.Linear(8, 8, bias=False), *(nn.Linear(8, 8) for _ in steps))
    )
    module.parts[0].weight.data *= weight_factor
    x = sample_normal(8, 8)
    model = actforge.export(module, torch.from_numpy(x), precision="fp32").bundle.load_model()
    expected = simulate_graph(model, x=x)
    calibrator = TorchCalibrator([lambda: {"x": x}], [], [], list, [], Budget(error=0.01), None)
    ranges = calibrator.collect_stats(model).ranges
    first_output = model.graph[0].outputs[0].name
    amax = ranges[first_output].amax
    decisions = rescale_regions(model.graph, ranges, FP16)
    if decisions and decisions[0].modules == ["parts.0"]:
        rescaled.append(steps)
        assert calibrator.collect_stats(model).ranges[first_output].amax != amax
    np.testing.assert_allclose(simulate_graph(model, x=x), expected, rtol=1e-5, atol=1e-6 * np.abs(expected).max())


def test_masked_max_pooling_keeps_its_constant():
    module = FunctionModule(
        lambda x, layer: layer(x).masked_fill(x < 0, -6e4).amax(-1), create_seeded(lambda: nn.Linear(4, 4))
    )
    assert run_bundle(
        deploy_to_bundle(module, np.abs(sample_normal(32, 4))), -np.ones((1, 4), np.float32)
    ) == pytest.approx(-6e4, rel=1e-3)


def test_saturated_softmax_with_rare_flips_fails_on_search_samples():
    module = create_seeded(lambda: nn.Sequential(nn.Linear(16, 16), nn.Softmax(-1)))
    manifest = deploy_expecting_failure(module, 3000 * sample_normal(24, 4, 16)).manifest
    assert all(check.passed for check in manifest.verdict.checks)
    assert manifest.shortfall_kind == "budget_exceeded"
