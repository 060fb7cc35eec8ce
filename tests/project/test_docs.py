"""Run the manual's examples unmodified, and check their results."""

import json
import pathlib
import re
import runpy
import shlex
import shutil
import sys
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import soundfile
import timm
import torch
import transformers
import typer
from example_models import (
    ENCODER_SIZES,
    HUB_CACHE,
    create_cat_detector,
    create_hub_snapshot,
    save_chat_text,
    save_photos,
    save_to_hub_cache,
    train_chat_model,
)
from installation import install_package, run_command
from language_models import MULTILINGUAL, create_whisper
from manual import CODE_BLOCK, EXAMPLES, PAGES, TESTED_EXAMPLES, find_example, with_examples
from PIL import Image
from support import compute_relative_error, create_seeded, get_op_types, run_bundle, sample_normal
from translation_models import create_m2m100
from yolo_models import predict_detections, save_yolo

import actforge
from actforge.api.matrix.config import read_matrix
from actforge.exporters.sources.yolo.library import use_ultralytics
from actforge.tools.cli import app

RUNTIME_INSTALL_REASON = "It downloads packages. test_install.py runs a bundle with only these requirements."
UNTESTED_EXAMPLES = {
    find_example("README.md", "pip install"): "It downloads packages. The shell examples run from an installed wheel.",
    find_example("README.md", "make demo"): "It installs into .venv. test_catalog.py deploys the same entries.",
    find_example("README.md", "make test"): "It would run this test recursively.",
    find_example("docs/running.md", "pip install"): RUNTIME_INSTALL_REASON,
    find_example("docs/walkthroughs/colleague.md", "pip install"): RUNTIME_INSTALL_REASON,
}
ACTFORGE_COMMANDS = [x.code for x in EXAMPLES if x.language == "sh" and x.code.startswith("actforge ")]


@pytest.fixture
def run_script(capsys):
    """Runs a Python example in this process, and returns its globals and its stdout."""

    def run(example):
        pathlib.Path("example.py").write_text(example.code)
        torch.manual_seed(0)
        return runpy.run_path(str(pathlib.Path("example.py").absolute())), capsys.readouterr().out

    with mock.patch.dict(actforge.CATALOG):
        yield run


@pytest.fixture(scope="module")
def run_installed(tmp_path_factory):
    """Runs an example in a subprocess with an installed wheel, requires exit code 0, and returns its stdout."""
    environment = install_package("wheel", tmp_path_factory.mktemp("wheel"))

    def run(example):
        program = ("bash", "-e") if example.language == "sh" else (sys.executable,)
        offline_hub = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(pathlib.Path(HUB_CACHE).absolute())}
        return run_command(*program, "-c", example.code, env=environment | offline_hub)

    return run


def open_passed_bundle(path):
    bundle = actforge.Bundle.open(path)
    assert bundle.manifest.verdict.status == "passed"
    return bundle


def test_each_example_is_tested_or_has_a_reason():
    assert [example for example in EXAMPLES if (example in TESTED_EXAMPLES) == (example in UNTESTED_EXAMPLES)] == []


def test_each_code_block_is_fenced():
    """`EXAMPLES` would omit an indented block."""
    assert [page.name for page in PAGES if re.search(r"\n\n    \S", CODE_BLOCK.sub("code", page.read_text()))] == []


@pytest.mark.parametrize("command", ACTFORGE_COMMANDS)
def test_each_shell_example_has_valid_options(command):
    _, name, *arguments = shlex.split(command.replace("\\\n", ""), comments=True)
    context = typer.main.get_command(app).commands[name].make_context(name, arguments)
    assert not context.args


@with_examples("README.md", script="LayerNorm")
def test_int8_module_matches_pytorch(run_script, script):
    variables, stdout = run_script(script)
    manifest = variables["result"].bundle.manifest
    assert (stdout, manifest.verdict.status) == (f"{manifest.verdict.describe()}\n", "passed")
    assert {layer.precision for layer in manifest.layers} == {"int8"}
    expected = variables["model"](variables["samples"][:4]).detach().numpy()
    assert 1e-3 < compute_relative_error(variables["output"].numpy(), expected) < 0.1


