"""BART and its relatives with a key-value cache, against `model.generate` and the checkpoint's own tokenizer."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from language_models import (
    FAMILIES,
    create_prompts,
    create_tiny_model,
    create_token_data,
    decode_incrementally,
    deploy_language_model,
    generate_greedy,
)
from machines import FakeGpuMachine
from support import run_cli
from translation_models import create_fast_checkpoint, create_m2m100, create_marian, create_plbart

import actforge
from actforge.exporters.data.readers.text import EXAMPLE_TEXT
from actforge.exporters.generation import source
from actforge.runtime.generation.text import TextCodec
from actforge.runtime.host import machine

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")
TEXTS = ["How many moons?", "Thanks! Ünïcode  ﬁlm 東京"]
NEW_TOKEN_COUNT = 10


def deploy_checkpoint(create_checkpoint, directory, **options):
    """Return the bundle's path, and the model and tokenizer as Transformers loads them."""
    for part in create_checkpoint(directory):
        part.save_pretrained(directory / "model")
    options |= {"precision": "fp32", "context": 24, "max_shapes": "input_ids:3x40", "out": directory / "out"}
    result = actforge.deploy(f"hf:{directory / 'model'}", generate=True, **options)
    classes = transformers.AutoModelForSeq2SeqLM, transformers.AutoTokenizer
    return result.bundle.path, *(auto_class.from_pretrained(directory / "model") for auto_class in classes)


def translate_texts(model, tokenizer, texts, **options):
    inputs = tokenizer(texts, return_tensors="pt", padding=True)
    sequences = model.generate(**inputs, max_new_tokens=NEW_TOKEN_COUNT, **options)
    return tokenizer.batch_decode(sequences, skip_special_tokens=True)


@pytest.fixture(scope="module")
def m2m100(tmp_path_factory):
    return deploy_checkpoint(create_m2m100, tmp_path_factory.mktemp("m2m100"), backend="onnxruntime-cpu")


@pytest.fixture(scope="module")
def marian(tmp_path_factory):
    return deploy_checkpoint(create_marian, tmp_path_factory.mktemp("marian"))


@pytest.mark.parametrize("num_beams", [1, 4])
def test_languages_of_a_call_match_transformers(m2m100, monkeypatch, num_beams):
    path, model, tokenizer = m2m100
    results = set()
    with actforge.load(path) as loaded:
        for source_language, language in (("en", "de"), ("ru", "de"), ("ru", "__ja__")):
            monkeypatch.setattr(tokenizer, "src_lang", source_language)
            token_id = tokenizer.get_lang_id(language.strip("_"))
            expected = translate_texts(model, tokenizer, TEXTS, forced_bos_token_id=token_id, num_beams=num_beams)
            options = {"source_language": source_language, "num_beams": num_beams}
            assert loaded.generate(TEXTS, NEW_TOKEN_COUNT, language=language, **options) == expected
            assert loaded.generate(TEXTS, NEW_TOKEN_COUNT, forced_bos_token_id=token_id, **options) == expected
            assert "".join(loaded.stream(TEXTS[0], NEW_TOKEN_COUNT, language=language, **options)) == expected[0]
            results.add(tuple(expected))
    assert len(results) == 3


def test_generated_pad_token_counts_as_a_position(m2m100):
    path, model, _ = m2m100
    (prompt,) = create_prompts(9)
    with actforge.load(path) as loaded:
        for options in ({"forced_bos_token_id": 1}, {"decoder_start_token_id": 1, "num_beams": 3}):
            expected = model.generate(torch.tensor([prompt]), max_new_tokens=12, **options)[0, 1:].tolist()
            assert loaded.generate(prompt, 12, **options) == expected


