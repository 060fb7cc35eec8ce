"""Cases where TensorRT or the caller's torch settings behave differently from ONNX Runtime on a CPU."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
from support import (
    FunctionModule,
    compute_relative_error,
    create_seeded,
    deploy_expecting_failure,
    deploy_to_bundle,
    get_op_types,
    parse_onnx_text,
    run_bundle,
    run_cli,
    sample_normal,
)
from torch import nn

import actforge
from actforge.exporters.calibration import gemm
from actforge.exporters.sources.base import ModuleSource


def test_internal_float64_is_validated_as_fp32():
    bundle = deploy_to_bundle(FunctionModule(lambda x: x.double().tanh() * 0.1), sample_normal(32, 8), "fp32")
    assert {value.dtype for node in bundle.load_model().graph for value in node.outputs} == {ir.DataType.FLOAT}
    assert deploy_expecting_failure(
        FunctionModule(lambda x: (x.double() + 1e7 - 1e7).float()), sample_normal(32, 8), "fp32"
    )


@pytest.mark.parametrize("keepdim", [False, True])
def test_logsumexp_subtracts_the_maximum(keepdim):
    module = FunctionModule(lambda x: x.logsumexp(-1, keepdim))
    bundle = deploy_to_bundle(module, 100 * sample_normal(32, 8))
    assert "ReduceLogSumExp" not in get_op_types(bundle)
    x = np.float32([[200] * 8, [-np.inf] * 8, [-300] * 7 + [-np.inf]])
    np.testing.assert_allclose(run_bundle(bundle, x), module(torch.from_numpy(x)), rtol=2e-3)


def test_scalar_activation_is_not_lowered_to_a_plugin():
    module = FunctionModule(lambda x: x * x.mean().sigmoid())
    assert "Sigmoid" in get_op_types(actforge.export(module, torch.randn(2, 8), lowering="plugin").bundle)


@pytest.mark.parametrize(
    ("text", "command", "exit_code", "message"),
    [
        ("g (double[N, 4] x) => (double[N, 4] y) { y = Tanh(x) }", "deploy", 2, "not an FP32 model"),
        ("g (float[N, 4] x) => (float[N, 4] y, float[N, 4] x) { y = Tanh(x) }", "deploy", 2, "input and output"),
        ("g (float[8] x, int64[2] s) => (float[A, B] y) { y = Reshape(x, s) }", "build", 1, "'s': its values set"),
    ],
)
def test_inputs_unsupported_by_engines_are_rejected(text, command, exit_code, message):
    ir.save(parse_onnx_text(text), "model.onnx")
    result = run_cli(command, "model.onnx")
    assert (result.code, message in result.err) == (exit_code, True), result.err


def test_caller_torch_settings_do_not_affect_export():
    model = create_seeded(lambda: nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 256)))
    torch.set_float32_matmul_precision("medium")
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    try:
        with torch.autocast("cpu"), torch.inference_mode():
            assert actforge.deploy(
                model, sample_normal(2, 256), data=sample_normal(64, 256), precision="fp32,int8"
            ).passed
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.conv.fp32_precision = "tf32"


@pytest.mark.parametrize("layout", [lambda w: w, lambda w: w.T, lambda w: w.repeat(1, 2)[:, ::2]])
def test_fast_matmul_values_and_gradients_match_torch(layout):
    a, b = (torch.from_numpy(sample_normal(*shape)).requires_grad_() for shape in ((2, 256, 512), (512, 512)))
    with torch.enable_grad():
        actual_tensors, expected_tensors = (
            (y := matmul(a, layout(b)), *torch.autograd.grad(y.sin().sum(), (a, b)))
            for matmul in (gemm.run_matmul, torch.matmul)
        )
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert compute_relative_error(actual.detach().numpy(), expected.detach()) < 1e-4


def test_reference_output_matches_unmodified_pytorch():
    model, x = create_seeded(lambda: nn.Linear(1024, 1024)), sample_normal(32, 1024)
    np.testing.assert_array_equal(
        ModuleSource("", model, x).run_reference({"input": x})[0], model(torch.from_numpy(x)).detach()
    )
