"""A checkpoint's generation settings, against `model.generate` and Transformers' logits processors."""

import copy
import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from language_models import (
    MULTILINGUAL,
    create_byte_tokenizer,
    create_prompts,
    create_tiny_model,
    create_token_data,
    create_whisper,
    decode_incrementally,
    deploy_language_model,
    generate_greedy,
)
from support import run_cli
from tokenizers import Tokenizer, models, pre_tokenizers

import actforge
from actforge.exporters.generation.settings import read_generation
from actforge.runtime.generation.processors import LogitsProcessor
from actforge.runtime.generation.text import TextCodec

VOCABULARY_SIZE = 8
TOKEN = st.integers(0, VOCABULARY_SIZE - 1)
TOKENS = st.lists(TOKEN, min_size=1, max_size=3)
SETTINGS = {
    "sequence_bias": st.lists(st.tuples(TOKENS, st.floats(-4, 4)).map(list), min_size=1, max_size=4),
    "encoder_repetition_penalty": st.floats(0.5, 2),
    "repetition_penalty": st.floats(0.5, 2),
    "no_repeat_ngram_size": st.integers(0, 3),
    "encoder_no_repeat_ngram_size": st.integers(0, 3),
    "bad_words_ids": st.lists(TOKENS, max_size=3).map(lambda words: [[5, 6], *words]),
    "min_length": st.integers(0, 8),
    "min_new_tokens": st.integers(0, 4),
    "forced_bos_token_id": st.integers(2, 7),
    "forced_eos_token_id": st.sampled_from([2, [2, 3], [1, 7]]),
    "remove_invalid_values": st.booleans(),
    "exponential_decay_length_penalty": st.tuples(st.integers(0, 3), st.floats(0.5, 1.9)),
    "suppress_tokens": st.sampled_from([[1], [0, 1, 99]]),  # Transformers refuses to suppress every forced token.
    "begin_suppress_tokens": TOKENS,
    "renormalize_logits": st.booleans(),
    "eos_token_id": st.just([2, 3]),
}


def copy_with_settings(model, **values):
    model = copy.copy(model)
    model.generation_config = copy.deepcopy(model.generation_config)
    vars(model.generation_config).update(values)
    return model


@pytest.fixture(scope="module")
def small_model():
    return create_tiny_model("llama", vocab_size=VOCABULARY_SIZE, num_hidden_layers=1)


