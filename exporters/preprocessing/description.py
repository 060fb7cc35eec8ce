"""Describe image or audio preprocessing as data. A description is kept only if it matches the model's own code."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from ...runtime.bundle.preprocessing import (
    AudioPreprocessing,
    ImagePreprocessing,
    Spectrogram,
    UnsupportedPreprocessing,
)
from ...runtime.errors import InputError
from ...runtime.media import audio, images
from ..capture.adapter import to_numpy
from ..data.readers.images import is_torchvision_compose, read_image
from ..sources.hf.media import AudioPreprocessor, ImagePreprocessor
from ..sources.yolo.predictor import YoloPredictor

_IMAGE_SIZES = ((256, 256), (333, 500), (641, 427), (97, 122), (250, 900))
"""Square, wide, tall, smaller than any crop, and long enough to meet a limit on the longer side."""
_SMALL_IMAGE_SIZES = ((21, 22), (24, 23))
"""Without a resize, these are padded to the crop by every amount modulo 4, which exposes the rounding mode."""
_MEAN_PIXEL_TOLERANCE, _MAX_PIXEL_TOLERANCE = 0.5, 3
"""In 8-bit levels: the rounding difference between two libraries' resizing. Another filter or crop differs far more."""
_AUDIO_TOLERANCE = 2e-3
"""For unit-scale values: the error of an FP32 Fourier transform in the lowest-energy bands."""
_PROBE_CLIPS = ((1, 1), (0.77, 1e-4))
"""Seconds and gain. Dither and a changed floor show only on a nearly silent clip."""
_KNOWN_TRANSFORMS = {
    *("Resize", "CenterCrop", "Normalize", "RGB", "Grayscale", "ConvertImageDtype", "ToDtype"),
    *("ToTensor", "MaybeToTensor", "PILToTensor", "MaybePILToTensor", "ToImage", "ToPureTensor"),
}
_KNOWN_FLAGS = {
    *("do_resize", "do_center_crop", "do_rescale", "do_normalize", "do_flip_channel_order", "do_convert_rgb"),
    *("do_pad", "do_reduce_labels", "do_convert_annotations"),
}
"""Image processor flags. `do_pad` depends only on sizes, so the probes detect it. The last two affect only labels."""
_MAX_PIXEL_VALUE = 255
_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}
"""Pillow's resampling filter IDs by torchvision name."""


def describe_media(
    preprocess: Any, raw_items: Sequence[Any] = ()
) -> ImagePreprocessing | AudioPreprocessing | UnsupportedPreprocessing:
    """Return steps that match `preprocess` on synthetic probes and on the user's `raw_items`."""
    if unknown_step := _find_unknown_step(preprocess):
        return UnsupportedPreprocessing(reason=f"{unknown_step} cannot be written as data.")
    with contextlib.suppress(Exception):  # A processor's settings may have any type.
        for steps in _generate_candidates(preprocess):
            if isinstance(steps, AudioPreprocessing):
                is_equivalent = _matches_on_clips(steps, preprocess, raw_items)
            else:
                is_equivalent = _matches_on_images(steps, preprocess, raw_items)
            if is_equivalent:
                return steps
    library = getattr(preprocess, "processor", preprocess)
    settings = ", ".join(_get_enabled_flags(library) or [type(x).__name__ for x in getattr(library, "transforms", ())])
    return UnsupportedPreprocessing(
        reason=f"actforge's preprocessing steps do not reproduce {type(library).__name__}({settings})."
    )


def _find_unknown_step(preprocess: Any) -> str | None:
    """An unknown step may leave every probe unchanged and still change other items, so probing cannot verify it."""
    if isinstance(preprocess, YoloPredictor):
        return None
    if isinstance(preprocess, ImagePreprocessor | AudioPreprocessor):
        processor = preprocess.processor
        if _get_package(processor) != "transformers":
            return f"The processor {type(processor).__name__}"
        unknown_flags = [name for name in _get_enabled_flags(processor) if name not in _KNOWN_FLAGS]
        return f"The setting {', '.join(unknown_flags)} of {type(processor).__name__}" if unknown_flags else None
    if not is_torchvision_compose(preprocess):
        return f"The preprocess function {getattr(preprocess, '__name__', type(preprocess).__name__)}"
    for transform in preprocess.transforms:
        name = type(transform).__name__
        if name not in _KNOWN_TRANSFORMS or _get_package(transform) not in ("torchvision", "timm"):
            return f"The transform {getattr(transform, '__name__', name)}"
        if getattr(transform, "max_size", None):
            return f"The setting max_size of {name}"
    return None


def _get_package(instance: Any) -> str:
    return type(instance).__module__.partition(".")[0]


def _get_enabled_flags(processor: Any) -> list[str]:
    return [
        name for name in dir(processor) if (name.startswith("do_") or name == "dither") and getattr(processor, name)
    ]


def _generate_candidates(preprocess: Any) -> Iterator[ImagePreprocessing | AudioPreprocessing]:
    if isinstance(preprocess, AudioPreprocessor):
        yield _describe_feature_extractor(preprocess.processor)
    elif isinstance(preprocess, ImagePreprocessor):
        settings = {"grayscale_channels": 1 if preprocess.is_grayscale else None}
        yield from (steps.model_copy(update=settings) for steps in _describe_image_processor(preprocess.processor))
    elif isinstance(preprocess, YoloPredictor):
        yield preprocess.describe_preprocessing()
    else:
        yield _describe_transforms(preprocess.transforms)


