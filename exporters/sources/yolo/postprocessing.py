"""Build the graph that selects one image's detections from a box and class logits for each anchor."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, ShapeInferencePass

from ....graphs import cleanup
from ....runtime.media.outputs import PER_IMAGE_KEY

DETECTION_NAMES = ("boxes", "scores", "classes")

_GRAPH = """
<ir_version: 10, opset_import: ["": {opset}]>
postprocess (float[1, anchors, 4] anchor_boxes, float[1, {class_count}, anchors] class_logits)
    => (float[count, 4] boxes, float[count] scores, int64[count] classes)
<int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[2] leading_axes = {{0, 1}},
 int64 class_column = {{1}}, int64 anchor_column = {{2}}, float lowest = {{-inf}},
 float[1] score_threshold = {{{score_threshold:.9e}}}, float[1] iou_threshold = {{{iou_threshold:.9e}}},
 int64[1] max_count = {{{max_count}}}, int64[{class_count}, 1] class_ids = {{{class_ids}}},
 bool[{class_count}, 1] is_allowed_class = {{{class_flags}}},
 float[4, 4] to_corners = {{1, 0, 1, 0, 0, 1, 0, 1, -0.5, 0, 0.5, 0, 0, -0.5, 0, 0.5}}>
{{
    # Most anchors are background, so they are dropped before any other work.
    top_logits = ReduceMax <keepdims = 0> (class_logits, leading_axes)
    top_scores = Sigmoid(top_logits)
    is_confident = Greater(top_scores, score_threshold)
    anchor_matrix = NonZero(is_confident)
    anchor_indices = Squeeze(anchor_matrix, zero)
    kept_boxes = Gather <axis = 1> (anchor_boxes, anchor_indices)
    kept_logits = Gather <axis = 2> (class_logits, anchor_indices)
    kept_scores = Sigmoid(kept_logits)

    top_classes = ArgMax <axis = 1> (kept_logits)
    is_top_class = Equal(top_classes, class_ids)
    is_allowed_top_class = And(is_top_class, is_allowed_class)
    class_scores = Where({class_mask}, kept_scores, lowest)
    merged_scores = ReduceMax(class_scores, one)
    selected = NonMaxSuppression <center_point_box = 1> (
        kept_boxes, {nms_scores}, max_count, iou_threshold, score_threshold
    )

    # NonMaxSuppression sorts and limits each class apart.
    selected_scores = GatherND({nms_scores}, selected)
    selected_count = Shape(selected_scores)
    anchor_count = Shape(top_logits)
    count = Min(selected_count, max_count, anchor_count)
    scores, order = TopK(selected_scores, count)
    rows = Gather(selected, order)
    row_anchors = Gather <axis = 1> (rows, anchor_column)
    row_classes = Gather <axis = 1> (rows, class_column)
    anchor_classes = Squeeze(top_classes, leading_axes)
    row_top_classes = Gather(anchor_classes, row_anchors)
    classes = Identity({classes})
    image_boxes = Squeeze(kept_boxes, zero)
    centered_boxes = Gather(image_boxes, row_anchors)
    boxes = MatMul(centered_boxes, to_corners)
}}
"""


@dataclass(frozen=True)
class DetectionSettings:
    score_threshold: float
    iou_threshold: float | None
    """None for an NMS-free head. That reports each class of an anchor, and not only its top class."""
    max_count: int
    classes: list[int] | None
    """The classes to report, or None for all."""
    is_class_agnostic: bool
    """Whether an anchor has only its top class, and a box suppresses those of other classes too."""


def build_postprocessing(settings: DetectionSettings, class_count: int) -> ir.Model:
    """An NMS-free head gets an IoU threshold of 1, which suppresses nothing, so that one validation serves both."""
    is_nms_free = settings.iou_threshold is None
    merges_classes = settings.is_class_agnostic and not is_nms_free
    is_multi_label = is_nms_free and not settings.is_class_agnostic
    allowed_classes = range(class_count) if settings.classes is None else settings.classes
    text = _GRAPH.format(
        opset=cleanup.OPSET,
        class_count=class_count,
        class_mask="is_allowed_class" if is_multi_label else "is_allowed_top_class",
        nms_scores="merged_scores" if merges_classes else "class_scores",
        classes="row_top_classes" if merges_classes else "row_classes",
        score_threshold=settings.score_threshold,
        iou_threshold=1 if is_nms_free else settings.iou_threshold,
        max_count=settings.max_count,
        class_ids=",".join(map(str, range(class_count))),
        class_flags=",".join(str(int(index in allowed_classes)) for index in range(class_count)),
    )
    model = ir.from_onnx_text(text)
    model.metadata_props[PER_IMAGE_KEY] = "true"
    RemoveUnusedNodesPass()(model)
    return ShapeInferencePass()(model).model
