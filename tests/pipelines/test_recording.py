"""What `record_inputs` stores, and what `deploy` takes from it."""

import copy
import dataclasses
import math
import types

import numpy as np
import pytest
import torch
from support import FunctionModule, compute_relative_error, create_seeded
from torch import nn
from torch.utils import _pytree as pytree

import actforge
from actforge.exporters.capture.adapter import Adapter
from actforge.runtime.bundle.cases import read_batch


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x, t, gain=1.0, options=None):
        return self.layer(x / t).tanh() * gain


@pytest.fixture
def denoiser():
    return create_seeded(Denoiser)


def record_calls(module, *calls, **options):
    with actforge.record_inputs(module, **options) as recording:
        for arguments in calls:
            module(*arguments)
    return recording


@pytest.mark.parametrize(("max_memory_bytes", "is_on_disk"), [(1 << 20, False), (1000, True), (0, True)])
def test_recording_copies_tensors_before_the_module_or_its_caller_modifies_them(max_memory_bytes, is_on_disk):
    module, x = FunctionModule(lambda x: x.add_(1)), torch.zeros(4, 16)
    recording = record_calls(module, *[[x]] * 5, max_memory_bytes=max_memory_bytes)
    x.fill_(-1)
    assert [recording.read_arrays(index)["x"].mean() for index in range(len(recording))] == [0, 1, 2, 3, 4]
    assert recording.is_on_disk == is_on_disk
    recording.close()
    with pytest.raises(actforge.InputError, match="has been closed"):
        actforge.export(module, data=recording)


def test_module_is_restored_after_an_exception_and_a_failed_call_is_not_recorded(denoiser):
    attributes = dict(vars(denoiser))
    with pytest.raises(RuntimeError), actforge.record_inputs(denoiser) as recording:
        denoiser.forward(torch.ones(2, 16), 1)
        copy.deepcopy(denoiser)(torch.ones(2, 16), 1)
        denoiser(torch.ones(2, 3), 1)
    denoiser(torch.ones(2, 16), 1)
    assert (len(recording), vars(denoiser)) == (1, attributes)


def test_nested_recordings_both_get_the_calls(denoiser):
    with actforge.record_inputs(denoiser) as outer:
        inner = record_calls(denoiser, [torch.ones(2, 16), 1])
        denoiser(torch.ones(2, 16), 1)
    assert (len(outer), len(inner), "forward" in vars(denoiser)) == (2, 1, False)


def test_each_recorded_scalar_is_validated_and_only_with_its_own_rows(denoiser):
    """The magnitude of a row identifies its timestep."""
    timesteps = [2.0**exponent for exponent in range(10)]
    calls = [[(1 + torch.rand(2, 16) / 2) * t, torch.tensor(t), 1 + t / 1000] for t in timesteps]
    bundle = actforge.deploy(denoiser, data=record_calls(denoiser, *calls)).bundle
    manifest = bundle.manifest
    assert [(spec.name, spec.describe()) for spec in manifest.inputs] == [
        ("x", "2x16"),
        ("t", "scalar"),
        ("gain", "scalar"),
    ]
    feeds = [read_batch(bundle.path, manifest.inputs, case).inputs for case in manifest.cases]
    assert {float(feed["t"]) for feed in feeds} == set(timesteps)
    assert all((np.abs(feed["x"] / feed["t"] - 1.25) <= 0.25).all() for feed in feeds)
    assert all(feed["gain"] == np.float32(1 + float(feed["t"]) / 1000) for feed in feeds)
    assert manifest.verdict.status == "passed"


def test_held_out_samples_of_an_iterable_keep_their_scalars(denoiser):
    data = [{"x": torch.randn(8, 16), "t": torch.tensor(t + 1.0)} for t in range(10)]
    bundle = actforge.export(denoiser, data[0], data=data, precision="fp32").bundle
    batches = [read_batch(bundle.path, bundle.manifest.inputs, case) for case in bundle.manifest.cases]
    assert len({float(batch.inputs["t"]) for batch in batches if batch.counted}) == 10


def test_profile_is_the_recorded_range_and_an_override_extends_each_batched_input():
    module = create_seeded(lambda: nn.Bilinear(4, 4, 4))
    calls = [[torch.randn(2, length, 4), torch.randn(2, length, 4)] for length in (3, 5, 5, 9)]
    recording = record_calls(module, *calls)
    result = actforge.export(module, data=recording, precision="fp32", max_shapes={"input1": (6, 9, 4)})
    assert [spec.axes for spec in result.bundle.manifest.inputs] == [[(2, 2, 6), (3, 5, 9), (4, 4, 4)]] * 2