@settings(max_examples=60, derandomize=True, phases=[Phase.generate], deadline=None)
@given(st.fixed_dictionaries({}, optional=SETTINGS), st.lists(TOKEN, min_size=1, max_size=5))
def test_logits_processing_equals_transformers(small_model, values, prompt):
    model, ids = copy_with_settings(small_model, **values), torch.tensor([prompt])
    options = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=5, **options)
    processor = LogitsProcessor(read_generation(model, None, 64), prompt, prompt, 5)
    for step, (logits, expected) in enumerate(zip(output.logits, output.scores, strict=True)):
        actual = processor.process_scores(output.sequences[0, : len(prompt) + step].tolist(), logits[0].numpy())
        np.testing.assert_allclose(actual, expected[0].numpy(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "values",
    [
        {"penalty_alpha": 0.6},
        {"num_beam_groups": 2},
        {"num_return_sequences": 2},
        {"force_words_ids": [[5]]},
        {"guidance_scale": 1.5},
        {"stop_strings": ["a"]},
        {"max_time": 1.0},
        {"token_healing": True},
        {"dola_layers": "low"},
        {"watermarking_config": {"bias": 2.0}},
        {"cache_implementation": "quantized"},
        {"no_repeat_ngram_size": -1},
    ],
    ids=lambda values: next(iter(values)),
)
def test_unsupported_setting_is_rejected_by_name(small_model, values):
    with pytest.raises(actforge.InputError, match=next(iter(values))):
        deploy_language_model(copy_with_settings(small_model, **values))


def test_field_of_a_later_transformers_release_is_rejected(small_model, monkeypatch):
    initialize = transformers.GenerationConfig.__init__

    def initialize_with_new_field(self, **options):
        self.future_penalty = None
        initialize(self, **options)

    monkeypatch.setattr(transformers.GenerationConfig, "__init__", initialize_with_new_field)
    assert read_generation(copy_with_settings(small_model, do_sample=True, top_k=5, note="unread"), None, 64)
    with pytest.raises(actforge.InputError, match="future_penalty=2"):
        read_generation(copy_with_settings(small_model, future_penalty=2), None, 64)


def test_overridden_generate_is_rejected(small_model):
    model = copy_with_settings(small_model)
    model.generate = functools.partial(small_model.generate, no_repeat_ngram_size=9)
    with pytest.raises(actforge.InputError, match="LlamaForCausalLM overrides `generate`"):
        read_generation(model, None, 64)


@pytest.mark.slow
def test_mismatch_with_model_generate_fails_the_deploy(monkeypatch):
    processors = transformers.LogitsProcessorList([lambda _, scores: -scores])
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_get_logits_processor", lambda *_, **__: processors)
    with pytest.raises(actforge.InputError, match=r"cannot reproduce `model\.generate`.*it gives \[\d+"):
        deploy_language_model(create_tiny_model("llama", num_hidden_layers=1), "fp16", max_samples=2)


@pytest.mark.slow
def test_mismatch_with_the_tokenizer_fails_the_deploy():
    create_tiny_model("llama", vocab_size=259, num_hidden_layers=1).save_pretrained("model")
    tokenizer = create_byte_tokenizer()
    tokenizer.init_kwargs["split_special_tokens"] = tokenizer.split_special_tokens = True
    tokenizer.save_pretrained("model")
    with pytest.raises(actforge.InputError, match=r"cannot reproduce .* on the text 'a</s>b'"):
        actforge.deploy("hf:model", generate=True, precision="fp32")


@pytest.fixture(
    scope="module",
    params=[
        ("llama", "onnxruntime-cpu"),
        pytest.param(("llama", "tensorrt"), marks=pytest.mark.slow),
        pytest.param(("t5", "onnxruntime-cpu"), marks=pytest.mark.slow),
        pytest.param(("t5", "tensorrt"), marks=pytest.mark.slow),
    ],
    ids="-".join,
)
def model_and_bundle(request, tmp_path_factory):
    """A beam-search model and its bundle of batch size 3. Many EOS tokens make beams finish early."""
    family, backend = request.param
    model = create_tiny_model(family, num_hidden_layers=1, num_decoder_layers=1)
    if model.config.is_encoder_decoder:  # Otherwise T5 repeats its input with probability 1, and beams tie exactly.
        model.shared.weight.data *= 0.2
    model = copy_with_settings(
        model,
        num_beams=3,
        no_repeat_ngram_size=2,
        eos_token_id=list(range(2, 96, 12)),
    )
    options = {"data": create_token_data(model, 8, 12), "context": 32, "max_shapes": "input_ids:3x16", "max_samples": 2}
    return model, deploy_language_model(model, backend=backend, out=tmp_path_factory.mktemp("beams") / "out", **options)


def load_with_settings(model_and_bundle, **values):
    """Load a copy of the bundle with the settings `values`. They do not affect the graph, so no redeploy is needed."""
    model, bundle = copy_with_settings(model_and_bundle[0], **values), actforge.Bundle.open(model_and_bundle[1].path)
    generation = read_generation(model, None, 32)
    generation.sample_inputs, generation.encoder = bundle.manifest.case_inputs, bundle.manifest.generation.encoder
    bundle.path = Path(shutil.copytree(bundle.path, "copy"))
    bundle.update_manifest(generation=generation)
    bundle.save()
    return model, actforge.load(bundle.path)


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"length_penalty": 2.0, "early_stopping": True, "min_length": 6},
        {"length_penalty": 1.5, "early_stopping": "never", "repetition_penalty": 1.5},
        {"length_penalty": -0.5, "min_new_tokens": 4, "renormalize_logits": True},
        {"num_beams": 7, "forced_bos_token_id": 9, "forced_eos_token_id": 2, "length_penalty": 3.0},
        {"num_beams": 1, "encoder_no_repeat_ngram_size": 1, "forced_eos_token_id": 2, "do_sample": True},
    ],
)
def test_saved_search_settings_match_transformers(model_and_bundle, values):
    model, loaded = load_with_settings(model_and_bundle, **values)
    inputs = create_prompts(1, 16, 5, 9)
    with loaded:
        assert loaded.generate(inputs, 16) == [generate_greedy(model, prompt, 16) for prompt in inputs]


