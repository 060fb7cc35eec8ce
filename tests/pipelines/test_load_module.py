"""`load_module`: the replacement's arguments, outputs and attributes, and `loop=`."""

import collections
import copy
import dataclasses
import inspect
import json
import pathlib
import sys

import pytest
import torch
from machines import FakeGpuMachine
from support import FunctionModule, create_seeded
from torch import nn

import actforge
from actforge.runtime.host import machine

CPU = {"backend": "onnxruntime-cpu"}
Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass(frozen=True)
class Prediction:
    sample: torch.Tensor
    extras: dict
    loss: None = None


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.config = nn.Linear(16, 16), {"width": 16}

    def forward(self, x, t, *, conditions=None, mode="tanh", generator=None, return_dict=True):
        y = getattr(torch, mode)(self.layer(x) + conditions["text"][0] * conditions["scale"]) * t
        extras = {"pair": Pair(y - 1, [y > 0]), 3: "label"}
        return Prediction(y, extras) if return_dict else (y, extras)

    def encode(self, x):
        return self.layer(x).relu()


def create_keywords(row_count=2, **overrides):
    conditions = {"text": [torch.randn(row_count, 16)], "scale": 2.0}
    return {"x": torch.randn(row_count, 16), "t": 3, "conditions": conditions} | overrides


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    with actforge.record_inputs(model := create_seeded(Model)) as recording:
        for t in range(1, 7):
            model(**create_keywords(1 + t % 3, t=t, return_dict=False))
    return actforge.deploy(model, data=recording, out=tmp_path_factory.mktemp("model"), **CPU).bundle.path


@pytest.fixture
def model():
    return create_seeded(Model)


def deploy_calls(target, inputs, **options):
    with actforge.record_inputs(target) as recording:
        for x in inputs:
            target(x) if isinstance(target, nn.Module) else target.__self__.encode(x)
    return actforge.deploy(target, data=recording, **CPU | options)


def test_replacement_has_the_signature_outputs_and_attributes_of_the_original(deployed, model):
    replacement, keywords = actforge.load_module(deployed, like=model), create_keywords(3)
    expected = model(**keywords)
    model.layer.weight.data.zero_()
    actual = replacement(keywords.pop("x"), torch.tensor(keywords.pop("t")), **keywords, generator=torch.Generator())
    assert (type(actual), type(actual.extras["pair"]), actual.extras[3], actual.loss) == (
        Prediction,
        Pair,
        "label",
        None,
    )
    torch.testing.assert_close((actual.sample, actual.extras["pair"]), (expected.sample, expected.extras["pair"]))
    assert type(replacement(**create_keywords(return_dict=False))) is tuple
    assert inspect.signature(replacement.forward) == inspect.signature(model.forward)
    assert (type(replacement), replacement.config, replacement.layer.in_features) == (Model, {"width": 16}, 16)
    assert "forward" not in vars(model)


def test_outputs_have_the_dtype_of_the_caller(deployed, model):
    replacement = copy.deepcopy(actforge.load_module(deployed, like=model)).to(torch.bfloat16)
    keywords = create_keywords(x=torch.randn(2, 16, dtype=torch.bfloat16))
    assert replacement(**keywords).sample.dtype == torch.bfloat16
    assert replacement.float()(**create_keywords()).sample.dtype == torch.float32


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"mode": "sigmoid"}, "'mode' is 'sigmoid', but it is 'tanh' in the deployed calls"),
        ({"conditions": {"text": [torch.ones(2, 16)], "scale": 3}}, "'conditions_scale' is 3, but it is 2"),
        ({"conditions": {"text": [torch.ones(2, 16)], "scale": torch.tensor(3)}}, "is a tensor, but it is 2"),
        (
            {"conditions": {"text": [torch.ones(2, 16)] * 2, "scale": 2}},
            "'conditions_text_1' is a tensor, but it is absent",
        ),
        ({"conditions": {"text": [], "scale": 2}}, "'conditions_text_0' is None or absent"),
        ({"unknown": 1}, "'unknown' is 1, but it is absent"),
        ({"t": 2.5}, "'t' is float64, but it is int64"),
        ({"x": torch.ones(2, 16, dtype=torch.uint8)}, "'x' is uint8, but it is float32"),
        ({"x": torch.ones(4, 16)}, r"outside the profile \[1..3\]x16. Record calls"),
    ],
)
def test_call_that_differs_from_the_recording_is_rejected(deployed, model, overrides, message):
    with pytest.raises(actforge.InputError, match=message):
        actforge.load_module(deployed, like=model)(**create_keywords(**overrides))


