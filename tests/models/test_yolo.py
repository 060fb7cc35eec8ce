"""Ultralytics YOLO detectors, compared with `model.predict`."""

import copy
import json
import pathlib
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from support import inject_fault, run_cli
from yolo_models import (
    CLASS_NAMES,
    IMAGE_SIZE,
    compare_with_predict,
    create_photos,
    create_yolo,
    predict_detections,
    save_photos,
    save_yolo,
)

import actforge
from actforge.api.pipeline.options import Options
from actforge.api.pipeline.stages import capture
from actforge.exporters.capture.adapter import hash_module
from actforge.exporters.preprocessing.description import describe_media
from actforge.exporters.sources.yolo.library import use_ultralytics
from actforge.graphs import edit
from actforge.runtime.bundle.cases import Batch, ExpectedOutput
from actforge.runtime.bundle.manifest import Budget
from actforge.runtime.bundle.preprocessing import Letterbox
from actforge.runtime.media.images import preprocess_image
from actforge.runtime.media.letterbox import apply_letterbox, restore_boxes
from actforge.runtime.media.outputs import Postprocessor
from actforge.runtime.validation.tasks.detections import SuppressedDetections

CPU_OPTIONS = {"backend": "onnxruntime-cpu", "precision": "fp32"}
FP32_TOLERANCE = 1e-4


def open_yolo_source(model, example=None, **params):
    return capture.load_source(model, example, Options(params=params))


def run_source(source, photos):
    """Return a loaded bundle's outputs for `photos`, with PyTorch in place of the graph."""
    postprocess, steps, results = Postprocessor(source.postprocess_model), source.predictor.describe_preprocessing(), []
    for photo in photos:
        pixels = preprocess_image(steps, photo)
        boxes, scores, classes = postprocess(source.run_reference({"images": pixels[None]}))
        results.append((restore_boxes(boxes, pixels.shape[1:], photo.size[::-1]), scores, classes))
    return zip(*results, strict=True)


def run_python(script):
    return subprocess.check_output([sys.executable, "-c", script], text=True)


@pytest.fixture(scope="module")
def shallow_model():
    return create_yolo("yolo26n", is_shallow=True)


@pytest.fixture(scope="module")
def cpu_bundle(shallow_model, tmp_path_factory):
    directory, model_hash = tmp_path_factory.mktemp("yolo"), hash_module(shallow_model.model)
    bundle = actforge.deploy(shallow_model, data=save_photos(directory / "photos", 12), out=directory, **CPU_OPTIONS)
    assert (hash_module(shallow_model.model), shallow_model.predictor) == (model_hash, None)
    return bundle.bundle


def test_loaded_bundle_matches_predict(shallow_model, cpu_bundle):
    photos = [*create_photos(7, seed=1), create_photos(1, seed=2)[0].resize((900, 7))]
    with actforge.load(cpu_bundle) as run:
        unmatched_count, count = compare_with_predict(run, copy.deepcopy(shallow_model), photos, FP32_TOLERANCE)
        assert (run.labels, run.output_names) == (CLASS_NAMES, ["boxes", "scores", "classes"])
        assert all((np.diff(scores) <= 0).all() for scores in run(photos)["scores"])
    assert (unmatched_count, count > 20, cpu_bundle.manifest.independent_rows) == (0, True, True)


def test_activations_keep_their_module_paths(cpu_bundle):
    assert [item.module for item in cpu_bundle.manifest.activations[:2]] == ["model.model.0.act", "model.model.1.act"]


def test_boxes_refer_to_the_upright_image(shallow_model, cpu_bundle):
    (exif := Image.Exif())[0x0112] = 6
    create_photos(1, seed=3)[0].save("rotated.jpg", exif=exif)
    (expected,) = predict_detections(copy.deepcopy(shallow_model), ["rotated.jpg"])
    assert len(expected)
    np.testing.assert_allclose(actforge.load(cpu_bundle)("rotated.jpg")["boxes"][0], expected[:, :4], atol=0.05)