def test_num_beams_of_a_call_overrides_the_saved_value(model_and_bundle):
    model, bundle = model_and_bundle
    inputs = create_prompts(3, 4, 6, 7)
    expected = {
        count: [generate_greedy(copy_with_settings(model, num_beams=count), prompt, 10) for prompt in inputs]
        for count in (1, 3)
    }
    assert expected[1] != expected[3]
    with actforge.load(bundle) as loaded:
        assert loaded.generate(inputs, 10, num_beams=1) == loaded.generate(inputs, 10, top_k=1) == expected[1]
        assert list(loaded.stream(inputs[0], 10)) == expected[3][0]
        with pytest.raises(actforge.InputError, match="`num_beams=2` cannot be combined"):
            loaded.generate(inputs, 10, num_beams=2, temperature=1)
        with pytest.raises(actforge.InputError, match="need a Whisper bundle"):
            loaded.generate(inputs, 10, language="en")


@pytest.mark.parametrize("values", [{"max_length": 9}, {"max_length": 9, "max_new_tokens": 3}])
def test_saved_length_is_the_default_limit(model_and_bundle, values):
    model, loaded = load_with_settings(model_and_bundle, min_length=30, forced_eos_token_id=2, **values)
    (prompt,) = create_prompts(4)
    expected = model.generate(torch.tensor([prompt]))[0, 1 if model.config.is_encoder_decoder else 4 :].tolist()
    with loaded:
        assert loaded.generate(prompt) == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"context": 4096}, "context is 4096"),
        ({"context": 16}, "context is 16"),
        ({"vocabulary": 1000}, "vocabulary is 1000"),
        ({"start_token": 96}, "start_token has the token id 96"),
        ({"stop_tokens": [-1]}, "stop_tokens has the token id -1"),
        ({"opening": [[]]}, "opening"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"decoding": {"forced_bos_token_id": 500}}, "forced_bos_token_id"),
    ],
)
def test_inconsistent_manifest_is_rejected(model_and_bundle, overrides, message):
    path = Path(shutil.copytree(model_and_bundle[1].path, "copy"))
    manifest = json.loads((path / "manifest.json").read_text())
    manifest["generation"].update(overrides)
    (path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(actforge.InputError, match=message), actforge.load(path) as loaded:
        loaded.generate([5], 2)


def test_feedback_must_name_every_cache(model_and_bundle):
    manifest = model_and_bundle[1].manifest
    with pytest.raises(ValueError, match=r"disagree about the input 'values\.0'"):
        manifest.generation.check_consistency(manifest.inputs, {"keys.0_out": "keys.0"}, 96)


@pytest.mark.slow
def test_legacy_config_settings_and_space_cleanup_are_applied(tmp_path):
    words = ["<pad>", "<s>", "</s>", ".", ",", "'", "n't", "n", "t", "'s", "a", "bcde"]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special_tokens = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, clean_up_tokenization_spaces=True, **special_tokens
    )
    directory = tmp_path / "model"
    tokenizer.save_pretrained(directory)
    create_tiny_model("t5", vocab_size=len(words)).save_pretrained(directory)
    (directory / "generation_config.json").unlink()
    legacy = {"num_beams": 2, "no_repeat_ngram_size": 2, "min_length": 12, "max_length": 14}
    (directory / "config.json").write_text(json.dumps(json.loads((directory / "config.json").read_text()) | legacy))
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory)
    expected = tokenizer.decode(model.generate(**tokenizer("a bcde", return_tensors="pt"))[0], skip_special_tokens=True)
    bundle = actforge.deploy(f"hf:{directory}", generate=True, precision="fp32", context=24).bundle
    assert bundle.manifest.generation.decoding.num_beams == 2
    with actforge.load(bundle) as loaded:
        assert loaded.generate("a bcde") == expected
    codec = TextCodec(bundle)
    for ids in np.random.default_rng(0).integers(3, len(words), (300, 9)).tolist():
        assert decode_incrementally(codec, [], ids) == tokenizer.decode(ids)


