"""A YOLO detector as a network that outputs every anchor, and a postprocessing graph that selects the detections."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ....runtime.errors import InputError
from ....runtime.shape_rules import ShapeRule
from ....runtime.shapes import InputSpec, ShapeOption
from ...capture.adapter import copy_module
from ...patching import patch_attribute
from ..base import ModuleSource
from ..output_metadata import OutputMetadata
from .postprocessing import DETECTION_NAMES, build_postprocessing
from .predictor import YoloPredictor

_INPUT_NAME = "images"
_BATCH_RANGE = (1, 1, 8)
"""From one video frame to roughly the number of 640-pixel images that saturates a GPU."""


class _Candidates(NamedTuple):
    anchor_boxes: Tensor
    """(images, anchors, 4), by center and size."""
    class_logits: Tensor
    """(images, classes, anchors)"""


class AnchorOutputs(nn.Module):
    """Returns the boxes and class logits that the head would pack into one tensor, or select from."""

    def __init__(self, fused_model: Any) -> None:
        super().__init__()
        self.model, head = fused_model, fused_model.model[-1]
        if head.end2end:  # With the one-to-one branch as its only branch, the head selects nothing.
            head.cv2, head.cv3, head.one2one_cv2, head.one2one_cv3 = head.one2one_cv2, head.one2one_cv3, None, None
        head.dynamic, head.export, head.xyxy = True, False, False
        for layer in [layer for layer in fused_model.modules() if isinstance(getattr(layer, "act", None), nn.Module)]:
            layer.act = copy.deepcopy(layer.act)  # With one shared activation, torch.export loses the module paths.
        self._strides: list[float] = head.stride.tolist()

    def forward(self, images: Tensor) -> _Candidates:
        head = self.model.model[-1]
        with (
            patch_attribute(head, "_inference", head._get_decode_boxes),
            patch_attribute(head, "stride", self._strides),  # torch.export cannot read a tensor as a number.
            # The head caches its anchors in these three.
            patch_attribute(head, "anchors", None),
            patch_attribute(head, "strides", None),
            patch_attribute(head, "shape", None),
        ):
            boxes, raw_outputs = self.model(images)
        return _Candidates(boxes.transpose(1, 2), raw_outputs["scores"])


class YoloSource(ModuleSource):
    def __init__(self, name: str, predictor: YoloPredictor) -> None:
        letterbox, channel_count = predictor.letterbox, predictor.channel_count
        example = torch.rand(1, channel_count, *letterbox.size, generator=torch.Generator().manual_seed(0))
        super().__init__(name, AnchorOutputs(copy_module(predictor.fused_model)).eval(), example, borrowed=False)
        self.predictor, self.preprocess = predictor, predictor if channel_count in (1, 3) else None
        self.postprocess_model = build_postprocessing(predictor.settings, len(predictor.labels))
        sides = [(letterbox.stride or side, side, side) for side in letterbox.size]
        self.default_axes = {_INPUT_NAME: [_BATCH_RANGE, channel_count, *sides]}
        if letterbox.stride:
            self.shape_rules = [ShapeRule(f"{_INPUT_NAME}.shape[{axis}] % {letterbox.stride} == 0") for axis in (2, 3)]

    def create_profile(self, shapes: Sequence[ShapeOption]) -> list[InputSpec]:
        (default,), (spec,) = super().create_profile([None] * len(shapes)), super().create_profile(shapes)
        if (spec.min[1:], spec.max[1:]) != (default.min[1:], default.max[1:]):
            raise InputError(
                f"The letterbox of {self.name} needs the shapes {default.describe()}, of which only the batch may "
                f"change; got {spec.describe()}. Set the image size with `params={{'imgsz': SIZE}}`, and make it "
                "static with `params={'rect': False}`."
            )
        return [spec]

    def select_outputs(self, names: Sequence[str] | None) -> None:
        if names is not None and tuple(names) != DETECTION_NAMES:
            raise InputError(f"`outputs=` does not apply to {self.name}, which returns {', '.join(DETECTION_NAMES)}.")

    @functools.cached_property
    def output_metadata(self) -> OutputMetadata:
        return OutputMetadata(labels=self.predictor.labels)
