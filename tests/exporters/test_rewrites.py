"""Rewrites of common operators that would specialize a dynamic size or that have no TensorRT kernel."""

import numpy as np
import pytest
import torch
import torch.ao.quantization as ao
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    FunctionModule,
    compute_mac_fraction,
    compute_relative_error,
    create_seeded,
    deploy_to_bundle,
    find_first_node,
    inject_fault,
    run_bundle,
    sample_normal,
)
from torch import nn
from torch.nn import functional

import actforge
from actforge.exporters.capture.rewrites import resampling, tensors
from actforge.graphs import edit

SIZES = st.tuples(st.integers(1, 24), st.integers(2, 24))  # PyTorch's antialiasing is incorrect for width 1.


def call_rewrite(function, *arguments, **options):
    return (resampling.REWRITES | tensors.REWRITES)[function](*arguments, **options)


@settings(max_examples=40)
@given(SIZES, SIZES, st.sampled_from(["bilinear", "bicubic"]))
def test_resampling_matches_pytorch(size, output_size, mode):
    x = torch.from_numpy(sample_normal(1, 2, *size))
    for function, options in (
        (functional.adaptive_max_pool2d, {"output_size": output_size}),
        (functional.interpolate, {"size": output_size, "mode": mode, "antialias": True}),
        (functional.interpolate, {"scale_factor": 1.1, "mode": mode, "antialias": True}),
    ):
        torch.testing.assert_close(call_rewrite(function, x, **options), function(x, **options), atol=2e-5, rtol=0)


@settings(max_examples=40)
@given(st.integers(-2, 1), st.integers(0, 99), st.booleans())
def test_scatter_add_and_bit_shifts_match_pytorch(axis, seed, broadcast_index):
    generator = torch.Generator().manual_seed(seed)
    x, updates = torch.randn(2, 5, 5, generator=generator)
    index, integers = torch.randint(5, (5, 5), generator=generator), (1000 * x).long()
    index = index.narrow(1 - axis % 2, 0, 1).expand(5, 5) if broadcast_index else index
    torch.testing.assert_close(
        call_rewrite(torch.scatter_add, x, axis, index, updates), x.scatter_add(axis, index, updates)
    )
    for shift in (torch.bitwise_left_shift, torch.bitwise_right_shift):
        assert call_rewrite(shift, integers, index).equal(shift(integers, index))
        assert call_rewrite(shift, integers, seed % 9).equal(shift(integers, seed % 9))


@pytest.mark.slow
def test_rnns_and_resampling_with_dynamic_sizes_match_pytorch():
    def forward(x, lstm, gru):
        first_half, second_half = gru(lstm(x)[0])[0].chunk(2, 1)
        pooled = functional.adaptive_avg_pool2d(x[:, None], (7, 3)).flatten(1)
        resized = functional.interpolate(x[:, None], (3, 4), mode="bilinear", antialias=True).flatten(1)
        return torch.cat([first_half.sum(1) - second_half[:, -1], pooled, resized], 1)

    model = create_seeded(
        lambda: FunctionModule(forward, nn.LSTM(8, 8, batch_first=True), nn.GRU(8, 4, batch_first=True))
    )
    shapes = {"min_shapes": "x:1x2x8", "opt_shapes": "x:2x10x8", "max_shapes": "x:4x32x8"}
    bundle = deploy_to_bundle(model, sample_normal(16, 10, 8), "fp32", **shapes)
    for x in (sample_normal(3, 5, 8), sample_normal(1, 29, 8)):
        assert compute_relative_error(run_bundle(bundle, x), model(torch.from_numpy(x)).detach()) < 1e-5


def test_uint8_supports_permute_and_wraparound_with_one_level_tolerance():
    def forward(x, convolution):
        image = convolution((x + 100).permute(0, 3, 1, 2).float() / 255).sigmoid()
        return (image * 255).to(torch.uint8).permute(0, 2, 3, 1)

    model = create_seeded(lambda: FunctionModule(forward, nn.Conv2d(3, 3, 3)))
    images = np.random.default_rng(0).integers(256, size=(32, 12, 12, 3), dtype=np.uint8)
    bundle = deploy_to_bundle(model, images[4:])
    actual = run_bundle(bundle, images[:4])
    assert actual.dtype == np.uint8
    assert np.abs(actual.astype(int) - model(torch.from_numpy(images[:4])).numpy()).max() <= 1
    inject_fault(
        bundle, lambda graph: edit.append_node(find_first_node(graph, "Sigmoid").outputs[0], "Add", np.float16(3 / 255))
    )
    with pytest.raises(actforge.DeployError, match="relative error"):
        actforge.validate(bundle)


@pytest.mark.parametrize("symmetric", [pytest.param(True, marks=pytest.mark.slow), False])
def test_qat_model_keeps_its_scales(symmetric):
    model = create_seeded(lambda: nn.Sequential(ao.QuantStub(), nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3)))
    quantizer_options = {
        "quant_min": -128,
        "quant_max": 127,
        "dtype": torch.qint8,
        "qscheme": torch.per_tensor_symmetric,
    }
    activation = ao.FakeQuantize.with_args(**quantizer_options if symmetric else {})
    model.qconfig, data = ao.QConfig(activation, ao.default_per_channel_weight_fake_quant), sample_normal(32, 3, 8, 8)
    ao.prepare_qat(model.train(), inplace=True)(torch.from_numpy(data))
    bundle = deploy_to_bundle(model, data, "int8" if symmetric else "fp16", budget=0.03)
    assert model[0].activation_post_process.observer_enabled == 1
    x = sample_normal(4, 3, 8, 8, seed=1)
    assert (
        compute_relative_error(run_bundle(bundle, x), model.apply(ao.disable_observer)(torch.from_numpy(x)).detach())
        < 0.03
    )
    if symmetric:
        assert compute_mac_fraction(bundle, "int8") == 1
        stored_scale = edit.get_const_scalar(find_first_node(bundle.load_model().graph, "QuantizeLinear").inputs[1])
        assert stored_scale == pytest.approx(float(model[0].activation_post_process.scale), rel=1e-3)


@pytest.mark.slow
def test_attention_of_any_rank_matches_pytorch():
    attend, mask = torch.nn.functional.scaled_dot_product_attention, torch.ones(6, 6, dtype=torch.bool).tril()

    def forward(x):
        windows, heads = x.unflatten(-1, (2, 2, 4)).movedim(1, -2), x.unflatten(-1, (4, 4)).transpose(1, 2)
        return (
            attend(x, x, x, is_causal=True),
            attend(x, x[0], x[0], attn_mask=x[..., :6]),
            attend(x[0], x[0], x[0], mask)[None] + x,
            attend(windows, windows, windows, mask, scale=0.3),
            attend(heads[0], heads[0, :2], heads[0, 2:], enable_gqa=True)[None] + heads,
        )

    bundle, x = (
        deploy_to_bundle(FunctionModule(forward), sample_normal(32, 6, 16), "fp32"),
        sample_normal(3, 6, 16, seed=1),
    )
    for actual, expected in zip(run_bundle(bundle, x), forward(torch.from_numpy(x)), strict=True):
        np.testing.assert_allclose(actual, expected.numpy(), rtol=1e-4, atol=1e-5, strict=True)
