"""The inputs of validation (data, budget and metric), and overwrite protection for passing bundles."""

import itertools
import json
import os
import pathlib
import shutil

import numpy as np
import pytest
import torch
from support import (
    compute_relative_error,
    create_seeded,
    deploy_expecting_failure,
    deploy_to_bundle,
    find_first_node,
    inject_fault,
    read_file_tree,
    run_bundle,
    run_cli,
    sample_normal,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import actforge
from actforge.api.pipeline.options import Options
from actforge.exporters.data.dataset import Dataset
from actforge.exporters.data.readers.loader import SampleLoader
from actforge.exporters.data.samples import SampleLayout
from actforge.exporters.sources.base import ModuleSource
from actforge.graphs import edit
from actforge.runtime.bundle import onnx_io


def create_linear(seed=0):
    torch.manual_seed(seed)
    return nn.Linear(16, 8).eval()


def create_dataset(data, evaluation=None, example=None):
    source = ModuleSource("net", nn.Identity(), sample_normal(1, 16, seed=9) if example is None else example)
    return Dataset.load(
        source, SampleLoader(SampleLayout(source.create_profile([None] * 3), source.example)), data, evaluation
    )


def get_rows(samples):
    return samples.read_batch(range(len(samples)))["input"]


@pytest.mark.parametrize("wrap_data", [np.asarray, pytest.param(iter, marks=pytest.mark.slow)])
def test_all_evaluation_samples_are_validated_and_the_worst_is_stored(wrap_data):
    evaluation = sample_normal(9000, 16, seed=1)
    evaluation[8765] *= 50
    bundle = deploy_expecting_failure(create_linear(), sample_normal(64, 16), "int8", eval_data=wrap_data(evaluation))
    assert bundle.manifest.verdict.samples == 9000
    assert "sample 8765" in " ".join(bundle.manifest.failures)
    worst = next(case for case in bundle.manifest.cases if case.role == "worst")
    np.testing.assert_array_equal(np.load(bundle.path / worst.file)["input_0"][0], evaluation[8765])
    with pytest.raises(actforge.DeployError, match="sample 8765"):
        actforge.validate(actforge.build(bundle))


@pytest.mark.parametrize(
    "wrap_data", [lambda x: iter(np.split(x, 200)), lambda x: DataLoader(TensorDataset(torch.from_numpy(x)), 100)]
)
def test_long_iterable_is_sampled_over_its_whole_length(wrap_data):
    x = sample_normal(20_000, 16)
    x[:, 0] = np.linspace(0, 1, len(x))
    samples = create_dataset(wrap_data(x)).samples
    assert get_rows(samples.split(0.05)[1])[:, 0].mean() == pytest.approx(0.5, abs=0.03)


def test_infinite_iterable_is_truncated():
    assert len(create_dataset(sample_normal(4096, 16, seed=seed) for seed in itertools.count()).samples) == 8192


@pytest.mark.parametrize("overlap", [slice(5), slice(40), slice(64)])
def test_held_out_samples_differ_from_calibration(overlap):
    data = sample_normal(64, 16)
    loaded = create_dataset(np.tile(data, (2, 1)), np.concatenate([data[overlap], sample_normal(3, 16, seed=1)]))
    calibration_rows, evaluation_rows = (
        {row.tobytes() for row in get_rows(part)} for part in (loaded.samples, loaded.evaluation)
    )
    assert not calibration_rows & evaluation_rows
    assert len(calibration_rows) == len(loaded.samples) >= 48
    assert len(evaluation_rows) >= 8


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda x: 0 * x, "64 samples are all the same"),
        (lambda x: x[np.arange(64) % 5], "it has 5 that differ"),
        (lambda x: x[:1] + 1e-3 * x, "nearly identical"),
        (lambda x: x[:1] * np.linspace(1, 2, 64)[:, None], "one pattern"),
        (lambda x: 255 * x, "about 2.. in the data"),
        (lambda x: x / 255, "about 0.00.* in the data"),
    ],
)
def test_degenerate_or_misscaled_int8_data_is_rejected(corrupt, message):
    with pytest.raises(actforge.InputError, match=message):
        actforge.export(
            create_linear(), sample_normal(1, 16, seed=9), data=corrupt(sample_normal(64, 16)), precision="int8"
        )


