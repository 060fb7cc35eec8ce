"""Each tower of CLIP and SigLIP, compared with `get_text_features` and `get_image_features`."""

import pathlib

import numpy as np
import pytest
import transformers
from PIL import Image
from support import compute_relative_error, run_cli
from tower_models import LENGTH, SIZES, create_masking_tokenizer, create_siglip_tokenizer, save_two_towers

import actforge
from actforge.exporters.data.readers.text import EXAMPLE_TEXT
from actforge.exporters.preprocessing.description import describe_media
from actforge.exporters.sources.hf.media import ImagePreprocessor
from actforge.exporters.sources.text.siglip import convert_to_fast_tokenizer

slow = pytest.mark.slow
FP32 = {"backend": "onnxruntime-cpu", "precision": "fp32"}
TEXTS = ["a", "The sky/sea", "snow is white"]
IMAGES = [
    Image.radial_gradient("L").convert("RGB"),
    Image.effect_mandelbrot((40, 30), (-2, -1, 1, 1), 20).convert("RGB"),
]


@pytest.mark.parametrize(
    ("family", "create_tokenizer", "padding"),
    [
        pytest.param("clip", create_masking_tokenizer, True, marks=slow),
        ("siglip", create_siglip_tokenizer, "max_length"),
        pytest.param("siglip", create_masking_tokenizer, "max_length", marks=slow),
    ],
)
def test_text_tower_matches_get_text_features(family, create_tokenizer, padding):
    model, _ = save_two_towers(family, tokenizer := create_tokenizer())
    expected = model.get_text_features(**tokenizer(TEXTS, padding=padding, return_tensors="pt")).pooler_output
    with actforge.load(actforge.deploy("hf:model", task="text-embedding", **FP32)) as loaded:
        assert loaded.output_names == ["text_embeds"]
        np.testing.assert_allclose(loaded(TEXTS), expected, atol=1e-4)
        np.testing.assert_allclose(loaded(TEXTS[:1]), expected[:1], atol=1e-4)


@slow
@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_data_selects_the_tower_and_its_directory(family):
    model, processor = save_two_towers(family)
    images = [image.rotate(angle) for image in IMAGES for angle in range(0, 80, 10)]
    image_bundle = actforge.deploy("hf:model", data=images).bundle
    text_bundle = actforge.deploy("hf:model", data=[text[:12] for text in EXAMPLE_TEXT]).bundle
    assert image_bundle.path == pathlib.Path("bundles/hf_model-image-embedding/fp16")
    assert text_bundle.path == pathlib.Path("bundles/hf_model-text-embedding/fp16")
    assert text_bundle.passed
    expected = model.get_image_features(**processor(IMAGES, return_tensors="pt")).pooler_output
    with actforge.load(image_bundle) as loaded:
        assert compute_relative_error(loaded(IMAGES), expected) < 0.01


@slow
def test_siglip_at_another_length_takes_no_texts():
    save_two_towers("siglip", create_siglip_tokenizer())
    shapes = {"min_shapes": "input_ids:1x16", "max_shapes": "input_ids:2x16"}
    result = actforge.deploy("hf:model", task="text-embedding", **shapes, **FP32)
    with actforge.load(result) as loaded, pytest.raises(actforge.InputError, match=f"pads each text to {LENGTH} "):
        loaded(TEXTS)


@pytest.mark.parametrize("flags", [[], ["--task", "feature-extraction"]])
def test_ambiguous_request_names_both_tasks(flags):
    save_two_towers("clip")
    result = run_cli("deploy", "hf:model", *flags)
    assert result.code == 2
    assert "--task text-embedding or --task image-embedding" in " ".join(result.err.split())


def test_tower_task_requires_two_towers():
    transformers.BertModel(transformers.BertConfig(**SIZES, vocab_size=8)).save_pretrained("model")
    with pytest.raises(actforge.InputError, match="no text and image towers"):
        actforge.deploy("hf:model", task="text-embedding")


@pytest.mark.parametrize("class_name", ["SiglipImageProcessor", "SiglipImageProcessorPil"])
def test_bicubic_resize_to_a_square_is_written_as_data(class_name):
    assert describe_media(ImagePreprocessor(getattr(transformers, class_name)())).kind == "image"


def test_converted_siglip_tokenizer_gives_the_same_ids():
    tokenizer = create_siglip_tokenizer()
    texts = [*EXAMPLE_TEXT, "a/b <c> \\d", "ΟΔΟΣ Σ", "  É\tﬁn 東京 😀 ", "! a", "a <unk> , b", "\x01a", "a▁b", "x\x1cy"]
    assert convert_to_fast_tokenizer(tokenizer)(texts).input_ids == tokenizer(texts).input_ids