def test_branch_on_sizes_is_resolved_by_the_recorded_stride():
    module = FunctionModule(lambda x: x.tanh() if x.shape[1] % 4 == 0 else x.sigmoid())
    recording = record_calls(module, *[[torch.randn(2, length)] for length in (8, 12, 20)])
    result = actforge.export(module, data=recording, precision="fp32")
    assert result.bundle.manifest.shape_rules == ["x.shape[1] % 4 == 0"]


def test_python_number_is_traced_through_math_and_lists():
    class Embedder(nn.Module):
        def forward(self, x, t):
            return x * math.cos(t) + torch.tensor([[t], [1]], dtype=x.dtype)

    recording = record_calls(module := Embedder(), *[[torch.randn(2, 16), t] for t in (1, 2, 5)])
    replacement = actforge.load_module(actforge.deploy(module, data=recording, backend="onnxruntime-cpu"), like=module)
    torch.testing.assert_close(replacement(x := torch.randn(2, 16), 3), module(x, 3))


@pytest.mark.slow
@pytest.mark.parametrize("batch_first", [True, False])
def test_causal_mask_keeps_the_length_of_its_call(batch_first):
    layer = create_seeded(lambda: nn.TransformerDecoderLayer(16, 2, 32, batch_first=batch_first))

    def create_arguments(length):
        target, memory = (torch.randn(2, n, 16).transpose(0, int(not batch_first)) for n in (length, 5))
        return target, memory, nn.Transformer.generate_square_subsequent_mask(length)

    recording = record_calls(layer, *(create_arguments(3 + index % 7) for index in range(21)))
    result = actforge.deploy(layer, data=recording, precision="int8", max_samples=64)
    arguments = create_arguments(6)
    with torch.no_grad():
        assert (
            compute_relative_error(actforge.load_module(result, like=layer)(*arguments).numpy(), layer(*arguments))
            < 0.1
        )


@pytest.mark.slow
def test_scalar_that_would_be_clipped_is_rejected_at_int8():
    class Amplifier(nn.Linear):
        def forward(self, x, gain):
            return super().forward(x * gain)

    module, x = create_seeded(lambda: Amplifier(16, 16)), torch.randn(16, 16)
    recording = record_calls(module, *[[torch.randn(16, 16), gain] for gain in (1.0, 1.5, 2.0)])
    result = actforge.deploy(module, data=recording, precision="int8")
    replacement = actforge.load_module(result, like=module)
    assert compute_relative_error(replacement(x, 2.2).numpy(), module(x, 2.2).detach()) < 0.1
    with pytest.raises(actforge.InputError, match="'gain' is too far outside the calibrated range"):
        replacement(x, 20)


def test_module_that_treats_numbers_and_tensors_differently_fails():
    class Scaler(nn.Module):
        def forward(self, x, t):
            return x * (t if torch.is_tensor(t) else t / 1000)

    recording = record_calls(module := Scaler(), *[[torch.randn(2, 16), t] for t in (1.0, 2.0, 3.0)])
    with pytest.raises(actforge.DeployError, match="relative error"):
        actforge.deploy(module, data=recording, backend="onnxruntime-cpu")


def test_one_sample_is_a_smoke_test_and_too_few_for_int8(denoiser):
    recording = record_calls(denoiser, [torch.randn(1, 16), 2])
    result = actforge.deploy(denoiser, data=recording)
    assert result.bundle.manifest.verdict.status == "smoke test"
    assert actforge.load_module(result, like=denoiser)(torch.randn(1, 16), 2).shape == (1, 16)
    with pytest.raises(actforge.InputError, match=r"at least 16 real samples.*Record calls with more inputs"):
        actforge.deploy(denoiser, data=recording, precision="int8")


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("fast", "slow", "'options' of Denoiser.forward is 'slow' in one recorded call and 'fast' in another"),
        (True, False, "is False in one recorded call and True"),
        (None, torch.ones(2), "is a tensor in one recorded call and None"),
        ({"a": 1}, {"b": 1}, "'options_b' of Denoiser.forward is 1 in one recorded call and absent"),
        (torch.ones(2), torch.ones(2, 2), "is a tensor of rank 1 in one"),
        (torch.ones(2), torch.ones(2, dtype=torch.bool), "is bool in one recorded call and float32"),
        (types.SimpleNamespace(k=1), types.SimpleNamespace(k=2), r"SimpleNamespace\(k=2\)"),
        (lambda: 0, None, "'options' is a function"),
        (types.SimpleNamespace(cache=torch.ones(2)), None, "'options.cache' is a Tensor"),
    ],
)
def test_arguments_that_no_single_graph_can_take_are_rejected(denoiser, first, second, message):
    with pytest.raises(actforge.InputError, match=message):
        recording = record_calls(denoiser, *[[torch.randn(2, 16), 1, 1, options] for options in (first, second)])
        actforge.export(denoiser, data=recording)


