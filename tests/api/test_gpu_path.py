"""Run each subcommand as a subprocess against the fake GPU."""

import json
import pathlib
import re
import shutil
import sys

import pytest
from machines import FakeGpuMachine
from support import REPOSITORY

import actforge
from actforge.runtime.host import machine
from actforge.runtime.report import speed

pytestmark = pytest.mark.skipif(machine.get_local_gpu() is not None, reason="this machine has a real GPU")

LOAD_SCRIPT = "print(actforge.load('out/fp16').runner)"


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    return FakeGpuMachine(tmp_path_factory.mktemp("records"))


@pytest.fixture(scope="module")
def _simulated_bundle(gpu, _deployed, tmp_path_factory):
    copy = shutil.copytree(_deployed, tmp_path_factory.mktemp("simulated") / "fp16")
    gpu.with_settings(arch=None).run_python(f"actforge.validate(actforge.build({str(copy)!r}))")
    return copy


@pytest.fixture
def simulated_bundle(_simulated_bundle):
    """A bundle that was built and validated on a machine without a GPU."""
    return shutil.copytree(_simulated_bundle, pathlib.Path("out/fp16"))


def read_verdict(path):
    return actforge.Bundle.open(path).manifest.verdict


@pytest.mark.parametrize("marker", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_gpu_tests_pass_on_the_fake_gpu(gpu, marker):
    files = [file for file in REPOSITORY.glob("tests/**/test_*.py") if re.search(r"mark\.gpu\b", file.read_text())]
    options = "-q", "-m", f"gpu and not hardware and {marker}", "-p", "no:cacheprovider"
    process = gpu.run(sys.executable, "-m", "pytest", *files, *options, cwd=REPOSITORY)
    assert "graph launched" in process.events
    assert "skipped" not in process.stdout


@pytest.mark.slow
def test_deploy_runs_each_engine_although_the_export_has_imported_polygraphy(gpu):
    script = """
import torch
from actforge.exporters.calibration import devices
devices._MIN_GPU_WEIGHT_COUNT = 0
torch.set_float32_matmul_precision("high")
small = {"hidden": 512, "intermediate": 512, "max_samples": 256, "out": "out"}
actforge.deploy("swiglu", precision="fp32,fp16,int8,fp8", **small)
actforge.deploy("ffn_relu", precision="auto", io="fp16", opt_shapes="x:2048x512", max_shapes="x:2048x512", **small)
assert "polygraphy" in sys.modules and torch.get_float32_matmul_precision() == "high"
assert actforge.deploy("gelu", hidden=64, precision="fp16,int8").passed
"""
    assert {event for event in gpu.run_python(script).events if "matmul" in event} == {"matmul in ieee"}
    for precision in ("fp32", "fp16", "int8", "fp8", "auto"):
        manifest = actforge.Bundle.open(f"out/{precision}").manifest
        assert manifest.verdict.describe() == "passed (engine ran on Fake GPU (sm89))"
        assert speed.summarize_speed(manifest).startswith("measured")
        assert (manifest.measured.fp16_microseconds is not None) == bool(
            manifest.recipe.is_quantized and manifest.low_precision_fraction
        )
    assert not speed.is_slower(manifest)


def test_validate_and_load_need_no_torch_and_free_all_gpu_memory(gpu, simulated_bundle):
    script = """
from fake_gpu import driver
assert actforge.validate("out").passed
with actforge.load("out/fp16") as model:
    assert all(np.isfinite(model(np.ones((3, 32), "f"))).all() for _ in range(5))
actforge.load("out/fp16")(np.ones((3, 32), "f"))
assert not driver.live and not {"torch", "polygraphy"} & set(sys.modules)
"""
    assert "graph launched" in gpu.run_python(script).events
    assert read_verdict(simulated_bundle).runner == "engine"


def test_only_the_first_load_on_a_gpu_validates_the_engine(gpu, simulated_bundle):
    assert gpu.run_python(LOAD_SCRIPT).stdout == "engine\n"
    assert read_verdict(simulated_bundle).engine_sha256
    assert "engine ran on Fake GPU" in (simulated_bundle / "README.md").read_text()
    gpu.with_settings(faults=["wrong"]).run_python(LOAD_SCRIPT)


@pytest.mark.slow
def test_load_validates_again_with_another_driver_or_gpu(gpu, simulated_bundle):
    gpu.run_python(LOAD_SCRIPT)
    shutil.copytree(simulated_bundle, "copy")
    assert (
        "failed on"
        in gpu.with_settings(faults=["wrong"], cuda=13010).run_python("actforge.load('copy')", code=1).stderr
    )
    assert (
        "failed on Fake GPU (sm86)"
        in gpu.with_settings(faults=["wrong"], arch=86).run_python(LOAD_SCRIPT, code=1).stderr
    )


@pytest.mark.parametrize("fault", ["wrong_generic", "wrong_specialised"])
def test_engine_with_wrong_generic_or_specialized_kernels_is_rejected(gpu, simulated_bundle, fault):
    assert "relative error" in gpu.with_settings(faults=[fault]).run_python(LOAD_SCRIPT, code=1).stderr
    assert read_verdict(simulated_bundle).status == "failed"


@pytest.mark.slow
def test_first_load_validation_works_without_the_custom_metric(gpu, simulated_bundle):
    bundle = actforge.Bundle.open(simulated_bundle)
    bundle.manifest.budget.metric = "mine"
    bundle.save()
    gpu.run_python(LOAD_SCRIPT)
    assert "failed on" in gpu.with_settings(faults=["wrong"]).run_python(LOAD_SCRIPT, code=1).stderr


def test_gpu_out_of_memory_leaves_the_verdict_unchanged(gpu, simulated_bundle):
    assert (
        "out of memory"
        in gpu.with_settings(faults=["out_of_memory"]).run_cli("validate", simulated_bundle, code=3).stderr
    )
    assert read_verdict(simulated_bundle).status == "passed"


@pytest.mark.parametrize("tensorrt_version", [None, pytest.param("11.1.0", marks=pytest.mark.slow)])
def test_engine_that_cannot_be_captured_runs_without_a_graph(gpu, simulated_bundle, tensorrt_version):
    script = "model = actforge.load(actforge.build('out')); [model(np.ones((3, 32), 'f')) for _ in range(5)]"
    assert (
        "graph launched"
        not in gpu.with_settings(faults=["uncapturable"], standard=tensorrt_version).run_python(script).events
    )


def test_outputs_with_data_dependent_shapes(gpu, simulated_bundle):
    script = """
import torch
model, simulation = actforge.load("out/fp16"), actforge.load("out/fp16", require="simulation")
for rows in (3, 3, 3, 3, 40):
    x = torch.randn(rows, 32)
    assert torch.equal(model(x), simulation(x)) and torch.equal(model(x.cuda()).cpu(), simulation(x))
"""
    gpu.with_settings(faults=["late_sizes"]).run_python(script)


def test_fp32_accumulation_is_applied_to_the_layer_with_the_largest_error(gpu):
    script = """
import torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(1024, 16), torch.nn.Tanh(), torch.nn.Linear(16, 8))
model[0].weight.data += torch.cat([torch.ones(512), -torch.ones(512)]) / 8  # Its terms cancel, but only at the end.
model[0].weight.data -= model[0].weight.mean(1, keepdim=True)
data = (torch.randn(64, 1024) * 0.25 + 2).half().float()
model.half().float()
actforge.deploy(model, data[:1], data=data, out="out")
"""
    gpu.with_settings(faults=["half_sums"]).run_python(script)
    manifest = actforge.Bundle.open("out/fp16").manifest
    assert (manifest.verdict.status, manifest.verdict.runner) == ("passed", "engine")
    assert [item.module for item in manifest.decisions if item.kind == "fp32_accumulation"] == ["0"]


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "reason"), [({"cuda": 12040}, "CUDA 12.4.*R580"), ({"arch": 61}, "sm61.*Turing")])
def test_old_driver_or_gpu_falls_back_to_simulation_with_the_reason(gpu, settings, reason):
    outdated_gpu = gpu.with_settings(**settings)
    sizes = "--hidden", 1024, "--intermediate", 512, "--max-samples", 64
    assert re.search(
        reason, outdated_gpu.run_cli("deploy", "ffn_relu", *sizes, "--precision", "int8", "--out", "out").stdout
    )
    assert re.search(reason, read_verdict("out/int8").why_simulated)
    loaded = outdated_gpu.run_python("print(actforge.load('out/int8').runner, actforge.doctor().verdicts)")
    assert loaded.stdout.startswith("simulation")
    assert re.search(reason, loaded.stderr) and re.search(reason, loaded.stdout)
    assert re.search(reason, outdated_gpu.run_cli("validate", "out", "--require", "engine", code=3).stderr)


