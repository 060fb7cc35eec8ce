"""Integration with Polygraphy and Triton Inference Server."""

import json
import pathlib
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch
from google.protobuf import text_format
from support import (
    FunctionModule,
    compute_relative_error,
    find_first_node,
    inject_fault,
    read_file_tree,
    run_cli,
    sample_normal,
)
from torch import nn
from tritonclient.grpc import model_config_pb2 as schema

import actforge
from actforge.api.package import _describe_batching
from actforge.runtime.bundle import onnx_io
from actforge.runtime.bundle.preprocessing import TextPreprocessing


class TwoWays(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 300)

    def forward(self, input_ids, attention_mask):
        hidden = nn.functional.hardsigmoid(self.table(input_ids)) * attention_mask[..., None]
        return {'états "x"\n': hidden, "best": hidden.sum(1).argmax(-1)}


@pytest.fixture
def two_output_bundle():
    example = torch.arange(6).reshape(2, 3), torch.tensor([[1, 1, 1], [1, 0, 0]])
    return actforge.deploy(TwoWays(), example, precision="fp32", out="two").bundle


def run_polygraphy(bundle):
    files = [f"--load-{side}={bundle.path}/polygraphy/{side}.json" for side in ("inputs", "outputs")]
    command = [pathlib.Path(sys.executable).with_name("polygraphy"), "run", bundle.path / "model.onnx", "--onnxrt"]
    return subprocess.run([sys.executable, *command, *files], capture_output=True, text=True)


def read_config(directory):
    return text_format.Parse(pathlib.Path(directory, "config.pbtxt").read_text(), schema.ModelConfig())


def test_polygraphy_compares_a_run_with_the_reference_outputs(two_output_bundle):
    process = run_polygraphy(two_output_bundle)
    assert (process.returncode, "2/2" in process.stdout) == (0, True), process.stdout
    inject_fault(two_output_bundle, lambda graph: find_first_node(graph, "HardSigmoid").attributes.clear())
    assert run_polygraphy(two_output_bundle).returncode == 1


def test_rtx_bundle_is_packaged_as_onnx_with_a_notice(two_output_bundle):
    process = run_cli("package", "two", "--triton", "repo")
    assert (process.code, "Ships the ONNX model, since Triton does not load TensorRT-RTX" in process.out) == (0, True)
    config = read_config("repo/TwoWays_fp32")
    assert (config.name, config.backend, config.max_batch_size) == ("TwoWays_fp32", "onnxruntime", 32)
    assert config.HasField("dynamic_batching") and config.output[1].HasField("reshape")
    assert [(x.name, x.data_type, x.dims) for x in (*config.input, *config.output)] == [
        ("input_ids", schema.TYPE_INT64, [3]),
        ("attention_mask", schema.TYPE_INT64, [3]),
        ('états "x"\n', schema.TYPE_FP32, [3, 300]),
        ("best", schema.TYPE_INT64, [1]),
    ]
    assert [path.name for path in pathlib.Path("repo/TwoWays_fp32/1").iterdir()] == ["model.onnx"]


def test_external_weights_are_packaged_with_the_model(monkeypatch):
    monkeypatch.setattr(onnx_io, "EXTERNAL_FROM_BYTES", 0)
    module, x = FunctionModule(lambda x, layer: layer(x).sum(), nn.Linear(64, 64)), sample_normal(3, 64)
    result = actforge.deploy(module, torch.from_numpy(x), precision="fp32")
    (packaged,) = actforge.package(result, triton="repo", name="sum")
    session = onnxruntime.InferenceSession(
        packaged.path / "1/model.onnx/model.onnx", providers=["CPUExecutionProvider"]
    )
    assert (
        compute_relative_error(np.asarray(session.run(None, {"x": x})[0]), module(torch.from_numpy(x)).detach()) < 1e-4
    )
    assert read_config(packaged.path).output[0].dims == [1]


