"""Surrogate gradients for the operators that fall back to ONNX Runtime. The forward values are unchanged."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ...graphs import edit

_SELECTION_OPS = edit.DATA_MOVEMENT_OPS | {
    "Pad",
    "Trilu",
    "DepthToSpace",
    "SpaceToDepth",
    "ReverseSequence",
    "Compress",
}
_SCATTERS = {"ScatterND", "ScatterElements"}
_MAX_EXACT_INDEX = 1 << 24
"""FP32 represents every index up to this exactly."""

Run = Callable[[list[Any]], list[Any]]


def attach_gradients(node: ir.Node, inputs: list[Any], outputs: list[Any], run: Run) -> tuple[list[Any], bool]:
    """Return `outputs` with a gradient with respect to `inputs`, and whether that gradient is exact.

    An inexact gradient has about the right magnitude, which is enough to rank the layers before the node.
    """
    float_outputs = [y for y in outputs if isinstance(y, Tensor) and y.is_floating_point()]
    if not float_outputs:
        return outputs, True
    exact = (
        _replay_selection(node, inputs, run) if _is_selection_op(node) else _replay_resize(node, inputs[0], outputs[0])
    )
    source = next(x for x in inputs if isinstance(x, Tensor) and x.requires_grad)

    def with_gradient(y: Any) -> Any:
        if not any(y is item for item in float_outputs) or not source.numel():
            return y
        surrogate = torch.nan_to_num(_resample_to_shape(source, y) if exact is None else exact, 0, 0, 0)
        return y + (surrogate - surrogate.detach())

    return [with_gradient(y) for y in outputs], exact is not None


def _is_selection_op(node: ir.Node) -> bool:
    """Whether each output element is a copy of an input element."""
    overwrites = node.op_type in _SCATTERS and node.attributes.get_string("reduction", "none") == "none"
    nearest = node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") == "nearest"
    return len(node.outputs) == 1 and (node.op_type in _SELECTION_OPS or overwrites or nearest)


def _replay_selection(node: ir.Node, inputs: list[Any], run: Run) -> Tensor | None:
    """Run the node on element indices to find the source of each output element. Index 0 denotes the fill value."""
    data_indices = (0, 2) if node.op_type in (*_SCATTERS, "Pad") else (0,)
    index_inputs, flat_inputs = list(inputs), [inputs[0].new_zeros(1)]
    for index in (index for index in data_indices if index < len(inputs) and inputs[index] is not None):
        start = sum(map(len, flat_inputs))
        flat_inputs.append(inputs[index].reshape(-1))
        index_inputs[index] = torch.arange(start, start + len(flat_inputs[-1]), dtype=torch.float32).reshape(
            inputs[index].shape
        )
    return (
        torch.cat(flat_inputs)[run(index_inputs)[0].long()] if sum(map(len, flat_inputs)) <= _MAX_EXACT_INDEX else None
    )


def _replay_resize(node: ir.Node, x: Tensor, y: Tensor) -> Tensor | None:
    """Return torch's interpolation of `x`, if it matches `y`."""
    if node.op_type != "Resize" or not 3 <= x.ndim <= 5 or x.shape[:2] != y.shape[:2]:
        return None
    cubic = node.attributes.get_string("mode") == "cubic" and x.ndim == 4
    mode = "bicubic" if cubic else ("linear", "bilinear", "trilinear")[x.ndim - 3]
    align_corners = node.attributes.get_string("coordinate_transformation_mode", "") == "align_corners"
    surrogate = torch.nn.functional.interpolate(x, y.shape[2:], mode=mode, align_corners=align_corners)
    return surrogate if torch.linalg.vector_norm(surrogate.detach() - y) <= 1e-3 * torch.linalg.vector_norm(y) else None


def _resample_to_shape(source: Tensor, like: Tensor) -> Tensor:
    if like.ndim != source.ndim:
        indices = torch.arange(like.numel()).to(like.device) * source.numel() // max(1, like.numel())
        return source.reshape(-1)[indices].reshape(like.shape)
    for axis, (source_size, target_size) in enumerate(zip(source.shape, like.shape, strict=True)):
        if source_size != target_size:
            source = source.index_select(
                axis, torch.arange(target_size).to(like.device) * source_size // max(target_size, 1)
            )
    return source