def test_preprocessed_batch_gives_a_list_per_output(cpu_bundle):
    photos = [photo.resize((IMAGE_SIZE, IMAGE_SIZE)) for photo in create_photos(3, seed=4)]
    batch = torch.from_numpy(np.stack(photos)).permute(0, 3, 1, 2) / 255
    with actforge.load(cpu_bundle) as run:
        for actual, expected in zip(run(batch)["boxes"], run(photos)["boxes"], strict=True):
            np.testing.assert_allclose(actual.clamp(0, IMAGE_SIZE), expected, atol=1e-3)
        with pytest.raises(actforge.InputError, match="% 32 == 0"):
            run(batch[..., :90])
        with pytest.raises(actforge.InputError, match="out= does not apply"):
            run(batch, out=[None] * 3)


def test_new_photos_are_validated_with_the_stored_letterbox(shallow_model, cpu_bundle):
    directory = save_photos("new", 4, seed=5)
    assert actforge.validate(cpu_bundle, eval_data=directory).passed
    assert actforge.validate(cpu_bundle, eval_data=directory, source=shallow_model).passed


@pytest.mark.parametrize("stride", [None, 32])
def test_letterbox_equals_that_of_ultralytics(stride):
    generator = np.random.default_rng(0)
    sizes = [(1, 1), (1, 500), (192, 320), (96, 160), *generator.integers(2, 400, (40, 2)).tolist()]
    with use_ultralytics() as ultralytics:
        reference, scale_boxes = ultralytics.data.augment.LetterBox, ultralytics.utils.ops.scale_boxes
    for size in sizes:
        pixels, boxes = generator.integers(0, 256, (*size, 3), np.uint8), generator.uniform(-9, 170, (5, 4))
        actual = apply_letterbox(Letterbox(size=(96, 160), stride=stride, fill=114), pixels)
        np.testing.assert_array_equal(actual, reference((96, 160), auto=bool(stride))(image=pixels))
        expected_boxes = scale_boxes(actual.shape[:2], boxes.copy(), size)
        np.testing.assert_allclose(restore_boxes(boxes, actual.shape[:2], size), expected_boxes, atol=1e-3)


@pytest.mark.parametrize("nms", [None, False])
@pytest.mark.parametrize(
    "params",
    [
        {"conf": 0.1, "iou": 0.2},
        {"conf": 0.05, "agnostic_nms": True, "iou": 0.1},
        {"conf": 0.1, "classes": [0, 2], "rect": False},
        {"conf": 0.01, "max_det": 3, "imgsz": [60, 128]},
        {"conf": 0.0, "imgsz": 64},
        {"conf": 1.0},
    ],
    ids=str,
)
def test_settings_match_predict(shallow_model, params, nms):
    source, params = open_yolo_source(shallow_model, nms=nms, **params), params | {"nms": nms}
    unmatched_count, count = compare_with_predict(
        lambda photos: run_source(source, photos),
        copy.deepcopy(shallow_model),
        create_photos(5),
        FP32_TOLERANCE,
        **params,
    )
    assert (unmatched_count, count > 10) == (0, params["conf"] < 1)


def test_one_channel_model_matches_predict():
    source = open_yolo_source(model := create_yolo(is_shallow=True, channel_count=1), conf=0.1)
    assert describe_media(source.preprocess).grayscale_channels == 1
    unmatched_count, count = compare_with_predict(
        lambda photos: run_source(source, photos), model, create_photos(5), FP32_TOLERANCE, conf=0.1
    )
    assert (unmatched_count, count > 10) == (0, True)


@pytest.mark.slow
def test_multispectral_model_takes_arrays():
    bundle = actforge.deploy(
        create_yolo(is_shallow=True, channel_count=5), params={"rect": False}, **CPU_OPTIONS
    ).bundle
    assert bundle.manifest.preprocessing is None
    assert len(actforge.load(bundle)(torch.rand(2, 5, IMAGE_SIZE, IMAGE_SIZE))["boxes"]) == 2


