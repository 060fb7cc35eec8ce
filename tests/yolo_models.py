"""YOLO detectors from Ultralytics' own configurations, with seeded weights whose detections depend on the image."""

import contextlib
import functools
import json
import pathlib
import tempfile

import numpy as np
import torch
from PIL import Image
from torch import nn

from actforge.exporters.sources.detector import count_unmatched_rows
from actforge.exporters.sources.yolo.library import use_ultralytics

IMAGE_SIZE, CLASS_NAMES = 96, ["cat", "dog", "bird"]
_PHOTO_SIZES = ((150, 100), (100, 150), (150, 100), (77, 77), (333, 101), (150, 100))


def create_photos(count, seed=0):
    """Return smooth color fields with some noise, of several sizes."""
    generator, photos = np.random.default_rng(seed), []
    for index in range(count):
        size = _PHOTO_SIZES[index % len(_PHOTO_SIZES)]
        field = np.asarray(Image.fromarray(generator.integers(0, 224, (5, 5, 3), np.uint8)).resize(size))
        photos.append(Image.fromarray(field // 8 * 7 + generator.integers(0, 32, field.shape, np.uint8)))
    return photos


def save_photos(directory, count, seed=0):
    pathlib.Path(directory).mkdir()
    for index, photo in enumerate(create_photos(count, seed)):
        photo.save(f"{directory}/{index}.png")
    return directory


def compare_with_predict(run, model, photos, tolerance, **arguments):
    """Return how many detections of `run` differ from those of `model.predict`, and how many that finds.

    `tolerance` applies to a score, and to a coordinate as a fraction of the photo's longer side.
    """
    expected_results, unmatched_count = predict_detections(model, photos, **arguments), 0
    for photo, expected, *columns in zip(photos, expected_results, *run(photos), strict=True):
        tolerances = tolerance * np.array([*[max(photo.size)] * 4, 1, 0])
        unmatched_count += count_unmatched_rows(np.column_stack(columns), expected, tolerances)
    return unmatched_count, sum(map(len, expected_results))


def predict_detections(model, photos, **arguments):
    """Return what `model.predict` gives for each photo alone, as rows of (x1, y1, x2, y2, score, class)."""
    with use_ultralytics():
        results = [model.predict(photo, verbose=False, **arguments)[0] for photo in photos]
    return [result.boxes.data.numpy() for result in results]


def create_yolo(name="yolov8n", is_shallow=False, channel_count=3):
    """With `is_shallow`, five convolutions replace the backbone and neck, and the head has two levels."""
    torch.manual_seed(0)
    with use_ultralytics() as ultralytics, tempfile.TemporaryDirectory() as directory:
        config = ultralytics.nn.tasks.yaml_model_load(f"{name}.yaml") | {"nc": len(CLASS_NAMES)}
        if is_shallow:
            config["backbone"] = [[-1, 1, "Conv", [128, 3, 2]] for _ in range(5)]
            config["head"] = [[[3, 4], *config["head"][-1][1:]]]
        (path := pathlib.Path(directory, "custom.yaml")).write_text(json.dumps(config))
        model = ultralytics.YOLO(path)
        if channel_count != 3:
            model.model = ultralytics.nn.tasks.DetectionModel(config, channel_count, verbose=False)
    model.overrides["imgsz"], model.model.names = IMAGE_SIZE, dict(enumerate(CLASS_NAMES))
    pixels = np.stack([photo.resize((IMAGE_SIZE, IMAGE_SIZE)) for photo in create_photos(16, seed=99)])
    pixels[::2, : IMAGE_SIZE // 6] = pixels[1::4, :, -IMAGE_SIZE // 6 :] = 114  # A letterbox's padding.
    _initialize_weights(
        model.model, torch.from_numpy(pixels[..., np.arange(channel_count) % 3]).permute(0, 3, 1, 2) / 255
    )
    return model


def save_yolo():
    """Write best.pt as training does, and return the model that Ultralytics loads from it.

    The name is fixed: for the names of some published models Ultralytics starts a download, even if it is offline.
    """
    model = create_yolo(is_shallow=True)
    model.ckpt = {"train_args": {"imgsz": IMAGE_SIZE}}
    with use_ultralytics() as ultralytics:
        model.save("best.pt")
        return ultralytics.YOLO("best.pt")


@torch.no_grad()
def _initialize_weights(network, images):
    """Populate the BatchNorm statistics, and scale the head so that about 5% of the scores exceed 0.25.

    A positive bias keeps SiLU nearly linear. Otherwise a deep random network amplifies rounding, unlike a trained one.
    """

    def standardize_output(layer, inputs, output, mean, std):
        gain = std / output.std((0, 2, 3))
        layer.weight *= gain[:, None, None, None]
        layer.bias.copy_(mean + (layer.bias - output.mean((0, 2, 3))) * gain)

    network.eval()
    for norm in (module for module in network.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.train().momentum = None
        norm.reset_running_stats()
        norm.weight.fill_(0.5), norm.bias.fill_(0.5)
    with contextlib.ExitStack() as stack:
        for name, branch in network.model[-1].named_children():
            if name.endswith(("cv2", "cv3")):
                mean, std = (2, 0.5) if name.endswith("cv2") else (-3.5, 1.5)
                for level in branch:
                    hook = functools.partial(standardize_output, mean=mean, std=std)
                    stack.enter_context(level[-1].register_forward_hook(hook))
        network(images)
    network.eval()
