"""`load` rejects exactly the input values for which a bundle would be inaccurate."""

import json

import numpy as np
import pytest
import torch
from random_programs import Program
from support import FunctionModule, compute_relative_error, create_seeded, deploy_to_bundle, sample_normal
from torch import nn

import actforge


def create_mlp():
    return create_seeded(lambda: nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))).requires_grad_(False)


def compute_reference(model, x):
    return model(torch.from_numpy(x)).numpy()


@pytest.fixture(scope="module", params=["tensorrt", "onnxruntime-cpu"])
def int8_bundle(request, tmp_path_factory):
    return deploy_to_bundle(
        create_mlp(), sample_normal(512, 16), "int8", backend=request.param, out=tmp_path_factory.mktemp("mlp")
    )


def test_unseen_rows_from_the_calibration_distribution_are_accepted(int8_bundle):
    with actforge.load(int8_bundle) as run:
        for x in sample_normal(60, 32, 16, seed=1):
            assert compute_relative_error(run(x), compute_reference(create_mlp(), x)) < 0.1
        for x in (*sample_normal(300, 1, 16, seed=2), np.zeros((1, 16), np.float32)):
            run(x)


DISTORTIONS = {
    "scale": lambda x, amount: x * amount,
    "offset": lambda x, amount: x + amount,
    "one feature": lambda x, amount: x + 2 * amount * np.eye(16, dtype=np.float32)[3],
    "sign": lambda x, amount: np.sign(x) * amount,
}


@pytest.mark.parametrize("name", DISTORTIONS)
def test_input_is_rejected_or_its_error_is_near_the_budget(int8_bundle, name):
    model, accepted = create_mlp(), []
    with actforge.load(int8_bundle) as run:
        for amount in np.geomspace(1, 40, 24, dtype=np.float32):
            x = DISTORTIONS[name](sample_normal(32, 16, seed=3), amount)
            try:
                assert compute_relative_error(run(x), compute_reference(model, x)) < 0.15
                accepted.append(amount)
            except actforge.InputError as error:
                assert "calibrated range" in str(error)
    assert 1 <= max(accepted) < 40


def test_one_out_of_range_row_in_a_batch_is_rejected(int8_bundle):
    x = sample_normal(32, 16, seed=4)
    x[7] *= 8
    with actforge.load(int8_bundle) as run, pytest.raises(actforge.InputError, match="calibrated range"):
        run(x)


def test_nan_is_rejected_unless_checks_are_disabled(int8_bundle):
    x = sample_normal(2, 16)
    with actforge.load(int8_bundle) as run:
        run(x)  # The next call has a known signature, and takes the fast path.
        x[1, 2] = np.nan
        with pytest.raises(actforge.InputError, match="NaN"):
            run(x)
    with actforge.load(int8_bundle, check_values=False) as run:
        assert run(x).shape == (2, 16)


def test_each_feature_is_weighted_by_its_effect():
    scales, model = np.float32([1e-3, 1e-3, *[1] * 14]), create_mlp()
    model[0].weight[:, 0] *= 1e3
    with actforge.load(deploy_to_bundle(model, sample_normal(512, 16) * scales, "int8")) as run:
        x = sample_normal(8, 16, seed=1) * scales
        x[:, 1] = 0.1
        assert compute_relative_error(run(x), compute_reference(model, x)) < 0.1
        x[:, 0] = 0.1
        with pytest.raises(actforge.InputError, match="axis 1"):
            run(x)


def test_only_the_clipped_side_of_an_activation_range_is_rejected():
    with actforge.load(actforge.deploy("gelu", hidden=16, precision="int8")) as run:
        assert np.abs(run(np.full((1, 16), -30, np.float32))).max() < 0.05
        with pytest.raises(actforge.InputError, match="calibrated range"):
            run(np.full((1, 16), 30, np.float32))


def test_overflow_and_masked_nan_are_rejected():
    model = FunctionModule(
        lambda x, layer: torch.where(x > 0, layer(x.abs()), 0), create_seeded(lambda: nn.Linear(16, 16))
    )
    with actforge.load(deploy_to_bundle(model, sample_normal(64, 16))) as run:
        with pytest.raises(actforge.InputError, match="overflowed at fp16"):
            run(np.full((1, 16), 1e6, np.float32))
        with pytest.raises(actforge.InputError, match="holds NaN"):
            run(np.full((1, 16), np.nan, np.float32))


def test_model_may_mask_its_outputs_and_handle_nan():
    model = FunctionModule(lambda x: x.nan_to_num(0).masked_fill(x > 1, -torch.inf))
    with actforge.load(deploy_to_bundle(model, sample_normal(64, 16), "fp32")) as run:
        assert run(np.full((1, 16), 2, np.float32)).max() == -np.inf
        assert not run(np.full((1, 16), np.nan, np.float32)).any()


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large, self.table = nn.Embedding(5, 4), nn.Embedding(50, 4), nn.Parameter(torch.randn(7, 4))

    def forward(self, ids):
        return self.small(ids[:, 0]) + self.large(ids[:, 1] + 2) + self.table[ids[:, 2]]


def test_ids_are_rejected_exactly_where_pytorch_raises():
    model = create_seeded(Tables).requires_grad_(False)
    with actforge.load(deploy_to_bundle(model, np.random.default_rng(0).integers(0, 5, (64, 3)), "fp32")) as run:
        for column in range(3):
            for value in (-8, -7, -3, -2, -1, 4, 5, 6, 7, 47, 48):
                ids = np.eye(3, dtype=np.int64)[[column]] * value
                try:
                    expected = compute_reference(model, ids)
                except IndexError:
                    with pytest.raises(actforge.InputError, match=f"column {column}"):
                        run(ids)
                else:
                    np.testing.assert_allclose(run(ids), expected, atol=1e-6)


@pytest.mark.parametrize("change", [{"axis": 1}, {"low": []}, {"max_excess": -1}])
def test_inconsistent_range_is_an_input_error(int8_bundle, tmp_path, change):
    manifest = json.loads((int8_bundle.path / "manifest.json").read_text())
    manifest["input_limits"]["value_ranges"]["input"] |= change
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(actforge.InputError, match="damaged"):
        actforge.load(tmp_path)


@pytest.mark.gpu
def test_cuda_input_out_of_range_gives_nan_and_then_an_error():
    bundle, x = (
        deploy_to_bundle(create_mlp(), sample_normal(512, 16), "int8"),
        torch.from_numpy(sample_normal(4, 16)).cuda(),
    )
    with actforge.load(bundle) as run:
        assert run(x).cpu().isfinite().all()
        assert run(x * 20).cpu().isnan().all()
        with pytest.raises(actforge.InputError, match=r"earlier call.*calibrated range"):
            run(x)
        assert run(x).cpu().isfinite().all()
        run(x * 20)
        with pytest.raises(actforge.InputError, match="earlier call"):
            run.close()


@pytest.mark.slow
def test_heavy_tailed_model_meets_its_budget_on_unseen_batches():
    program = Program.from_seed(2086)
    with actforge.load(program.deploy("int8", "out", "tensorrt"), check_values=False) as run:
        for seed in range(1, 20):
            (x,) = program.generate_inputs(32, seed)
            assert compute_relative_error(run(x), compute_reference(program.model, x)) < 0.1
