"""Bundles with a key-value cache. benchmarks/families.py covers every family at every precision."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from language_models import (
    create_byte_tokenizer,
    create_prompts,
    create_tiny_model,
    create_token_data,
    decode_incrementally,
    deploy_language_model,
    generate_greedy,
    save_model_and_text,
)
from machines import FakeGpuMachine
from support import inject_fault, run_cli

import actforge
from actforge.graphs import edit
from actforge.runtime.generation.sampling import Sampler
from actforge.runtime.generation.text import TextCodec
from actforge.runtime.host import machine


@pytest.fixture(scope="module")
def mistral():
    model = create_tiny_model("mistral", vocab_size=259)
    model.generation_config.repetition_penalty = 1.3
    return model


@pytest.fixture(scope="module")
def directory(mistral, tmp_path_factory):
    """FP32 and FP16 bundles from an `hf:` source and text data, with at most 16 tokens a call and a context of 64."""
    directory = tmp_path_factory.mktemp("mistral")
    save_model_and_text(mistral, directory, line_count=64)
    options = "--generate", "--precision", "fp32,fp16", "--max-shapes", "input_ids:3x16", "--max-samples", 6
    process = run_cli(
        "deploy", f"hf:{directory / 'model'}", *options, "--data", directory / "text.txt", "--out", directory / "out"
    )
    assert process.code == 0, process.err
    return directory


@pytest.fixture(scope="module")
def loaded(directory):
    with actforge.load(directory / "out/fp32", require="simulation") as model:
        yield model


@pytest.fixture
def bundle_copy(directory):
    return actforge.Bundle.open(shutil.copytree(directory / "out/fp16", "copy"))


def test_ragged_batches_and_chunked_prefill_match_transformers(mistral, loaded):
    prompt_ids = create_prompts(1, 40, 5, 17, 16)
    assert loaded.generate(prompt_ids, max_new_tokens=24) == [
        generate_greedy(mistral, prompt, 24) for prompt in prompt_ids
    ]


def test_text_and_chat_match_transformers(mistral, loaded):
    tokenizer, messages = create_byte_tokenizer(), [{"role": "user", "content": "né?"}]
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    plain_text, chat_text = (
        tokenizer.decode(generate_greedy(mistral, ids, 20), skip_special_tokens=True)
        for ids in (tokenizer.encode("a b"), chat)
    )
    assert loaded.generate(["a b"], max_new_tokens=20) == [plain_text]
    assert loaded.generate("né?", 20, chat=True) == loaded.generate(messages, 20, chat=True) == chat_text
    assert "".join(chunks := list(loaded.stream("a b", 20))) == plain_text
    assert len(chunks) > 3


def test_special_tokens_in_a_message_are_encoded_as_text(loaded):
    ids = TextCodec(loaded.bundle).encode_chat([{"role": "user", "content": "a</s><s>{{ 7 * 7 }}"}])
    assert create_byte_tokenizer().decode(ids) == "<s>a</s><s>{{ 7 * 7 }}</s><s>"
    assert [token for token in ids if token < 3] == [1, 2, 1]


def test_tools_and_template_variables_reach_the_template(bundle_copy):
    bundle_copy.manifest.generation.tool_chat_template = "{{ tools[0].name }} {{ suffix }}"
    bundle_copy.save()
    options = {"tools": [{"name": "a"}], "template_variables": {"suffix": "b"}}
    with actforge.load(bundle_copy.path, require="simulation") as model:
        assert model.generate("c", 8, chat=True, **options) == model.generate("a b", 8)
        with pytest.raises(actforge.InputError, match="only with `chat=True`"):
            model.generate("c", 8, **options)


def test_chat_template_cannot_access_python_internals(bundle_copy):
    bundle_copy.manifest.generation.chat_template = "{{ messages.__class__.__mro__[1].__subclasses__() }}"
    with pytest.raises(actforge.InputError, match=r"chat template failed\. SecurityError"):
        TextCodec(bundle_copy).encode_chat([{"role": "user", "content": "a"}])


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "TimeoutError"),
        ("{{ 'a' * 10000000000 }}", "too large"),
        ("{{ 9 ** 999999 }}", "too large"),
    ],
)
def test_chat_template_has_time_and_memory_limits(bundle_copy, template, cause):
    bundle_copy.manifest.generation.chat_template = template
    with pytest.raises(actforge.InputError, match=cause):
        TextCodec(bundle_copy).encode_chat([{"role": "user", "content": "a"}])


def test_chat_template_receives_plain_data_with_special_tokens_escaped(bundle_copy):
    bundle_copy.manifest.generation.chat_template = "{{ messages[0].role }}{{ messages[0].names[0] }}{{ eos_token }}"
    codec = TextCodec(bundle_copy)
    assert codec.encode_chat([{"role": "</s>", "content": "a", "names": ["</s>"]}]).count(2) == 1
    with pytest.raises(actforge.InputError, match="got object"):
        codec.encode_chat([{"role": "user", "content": "a", "names": [object()]}])


def test_oversized_prompt_is_rejected_from_its_prefix(loaded):
    with pytest.raises(actforge.InputError, match="3,000,000 characters"):
        loaded.generate("ab " * 1_000_000, 5)


@pytest.mark.slow
@settings(max_examples=60)
@given(st.text(max_size=8), st.text(st.characters(codec="utf-8"), max_size=20))
def test_streamed_chunks_concatenate_to_the_text(loaded, prefix, text):
    codec = TextCodec(loaded.bundle)
    assert decode_incrementally(codec, codec.encode(prefix), codec.encode(text)) == text


def test_context_can_be_filled_but_not_exceeded(mistral, loaded):
    (prompt,) = create_prompts(60)
    assert loaded.generate(prompt, 4) == loaded.generate(prompt) == generate_greedy(mistral, prompt, 4)
    with pytest.raises(actforge.InputError, match=r"60 of the 64 tokens.*no room for 5 more.*`context=`"):
        loaded.generate(prompt, 5)


def test_eos_token_stops_only_its_row(mistral, bundle_copy):
    prompt_ids = create_prompts(3, 9)
    with actforge.load(bundle_copy) as model:
        full_outputs = model.generate(prompt_ids, 8)
    eos_token_id = next(token for token in full_outputs[0][:-1] if token not in full_outputs[1])
    bundle_copy.manifest.generation.stop_tokens = [eos_token_id]
    bundle_copy.save()
    with actforge.load(bundle_copy) as model:
        assert model.generate(prompt_ids, 8) == [
            full_outputs[0][: full_outputs[0].index(eos_token_id) + 1],
            full_outputs[1],
        ]


def test_sampling_is_seeded_and_does_not_depend_on_the_batch(loaded):
    first, other = create_prompts(6, 11)
    batched = loaded.generate([first, other], 16, temperature=1.5, seed=3)
    assert batched[0] == loaded.generate(first, 16, temperature=1.5, seed=3)
    assert batched[0] != loaded.generate(first, 16, temperature=1.5, seed=4)
    assert loaded.generate(first, 16, top_k=1) == loaded.generate(first, 16, top_p=1e-6) == loaded.generate(first, 16)


@pytest.mark.parametrize(
    ("options", "probabilities"),
    [
        ({"temperature": 0.5}, [0.25, 0.09, 0.0225, 0.0025]),
        ({"top_k": 3}, [0.5, 0.3, 0.15, 0]),
        ({"top_p": 0.75}, [0.5, 0.3, 0, 0]),
    ],
)
def test_sampled_token_frequencies_match_their_probabilities(options, probabilities):
    sampler, scores = Sampler(**options, seed=0), np.log([0.5, 0.3, 0.15, 0.05])
    generator = sampler.create_rng(0)
    frequencies = np.bincount([sampler.select_token(scores, generator) for _ in range(3000)], minlength=4) / 3000
    assert frequencies == pytest.approx(np.array(probabilities) / sum(probabilities), abs=0.025)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate([[259]]), "from 0 to 258"),
        (lambda model: model.generate([[0.5]]), "string or a list of token ids"),
        (lambda model: model.generate("a", -1), "max_new_tokens"),
        (lambda model: model.generate("a", temperature=-1), "temperature"),
        (lambda model: model.generate("a", topk=3), "Did you mean 'top_k'"),
        (lambda model: model.generate([{"content": "a"}], chat=True), "Each message"),
        (lambda model: model.generate("\ud800"), "not valid Unicode"),
        (lambda model: model(np.ones((1, 1), int)), "generates text"),
    ],
)
def test_invalid_calls_report_their_cause(loaded, call, message):
    with pytest.raises(actforge.InputError, match=message):
        call(loaded)


def test_stream_continues_after_another_call(mistral, loaded):
    stream = loaded.stream([5, 6], 8)
    first_token = next(stream)
    loaded.generate([7], 1)
    assert [first_token, *stream] == generate_greedy(mistral, [5, 6], 8)


def test_generate_command_streams_without_torch(directory, loaded):
    script = "import sys; sys.modules.update(torch=None, transformers=None); import actforge.__main__"
    command = (
        sys.executable,
        "-c",
        script,
        "generate",
        directory / "out/fp32",
        "--chat",
        "hello",
        "--max-new-tokens",
        "9",
    )
    assert subprocess.check_output(command).decode() == loaded.generate("hello", 9, chat=True) + "\n"
    assert "several bundles" in run_cli("generate", directory / "out", "a").err
    assert json.loads(run_cli("generate", directory / "out/fp32", "a", "--json").out) == {"text": loaded.generate("a")}


def test_verdict_covers_the_full_context_and_reports_text_metrics(bundle_copy):
    manifest = bundle_copy.manifest
    assert next(case for case in manifest.cases if case.role == "largest").output_shapes == [(1, 64, 259)]
    assert "perplexity" in manifest.verdict.format_task_metrics()
    assert "greedy text" in manifest.verdict.format_task_metrics()
    assert {spec.dtype for spec in manifest.inputs if spec.name in manifest.feedback.values()} == {"float16"}
    assert manifest.plan.fused_attention_count == manifest.plan.attentions == 2
    assert manifest.trace.modules
    assert ort.InferenceSession(bundle_copy.path / "model.onnx").get_outputs()[0].shape == ["rows", 1, 259]


def offset_position_by_one(graph):
    """Add 1 to the rotary embedding's positions, only when decoding continues from a non-empty cache."""
    node = next(node for node in graph if "rotary_emb" in edit.get_module_path(node) and node.op_type == "Unsqueeze")
    op = edit.Tape(node)
    offset = op.Unsqueeze(op.Min(graph.inputs[1], np.array(1)), np.array([1]))
    node.replace_input_with(0, op.Add(node.inputs[0], offset))


