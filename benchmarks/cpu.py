"""Latency and accuracy of the CPU backend, compared with PyTorch, ONNX Runtime's quantizer and OpenVINO.

DATA is as for accuracy.py. All implementations of a row run interleaved in one process, so that a change in system
load affects them equally. OpenVINO's column needs the packages `openvino` and `nncf`.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import logging
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from accuracy import Case, load_peer_samples
from measure import ACTFORGE, BENCHMARKS_DIRECTORY, print_header, print_row, run_process
from peers import cpu_quantize
from peers.stock_export import load_source_model

import actforge
from actforge.runtime.execution.timing import compare_latencies

Feed = dict[str, np.ndarray]
Call = Callable[[Feed], np.ndarray]
CASES = {
    "ResNet-18": Case("timm:resnet18.a1_in1k", "image"),
    "MobileNetV2": Case("timm:mobilenetv2_100.ra_in1k", "image"),
    "MobileNetV3-Small": Case("timm:mobilenetv3_small_100.lamb_in1k", "image"),
    "EfficientNet-B0": Case("timm:efficientnet_b0.ra_in1k", "image"),
    "MiniLM-L6": Case("hf:sentence-transformers/all-MiniLM-L6-v2", "encoder", auto_class="AutoModel"),
    "BERT-base": Case("hf:google-bert/bert-base-uncased", "lm", auto_class="AutoModelForMaskedLM"),
    "ViT-B": Case("hf:google/vit-base-patch16-224", "image", auto_class="AutoModelForImageClassification"),
}
IMPLEMENTATIONS = ("PyTorch", "ONNX Runtime FP32", "ONNX Runtime INT8", "OpenVINO INT8", "actforge")
BATCH_SIZES, SEQUENCE_LENGTH, TIMING_SECONDS = (1, 4), 128, 2


def load_samples(case: Case, data: Path, split: str, count: int) -> Feed:
    if case.kind == "image":
        return load_peer_samples(case, data / "photos" / split, count)
    samples = load_peer_samples(case, data / "text" / f"{split}.txt", count)
    # The last token of each window is the separator.
    return {name: np.hstack([x[:, : SEQUENCE_LENGTH - 1], x[:, -1:]]) for name, x in samples.items()}


def prepare_files(case: Case, data: Path, bundle: Path) -> None:
    """Create `bundle` and the peers' models in its parent directory, reusing files that already exist."""
    directory = bundle.parent
    if not bundle.exists():
        calibration = data / ("photos/calibration" if case.kind == "image" else "text/calibration.txt")
        options = "--backend", "onnxruntime-cpu", "--precision", bundle.name, "--data", calibration, "--out", directory
        run_process(*ACTFORGE, "deploy", case.source, *options)
    if not (stock_onnx_path := directory / "stock.onnx").exists():
        run_process(
            sys.executable,
            BENCHMARKS_DIRECTORY / "peers/stock_export.py",
            case.source,
            stock_onnx_path,
            case.auto_class,
        )
    is_cnn = case.source.startswith("timm:")
    samples = load_samples(case, data, "calibration", 64 if is_cnn else 8)
    if not (directory / "peer.onnx").exists():
        cpu_quantize.quantize_with_onnxruntime(stock_onnx_path, directory / "peer.onnx", samples if is_cnn else None)
    if importlib.util.find_spec("nncf") and not (directory / "openvino.xml").exists():
        cpu_quantize.quantize_with_nncf(stock_onnx_path, directory / "openvino.xml", samples, is_transformer=not is_cnn)


def open_session(path: Path, threads: int) -> Call:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Idle sessions must leave the cores free.
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)[0]


def open_implementations(model: torch.nn.Module, bundle: Path, threads: int) -> dict[str, Call]:
    directory = bundle.parent
    torch.set_num_threads(threads)

    @torch.inference_mode()
    def run_pytorch(feed: Feed) -> np.ndarray:
        return model(*map(torch.from_numpy, feed.values())).numpy()

    files = {
        "ONNX Runtime FP32": "stock.onnx",
        "ONNX Runtime INT8": "peer.onnx",
        "actforge": f"{bundle.name}/model.onnx",
    }
    calls = {"PyTorch": run_pytorch} | {name: open_session(directory / file, threads) for name, file in files.items()}
    if (directory / "openvino.xml").exists():
        calls["OpenVINO INT8"] = cpu_quantize.open_openvino(directory / "openvino.xml", threads)
    return calls


