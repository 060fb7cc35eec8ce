"""Concurrent requests share one cache, and each gets the result that Transformers gives for it alone."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from language_models import (
    create_byte_tokenizer,
    create_prompts,
    create_tiny_model,
    create_token_data,
    deploy_language_model,
    generate_greedy,
    save_model_and_text,
)
from machines import FakeGpuMachine
from support import run_cli

import actforge
from actforge.runtime.errors import RunError
from actforge.runtime.host import machine

ROW_COUNT, NAN_TOKEN = 3, 258
PROMPTS = create_prompts(1, 30, 5, 17, 12, 9, 3)


@pytest.fixture(scope="module")
def llama():
    model = create_tiny_model("llama", vocab_size=259, max_position_embeddings=400, eos_token_id=None)
    # The bytes outside ASCII are suppressed, so that each token is one character.
    tokenizer = create_byte_tokenizer()
    texts = [tokenizer.decode([token]) for token in range(259)]
    model.generation_config.suppress_tokens = [x for x, text in enumerate(texts) if len(text) != 1 or text > "~"]
    return model


@pytest.fixture(scope="module")
def bundle_path(llama, tmp_path_factory):
    directory = tmp_path_factory.mktemp("llama")
    save_model_and_text(llama, directory, line_count=16)
    result = actforge.deploy(
        f"hf:{directory / 'model'}",
        generate=True,
        backend="onnxruntime-cpu",
        precision="fp32",
        data=directory / "text.txt",
        max_shapes=f"input_ids:{ROW_COUNT}x16",
        max_samples=3,
        out=directory / "out",
    )
    return result.bundle.path


@pytest.fixture
def loaded(bundle_path):
    with actforge.load(bundle_path, threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def expected(llama):
    return [generate_greedy(llama, prompt, 12) for prompt in PROMPTS]


@pytest.fixture
def step_shapes(loaded, monkeypatch):
    """The shape of `input_ids` in each step."""
    shapes, run_step = [], loaded._runner.step

    def record_step(feed, *args):
        shapes.append(feed["input_ids"].shape)
        return run_step(feed, *args)

    monkeypatch.setattr(loaded._runner, "step", record_step)
    return shapes


def interleave_streams(streams):
    return [[x for x in tokens if x is not None] for tokens in zip(*itertools.zip_longest(*streams), strict=True)]


def test_one_thread_interleaves_more_streams_than_rows(loaded, expected):
    assert interleave_streams([loaded.stream(prompt, 12) for prompt in PROMPTS]) == expected


def test_threads_get_their_own_results(llama, loaded, expected):
    barrier = threading.Barrier(len(PROMPTS) + 2)
    calls = [lambda prompt=prompt: list(loaded.stream(prompt, 12)) for prompt in PROMPTS]
    calls += [lambda: loaded.generate(PROMPTS, 12), lambda: loaded.generate(PROMPTS[2], 8, num_beams=4)]

    def run_call(call):
        barrier.wait()
        return call()

    with ThreadPoolExecutor(len(calls)) as pool:
        results = list(pool.map(run_call, calls, timeout=60))
    beam_tokens = llama.generate(torch.tensor([PROMPTS[2]]), max_new_tokens=8, num_beams=4)[0, 5:].tolist()
    assert results == [*expected, expected, beam_tokens]


def test_new_request_joins_the_batch_and_idle_rows_do_not_run(loaded, expected, step_shapes):
    first, second = loaded.stream(PROMPTS[2], 12), loaded.stream(PROMPTS[4], 12)
    assert [next(first), next(second), next(second)] == [expected[2][0], *expected[4][:2]]
    first.close()
    assert (list(first), list(second)) == ([], expected[4][2:])
    assert step_shapes == [(1, 5), (1, 12), (1, 1), (2, 1), *[(1, 1)] * 10]


def test_dropped_stream_frees_its_row(loaded, step_shapes):
    for prompt in create_prompts(2, 3, 4, 5):
        next(loaded.stream(prompt, 100))
    assert step_shapes == [(1, 2), (1, 3), (1, 4), (1, 5)]


def test_closing_the_bundle_ends_its_streams(loaded):
    next(stream := loaded.stream(PROMPTS[0], 12))
    loaded.close()
    with pytest.raises(actforge.InputError, match="has been closed"):
        next(stream)


def test_failing_request_harms_no_other(loaded, expected, monkeypatch):
    run_step = loaded._runner.step

    def fail_on_token(feed, *args):
        (logits,) = run_step(feed, *args)
        logits[(feed["input_ids"] == NAN_TOKEN).any(1)] = np.nan
        return [logits]

    monkeypatch.setattr(loaded._runner, "step", fail_on_token)
    first_token = next(stream := loaded.stream(PROMPTS[1], 12))
    with pytest.raises(RunError, match="not finite"):
        loaded.generate([[5, NAN_TOKEN], PROMPTS[3]], 12)
    assert [first_token, *stream] == expected[1]
    assert loaded.generate(PROMPTS, 12) == expected


def test_alternating_chats_reuse_their_prefixes(llama, loaded):
    tokenizer = create_byte_tokenizer()
    chats = [[{"role": "user", "content": text}] for text in ("a first question", "some other topic")]
    replies = [loaded.generate(chat, 6, chat=True, details=True) for chat in chats]
    for chat, reply in zip(chats, replies, strict=True):
        chat += [{"role": "assistant", "content": reply.text}, {"role": "user", "content": "why?"}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        completion = loaded.generate(chat, 6, chat=True, details=True)
        assert (reply.cached_token_count, completion.cached_token_count) == (0, reply.prompt_token_count + 5)
        assert (completion.tokens, completion.prompt_token_count) == (generate_greedy(llama, ids, 6), len(ids))


def test_short_request_does_not_inherit_a_large_cache(loaded, expected):
    loaded.generate(create_prompts(300), 1)
    assert loaded.generate(PROMPTS[2], 12) == expected[2]
    assert max(x.shape[2] for x in loaded._runner._state_inputs.values()) < 64


def test_stop_string_may_span_tokens(loaded):
    text = loaded.generate("a b", 24)
    stop = text[9:12]
    end = text.index(stop)
    options = {"stop": [text[2:4] + "é", stop]}
    assert loaded.generate("a b", 24, **options) == "".join(loaded.stream("a b", 24, **options)) == text[:end]
    chunks = list(loaded.stream("a b", 24, details=True, stop=stop))
    assert [chunk.finish_reason for chunk in chunks] == [None] * (end + 3) + ["stop"]
    unmatched = loaded.generate("a b", 24, details=True, stop=text[-2:] + "é")
    assert (unmatched.text, unmatched.finish_reason, len(unmatched.tokens)) == (text, "length", 24)


def test_finish_reason_is_stop_after_an_eos_token(loaded, expected):
    loaded.bundle.manifest.generation.stop_tokens = [expected[2][0]]
    assert [loaded.generate(PROMPTS[2], count, details=True).finish_reason for count in (0, 1, 5)] == [
        "length",
        "stop",
        "stop",
    ]


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"temperature": 2.0, "seed": 0}])
def test_logprobs_match_transformers(llama, loaded, options):
    completion = loaded.generate(PROMPTS[2], 6, details=True, logprobs=3, **options)
    logprobs = llama(torch.tensor([PROMPTS[2] + completion.tokens])).logits[0, 4:-1].detach().log_softmax(-1)
    assert "".join(x.text for x in completion.logprobs) == completion.text
    for token, actual, row in zip(completion.tokens, completion.logprobs, logprobs, strict=True):
        assert (actual.token, actual.logprob) == (token, pytest.approx(row[token].item(), abs=1e-4))
        assert [x.token for x in actual.alternatives] == row.topk(3).indices.tolist()


def test_penalties_match_their_definitions(llama, loaded):
    ids = torch.tensor([prompt := PROMPTS[3]])

    def apply_penalties(sequences, scores):
        counts = torch.bincount(sequences[0, len(prompt) :], minlength=259)
        return scores + 1.5 * (counts > 0) - 0.4 * counts

    repeated = llama.generate(ids, max_new_tokens=30, repetition_penalty=0.6)[0, len(prompt) :].tolist()
    counted = llama.generate(ids, max_new_tokens=30, logits_processor=[apply_penalties])[0, len(prompt) :].tolist()
    assert loaded.generate(prompt, 30, repetition_penalty=0.6) == repeated
    assert loaded.generate(prompt, 30, presence_penalty=-1.5, frequency_penalty=0.4) == counted
    assert loaded.generate(prompt, 30) not in (repeated, counted)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"stop": ["a", ""]}, "empty string"), ({"logprobs": 1}, "details=True"), ({"presence_penalty": 3}, "equal to 2")],
)
def test_invalid_options_are_rejected_before_the_first_chunk(loaded, options, message):
    with pytest.raises(actforge.InputError, match=message):
        loaded.stream("a", 4, **options)


def test_generate_command_takes_stop_strings_and_penalties(loaded, bundle_path):
    text = loaded.generate("a", 20, presence_penalty=1, frequency_penalty=1, repetition_penalty=1.2)
    flags = "--presence-penalty", 1, "--frequency-penalty", 1, "--repetition-penalty", 1.2, "--stop", "é"
    process = run_cli("generate", bundle_path, "a", *flags, f"--stop={text[10:13]}")
    assert process.out == text[: text.index(text[10:13])] + "\n"


@pytest.mark.slow
@pytest.mark.skipif(machine.get_local_gpu() is not None, reason="this machine has a GPU of its own")
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_interleaved_streams_and_beam_search_run_on_a_gpu(family):
    model, prompts = create_tiny_model(family), create_prompts(4, 11, 2, 10, 7)
    options = {"data": create_token_data(model, 8, 12), "context": 24, "max_shapes": "input_ids:3x12", "out": "out"}
    deploy_language_model(model, "fp32", actforge.export, **options)
    script = f"""
actforge.validate(actforge.build("out"), require="engine")
with actforge.load("out/fp32") as model:
    streams = [model.stream(prompt, 9) for prompt in {prompts}]
    first_tokens = [next(stream) for stream in streams]
    print(model.runner, model.generate({prompts[0]}, 6, num_beams=2))
    print([[token, *stream] for token, stream in zip(first_tokens, streams)], model.generate({prompts}, 9))
"""
    expected = [generate_greedy(model, prompt, 9) for prompt in prompts]
    beam_tokens = model.generate(torch.tensor([prompts[0]]), max_new_tokens=6, num_beams=2)[0].tolist()
    assert FakeGpuMachine("records").run_python(script).stdout.splitlines() == [
        f"engine {beam_tokens[1 if family == 't5' else 4 :]}",
        f"{expected} {expected}",
    ]
