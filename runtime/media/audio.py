"""Read an audio clip and apply a bundle's preprocessing to it."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..bundle.preprocessing import AudioPreprocessing, Spectrogram
from ..errors import InputError, import_extra, summarize_exception

MAX_LONG_FORM_SECONDS = 1800
"""A clip is decoded whole, and 30 minutes of 48 kHz stereo take about 1 GB."""
_BLOCK_FRAMES = 3000
"""The spectrum takes over 10 times the memory of its samples, so it is computed for 30 seconds at a time."""
_VARIANCE_EPSILON = 1e-7
"""The value that Transformers uses. It avoids division by zero for silence."""
_MIN_POWER, _DYNAMIC_RANGE_DECADES, _LOG_OFFSET = 1e-10, 8, 4
"""Whisper keeps eight decades below a clip's maximum power, and then maps the logarithms to about -1 to 1."""
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP, _MAX_HERTZ = 1000, 15, math.log(6.4) / 27, 8000
"""Slaney's mel scale is linear below its knee, and logarithmic above it."""


@contextlib.contextmanager
def open_audio(file: str | os.PathLike[str]) -> Iterator[Any]:
    soundfile = import_extra("soundfile", "audio")
    try:
        with open(file, "rb") as stream, soundfile.SoundFile(stream) as sound:  # noqa: PTH123
            yield sound
    except (OSError, soundfile.SoundFileError) as error:
        raise InputError(
            f"{file} is not readable audio: {getattr(error, 'error_string', summarize_exception(error))}"
        ) from error


def read_audio(file: str | os.PathLike[str], start: int = 0, frames: int = -1) -> tuple[np.ndarray, int]:
    """Return mono samples from -1 to 1, and their sampling rate."""
    with open_audio(file) as sound:
        sound.seek(start)
        return sound.read(frames, "float32", always_2d=True).mean(1), sound.samplerate


def check_duration(frame_count: int, rate: float, max_samples: int, steps: AudioPreprocessing, origin: str) -> None:
    """`max_samples` counts samples at `steps.rate`. Resampling rounds a length to the nearest integer."""
    if frame_count * steps.rate / rate >= max_samples + 0.5:
        remedy = "" if steps.spectrogram else ", or deploy the model with larger `max_shapes=`"
        raise InputError(
            f"{origin} lasts {frame_count / rate:.1f} seconds, and this bundle takes at most "
            f"{max_samples / steps.rate:g}. Split it into shorter clips{remedy}."
        )


def resample_audio(samples: np.ndarray, rate: float, target_rate: int) -> np.ndarray:
    return samples if rate == target_rate else import_extra("soxr", "audio").resample(samples, rate, target_rate)


def preprocess_audio(steps: AudioPreprocessing, samples: np.ndarray, rate: float) -> np.ndarray:
    """The clip must have passed `check_duration`."""
    samples = resample_audio(samples, rate, steps.rate)
    if steps.normalises:
        samples = (samples - samples.mean()) / np.sqrt(samples.var() + _VARIANCE_EPSILON)
    return (_compute_log_mel(steps.spectrogram, samples, steps.rate) if steps.spectrogram else samples).astype(
        np.float32
    )


def _compute_log_mel(spectrogram: Spectrogram, samples: np.ndarray, rate: int) -> np.ndarray:
    """A short clip is padded to `spectrogram.samples`, and a longer one gives more frames."""
    padded = np.pad(
        np.pad(samples, (0, max(0, spectrogram.samples - len(samples)))), spectrogram.window // 2, "reflect"
    )
    frames = np.lib.stride_tricks.sliding_window_view(padded, spectrogram.window)[:: spectrogram.hop][:-1]
    window: np.ndarray = np.hanning(spectrogram.window + 1)[:-1]
    filters = _create_mel_filters(spectrogram.window, spectrogram.bands, rate)
    blocks = (frames[start : start + _BLOCK_FRAMES] for start in range(0, len(frames), _BLOCK_FRAMES))
    mel_power: np.ndarray = np.hstack([filters @ (np.abs(np.fft.rfft(block * window)) ** 2).T for block in blocks])
    log_power: np.ndarray = np.log10(mel_power.clip(_MIN_POWER))
    return (np.maximum(log_power, log_power.max() - _DYNAMIC_RANGE_DECADES) + _LOG_OFFSET) / _LOG_OFFSET


@functools.cache
def _create_mel_filters(window: int, bands: int, rate: int) -> np.ndarray:
    """Return triangular filters of equal area, as (bands, frequencies)."""
    max_mels = _KNEE_MELS + math.log(_MAX_HERTZ / _KNEE_HERTZ) / _LOG_STEP
    mels: np.ndarray = np.linspace(0, max_mels, bands + 2)[:, None]
    above_knee: np.ndarray = np.exp((mels - _KNEE_MELS) * _LOG_STEP)
    edges: np.ndarray = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, above_knee)
    low, center, high, hertz = edges[:-2], edges[1:-1], edges[2:], np.fft.rfftfreq(window, 1 / rate)
    rising, falling = (hertz - low) / (center - low), (high - hertz) / (high - center)
    return np.minimum(rising, falling).clip(0) * 2 / (high - low)
