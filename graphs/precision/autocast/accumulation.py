"""Force FP32 accumulation for selected FP16 GEMMs, which TensorRT does not otherwise guarantee.

    y = Gemm(a, b, bias)    ->    y = Cast(Gemm(Cast(a, FLOAT), Cast(b, FLOAT)), FLOAT16) + bias

TensorRT treats the Casts as an accumulation hint, and still stores and multiplies the operands in FP16. With a Gemm's
bias between the Casts, it would compute everything in FP32.
"""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from ....runtime.bundle.onnx_io import retype_attributes
from ... import edit
from ...edit import FLOAT, HALF
from ...layers import WEIGHTED_OPS, find_dequantizer

_TYPE_AGNOSTIC_OPS = edit.RESHAPE_OPS | {"Cast", "Transpose", "Concat", "Gather", "Slice", "Split", "Shape", "Size"}
"""ONNX Runtime runs these on tensors of any type."""


def find_fp16_gemms(graph: ir.Graph) -> list[ir.Node]:
    """Return the GEMMs and convolutions that TensorRT may accumulate in FP16."""
    return [
        node
        for node in graph
        if node.op_type in WEIGHTED_OPS
        and node.outputs[0].dtype == HALF
        and len(node.inputs) > 1
        and not all(map(find_dequantizer, edit.list_inputs(node)[:2]))
    ]


def compute_in_fp32(nodes: Iterable[ir.Node], storage_dtype: ir.DataType) -> None:
    """Wrap each node in Casts. Outside them, its inputs and outputs keep `storage_dtype`."""
    for node in nodes:
        plain_gemm = node.op_type == "Gemm" and node.attributes.get_float("beta", 1.0) == 1
        if plain_gemm and (bias := edit.get_optional_input(node, 2)) is not None:
            node.resize_inputs(2)
            add = edit.append_node(node.outputs[0], "Add", bias).producer()
            if add and storage_dtype != HALF:
                compute_in_fp32([add], storage_dtype)
        for index, value in enumerate(node.inputs):
            if value is not None and value.dtype == storage_dtype:
                node.replace_input_with(index, edit.Tape(node).Cast(value, to=FLOAT))
        retype_attributes(node, storage_dtype, FLOAT)
        for value in node.outputs:
            if value.dtype == storage_dtype:
                value.type = ir.TensorType(FLOAT)
                edit.append_node(value, "Cast", to=storage_dtype)


def convert_to_storage_only(model: ir.Model, storage_dtype: ir.DataType) -> None:
    """Use `storage_dtype` only for storage and compute in FP32, since ONNX Runtime has no CPU kernels for BF16.

    PyTorch computes BF16 in the same way, and TensorRT folds the Casts into its kernels.
    """
    compute_nodes = [node for node in model.graph if node.domain == "" and node.op_type not in _TYPE_AGNOSTIC_OPS]
    compute_in_fp32(
        [x for x in compute_nodes if storage_dtype in {v.dtype for v in (*edit.list_inputs(x), *x.outputs)}],
        storage_dtype,
    )