def describe_accuracy(case: Case, actual: np.ndarray, expected: np.ndarray) -> str:
    """Compare encoders by their normalized mean-pooled embedding, and logits after subtracting each row's mean."""
    if case.kind == "encoder":
        pooled = [y.mean(1) if y.ndim == 3 else y for y in (actual, expected)]
        actual, expected = (y / np.linalg.norm(y, axis=1, keepdims=True) for y in pooled)
        return f"{np.linalg.norm(actual - expected) / np.linalg.norm(expected):.1%} error"
    actual, expected = (y - y.mean(-1, keepdims=True) for y in (actual, expected))
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    return f"{np.mean(actual.argmax(-1) == expected.argmax(-1)):.1%}, {error:.1%} error"


def benchmark_case(name: str, data: Path, bundle: Path, thread_counts: list[int]) -> list[float]:
    """Print the latency rows and the accuracy row. Return the speed-up over PyTorch of each latency row."""
    case, speedups = CASES[name], list[float]()
    prepare_files(case, data, bundle)
    model, example = load_source_model(case.source, case.auto_class)
    samples = load_samples(case, data, "evaluation", 250 if case.source.startswith("timm:") else 16)
    samples = {input_name: samples[input_name] for input_name in example}

    def select_rows(start: int, count: int) -> Feed:
        return {input_name: x[start : start + count] for input_name, x in samples.items()}

    calls = dict[str, Call]()
    for threads in thread_counts:
        calls = open_implementations(model.eval(), bundle, threads)
        for batch_size in BATCH_SIZES:
            feed = select_rows(0, batch_size)
            bound_calls = [lambda call=call, feed=feed: call(feed) for call in calls.values()]
            latencies = dict(zip(calls, compare_latencies(bound_calls, TIMING_SECONDS), strict=True))
            speedups.append(latencies["PyTorch"] / latencies["actforge"])
            cells = [f"{latencies[x] / 1e3:.1f}" if x in latencies else "" for x in IMPLEMENTATIONS]
            print_row([name, threads, batch_size, *cells])
    del calls["ONNX Runtime FP32"]
    starts = range(0, len(next(iter(samples.values()))), 2)
    outputs = {x: np.concatenate([call(select_rows(start, 2)) for start in starts]) for x, call in calls.items()}
    expected = outputs.pop("PyTorch")
    cells = [describe_accuracy(case, outputs[x], expected) if x in outputs else "" for x in IMPLEMENTATIONS]
    print_row([name, "accuracy", f"{actforge.Bundle.open(bundle).manifest.low_precision_fraction:.0%} INT8", *cells])
    return speedups


def measure_load_overhead(directory: Path) -> None:
    """Time `actforge.load` against a plain session, on a minimal model so that the overhead exceeds the noise."""
    bundle = actforge.deploy("relu", hidden=8, backend="onnxruntime-cpu", out=directory).bundle
    session = onnxruntime.InferenceSession(bundle.path / "model.onnx", providers=["CPUExecutionProvider"])
    x = np.ones((1, 8), np.float32)
    with actforge.load(bundle) as loaded:
        load_latency, session_latency = compare_latencies(
            [lambda: loaded(x), lambda: session.run(None, {"x": x})], TIMING_SECONDS
        )
    print(f"`load` takes {load_latency:.0f} µs a call, and the bare session {session_latency:.0f} µs.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="*", default=list(CASES), choices=CASES)
    parser.add_argument("--keep", type=Path, help="a directory for the graphs; existing files are reused")
    parser.add_argument("--precision", default="auto", choices=("auto", "int8"))
    args, thread_counts = parser.parse_args(), sorted({1, torch.get_num_threads()})
    logging.disable(logging.WARNING)
    print_header("Model", "Threads", "Batch", *IMPLEMENTATIONS)
    with contextlib.nullcontext(args.keep) if args.keep else tempfile.TemporaryDirectory() as directory:
        speedups = [
            benchmark_case(name, args.data, Path(directory, name, args.precision), thread_counts) for name in args.only
        ]
        measure_load_overhead(Path(directory, "overhead"))
    means = [statistics.geometric_mean(column) for column in zip(*speedups, strict=True)]
    print("Geometric mean of the speed-ups over PyTorch, for each row of a model:", *(f"{x:.2f}" for x in means))


if __name__ == "__main__":
    main()