@with_examples("docs/cli.md", script="actforge.export")
def test_separate_stages_build_and_validate_each_precision(run_script, script):
    _, stdout = run_script(script)
    rows = re.findall(r"^(\S+) .*relative error is (\S+), and the limit is (\S+)$", stdout, re.MULTILINE)
    assert [(path, float(limit)) for path, _, limit in rows] == [("geglu/fp16", 0.01), ("geglu/int8", 0.1)]
    for path, error, limit in rows:
        manifest = open_passed_bundle(path).manifest
        assert 0 < float(error) < float(limit)
        assert (manifest.engine.gpus, manifest.verdict.runner, manifest.params["packed"]) == (
            ["sm89"],
            "simulation",
            True,
        )


@with_examples("docs/diagnosis.md", script="actforge.explain")
def test_explain_identifies_the_pinned_module(run_script, script):
    variables, stdout = run_script(script)
    assert variables["explanation"].findings[0].trace.module == "1"
    assert stdout.startswith("1 adds the most error: 100%")
    assert "1=fp32" in stdout


@with_examples("docs/generating.md", script="Smoother")
def test_state_decays_between_steps(run_script, script):
    _, stdout = run_script(script)
    assert list(map(float, re.findall(r"\d\.\d+", stdout))) == [0.9] * 16 + [0.81] * 16 + [0.729] * 16


@with_examples("docs/neighbours.md", script="actforge.package")
def test_package_writes_a_triton_model(run_script, script):
    _, stdout = run_script(script)
    path, backend, _ = stdout.split(maxsplit=2)
    assert path == "models/swiglu_fp16"
    assert f'backend: "{backend}"' in pathlib.Path(path, "config.pbtxt").read_text()
    assert pathlib.Path(path, "1", {"onnxruntime": "model.onnx", "tensorrt": "model.plan"}[backend]).is_file()


@with_examples("docs/onnxruntime.md", script="onnxruntime-cpu")
def test_cpu_bundle_reports_its_choice_and_latency(run_script, script):
    _, stdout = run_script(script)
    manifest = open_passed_bundle("cpu/auto").manifest
    assert stdout == f"{manifest.choice} {manifest.measured}\n(4, 256)\n"
    assert (manifest.verdict.runner, manifest.engine) == ("onnxruntime-cpu", None)
    assert manifest.choice.startswith("auto chose") and manifest.measured.microseconds > 0


@with_examples("docs/plugins.md", script="actforge.register")
def test_registered_activation_is_one_plugin_node(run_script, script):
    _, stdout = run_script(script)
    bundle, x = open_passed_bundle("bundles/gcu/fp16"), sample_normal(4, 64)
    assert stdout == "True\n"
    assert ["gcu" in op_type for op_type in get_op_types(bundle) if op_type != "Cast"] == [True]
    assert compute_relative_error(run_bundle(bundle, x), x * np.cos(x)) < 1e-3


@with_examples("docs/recording.md", script="GRUCell")
def test_replaced_cell_ends_its_loop_near_the_original(run_script, script):
    variables, stdout = run_script(script)
    assert stdout.startswith("True ") and 0 < float(stdout.split()[1]) < 0.01
    assert variables["result"].bundle.manifest.loop_evaluation.checks


@pytest.mark.slow
@with_examples("docs/walkthroughs/diffusion.md", deploy="record_inputs", script="load_module")
def test_diffusion_pipeline_draws_the_same_image_from_its_bundles(run_script, deploy, script):
    from diffusion_models import create_stable_diffusion  # Importing diffusers takes seconds.

    (pipeline := create_stable_diffusion()).save_pretrained("stable-diffusion-v1-5/stable-diffusion-v1-5")
    run_script(deploy)
    assert open_passed_bundle("sd/unet/int8").manifest.loop_evaluation.checks
    run_script(script)
    expected = pipeline("a green bicycle", generator=torch.Generator().manual_seed(0)).images[0]
    assert 0 < compute_relative_error(np.float32(Image.open("bicycle.png")), expected) < 0.1


