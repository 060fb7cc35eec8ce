import json
import pathlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import FunctionModule, compute_relative_error, deploy_to_bundle, run_bundle, run_cli, sample_normal

import actforge
from actforge.api.bench import compare_with_baseline
from actforge.runtime.bundle.manifest import Timing
from actforge.runtime.engine.inspector import check_node_precisions
from actforge.runtime.formats import RECIPES
from actforge.runtime.host import machine

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def test_loaded_model_returns_the_input_type_and_validates_inputs(bundle):
    x = sample_normal(3, 32)
    with actforge.load(bundle) as model:
        assert isinstance(model(x), np.ndarray)
        assert isinstance(model(x=torch.from_numpy(x)), torch.Tensor)
        for invalid in (x.astype(np.float64), torch.from_numpy(x).bfloat16()):
            with pytest.raises(actforge.InputError, match="must be float32"):
                model(invalid)
        with pytest.raises(actforge.InputError, match="Expected"):
            model(x, x)
    with pytest.raises(actforge.InputError, match="closed"):
        model(x)


@pytest.mark.parametrize("device", DEVICES)
def test_results_are_not_overwritten_by_later_calls(bundle, device):
    inputs = [sample_normal(row_count, 32, seed=seed) for seed, row_count in enumerate([1, 1, 256, *[7] * 8, 1])]
    with actforge.load(bundle) as model:
        results = [model(torch.from_numpy(x).to(device)) for x in inputs]
        with pytest.raises(actforge.InputError, match=r"257x32, outside the profile \[1\.\.256\]x32"):
            model(torch.zeros(257, 32, device=device))
    for x, y in zip(inputs, results, strict=True):
        assert y.device.type == device
        assert compute_relative_error(y.cpu().numpy(), run_bundle(bundle, x)) < 5e-3


@pytest.mark.parametrize("device", DEVICES)
def test_out_buffer_is_reused_and_validated(bundle, device):
    x, out = torch.empty(4, 32, device=device), torch.empty(4, 32, device=device)
    with actforge.load(bundle) as model:
        for seed in range(6):  # On a GPU, the later calls replay a graph.
            x.copy_(torch.from_numpy(sample_normal(4, 32, seed=seed)))
            assert model(x, out=out) is out
            assert compute_relative_error(out.cpu().numpy(), run_bundle(bundle, x.cpu().numpy())) < 5e-3
        for other in (np.empty((4, 32), np.float32), torch.empty(32, 4, device=device).T, x):
            assert model(x.T.contiguous().T if other is not x else x, out=other) is other
            assert compute_relative_error(torch.as_tensor(other).cpu().numpy(), out.cpu().numpy()) < 1e-3
        for invalid in (out[:2], out.double(), (out, out), "text"):
            with pytest.raises(actforge.InputError, match="out= needs"):
                model(x, out=invalid)


