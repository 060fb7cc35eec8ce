"""Models with one input channel, from raw images."""

import json
import pathlib

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from support import compute_relative_error, create_seeded
from torch import nn
from torchvision import transforms

import actforge

FP32 = {"backend": "onnxruntime-cpu", "precision": "fp32"}
RGB_IMAGES = [Image.fromarray(x) for x in np.random.default_rng(0).integers(0, 256, (8, 40, 48, 3), np.uint8)]
GRAY_IMAGES = [image.convert("L") for image in RGB_IMAGES]


def assert_matches_on_images(result, expected):
    with actforge.load(result) as loaded:
        for images in (GRAY_IMAGES, RGB_IMAGES, list(map(np.asarray, GRAY_IMAGES))):
            assert compute_relative_error(loaded(images), expected.detach()) < 0.01


@pytest.mark.slow
def test_transformers_model():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, image_size=16, patch_size=8, num_channels=1, initializer_range=0.2)
    model = create_seeded(lambda: transformers.ViTForImageClassification(config))
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16}, image_mean=[0.4], image_std=[0.3])
    for component in (model, processor):
        component.save_pretrained("model")
    expected = model(**processor(GRAY_IMAGES, return_tensors="pt")).logits
    assert_matches_on_images(actforge.deploy("hf:model", data=RGB_IMAGES, **FP32), expected)


@pytest.mark.slow
@pytest.mark.parametrize("has_rgb_config", [False, True])
def test_timm_model(has_rgb_config):
    model = create_seeded(lambda: timm.create_model("test_resnet", in_chans=1, num_classes=4))
    timm.models._hub.save_for_hf(model, "model", model_args={"in_chans": 1}, safe_serialization=True)
    settings = {"input_size": [1, 32, 32], "mean": [0.4], "std": [0.3]}
    config = json.loads((path := pathlib.Path("model/config.json")).read_text())
    rgb_settings = {"input_size": [3, 32, 32], "mean": [0.3, 0.4, 0.5], "std": [0.3] * 3}
    config["pretrained_cfg"] |= rgb_settings if has_rgb_config else settings
    path.write_text(json.dumps(config))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model) | settings)
    expected = model(torch.stack(list(map(transform, GRAY_IMAGES))))
    assert_matches_on_images(actforge.deploy("timm:local-dir:model", data=RGB_IMAGES, **FP32), expected)


@pytest.mark.parametrize("channel_count", [None, pytest.param(3, marks=pytest.mark.slow)])
def test_module_with_transforms(channel_count):
    model = create_seeded(lambda: nn.Conv2d(channel_count or 1, 4, 16))
    steps = [transforms.Resize((16, 16)), transforms.ToTensor(), transforms.Normalize([0.4], [0.3])]
    transform = transforms.Compose([transforms.Grayscale(3)] * bool(channel_count) + steps)
    pixels = torch.stack(list(map(transform, GRAY_IMAGES)))
    result = actforge.deploy(model, pixels[:2], data=RGB_IMAGES, preprocess=transform, **FP32)
    assert_matches_on_images(result, model(pixels))