@with_examples("docs/running.md", script="out=y")
def test_second_call_overwrites_the_first_output(run_script, script):
    variables, stdout = run_script(script)
    bundle = open_passed_bundle("bundles/swiglu/fp16")
    assert stdout == f"{bundle.manifest.verdict.runner} (3, 64)\n"
    assert run_bundle(bundle, np.ones((3, 64), np.float32)).all()
    assert not variables["y"].any()  # A SwiGLU without biases maps zeros to zeros.


@with_examples("docs/matrix.md", config="[[models]]")
def test_matrix_example_parses(config):
    pathlib.Path("matrix.toml").write_text(config.code)
    assert [len(job.get_cells()) for job in read_matrix(pathlib.Path("matrix.toml"), {}).jobs] == [4, 2]


@pytest.mark.slow
@with_examples("docs/matrix.md", config="[[models]]")
def test_matrix_deploys_each_cell(config):
    pathlib.Path("matrix.toml").write_text(config.code)
    actforge.deploy_matrix("matrix.toml")
    for gpu in ("sm86", "sm89"):
        for name, precision in (("swiglu", "fp16"), ("swiglu", "int8"), ("gelu-tanh", "fp16")):
            manifest = open_passed_bundle(f"bundles/{name}/{gpu}/{precision}").manifest
            assert (manifest.precision, manifest.engine.gpus) == (precision, [gpu])
        assert manifest.params["approximate"] == "tanh"


@pytest.mark.slow
@with_examples("README.md", deploy="actforge deploy timm:")
def test_timm_classifier_matches_pytorch_on_a_photo(run_installed, deploy):
    model = create_seeded(lambda: timm.create_model("resnet18.a1_in1k"))
    safetensors.torch.save_file(model.state_dict(), create_hub_snapshot("timm/resnet18.a1_in1k") / "model.safetensors")
    save_photos("my/photos")
    assert "top-1 agreement 100.0%" in run_installed(deploy)
    bundle = open_passed_bundle("resnet/auto")
    assert (bundle.manifest.verdict.runner, (bundle.path / "report.html").is_file()) == ("onnxruntime-cpu", True)
    preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(preprocess(Image.open("my/photos/0.jpg"))[None]).detach().numpy()
    with actforge.load(bundle) as loaded:
        actual = loaded(["my/photos/0.jpg"])
    assert actual.argmax() == expected.argmax()
    assert compute_relative_error(actual, expected) < (0.1 if bundle.manifest.low_precision_fraction else 1e-4)


@pytest.mark.slow
@with_examples("docs/speed.md", deploy="actforge deploy", explain="actforge explain")
def test_explain_finds_the_vit_bundle_and_reports_its_error_and_kernels(run_installed, deploy, explain):
    config = transformers.ViTConfig(image_size=32, num_labels=5, initializer_range=0.2, **ENCODER_SIZES)
    model = create_seeded(lambda: transformers.ViTForImageClassification(config))
    save_to_hub_cache("google/vit-base-patch16-224", model, transformers.ViTImageProcessor(size=32))
    save_photos("my/photos")
    deploy_output, explain_output = run_installed(deploy), run_installed(explain)
    manifest = open_passed_bundle("bundles/hf_google_vit-base-patch16-224/auto").manifest
    assert manifest.engine.gpus == ["sm89"]
    assert "top-1 agreement 100.0%" in deploy_output and manifest.choice in deploy_output
    assert f"{max(manifest.trace.modules, key=lambda item: item.share).module} adds the most error" in explain_output
    assert f"has {len(manifest.plan.kernels)} kernels" in explain_output


