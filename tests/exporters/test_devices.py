"""Calibration on a GPU matches calibration on a CPU."""

import language_models
import numpy as np
import pytest
import torch
from support import FunctionModule, compute_relative_error, create_seeded, get_op_types, run_bundle, sample_normal
from test_operators import BODIES, InputOverride, X, parse_body
from torch import nn

import actforge
from actforge.exporters.calibration import devices
from actforge.exporters.calibration.interpreter import Interpreter
from actforge.runtime.errors import InputError

pytestmark = [pytest.mark.gpu, pytest.mark.kernels]


def build_cnn():
    def forward(x, stem, depthwise, pointwise, head):
        x = nn.functional.hardswish(stem(nn.functional.pad(x, (1, 1, 1, 1), "reflect")))
        return head((x + pointwise(depthwise(x).relu())).mean((2, 3)))

    layers = nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.Conv2d(32, 32, 1), nn.Linear(32, 16)
    return FunctionModule(forward, *layers), sample_normal(32, 3, 8, 8) + sample_normal(32, 3, 1, 1, seed=1)


def build_gated_ffn():
    return nn.Sequential(nn.LayerNorm(64), actforge.nn.SwiGLU(64, 64)), sample_normal(64, 4, 64)


def export_and_measure(monkeypatch, factory, precision, on_gpu, out, **options):
    monkeypatch.setattr(devices, "_MIN_GPU_WEIGHT_COUNT", 0 if on_gpu else np.inf)
    torch.manual_seed(0)
    module, data = factory()
    bundle = actforge.export(module.eval(), data[:2], data=data, precision=precision, out=out, **options).bundle
    with torch.no_grad():
        return bundle, compute_relative_error(run_bundle(bundle, data[:8]), module(torch.from_numpy(data[:8])))


@pytest.mark.parametrize(
    ("factory", "precision"),
    [
        (build_cnn, "int8"),
        pytest.param(build_gated_ffn, "fp8", marks=pytest.mark.slow),
        pytest.param(build_gated_ffn, "int4", marks=pytest.mark.slow),
    ],
)
def test_gpu_and_cpu_quantization_errors_match(monkeypatch, factory, precision):
    (on_cpu, cpu_error), (on_gpu, gpu_error) = (
        export_and_measure(monkeypatch, factory, precision, on_gpu, str(on_gpu)) for on_gpu in (False, True)
    )
    for actual, expected in zip(on_gpu.manifest.layers, on_cpu.manifest.layers, strict=True):
        assert (actual.precision, actual.weight_cost) == (
            expected.precision,
            pytest.approx(expected.weight_cost, rel=0.05),
        )
    assert gpu_error == pytest.approx(cpu_error, rel=0.25)


@pytest.mark.parametrize(
    ("factory", "rule"),
    [(build_cnn, "hardswish=relu6"), pytest.param(build_gated_ffn, "silu=hardswish", marks=pytest.mark.slow)],
)
def test_gpu_and_cpu_fits_of_a_replaced_activation_match(monkeypatch, factory, rule):
    (on_cpu, cpu_error), (on_gpu, gpu_error) = (
        export_and_measure(monkeypatch, factory, "fp32", on_gpu, str(on_gpu), replace_activation=rule, budget=0.5)
        for on_gpu in (False, True)
    )
    assert get_op_types(on_gpu) == get_op_types(on_cpu)
    assert gpu_error == pytest.approx(cpu_error, rel=0.02)


@pytest.mark.hardware
@pytest.mark.parametrize("body", BODIES)
def test_operator_values_and_gradients_match_on_gpu_and_cpu(body):
    def run_with_gradient(device):
        x = torch.from_numpy(X).to(device).requires_grad_()
        (y,) = Interpreter(parse_body(body), device=device).run({"x": X}, InputOverride(x))
        y.backward(torch.from_numpy(sample_normal(*y.shape, seed=2)).to(device))
        return y.detach().cpu(), x.grad.cpu()

    with devices._use_deterministic_fp32():
        torch.testing.assert_close(run_with_gradient(devices.GPU), run_with_gradient(devices.CPU), rtol=1e-4, atol=1e-5)


@pytest.mark.hardware
def test_gpu_export_is_deterministic(monkeypatch):
    first, second = (export_and_measure(monkeypatch, build_cnn, "int8", True, out)[0] for out in "ab")
    assert (first.path / "model.onnx").read_bytes() == (second.path / "model.onnx").read_bytes()


@pytest.mark.hardware
@pytest.mark.parametrize(("family", "precision"), [("llama", "int8"), ("mixtral", "int4"), ("t5", "fp16")])
def test_language_models(monkeypatch, family, precision):
    monkeypatch.setattr(devices, "_MIN_GPU_WEIGHT_COUNT", 0)
    torch.cuda.reset_peak_memory_stats()
    bundle = language_models.deploy_language_model(
        language_models.create_tiny_model(family, initializer_range=0.02), precision, actforge.export
    )
    assert torch.cuda.max_memory_allocated() > torch.cuda.memory_allocated()
    assert actforge.validate(bundle, require="simulation").passed


@pytest.mark.hardware
def test_gpu_out_of_memory_falls_back_to_cpu():
    module, data = create_seeded(lambda: nn.Linear(4096, 4096)), sample_normal(64, 4096)
    assert devices.is_gpu_usable()
    devices.release_gpu_cache()
    total_bytes = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + module.weight.nbytes / 2) / total_bytes)
    try:
        bundle = actforge.export(module, data[:2], data=data, precision="fp16").bundle
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert actforge.validate(bundle, require="simulation").passed


def test_out_of_range_gather_index_is_reported_and_gpu_stays_usable():
    model = parse_body("i = Cast<to = 7>(x)  y = Gather(v4, i)")
    with pytest.raises(InputError, match="Gather"):
        Interpreter(model, device=devices.GPU).run({"x": X * 9})
    assert float(torch.zeros(2, device="cuda").sum()) == 0
