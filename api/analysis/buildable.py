"""Find the operators that TensorRT cannot build, before calibration starts."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from ...exporters.capture.source_location import locate_node
from ...graphs import edit
from ...runtime.bundle import onnx_io
from ...runtime.bundle.directory import MODEL
from ...runtime.engine.builder import EngineBuilder
from ...runtime.errors import BuildError
from ...runtime.shapes import InputSpec

_SUPPORTED_OPS = {
    *edit.POINTWISE_OPS,
    *edit.DATA_MOVEMENT_OPS,
    *("Conv", "ConvTranspose", "Gemm", "MatMul", "Attention", "Softmax", "LogSoftmax", "Concat", "Pad", "Shape"),
    *("LayerNormalization", "BatchNormalization", "InstanceNormalization", "ConstantOfShape", "Range", "CumSum"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL2"),
    *("And", "Or", "Not", "Equal", "GreaterOrEqual", "LessOrEqual", "IsNaN", "Mod", "Floor", "Ceil", "Round", "Sign"),
    *("Sin", "Cos", "ArgMax", "Trilu", "Resize", "ScatterND", "ScatterElements"),
}
"""Supported unless the node has a reduction or antialiasing. A graph of only these operators needs no trial build."""
_UNSUPPORTED_DTYPES = {ir.DataType.INT16, ir.DataType.UINT16, ir.DataType.UINT32, ir.DataType.UINT64}
_INVALID_PROFILE_WARNING = "are not self-consistent"
"""The builder only warns if an operator fails at the min or max shape. The engine would fail there at run time."""
_WORKAROUNDS = {
    "Cast": "Use int32 or int64 for its integers.",
    "NonZero": "Keep the size fixed, with a mask and torch.where.",
    "Unique": "Keep the size fixed, with a mask and torch.where.",
    "TopK": "It selects or sorts at most 3,840 values, so use a constant k or `max_shapes=` within that.",
    "Resize": "Resize without antialiasing, or before the model.",
    "DFT": "Compute the transform before the model, or as a matmul with a fixed matrix.",
    "STFT": "Compute the transform before the model, or as a convolution with fixed filters.",
    **dict.fromkeys(
        ("RoiAlign", "DeformConv", "ScatterElements", "ScatterND"),
        "Standard TensorRT has a plugin for most forms of it: install the `tensorrt` extra beside a GPU.",
    ),
}
_DEFAULT_WORKAROUND = "Write it with other operations, or end the model before it and do the rest in your application."


def find_build_errors(model: ir.Model, profile: Sequence[InputSpec], builder: EngineBuilder) -> list[str]:
    """Return a message with the module, source line and workaround for each operator that fails to build.

    Parsing is not sufficient: the parser accepts some operators that have no kernel.
    """
    candidates = [node for node in model.graph if _needs_trial_build(node)]
    if not candidates:
        return []
    with tempfile.TemporaryDirectory() as directory:
        onnx_io.save_model(model.clone(), Path(directory, MODEL))
        try:
            builder.build_file(Path(directory, MODEL), [profile], Path(os.devnull), {})
        except BuildError:
            failures = builder.last_messages
        else:
            failures = [message for message in builder.last_messages if _INVALID_PROFILE_WARNING in message]
    failed_nodes = [
        node for node in candidates if re.search(rf"{re.escape(edit.get_name(node))}(?!\w)", "\n".join(failures))
    ]
    messages = {(edit.get_module_path(x), x.op_type): _format_build_error(x, model, builder) for x in failed_nodes}
    return list(messages.values())


def _needs_trial_build(node: ir.Node) -> bool:
    is_special_case = (
        node.attributes.get_int("antialias", 0) or node.attributes.get_string("reduction", "none") != "none"
    )
    is_unsupported_cast = node.op_type == "Cast" and node.outputs[0].dtype in _UNSUPPORTED_DTYPES
    return node.op_type not in _SUPPORTED_OPS or bool(is_special_case) or is_unsupported_cast


def _format_build_error(node: ir.Node, model: ir.Model, builder: EngineBuilder) -> str:
    workaround = _WORKAROUNDS.get(node.op_type, _DEFAULT_WORKAROUND)
    return f"{builder.title} cannot build the {node.op_type} operator{locate_node(node, model)}. {workaround}"