def test_example_is_validated_unless_it_is_a_shape_placeholder():
    data = np.abs(sample_normal(64, 16))
    example = -3 * data[:1]
    bundle = actforge.deploy(create_linear(), example, data=data, precision="int8").bundle
    assert (
        compute_relative_error(run_bundle(bundle, example), create_linear()(torch.from_numpy(example)).detach()) < 0.05
    )
    inject_fault(bundle, lambda graph: edit.append_node(find_first_node(graph, "Cast").outputs[0], "Relu"))
    with pytest.raises(actforge.DeployError, match="your example input"):
        actforge.validate(bundle)
    assert not create_dataset(data, example=np.zeros((1, 16), "f")).validates_example
    assert not create_dataset(
        sample_normal(32, 2, 64).cumsum(-1) / 4, example=sample_normal(1, 2, 64, seed=1)
    ).validates_example


def test_validate_checks_new_samples_without_the_source_model():
    bundle = deploy_to_bundle(create_linear(), sample_normal(64, 16), "int8")
    graph = (bundle.path / "model.onnx").read_bytes()
    np.save("near.npy", sample_normal(300, 16, seed=1))
    np.save("far.npy", 50 * sample_normal(300, 16, seed=1))
    process = run_cli("validate", bundle.path, "--eval-data", "near.npy", "--json")
    assert (process.code, json.loads(process.out)["bundles"][0]["verdict"]["samples"]) == (0, 300)
    assert run_cli("validate", bundle.path, "--eval-data", "far.npy").code == 1
    assert run_cli("validate", bundle.path).code == 1
    assert (bundle.path / "model.onnx").read_bytes() == graph
    with pytest.raises(actforge.InputError, match="does not give the outputs"):
        actforge.validate(
            bundle, eval_data="near.npy", source=create_linear(seed=1), example_inputs=sample_normal(1, 16)
        )


@pytest.mark.parametrize(
    ("budget", "errors"),
    [
        (0.2, [1e-4, 0.01, 0.2]),
        ("0.005", [1e-4, 0.005, 0.005]),
        ("fp16=0.02", [1e-4, 0.02, 0.1]),
        ({"fp32": 1e-3}, [1e-3, 0.01, 0.1]),
    ],
)
def test_scalar_budget_loosens_only_the_lowest_precision(budget, errors):
    options = Options(precision="fp32,fp16,int8", budget=budget)
    assert [options.create_budget(name).error for name in options.precisions] == errors


def compute_max_error(actual, expected):
    return np.abs(actual["output"] - expected["output"]).max()


def test_custom_metric_cannot_pass_an_inaccurate_bundle():
    data = sample_normal(64, 16)
    with pytest.raises(actforge.InputError, match="lower is better"):
        deploy_to_bundle(create_linear(), data, metric=lambda a, e: -compute_max_error(a, e), budget=0.9)
    assert (
        "is inf"
        in deploy_expecting_failure(create_linear(), data, metric=lambda *_: -np.inf, budget=1).manifest.failures[-1]
    )
    assert (
        "relative error"
        in deploy_expecting_failure(
            create_linear(), data, "int8", eval_data=50 * data, metric=lambda *_: 0, budget=1
        ).manifest.failures[0]
    )


def test_metric_scores_each_sample_once_and_cannot_change():
    scored_rows = []

    def record_metric(actual, expected):
        scored_rows.extend(row.tobytes() for row in expected["output"])
        return compute_max_error(actual, expected)

    bundle = deploy_to_bundle(create_linear(), sample_normal(24, 16), metric=record_metric, budget=0.1)
    scored_rows.clear()
    actforge.validate(bundle, metric=record_metric)
    assert len(scored_rows[3 * 8 :]) == 6  # The first three calls validate the metric function.
    with pytest.raises(actforge.InputError, match="does not compute the metric"):
        actforge.validate(bundle, metric=lambda *_: 0)


def test_second_checkpoint_does_not_replace_the_first():
    data = sample_normal(32, 16)
    assert deploy_to_bundle(create_linear(0), data).path != deploy_to_bundle(create_linear(1), data).path
    np.save("x.npy", data)
    pathlib.Path("net.py").write_text(
        "import torch\ndef make():\n    net = torch.nn.Linear(16, 8)\n"
        "    net.load_state_dict(torch.load('net.pt'))\n    return net, torch.ones(1, 16)\n"
    )
    exit_codes = []
    for seed, flags in ((0, []), (1, []), (1, ["--replace"])):
        torch.save(create_linear(seed).state_dict(), "net.pt")
        exit_codes.append(run_cli("deploy", "net.py:make", "--data", "x.npy", *flags).code)
    assert exit_codes == [0, 2, 0]