def _describe_transforms(transforms: Sequence[Any]) -> ImagePreprocessing:
    """Describe the transforms of a torchvision or timm Compose."""
    steps = ImagePreprocessing(rounds_margin=True, pads_less_first=True)
    for transform in transforms:
        name, size = type(transform).__name__, np.atleast_1d(getattr(transform, "size", ())).tolist()
        if name == "Resize":
            steps.size, steps.shortest = (None, size[0]) if len(size) == 1 else ((size[0], size[1]), None)
            steps.filter = _FILTERS[getattr(transform.interpolation, "value", transform.interpolation)]
        elif name == "CenterCrop":
            steps.crop = size[0], size[-1]
        elif name == "Grayscale":
            steps.grayscale_channels = transform.num_output_channels
        steps.std = (
            _to_pixel_units(transform.std)
            if name == "Normalize"
            else steps.std
            if "Tensor" not in name
            else _to_pixel_units(1)
        )
        steps.mean = _to_pixel_units(transform.mean) if name == "Normalize" else steps.mean
    return steps


def _describe_image_processor(processor: Any) -> Iterator[ImagePreprocessing]:
    """Yield candidate steps for a Transformers image processor. Classes interpret the same settings differently."""

    def get_setting(name: str, default: Any = None) -> Any:
        value = getattr(processor, name, None)
        return default if value is None else value

    def get_height_and_width(size: Any) -> tuple[int, int] | None:
        return (size.get("height"), size.get("width")) if size.get("height") else None

    size = get_setting("size", {}) if get_setting("do_resize", True) else {}
    max_pixel_value = 1 / get_setting("rescale_factor") if get_setting("do_rescale") else 1
    mean, std = (get_setting("image_mean"), get_setting("image_std")) if get_setting("do_normalize") else (0, 1)
    steps = ImagePreprocessing(
        size=get_height_and_width(size),
        keeps_aspect=get_setting("keep_aspect_ratio", False),
        multiple=get_setting("ensure_multiple_of", 1),
        shortest=size.get("shortest_edge"),
        longest=size.get("longest_edge"),
        filter=int(get_setting("resample", 2)),
        resizes_width_first=get_setting("backend") == "torchvision",
        crop=get_height_and_width(get_setting("crop_size")) if get_setting("do_center_crop") else None,
        mean=_to_pixel_units(mean, max_pixel_value),
        std=_to_pixel_units(std, max_pixel_value),
        reverses_channels=get_setting("do_flip_channel_order", False),
    )
    variants: list[dict[str, Any]] = [{}]
    if side := steps.shortest:
        variants += [{"shortest": int(side / get_setting("crop_pct", 1)), "crop": (side, side)}]
        variants += [{"shortest": None, "size": (side, side)}]
    for variant, rounds_margin, pads_less_first in itertools.product(variants, (False, True), (True, False)):
        yield steps.model_copy(update=variant | {"rounds_margin": rounds_margin, "pads_less_first": pads_less_first})


def _describe_feature_extractor(extractor: Any) -> AudioPreprocessing:
    steps = AudioPreprocessing(rate=extractor.sampling_rate, normalises=getattr(extractor, "do_normalize", False))
    if hasattr(extractor, "n_fft"):
        steps.spectrogram = Spectrogram(
            samples=extractor.n_samples, window=extractor.n_fft, hop=extractor.hop_length, bands=extractor.feature_size
        )
    return steps


def _to_pixel_units(values: Any, max_pixel_value: float = _MAX_PIXEL_VALUE) -> tuple[float, float, float]:
    red, green, blue = (np.broadcast_to(np.asarray(values, float), 3) * max_pixel_value).tolist()
    return red, green, blue


def _matches_on_images(steps: ImagePreprocessing, preprocess: Callable[..., Any], raw_items: Sequence[Any]) -> bool:
    """Compare on noise, which exposes a one-pixel shift, and on `raw_items`.

    Libraries clip a bicubic overshoot at different stages, so on other images only the mean difference is limited.
    """
    sizes = (*_IMAGE_SIZES, *_SMALL_IMAGE_SIZES)
    noise = (np.random.default_rng(0).integers(0, _MAX_PIXEL_VALUE + 1, (*size, 3), np.uint8) for size in sizes)
    for index, image in enumerate(itertools.chain(map(Image.fromarray, noise), map(read_image, raw_items))):
        with contextlib.suppress(InputError):  # The bundle refuses this image too.
            pixel_errors = _compute_difference(images.preprocess_image(steps, image), preprocess(image)) * max(
                steps.std
            )
            if not pixel_errors.mean() <= _MEAN_PIXEL_TOLERANCE or (
                index < len(_IMAGE_SIZES) and pixel_errors.max() > _MAX_PIXEL_TOLERANCE
            ):
                return False
    return True


def _matches_on_clips(steps: AudioPreprocessing, preprocess: Callable[..., Any], raw_items: Sequence[Any]) -> bool:
    generator = np.random.default_rng(0)
    noise = [generator.uniform(-0.2, 0.4, round(seconds * steps.rate)) * gain for seconds, gain in _PROBE_CLIPS]
    for samples, rate in (*((x.astype(np.float32), steps.rate) for x in noise), *raw_items):
        samples = audio.resample_audio(samples, rate, steps.rate)[
            : steps.spectrogram.samples if steps.spectrogram else None
        ]
        difference = _compute_difference(
            audio.preprocess_audio(steps, samples, steps.rate), preprocess(samples, steps.rate)
        )
        if not difference.max() < _AUDIO_TOLERANCE:
            return False
    return True


def _compute_difference(actual: np.ndarray, expected: Any) -> np.ndarray:
    array = to_numpy(expected)
    return np.abs(array - actual) if array.shape in (actual.shape, (1, *actual.shape)) else np.array(np.inf)