def test_defaults_follow_the_model(shallow_model):
    model = copy.deepcopy(shallow_model)
    model.overrides |= {"conf": 0.9, "max_det": 2}
    predict_detections(model, create_photos(1), nms=False)
    source = open_yolo_source(model)
    unmatched_count, count = compare_with_predict(
        lambda x: run_source(source, x), model, create_photos(5), FP32_TOLERANCE
    )
    assert (unmatched_count, 5 < count <= 10) == (0, True)
    model.model.args["imgsz"], model.model.end2end = 64, True
    predictor = open_yolo_source(model.model).predictor
    assert (predictor.letterbox.size, predictor.settings.iou_threshold) == ((64, 64), None)
    assert open_yolo_source(model.model, torch.rand(1, 3, 32, 128)).predictor.letterbox.size == (32, 128)
    pathlib.Path("net.py").write_text(
        "import yolo_models\nmake = lambda: (yolo_models.create_yolo('yolo26n', 1), None)"
    )
    assert open_yolo_source("net.py:make").predictor.labels == CLASS_NAMES


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": {"confidence": 0.5}}, "Unknown YOLO parameter 'confidence'"),
        ({"params": {"conf": "high"}}, "conf must be a number"),
        ({"params": {"conf": 2}}, "conf=2"),
        ({"params": {"imgsz": -5}}, "imgsz=-5"),
        ({"params": {"classes": [3]}}, "indices from 0 to 2"),
        ({"outputs": "boxes"}, "`outputs=` does not apply"),
        ({"max_shapes": "images:4x3x640x640"}, "only the batch may change"),
        ({"example_inputs": torch.zeros(3, 8, 8)}, r"one tensor of \(N, C, H, W\)"),
    ],
)
def test_invalid_options_are_rejected(shallow_model, options, message):
    with pytest.raises(actforge.InputError, match=message):
        actforge.export(shallow_model, **options)


def test_unsupported_predictions_are_rejected(shallow_model):
    model = copy.deepcopy(shallow_model)
    model.overrides["augment"] = True
    with pytest.raises(actforge.InputError, match="augment"):
        open_yolo_source(model)
    model.overrides["augment"], model.__class__ = False, type("Custom", (type(model),), {"predict": lambda self: []})
    with pytest.raises(actforge.InputError, match="custom `predict`"):
        open_yolo_source(model)
    for name, head in (("yolov8n-seg", "Segment"), ("yolov8n-pose", "Pose"), ("yolov8n-obb", "OBB")):
        with pytest.raises(actforge.InputError, match=rf"ends in {head}.*model\.model"):
            open_yolo_source(create_yolo(name, is_shallow=True))


def test_checkpoint_needs_trust_code():
    save_yolo()
    for name, message in (("best.pt", "--trust-code"), ("absent.pt", "does not exist")):
        process = run_cli("deploy", name)
        assert (process.code, message in process.err) == (2, True)


@pytest.mark.parametrize(
    ("is_class_agnostic", "class_index", "logit"), [(False, 0, 0), (True, 1, 9)], ids=["clipped", "other class"]
)
def test_wrong_scores_of_matched_detections_fail(shallow_model, is_class_agnostic, class_index, logit):
    """Among many background anchors, these errors would hardly change the logits' relative error."""
    postprocess = open_yolo_source(shallow_model, agnostic_nms=is_class_agnostic).postprocess_model
    boxes, logits = np.ones((1, 1000, 4), np.float32), np.full((1, 3, 1000), -9, np.float32)
    boxes[..., 0], logits[0, 0, :10] = 5 * np.arange(1000), 2
    actual_logits, task = logits.copy(), SuppressedDetections(postprocess, Budget(error=0.1))
    actual_logits[0, class_index, :10] = logit
    batch = Batch("data", {}, [ExpectedOutput(y, y.shape) for y in (boxes, logits)])
    task.add(batch, [boxes, actual_logits], np.ones(1, bool))
    assert [check.kind for check in task.compute_checks() if not check.passed] == ["score_error"]


@pytest.mark.slow
def test_model_that_alters_its_packed_output_is_rejected(shallow_model):
    model = copy.deepcopy(shallow_model)
    model.model.register_forward_hook(lambda _, __, y: (torch.cat([y[0][:, :4], y[0][:, 4:] / 2], 1), y[1]))
    with pytest.raises(actforge.InputError, match="does not reproduce the `predict`"):
        actforge.export(model, data=create_photos(12), params={"rect": False}, **CPU_OPTIONS)


