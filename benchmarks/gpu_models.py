"""Time full models through `actforge.load`, against a plain `.half()` engine and `torch.compile`. Needs a GPU.

The weights are random, so no network is needed and accuracy is not compared. Each model is prepared in its own
process, in parallel. The processes then use the GPU one at a time.
"""

from __future__ import annotations

import argparse
import copy
import multiprocessing
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import transformers
from measure import print_header, print_row
from peers.stock_engine import StockEngine
from peers.stock_export import FirstOutput

import actforge
from actforge.runtime.execution import timing

BATCH_SIZES, SEQUENCE_LENGTH, SAMPLE_COUNT = (1, 32), 256, 64
PROMPT_LENGTH, NEW_TOKEN_COUNT = 128, 64
TIMING_SECONDS = 0.3

Timers = dict[tuple[str, str], Callable[[], float]]
"""Maps (workload, implementation) to a function that returns the median latency in milliseconds."""


@dataclass(frozen=True)
class Workload:
    model: torch.nn.Module
    samples: dict[str, torch.Tensor]


def create_image_workload(name: str) -> Workload:
    return Workload(timm.create_model(name).eval(), {"x": torch.randn(SAMPLE_COUNT, 3, 224, 224)})


def create_bert_workload() -> Workload:
    model = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False).eval()
    input_ids = torch.randint(1000, 30000, (SAMPLE_COUNT, SEQUENCE_LENGTH))
    return Workload(model, {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)})


def time_on_stream(call: Callable[[], object]) -> float:
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream), torch.no_grad():
        return float(np.median(timing.measure_latencies(lambda _: call(), [None], TIMING_SECONDS, stream.cuda_stream)))


def deploy_and_load(model: torch.nn.Module, example: Any, directory: Path, **options: Any) -> dict[str, Any]:
    """Random weights can miss the tolerance, so a failed bundle is timed too, and labeled."""
    try:
        result = actforge.deploy(model, example, out=directory, require="engine", **options)
    except actforge.DeployError as error:
        result = error.result
        print(error, flush=True)
    return {
        f"actforge {bundle.manifest.precision}{'' if bundle.passed else ' (failed)'}": actforge.load(
            bundle, allow_failed=True
        )
        for bundle in result.bundles
    }


def prepare_forward_pass(workload: Workload, directory: Path) -> Timers:
    model, samples = workload.model, workload.samples

    def format_shapes(batch_size: int) -> dict[str, tuple[int, ...]]:
        return {name: (batch_size, *x.shape[1:]) for name, x in samples.items()}

    shapes = {"min_shapes": format_shapes(1), "opt_shapes": format_shapes(32), "max_shapes": format_shapes(32)}
    example = {name: x[:2] for name, x in samples.items()}
    bundles = deploy_and_load(model, example, directory, precision="fp16,int8", data=samples, **shapes)
    half = copy.deepcopy(model).half().cuda()
    half = FirstOutput(half, list(samples)) if len(samples) > 1 else half
    compiled, timers = torch.compile(half, dynamic=False, mode="reduce-overhead"), Timers()
    for batch_size in BATCH_SIZES:
        inputs = [x[:batch_size].cuda() for x in samples.values()]
        half_inputs = [x.half() if x.is_floating_point() else x for x in inputs]
        calls = {name: (loaded, inputs) for name, loaded in bundles.items()}
        calls["plain .half() engine"] = StockEngine(half, half_inputs, directory / f"plain{batch_size}.onnx"), []
        calls["torch.compile"] = compiled, half_inputs
        with torch.no_grad():
            compiled(*half_inputs)
        for name, (function, arguments) in calls.items():
            timers[f"batch {batch_size}", name] = lambda f=function, a=arguments: time_on_stream(lambda: f(*a))
    return timers


def prepare_generation(directory: Path) -> Timers:
    """Eight layers of Llama 3.2 1B's width. A plain engine has no cache, so Transformers is the only peer."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 8, "vocab_size": 32000}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, eos_token_id=None)
    model = transformers.LlamaForCausalLM(config).eval()
    input_ids = torch.randint(3, config.vocab_size, (16, PROMPT_LENGTH))
    data = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids)}
    options = {"generate": True, "context": 256, "data": data, "max_shapes": "input_ids:1x128"}
    bundles = deploy_and_load(model, {"input_ids": input_ids[:1]}, directory, precision="fp16,int4", **options)
    half, prompt = copy.deepcopy(model).half().cuda(), input_ids[:1].cuda()
    calls = {name: lambda x=x: x.generate(input_ids[0].tolist(), NEW_TOKEN_COUNT) for name, x in bundles.items()}
    settings = {"max_new_tokens": NEW_TOKEN_COUNT, "do_sample": False}
    # Transformers applies torch.compile to the decoding step when the cache is static.
    calls["torch.compile"] = lambda: half.generate(prompt, cache_implementation="static", **settings)
    calls["Transformers"] = lambda: half.generate(prompt, **settings)
    for call in calls.values():
        call()

    def time_generation(call: Callable[[], object]) -> float:
        timestamps = [time.perf_counter()]
        for _ in range(3):
            call()
            timestamps.append(time.perf_counter())
        return float(np.median(np.diff(timestamps))) * 1e3

    return {(f"{NEW_TOKEN_COUNT} tokens", name): lambda c=call: time_generation(c) for name, call in calls.items()}


MODELS: dict[str, Callable[[Path], Timers]] = {
    "ResNet-50": lambda directory: prepare_forward_pass(create_image_workload("resnet50"), directory),
    "BERT-base": lambda directory: prepare_forward_pass(create_bert_workload(), directory),
    "ViT-B": lambda directory: prepare_forward_pass(create_image_workload("vit_base_patch16_224"), directory),
    "Llama": prepare_generation,
}


def benchmark_model(name: str, barrier: Any, gpu_lock: Any) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(max(1, multiprocessing.cpu_count() // barrier.parties))
    start, timers = time.monotonic(), Timers()
    with tempfile.TemporaryDirectory() as directory:
        try:
            timers = MODELS[name](Path(directory))
            print(f"{name} was prepared in {time.monotonic() - start:.0f} s.", flush=True)
        except Exception:
            traceback.print_exc()
        barrier.wait()
        with gpu_lock:
            for (workload, implementation), timer in timers.items():
                print_row([name, workload, implementation, f"{timer():.3f}"])
    raise SystemExit(not timers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", default=list(MODELS), choices=MODELS)
    names, context = parser.parse_args().only, multiprocessing.get_context("spawn")
    barrier, gpu_lock = context.Barrier(len(names)), context.Lock()
    print_header("Model", "Workload", "Implementation", "Median ms")
    processes = [context.Process(target=benchmark_model, args=(name, barrier, gpu_lock)) for name in names]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    raise SystemExit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main()
