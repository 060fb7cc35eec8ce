"""Models that end in non-maximum suppression, and operators that TensorRT cannot build."""

import pathlib

import numpy as np
import pytest
import torch
import torchvision
from support import FunctionModule, compute_relative_error, create_seeded, run_bundle, run_cli, sample_normal
from torch import nn
from torchvision.models import detection
from torchvision.ops import batched_nms, nms, roi_align

import actforge
from actforge.api.matrix.fingerprint import compute_fingerprint
from actforge.api.pipeline.options import Options
from actforge.api.pipeline.stages import capture
from actforge.exporters.capture.rewrites import detection as rewrites
from actforge.graphs import edit
from actforge.runtime.bundle.cases import read_batch
from actforge.runtime.execution.simulation import Simulation
from actforge.runtime.validation.tasks.selection import create_bundle_tasks


class Yolo(nn.Module):
    def __init__(self, by_class=False):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 32, 4, 4), nn.SiLU(), nn.Conv2d(32, 32, 3, 2, 1), nn.SiLU())
        self.head, self.by_class = nn.Conv2d(32, 7, 1), by_class

    def forward(self, x):
        cells = (self.head(self.body(x)) * 20)[0].flatten(1).T
        grid = torch.cartesian_prod(torch.arange(8.0), torch.arange(8.0))
        centers, sizes = (grid + cells[:, :2].sigmoid()) * 8, 8 + 16 * cells[:, 2:4].sigmoid()
        scores, classes = cells[:, 4:].sigmoid().max(1)
        is_confident = scores > 0.75
        boxes, scores, classes = (
            torch.cat([centers - sizes / 2, centers + sizes / 2], 1)[is_confident],
            scores[is_confident],
            classes[is_confident],
        )
        indices = (batched_nms(boxes, scores, classes, 0.4) if self.by_class else nms(boxes, scores, 0.4))[:20]
        return {"boxes": boxes[indices], "scores": scores[indices], "classes": classes[indices]}


def create_images(count, seed=0):
    return sample_normal(count, 3, 64, 64, seed=seed)


def get_checks(bundle):
    return {check.kind: check for check in bundle.manifest.verdict.checks}


@pytest.mark.parametrize("by_class", [pytest.param(False, marks=pytest.mark.slow), True])
def test_detector_with_nms_builds_and_matches_pytorch(by_class):
    module = create_seeded(lambda: Yolo(by_class))
    fp32_bundle, fp16_bundle = actforge.deploy(
        module, create_images(1), data=create_images(48), precision="fp32,fp16", out="out"
    ).bundles
    assert (fp32_bundle.manifest.postprocess, fp32_bundle.manifest.engine is not None) == (
        ["boxes", "scores", "classes"],
        True,
    )
    assert get_checks(fp32_bundle)["average_precision"].value == 1
    assert get_checks(fp16_bundle)["matched"].value > 0.97
    with actforge.load(fp32_bundle) as model, torch.no_grad():
        for x in (create_images(1, seed=5), create_images(1, seed=6), 0 * create_images(1)):
            actual, expected = model(x), module(torch.from_numpy(x))
            for name, y in expected.items():
                np.testing.assert_allclose(actual[name], y, rtol=1e-4, atol=1e-4)
    assert actforge.validate(fp16_bundle, eval_data=create_images(8, seed=7)).passed
    assert actforge.validate(
        fp32_bundle, eval_data=create_images(8, seed=7), source=module, example_inputs=create_images(1)
    ).passed
    assert "_batched_nms_vanilla" in batched_nms.__code__.co_names
    with pytest.raises(actforge.InputError, match="step on the CPU"):
        actforge.package(fp16_bundle, triton="models")


@pytest.mark.slow
def test_onnx_file_with_nms_deploys_at_int8():
    module = create_seeded(Yolo)
    torch.onnx.export(module, (torch.from_numpy(create_images(1)),), "yolo.onnx", verbose=False)
    bundle = actforge.deploy("yolo.onnx", data=create_images(64), precision="int8").bundle
    assert get_checks(bundle)["changed_detections"].limit == 0.05
    assert len(actforge.load(bundle)(create_images(1, seed=9))) == 3


@pytest.mark.slow
def test_detections_dropped_by_wrong_scores_fail_validation():
    bundle = actforge.deploy(create_seeded(Yolo), create_images(1), data=create_images(32), precision="bf16").bundle
    model = bundle.load_model()
    for scores in [y for y in model.graph.outputs if len(y.shape) == 1]:
        edit.append_node(scores, "Mul", np.float32(0.8))
    task, runner = create_bundle_tasks(bundle, None)[0], Simulation(model)
    for case in bundle.manifest.cases:
        batch = read_batch(bundle.path, bundle.manifest.inputs, case)
        task.add(batch, runner.run(batch.inputs), np.ones(1, bool))
    assert [check.kind for check in task.compute_checks() if not check.passed] == ["changed_detections"]


@pytest.mark.slow
def test_replaced_activations_need_samples_with_objects_at_fp32():
    module = create_seeded(Yolo)
    module.head.bias.data[4:] = -2
    options = {"data": create_images(24), "precision": "fp32", "backend": "onnxruntime-cpu", "budget": 0.5}
    assert actforge.deploy(module, create_images(1), **options).passed
    with pytest.raises(actforge.DeployError, match="images that contain objects"):
        actforge.deploy(module, create_images(1), replace_activation="silu=hardswish", out="replaced", **options)