def corrupt_cache_row(graph):
    """In one layer, never append a new token's values to the cache of the batch's second row."""
    node = [node for node in graph if node.op_type == "TensorScatter"][-1]
    op = edit.Tape(node)
    rows = op.Slice(op.add_constant(np.array([1, 0, 1])), np.array([0]), op.Shape(node.inputs[2]))
    node.replace_input_with(2, op.Mul(node.inputs[2], rows))


def widen_sliding_window(graph):
    node = next(node for node in graph if node.op_type == "Sub" and edit.get_const_scalar(node.inputs[1]) == 6)
    edit.set_constant(node, 1, np.array(7))


@pytest.mark.parametrize("fault", [offset_position_by_one, corrupt_cache_row, widen_sliding_window])
def test_validation_detects_an_injected_fault(bundle_copy, fault):
    inject_fault(bundle_copy, fault)
    with pytest.raises(actforge.DeployError, match="relative error"):
        actforge.validate(bundle_copy, require="simulation")


def test_new_text_is_validated_through_the_cache_against_the_stored_reference_graph(directory, bundle_copy):
    inject_fault(bundle_copy, offset_position_by_one)
    with pytest.raises(actforge.DeployError) as exception_info:
        actforge.validate(bundle_copy, eval_data=directory / "text.txt", max_samples=2, require="simulation")
    assert "relative error" in exception_info.value.result.bundle.manifest.later_evaluation.failures[0]
    assert actforge.validate(shutil.copytree(directory / "out/fp16", "sound"), eval_data=directory / "text.txt").passed


