"""Compare export time with calibration on the GPU and on the CPU. The models have random weights and data."""

from __future__ import annotations

import argparse
import tempfile
import time
from typing import Any
from unittest import mock

import timm
import torch
import transformers
from measure import print_header, print_row

import actforge
from actforge.exporters.calibration import devices

IMAGE_COUNT, WINDOW_COUNT, SEQUENCE_LENGTH = 192, 32, 256
LLAMA_CONFIG = {"hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 6, "num_attention_heads": 12}
CASES = ("resnet50:int8", "vit_small_patch16_224:int8", "llama:int8", "llama:int4")


def create_model_and_data(name: str) -> tuple[torch.nn.Module, Any, Any]:
    torch.manual_seed(0)
    if name == "llama":
        config = transformers.LlamaConfig(vocab_size=8192, use_cache=False, **LLAMA_CONFIG)
        ids = torch.randint(8192, (WINDOW_COUNT, SEQUENCE_LENGTH))
        return transformers.LlamaForCausalLM(config).eval(), {"input_ids": ids[:1]}, {"input_ids": ids}
    images = torch.randn(IMAGE_COUNT, 3, 224, 224) + torch.randn(IMAGE_COUNT, 3, 1, 1)
    return timm.create_model(name).eval(), images[:2], images


def time_export(case: str, on_gpu: bool) -> tuple[float, float]:
    """Return the total export time and the calibration time, in seconds."""
    name, precision = case.split(":")
    (model, example, data), durations = create_model_and_data(name), []

    def time_calibration(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = devices.run_on_fastest_device(*arguments)
        durations.append(time.perf_counter() - start)
        return result

    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(devices, "is_gpu_usable", lambda: on_gpu),
        mock.patch("actforge.exporters.calibration.calibrator.run_on_fastest_device", time_calibration),
    ):
        start = time.perf_counter()
        actforge.export(model, example, data=data, precision=precision, out=directory)
        return time.perf_counter() - start, sum(durations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help="a timm model or `llama`, a colon and a precision")
    cases = parser.parse_args().cases
    if not devices.is_gpu_usable():
        raise SystemExit("This benchmark needs an NVIDIA GPU, and a torch that can use it.")
    actforge.export("gelu", out=(warm_up := tempfile.TemporaryDirectory()).name)
    warm_up.cleanup()
    print_header("Model", "Export, GPU", "Of that measuring", "Export, CPU", "Of that measuring")
    for case in cases:
        print_row([case, *(f"{seconds:.1f} s" for on_gpu in (True, False) for seconds in time_export(case, on_gpu))])


if __name__ == "__main__":
    main()