def test_matrix_fingerprint_depends_on_nms_postprocessing():
    def compute_fingerprint_for(by_class):
        source = capture.load_source(create_seeded(lambda: Yolo(by_class)), create_images(1), options := Options())
        return compute_fingerprint(
            [capture.capture_model(capture.open_inputs(source, options)).postprocess], [], [], None
        )

    assert compute_fingerprint_for(False) != compute_fingerprint_for(True)


@pytest.mark.slow
@pytest.mark.gpu
def test_detections_are_returned_on_the_input_device():
    module, x = create_seeded(Yolo), torch.from_numpy(create_images(1, seed=5))
    with actforge.load(actforge.deploy(module, create_images(1), data=create_images(8), precision="fp32")) as model:
        boxes = model(x.cuda())["boxes"]
        assert (model.runner, boxes.is_cuda) == ("engine", True)
    np.testing.assert_allclose(boxes.cpu(), module(x)["boxes"].detach(), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("detector_class", [detection.RetinaNet, detection.FCOS])
def test_torchvision_detectors_accept_a_list_of_images(detector_class):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 32, 8, 8), nn.ReLU())
    backbone.out_channels = 32
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    options = {"min_size": 96, "max_size": 96, "anchor_generator": anchors, "topk_candidates": 50}
    module = detector_class(backbone, 3, **options).eval()
    nn.init.normal_(module.head.classification_head.cls_logits.weight, std=0.2)
    for layer in module.head.classification_head.conv.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    nn.init.constant_(module.head.regression_head.bbox_reg.bias, 0.5)
    data = torch.rand(24, 3, 64, 64)
    bundle = actforge.deploy(module, ([data[0]],), data=list(data), precision="fp32").bundle
    with actforge.load(bundle) as model, torch.no_grad():
        (expected,), actual = module([x := torch.rand(3, 64, 64)]), model([x])
    assert len(expected["boxes"]) > 3
    for name, y in expected.items():
        np.testing.assert_allclose(actual[f"output_0_{name}"], y, rtol=1e-3, atol=1e-3)


def test_layers_after_nms_are_rejected_with_the_source_location():
    def forward(x, first, second):
        found = first(x)[0]
        return second(found[nms(found[:, :4], found[:, 4], 0.5)])

    module = create_seeded(lambda: FunctionModule(forward, nn.Linear(8, 5), nn.Linear(5, 2)))
    with pytest.raises(
        actforge.InputError, match=r"after the non-maximum suppression.*found\[nms.*Split the model there"
    ):
        actforge.deploy(module, sample_normal(1, 16, 8))


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [-1, 2])
def test_roi_align_is_rewritten_exactly(ratio, aligned):
    x, corners = (
        torch.from_numpy(sample_normal(2, 3, 9, 13)),
        torch.from_numpy(sample_normal(200, 2, 2, seed=1) * 12 + 10),
    )
    corners[:20] *= 9
    rois = torch.cat([torch.arange(200)[:, None] % 2, corners.sort(1).values.flatten(1)], 1)
    expected = roi_align(x, rois, (3, 4), 0.5, ratio, aligned)
    torch.testing.assert_close(
        rewrites.compute_roi_align(x, rois, 0.5, 3, 4, ratio, aligned), expected, rtol=0, atol=1e-4
    )


@pytest.mark.slow
def test_roi_align_builds():
    def forward(x, layer):
        boxes = x[:, 0, 0, :4].abs().cumsum(1) * 3
        return roi_align(layer(x), torch.cat([torch.arange(x.shape[0])[:, None], boxes], 1), 2)

    module, unseen_inputs = (
        create_seeded(lambda: FunctionModule(forward, nn.Conv2d(3, 4, 1))),
        sample_normal(5, 3, 8, 8, seed=3),
    )
    bundle = actforge.deploy(module, sample_normal(3, 3, 8, 8), precision="fp32").bundle
    assert (
        compute_relative_error(run_bundle(bundle, unseen_inputs), module(torch.from_numpy(unseen_inputs)).detach())
        < 1e-5
    )


def test_unsupported_tensorrt_operator_is_reported_before_calibration():
    class Determinant(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.eye(4) * 2)

        def forward(self, x):
            return torch.linalg.det(x @ self.weight)

    module, message = (
        nn.Sequential(Determinant()),
        r"cannot build the Det operator in module 0 at .*linalg.det.*Write it",
    )
    with pytest.raises(actforge.InputError, match=message):
        actforge.deploy(module, sample_normal(2, 4, 4), data=sample_normal(64, 4, 4), precision="int8")
    assert "Det operator in module 0" in actforge.inspect(module, sample_normal(2, 4, 4)).refusals[0]


def test_state_dict_checkpoint_error_includes_a_working_loader_script():
    torch.save(torchvision.ops.MLP(4, [2]).state_dict(), "it's.pth")
    process = run_cli("deploy", "it's.pth")
    script = "\n".join(line[4:] for line in process.err.splitlines() if line.startswith("    "))
    pathlib.Path("my_project.py").write_text("import torchvision\nMyModel = lambda: torchvision.ops.MLP(4, [2])")
    pathlib.Path("net.py").write_text(script.replace("1, 3, 224, 224", "1, 4"))
    assert (process.code, run_cli("export", "net.py:make").code) == (2, 0)
