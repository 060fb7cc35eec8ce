"""Check that data is representative of real inputs. Scales calibrated on other data do not generalize."""

from __future__ import annotations

import numpy as np

from ...runtime.shapes import Feed
from .samples import Samples, sample_stratified

_INSPECTED_SAMPLE_COUNT = 32
"""Enough samples to estimate their magnitude and whether they vary."""
_MAX_VALUES_PER_SAMPLE = 1 << 16
"""Larger samples are subsampled."""
_MIN_FEATURES = 8
"""With fewer features, all may legitimately be constant or correlated, as the coordinates of a position are."""
_MIN_RELATIVE_STD = 0.05
"""In real data, the variation across samples exceeds this fraction of the variation across features."""
_RANK_ONE_VARIANCE_FRACTION = 0.9999
"""Samples with this fraction of their variance in one direction are scaled copies of one sample."""
_MAX_SCALE_RATIO = 16
"""INT8 retains 3 bits of a value this many times smaller than its range, and clips a value that is larger."""
_MAX_NOISE_CORRELATION, _MIN_IMAGE_CORRELATION = 0.1, 0.5
"""Adjacent values have a correlation below the first threshold in noise, and above the second in a photo."""
_MIN_COVERED_FRACTION = 0.9
"""The fraction of example values that must be in the inspected samples' range. Noise has longer tails than photos."""


class DatasetStats:
    """Statistics of a stratified subset of the samples."""

    def __init__(self, samples: Samples) -> None:
        layout, positions = samples.layout, sample_stratified(len(samples), _INSPECTED_SAMPLE_COUNT)
        names, first = (
            [spec.name for spec in layout.batched_inputs],
            samples.read_batch(positions[:1] * layout.round_batch_size(1)),
        )
        shapes = {name: (len(positions), *x.shape[1:]) if name in names else x.shape for name, x in first.items()}
        feed = samples.read_batch(positions, shapes)
        self._float_inputs = {name: feed[name] for name in names if is_varied_float(feed[name])}
        other_inputs = (feed[name].reshape(len(positions), -1) for name in names if name not in self._float_inputs)
        self._other_inputs_vary = any(len({row.tobytes() for row in rows}) > len(rows) / 2 for rows in other_inputs)

    def find_degeneracy_reason(self) -> str | None:
        """Return why the samples are effectively a single sample, or None."""
        reasons = [_find_collapse_reason(rows) for rows in self._float_inputs.values()]
        return reasons[0] if reasons and all(reasons) and not self._other_inputs_vary else None

    def find_mismatch_reason(self, example: Feed) -> str | None:
        """Return why the magnitude of the samples does not match `example`, or None."""
        for name, rows in self._float_inputs.items():
            example_rms, sample_rms = _compute_rms(example[name]), [_compute_rms(row) for row in rows]
            if (
                is_varied_float(example[name])
                and not min(sample_rms) / _MAX_SCALE_RATIO <= example_rms <= max(sample_rms) * _MAX_SCALE_RATIO
            ):
                return (
                    f"the values of {name!r} are about {np.median(sample_rms):.3g} in the data "
                    f"and {example_rms:.3g} in the example"
                )
        return None

    def is_placeholder(self, example: Feed) -> bool:
        """Whether `example` only specifies a shape: it is constant, or it is noise while the data is smooth."""
        arrays = [x for x in example.values() if x.size]
        if not all(np.isfinite(x).all() for x in arrays) or all(x.min() == x.max() for x in arrays):
            return True
        for name, rows in self._float_inputs.items():
            x = example[name]
            if x.min() == x.max() or (
                self.contains_example(example)
                and _compute_neighbor_correlation(x) < _MAX_NOISE_CORRELATION
                and _compute_neighbor_correlation(rows) > _MIN_IMAGE_CORRELATION
            ):
                return True
        return False

    def contains_example(self, example: Feed) -> bool:
        """Whether the example lies in the samples' range."""
        in_range = (
            (example[name] >= rows.min()) & (example[name] <= rows.max()) for name, rows in self._float_inputs.items()
        )
        return all(np.mean(values) >= _MIN_COVERED_FRACTION for values in in_range)


def is_constant_sample(samples: Samples, position: int) -> bool:
    """Whether each input of the sample is constant. Always False if all have fewer than `_MIN_FEATURES` values."""
    feed = samples.read_batch([position] * samples.layout.round_batch_size(1))
    rows = [feed[spec.name][0] for spec in samples.layout.batched_inputs]
    return all(x.size == 0 or x.min() == x.max() for x in rows) and max(x.size for x in rows) >= _MIN_FEATURES


def are_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Whether two FP32 results differ by no more than a different summation order explains."""
    amax = np.abs(expected[np.isfinite(expected)].astype(np.float64)).max(initial=0)
    return actual.shape == expected.shape and np.allclose(actual, expected, 1e-3, 1e-4 * amax, equal_nan=True)


def is_varied_float(x: np.ndarray) -> bool:
    """Whether `x` is a float array with more than two distinct values, and therefore not a mask."""
    return x.dtype.kind == "f" and x.size > 0 and bool(((x != x.min()) & (x != x.max())).any())


def _find_collapse_reason(rows: np.ndarray) -> str | None:
    rows = rows.reshape(len(rows), -1)
    rows = rows[:, :: rows.shape[1] // _MAX_VALUES_PER_SAMPLE | 1].astype(np.float64)
    if min(rows.shape) < _MIN_FEATURES:
        return None
    mean, stds = rows.mean(0), rows.std(0)
    if stds.max() < _MIN_RELATIVE_STD * np.median(np.abs(mean - np.median(mean))):
        return "its samples are nearly identical"
    standardized = (rows - mean)[:, stds > 0] / stds[stds > 0]
    eigenvalues = np.linalg.eigvalsh(standardized @ standardized.T)
    if standardized.shape[1] >= _MIN_FEATURES and eigenvalues[-1] > _RANK_ONE_VARIANCE_FRACTION * eigenvalues.sum():
        return "its samples are one pattern at several scales"
    return None


def _compute_rms(x: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(x, dtype=np.float64))))


def _compute_neighbor_correlation(x: np.ndarray) -> float:
    """Return the maximum correlation of adjacent values along any long axis of a sample."""
    x = x[:2].astype(np.float64)
    squared_differences = [
        np.mean(np.diff(x, axis=axis) ** 2) for axis in range(1, x.ndim) if x.shape[axis] >= _MIN_FEATURES
    ]
    return (
        float(1 - min(squared_differences) / (2 * x.var() or 1))
        if squared_differences and x.ndim > 2
        else _MAX_NOISE_CORRELATION
    )