@pytest.mark.slow
def test_h100_runs_tensorrt_rtx_if_its_engines_load_and_pass(gpu):
    h100, arguments = gpu.with_settings(arch=90), ("deploy", "relu", "--hidden", 32, "--out", "out")
    h100.run_cli(*arguments)
    manifest = actforge.Bundle.open("out/fp16").manifest
    assert (manifest.engine.builder, manifest.engine.gpus, manifest.verdict.runner) == ("rtx", ["sm90"], "engine")
    assert "`tensorrt` extra" in h100.with_settings(faults=["wrong"]).run_cli(*arguments, code=1).stderr


@pytest.mark.slow
def test_h100_that_loads_no_engine_suggests_the_tensorrt_extra_before_export(gpu):
    h100 = gpu.with_settings(arch=90, faults=["unsupported"])
    pathlib.Path("net.py").write_text("open('ran', 'w')")
    assert "`tensorrt` extra" in h100.run_cli("deploy", "net.py:make", code=3).stderr
    assert (
        "10.16.0 is installed" in h100.with_settings(standard="10.16.0").run_cli("deploy", "net.py:make", code=3).stderr
    )
    assert not pathlib.Path("ran").exists()


@pytest.mark.parametrize(
    ("faults", "installs"), [(["unsupported"], True), pytest.param([], False, marks=pytest.mark.slow)]
)
def test_make_demo_installs_standard_tensorrt_where_the_gpu_needs_it(gpu, faults, installs):
    overrides = f"ACTFORGE={sys.executable} -m actforge", "PIP=echo pip"
    process = gpu.with_settings(arch=90, faults=faults).run(
        "make", "-s", "-C", REPOSITORY, "tensorrt-if-needed", "INSTALLED=", *overrides
    )
    assert ("tensorrt]" in process.stdout) == installs


