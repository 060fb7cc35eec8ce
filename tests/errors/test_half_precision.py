"""Models whose own code casts to 16 bits or uses autocast."""

import copy
import threading

import pytest
import torch
from support import FunctionModule, compute_relative_error, create_seeded, deploy_to_bundle, sample_normal
from torch import nn

import actforge
from actforge.exporters.capture.rewrites.half_precision import compute_in_fp32

DATA, FRESH = sample_normal(128, 16), torch.from_numpy(sample_normal(8, 16, seed=1))
TABLE = torch.linspace(-1, 1, 16).bfloat16()
slow = pytest.mark.slow


def create_mlp():
    return create_seeded(lambda: nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)))


def run_with_autocast(x, network):
    with torch.autocast("cpu", torch.bfloat16):
        hidden = network(x)
        with torch.autocast("cpu", enabled=False):
            return hidden.float().tanh()


@torch.autocast("cpu", torch.float16)
def run_decorated(x, network):
    return network(x)


def run_with_cuda_autocast(x, network):
    with torch.autocast("cuda"), torch.autocast("cuda", enabled=False):
        return network(x)


def run_every_cast(x, network):
    y = x.half()
    y += 1  # This must not change x.
    scores = x.softmax(-1, dtype=torch.float16) + torch.ones(16, dtype=torch.float16)
    terms = y, scores, x.type(torch.HalfTensor), x.type("torch.HalfTensor"), x.to(device="cpu", dtype=torch.half)
    return network(sum(term.float() for term in terms) + x + torch.cat([TABLE, TABLE])[:16])


def run_half_submodule(x, first, second):
    return second(first(x).type_as(second[0].weight)).type_as(x)


MODELS = {
    "autocast": (lambda: FunctionModule(run_with_autocast, create_mlp()), ["bf16"]),
    "decorator": (lambda: FunctionModule(run_decorated, create_mlp()), ["fp16"]),
    "casts": (lambda: FunctionModule(run_every_cast, create_mlp()), ["fp16", "bf16"]),
    "submodule": (lambda: FunctionModule(lambda x, net: net(x.to(torch.bfloat16)), create_mlp().bfloat16()), ["bf16"]),
    "type_as": (lambda: FunctionModule(run_half_submodule, create_mlp(), create_mlp().half()), ["fp16"]),
    "conversion": (lambda: FunctionModule(lambda x, net: net.half()(x.half()), create_mlp()), ["fp16"]),
}


def compute_fresh_error(bundle, model):
    with actforge.load(bundle) as run, torch.no_grad():
        return compute_relative_error(run(FRESH.numpy()), model(FRESH).float())


@pytest.mark.parametrize(
    "name", [name if name == "casts" else pytest.param(name, marks=slow) for name in MODELS if name != "autocast"]
)
def test_fp32_bundle_differs_from_the_model_by_the_recorded_error(name):
    create_model, formats = MODELS[name]
    state = copy.deepcopy((model := create_model()).state_dict())
    bundle = deploy_to_bundle(model, DATA, "fp32", backend="onnxruntime-cpu")
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    record = bundle.manifest.half_precision
    assert (bundle.passed, record.formats) == (True, formats)
    assert 0 < record.error < 0.01
    assert compute_fresh_error(bundle, model) == pytest.approx(record.error, rel=0.7)
    for page in ("report.html", "README.md"):
        assert f"computed in FP32. The model as written has a relative error of {record.error:.2g}" in (
            (bundle.path / page).read_text()
        )


@pytest.mark.parametrize(
    ("backend", "precisions"),
    [
        ("tensorrt", "bf16"),
        pytest.param("tensorrt", "fp32,fp16,int8,fp8,int4,auto", marks=slow),
        pytest.param("onnxruntime-cpu", "int8,auto", marks=slow),
    ],
)
def test_autocast_model_passes_at_each_precision(backend, precisions):
    model = MODELS["autocast"][0]()
    for bundle in actforge.deploy(model, DATA[:2], data=DATA, precision=precisions, backend=backend).bundles:
        assert bundle.passed
        assert compute_fresh_error(bundle, model) < bundle.manifest.budget.error + 0.01


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "runner"), [("tensorrt", "engine"), pytest.param("onnxruntime-cuda", "onnxruntime-cuda", marks=slow)]
)
def test_autocast_model_passes_on_a_gpu(backend, runner):
    bundle = deploy_to_bundle(MODELS["autocast"][0](), DATA, backend=backend)
    assert (bundle.passed, bundle.manifest.verdict.runner) == (True, runner)


