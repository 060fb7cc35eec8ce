"""Measure generation latency by wall clock, including the copies and the token selection that a user waits for."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ..bundle.generation import CACHE_LENGTHS, TOKEN_COUNTS, TOKENS
from ..execution import timing
from ..execution.runner import Runner
from ..shapes import create_broadcast_zeros

_MIN_ROUNDS = 3
"""The minimum for a median of the time to first token. On a CPU, each round takes seconds."""

DecodeStep = Callable[[Any], np.ndarray]
"""Takes the new tokens as (rows, tokens), and returns each row's next-token logits."""
DecoderFactory = Callable[[], DecodeStep]


def measure_token_latencies(
    create_decoder: DecoderFactory, prompt: np.ndarray, step_count: int, seconds: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the milliseconds to the first token of each round, and to each later token. Round 0 is a warm-up."""
    rounds, deadline = list[np.ndarray](), np.inf
    while len(rounds) <= _MIN_ROUNDS or time.perf_counter() < deadline:
        timestamps, advance, tokens = [time.perf_counter()], create_decoder(), prompt
        for _ in range(1 + step_count):
            tokens = advance(tokens).argmax(-1)[:, None]
            timestamps.append(time.perf_counter())
        rounds.append(np.diff(timestamps) * 1e3)
        deadline = min(deadline, timestamps[-1] + seconds)
    times = np.stack(rounds[1:])
    return times[:, 0], times[:, 1:].ravel()


def create_step_call(runner: Runner) -> Callable[[], object]:
    """Return a function that runs one step of the decoder alone, at the opt shape."""
    manifest = runner.manifest
    inputs = {spec.name: create_broadcast_zeros(spec.opt, spec.dtype) for spec in manifest.profiles[-1]}
    feed = {name: inputs.pop(name) + (name == TOKEN_COUNTS) for name in (TOKENS, CACHE_LENGTHS, TOKEN_COUNTS)}
    runner.set_state(inputs)
    return lambda: runner.step(feed, [manifest.outputs[0].name])


def measure_step_latency_us(runner: Runner, seconds: float) -> float:
    call = create_step_call(runner)
    return 1e3 * float(np.median(timing.measure_latencies(lambda _: call(), [None], seconds)))