@pytest.mark.parametrize(
    ("version", "arch", "builder"),
    [("11.1.0", 90, "tensorrt"), pytest.param("10.16.0", 89, "rtx", marks=pytest.mark.slow)],
)
def test_standard_tensorrt_is_the_default_only_if_it_is_new_enough(gpu, simulated_bundle, version, arch, builder):
    gpu.with_settings(standard=version, arch=arch).run_python("actforge.validate(actforge.build('out'))")
    manifest = actforge.Bundle.open(simulated_bundle).manifest
    assert (manifest.engine.builder, manifest.verdict.runner) == (builder, "engine")


def test_standard_tensorrt_engine_is_rejected_on_another_gpu_model_and_warnings_are_logged(gpu, simulated_bundle):
    standard_gpu = gpu.with_settings(standard="11.1.0", faults=["warnings"])
    script = "for _ in range(2): actforge.validate(actforge.build('out'))"
    assert standard_gpu.run_python(script).stderr.splitlines() == [
        *(f"TensorRT: Fake builder warning {index}." for index in range(5)),
        "The builder logged 3 more warnings, at DEBUG level.",
        "TensorRT: Fake runtime warning.",
    ]
    assert actforge.Bundle.open(simulated_bundle).manifest.engine.gpu_model == "Fake GPU"
    process = standard_gpu.with_settings(name="Other GPU").run_cli("validate", "out", code=3)
    assert "for the GPU model Fake GPU" in " ".join(process.stderr.split())


