"""Throughput and perplexity of an INT4 bundle on the CPU backend, compared with Transformers and llama.cpp.

BUNDLE comes from `actforge deploy hf:REPO --backend onnxruntime-cpu --precision int4 --generate --data TEXT`.
"""

from __future__ import annotations

import argparse
import functools
import json
import subprocess
from pathlib import Path

import numpy as np
import torch
import transformers
from measure import print_header, print_row

import actforge
from actforge.runtime.execution.onnx_runtime import CpuRunner
from actforge.runtime.execution.timing import compare_latencies
from actforge.runtime.generation.decoder import Decoder

PROMPT_LENGTH, NEW_TOKEN_COUNT, BATCH_SIZES = 16, 48, (1, 4)
WINDOW_COUNT, WINDOW_LENGTH = 8, 256


def compute_perplexity(logits: np.ndarray, windows: np.ndarray) -> float:
    scores, targets = torch.from_numpy(logits).flatten(0, 1), torch.from_numpy(windows[:, 1:]).flatten()
    return float(torch.nn.functional.cross_entropy(scores, targets).exp())


def measure_llama_cpp(program: Path, gguf: Path, threads: int) -> float:
    """Return tokens per second for one sequence, without a prompt."""
    command = [program, "-m", gguf, "-t", threads, "-p", 0, "-n", NEW_TOKEN_COUNT, "-r", 3, "-o", "json"]
    return json.loads(subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout)[0]["avg_ts"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("text", type=Path, help="text that was not used for calibration")
    parser.add_argument("--llama-bench", type=Path, nargs=2, metavar=("PROGRAM", "GGUF"))
    args = parser.parse_args()
    bundle = actforge.Bundle.open(args.bundle)
    repo = bundle.manifest.source.removeprefix("hf:")
    model = transformers.AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32).eval()
    ids = transformers.AutoTokenizer.from_pretrained(repo)(args.text.read_text()[:20_000]).input_ids
    windows = np.array(ids[: WINDOW_COUNT * WINDOW_LENGTH]).reshape(WINDOW_COUNT, WINDOW_LENGTH)
    print_header("Threads", "Batch", "Transformers", "llama.cpp", "actforge", "Times Transformers")
    for threads in sorted({1, torch.get_num_threads()}):
        torch.set_num_threads(threads)
        with actforge.load(bundle, threads=threads) as loaded:
            loaded.bundle.manifest.generation.stop_tokens = []
            model.generation_config.eos_token_id = None
            for batch_size in BATCH_SIZES:
                prompts = windows[:batch_size, :PROMPT_LENGTH]
                calls = [
                    functools.partial(model.generate, torch.tensor(prompts), max_new_tokens=NEW_TOKEN_COUNT),
                    functools.partial(loaded.generate, prompts.tolist(), NEW_TOKEN_COUNT),
                ]
                baseline_throughput, actforge_throughput = (
                    batch_size * NEW_TOKEN_COUNT * 1e6 / x for x in compare_latencies(calls, 0)
                )
                has_peer = args.llama_bench and batch_size == 1
                peer = f"{measure_llama_cpp(*args.llama_bench, threads):.1f}" if has_peer else ""
                print_row(
                    [
                        threads,
                        batch_size,
                        f"{baseline_throughput:.1f}",
                        peer,
                        f"{actforge_throughput:.1f}",
                        f"{actforge_throughput / baseline_throughput:.2f}",
                    ]
                )
    with CpuRunner(bundle) as runner, torch.no_grad():
        decoder = Decoder(runner, WINDOW_COUNT)
        logits = np.stack([decoder.advance(windows[:, [index]]) for index in range(WINDOW_LENGTH - 1)], axis=1)
        expected = compute_perplexity(model(torch.from_numpy(windows[:, :-1])).logits.numpy(), windows)
    print(f"Perplexity: {compute_perplexity(logits, windows):.2f}, and Transformers' {expected:.2f}.")


if __name__ == "__main__":
    main()