@pytest.mark.parametrize("entry_point", [actforge.export, pytest.param(actforge.deploy, marks=pytest.mark.slow)])
def test_export_or_smoke_test_does_not_replace_a_passing_bundle(bundle, entry_point):
    before = read_file_tree(bundle)
    with pytest.raises(actforge.InputError, match="holds a bundle that passed"):
        entry_point(create_linear(), sample_normal(1, 16), out=bundle.parent)
    assert read_file_tree(bundle) == before


def test_load_requires_a_verdict_and_package_requires_a_pass(bundle):
    with pytest.raises(actforge.InputError, match="has no verdict"):
        actforge.load(actforge.build(bundle))
    with pytest.raises(actforge.InputError, match="only a smoke test"):
        actforge.package(actforge.deploy(create_linear(), sample_normal(1, 16)), triton="models")


def test_externally_built_engine_is_never_overwritten(bundle):
    shutil.copy(bundle / "model.onnx", "net.onnx")
    assert [run_cli("build", "net.onnx", "--out", ".").code for _ in range(2)] == [0, 0]
    for engine, arguments in {
        pathlib.Path("net.engine"): ["net.onnx", "--out", "."],
        bundle / "model.engine": [bundle],
    }.items():
        engine.write_text("built by trtexec")
        assert "did not write" in run_cli("build", *arguments).err
        assert engine.read_text() == "built by trtexec"
    actforge.deploy("relu", hidden=8, out=bundle.parent)
    assert [file.read_text() for file in bundle.glob("earlier-*.engine")] == ["built by trtexec"]


def test_bundle_works_with_crlf_and_linked_files(monkeypatch):
    monkeypatch.setattr(onnx_io, "EXTERNAL_FROM_BYTES", 0)
    module, x = create_seeded(lambda: nn.Linear(64, 64)), sample_normal(32, 64)
    directory, store = deploy_to_bundle(module, x).path, pathlib.Path("store").absolute()
    store.mkdir()
    (directory / "model.engine").unlink()
    for index, (file, content) in enumerate(read_file_tree(directory).items()):
        is_text = file.suffix in (".json", ".md", ".html")
        (store / str(index)).write_bytes(content.replace(b"\n", b"\r\n") if is_text else content)
        file.unlink()
        (os.symlink if index % 4 else os.link)(store / str(index), file)
    stored = read_file_tree(store)
    assert actforge.validate(actforge.build(directory), eval_data=sample_normal(8, 64, seed=1)).passed
    assert compute_relative_error(run_bundle(directory, x), module(torch.from_numpy(x)).detach()) < 0.01
    assert read_file_tree(store) == stored


def test_manifest_cannot_trigger_a_download(bundle, monkeypatch):
    monkeypatch.setattr("socket.socket.connect", lambda *_: pytest.fail("Unexpected network connection."))
    opened_bundle = actforge.Bundle.open(bundle)
    opened_bundle.update_manifest(source="hf:nobody/nothing")
    opened_bundle.save()
    (benchmarked,) = actforge.bench(bundle, peers="eager", seconds=0.01)
    assert "not on this machine" in benchmarked.manifest.latency.notes[0]


@pytest.mark.slow
def test_matrix_detects_a_change_that_does_not_affect_the_example():
    pathlib.Path("net.py").write_text(
        "import torch\nclass Net(torch.nn.Module):\n"
        "    def forward(self, x): return x.clamp(max=float(open('cap.txt').read()))\n"
        "def make(): return Net(), torch.ones(2, 16)\n"
    )
    pathlib.Path("m.toml").write_text('[[models]]\nsource = "net.py:make"\nprecision = "fp32"\n')
    for clamp_max in (5, 7):
        pathlib.Path("cap.txt").write_text(str(clamp_max))
        result = actforge.deploy_matrix("m.toml")
    assert run_bundle(result, np.full((1, 16), 9, "f")).max() == 7