def test_invalid_recordings_are_rejected(denoiser):
    with pytest.raises(actforge.InputError, match="Module or a bound method of one, but got builtin"):
        record_calls(torch.relu)
    with pytest.raises(actforge.InputError, match="has no calls"):
        actforge.export(denoiser, data=record_calls(denoiser))
    with pytest.raises(actforge.InputError, match="input 'x' holds NaN"):
        actforge.export(denoiser, data=record_calls(denoiser, [torch.full((2, 16), torch.nan), 1]))
    with pytest.raises(actforge.InputError, match="'x' is empty in a call"):
        actforge.export(denoiser, data=record_calls(denoiser, [torch.ones(0, 16), 1]))
    recording = record_calls(denoiser, [torch.randn(2, 16), 1])
    with pytest.raises(actforge.InputError, match="the source is the method extra_repr"):
        actforge.export(denoiser.extra_repr, data=recording)
    with pytest.raises(actforge.InputError, match="'t' is 5, but it is 1"):
        actforge.export(denoiser, data=recording, eval_data=record_calls(denoiser, [torch.randn(2, 16), 5]))


def test_module_that_appends_to_an_argument_is_rejected():
    @dataclasses.dataclass
    class Cache:
        keys: list

    class Layer(nn.Module):
        def forward(self, x, cache):
            cache.keys.append(x)
            return x.tanh()

    recording = record_calls(module := Layer(), *[[torch.randn(2, 16), Cache([])] for _ in range(2)])
    with pytest.raises(actforge.InputError, match="modifies its argument 'cache_keys_0'"):
        actforge.export(module, data=recording, precision="fp32")


def test_new_recording_validates_a_published_bundle(denoiser):
    first, second = (record_calls(denoiser, *[[torch.randn(4, 16), t] for t in (1, 2)]) for _ in range(2))
    result = actforge.deploy(denoiser, data=first, backend="onnxruntime-cpu")
    assert actforge.validate(result, eval_data=second).bundle.manifest.later_evaluation.samples == 8
    assert actforge.validate(result, eval_data=second, source=denoiser).passed


def test_container_that_is_registered_without_keys_names_its_tensors():
    class Output(dict):
        pass

    pytree.register_pytree_node(
        Output, lambda x: (list(x.values()), list(x)), lambda x, keys: Output(zip(keys, x, strict=True))
    )
    adapter = Adapter(
        FunctionModule(lambda x: Output(sample=x["a"] - x["b"])), [Output(a=torch.ones(1), b=torch.ones(1))]
    )
    assert adapter(torch.tensor([3.0]), torch.tensor([1.0])) == (2,)
    assert (list(adapter.example), adapter.output_names) == (["x_a", "x_b"], ["sample"])


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(8), nn.Dropout(0.1)])
def test_module_in_training_mode_is_rejected(layer):
    module = nn.Sequential(nn.Linear(8, 8), layer)
    with actforge.record_inputs(module) as recording:
        module(torch.randn(4, 8))
    with pytest.raises(actforge.InputError, match="'1' is in training mode"):
        actforge.deploy(module, data=recording)


def test_branch_on_a_varying_number_names_the_line_of_the_module():
    class Branch(nn.Module):
        def forward(self, x, step):
            return x * (2 if step > 1 else 1)

    with actforge.record_inputs(module := Branch()) as recording:
        for step in range(4):
            module(torch.randn(4, 8), step)
    with pytest.raises(actforge.InputError, match=r"captured at \S*test_recording.py:\d+: `return x \* \(2 if"):
        actforge.deploy(module, data=recording)
