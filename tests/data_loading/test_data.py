import json
import pathlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from polygraphy.json import save_json
from support import run_cli, sample_normal
from torch.utils.data import DataLoader, TensorDataset

import actforge
from actforge.exporters.data.readers.loader import SampleLoader
from actforge.exporters.data.readers.text import Tokenizer
from actforge.exporters.data.samples import SampleLayout, Samples
from actforge.exporters.data.transcribed import TranscribedSamples, Transcriber
from actforge.runtime.shapes import InputSpec, format_shape, parse_shapes, resolve_profile

BATCH_RANGE = (1, 8, 32)


def open_data(data, layout, preprocess, tokenizer):
    return SampleLoader(layout, preprocess, tokenizer).load(data)


def read_batch(data, preprocess=None, tokenizer=None, **inputs):
    profile = [
        InputSpec.from_axes(name, dtype, [BATCH_RANGE, *axes])
        for name, (dtype, *axes) in (inputs or {"x": ("float32", 3)}).items()
    ]
    samples = open_data(
        data, SampleLayout(profile, {s.name: np.zeros(s.min, s.dtype) for s in profile}), preprocess, tokenizer
    )
    return samples.read_batch(range(len(samples)))


def make_writer(save, name):
    return lambda x: save(name, x) or name


@pytest.mark.parametrize(
    "convert",
    [
        make_writer(np.save, "x.npy"),
        make_writer(lambda name, x: np.save(name, np.asfortranarray(x.astype(">f8"))), "пример данных.npy"),
        make_writer(lambda name, x: np.savez(name, x=x, labels=np.arange(len(x))), "x.npz"),
        make_writer(lambda name, x: np.savez(name, x=x, labels=np.array([None] * len(x))), "x.npz"),
        make_writer(np.savez_compressed, "x.npz"),
        make_writer(lambda name, x: np.save(name, x[:, None]), "batches.npy"),
        make_writer(lambda name, x: save_json([{"x": x[:2]}, {"x": x[2:]}], name), "x.json"),
        torch.from_numpy,
        list,
        lambda x: {"x": x},
        lambda x: ({"x": torch.from_numpy(row), "label": 1} for row in x),
        lambda x: DataLoader(TensorDataset(torch.from_numpy(x), torch.arange(len(x))), batch_size=4),
    ],
)
def test_each_data_format_yields_the_same_samples(convert):
    x = sample_normal(6, 3)
    actual = read_batch(convert(x))["x"]
    assert actual.dtype == np.float32
    np.testing.assert_array_equal(actual, x)


def test_multiple_inputs_are_matched_by_name():
    np.savez("both.npz", mask=np.ones((4, 2), np.int32), ids=np.arange(8.0).reshape(4, 2))
    feed = read_batch("both.npz", ids=("int64", 2), mask=("bool", 2))
    assert [(name, x.dtype.name) for name, x in feed.items()] == [("ids", "int64"), ("mask", "bool")]


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (make_writer(lambda name, x: np.save(name, x[:, :2]), "x.npy"), "has shape 2, but the model takes 3"),
        (make_writer(lambda name, x: np.save(name, x * np.nan), "x.npy"), "NaN"),
        (make_writer(lambda name, x: np.save(name, x[:0]), "x.npy"), "no samples"),
        (make_writer(lambda name, x: np.save(name, np.array([{}])), "x.npy"), "not a NumPy file of plain arrays"),
        (
            make_writer(lambda name, x: np.savez(name, y=x, z=x), "x.npz"),
            r"nothing for the input 'x'; it holds \['y', 'z'\]",
        ),
        (make_writer(lambda name, x: pathlib.Path(name).touch(), "x.npz"), "not a NumPy file"),
        (make_writer(lambda name, x: pathlib.Path(name).touch(), "x.txt"), "no tokenizer"),
        (make_writer(lambda name, x: pathlib.Path(name).touch(), "x.json"), "not JSON"),
        (make_writer(lambda name, x: pathlib.Path(name).mkdir(), "empty"), "holds no images"),
        (lambda x: "absent.npy", "does not exist"),
        (lambda x: 3, "not int"),
        (lambda x: {"x": [[1, 2, 3], [4]]}, "differ in shape"),
        (lambda x: np.concatenate([np.zeros((40_000, 3)), x * np.nan]), "sample 40000: .* NaN"),
    ],
)
def test_invalid_data_error_names_the_cause(convert, message):
    with pytest.raises(actforge.InputError, match=message):
        read_batch(convert(sample_normal(6, 3)))


@pytest.mark.parametrize("data", [None, sample_normal(15, 4)])
def test_int8_requires_sixteen_samples(data):
    with pytest.raises(actforge.InputError, match="at least 16"):
        actforge.export(torch.nn.Linear(4, 4), torch.ones(1, 4), precision="int8", data=data)


