"""Quantize the stock export to INT8 for a CPU, with ONNX Runtime's quantizer or with NNCF for OpenVINO."""

from __future__ import annotations

import contextlib
import importlib
import io
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

Feed = dict[str, np.ndarray]


def split_rows(samples: Feed) -> Iterator[Feed]:
    for index in range(len(next(iter(samples.values())))):
        yield {name: array[index : index + 1] for name, array in samples.items()}


def quantize_with_onnxruntime(source: Path, destination: Path, samples: Feed | None) -> None:
    """Static U8S8 with `samples`, and dynamic without. `reduce_range` avoids saturation on a CPU without VNNI."""
    model, settings = onnx.load(source), {"per_channel": True, "reduce_range": True}
    del model.graph.value_info[:]  # The quantizer transposes the weights of a Gemm, and keeps their recorded shapes.
    if samples is None:
        quantization.quantize_dynamic(model, destination, op_types_to_quantize=["MatMul"], **settings)
        return
    feeds = split_rows(samples)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Feed | None:
            return next(feeds, None)

    quantization.quantize_static(
        model, destination, Reader(), activation_type=quantization.QuantType.QUInt8, **settings
    )


def quantize_with_nncf(source: Path, destination: Path, samples: Feed, is_transformer: bool) -> None:
    nncf, openvino = map(importlib.import_module, ("nncf", "openvino"))
    feeds, model_type = list(split_rows(samples)), nncf.ModelType.TRANSFORMER if is_transformer else None
    with contextlib.redirect_stdout(io.StringIO()):
        model = openvino.Core().read_model(source)
        model = nncf.quantize(model, nncf.Dataset(feeds), model_type=model_type, subset_size=len(feeds))
    openvino.save_model(model, destination, compress_to_fp16=False)


def open_openvino(path: Path, threads: int) -> Callable[[Feed], np.ndarray]:
    core = importlib.import_module("openvino").Core()
    compiled = core.compile_model(path, "CPU", {"INFERENCE_NUM_THREADS": threads})
    return lambda feed: compiled(feed)[0]
