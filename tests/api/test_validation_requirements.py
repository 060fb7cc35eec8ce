"""Passing validation requires enough samples, the correct budget, and a model without hidden state."""

import numpy as np
import pytest
import timm
import torch
from support import FunctionModule, compute_relative_error, create_seeded, deploy_to_bundle, run_bundle, sample_normal
from torch import nn

import actforge


def create_mlp():
    return create_seeded(lambda: nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))).requires_grad_(False)


def test_only_enough_new_samples_turn_a_smoke_test_into_a_pass():
    actforge.deploy(create_mlp(), torch.zeros(1, 16), out="out")
    row = sample_normal(1, 16)
    for data in (row * 0, row, row.repeat(50, 0), np.arange(50, dtype=np.float32)[:, None].repeat(16, 1)):
        assert actforge.validate("out", eval_data=data).bundle.manifest.verdict.status == "smoke test"
    assert actforge.validate("out", eval_data=sample_normal(32, 16)).passed
    with pytest.raises(actforge.InputError, match="eval_data cannot validate"):
        actforge.deploy(create_mlp(), torch.zeros(1, 16), eval_data=row * 0)


def test_failure_and_its_samples_persist_after_later_passing_data():
    data = sample_normal(256, 16)
    path = deploy_to_bundle(create_mlp(), data, "int8").path
    for eval_data in (sample_normal(32, 16, seed=1) * 20, data[:1], sample_normal(64, 16, seed=2)):
        with pytest.raises(actforge.DeployError):
            actforge.validate(path, eval_data=eval_data)
    stored = [case for case in actforge.Bundle.open(path).manifest.cases if case.role == "worst"]
    assert np.load(path / stored[0].file)["input_0"].std() > 10


def test_ranges_are_measured_on_generated_inputs_if_the_example_is_constant():
    model, x = create_mlp(), sample_normal(8, 16) * 3
    model[0].weight *= 3e4
    model[2].weight /= 3e4
    bundle = actforge.deploy(model, torch.zeros(1, 16)).bundle
    assert compute_relative_error(run_bundle(bundle, x), model(torch.from_numpy(x)).numpy()) < 0.01


def test_generated_inputs_stay_in_the_domain_of_the_model():
    bundle = actforge.deploy(FunctionModule(lambda x, mlp: mlp(x.log()), create_mlp()), torch.ones(1, 16)).bundle
    x = np.load(bundle.path / bundle.manifest.cases[1].file)["input_0"]
    assert 0 < x.min() < 0.5


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, 0.01),
        pytest.param({"backend": "onnxruntime-cpu", "pin": {"*": "fp32"}}, 1e-4, marks=pytest.mark.slow),
        pytest.param({"budget": 0.05}, 0.05, marks=pytest.mark.slow),
    ],
)
def test_auto_without_quantized_layers_has_the_float_budget(options, expected):
    budget = deploy_to_bundle(create_mlp(), sample_normal(128, 16), "auto", **options).manifest.budget
    assert (budget.error, budget.kl) == (expected, None)


@pytest.mark.slow
def test_replaced_head_must_pass_as_classes_and_as_values():
    model = create_seeded(lambda: timm.create_model("test_resnet", num_classes=10))
    checks = deploy_to_bundle(model, sample_normal(64, 3, 32, 32), "int8").manifest.verdict.checks
    assert "agreement" in {check.kind for check in checks}
    assert {"error", "divergence"} <= {check.kind for check in checks if check.limit}


class Tracker:
    def __init__(self):
        self.frames = []


class Stateful(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.first, self.count, self.tracker = function, None, 0, Tracker()
        self.total = torch.zeros(16)

    def forward(self, x):
        return self.function(self, x)


def subtract_first(self, x):
    self.first = x[:1].clone() if self.first is None else self.first
    return x - self.first


def subtract_tracked(self, x):
    self.tracker.frames.append(x[:1])
    return x - self.tracker.frames[0]


def switch_after_many_calls(self, x):
    self.count += 1
    return x * 2 if self.count > 5000 else x


def accumulate_total(self, x):
    self.total += x[0]
    return x + self.total


def log_and_cache(self, x):
    self.count, self.last = self.count + 1, x
    self.first = torch.arange(16.0) if self.first is None else self.first
    return x + self.first


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (subtract_first, "first"),
        (subtract_tracked, "tracker.frames"),
        (switch_after_many_calls, "count"),
        (accumulate_total, "total"),
    ],
)
def test_state_in_an_attribute_is_rejected_by_name(function, name):
    with pytest.raises(actforge.InputError, match=f"state between calls in {name}"):
        deploy_to_bundle(Stateful(function), sample_normal(32, 16))


def test_attribute_that_changes_no_result_is_allowed():
    assert deploy_to_bundle(Stateful(log_and_cache), sample_normal(32, 16), "fp32").passed
