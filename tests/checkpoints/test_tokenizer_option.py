"""A tokenizer for an ONNX file or a module."""

import json
import pathlib

import numpy as np
import onnx
import pytest
import tokenizers
import torch
import transformers
from language_models import create_byte_tokenizer
from machines import FakeGpuMachine
from support import compute_relative_error, create_seeded, sample_normal
from torch import nn

import actforge
from actforge.api.matrix.config import Job, read_matrix
from actforge.api.matrix.worker import run_job
from actforge.exporters.data.readers.text import EXAMPLE_TEXT
from actforge.runtime.host import machine

slow = pytest.mark.slow
FP32 = {"backend": "onnxruntime-cpu", "precision": "fp32"}
TEXTS = ["a", "the sky", "snow is white"]
DATA = [text[start : start + 4 + start] for text in EXAMPLE_TEXT for start in range(0, 20, 4)]
TABLE, POSITION_COUNT = sample_normal(259, 8), 40


def save_onnx_model(path, vocabulary_size=259):
    """The sum of the unmasked tokens' embeddings, with a position table and the int32 inputs of a TensorFlow BERT."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20]>
        graph (int32[B, T] word_ids, int32[B, T] input_mask) => (float[B, 8] y)
        <int64[1] axis = {1}, int64[1] last = {2}, int32 time = {1}> {
            positions = CumSum(input_mask, time)
            words = Gather(table, word_ids)
            scales = Gather(position_table, positions)
            hidden = Mul(words, scales)
            mask = Cast <to = 1> (input_mask)
            weights = Unsqueeze(mask, last)
            masked = Mul(hidden, weights)
            y = ReduceSum <keepdims = 0> (masked, axis)
        }""")
    tables = {"table": TABLE[:vocabulary_size], "position_table": np.ones((POSITION_COUNT + 1, 8), np.float32)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in tables.items())
    pathlib.Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)


def compute_embeddings(texts, max_tokens=None):
    return np.stack([TABLE[create_byte_tokenizer()(text).input_ids[:max_tokens]].sum(0) for text in texts])


class Classifier(nn.Module):
    def __init__(self, batch_first=True, inverts_mask=False):
        super().__init__()
        self.words, self.positions = nn.Embedding(259, 16), nn.Embedding(POSITION_COUNT, 16)
        self.attention, self.head = nn.MultiheadAttention(16, 2, batch_first=batch_first), nn.Linear(16, 3)
        self.inverts_mask = inverts_mask

    def forward(self, tokens, mask):
        x = self.words(tokens) + self.positions(torch.arange(tokens.shape[1]))
        is_padding = mask != 0 if self.inverts_mask else mask == 0
        x = self.attention(x, x, x, is_padding if self.attention.batch_first else None, need_weights=False)[0]
        return self.head(x[:, 0])


def run_unbatched(model, texts):
    with torch.no_grad():
        return torch.cat([model(*create_byte_tokenizer()(text, return_tensors="pt").values()) for text in texts])


@pytest.mark.parametrize("path", ["repo/model.onnx", "repo/onnx/model.onnx"])
def test_onnx_file_uses_the_tokenizer_beside_it(path):
    save_onnx_model(path)
    create_byte_tokenizer().save_pretrained("repo")
    bundle = actforge.deploy(path, data=DATA, **FP32).bundle
    assert bundle.manifest.inputs[0].max[1] == POSITION_COUNT
    with actforge.load(bundle) as loaded:
        np.testing.assert_allclose(loaded(TEXTS), compute_embeddings(TEXTS), atol=1e-5)
    assert actforge.validate(bundle, eval_data=TEXTS).bundle.passed
    assert (
        pathlib.Path("repo/tokenizer_config.json").resolve() in Job(str(pathlib.Path(path).resolve()), "a").list_paths()
    )


def test_tokenizer_file_alone_keeps_its_truncation():
    save_onnx_model("model.onnx")
    backend = create_byte_tokenizer().backend_tokenizer
    backend.enable_truncation(10)
    backend.save("bytes.json")
    with actforge.load(actforge.deploy("model.onnx", tokenizer="bytes.json", **FP32)) as loaded:
        np.testing.assert_allclose(loaded(TEXTS), compute_embeddings(TEXTS, 10), atol=1e-5)


def test_unsuitable_tokenizer_is_rejected_only_if_requested():
    save_onnx_model("model.onnx", vocabulary_size=100)
    create_byte_tokenizer().save_pretrained(".")
    assert actforge.export("model.onnx", max_shapes="word_ids:2x8", **FP32).bundle.manifest.preprocessing is None
    with pytest.raises(actforge.InputError, match="259 tokens"):
        actforge.export("model.onnx", tokenizer="tokenizer.json", **FP32)


def test_module_takes_texts_at_the_lengths_that_it_supports():
    model, tokenizer = create_seeded(Classifier), create_byte_tokenizer()
    bundle = actforge.deploy(model, tokenizer=tokenizer, data=DATA, **FP32).bundle
    assert bundle.manifest.inputs[0].axes[1] == (1, POSITION_COUNT, POSITION_COUNT)
    assert tokenizer.backend_tokenizer.truncation is None
    with actforge.load(bundle) as loaded:
        np.testing.assert_allclose(loaded(TEXTS), run_unbatched(model, TEXTS), atol=1e-5)
    ids = torch.ones(1, 4, dtype=torch.long)
    assert actforge.validate(bundle, eval_data=TEXTS, source=model, example_inputs=(ids, ids)).bundle.passed