@pytest.mark.parametrize(
    ("torch_cuda", "names"),
    [(True, ["FP16 engine", "PyTorch eager, FP16"]), pytest.param(False, ["FP16 engine"], marks=pytest.mark.slow)],
)
def test_bench_times_the_engine(gpu, simulated_bundle, torch_cuda, names):
    process = gpu.with_settings(torch_cuda=torch_cuda).run_cli(
        "bench", simulated_bundle, "--peers", "eager", "--seconds", 0.01, "--json"
    )
    (latency,) = json.loads(process.stdout)
    assert [item["name"] for item in latency["timings"]] == names
    assert latency["device"] == "Fake GPU (sm89)"


def test_make_gpu_continues_after_a_failure_and_skips_tensorrt_steps(gpu):
    steps = "calibration", "catalog", "kernel speed"
    command = sys.executable, REPOSITORY / "benchmarks/gpu_proof.py", "--only", *steps, "--limit", 0.1
    gpu.with_settings(arch=90, faults=["unsupported"]).run(*command, code=1)
    results = pathlib.Path("gpu-results.md").read_text()
    assert results.startswith("# Results on Fake GPU (sm90)")
    outcomes = [re.search(rf"\| {step} \| (\w+ \w+)", results)[1] for step in steps]
    assert outcomes == ["ran out", "left out", "ran out"]


def test_cuda_backend_validates_and_reports_a_cpu_fallback(gpu):
    script = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 64)).eval()
data = torch.randn(128, 64)
actforge.deploy(model, data[:2], data=data, backend="onnxruntime-cuda", precision="fp32,fp16,int4", out="mlp")
actforge.bench("mlp/int4", peers="fp16", seconds=0.01)
open("softsign.onnx", "wb").write(__import__("onnx").parser.parse_model(
    '<ir_version: 10, opset_import: ["": 20]> g (float[N, 4] x) => (float[N, 4] y) { y = Softsign(x) }'
).SerializeToString())
actforge.deploy("softsign.onnx", backend="onnxruntime-cuda", precision="fp32", out="softsign")
"""
    gpu.run_python(script)
    int4 = actforge.Bundle.open("mlp/int4")
    assert int4.manifest.verdict.runner == "onnxruntime-cuda" and int4.manifest.measured.fp16_microseconds
    assert [node.op_type for node in int4.load_model().graph].count("MatMulNBits") == 2
    assert [timing.name for timing in int4.manifest.latency.timings] == ["INT4 session", "FP16 session"]
    assert int4.manifest.session_profile.cpu_fallback_nodes == []
    assert actforge.Bundle.open("softsign/fp32").manifest.session_profile.cpu_fallback_nodes == ["/Softsign"]
    with pytest.raises(actforge.UnavailableError, match="needs an NVIDIA GPU"):
        actforge.load("mlp/fp16")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "runner"),
    [
        ({}, "engine"),
        ({"lowering": "plugin", "plugin_fallback": True}, "engine"),
        ({"backend": "onnxruntime-cuda"}, "onnxruntime-cuda"),
    ],
)
def test_replaced_activation_is_fitted_and_timed_on_the_gpu(gpu, options, runner):
    script = f"""
from actforge.exporters.calibration import devices
devices._MIN_GPU_WEIGHT_COUNT = 0
small = dict(hidden=32, max_samples=64, out="out")
actforge.deploy("swiglu", replace_activation="silu=hardswish", budget=0.3, **small, **{options})
"""
    process = gpu.run_python(script)
    manifest = actforge.Bundle.open("out/fp16").manifest
    assert "matmul in ieee" in process.events
    assert (manifest.verdict.status, manifest.verdict.runner) == ("passed", runner)
    assert manifest.original_latency.is_measured and manifest.measured.fp16_microseconds is None


@pytest.mark.slow
def test_cuda_backend_generates(gpu):
    script = f"""
sys.path.insert(0, {str(REPOSITORY / "tests")!r})
import language_models
llama = language_models.create_tiny_model("llama")
(prompt,) = language_models.create_prompts(5)
with actforge.load(language_models.deploy_language_model(llama, backend="onnxruntime-cuda")) as loaded:
    assert loaded.generate(prompt, 8) == language_models.generate_greedy(llama, prompt, 8)