def test_variable_length_samples():
    data = [sample_normal(3, length, 4, seed=length) for length in (2, 5, 5, 9, 3, 7, 4, 8)]
    shapes = {"min_shapes": "input:1x1x4", "max_shapes": "input:4x12x4"}
    assert actforge.deploy(
        torch.nn.Linear(4, 4), torch.ones(1, 5, 4), precision="fp16,int8", data=data, **shapes
    ).passed


def test_image_modes_exif_rotation_and_non_image_files():
    image, directory = Image.new("RGB", (4, 2), (90, 90, 90)), pathlib.Path("my photos")
    (directory / "sub").mkdir(parents=True)
    rotation = Image.Exif()
    rotation[0x0112] = 6
    image.save(directory / "a.JPG")
    image.convert("RGBA").save(directory / "sub" / "b.png")
    image.convert("L").save(directory / "c.jpeg")
    image.convert("CMYK").save(directory / "d.jpg")
    image.rotate(90, expand=True).save(directory / "e.jpg", exif=rotation)
    for file_name in (".DS_Store", "._a.JPG", "Thumbs.db", "notes.txt"):
        (directory / file_name).write_bytes(b"\0")
    x = read_batch(directory, np.array, x=("float32", 2, 4, 3))["x"]
    assert len(x) == 5
    np.testing.assert_allclose(x, 90, atol=2)
    (directory / "broken.png").write_bytes(b"not a picture")
    with pytest.raises(actforge.InputError, match=r"broken\.png is not a readable image"):
        read_batch(directory, np.array, x=("float32", 2, 4, 3))


def test_images_use_the_preprocess_function():
    pathlib.Path("photos").mkdir()
    for index in range(24):
        Image.fromarray(np.random.default_rng(index).integers(0, 256, (9, 9, 3), np.uint8)).save(f"photos/{index}.png")
    pathlib.Path("net.py").write_text(
        "import numpy, torch\n"
        "def make(): return torch.nn.Conv2d(3, 4, 3), (torch.randn(1, 3, 8, 8),)\n"
        "def pixels(image): return numpy.array(image.resize((8, 8))).transpose(2, 0, 1) / 255\n"
    )
    command = ("deploy", "net.py:make", "--precision", "int8", "--data", "photos")
    assert "--preprocess" in run_cli(*command).err
    assert run_cli(*command, "--preprocess", "net.py:pixels").code == 0


class ByteTokenizer:
    pad_token_id, padding_side = 0, "right"

    def __call__(self, text, max_length, **_):
        ids = list(text.encode())[:max_length]
        return {"input_ids": ids, "attention_mask": [1] * len(ids)}


@pytest.mark.parametrize("text", ["ab\ncde\n", "\ufeffab\r\ncde\r\n", "\n  ab\n\n\ncde", "ab\rcde"])
def test_text_bom_line_endings_and_blank_lines(text):
    pathlib.Path("a.txt").write_bytes(text.encode())
    ids = read_batch("a.txt", tokenizer=Tokenizer(ByteTokenizer()), input_ids=("int64", (1, 4, 8)))["input_ids"]
    assert ids.tolist() == [[97, 98, 0], [99, 100, 101]]


def test_non_utf8_text_is_rejected():
    pathlib.Path("a.txt").write_text("café", encoding="cp1252")
    with pytest.raises(actforge.InputError, match="Save it as UTF-8"):
        read_batch("a.txt", tokenizer=Tokenizer(ByteTokenizer()), input_ids=("int64", (1, 4, 8)))


@given(st.integers(2, 300), st.floats(0.05, 0.5))
def test_split_is_a_partition(count, fraction):
    layout = SampleLayout([InputSpec.from_axes("x", "int64", [BATCH_RANGE])], {"x": np.zeros(1)})
    subsets = open_data(np.arange(count), layout, None, None).split(fraction)
    assert all(map(len, subsets))
    assert sorted(np.concatenate([subset.read_batch(range(len(subset)))["x"] for subset in subsets])) == list(
        range(count)
    )


@given(
    st.dictionaries(
        st.from_regex(r"[a-z][a-z_.:/0-9]{0,6}", fullmatch=True), st.lists(st.integers(1, 999), min_size=1).map(tuple)
    )
)
def test_shape_format_and_parse_round_trip(shapes):
    assert parse_shapes(",".join(f"{name}:{format_shape(shape)}" for name, shape in shapes.items())) == shapes