@slow
@pytest.mark.parametrize("padded_by", [None, "tokenizer", "example", "shapes"])
def test_module_without_a_mask_is_padded_only_if_the_user_pads(padded_by):
    model = create_seeded(lambda: nn.Sequential(nn.Embedding(259, 8), nn.Linear(8, 4)))
    tokenizer, padding = create_byte_tokenizer(), {"padding": "max_length", "max_length": 16} if padded_by else {}
    expected = [model(torch.tensor(tokenizer(text, **padding).input_ids)).detach() for text in TEXTS]
    example = torch.tensor([tokenizer("some text", **padding).input_ids])
    shapes = {"min_shapes": "input:1x16", "max_shapes": "input:4x16"} if padded_by == "shapes" else {}
    if padded_by != "example":
        example = torch.ones_like(example)
    if padded_by == "tokenizer":
        tokenizer = tokenizer.backend_tokenizer  # It keeps the padding of the last call.
    with actforge.load(actforge.deploy(model, example, tokenizer=tokenizer, **shapes, **FP32)) as loaded:
        for actual, expected_row in zip(loaded(TEXTS), expected, strict=True):
            np.testing.assert_allclose(actual, expected_row, atol=1e-5)


@slow
def test_matrix_fingerprint_follows_the_tokenizer():
    save_onnx_model("project/model.onnx")
    config = pathlib.Path("project/matrix.toml")
    config.write_text('backend = "onnxruntime-cpu"\n[[models]]\nsource = "model.onnx"\ntokenizer = "tokenizer"')
    tokenizer, fingerprints = create_byte_tokenizer(), []
    for index, side in enumerate(("left", "left", "right")):
        tokenizer.padding_side = side
        tokenizer.save_pretrained("project/tokenizer")
        (directory := pathlib.Path(f"results{index}")).mkdir()
        run_job(read_matrix(config, {}).jobs[0], {}, directory, {})
        fingerprints.append(json.loads(next(directory.glob("[!.]*/fp32/manifest.json")).read_text())["fingerprint"])
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


@slow
def test_text_calibrates_int8():
    model = create_seeded(Classifier)
    result = actforge.deploy(model, tokenizer=create_byte_tokenizer(), data=DATA, precision="int8")
    assert result.bundle.manifest.calibration_samples > 0
    with actforge.load(result) as loaded:
        assert compute_relative_error(loaded(TEXTS), run_unbatched(model, TEXTS)) < 0.1


@slow
def test_transformers_module_gets_token_types_for_pairs():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(**sizes, vocab_size=259, max_position_embeddings=48, initializer_range=0.3)
    model, tokenizer = (
        create_seeded(lambda: transformers.BertForSequenceClassification(config)),
        create_byte_tokenizer(),
    )
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.BertProcessing(("</s>", 2), ("<s>", 1))
    expected = model(**tokenizer("the sky", "is blue", return_tensors="pt")).logits.detach()
    with actforge.load(actforge.deploy(model, tokenizer=tokenizer, **FP32)) as loaded:
        np.testing.assert_allclose(loaded([("the sky", "is blue")]), expected, atol=1e-4)


@slow
@pytest.mark.skipif(machine.get_local_gpu() is not None, reason="this machine has a real GPU")
def test_engine_takes_texts_on_the_fake_gpu():
    save_onnx_model("model.onnx")
    create_byte_tokenizer().save_pretrained("tokenizer")
    pathlib.Path("texts.txt").write_text("\n".join(DATA))
    gpu = FakeGpuMachine("records")
    gpu.run_cli("deploy", "model.onnx", "--tokenizer", "tokenizer", "--data", "texts.txt", "--out", "out")
    script = f"run = actforge.load('out/fp16'); print(run.runner); np.save('y.npy', run({TEXTS}))"
    assert gpu.run_python(script).stdout.split() == ["engine"]
    assert compute_relative_error(np.load("y.npy"), compute_embeddings(TEXTS)) < 0.01


@pytest.mark.parametrize(
    ("model", "example", "message"),
    [
        (Classifier(batch_first=False), None, r"\(batch, sequence\)"),
        (Classifier(inverts_mask=True), None, "reads the tokens where 'mask' is 0"),
        (nn.Linear(4, 4), torch.ones(2, 4), "cannot fill the input 'input', which is float32"),
        (nn.Bilinear(4, 4, 4), None, "would both get the tokenizer's input_ids"),
    ],
)
def test_model_that_does_not_fit_a_tokenizer_is_rejected(model, example, message):
    with pytest.raises(actforge.InputError, match=message):
        actforge.export(model, example, tokenizer=create_byte_tokenizer())


@pytest.mark.parametrize(
    ("tokenizer", "message"),
    [
        (3, "got int"),
        ("missing/tokenizer.json", "does not exist"),
        (".", "holds no tokenizer"),
        ("a.json", "Cannot load"),
    ],
)
def test_invalid_tokenizer_is_rejected(tokenizer, message):
    pathlib.Path("a.json").write_text("{}")
    with pytest.raises(actforge.InputError, match=message):
        actforge.export(Classifier(), tokenizer=tokenizer)
