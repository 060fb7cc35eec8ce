"""Convert a finished graph's inputs and outputs to FP16, which removes a Cast from each.

y = Cast(f(Cast(x:f32, FLOAT16)), FLOAT)    ->    y:f16 = f(x:f16)
"""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from ... import cleanup, edit
from ...edit import FLOAT, HALF, get_input, match_producer


def convert_io_to_fp16(model: ir.Model, fp32_names: Collection[str]) -> None:
    """The inputs and outputs in `fp32_names` keep their type."""
    graph = model.graph
    for x in [value for value in graph.inputs if value.dtype == FLOAT and value.name not in fp32_names]:
        casts = [node for node in x.consumers() if node.op_type == "Cast" and node.outputs[0].dtype == HALF]
        x.type = ir.TensorType(HALF)
        fp32_value = edit.Tape(graph[0]).Cast(x, to=FLOAT)
        edit.replace_uses(x, fp32_value, exclude=[fp32_value.producer(), *casts])
        for cast in casts:
            edit.replace_uses(cast.outputs[0], x)
    for y in [value for value in graph.outputs if value.dtype == FLOAT and value.name not in fp32_names]:
        cast = match_producer(y, "Cast")
        fp16_value = get_input(cast) if cast and get_input(cast).dtype == HALF else None
        if fp16_value is None or fp16_value.producer() is None or fp16_value.is_graph_output():
            fp16_value = edit.Tape(graph[-1], after=True).Cast(y, to=HALF)
        edit.replace_uses(y, fp16_value, exclude=y.consumers())
    cleanup.finalize_graph(model)
