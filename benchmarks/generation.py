"""Benchmarks of text generation bundles.

python benchmarks/generation.py text REPO      greedy text at FP32, compared with Transformers'
python benchmarks/generation.py cache REPO     simulated generation after 512 tokens, with the cache and without
python benchmarks/generation.py sampling REPO  CPU time to sample a token, compared with Transformers' warpers
python benchmarks/generation.py large DIR      write a Llama of 1.2 billion random weights, and some tokens
"""

import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import actforge
from actforge.runtime.generation.sampling import Sampler

SAMPLING_VOCABULARY_SIZE = 152_000
NEW_TOKEN_COUNT = 64
PROMPTS = [
    "Hello",
    "The capital of France is",
    "Translate to German: The harbour froze in January, and the ferries stayed in port until the thaw.",
    "Write a long story about a fox. " + "The fox lived at the edge of a wood, and was often hungry. " * 12,
    "def mean(values):\n",
]


def compare_greedy_text(repo: str) -> None:
    config, tokenizer = transformers.AutoConfig.from_pretrained(repo), transformers.AutoTokenizer.from_pretrained(repo)
    auto_class = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    model, expected = auto_class.from_pretrained(repo, dtype=torch.float32), []
    for prompt in PROMPTS:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        output_ids = model.generate(ids, max_new_tokens=NEW_TOKEN_COUNT, do_sample=False)[0]
        expected.append(
            tokenizer.decode(output_ids[0 if config.is_encoder_decoder else ids.shape[1] :], skip_special_tokens=True)
        )
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        result = actforge.deploy(f"hf:{repo}", generate=True, precision="fp32", context=512, out=directory)
        seconds = time.perf_counter() - start
        with actforge.load(result) as loaded:
            texts = loaded.generate(PROMPTS, max_new_tokens=NEW_TOKEN_COUNT)
    match_count = sum(actual == reference for actual, reference in zip(texts, expected, strict=True))
    print(f"{repo}: {match_count} of {len(PROMPTS)} texts are equal; deployed in {seconds:.0f} s")


def benchmark_cache(repo: str) -> None:
    """Without a cache no token is faster than the first, so a few timed calls give a lower bound."""
    ids = np.random.default_rng(0).integers(100, 1000, (1, 512))
    with tempfile.TemporaryDirectory() as directory:
        options = {"precision": "fp32", "max_shapes": "input_ids:1x576"}
        cached = actforge.export(f"hf:{repo}", generate=True, out=Path(directory, "cached"), **options)
        uncached = actforge.export(f"hf:{repo}", out=Path(directory, "plain"), **options)
        cached.bundle.manifest.generation.stop_tokens = []
        cached.bundle.save()
        with actforge.load(cached, require="simulation", allow_failed=True) as loaded:
            start = time.perf_counter()
            loaded.generate(ids[0], NEW_TOKEN_COUNT)
            with_cache = time.perf_counter() - start
        with actforge.load(uncached, require="simulation", allow_failed=True) as loaded:
            times = []
            for _ in range(4):
                start = time.perf_counter()
                loaded(ids, np.ones_like(ids))
                times.append(time.perf_counter() - start)
    without_cache = min(times) * NEW_TOKEN_COUNT
    print(
        f"{NEW_TOKEN_COUNT} tokens take {with_cache:.1f} s with the cache, and at least "
        f"{without_cache:.0f} s without it."
    )


def benchmark_sampling(repo: str) -> None:
    """Use the logits of each position of `PROMPTS`. A smaller vocabulary is extended from the lower half of each."""
    tokenizer, rng = transformers.AutoTokenizer.from_pretrained(repo), np.random.default_rng(0)
    model, rows = transformers.AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32), []
    for prompt in PROMPTS:
        with torch.inference_mode():
            logits = model(tokenizer(prompt, return_tensors="pt").input_ids[:, :20]).logits[0].numpy()
        for row in logits:
            extension = rng.choice(row[row < np.median(row)], max(0, SAMPLING_VOCABULARY_SIZE - len(row)))
            rows.append(np.concatenate([row, extension]))
    print(f"CPU time for {len(rows)} rows of {len(rows[0]):,} logits, as mean (maximum):")
    for options in (
        {"top_p": 0.9},
        {"temperature": 0.7, "top_p": 0.95},
        {"temperature": 1.5, "top_p": 0.95},
        {"temperature": 0.7},
        {"temperature": 0.2},
        {"top_k": 50},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.8},
    ):
        compare_sampling_time(options, rows)


def compare_sampling_time(options: dict[str, Any], rows: Sequence[np.ndarray]) -> None:
    warper_classes = {
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
    }
    warpers = transformers.LogitsProcessorList([warper_classes[name](value) for name, value in options.items()])
    sampler, rng = Sampler(**options), np.random.default_rng(0)
    actual = measure_cpu_time(lambda row: sampler.select_token(row, rng), rows)
    warping = measure_cpu_time(lambda row: warpers(None, torch.from_numpy(row)[None]), rows)
    print(f"{options}: actforge {actual}; Transformers' warpers, without the draw, {warping}")


def measure_cpu_time(function: Callable[[np.ndarray], object], rows: Sequence[np.ndarray]) -> str:
    function(rows[0])
    milliseconds = []
    for row in rows:
        start = time.process_time()
        function(row)
        milliseconds.append(1000 * (time.process_time() - start))
    return f"{np.mean(milliseconds):.2f} ms ({max(milliseconds):.2f})"


def save_large_model(directory: str) -> None:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(directory)
    ids = np.random.default_rng(0).integers(config.vocab_size, size=(16, 32))
    np.savez(Path(directory, "tokens.npz"), input_ids=ids, attention_mask=np.ones_like(ids))


if __name__ == "__main__":
    commands = {
        "text": compare_greedy_text,
        "cache": benchmark_cache,
        "sampling": benchmark_sampling,
        "large": save_large_model,
    }
    commands[sys.argv[1]](sys.argv[2])
