"""Run graphs that are not saved yet in real ONNX Runtime sessions, for the CPU backend's search."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from ...graphs.precision.measurements import KernelLatency
from ...runtime.bundle import onnx_io
from ...runtime.bundle.directory import MODEL
from ...runtime.execution import timing
from ...runtime.sessions.creation import create_session
from ...runtime.sessions.profiling import read_kernels
from ...runtime.shapes import Feed

Lowering = Callable[[ir.Model], None]
_PROFILE_SECONDS, _MAX_PROFILED_ROUNDS = 2.0, 20
"""Each kernel's median latency settles within this many runs. More would only enlarge the profile."""


@contextlib.contextmanager
def open_session(model: ir.Model, lower: Lowering) -> Iterator[Callable[[Feed], list[np.ndarray]]]:
    with _open_lowered(model.clone(), lower, enable_profiling=False) as session:
        yield lambda feed: session.run(None, {name: np.asarray(x, order="C") for name, x in feed.items()})


def profile_kernels(models: Sequence[ir.Model], lower: Lowering, feed: Feed) -> list[list[KernelLatency]]:
    copies = [model.clone() for model in models]
    names = {node: node.name for copy in copies for node in copy.graph}  # Lowering renames the nodes.
    with contextlib.ExitStack() as stack:
        sessions = [stack.enter_context(_open_lowered(copy, lower, enable_profiling=True)) for copy in copies]
        calls = [lambda session=session: session.run(None, feed) for session in sessions]
        timing.compare_latencies(calls, _PROFILE_SECONDS, max_rounds=_MAX_PROFILED_ROUNDS)
        return [
            [KernelLatency(x.operator, names.get(x.node), x.microseconds) for x in read_kernels(session, copy.graph)]
            for session, copy in zip(sessions, copies, strict=True)
        ]


@contextlib.contextmanager
def _open_lowered(model: ir.Model, lower: Lowering, enable_profiling: bool) -> Iterator[Any]:
    lower(model)
    with tempfile.TemporaryDirectory() as directory:
        onnx_io.save_model(model, Path(directory, MODEL))
        prefix = Path(directory, "profile") if enable_profiling else None
        yield create_session(Path(directory, MODEL), profile_prefix=prefix, shares_cores=True)