@pytest.mark.slow
def test_reduced_precision_needs_photos_with_objects(shallow_model):
    model = copy.deepcopy(shallow_model)
    for level in model.model.model[-1].cv3:
        level[-1].bias.data -= 9
    with pytest.raises(actforge.DeployError, match="images that contain objects"):
        actforge.deploy(model, data=create_photos(12), params={"rect": False})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"precision": "fp16", "io": "fp16"}, 0.01),
        ({"precision": "int8", "params": {"nms": False}}, 0.1),
        ({"precision": "int8", "backend": "onnxruntime-cpu"}, 0.1),
    ],
    ids=str,
)
def test_reduced_precision_matches_predict(options, tolerance):
    model = create_yolo("yolov10n", is_shallow=True)
    bundle = actforge.deploy(model, data=create_photos(32), **options).bundle
    with actforge.load(bundle) as run:
        photos, params = create_photos(18, seed=1), options.get("params", {})
        unmatched_count, count = compare_with_predict(run, model, photos, tolerance, **params)
    assert unmatched_count < tolerance * count + 2 < count / 2
    assert bundle.manifest.low_precision_fraction > 0.5
    assert (bundle.manifest.engine is None) == ("backend" in options)


@pytest.mark.slow
def test_shifted_boxes_fail_validation(shallow_model):
    bundle = actforge.deploy(shallow_model, data=create_photos(16), params={"rect": False}, **CPU_OPTIONS).bundle
    inject_fault(bundle, lambda graph: edit.append_node(graph.outputs[0], "Add", np.float32([8, 0, 0, 0])))
    with pytest.raises(actforge.DeployError, match="IoU loss"):
        actforge.validate(bundle)


@pytest.mark.slow
def test_other_tasks_deploy_as_plain_tensors():
    network, images = create_yolo("yolov8n-pose", is_shallow=True).model, torch.rand(3, 3, 64, 64)
    bundle = actforge.deploy(network, images[:2], **CPU_OPTIONS).bundle
    torch.testing.assert_close(actforge.load(bundle)(images)[0], network(images)[0], atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_checkpoint_deploys_without_side_effects():
    """The subprocess imports Ultralytics for the first time."""
    save_yolo()
    pathlib.Path("best.pt").rename("best.pth")
    script = f"""
import os, sys, numpy, torch, PIL.Image, actforge
def reject_network(event, arguments):
    if event == "socket.getaddrinfo":
        os._exit(9)
sys.addaudithook(reject_network)
def get_state():
    return dict(os.environ), torch.save, PIL.Image.open, numpy.get_printoptions(), torch.get_num_threads()
actforge.export("relu", hidden=8)
assert "ultralytics" not in sys.modules
state = get_state()
actforge.deploy("best.pth", trust_code=True, params={{"rect": "false"}}, out="out", **{CPU_OPTIONS})
assert get_state() == state
"""
    assert run_python(script) == ""
    script = """
import json, sys, numpy, actforge
actforge.load("out/fp32")([numpy.zeros((30, 50, 3), "uint8")])
print(json.dumps(sorted({"cv2", "torch", "ultralytics"} & set(sys.modules))))
"""
    assert json.loads(run_python(script)) == []
    assert actforge.Bundle.open("out/fp32").manifest.inputs[0].min == (1, 3, IMAGE_SIZE, IMAGE_SIZE)


@pytest.mark.slow
@pytest.mark.gpu
def test_engine_returns_detections_on_the_input_device(shallow_model):
    with actforge.load(actforge.deploy(shallow_model, data=create_photos(12), precision="fp32")) as run:
        unmatched_count, count = compare_with_predict(run, copy.deepcopy(shallow_model), create_photos(6, 1), 1e-3)
        boxes = run(torch.rand(2, 3, 64, IMAGE_SIZE).cuda())["boxes"]
        assert (run.runner, [x.is_cuda for x in boxes]) == ("engine", [True, True])
    assert (unmatched_count, count > 10) == (0, True)
