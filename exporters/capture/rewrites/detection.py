"""torchvision's detection operators: per-class NMS and RoIAlign."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from onnxscript import opset18
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_BORDER_PIXELS = 2
"""RoIAlign samples are valid up to one pixel beyond each edge."""


class NmsDetector(TorchFunctionMode):
    has_called_nms = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_called_nms |= str(func).startswith(("torchvision.nms", "actforge.batched_nms"))
        return func(*args, **kwargs or {})

    def __enter__(self) -> NmsDetector:
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(patch_batched_nms())  # torchvision calls no operator if there are no boxes.
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        self._stack.close()
        super().__exit__(*error)


def stack_example_images(module: nn.Module, example: Any) -> Any:
    """Stack a list of images into a batch, since torchvision's detectors accept either."""
    if not type(getattr(module, "transform", None)).__module__.startswith("torchvision.models.detection"):
        return example
    arguments = list(example.values()) if isinstance(example, Mapping) else example
    images = (
        arguments[0]
        if isinstance(arguments, list | tuple) and arguments and isinstance(arguments[0], list | tuple)
        else arguments
    )
    is_list = isinstance(images, list | tuple) and all(isinstance(x, Tensor) and x.ndim == 3 for x in images)
    return torch.stack(list(images)) if is_list and len({x.shape for x in images}) == 1 else example


@torch.library.custom_op("actforge::batched_nms", mutates_args=())
def _batched_nms(boxes: Tensor, scores: Tensor, classes: Tensor, overlap: float) -> Tensor:
    return sys.modules["torchvision.ops.boxes"]._batched_nms_vanilla(boxes, scores, classes, overlap)


@_batched_nms.register_fake
def _(boxes: Tensor, scores: Tensor, classes: Tensor, overlap: float) -> Tensor:
    return classes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _call_nms_op(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    return torch.ops.actforge.batched_nms(boxes, scores, idxs.long(), float(iou_threshold))


@contextlib.contextmanager
def patch_batched_nms() -> Iterator[None]:
    """`batched_nms` branches on the box count. Models import it under many names, so its `__code__` is replaced."""
    with contextlib.ExitStack() as stack:
        if boxes := sys.modules.get("torchvision.ops.boxes"):
            stack.callback(setattr, boxes.batched_nms, "__code__", boxes.batched_nms.__code__)
            boxes.batched_nms.__code__ = _call_nms_op.__code__
        yield


def _translate_nms(boxes: Any, scores: Any, classes: Any, overlap: float) -> Any:
    """Each box has its score in its class, and -inf in the other classes."""
    op: Any = opset18
    zero, one, lowest = op.Constant(value_ints=[0]), op.Constant(value_ints=[1]), float(np.finfo(np.float32).min)
    count = op.Add(op.ReduceMax(op.Concat(classes, zero, axis=0), keepdims=0), op.Constant(value_int=1))
    class_ids = op.Unsqueeze(op.Range(op.Constant(value_int=0), count, op.Constant(value_int=1)), one)
    class_scores = op.Where(op.Equal(class_ids, classes), scores, op.Constant(value_float=-np.inf))
    limits = (
        op.Constant(value_ints=[2**31 - 1]),
        op.Constant(value_floats=[overlap]),
        op.Constant(value_floats=[lowest]),
    )
    selected = op.NonMaxSuppression(op.Unsqueeze(boxes, zero), op.Unsqueeze(class_scores, zero), *limits)
    box_indices = op.Gather(selected, op.Constant(value_int=2), axis=1)
    return op.Gather(box_indices, op.TopK(op.Gather(scores, box_indices), op.Shape(box_indices))[1])


TRANSLATIONS: dict[Any, Callable[..., Any]] = {torch.ops.actforge.batched_nms.default: _translate_nms}


def compute_roi_align(
    x: Tensor, rois: Tensor, scale: float, height: int, width: int, sampling_ratio: int, aligned: bool
) -> Tensor:
    """Compute RoIAlign separably: each bin is a weighted sum over rows, then over columns."""
    batch, channels, rows, columns = x.shape
    corners = rois[:, 1:] * scale - (0.5 if aligned else 0)
    starts, sizes = corners[:, :2], corners[:, 2:] - corners[:, :2]
    sizes = sizes if aligned else sizes.clamp(min=1.0)
    column_weights = _compute_bin_weights(starts[:, 0], sizes[:, 0], width, columns, sampling_ratio)
    row_weights = _compute_bin_weights(starts[:, 1], sizes[:, 1], height, rows, sampling_ratio)
    image_mask = (rois[:, :1].long() == torch.arange(batch)).to(x.dtype)
    row_weights = (image_mask[:, None, :, None] * row_weights[:, :, None, :]).flatten(2)
    pooled_rows = (row_weights @ x.transpose(1, 2).reshape(batch * rows, channels * columns)).reshape(
        -1, height * channels, columns
    )
    return (pooled_rows @ column_weights.mT).reshape(-1, height, channels, width).transpose(1, 2)


def _compute_bin_weights(start: Tensor, size: Tensor, bins: int, length: Any, sampling_ratio: int) -> Tensor:
    """Return (boxes, bins, pixels). Adaptive samples are over half a pixel apart, which bounds the valid count."""
    span = (size / bins)[:, None, None]
    count = torch.full_like(span, sampling_ratio) if sampling_ratio > 0 else span.ceil()
    step, edges = span / count.clamp(min=1.0), start[:, None, None] + span * torch.arange(bins)[:, None]
    if sampling_ratio > 0:
        sample_indices = torch.arange(sampling_ratio).to(span.dtype)
    else:
        first = ((-1 - edges) / step.clamp(min=0.5) - 1).floor().clamp(min=0.0)
        sample_indices = first + torch.arange(2 * (length + _BORDER_PIXELS) + 2)
    coordinates = edges + (sample_indices + 0.5) * step
    is_valid = (sample_indices < count) & (coordinates >= -1) & (coordinates <= length)
    clamped = torch.minimum(coordinates.clamp(min=0.0), torch.scalar_tensor(length - 1))
    bilinear_weights = (1 - (clamped[..., None] - torch.arange(length)).abs()).relu()
    return (bilinear_weights * is_valid[..., None]).sum(2) / count.clamp(min=1.0)
