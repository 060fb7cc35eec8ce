"""Sampling without a full sort gives the distribution of a full sort."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from actforge.runtime.generation.sampling import Sampler

ROUNDING_ERROR = 1e-6
"""A few float32 ulps. A cumulative probability this close to `top_p` may fall on either side of it."""


@settings(max_examples=300, deadline=None)
@given(
    seed=st.integers(0, 1000),
    size=st.sampled_from([1, 2, 7, 600, 5000]),
    scale=st.sampled_from([0, 0.01, 1, 4, 50]),
    decimals=st.sampled_from([0, 7]),
    banned_fraction=st.sampled_from([0, 0.9]),
    temperature=st.sampled_from([1e-60, 0.1, 0.7, 1, 3, 1e60]),
    top_k=st.none() | st.integers(1, 700),
    top_p=st.none() | st.floats(1e-9, 1),
)
def test_distribution_matches_a_full_sort(seed, size, scale, decimals, banned_fraction, temperature, top_k, top_p):
    rng = np.random.default_rng(seed)
    scores = rng.normal(0, scale, size).round(decimals).astype(np.float32)
    scores[rng.permutation(size)[: int(banned_fraction * size)]] = -np.inf
    order = np.argsort(-scores, kind="stable")[:top_k]
    expected = np.exp((scores[order].astype(np.float64) - scores.max()) / temperature)
    candidates, weights = Sampler(temperature=temperature, top_k=top_k, top_p=top_p).compute_distribution(scores)
    candidates = np.arange(size) if candidates is None else candidates
    count, cumulative = len(candidates), np.cumsum([0, *expected]) / expected.sum()
    assert sorted(order[:count]) == candidates.tolist()
    if top_p is None:
        assert count == len(order)
    else:
        assert cumulative[count - 1] - ROUNDING_ERROR < top_p <= cumulative[count] + ROUNDING_ERROR
    np.testing.assert_allclose(weights / weights.max(), expected[np.argsort(order[:count])], rtol=2e-5, atol=1e-33)


@pytest.mark.parametrize("top_p", [0.1, 0.5, 0.9])
def test_nucleus_of_a_large_vocabulary_matches_transformers(top_p):
    scores = np.random.default_rng(0).normal(0, 4, 152_000).astype(np.float32)
    expected = transformers.TopPLogitsWarper(top_p)(None, torch.from_numpy(scores).double()[None])[0].isfinite()
    assert Sampler(top_p=top_p).compute_distribution(scores)[0].tolist() == np.flatnonzero(expected).tolist()


@pytest.mark.parametrize("options", [{"temperature": 1}, {"top_k": 1000}, {"top_k": 1000, "top_p": 0.99}])
def test_draws_across_blocks_have_the_expected_frequencies(options):
    tokens, probabilities = [0, 511, 512, 1600, 1699], [0.1, 0.3, 0.15, 0.05, 0.4]
    scores = np.full(1700, -np.inf, np.float32)
    scores[tokens] = np.log(probabilities)
    sampler, rng = Sampler(**options), np.random.default_rng(0)
    drawn, counts = np.unique([sampler.select_token(scores, rng) for _ in range(3000)], return_counts=True)
    assert drawn.tolist() == tokens
    np.testing.assert_allclose(counts / 3000, probabilities, atol=0.03)
