"""Deploying, loading and packaging bundles of the CPU backend."""

import json
import pathlib
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from language_models import create_prompts, create_tiny_model, deploy_language_model, generate_greedy
from support import compute_relative_error, find_first_node, inject_fault, read_file_tree, run_cli, sample_normal

import actforge
from actforge.graphs import edit
from actforge.runtime.execution import onnx_runtime, timing
from actforge.runtime.execution.onnx_runtime import CpuRunner

CPU = {"backend": "onnxruntime-cpu"}
FLAGS = "--backend", "onnxruntime-cpu"


@pytest.fixture(scope="module")
def _cpu_bundles(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cpu")
    actforge.deploy("swiglu", hidden=64, precision="fp32,int8", max_samples=256, out=directory, **CPU)
    return directory


@pytest.fixture
def cpu_bundle(_cpu_bundles):
    return actforge.Bundle.open(shutil.copytree(_cpu_bundles, pathlib.Path("out")) / "int8")


def test_bundle_has_a_cpu_verdict_measured_latencies_and_no_engine(cpu_bundle):
    manifest = cpu_bundle.manifest
    assert (manifest.verdict.status, manifest.verdict.runner, manifest.engine) == ("passed", "onnxruntime-cpu", None)
    assert manifest.measured.microseconds > 0 and manifest.measured.fp32_microseconds > 0
    assert (
        f"{manifest.measured.pytorch_microseconds / manifest.measured.microseconds:.2f} times"
        in run_cli("explain", "out").out
    )
    layers = {"gate_proj", "up_proj", "down_proj"}
    assert layers <= {item.module for item in manifest.session_profile.modules}
    (explanation,) = json.loads(run_cli("explain", cpu_bundle.path, "--json").out)
    assert layers <= {item["module"] for item in explanation["measured_latencies"]}
    assert layers <= {item["module"] for item in explanation["modules"]}
    assert 'id="measured-modules"' in (cpu_bundle.path / "report.html").read_text()
    assert run_cli("build", "out").code == 2


@pytest.mark.slow
def test_catalog_passes_and_prints_each_mobile_variant_beside_its_counterpart():
    process = run_cli("deploy", "--all", *FLAGS, "--precision", "int8", "--hidden", 32, "--max-samples", 256)
    assert process.code == 0, process.err
    assert f"{len(actforge.CATALOG)} of {len(actforge.CATALOG)} passed" in process.out
    for name, entry in actforge.CATALOG.items():
        if entry.mobile:
            assert any(f"{entry.mobile} takes" in line and f"and {name} " in line for line in process.out.splitlines())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"precision": "fp16"}, "slower than fp32"),
        ({"precision": "fp8"}, "no FP8"),
        ({"precision": "int8", "backend": "onnxruntime-cuda"}, "does not fuse"),
        ({"precision": "int8", "pin": {"*": "fp16"}}, "precision fp16"),
        ({"backend": "onnxruntime"}, "Unknown `backend=` value"),
        ({"lowering": "plugin"}, "`lowering=`"),
        ({"gpu": "sm89"}, "`gpu=`"),
        ({"require": "simulation"}, "runs only there"),
    ],
)
def test_inapplicable_options_are_rejected_with_the_cause(options, cause):
    with pytest.raises(actforge.InputError, match=cause):
        actforge.deploy("swiglu", **CPU | options)


@pytest.mark.parametrize(
    ("opt_speedup", "min_speedup", "quantized_fraction"),
    [(2, 2, 1), pytest.param(1.01, 2, 0, marks=pytest.mark.slow), pytest.param(2, 0.9, 0, marks=pytest.mark.slow)],
)
def test_auto_keeps_fp32_unless_it_is_measured_faster(monkeypatch, opt_speedup, min_speedup, quantized_fraction):
    speedups, compare = iter([opt_speedup, min_speedup]), timing.compare_latencies

    def compare_with_fixed_speedups(calls, seconds, max_rounds=None):
        if len(calls) == 2 and max_rounds is None:
            return [100, 100 * next(speedups)]
        return compare(calls, 0)

    monkeypatch.setattr(timing, "compare_latencies", compare_with_fixed_speedups)
    bundle = actforge.deploy("ffn_relu", hidden=32, precision="auto", pin={"*": "int8"}, max_samples=128, **CPU).bundle
    assert bundle.passed and bundle.manifest.low_precision_fraction == quantized_fraction
    assert any(node.op_type == "QuantizeLinear" for node in bundle.load_model().graph) == bool(quantized_fraction)


def test_first_load_on_another_processor_validates_again(cpu_bundle, monkeypatch):
    inject_fault(cpu_bundle, lambda graph: edit.append_node(find_first_node(graph, "Sigmoid").outputs[0], "Mul", 0.5))
    actforge.load(cpu_bundle).close()
    monkeypatch.setattr(onnx_runtime, "describe_cpu", lambda: "Other (x86_64, avx512_vnni)")
    with pytest.raises(actforge.InputError, match="failed on Other"):
        actforge.load(cpu_bundle)
    actforge.load("out/fp32").close()
    assert actforge.Bundle.open("out/fp32").manifest.verdict.device.startswith("Other")