@slow
@pytest.mark.filterwarnings("ignore:CUDA is not available")
def test_cuda_autocast_does_not_change_a_cpu_model():
    model = FunctionModule(run_with_cuda_autocast, create_mlp())
    assert compute_fresh_error(deploy_to_bundle(model, DATA, "fp32"), model) < 1e-5


@slow
@pytest.mark.filterwarnings("ignore:CUDA is not available")
def test_model_that_needs_cuda_autocast_is_deployed_and_reported_as_not_compared():
    model = FunctionModule(lambda x, network: run_with_cuda_autocast(x.half(), network), create_mlp())
    bundle = deploy_to_bundle(model, DATA)
    assert (bundle.passed, bundle.manifest.half_precision.error) == (True, None)
    assert "as written was not compared" in (bundle.path / "report.html").read_text()


@slow
def test_saved_program_with_autocast():
    model, batch_axis = MODELS["autocast"][0](), {0: torch.export.Dim.AUTO}
    torch.export.save(torch.export.export(model, (FRESH,), dynamic_shapes=(batch_axis,)), "net.pt2")
    bundle = actforge.deploy("net.pt2", data=DATA).bundle
    assert bundle.manifest.half_precision.error == pytest.approx(compute_fresh_error(bundle, model), rel=0.7)


@slow
def test_recorded_model_with_autocast():
    model = MODELS["autocast"][0]()
    with actforge.record_inputs(model) as recording, torch.no_grad():
        for batch in torch.from_numpy(DATA).split(8):
            model(batch)
    bundle = actforge.deploy(model, data=recording).bundle
    assert bundle.manifest.half_precision.error == pytest.approx(compute_fresh_error(bundle, model), rel=0.7)


@slow
def test_generating_model_with_a_cast_passes_at_fp32():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = create_seeded(lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)))
    model.model.norm.register_forward_hook(lambda module, arguments, y: y.bfloat16().float())
    example = {"input_ids": torch.randint(32, (2, 6))}
    bundle = actforge.deploy(model, example, generate=True, context=16, precision="fp32").bundle
    assert bundle.passed and 0 < bundle.manifest.half_precision.error < 0.01


@slow
def test_new_samples_are_validated_against_the_same_reference():
    model = MODELS["autocast"][0]()
    bundle = deploy_to_bundle(model, DATA, "fp32")
    assert actforge.validate(bundle.path, eval_data=FRESH, source=model, example_inputs=FRESH).passed


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.half().float(),
        pytest.param(lambda x: (x + 300).bfloat16().float() - 300, marks=slow),
        pytest.param(lambda x: (x.half() * 3e4).float().nan_to_num(posinf=0, neginf=0), marks=slow),
        pytest.param(lambda x: x * (2 if x.half().dtype == torch.float16 else 1), marks=slow),
    ],
    ids=["residual", "cancellation", "overflow", "branch on dtype"],
)
def test_model_that_depends_on_16_bit_rounding_gets_no_pass(function):
    with pytest.raises(actforge.InputError, match=r"uses (FP|BF)16 at .*test_half_precision.py:\d+.*depend on those"):
        deploy_to_bundle(FunctionModule(function), DATA)


@slow
def test_larger_budget_accepts_the_difference():
    model = FunctionModule(lambda x: (x + 100).half().float() - 100)
    with pytest.raises(actforge.InputError, match="`budget=`"):
        deploy_to_bundle(model, DATA, "fp32")
    assert 0.01 < deploy_to_bundle(model, DATA, "fp32", budget=0.05).manifest.half_precision.error < 0.05


def test_autocast_in_another_thread_is_unaffected():
    network, dtypes = create_mlp(), []
    thread = threading.Thread(target=lambda: dtypes.append(run_decorated(FRESH, network).dtype))
    with compute_in_fp32(network) as locations:
        dtypes.append(run_decorated(FRESH, network).dtype)
        thread.start()
        thread.join()
    assert (dtypes, list(locations)) == ([torch.float32, torch.float16], ["fp16"])
