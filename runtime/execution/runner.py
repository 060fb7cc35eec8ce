"""The base class of all runners."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from ..bundle.directory import Bundle
from ..bundle.manifest import RunnerName
from ..errors import ActforgeError, RunError, UnavailableError, summarize_exception
from ..host import machine
from ..host.machine import BuilderName, Gpu
from ..shape_rules import ShapeRule, check_axes, check_shapes
from ..shapes import Feed, check_feed, create_broadcast_zeros


class Runner(abc.ABC):
    name: ClassVar[RunnerName]
    device: str
    runtime_version: str | None = None
    has_generic_kernels = False
    """Whether the runner uses different kernels at a shape that it has not been specialized for."""
    _aliases: Mapping[str, str] = {}
    """For each output that is written in place, the input whose memory it shares."""
    _last_shapes: object = None
    _last_step_signature: object = None
    _selected_rows: range | None = None
    """The rows of the state that `step` runs on. None is all of them."""

    def __init__(self, bundle: Bundle) -> None:
        self.manifest, self._rules = bundle.manifest, [ShapeRule(text) for text in bundle.manifest.shape_rules]
        check_axes(self._rules, self.manifest.inputs)
        self._bundle, self._state_inputs = bundle, Feed()
        self._full_state = Feed()
        """The state as it was stored. `_state_inputs` has only the selected rows."""
        self._output_names = list(dict.fromkeys([*(x.name for x in self.manifest.outputs), *self.manifest.feedback]))
        try:
            self._open(bundle)
        except ActforgeError:
            raise
        except Exception as error:
            raise RunError(f"The {self.name} runner cannot load {bundle.path}: {summarize_exception(error)}") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def check(self, feed: Mapping[str, Any]) -> None:
        """Raise InputError if `feed` violates the manifest's input specs or shape rules."""
        check_feed(self.manifest.inputs, feed)
        if self._rules and (shapes := {name: tuple(x.shape) for name, x in feed.items()}) != self._last_shapes:
            check_shapes(self._rules, shapes)
            self._last_shapes = shapes

    def run(self, feed: Feed) -> list[np.ndarray]:
        """Return the outputs in the manifest's order. The caller owns the arrays."""
        self.check(feed)
        return self.run_unchecked(feed)

    def run_unchecked(self, feed: Feed) -> list[np.ndarray]:
        """`run`, for shapes and types that have passed `check`."""
        return self._run_translating_errors(feed, self._run)

    def run_kernel_variants(self, feed: Feed) -> Iterator[list[np.ndarray]]:
        """Yield the outputs of each kernel variant that `run` may use for `feed`."""
        yield self.run(feed)

    def set_state(self, state: Feed) -> None:
        """Store `state` on the runner's device, replacing any earlier state. Pass `zeros` for an empty cache."""
        check_feed([spec for spec in self.manifest.inputs if spec.name in state], state)
        with _TRANSLATE_ERRORS:
            self._track_state(self._set_state(state))

    def select_rows(self, rows: range) -> range:
        """Restrict `step` to `rows` of the state, or to the superset that this runner needs. Return those rows."""
        all_rows = range(len(next(iter(self._full_state.values()))))
        rows = self._widen_rows(rows) if self._updates_state_in_place() else all_rows
        if rows != (self._selected_rows or all_rows):
            self._state_inputs = {name: x[rows.start : rows.stop] for name, x in self._full_state.items()}
            self._selected_rows = rows
            with _TRANSLATE_ERRORS:
                self._bind_rows(rows)
        return rows

    def step(self, feed: Feed, names: Sequence[str], generic: bool = False) -> list[np.ndarray]:
        """Run on `feed` and the state, update the state from the feedback outputs, and return the outputs in `names`.

        With `generic`, no kernels are compiled for this shape, which suits a shape that will not recur.
        """
        signature = [(name, x.shape, x.dtype) for name, x in (self._state_inputs | feed).items()]
        if signature != self._last_step_signature:
            self.check(self._create_state_placeholders() | feed)
            self._last_step_signature = signature
        with _TRANSLATE_ERRORS:
            return self._step({name: np.asarray(array, order="C") for name, array in feed.items()}, names, generic)

    def grow_cache(self, capacity: int, lengths: Sequence[int]) -> None:
        """Keep `lengths` tokens of each row, and zero-pad to `capacity`. The graph must have a dynamic cache length."""
        self.select_rows(range(len(lengths)))
        state = self._read_state()
        for name in self.manifest.feedback.values():
            old_cache = state[name]
            state[name] = np.zeros((*old_cache.shape[:2], capacity, old_cache.shape[3]), old_cache.dtype)
            for row, length in enumerate(lengths):
                state[name][row, :, :length] = old_cache[row, :, :length]
        with _TRANSLATE_ERRORS:
            self._track_state(self._adopt_state(state))

    @property
    def uses_gpu(self) -> bool:
        return self.name in ("engine", "onnxruntime-cuda")

    @property
    def driver_version(self) -> str | None:
        return machine.get_driver_version() if self.uses_gpu else None

    @property
    def has_state(self) -> bool:
        return bool(self._state_inputs)

    @functools.cached_property
    def encoder(self) -> Runner | None:
        bundle = self._bundle.get_encoder_bundle()
        return bundle and self._create_similar_runner(bundle)

    def release(self) -> None:
        """Free the memory that earlier runs allocated."""
        self._track_state({})

    def close(self) -> None:
        if encoder := vars(self).pop("encoder", None):
            encoder.close()
        self._track_state({})
        self._close()

    def _create_similar_runner(self, bundle: Bundle) -> Runner:
        """Return a runner for `bundle` with the same type and settings."""
        return type(self)(bundle)

    def _track_state(self, state: Feed) -> None:
        self._full_state, self._state_inputs, self._selected_rows = state, dict(state), None

    def _updates_state_in_place(self) -> bool:
        """Whether each feedback output shares the memory of its input, which a step on some of the rows requires."""
        return all(self._aliases.get(output) == name for output, name in self.manifest.feedback.items())

    def _widen_rows(self, rows: range) -> range:
        return rows

    def _bind_rows(self, rows: range) -> None:  # noqa: B027
        """Point the device's state inputs at `rows`. State in host arrays needs no binding."""

    def _adopt_state(self, state: Feed) -> Feed:
        """Like `_set_state`, but the runner may keep the arrays of `state` without copying them."""
        return self._set_state(state)

    def _read_state(self) -> Feed:
        """Return the state as host arrays. A cache may be a view that is valid only until the state is replaced."""
        return dict(self._state_inputs)

    def _set_state(self, state: Feed) -> Feed:
        return {name: np.array(array, order="C") for name, array in state.items()}

    def _create_state_placeholders(self) -> Feed:
        """Return zero arrays with the shapes and dtypes of the state inputs."""
        return {
            x.name: create_broadcast_zeros(self._state_inputs[x.name].shape, x.dtype)
            for x in self.manifest.inputs
            if x.name in self._state_inputs
        }

    def _step(self, feed: Feed, names: Sequence[str], generic: bool) -> list[np.ndarray]:
        outputs = dict(zip(self._output_names, self._run(self._state_inputs | feed), strict=True))
        self._state_inputs |= {name: outputs[output] for output, name in self.manifest.feedback.items()}
        return [outputs[name].copy() for name in names]

    @abc.abstractmethod
    def _close(self) -> None: ...

    @abc.abstractmethod
    def _open(self, bundle: Bundle) -> None: ...

    @abc.abstractmethod
    def _run(self, feed: Feed) -> list[np.ndarray]: ...

    def _run_translating_errors(self, feed: Feed, run: Callable[[Feed], list[np.ndarray]]) -> list[np.ndarray]:
        with _TRANSLATE_ERRORS:
            return run({name: np.asarray(array, order="C") for name, array in feed.items()})


class _RunErrorTranslator:
    """Raises another library's exception as a RunError. A class costs less per call than a generator would."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, ActforgeError):
            raise RunError(summarize_exception(error)) from error


_TRANSLATE_ERRORS = _RunErrorTranslator()


def require_gpu(purpose: str, builder: BuilderName | None = None) -> Gpu:
    """Return the local GPU, or raise UnavailableError. With `builder`, it must support that builder's engines."""
    if builder and (reason := machine.explain_gpu_incompatibility(builder)):
        raise UnavailableError(f"{purpose} is not possible here: {reason}.")
    gpu = machine.get_local_gpu()
    if gpu is None:
        raise UnavailableError(f"{purpose} needs an NVIDIA GPU, and none was found.")
    return gpu