def test_load_takes_a_thread_count_and_checks_every_new_shape(cpu_bundle):
    script = "import actforge, sys; actforge.load('out/int8', threads=1); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
    x = sample_normal(4, 64)
    with actforge.load(cpu_bundle, threads=1) as run:
        assert run._runner.session.get_session_options().intra_op_num_threads == 1
        np.testing.assert_array_equal(run(x), run(np.asfortranarray(x)))
        np.testing.assert_array_equal(run(x), run(torch.from_numpy(x)))
        for invalid in (x.astype(np.float64), x[:, :63], x[:0]):
            with pytest.raises(actforge.InputError):
                run(invalid)
    with pytest.raises(actforge.InputError, match="closed"):
        run(x)
    with pytest.raises(actforge.InputError, match="threads"):
        actforge.load(cpu_bundle, threads=0)


def test_bundle_of_another_backend_is_replaced_only_on_request(cpu_bundle):
    before, arguments = read_file_tree("out"), ("export", "relu", "--hidden", 8, "--precision", "fp32", "--out", "out")
    process = run_cli(*arguments)
    assert (process.code, "onnxruntime-cpu" in process.err, read_file_tree("out")) == (2, True, before)
    assert run_cli(*arguments, "--replace").code == 0
    assert run_cli(*arguments, *FLAGS).code == 2


def test_simulated_bundle_names_the_cpu_backend_once(bundle):
    script = f"import actforge; [actforge.load({str(bundle)!r}) for _ in range(2)]"
    warnings = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr
    assert warnings.count("backend='onnxruntime-cpu'") == (not actforge.doctor().runs_engines)


def test_bench_and_package(cpu_bundle):
    (benchmarked,) = actforge.bench(cpu_bundle.path, peers="eager,fp16,onnxruntime", seconds=0.01)
    names = [item.name for item in benchmarked.manifest.latency.timings]
    assert names == ["INT8 session", "FP32 session", "PyTorch eager, FP32"]
    (packaged,) = actforge.package(cpu_bundle.path, triton="models")
    config = (packaged.path / "config.pbtxt").read_text()
    assert packaged.backend == "onnxruntime" and "KIND_CPU" in config and "optimization" not in config


@pytest.mark.slow
def test_matrix_takes_the_backend_and_finds_its_bundle_up_to_date():
    pathlib.Path("matrix.toml").write_text('backend = "onnxruntime-cpu"\n[[models]]\nsource = "relu6"\nhidden = 8')
    assert actforge.deploy_matrix("matrix.toml").bundle.manifest.verdict.runner == "onnxruntime-cpu"
    assert len(actforge.deploy_matrix("matrix.toml").skipped) == 1


class Recurrent(torch.nn.Module):
    def forward(self, x, state):
        updated = torch.tanh(x + 0.5 * state)
        return {"y": 2 * updated, "next_state": updated}


def test_state_persists_between_steps():
    x, state = sample_normal(2, 8), sample_normal(2, 8, seed=1)
    example = torch.from_numpy(x), torch.from_numpy(state)
    with actforge.load(actforge.deploy(Recurrent(), example, feedback={"next_state": "state"}, **CPU)) as run:
        run.start(state)
        for _ in range(3):
            state = np.tanh(x + 0.5 * state)
            assert compute_relative_error(run.step(x), 2 * state) < 1e-5


@pytest.mark.parametrize(
    "family", ["llama", pytest.param("gemma2", marks=pytest.mark.slow), pytest.param("t5", marks=pytest.mark.slow)]
)
def test_greedy_text_equals_that_of_transformers_while_the_cache_grows(family):
    model, texts = create_tiny_model(family), create_prompts(3, 20)
    with actforge.load(deploy_language_model(model, **CPU)) as loaded:
        assert loaded.generate(texts, 40) == [generate_greedy(model, text, 40) for text in texts]


def test_int4_generation_uses_matmul_nbits_and_updates_its_cache_inplace(monkeypatch):
    model = create_tiny_model("llama", hidden_size=64, intermediate_size=128, initializer_range=0.05)
    bundle = deploy_language_model(model, "int4", **CPU)
    operators = {name for item in bundle.manifest.session_profile.modules for name in item.operators}
    assert {"MatMulNBits", "Attention", "SimplifiedLayerNormalization"} <= operators
    assert bundle.manifest.session_profile.unfused_layers == []
    addresses, step = [], CpuRunner._step

    def record_addresses(runner, *arguments):
        addresses.append([value.data_ptr() for value in runner._device_state.values()])
        return step(runner, *arguments)

    monkeypatch.setattr(CpuRunner, "_step", record_addresses)
    with actforge.load(bundle) as loaded:
        assert len(loaded.generate(create_prompts(4)[0], 12)) == len(addresses) == 12
    assert addresses == addresses[:1] * 12


@pytest.mark.parametrize(("family", "precision"), [("gpt2", "int8"), ("mixtral", "int4"), ("mixtral", "auto")])
@pytest.mark.slow
def test_other_quantized_models_generate(family, precision):
    assert deploy_language_model(create_tiny_model(family, initializer_range=0.05), precision, **CPU).passed
