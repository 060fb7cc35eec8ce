"""The GPU baseline: torch.onnx.export of a `.half()` model, built for one static shape and run as a CUDA graph."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import tensorrt_rtx as trt
import torch

LOGGER = trt.Logger(trt.Logger.ERROR)


class StockEngine:
    def __init__(self, model: torch.nn.Module, inputs: Sequence[torch.Tensor], onnx_path: Path) -> None:
        torch.onnx.export(model.eval(), tuple(inputs), onnx_path, verbose=False)
        builder = trt.Builder(LOGGER)
        network = builder.create_network()
        parser = trt.OnnxParser(network, LOGGER)
        if not parser.parse_from_file(str(onnx_path)):
            raise RuntimeError(str(parser.get_error(0)))
        serialized_engine = builder.build_serialized_network(network, builder.create_builder_config())
        self._runtime = trt.Runtime(LOGGER)
        self._engine = self._runtime.deserialize_cuda_engine(serialized_engine)
        self._context = self._engine.create_execution_context()
        with torch.no_grad():
            self._tensors = [*inputs, torch.empty_like(model(*inputs), memory_format=torch.contiguous_format)]
        for name, tensor in zip(self._engine, self._tensors, strict=True):
            self._context.set_tensor_address(name, tensor.data_ptr())
        stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        self._context.execute_async_v3(stream.cuda_stream)
        stream.synchronize()
        with torch.cuda.graph(self._graph, stream=stream):
            self._context.execute_async_v3(stream.cuda_stream)

    def __call__(self) -> torch.Tensor:
        self._graph.replay()
        return self._tensors[-1]