@pytest.mark.parametrize("device", DEVICES)
def test_concurrent_calls_return_independent_results(bundle, device):
    inputs = [sample_normal(1 + seed % 9, 32, seed=seed) for seed in range(48)]

    def call_model(x):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return model(torch.from_numpy(x).to(device)).cpu().numpy()

    with actforge.load(bundle) as model, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call_model, inputs))
        assert all(compute_relative_error(y, model(x)) < 5e-3 for x, y in zip(inputs, results, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("warmup_count", [1, 4])
def test_call_can_be_captured_in_a_caller_cuda_graph(bundle, warmup_count):
    x, graph = torch.zeros(4, 32, device="cuda"), torch.cuda.CUDAGraph()
    with actforge.load(bundle) as model:
        for _ in range(warmup_count):
            model(x)
        with torch.cuda.graph(graph):
            y = model(x)
        for row_count in (4, 9):  # Other calls must not modify the captured context.
            model(torch.zeros(row_count, 32, device="cuda"))
        x.copy_(torch.from_numpy(sample_normal(4, 32)))
        graph.replay()
        assert compute_relative_error(y.cpu().numpy(), run_bundle(bundle, sample_normal(4, 32))) < 5e-3


@pytest.mark.gpu
def test_capture_without_warmup_at_the_shape_is_rejected(bundle):
    x = torch.zeros(4, 32, device="cuda")
    expect_error = pytest.raises(actforge.InputError, match="once at this shape")
    with actforge.load(bundle) as model, torch.cuda.graph(torch.cuda.CUDAGraph()), expect_error:
        model(x)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_integer_scalar_and_boolean_outputs(device):
    module, x = FunctionModule(lambda x: (x.argmax(-1), x.sum(), x > 0)), sample_normal(5, 4)
    with actforge.load(deploy_to_bundle(module, sample_normal(32, 4), "fp32")) as model:
        for inputs in (x, x, x, x, -np.abs(x), np.abs(x)):
            inputs = torch.from_numpy(inputs)
            for actual, expected in zip(model(inputs.to(device)), module(inputs), strict=True):
                torch.testing.assert_close(actual.cpu(), expected)


@pytest.mark.gpu
def test_more_shapes_than_cached_contexts_and_misaligned_input(bundle):
    with actforge.load(bundle) as model:
        for row_count in [*range(2, 14)] * 2:
            x = sample_normal(row_count, 32)
            assert compute_relative_error(model(x), run_bundle(bundle, x)) < 5e-3
            assert (
                compute_relative_error(model(torch.from_numpy(x).cuda()[1:]).cpu().numpy(), run_bundle(bundle, x[1:]))
                < 5e-3
            )


@pytest.mark.skipif(machine.get_local_gpu() is not None, reason="this machine has a GPU")
def test_bench_times_cpu_runners(bundle):
    (result,) = json.loads(run_cli("bench", bundle, "--seconds", 0.01, "--json").out)
    names = ["PyTorch eager, FP32", "torch.compile, FP32", "ONNX Runtime, FP16"]
    assert [item["name"] for item in result["timings"]] == names
    assert all(0 < item["median_ms"] <= item["p99_ms"] for item in result["timings"])
    assert "No engine ran" in result["notes"][0]
    reopened = actforge.Bundle.open(bundle)
    assert reopened.passed
    assert reopened.manifest.latency.shapes == "x:64x32"
    assert actforge.build(bundle).bundle.manifest.latency is None


def test_bench_executes_a_user_file_only_with_the_source_option():
    pathlib.Path("net.py").write_text(
        "import torch\nopen('ran', 'w')\ndef make(): return torch.nn.Linear(4, 4), torch.randn(1, 4)"
    )
    assert run_cli("deploy", "net.py:make", "--out", "out").code == 0
    pathlib.Path("ran").unlink()
    options = "out", "--peers", "eager", "--seconds", 0.01
    assert "Give the model with --source" in run_cli("bench", *options).out
    assert not pathlib.Path("ran").exists()
    assert "left out" not in run_cli("bench", *options, "--source", "net.py:make").out
    assert run_cli("bench", "out", "--peers", "eagre").code == 2


@pytest.mark.slow
@pytest.mark.gpu
def test_bench_compares_int8_with_fp16_on_a_gpu():
    actforge.deploy("swiglu", hidden=64, precision="fp16,int8", out="out")
    latency = actforge.bench("out/int8", peers="eager,fp16", seconds=0.05)[0].manifest.latency
    assert {"INT8 engine", "FP16 engine", "PyTorch eager, FP16"} <= {item.name for item in latency.timings}
    assert "of the graph's 3 INT8 layers" in latency.notes[-1]


@pytest.mark.parametrize(
    ("int8_ms", "message"), [(0.5, "2.00 times the speed"), (0.99, "not faster"), (2, "not faster")]
)
def test_baseline_comparison_reports_whether_int8_is_faster(int8_ms, message):
    times = {"INT8 engine": int8_ms, "FP16 engine": 1}
    assert message in compare_with_baseline(
        [Timing(name=k, median_ms=v, p99_ms=v, calls=9) for k, v in times.items()], RECIPES["int8"]
    )


def test_inspector_distinguishes_int8_compute_from_int8_weights():
    def create_layer(names, tactic, kind="gemm"):
        metadata = "\x1f".join(f"[ONNX Layer: {name}]" for name in names)
        return {"Metadata": metadata, "TacticName": tactic, "LayerType": kind, "Inputs": [{"Format/Datatype": "Int8"}]}

    layers = [
        create_layer(["a[0]/Gemm", "b/Gemm"], "sm80_xmma_gemm_i8f32_i8i32_f32_tn", "fusion"),
        create_layer(["c/Gemm"], "sm90_xmma_gemm_f16f16_f16f32_f32_tn"),
        create_layer(["d/Conv"], "", "CaskConvolution"),
        "only a name",
    ]
    runs_in_int8 = check_node_precisions("int8", layers, ["a[0]/Gemm", "b/Gemm", "c/Gemm", "d/Conv", "e/Conv"])
    assert list(runs_in_int8.values()) == [True, True, False, True, None]