@given(st.lists(st.none() | st.tuples(st.integers(1, 99), st.integers(1, 9)), min_size=3, max_size=3))
def test_profile_keeps_ordered_shapes_and_rejects_unordered_shapes(requested_shapes):
    specified_shapes = [shape for shape in requested_shapes if shape]
    options, default = (
        [shape and {"x": shape} for shape in requested_shapes],
        [InputSpec.from_axes("x", "float32", [BATCH_RANGE, 4])],
    )
    if any(list(sizes) != sorted(sizes) for sizes in zip(*specified_shapes, strict=True)):
        with pytest.raises(actforge.InputError, match="min <= opt <= max"):
            resolve_profile(default, options)
        return
    (spec,) = resolve_profile(default, options)
    assert all(minimum <= optimum <= maximum for minimum, optimum, maximum in spec.axes)
    assert all(
        expected in (None, actual)
        for expected, actual in zip(requested_shapes, (spec.min, spec.opt, spec.max), strict=True)
    )


def test_misspelled_shared_input_does_not_fall_back_to_the_example():
    profile = [InputSpec.from_axes("x", "float32", [BATCH_RANGE]), InputSpec.from_axes("table", "float32", [5])]
    layout = SampleLayout(profile, {"x": sample_normal(1), "table": sample_normal(5)})
    with pytest.raises(actforge.InputError, match="holds 'tabel', but the input is 'table'"):
        open_data({"x": sample_normal(4), "tabel": sample_normal(5)}, layout, None, None)


def test_symlinks_and_16_bit_images_load_and_truncated_image_fails_on_open():
    for name in ("photos", "elsewhere"):
        pathlib.Path(name).mkdir()
    Image.fromarray(np.full((2, 4), 90 * 257, np.uint16)).save("elsewhere/deep.png")
    pathlib.Path("photos/link").symlink_to("../elsewhere")
    pathlib.Path("elsewhere/loop").symlink_to("../photos")
    assert read_batch("photos", np.array, x=("float32", 2, 4, 3))["x"].tolist() == np.full((1, 2, 4, 3), 90).tolist()
    Image.effect_noise((256, 256), 50).save(truncated := pathlib.Path("photos/z.jpg"))
    truncated.write_bytes(truncated.read_bytes()[:5000])
    with pytest.raises(actforge.InputError, match=r"z\.jpg is not a readable image"):
        open_data("photos", None, np.array, None)


def test_labeled_images_from_python():
    pairs = [(Image.new("L", (4, 2), 90), label) for label in range(3)]
    assert read_batch(pairs, np.array, x=("float32", 2, 4, 3))["x"].tolist() == np.full((3, 2, 4, 3), 90).tolist()


def write_jsonl(records):
    pathlib.Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    return "a.jsonl"


@pytest.mark.parametrize("container", [list, write_jsonl, lambda items: DataLoader(items, batch_size=2)])
@pytest.mark.parametrize(
    "record", [str, lambda text: (text, 1), lambda text: {"id": "doc-1", "text": text, "label": "good", "stars": 5}]
)
def test_labels_and_batching_do_not_change_text(container, record):
    data = container([record(text) for text in ("ab", "c", "", "de")])
    ids = read_batch(data, tokenizer=Tokenizer(ByteTokenizer()), input_ids=("int64", (1, 4, 8)))["input_ids"]
    assert ids.tolist() == [[97, 98], [99, 0], [100, 101]]


def test_max_samples_limits_each_stage_and_respects_the_int8_minimum():
    module, x = torch.nn.Linear(4, 4), sample_normal(400, 4)
    manifest = actforge.export(module, x[:1], precision="int8", data=x, max_samples=20).bundle.manifest
    assert (manifest.calibration_samples, manifest.verdict_samples) == (20, 20)
    with pytest.raises(actforge.InputError, match="`max_samples=` of at least 16"):
        actforge.export(module, x[:1], precision="int8", data=x, max_samples=1)


def test_transcript_shorter_than_the_requested_shape_is_extended_by_the_model():
    profile = [
        InputSpec.from_axes("features", "float32", [BATCH_RANGE, 3]),
        InputSpec.from_axes("ids", "int64", [BATCH_RANGE, (1, 4, 16)]),
    ]
    layout = SampleLayout(profile, {spec.name: np.zeros(spec.min, spec.dtype) for spec in profile})
    features = Samples(SampleLayout(profile[:1], layout.example), 1, lambda index: {"features": np.ones(3, "f")})
    transcriber = Transcriber(lambda row, length, may_stop: np.arange(1, 3 if may_stop else length + 1), pad_token=0)
    samples = TranscribedSamples(layout, features, transcriber)
    assert samples.read_batch([0])["ids"].tolist() == [[1, 2]]
    assert samples.read_batch([0], {"features": (1, 3), "ids": (1, 5)})["ids"].tolist() == [[1, 2, 3, 4, 5]]