def test_backward_pass_raises_and_drops_no_gradient(deployed, model):
    x = torch.randn(2, 16, requires_grad=True)
    with pytest.raises(actforge.InputError, match="no backward pass"):
        (actforge.load_module(deployed, like=model)(**create_keywords(x=x)).sample + x).sum().backward()


def test_wrong_original_or_bundle_is_rejected(deployed, model, bundle):
    for path, like, message in [
        (deployed, model.layer, "deployed from Model.forward, and `like=` is Linear"),
        (deployed, model.encode, "`like=` is Model.encode"),
        (deployed, None, "but got NoneType"),
        (bundle, model, "does not describe a module's call"),
    ]:
        with pytest.raises(actforge.InputError, match=message):
            actforge.load_module(path, like=like)


@pytest.mark.parametrize("kind", ["container", "object"])
def test_manifest_cannot_name_an_arbitrary_class(model, kind):
    path = deploy_calls(model.encode, torch.randn(2, 2, 16)).bundle.path
    manifest = json.loads((path / "manifest.json").read_text())
    manifest["call"]["outputs"]["None"] = {"kind": kind, "value": "pathlib:Path"}
    (path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(actforge.InputError, match="names pathlib:Path as an output class"):
        actforge.load_module(path, like=model)


def test_method_is_replaced_through_its_module_or_by_assignment(model):
    result, x = deploy_calls(model.encode, torch.randn(4, 2, 16)), torch.randn(2, 16)
    expected, state_names, original = model.encode(x), list(model.state_dict()), model.encode
    replacement = actforge.load_module(result, like=model)
    model.encode = method = actforge.load_module(result, like=model.encode)
    model.layer.weight.data.zero_()
    for function in (replacement.encode, model.encode, method, method.encode):
        torch.testing.assert_close(function(x), expected)
    assert type(replacement(**create_keywords())) is Prediction
    assert list(model.state_dict()) == state_names
    model.encode = original
    assert not model.encode(x).equal(expected)


@pytest.mark.parametrize("is_recorded", [True, False])
def test_hooks_of_the_original_apply_once(is_recorded):
    module, x = create_seeded(lambda: nn.Linear(16, 16)), torch.randn(2, 16)
    module.register_forward_pre_hook(lambda _, args: args[0] + 1)
    module.register_forward_hook(lambda _, args, y: y * 2)
    result = deploy_calls(module, torch.randn(4, 2, 16)) if is_recorded else actforge.deploy(module, x, **CPU)
    expected = module(x)
    torch.testing.assert_close(actforge.load_module(result, like=module)(x), expected)
    assert module(x).equal(expected)


def test_input_that_the_module_modifies_in_place_is_updated():
    module, x = FunctionModule(lambda x: x.mul_(2).tanh()), torch.ones(2, 16)
    actforge.load_module(deploy_calls(module, torch.randn(4, 2, 16)), like=module)(x)
    assert (x == 2).all()


def test_python_output_that_varies_is_not_returned_as_a_constant():
    module = FunctionModule(lambda x: (x.tanh(), x.shape[0]))
    replacement = actforge.load_module(deploy_calls(module, [torch.randn(2, 16), torch.randn(3, 16)]), like=module)
    with pytest.raises(TypeError, match="MissingOutput"):
        range(replacement(torch.randn(3, 16))[1])


def test_generator_that_changes_the_result_is_rejected():
    class Sampler(nn.Module):
        def forward(self, x, generator=None):
            return x.tanh() if generator is None else x + torch.randn(x.shape, generator=generator)

    replacement = actforge.load_module(deploy_calls(module := Sampler(), torch.randn(2, 2, 16)), like=module)
    with pytest.raises(actforge.InputError, match="'generator' is a Generator"):
        replacement(torch.randn(2, 16), torch.Generator())


@pytest.mark.slow
def test_loop_fails_a_bundle_whose_single_calls_pass():
    """The logistic map is chaotic, so it amplifies rounding errors until its result is unrelated to PyTorch's."""
    module = FunctionModule(lambda x: 3.9 * x * (1 - x))

    def run_loop(step_count):
        x = torch.rand(4, 16)
        for _ in range(step_count):
            x = module(x)
        return {"state": x}

    with actforge.record_inputs(module) as recording:
        run_loop(8)
    state = torch.get_rng_state()
    checks = actforge.deploy(
        module, data=recording, loop=lambda: run_loop(2), out="short"
    ).bundle.manifest.verdict.checks
    assert 0 < next(x.value for x in checks if (x.output, x.kind) == ("loop_state", "error")) < 0.01
    assert torch.get_rng_state().equal(state) and "forward" not in vars(module)
    with pytest.raises(actforge.DeployError, match="loop_state: relative error") as exception_info:
        actforge.deploy(module, data=recording, loop=lambda: run_loop(40), out="long")
    assert all("loop_state" in failure for failure in exception_info.value.result.failures)
    with pytest.raises(actforge.DeployError, match="loop_state"):
        actforge.validate("long")
    with pytest.raises(actforge.DeployError, match="the limit is 1e-06"):
        actforge.deploy(module, data=recording, loop=lambda: run_loop(2), loop_budget=1e-6, out="strict")


def test_loop_that_cannot_validate_the_module_is_rejected(model):
    inputs, generator = torch.randn(4, 2, 16), torch.Generator()
    for loop, message in [
        (lambda: inputs, "never calls this Model's encode"),
        (lambda: model.encode(inputs[0]).shape and None, "must return its final result"),
        (lambda: model.encode(torch.randn(2, 16, generator=generator)), "two different results"),
        (lambda: model.encode(inputs[0]) * torch.nan, "returns NaN"),
        (lambda: model.encode(None), "fails with the original module. TypeError"),
    ]:
        with pytest.raises(actforge.InputError, match=message):
            deploy_calls(model.encode, inputs, loop=loop)
    with pytest.raises(actforge.DeployError, match=r"The loop failed.*outside the profile"):
        deploy_calls(model.encode, inputs, loop=lambda: model.encode(torch.randn(5, 16)))
    with pytest.raises(actforge.InputError, match="its recording as `data=`"):
        actforge.deploy(model.layer, inputs[0], loop=lambda: 0)


@pytest.mark.slow
@pytest.mark.skipif(machine.get_local_gpu() is not None, reason="this machine has a real GPU")
def test_engine_replaces_a_module_on_cuda_tensors_in_a_new_process():
    gpu = FakeGpuMachine("records")
    setup = f"""
import torch
sys.path[:0] = {[str(pathlib.Path(__file__).parent), *sys.path]!r}
from test_load_module import Model, Prediction, create_keywords, create_seeded
model = create_seeded(Model).to("cuda")
def call(module, t):
    torch.manual_seed(t)
    x, text = torch.randn(2, 2, 16).cuda()
    return module(x, torch.tensor(t), conditions={{"text": [text], "scale": 2}})
"""
    deploy = """
with actforge.record_inputs(model) as recording:
    [call(model, t) for t in range(1, 9)]
result = actforge.deploy(model, data=recording, loop=lambda: call(model, 9).sample, out="out")
print(result.bundle.manifest.verdict.runner)
"""
    assert gpu.run_python(setup + deploy).stdout == "engine\n"
    replace = """
replacement = actforge.load_module("out/fp16", like=model).to("cuda")
actual, expected = call(replacement, 5), call(model, 5)
torch.testing.assert_close(actual.sample.cpu(), expected.sample.cpu(), atol=0.02, rtol=0.02)
print(type(actual) is Prediction, actual.sample.device, replacement.forward.loaded_bundle.runner)
"""
    assert gpu.run_python(setup + replace).stdout == "True cuda:0 engine\n"