@pytest.mark.slow
@with_examples(
    "docs/walkthroughs/phone.md", inspect="actforge inspect", deploy="actforge deploy", script="onnxruntime.Inf"
)
def test_silu_model_becomes_an_int8_file_with_hardswish(run_installed, inspect, deploy, script):
    model = create_seeded(lambda: timm.create_model("efficientnet_b0.ra_in1k"))
    snapshot = create_hub_snapshot("timm/efficientnet_b0.ra_in1k")
    safetensors.torch.save_file(model.state_dict(), snapshot / "model.safetensors")
    save_photos("photos")
    assert "silu=hardswish" in run_installed(inspect)
    assert "replaced silu with hardswish in 49 activations" in run_installed(deploy)
    op_types = get_op_types(open_passed_bundle("phone/int8"))
    assert (op_types.count("HardSwish"), op_types.count("Sigmoid")) == (49, 16) and "QuantizeLinear" in op_types
    assert run_installed(script) == "(1, 1000)\n"


@pytest.mark.slow
@with_examples("docs/plugins.md", deploy="actforge deploy")
def test_swiglu_gate_is_one_quantizing_plugin_node(run_installed, deploy):
    stdout = run_installed(deploy)
    bundle = open_passed_bundle("bundles/swiglu/int8")
    assert f"plugins as {bundle.manifest.engine.plugins}" in stdout
    (op_type,) = (node.op_type for node in bundle.load_model().graph if node.domain == "actforge")
    assert "silu" in op_type and "int8" in op_type


@pytest.mark.slow
@with_examples("docs/neighbours.md", compare="polygraphy run")
def test_polygraphy_matches_both_stored_batches(run_installed, compare):
    actforge.deploy("swiglu", hidden=64, precision="fp32")
    stdout = run_installed(compare)
    assert "2/2" in stdout and "PASSED" in stdout


@pytest.mark.slow
@with_examples("docs/generating.md", deploy="actforge deploy", generate="generate smol", script="model.stream")
@with_examples(
    "docs/walkthroughs/chat.md",
    chat_deploy="actforge deploy",
    chat_generate="actforge generate",
    chat_script="model.stream",
)
def test_chat_model_generates_its_memorized_text(
    run_installed, deploy, generate, script, chat_deploy, chat_generate, chat_script
):
    save_to_hub_cache("HuggingFaceTB/SmolLM2-135M-Instruct", *train_chat_model())
    save_chat_text("some.txt")
    assert deploy.code == chat_deploy.code
    assert "perplexity" in run_installed(deploy)
    assert "int4" in {layer.precision for layer in open_passed_bundle("smol/int4").manifest.layers}
    assert run_installed(generate) == run_installed(chat_generate) == "Rayleigh scattering.\n"
    assert run_installed(script) == "['Rayleigh scattering.', 'Ice crystals.']\n there was a king."
    assert run_installed(chat_script) == "Green."


@pytest.mark.slow
@with_examples("docs/generating.md", generate="generate m2m")
def test_translation_matches_transformers(run_installed, generate, tmp_path):
    model, tokenizer = create_m2m100(tmp_path)
    model.generation_config.max_new_tokens, tokenizer.src_lang = 8, "cs"
    for part in (model, tokenizer):
        part.save_pretrained("model")
    actforge.deploy("hf:model", generate=True, precision="fp32", backend="onnxruntime-cpu", out="m2m")
    inputs = tokenizer("Dobré ráno", return_tensors="pt")
    expected = model.generate(**inputs, forced_bos_token_id=tokenizer.get_lang_id("de"), num_beams=4)[0]
    assert run_installed(generate) == tokenizer.decode(expected, skip_special_tokens=True) + "\n"


@pytest.mark.slow
@with_examples("docs/generating.md", generate="generate whisper")
def test_whisper_translates_as_transformers_does(run_installed, generate):
    model = create_whisper(**MULTILINGUAL)
    extractor = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1)
    for part in (model, extractor):
        part.save_pretrained("model")
    actforge.deploy("hf:model", generate=True, precision="fp32", backend="onnxruntime-cpu", out="whisper")
    soundfile.write("clip.wav", clip := 0.1 * sample_normal(12_000), 16_000, "FLOAT")
    features = extractor(clip, sampling_rate=16_000, return_tensors="pt").input_features
    expected = model.generate(features, language="fr", task="translate")[0].tolist()
    assert expected != model.generate(features)[0].tolist()
    assert run_installed(generate) == " ".join(map(str, expected)) + "\n"