@pytest.mark.parametrize(
    "values",
    [
        MULTILINGUAL,
        pytest.param(
            MULTILINGUAL | {"language": "French", "num_beams": 3, "no_repeat_ngram_size": 2}, marks=pytest.mark.slow
        ),
        pytest.param(
            MULTILINGUAL | {"task": "translate", "forced_decoder_ids": [[1, 60], [2, 61]], "forced_eos_token_id": 3},
            marks=pytest.mark.slow,
        ),
        pytest.param(
            MULTILINGUAL | {"forced_decoder_ids": [[1, None], [2, 62]], "repetition_penalty": 1.5, "num_beams": 2},
            marks=pytest.mark.slow,
        ),
        pytest.param(MULTILINGUAL | {"forced_decoder_ids": [[1, 60], [2, 62], [3, 63]]}, marks=pytest.mark.slow),
        pytest.param({"is_multilingual": False, "forced_decoder_ids": [[1, 63]]}, marks=pytest.mark.slow),
    ],
)
def test_whisper_language_and_task_equal_transformers(values):
    model, extractor = create_whisper(**values), transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1)
    model.save_pretrained("model")
    extractor.save_pretrained("model")
    clips = list(np.random.default_rng(0).normal(0, 0.1, (3, 12_000)).astype(np.float32))
    features = extractor(clips, sampling_rate=16_000, return_tensors="pt").input_features
    bundle = actforge.deploy("hf:model", generate=True, precision="fp32", backend="onnxruntime-cpu").bundle
    calls = [{"language": "en"}, {"language": "<|fr|>", "task": "translate"}, {"task": "transcribe"}]
    with actforge.load(bundle) as loaded:
        for options in [{}, *calls] if values["is_multilingual"] else [{}]:
            assert loaded.generate(clips, **options) == [
                model.generate(x[None], **options)[0].tolist() for x in features
            ]
    soundfile.write("clip.wav", clips[0], 16_000)
    error = run_cli("generate", bundle.path, "clip.wav", "--language", "klingon", "--task", "translate").err
    assert ("Unknown language 'klingon'" if values["is_multilingual"] else "English-only") in error


@pytest.mark.slow
def test_whisper_continues_from_a_pair_of_timestamps_as_transformers_does():
    model = create_whisper(is_multilingual=False)
    # Ids from 36 are timestamps. The first is suppressed, since Transformers would never advance from it.
    vars(model.generation_config).update(no_timestamps_token_id=35, suppress_tokens=[35, 36, 58])
    model.save_pretrained("model")
    transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1).save_pretrained("model")
    features = torch.randn(12, 16, 100)
    expected = [model.generate(x[None], max_new_tokens=6)[0].tolist() for x in features]
    assert max(map(len, expected)) > 6
    with actforge.load(actforge.deploy("hf:model", generate=True, precision="fp32")) as loaded:
        assert loaded.generate(list(features.numpy()), 6) == expected
        assert list(loaded.stream(features[0].numpy(), 6)) == expected[0]


@pytest.mark.parametrize("values", [{"return_timestamps": True}, {"no_speech_threshold": 0.6}, {"future_option": 1}])
def test_unsupported_whisper_setting_is_rejected_by_name(values):
    with pytest.raises(actforge.InputError, match=next(iter(values))):
        read_generation(create_whisper(**values), None, 24)
