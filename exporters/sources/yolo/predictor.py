"""The predictor behind `model.predict`, which supplies a detector's settings, preprocessing and reference results."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from ....runtime.bundle.preprocessing import ImagePreprocessing, Letterbox
from ....runtime.errors import InputError, summarize_exception
from ...capture.adapter import copy_module, to_numpy
from .library import use_ultralytics
from .postprocessing import DetectionSettings

_FIXED_ARGUMENTS = {"batch": 1, "save": False, "verbose": False, "channels_last": False}
"""`channels_last` would leave the weights in that memory format."""
_FILL_VALUE, _PIXEL_SCALES = 114, (255, 255, 255)
"""Those of `predict`, which has no setting for them. `describe_media` verifies both."""


class YoloPredictor:
    """Runs a copy of `model`. As a `Preprocess`, it maps an RGB image to the network's input."""

    def __init__(self, model: nn.Module, arguments: Mapping[str, Any]) -> None:
        """`arguments` are those of `predict`."""
        with use_ultralytics() as ultralytics:
            try:
                predictor = ultralytics.models.yolo.detect.DetectionPredictor(
                    overrides={"rect": True, **arguments, **_FIXED_ARGUMENTS}
                )
            except (TypeError, ValueError) as error:
                raise InputError(f"Ultralytics rejects `params=`. {summarize_exception(error)}") from error
            predictor.callbacks = ultralytics.utils.callbacks.get_default_callbacks()  # This omits its analytics.
            predictor.setup_model(copy_module(model), verbose=False)
        self._predictor, backend = predictor, predictor.model
        self.channel_count: int = backend.channels
        self.labels: list[str] = list(backend.names.values())
        self.fused_model: nn.Module = backend.model
        classes = predictor.args.classes
        if classes is not None and not all(x in range(len(self.labels)) for x in np.ravel(classes).tolist()):
            raise InputError(f"The parameter classes takes indices from 0 to {len(self.labels) - 1}; got {classes!r}.")
        # The first call resolves its defaults.
        self.predict_detections(np.zeros((backend.stride, backend.stride, self.channel_count), np.uint8))
        args = predictor.args
        self.letterbox = Letterbox(size=predictor.imgsz, stride=backend.stride if args.rect else None, fill=_FILL_VALUE)
        self.settings = DetectionSettings(
            score_threshold=args.conf,
            iou_threshold=None if backend.end2end else args.iou,
            max_count=args.max_det,
            classes=None if classes is None else np.ravel(classes).tolist(),
            is_class_agnostic=args.agnostic_nms,
        )

    def __call__(self, image: Image.Image) -> np.ndarray:
        pixels = np.atleast_3d(np.asarray(image.convert("L") if self.channel_count == 1 else image))
        return to_numpy(self._predictor.preprocess([np.ascontiguousarray(pixels[..., ::-1])])[0])

    def describe_preprocessing(self) -> ImagePreprocessing:
        return ImagePreprocessing(
            letterbox=self.letterbox,
            std=_PIXEL_SCALES,
            grayscale_channels=1 if self.channel_count == 1 else None,
        )

    def predict_detections(self, image: Image.Image | np.ndarray) -> np.ndarray:
        """Return a row of (x1, y1, x2, y2, score, class) for each detection, in the coordinates of `image`."""
        with use_ultralytics():
            try:
                return to_numpy(self._predictor(image)[0].boxes.data)
            except Exception as error:
                raise InputError(
                    f"`predict` fails with imgsz={self._predictor.args.imgsz!r}. {summarize_exception(error)}"
                ) from error