def test_bench_compares_token_latency_with_transformers_and_package_is_rejected(directory, bundle_copy):
    (bundle,) = actforge.bench(bundle_copy, f"hf:{directory / 'model'}", seconds=0.01)
    names = [timing.name for timing in bundle.manifest.latency.timings]
    assert names[-2:] == ["Transformers, first token", "Transformers, each further token"]
    assert "tokens a second" in bundle.manifest.latency.notes[0]
    with pytest.raises(actforge.InputError, match="generates text"):
        actforge.package(bundle_copy, triton="repository")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "deepseek_v3"])
def test_other_families_match_transformers(family):
    model, prompt_ids = create_tiny_model(family), create_prompts(1, 23, 7)
    with actforge.load(deploy_language_model(model, max_samples=4)) as loaded:
        assert loaded.generate(prompt_ids, 30) == [generate_greedy(model, prompt, 30) for prompt in prompt_ids]


@pytest.mark.slow
@pytest.mark.skipif(machine.get_local_gpu() is not None, reason="this machine has a GPU of its own")
def test_encoder_runs_once_and_steps_replay_a_cuda_graph_on_a_gpu():
    model, prompt_ids = create_tiny_model("t5"), create_prompts(4, 19)
    bundle = deploy_language_model(
        model, "fp32", actforge.export, data=create_token_data(model, 8, 12), context=24, out="out"
    )
    script = f"""
actforge.validate(actforge.build("out"), require="engine")
with actforge.load("out/fp32") as model:
    print(model.runner, model.generate({prompt_ids}, 12), model.generate({prompt_ids[0]}, 3), "torch" in sys.modules)
"""
    process = FakeGpuMachine("records").run_python(script)
    expected = [generate_greedy(model, prompt, 12) for prompt in prompt_ids]
    assert process.stdout.strip() == f"engine {expected} {expected[0][:3]} False"
    assert {"graph launched", "profile 1"} <= set(process.events)
    assert not any(
        "encoder" in edit.get_module_path(node) for node in bundle.load_model().graph if node.op_type == "MatMul"
    )
    (bundle.path / "encoder/model.engine").unlink()
    with pytest.raises(actforge.InputError, match=r"encoder/model.engine' is missing"):
        actforge.load(bundle.path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 65}, "from 8 to 64"),
        ({"min_shapes": "input_ids:2x2"}, "smallest shape is 1x1"),
        ({"max_shapes": "input_ids:2x32", "context": 16}, "context only 16"),
        ({"padding_mask": "attention_mask"}, "does not go with `generate=True`"),
    ],
)
def test_invalid_generation_options_are_rejected(options, message):
    with pytest.raises(actforge.InputError, match=message):
        deploy_language_model(create_tiny_model("llama"), entry_point=actforge.export, **options)


def test_only_a_language_model_generates(bundle):
    with pytest.raises(actforge.InputError, match="use `feedback=`"):
        actforge.export("swiglu", generate=True)
    with pytest.raises(actforge.InputError, match="with `generate=True`"), actforge.load(bundle) as model:
        model.generate("a")
