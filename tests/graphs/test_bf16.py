import ml_dtypes
import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from support import (
    CatastrophicCancellation,
    FunctionModule,
    compute_mac_fraction,
    compute_relative_error,
    create_seeded,
    create_stack_with,
    deploy_to_bundle,
    parse_onnx_text,
    run_bundle,
    run_cli,
    sample_normal,
    simulate_graph,
)
from torch import nn

import actforge
from actforge.runtime.formats import BF16


def test_bf16_rounding_matches_torch():
    x = sample_normal(4096) * np.geomspace(1e-38, 1e37, 4096, dtype=np.float32)
    np.testing.assert_array_equal(BF16.round_values(x), torch.from_numpy(x).bfloat16().float())
    assert len(BF16.enumerate_values()) == 65536 - 256


def test_simulation_rounds_between_nodes():
    text = (
        "g (float[N] x) => (float[N] y) { h = Cast<to = 16>(x)  s = Add(h, one)  d = Sub(s, one)  y = Cast<to = 1>(d) }"
    )
    model = parse_onnx_text(text, constants={"one": np.array(1, ml_dtypes.bfloat16)})
    assert simulate_graph(model, x=np.float32([0.001, 0.01])).tolist() == [0, 2**-7]


def test_values_beyond_fp16_range_need_no_transform_and_run_in_onnx_runtime():
    module = create_seeded(
        lambda: nn.Sequential(nn.Conv1d(4, 8, 3), nn.ReLU(), actforge.nn.ReGLU(16), nn.LayerNorm(16))
    )
    data = 1e5 * sample_normal(64, 4, 18)
    bundle = deploy_to_bundle(module, data, "bf16")
    assert (compute_mac_fraction(bundle, "bf16"), bundle.manifest.decisions) == (1, [])
    weights = [value for value in bundle.load_model().graph.initializers.values() if len(value.shape) > 1]
    assert {value.dtype for value in weights} == {ir.DataType.BFLOAT16}
    session = onnxruntime.InferenceSession(bundle.path / "model.onnx", providers=["CPUExecutionProvider"])
    assert compute_relative_error(session.run(None, {"input": data[:4]})[0], run_bundle(bundle, data[:4])) < 1e-2
    assert (
        1e-3 < compute_relative_error(run_bundle(bundle, data[:4]), module(torch.from_numpy(data[:4])).detach()) < 2e-2
    )
    assert {item.precision for item in bundle.manifest.trace.modules} == {"bf16"}


def test_cancellation_is_kept_in_fp32_and_masks_are_clamped():
    masked = FunctionModule(
        lambda x, inner: inner(x).masked_fill(x[:, :8] > -9, torch.finfo().min).softmax(-1) + inner(x),
        create_stack_with(CatastrophicCancellation()),
    )
    decisions = deploy_to_bundle(masked, sample_normal(64, 32), "bf16").manifest.decisions
    assert {"mask_clamped", "kept_in_fp32"} <= {item.kind for item in decisions}


def test_plugin_accepts_bf16():
    options = {"lowering": "plugin", "plugin_fallback": True, "builder": "rtx"}
    bundle = actforge.deploy("swiglu", hidden=32, precision="bf16", **options).bundle
    (node,) = (node for node in bundle.load_model().graph if node.domain)
    assert '"bf16"' in node.attributes.get_string("kernel")
    onnxruntime.InferenceSession(bundle.path / "model.onnx", providers=["CPUExecutionProvider"])


def test_turing_is_rejected_before_export():
    result = run_cli("deploy", "relu", "--precision", "bf16", "--builder", "rtx", "--gpu", "sm75")
    assert (result.code, "BF16 needs sm80" in result.err) == (3, True)


@pytest.mark.slow
@pytest.mark.gpu
def test_engine_passes_validation():
    assert actforge.deploy("swiglu", hidden=64, precision="bf16").bundle.manifest.verdict.runner == "engine"