@pytest.mark.slow
@with_examples(
    "docs/walkthroughs/checkpoint.md", model_file="# net.py", deploy="actforge deploy", script="actforge.load"
)
@with_examples(
    "docs/walkthroughs/colleague.md",
    pack="tar -czf",
    unpack="tar -xzf",
    build="actforge build",
    validate="actforge validate",
    recipient_script="actforge.load",
)
def test_checkpoint_predicts_the_same_classes_for_its_author_and_a_colleague(
    run_installed, model_file, deploy, script, pack, unpack, build, validate, recipient_script
):
    layers = "nn.Conv2d(3, 8, 8, 8), nn.GELU(), nn.Flatten(), nn.Linear(512, 5)"
    pathlib.Path("my_project.py").write_text(f"from torch import nn\nMyModel = lambda: nn.Sequential({layers})")
    torch.save(create_seeded(runpy.run_path("my_project.py")["MyModel"]).state_dict(), "checkpoint.pt")
    pathlib.Path("net.py").write_text(model_file.code)
    save_photos("photos")
    reference_script = """
import net, PIL.Image, torch
images = [net.preprocess(PIL.Image.open(f"photos/{index}.jpg")) for index in range(2)]
print(net.make()[0](torch.stack(images)).argmax(1).tolist())
"""
    first, second = json.loads(run_command(sys.executable, "-c", reference_script))
    assert "top-1 agreement 100.0%" in run_installed(deploy)
    runner = open_passed_bundle("mine/auto").manifest.verdict.runner
    assert run_installed(script) == f"{runner} [{first} {second}]\n"

    run_installed(pack)
    shutil.rmtree("mine")
    for name in ("my_project.py", "net.py", "checkpoint.pt"):
        pathlib.Path(name).unlink()
    run_installed(unpack)
    run_installed(build)
    assert actforge.Bundle.open("received/auto").manifest.verdict is None
    assert "1 of 1 passed" in run_installed(validate)
    assert run_installed(recipient_script) == f"[{first}]\n"


@pytest.mark.slow
@with_examples("docs/walkthroughs/detector.md", deploy="actforge deploy", script="actforge.load")
def test_detector_prints_the_boxes_of_pytorch(run_installed, deploy, script):
    model, processor = create_cat_detector(), transformers.ViTImageProcessor(size=32)
    save_to_hub_cache("facebook/detr-resnet-50", model, processor)
    save_photos("photos")
    assert "detections matched with PyTorch's 100.0%" in run_installed(deploy)
    boxes = re.findall(r"^cat 0\.88\d* \[(.*)\]$", run_installed(script), re.MULTILINE)
    expected = model(**processor(Image.open("photos/0.jpg"), return_tensors="pt")).pred_boxes[0].detach()
    np.testing.assert_allclose(np.float32([box.split() for box in boxes]), expected, atol=1e-3)


@pytest.mark.slow
@with_examples("docs/detectors.md", script="from ultralytics", deploy="actforge deploy")
def test_yolo_prints_the_detections_of_predict(run_script, run_installed, script, deploy):
    model = save_yolo()
    save_photos("photos")
    with use_ultralytics():
        variables, stdout = run_script(script)
    (expected,) = predict_detections(model, ["photos/0.jpg"], conf=0.4)
    assert [line.split()[0] for line in stdout.splitlines()] == [model.names[index] for index in expected[:, 5]] != []
    np.testing.assert_allclose(variables["boxes"][0], expected[:, :4], atol=0.5)
    run_installed(deploy)
    assert [open_passed_bundle(f"yolo/{name}").manifest.params for name in ("fp16", "int8")] == [{"conf": 0.4}] * 2
