import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    compute_mac_fraction,
    compute_relative_error,
    create_seeded,
    deploy_to_bundle,
    get_router_names,
    parse_onnx_text,
    run_bundle,
    run_cli,
    sample_normal,
    simulate_graph,
)
from torch import nn

import actforge
from actforge.exporters.calibration.interpreter import Interpreter
from actforge.runtime.bundle import onnx_io
from actforge.runtime.formats import FP8

FFNS = [name for name, entry in actforge.CATALOG.items() if entry.kind == "ffn"]


def quantize_with_torch(x):
    """Clamp first: PyTorch's cast returns NaN beyond the FP8 maximum, whereas ONNX and TensorRT saturate."""
    return torch.from_numpy(x).clamp(-448, 448).to(torch.float8_e4m3fn).float().numpy()


def test_every_fp8_value_and_tie_rounds_as_in_pytorch():
    fp8_values = FP8.enumerate_values()
    ties = (fp8_values[1:] + fp8_values[:-1]) / 2
    x = np.concatenate(
        [fp8_values, ties, np.nextafter(ties, 1e9), np.nextafter(ties, -1e9), [464, 465, 1e9, -np.inf]], dtype="f"
    )
    text = "g (float[N] x) => (float[N] y) { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z) }"
    model = parse_onnx_text(text, constants={"s": np.float32(0.25), "z": FP8.zero_point})
    assert len(fp8_values) == 253
    np.testing.assert_array_equal(4 * simulate_graph(model, x=x / 4), quantize_with_torch(x))
    np.testing.assert_array_equal(4 * Interpreter(model).run({"x": x / 4})[0], quantize_with_torch(x))
    np.testing.assert_array_equal(FP8.quantize(x), quantize_with_torch(x))


@given(st.lists(st.floats(-1e4, 1e4, width=32), min_size=1))
def test_any_value_rounds_as_in_pytorch(values):
    np.testing.assert_array_equal(FP8.quantize(torch.tensor(values)), quantize_with_torch(np.float32(values)))


@pytest.mark.slow
def test_catalog_ffns_pass_and_standalone_activations_are_skipped():
    result = actforge.deploy([*FFNS, "relu"], precision="fp8", hidden=64, max_samples=256, out="out")
    assert [bundle.path.parent.name for bundle in result.bundles] == FFNS
    for bundle in result.bundles:
        gemms = [kernel for kernel in bundle.manifest.plan.kernels if kernel.kind == "product"]
        assert bundle.passed
        unquantized_layers = [layer.module for layer in bundle.manifest.layers if layer.precision != "fp8"]
        assert unquantized_layers == get_router_names(bundle.path.parent.name)
        # Experts store their weights in FP8 and compute in higher precision.
        assert unquantized_layers or {kernel.computes_in for kernel in gemms} == {"fp8"}
        assert "sm86" not in bundle.manifest.engine.gpus
    assert {item.precision for item in result.bundles[0].manifest.trace.modules} == {"fp8", "fp16"}


def test_imbalanced_channels_and_input_offset_are_quantized_accurately(monkeypatch):
    monkeypatch.setattr(onnx_io, "EXTERNAL_FROM_BYTES", 0)  # Store weights as external data, as for a large model.
    module = create_seeded(lambda: nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32)))
    channel_scales = torch.logspace(-3, 2, 64)
    module[0].weight.data *= channel_scales[:, None]
    module[0].bias.data *= channel_scales
    module[2].weight.data /= channel_scales
    bundle, x = deploy_to_bundle(module, sample_normal(256, 32) + 10, "fp8"), sample_normal(32, 32, seed=1) + 10
    expected = module(torch.from_numpy(x)).detach().numpy()
    assert compute_mac_fraction(bundle, "fp8") == 1
    assert compute_relative_error(run_bundle(bundle, x) - expected.mean(0), expected - expected.mean(0)) < 0.1


@pytest.mark.parametrize(
    ("command", "exit_code", "message"),
    [
        ("deploy swiglu --precision fp8 --gpu sm86", 3, "needs sm89"),
        ("export swiglu --precision fp8 --gpu sm86", 2, "needs sm89"),
        ("deploy relu --precision fp8", 2, "relu has none"),
    ],
)
def test_unsupported_fp8_request_is_rejected_early(command, exit_code, message):
    result = run_cli(*command.split())
    assert (result.code, message in result.err) == (exit_code, True)