def test_generate_command_translates_without_torch(m2m100, monkeypatch):
    path, model, tokenizer = m2m100
    monkeypatch.setattr(tokenizer, "src_lang", "cs")
    script = "import sys; sys.modules.update(torch=None, transformers=None); import actforge.__main__"
    flags = f"--language de --source-language cs --num-beams 2 --max-new-tokens {NEW_TOKEN_COUNT}".split()
    output = subprocess.check_output([sys.executable, "-c", script, "generate", path, TEXTS[0], *flags], text=True)
    options = {"forced_bos_token_id": tokenizer.get_lang_id("de"), "num_beams": 2}
    assert output == translate_texts(model, tokenizer, TEXTS[:1], **options)[0] + "\n"
    assert "Unknown language 'deu'. Did you mean 'de'?" in run_cli("generate", path, "a", "--language", "deu").err


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("a", {"source_language": "xx"}, "Unknown language 'xx'"),
        ([5, 2], {"source_language": "de"}, "plain text"),
        ("a", {"language": "de", "forced_bos_token_id": 5}, "only one of them"),
        ("a", {"decoder_start_token_id": 1000}, "must be from 0 to"),
        ("a", {"language": "de", "task": "translate"}, "Whisper"),
    ],
)
def test_invalid_translation_options_are_rejected(m2m100, prompt, options, message):
    with actforge.load(m2m100[0]) as loaded, pytest.raises(actforge.InputError, match=message):
        loaded.generate(prompt, 4, **options)


@pytest.mark.slow
def test_marian_takes_its_target_language_in_the_source(marian):
    path, model, tokenizer = marian
    expected = translate_texts(model, tokenizer, [f">>fr<< {text}" for text in TEXTS])
    with actforge.load(path) as loaded:
        assert loaded.generate(TEXTS, NEW_TOKEN_COUNT) == translate_texts(model, tokenizer, TEXTS) != expected
        for prefix, language in (("", "fr"), (">>fr<< ", None), (">>de<< ", ">>fr<<")):
            assert loaded.generate([prefix + text for text in TEXTS], NEW_TOKEN_COUNT, language=language) == expected
        with pytest.raises(actforge.InputError, match="`source_language=` needs"):
            loaded.generate("a", source_language="de")


@pytest.mark.parametrize("checkpoint", ["m2m100", pytest.param("marian", marks=pytest.mark.slow)])
def test_sentencepiece_codec_matches_the_tokenizer(request, checkpoint):
    path, model, tokenizer = request.getfixturevalue(checkpoint)
    codec = TextCodec(actforge.Bundle.open(path))
    fragments = st.sampled_from([" ", "the", ">>", "<<", ">>de<<", "__de__", "</s>", "<unk>", "▁", "\n"])

    @settings(max_examples=60)
    @given(
        st.lists(fragments | st.text(st.characters(codec="utf-8"), max_size=3)).map("".join),
        st.lists(st.integers(0, model.config.vocab_size - 1), max_size=30),
    )
    def check_codec(text, ids):
        assert codec.encode(text) == tokenizer(text).input_ids
        expected = tokenizer.decode(ids, skip_special_tokens=True)
        assert codec.decode_continuation([], ids) == decode_incrementally(codec, [], ids) == expected

    check_codec()


@pytest.mark.slow
def test_marian_with_separate_vocabularies_translates_and_validates_new_text(tmp_path):
    path, model, tokenizer = deploy_checkpoint(functools.partial(create_marian, separate_vocabs=True), tmp_path)
    with actforge.load(path) as loaded:
        assert loaded.generate(TEXTS, NEW_TOKEN_COUNT) == translate_texts(model, tokenizer, TEXTS)
    Path("new.txt").write_text("\n".join(EXAMPLE_TEXT))
    options = {"precision": "fp16", "context": 24, "data": "new.txt", "out": "half"}
    bundle = actforge.deploy("hf:model", generate=True, **options).bundle
    shutil.rmtree("model")
    assert actforge.validate(bundle, eval_data="new.txt").passed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "class_name", "tokenizer_options", "languages", "setting"),
    [
        ("mbart", "MBartTokenizer", {}, ("de_DE", "ro_RO"), "decoder_start_token_id"),
        ("mbart", "MBart50Tokenizer", {}, ("de_DE", "ro_RO"), "forced_bos_token_id"),
        ("m2m_100", "NllbTokenizer", {}, ("deu_Latn", "fra_Latn"), "forced_bos_token_id"),
        ("m2m_100", "NllbTokenizer", {"legacy_behaviour": True}, ("deu_Latn", "fra_Latn"), "forced_bos_token_id"),
    ],
)
def test_target_language_goes_where_the_model_expects(
    tmp_path, family, class_name, tokenizer_options, languages, setting
):
    create_checkpoint = functools.partial(create_fast_checkpoint, family, class_name, **tokenizer_options)
    path, model, tokenizer = deploy_checkpoint(create_checkpoint, tmp_path, backend="onnxruntime-cpu")
    with actforge.load(path) as loaded:
        assert loaded.generate(TEXTS, NEW_TOKEN_COUNT) == translate_texts(model, tokenizer, TEXTS)
        tokenizer.src_lang, options = languages[0], {setting: tokenizer.convert_tokens_to_ids(languages[1])}
        actual = loaded.generate(TEXTS, NEW_TOKEN_COUNT, source_language=languages[0], language=languages[1])
        assert actual == translate_texts(model, tokenizer, TEXTS, **options)
        ids = tokenizer(TEXTS[0], return_tensors="pt").input_ids
        expected = model.generate(ids, max_new_tokens=8, num_beams=3, **options)[0, 1:].tolist()
        assert loaded.generate(ids[0].tolist(), 8, language=languages[1], num_beams=3) == expected


