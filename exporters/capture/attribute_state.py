"""Reject a model whose output depends on attributes set by an earlier call. A graph would make them constants."""

from __future__ import annotations

import collections
import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...runtime.errors import InputError
from ...runtime.shapes import Feed
from ..data.validation import are_close

_MAX_DEPTH = 3
"""Reaches a list inside a helper object, such as `self.tracker.history`."""
_MAX_COPIED_ELEMENTS = 1 << 24
"""A larger tensor is assumed to be weights, and a copy would double its memory."""
_LATE_CALL_COUNT = 1_000_003
"""Added to call counters, to detect a schedule that starts late. It is prime, so no short period divides it."""
_SEQUENCES = list, collections.deque


class StateSnapshot:
    """The contents of each mutable container and tensor that `module` holds, other than its parameters.

    A buffer's values are left out too: the capture refuses a change to them, and names the line.
    """

    def __init__(self, module: nn.Module) -> None:
        self._entries: dict[int, tuple[str, Any, Any]] = {}
        self._buffer_ids = set(map(id, module.buffers()))
        for path, submodule in module.named_modules():
            self._record(path, vars(submodule), _MAX_DEPTH)

    def list_changes(self) -> list[str]:
        return [
            name
            for path, current, saved in self._entries.values()
            for name in _iter_changed_paths(path, current, saved)
        ]

    def restore(self) -> None:
        for path, current, saved in self._entries.values():
            if not any(_iter_changed_paths(path, current, saved)):
                continue
            if isinstance(current, Tensor | np.ndarray):
                current[...] = saved
            else:
                current.clear()
                (current.extend if isinstance(current, _SEQUENCES) else current.update)(saved)

    def advance_counters(self) -> None:
        for _, current, saved in self._entries.values():
            for key, value in saved.items() if isinstance(current, dict) else ():
                if type(value) is type(current.get(key)) is int and current[key] != value:
                    current[key] += _LATE_CALL_COUNT

    def _record(self, path: str, value: Any, depth: int) -> None:
        if id(value) in self._entries or depth < 0 or isinstance(value, nn.Module | nn.Parameter | type):
            return
        if isinstance(value, Tensor | np.ndarray):
            if id(value) not in self._buffer_ids and np.prod(value.shape) <= _MAX_COPIED_ELEMENTS:
                self._entries[id(value)] = (
                    path,
                    value,
                    value.detach().clone() if isinstance(value, Tensor) else value.copy(),
                )
        elif isinstance(value, (dict, *_SEQUENCES)):
            self._entries[id(value)] = path, value, dict(value) if isinstance(value, dict) else copy.copy(value)
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self._record(_join_path(path, key), item, depth - 1)
        elif not callable(value) and isinstance(getattr(value, "__dict__", None), dict):
            self._record(path, vars(value), depth)


def check_stateless(snapshot: StateSnapshot, example: Feed, run: Callable[[Feed], list[np.ndarray]]) -> None:
    """`run` has been called on `example` since `snapshot`. A cache or a log that changes no result is allowed."""
    if not (names := snapshot.list_changes()):
        return
    generator = np.random.default_rng(0)
    feed = {name: _perturb_input(x, generator) for name, x in example.items()}
    try:
        snapshot.advance_counters()
        with torch.random.fork_rng(devices=[]):  # Both runs draw the same noise, which is not state.
            after_example = run(feed)
        snapshot.restore()
        with torch.random.fork_rng(devices=[]):
            first_call = run(feed)
    except InputError:  # The model rejects the perturbed input, so only validation can detect state.
        return
    finally:
        snapshot.restore()
    if len(first_call) != len(after_example) or not all(map(are_close, first_call, after_example)):
        raise InputError(
            f"The model keeps state between calls in {', '.join(names[:3])}, and a graph would freeze the example's "
            "value. Make the state an input and an output of `forward`, and connect the two with `feedback=`."
        )


def _iter_changed_paths(path: str, current: Any, saved: Any) -> Iterator[str]:
    """Yield the paths at which `current` differs from `saved`."""
    if isinstance(current, Tensor | np.ndarray):
        is_dense = isinstance(current, np.ndarray) or not (current.is_sparse or current.is_quantized or current.is_meta)
        if is_dense and current.shape == saved.shape and not ((current == saved) | (current != current)).all():
            yield path
    elif isinstance(current, dict):
        yield from (
            _join_path(path, key)
            for key in {**saved, **current}
            if current.get(key, current) is not saved.get(key, saved)
        )
    elif list(map(id, current)) != list(map(id, saved)):
        yield path


def _join_path(path: str, key: object) -> str:
    return path if key == "_buffers" else f"{path}.{key}".lstrip(".")


def _perturb_input(x: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Perturb `x`, preserving the sign of floats and the range of integers."""
    if x.dtype.kind != "f":
        return np.roll(x, 1)
    factors = generator.uniform(0.25, 0.75, x.shape)
    return np.asarray(x * factors if x.any() else factors, x.dtype)
