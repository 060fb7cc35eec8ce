import numpy as np
import pytest
import torch
from support import compute_relative_error, create_seeded, sample_normal
from torch import nn

import actforge


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.into, self.around, self.out = nn.Linear(8, 16), nn.Linear(16, 16), nn.Linear(16, 4)

    def forward(self, x, h):
        h = 0.8 * h + torch.tanh(self.into(x) + 0.2 * self.around(h))
        return {"y": self.out(h), "next": h}


class PhaseAccumulator(nn.Module):
    """Advances its state by a constant that FP16 rounds, so one step is accurate but the error accumulates."""

    def __init__(self):
        super().__init__()
        self.step = nn.Linear(8, 8)
        nn.init.eye_(self.step.weight)
        nn.init.constant_(self.step.bias, 0.0101)

    def forward(self, x, h):
        return {"y": x * torch.sin(40 * h), "next": self.step(h)}


def deploy_with_state(module, state, precision, **options):
    data = {"x": sample_normal(len(state), 8), "h": state}
    example = tuple(torch.from_numpy(array[:2]) for array in data.values())
    return actforge.deploy(module, example, precision=precision, data=data, **options)


@pytest.mark.slow
@pytest.mark.gpu
def test_state_stays_on_the_gpu():
    assert_rollout_matches_pytorch("fp16", 0.01, "engine")


def test_int8_is_calibrated_on_states_absent_from_the_data():
    assert_rollout_matches_pytorch("int8", 0.1, "simulation")


def assert_rollout_matches_pytorch(precision, max_error, runner):
    cell, h, errors = create_seeded(Cell), torch.zeros(3, 16), []
    result = deploy_with_state(cell, np.zeros((128, 16), np.float32), precision, feedback={"next": "h"})
    with actforge.load(result, require=runner) as model, torch.no_grad():
        with pytest.raises(actforge.InputError, match="Call `start` first"):
            model.step(sample_normal(3, 8))
        model.start(h=h)
        for x in sample_normal(40, 3, 8, seed=5):
            y, h = cell(torch.from_numpy(x), h).values()
            errors.append(compute_relative_error(model.step(x), y))
        assert compute_relative_error(model(x, h.numpy())[0], cell(torch.from_numpy(x), h)["y"]) < max_error
    assert np.mean(errors) < max_error


@pytest.mark.slow
def test_accumulated_error_fails_only_if_a_pin_rounds_the_state():
    state, pin = np.random.default_rng(0).uniform(0, 0.02, (64, 8)).astype(np.float32), {"step": "fp16"}
    assert deploy_with_state(PhaseAccumulator(), state, "fp16", out="once").passed
    assert deploy_with_state(PhaseAccumulator(), state, "fp16", feedback={"next": "h"}, out="protected").passed
    with pytest.raises(actforge.DeployError, match="steps that read their own earlier outputs"):
        deploy_with_state(PhaseAccumulator(), state, "fp16", feedback={"next": "h"}, out="stepped", pin=pin)


@pytest.mark.parametrize(
    ("feedback", "message"), [({"nxt": "h"}, "Did you mean 'next'"), ({"y": "h"}, r"is float32 of 8x4")]
)
def test_invalid_feedback_is_rejected(feedback, message):
    with pytest.raises(actforge.InputError, match=message):
        deploy_with_state(create_seeded(Cell), sample_normal(16, 16), "fp32", feedback=feedback)
