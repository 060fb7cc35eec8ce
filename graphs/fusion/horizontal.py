"""Horizontally fuse MatMuls that share an input and have block-quantized weights.

TensorRT does this only for static shapes, and kernel launch overhead is significant in a decode step.

    MatMul(x, DQ(a)), MatMul(x, DQ(b))    ->    Slices of MatMul(x, DQ([a, b]))
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from .. import edit
from ..edit import get_const_array, get_input, match_producer


def fuse_parallel_matmuls(graph: ir.Graph) -> None:
    groups: dict[tuple[ir.Value, int], list[tuple[ir.Node, ir.Node]]] = {}
    for node in graph:
        weights = match_producer(node.inputs[1], "DequantizeLinear") if node.op_type == "MatMul" else None
        if weights and (block_size := weights.attributes.get_int("block_size", 0)):
            groups.setdefault((get_input(node), block_size), []).append((node, weights))
    for (x, block_size), group in groups.items():
        if len(group) > 1:
            quantized, scales = (
                [np.asarray(get_const_array(weights.inputs[index])) for _, weights in group] for index in (0, 1)
            )
            op, offsets = edit.Tape(group[0][0]), np.cumsum([0, *(part.shape[1] for part in quantized)])
            merged_weights = op.add_constant(np.hstack(quantized))
            merged = op.MatMul(
                x, op.DequantizeLinear(merged_weights, np.hstack(scales), axis=0, block_size=block_size, dtype=x.dtype)
            )
            merged.shape = None
            for (node, _), start, end in zip(group, offsets, offsets[1:], strict=False):
                edit.replace_uses(node.outputs[0], op.Slice(merged, *(np.array([n]) for n in (start, end, -1))))