@pytest.mark.slow
def test_plbart_gets_a_source_language_that_its_tokenizer_has_not_saved(tmp_path):
    path, model, tokenizer = deploy_checkpoint(create_plbart, tmp_path, backend="onnxruntime-cpu")
    tokenizer.src_lang = "java"
    expected = translate_texts(model, tokenizer, TEXTS, decoder_start_token_id=tokenizer.lang_code_to_id["__python__"])
    with actforge.load(path) as loaded:
        assert loaded.generate(TEXTS, NEW_TOKEN_COUNT, source_language="java", language="python") == expected


@pytest.mark.slow
def test_tokenizer_that_cannot_be_stored_leaves_a_bundle_of_token_ids(tmp_path):
    def create_checkpoint(_):
        return create_tiny_model("bart", vocab_size=384), transformers.ByT5Tokenizer()

    path, model, _ = deploy_checkpoint(create_checkpoint, tmp_path, backend="onnxruntime-cpu")
    with actforge.load(path) as loaded:
        assert loaded.generate([5, 6, 7], 8) == generate_greedy(model, [5, 6, 7], 8)
        with pytest.raises(actforge.InputError, match="has no tokenizer"):
            loaded.generate("a")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["pegasus", "blenderbot", "blenderbot-small"])
def test_other_families_use_the_right_positions(family):
    model, prompts = create_tiny_model(family, **FAMILIES["bart"]), create_prompts(1, 23, 7)
    with actforge.load(deploy_language_model(model, max_samples=4, backend="onnxruntime-cpu")) as loaded:
        assert loaded.generate(prompts, 30) == [generate_greedy(model, prompt, 30) for prompt in prompts]


@pytest.mark.slow
def test_wrong_position_in_a_cached_step_is_a_fault_in_capture(monkeypatch):
    monkeypatch.setattr(source, "compute_position_table", lambda *_: None)
    message = r"first at model.decoder.layers.0.self_attn.\w+\. This is a fault in capture"
    with pytest.raises(actforge.InputError, match=message):
        deploy_language_model(create_tiny_model("bart"), "fp16")


@pytest.mark.slow
@pytest.mark.skipif(machine.get_local_gpu() is not None, reason="this machine has a GPU of its own")
def test_beam_search_with_a_forced_token_runs_on_a_gpu():
    model, (prompt,) = create_tiny_model("bart"), create_prompts(9)
    deploy_language_model(model, "fp32", actforge.export, data=create_token_data(model, 8, 12), context=24, out="out")
    script = f"""
actforge.validate(actforge.build("out"), require="engine")
with actforge.load("out/fp32") as model:
    print(model.runner, model.generate({prompt}, 12, num_beams=3, forced_bos_token_id=7))
"""
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=12, num_beams=3, forced_bos_token_id=7)
    assert FakeGpuMachine("records").run_python(script).stdout.strip() == f"engine {expected[0, 1:].tolist()}"