@pytest.mark.parametrize(("engine_ran", "backend"), [(True, "tensorrt"), (False, "onnxruntime")])
def test_only_a_standard_tensorrt_engine_validated_on_a_gpu_is_packaged(bundle, engine_ran, backend):
    opened_bundle = actforge.Bundle.open(bundle)
    manifest = opened_bundle.manifest
    manifest.engine.builder = "tensorrt"
    manifest.verdict.runner, manifest.verdict.engine_sha256 = (
        ("engine", manifest.files["model.engine"]) if engine_ran else ("simulation", None)
    )
    opened_bundle.save()
    (packaged,) = json.loads(run_cli("package", bundle, "--triton", "repo", "--json").out)
    assert read_config(packaged["path"]).backend == backend
    assert pathlib.Path("repo/swiglu_fp16/1/model.plan").exists() == engine_ran


def test_new_version_keeps_earlier_versions_and_edits(bundle):
    (first,) = actforge.package(bundle, triton="repo")
    with (first.path / "config.pbtxt").open("a") as file:
        file.write("instance_group { count: 2 }")
    (first.path / "labels.txt").write_text("a")
    before = read_file_tree("repo")
    (second,) = actforge.package(bundle, triton="repo")
    after = read_file_tree("repo")
    assert [pathlib.Path(name).name for name in before if before[name] != after[name]] == ["actforge.json"]
    assert (first.version, second.version, "edited config.pbtxt is kept" in second.note) == (1, 2, True)
    assert (first.path / "2/model.onnx").read_bytes() == (first.path / "1/model.onnx").read_bytes()
    shutil.rmtree(first.path / "2")
    assert actforge.package(bundle, triton="repo")[0].version == 3


def test_changed_config_is_saved_for_a_rollback(bundle, two_output_bundle):
    (first,) = actforge.package(bundle, triton="repo", name="model")
    expected = read_config(first.path)
    expected.version_policy.specific.versions.append(1)
    (second,) = actforge.package(two_output_bundle.path, triton="repo", name="model")
    assert "configs/version_1.pbtxt" in second.note and read_config(first.path).input[0].name == "input_ids"
    shutil.copyfile(first.path / "configs/version_1.pbtxt", first.path / "config.pbtxt")
    assert read_config(first.path) == expected and (first.path / "1/model.onnx").is_file()
    before = read_file_tree("repo")
    for path in (bundle, two_output_bundle.path):
        assert "edited since" in run_cli("package", path, "--triton", "repo", "--name", "model").err
    assert read_file_tree("repo") == before


def test_model_that_actforge_did_not_write_is_not_changed(bundle):
    pathlib.Path("repo/swiglu_fp16/1").mkdir(parents=True)
    assert "Will not change" in run_cli("package", bundle, "--triton", "repo").err


def test_note_says_when_unpadded_texts_will_not_batch(two_output_bundle):
    assert "not batch" not in actforge.package(two_output_bundle.path, triton="repo")[0].note
    example = torch.arange(6).reshape(2, 3), torch.ones(2, 3, dtype=torch.int64)
    shapes = {"min_shapes": "input_ids:1x1,attention_mask:1x1", "max_shapes": "input_ids:4x8,attention_mask:4x8"}
    bundle = actforge.deploy(TwoWays(), example, precision="fp32", out="dynamic", **shapes).bundle
    for steps, expected in (
        (None, "unpadded texts or other inputs"),
        (TextPreprocessing(pad_token=5), "will not batch. Pad them on the right with token 5"),
        (TextPreprocessing(allows_padding=False), "will not batch. Do not pad"),
    ):
        assert expected in _describe_batching(bundle.manifest.model_copy(update={"preprocessing": steps}), 4)
    assert "will not batch" in actforge.package(bundle.path, triton="repo", name="dynamic")[0].note


def test_another_bundle_adds_a_version_only_with_an_explicit_name(bundle):
    other = shutil.copytree(bundle, "other")
    assert run_cli("package", bundle, "--triton", "repo").code == 0
    assert "came from another bundle" in run_cli("package", other, "--triton", "repo").err
    assert run_cli("package", other, "--triton", "repo", "--name", "swiglu_fp16").code == 0


def test_failed_or_unvalidated_bundle_is_not_packaged():
    run_cli("deploy", "swiglu", "--hidden", 16, "--budget", 1e-7, "--out", "bad")
    actforge.export("relu", hidden=8, out="raw")
    for arguments, message in (("bad", "failed its verdict"), ("raw", "has no verdict"), ("raw --name ../x", "--name")):
        process = run_cli("package", *arguments.split(), "--triton", "repo")
        assert (process.code, message in process.err) == (2, True)
    assert not pathlib.Path("repo").exists()
