"""Find the module at which an unrounded graph diverges from PyTorch."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from torch import Tensor

from ...graphs import edit
from ...runtime.formats import MASK_MAGNITUDE
from ...runtime.shapes import Feed
from ..calibration.interpreter import Interpreter, Observer
from ..capture.adapter import iter_named_tensors, to_numpy
from ..settings import use_torch_defaults
from ..sources.base import ModuleSource

_Fingerprint = tuple[int, np.ndarray]
_FINGERPRINT_SIZE = 1024
"""Sampled values per tensor: enough to distinguish tensors, and small enough to store for all of them."""


@dataclass
class _ModuleCall:
    path: str
    inputs: list[_Fingerprint]
    outputs: list[_Fingerprint]


class _FingerprintObserver(Observer):
    """Stores a fingerprint of each graph tensor, keyed by element count."""

    def __init__(self, tolerance: float) -> None:
        self._tolerance, self._by_size = tolerance, collections.defaultdict[int, list[np.ndarray]](list)

    def on_output(self, value: ir.Value, tensor: Tensor, inputs: list[Any]) -> Tensor:
        for size, values in _compute_fingerprints(tensor):
            self._by_size[size].append(values)
        return tensor

    def contains_all(self, fingerprints: Sequence[_Fingerprint]) -> bool:
        return all(
            any(np.linalg.norm(x - values) <= self._tolerance * np.linalg.norm(values) for x in self._by_size[size])
            for size, values in fingerprints
        )


@use_torch_defaults()
def find_first_divergence(source: ModuleSource, model: ir.Model, feed: Feed, tolerance: float) -> str | None:
    """Return the first module whose output matches no graph tensor and is not recovered later.

    The path is empty for the top-level `forward`.
    """
    observer, calls = _FingerprintObserver(tolerance), _record_module_calls(source, feed)
    Interpreter(model).run(feed, observer)
    paths = {edit.get_module_path(node) for node in model.graph}
    matching_calls = [call for call in calls if call.outputs and observer.contains_all(call.outputs)]

    def is_recovered(call: _ModuleCall) -> bool:
        """Fusion can remove an output, as in Conv + BatchNorm, while the consumer's output still matches."""
        return any(
            _is_inside(call.path, other.path)
            or any(np.array_equal(x, y) for _, x in call.outputs for _, y in other.inputs)
            for other in matching_calls
        )

    diverging_calls = (call for call in calls if not observer.contains_all(call.outputs) and not is_recovered(call))
    return next((call.path for call in diverging_calls if any(_is_inside(path, call.path) for path in paths)), None)


def _record_module_calls(source: ModuleSource, feed: Feed) -> list[_ModuleCall]:
    """Return the calls in completion order, so that a module precedes its parent."""
    calls, pending = list[_ModuleCall](), list[list[_Fingerprint]]()

    def on_enter(_: Any, arguments: Any) -> None:
        pending.append(_compute_fingerprints(arguments))  # Before the call: the module may mutate its inputs.

    def on_exit(path: str, _: Any, _arguments: Any, result: Any) -> None:
        calls.append(_ModuleCall(path, pending.pop(), _compute_fingerprints(result)))

    with contextlib.ExitStack() as stack:
        for path, module in source.adapter.wrapped.named_modules():
            stack.enter_context(module.register_forward_pre_hook(on_enter))
            stack.enter_context(module.register_forward_hook(functools.partial(on_exit, path)))
        source.run_reference(feed)
    return calls


def _compute_fingerprints(tree: Any) -> list[_Fingerprint]:
    arrays = [array.ravel() for _, leaf in iter_named_tensors(tree, "") if (array := to_numpy(leaf)).dtype.kind == "f"]
    sampled = [(x.size, x[:: x.size // _FINGERPRINT_SIZE | 1].astype(np.float64)) for x in arrays]
    return [(size, np.where(np.abs(x) < MASK_MAGNITUDE, x, 0)) for size, x in sampled]


def _is_inside(path: str, parent: str) -> bool:
    return not parent or path == parent or path.startswith(f"{parent}.")
