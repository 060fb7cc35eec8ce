"""INT8 for a graph with no weighted layer, such as a standalone activation: its inputs and outputs are quantized.

y = Gelu(x)    ->    y = DQ(Q(Gelu(DQ(Q(x)))))
"""

from __future__ import annotations

import itertools
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from ....runtime.formats import INT8
from ....runtime.shapes import Feed
from ....runtime.validation.exhaustive import list_dequantized_int8_values
from ... import edit
from ...edit import get_name, skip_data_movement
from ..measurements import CalibrationStats, Calibrator
from ..quantizers.scales import round_scale_to_fp16
from .insert import quantize_dequantize

_CLIP_RATIOS = [1.0, 0.85, 0.7, 0.6, *(2.0**-k for k in range(1, 8))]
"""Candidate input ranges, as fractions of the calibrated range. A saturating function needs only a small one."""
_TARGET_ERROR = 0.03
"""A third of the default budget. A smaller range with an even lower error would only clip unseen inputs."""
_MAX_ERROR_RATIO = 1.25
"""If no range meets `_TARGET_ERROR`, a larger range may have this many times the minimum error."""
_RANGE_MARGIN = 1.15
"""Unseen samples exceed the range of a few thousand calibration samples by about this factor."""
_SEARCH_BATCH_COUNT = 4
"""A per-tensor scale needs few samples."""


def quantize_graph_io(
    model: ir.Model, calibrator: Calibrator, stats: CalibrationStats, elementwise: bool, fp32_consumers: Collection[str]
) -> dict[str, float]:
    """Quantize the float inputs and outputs in place, and return their scales by name.

    A softmax output is not quantized, since most of its values would round to zero.
    """
    graph = model.graph
    inputs = [value for value in graph.inputs if value.dtype == edit.FLOAT and value.uses()]
    outputs = {index: value for index, value in enumerate(graph.outputs) if value.dtype == edit.FLOAT}
    feeds = list(itertools.islice(calibrator.iter_feeds(), _SEARCH_BATCH_COUNT))
    quantized_indices = {
        index for index, value in outputs.items() if not edit.match_producer(skip_data_movement(value), "Softmax")
    }
    expected_outputs = [calibrator.run(model, feed) for feed in feeds]

    def evaluate_clip_ratio(clip_ratio: float) -> tuple[float, dict[str, float]]:
        amax_by_name = {get_name(value): stats.ranges[get_name(value)].amax for value in inputs}
        scales = {
            name: float(round_scale_to_fp16(amax * _RANGE_MARGIN * clip_ratio / INT8.max_value))
            for name, amax in amax_by_name.items()
        }
        results = [
            calibrator.run(
                model,
                feed
                | {
                    input_name: _simulate_int8(feed[input_name], input_scale)
                    for input_name, input_scale in scales.items()
                },
            )
            for feed in feeds
        ]
        exhaustive_results = [calibrator.run(model, _create_exhaustive_feed(feeds[0], scales))] if elementwise else []
        error = 0.0
        for index, value in outputs.items():
            # An elementwise function's output range is known exactly, from its 256 inputs.
            output_amax = max(float(np.abs(result[index]).max()) for result in exhaustive_results or results)
            pairs = [
                (result[index], expected[index]) for result, expected in zip(results, expected_outputs, strict=True)
            ]
            if index in quantized_indices:
                scale = scales[get_name(value)] = float(
                    round_scale_to_fp16(output_amax * (1 if elementwise else _RANGE_MARGIN) / INT8.max_value)
                )
                pairs = [(_simulate_int8(actual, scale), expected) for actual, expected in pairs]
            energy = sum(np.sum(expected**2.0, dtype=np.float64) for _, expected in pairs)
            error += sum(np.sum((actual - expected) ** 2.0, dtype=np.float64) for actual, expected in pairs) / (
                energy or 1
            )
        return float(np.sqrt(error)), scales

    # Select the largest range whose error is near the minimum, since unseen inputs may need it.
    attempts = []
    for clip_ratio in _CLIP_RATIOS:
        attempts.append(evaluate_clip_ratio(clip_ratio))
        if attempts[-1][0] <= _TARGET_ERROR:
            break
    min_error = min(error for error, _ in attempts)
    scales = next(scales for error, scales in attempts if error <= max(_MAX_ERROR_RATIO * min_error, _TARGET_ERROR))

    for value in (*inputs, *(outputs[index] for index in sorted(quantized_indices))):
        producer = value.producer()
        op = edit.Tape(producer, after=True) if producer else edit.Tape(graph[0])
        result = quantize_dequantize(op, value, np.asarray(scales[get_name(value)], np.float32))
        edit.replace_uses(
            value,
            result,
            exclude=value.consumers()
            if producer
            else [*op.nodes, *(x for x in value.consumers() if x.name in fp32_consumers)],
        )
    return scales


def _simulate_int8(array: np.ndarray, scale: float) -> np.ndarray:
    return (INT8.quantize(array / scale) * scale).astype(np.float32)


def _create_exhaustive_feed(example_feed: Feed, scales: dict[str, float]) -> Feed:
    """Create one row per INT8 value, so that every channel receives every value."""
    return {
        name: np.repeat(list_dequantized_int8_values(scale)[:, None], example_feed[name].shape[-1], 1)
        for name, scale in scales.items()
    }
