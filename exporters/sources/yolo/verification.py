"""Compare a bundle's detections in original image coordinates with those of `predict`.

PyTorch replaces the graph, which validation covers, so the comparison does not depend on the precision.
"""

from __future__ import annotations

import numpy as np
from PIL import Image

from ....runtime.bundle.directory import Bundle
from ....runtime.bundle.preprocessing import ImagePreprocessing
from ....runtime.errors import InputError
from ....runtime.media.batching import Batcher
from ....runtime.media.items import ItemReader
from ....runtime.media.outputs import Postprocessor
from ...data.readers.images import read_image
from ...data.samples import RAW_ITEM_COUNT, Samples
from ..detector import count_unmatched_rows, exceeds_unmatched_limit
from .source import YoloSource

_PROBE_SIZES = ((333, 500), (641, 427))
"""A wide and a tall image, which replace the samples if those are arrays."""
_BOX_TOLERANCE, _SCORE_TOLERANCE = 2e-3, 1e-2
"""A fraction of the image's longer side, and a probability. Some builds of OpenCV round resized pixels differently."""


def verify_detections(source: YoloSource, samples: Samples, bundle: Bundle) -> None:
    manifest, steps = bundle.manifest, bundle.manifest.preprocessing
    if not (isinstance(steps, ImagePreprocessing) and steps.letterbox):  # There is none, or it is the user's.
        return
    images = list(map(read_image, samples.get_raw_items(RAW_ITEM_COUNT))) or [
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)) for size in _PROBE_SIZES
    ]
    postprocess, (spec,) = Postprocessor(bundle.load_postprocess_model()), manifest.sample_inputs
    outputs = Batcher(manifest, ItemReader(steps, [spec], bundle.path)).run(
        images, lambda feed: postprocess.select_detections(source.run_reference(feed))
    )
    row_count = unmatched_count = 0
    for image, *columns in zip(images, *outputs, strict=True):
        expected = source.predictor.predict_detections(image)
        tolerances = np.array([*[_BOX_TOLERANCE * max(image.size)] * 4, _SCORE_TOLERANCE, 0])
        row_count += len(expected)
        unmatched_count += count_unmatched_rows(np.column_stack(columns), expected, tolerances)
    # The limit alone would pass a few detections even if all of them differed.
    if exceeds_unmatched_limit(unmatched_count, row_count) or unmatched_count > max(1, row_count / 2):
        raise InputError(
            f"actforge does not reproduce the `predict` of {source.name}: on {len(images)} images that finds "
            f"{row_count} detections, and {unmatched_count} differ. Wrap the network and its own NMS in a module, and "
            "deploy that with preprocessed arrays."
        )