"""
    assert "uploaded to cuda" in gpu.run_python(script).events


def test_onnx_runtime_cuda_version_mismatch_is_reported(gpu, simulated_bundle):
    script = """
import onnxruntime
onnxruntime.cuda_version, onnxruntime.preload_dlls = "12.2", lambda: None
session = onnxruntime.InferenceSession
onnxruntime.InferenceSession = lambda path, *_, **__: session(path, providers=["CPUExecutionProvider"])
actforge.validate("out", require="onnxruntime-cuda")
"""
    assert "built for CUDA 12, and the CUDA libraries here are version 13" in gpu.run_python(script, code=1).stderr


def test_driver_reports_the_gpu_and_its_errors(gpu):
    script = """
from actforge.runtime.host import driver, machine
assert machine.get_local_gpu() == machine.Gpu("Fake GPU", "sm89", (13, 0))
with driver.use_primary_context():
    driver.call_function("cuMemAlloc", 0)
"""
    assert "cuMemAlloc failed with CUDA_ERROR_INVALID_VALUE" in gpu.run_python(script, code=1).stderr


def test_missing_cuda_bindings_is_reported(gpu):
    script = """
sys.modules["cuda.bindings.driver"] = None
from actforge.runtime.host import machine
assert machine.get_local_gpu() is None
print(machine.explain_gpu_incompatibility("rtx"))
"""
    assert "cuda-bindings is not installed" in gpu.run_python(script).stdout


def test_fake_tensorrt_methods_match_the_real_bindings(gpu):
    script = """
import importlib.util, inspect, pathlib, re, tensorrt_rtx
from fake_gpu import caches, engines
standard = pathlib.Path(importlib.util.find_spec("tensorrt_bindings").origin).with_name("tensorrt.so").read_bytes()
for fake_class in (
    *(engines.Runtime, engines.ICudaEngine, engines.IRuntimeConfig, engines.IExecutionContext, engines.EngineInspector),
    *(caches.IRuntimeCache, caches.ITimingCache, caches.IBuilderConfig),
):
    for name, fake_member in vars(fake_class).items():
        if name[0] != "_":
            real_member = getattr(getattr(engines.real, fake_class.__name__), name)
            if inspect.isfunction(fake_member):
                overloads = re.findall(rf"{name}\\((self.*)\\) ->", real_member.__doc__)
                known = [re.findall(r"(?:^|, )(\\w+): ", overload) for overload in overloads]
                assert list(inspect.signature(fake_member).parameters) in known, name
            code = getattr(getattr(fake_member, "fset", fake_member), "__code__", None)
            assert name.encode() in standard or "standard TensorRT" in inspect.getsource(code), name
"""
    gpu.run_python(script)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        ("context.execute_async_v3(0)", "default stream"),
        ("context.set_tensor_address('x', x + 4); context.execute_async_v3(stream)", "not aligned"),
        ("context.execute_async_v3(stream); driver.call_function('cuMemFree', x)", "still uses it"),
        (
            "context.execute_async_v3(stream); context.execute_async_v3(driver.call_function('cuStreamCreate', 1))",
            "two streams",
        ),
        ("context.set_input_shape('x', (9, 32)); context.execute_async_v3(stream)", "live GPU memory"),
    ],
)
def test_fake_gpu_terminates_a_process_on_api_misuse(gpu, simulated_bundle, misuse, message):
    script = f"""
from actforge.runtime.host import driver
from actforge.runtime.execution.engine import EngineRunner
runner = EngineRunner(actforge.Bundle.open("out/fp16"))
runner.run({{"x": np.ones((2, 32), "f")}})
with driver.use_primary_context():
    stream, x = runner._device.stream, runner._device.reserve_buffer(("input", "x"), 0)
    context = runner._contexts.get_context((("x", (2, 32)),), stream)
    {misuse}
"""
    assert message in gpu.run_python(script, code=70).stderr
