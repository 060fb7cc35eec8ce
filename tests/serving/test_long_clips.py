"""Whisper on clips that are longer than its encoder's input, which is one second for these models."""

import numpy as np
import pytest
import soundfile
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from language_models import create_whisper
from machines import FakeGpuMachine
from transformers.generation.logits_process import WhisperTimeStampLogitsProcessor

import actforge
from actforge.exporters.generation.settings import read_generation
from actforge.runtime.generation.speech import TimestampProcessor
from actforge.runtime.host import machine


def create_timestamp_model():
    """Text tokens are below EOS, which is 30, and timestamps start at 37. From 37, Transformers might never advance."""
    model = create_whisper(is_multilingual=True, lang_to_id={"<|en|>": 32, "<|fr|>": 33}, max_initial_timestamp_index=5)
    values = {"eos_token_id": 30, "pad_token_id": 30, "decoder_start_token_id": 31, "no_timestamps_token_id": 36}
    values |= {"task_to_id": {"transcribe": 34, "translate": 35}, "suppress_tokens": [*range(31, 36), 37]}
    vars(model.generation_config).update(values, max_length=24)
    return model


@pytest.fixture(scope="module")
def model():
    return create_timestamp_model()


@settings(max_examples=40, deadline=None)
@given(seed=st.integers(0, 1000))
def test_timestamp_rules_match_transformers(model, seed):
    rng, sequence = np.random.default_rng(seed), [31]
    processor = TimestampProcessor(read_generation(model, None, 24), [31], [], 20)
    reference = WhisperTimeStampLogitsProcessor(model.generation_config, begin_index=1)
    for _ in range(12):
        scores = rng.normal(0, 3, 64).astype(np.float32)
        scores[model.generation_config.suppress_tokens] = -np.inf
        expected = reference(torch.tensor([sequence]), torch.from_numpy(scores)[None])[0].numpy()
        np.testing.assert_array_equal(processor.process_scores(sequence, scores), expected)
        sequence.append(int(expected.argmax()))


@pytest.mark.slow
def test_long_clips_match_transformers(model):
    extractor = transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=1)
    model.save_pretrained("model")
    extractor.save_pretrained("model")
    rng = np.random.default_rng(0)
    clips = [rng.normal(0, 0.1, size).astype(np.float32) for size in (55_555, 16_000, 16_100, 16_160, 32_000)]
    soundfile.write("clip.wav", clips[0], 16_000, "FLOAT")
    features = [extractor(x, sampling_rate=16_000, truncation=False, padding="longest").input_features for x in clips]
    bundle = actforge.deploy("hf:model", generate=True, precision="fp32").bundle
    with actforge.load(bundle) as loaded:
        for options in ({"max_new_tokens": 5, "num_beams": 2}, {"max_new_tokens": 9, "language": "fr"}, {}):
            expected = [model.generate(torch.tensor(x), **options)[0].tolist() for x in features]
            assert loaded.generate(clips, **options) == expected
        assert list(loaded.stream("clip.wav")) == expected[0]
        assert len(expected[0]) > 24
        with pytest.raises(actforge.InputError, match=r"lasts 1801\.0 seconds, and this bundle takes at most 1800"):
            loaded.generate((np.zeros(1801, np.float32), 1))
    if machine.get_local_gpu() is None:
        script = f"""
actforge.validate(actforge.build({str(bundle.path)!r}), require="engine")
with actforge.load({str(bundle.path)!r}) as model:
    print(model.runner, model.generate("clip.wav"))
"""
        assert FakeGpuMachine("records").run_python(script).stdout.strip() == f"engine {expected[0]}"
