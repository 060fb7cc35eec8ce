"""Random inputs that replace a constant example, on which activation ranges cannot be measured."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from ...runtime.errors import InputError
from ...runtime.shapes import Feed
from .samples import SampleLayout, Samples, from_example

_MIN_SAMPLE_COUNT = 64
"""A tensor's maximum over this many samples is well within the FP16 headroom of its maximum over any number."""

Distribution = Callable[[np.random.Generator, np.ndarray], np.ndarray]


def generate_samples(
    layout: SampleLayout, run_model: Callable[[Feed], list[np.ndarray]], token_count: int | None
) -> Samples:
    """Return samples of the example, with random values for each constant input in all but the first sample.

    Uses the first distribution that the model accepts. `token_count` is the size of its smallest embedding table.
    """
    originals, row_count = from_example(layout), layout.round_batch_size(2)
    constant_names = [x.name for x in layout.batched_inputs if _is_constant(layout.example[x.name])]
    floats = [name for name in constant_names if layout.example[name].dtype.kind == "f"]
    first = layout.batched_inputs[0].name
    integers = [first] if first in constant_names and layout.example[first].dtype.kind in "iu" else []
    candidates = (
        dict.fromkeys(floats, for_floats) | dict.fromkeys(integers if for_integers else (), for_integers)
        for for_integers, for_floats in itertools.product(
            _list_integer_distributions(token_count), _FLOAT_DISTRIBUTIONS
        )
    )
    for distributions in filter(None, candidates):
        samples = _randomize_samples(originals, distributions)
        with contextlib.suppress(InputError):
            feed = samples.read_batch(range(1, row_count + 1), {x.name: x.min for x in layout.profile})
            if all(np.isfinite(y).all() for y in run_model(feed)):
                return samples
    return originals


def _randomize_samples(originals: Samples, distributions: dict[str, Distribution | None]) -> Samples:
    layout = originals.layout
    example_shapes = {name: x.shape for name, x in layout.example.items()}

    def read_sample(index: int) -> Feed:
        feed, generator = originals.read_batch([index], example_shapes), np.random.default_rng(index)
        sample = {spec.name: feed[spec.name][0] for spec in layout.batched_inputs}
        for name, distribution in distributions.items():
            if distribution and index:
                sample[name] = np.asarray(distribution(generator, sample[name]), sample[name].dtype)
        return sample

    return Samples(layout, max(len(originals), _MIN_SAMPLE_COUNT), read_sample)


def _is_constant(x: np.ndarray) -> bool:
    return x.size > 0 and bool(x.min() == x.max())


_FLOAT_DISTRIBUTIONS: tuple[Distribution, ...] = (
    lambda generator, x: generator.standard_normal(x.shape) * np.maximum(np.abs(x), 1),
    lambda generator, x: generator.uniform(0.01, 1, x.shape) * np.maximum(np.abs(x), 1),
)
"""Normalized features, or positive ones for a model that takes their logarithm or root."""


def _list_integer_distributions(token_count: int | None) -> Iterator[Distribution | None]:
    yield lambda generator, x: generator.integers(0, token_count or np.iinfo(np.uint8).max + 1, x.shape)
    yield None
