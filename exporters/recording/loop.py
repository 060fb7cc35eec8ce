"""Validate a bundle inside the user's own loop, where the errors of its calls accumulate."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from ...runtime.bundle.cases import Batch, ExpectedOutput
from ...runtime.bundle.directory import Bundle
from ...runtime.bundle.manifest import Budget, Evaluation, OutputSpec
from ...runtime.errors import InputError, summarize_exception
from ...runtime.execution.loading import LoadedBundle
from ...runtime.execution.runner import Runner
from ...runtime.formats import FP16, RECIPES
from ...runtime.progress import log
from ...runtime.shapes import Feed
from ...runtime.validation.comparator import Comparator
from ..capture.adapter import iter_named_leaves, to_numpy
from . import arguments
from .bundle_call import BundleCall
from .methods import MethodOverride, install_override

_RESULT_NAME = "loop"
_REPEAT_BUDGET = Budget(error=RECIPES[FP16.name].max_error)
"""A GPU's nondeterministic kernels change a result by less than this, and another seed by far more."""


class _CallCounter(MethodOverride):
    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__(module, name)
        self._method, self.count = getattr(module, name), 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.count += 1
        return self._method(*args, **kwargs)


class LoopValidator:
    def __init__(self, loop: Callable[[], Any], module: nn.Module, method: str, max_error: float | None) -> None:
        """Run `loop` twice with the original module: for the reference, and to check that it is repeatable."""
        self._loop, self._module, self._max_error = loop, module, max_error
        log.debug("running the loop in PyTorch")
        try:
            with install_override(counter := _CallCounter(module, method)):
                self._expected, repeated = self._run_loop(), self._run_loop()
        except Exception as error:
            raise InputError(f"`loop=` fails with the original module. {summarize_exception(error)}") from error
        if not counter.count:
            raise InputError(f"`loop=` never calls this {type(module).__name__}'s {method}, so it validates nothing.")
        if not self._expected:
            raise InputError("`loop=` must return its final result: tensors, arrays, images, numbers or texts.")
        if any(y.dtype.kind == "f" and np.isnan(y).any() for y in self._expected.values()):
            raise InputError("`loop=` returns NaN with the original module, so its result cannot be compared.")
        if failures := self._compare_results(repeated, _REPEAT_BUDGET).failures:
            raise InputError(
                f"`loop=` gives two different results with the original module ({failures[0]}). Create its "
                "generators and its initial state inside the function."
            )

    def record(self, bundle: Bundle, runner: Runner) -> None:
        """Run the loop with `runner` in place of the module's method, and store the comparison in the manifest."""
        log.debug("%s %s: running the loop", bundle.manifest.source, bundle.manifest.precision)
        budget = Budget(error=self._max_error or bundle.manifest.budget.error)
        try:
            with install_override(BundleCall(self._module, LoadedBundle(bundle, runner))):
                actual = self._run_loop()
        except Exception as error:
            evaluation = Evaluation(samples=0, checks=[], failures=[f"The loop failed: {summarize_exception(error)}"])
        else:
            evaluation = self._compare_results(actual, budget)
        bundle.update_manifest(loop_evaluation=evaluation)

    def _run_loop(self) -> Feed:
        with _use_fixed_seeds(), torch.no_grad():
            leaves = iter_named_leaves(self._loop(), _RESULT_NAME)
        return {name: array for name, leaf in leaves if (array := _to_array(leaf)) is not None and array.size}

    def _compare_results(self, actual: Feed, budget: Budget) -> Evaluation:
        expected = self._expected
        if actual.keys() != expected.keys():
            return Evaluation(
                samples=0, checks=[], failures=[f"The loop returned {list(actual)}, not {list(expected)}"]
            )
        specs = [
            OutputSpec(name=name, kind="levels" if y.dtype == np.uint8 else "values") for name, y in expected.items()
        ]
        comparator = Comparator(specs, budget)
        batch = Batch("data", {}, [ExpectedOutput(y, y.shape) for y in expected.values()])
        comparator.add(batch, [actual[name] for name in expected], "the loop's final result")
        checks = comparator.compute_checks()
        return Evaluation(samples=1, checks=checks, failures=comparator.list_failures(checks))


def _to_array(leaf: Any) -> np.ndarray | None:
    """Return a copy of `leaf` as a batch of one sample, or None if it has no comparable value."""
    if isinstance(leaf, str):
        leaf = np.array(list(map(ord, leaf)))
    is_comparable = arguments.is_array(leaf) or isinstance(leaf, Image.Image | int | float | np.number | np.bool_)
    return np.array(to_numpy(leaf))[None] if is_comparable else None


@contextlib.contextmanager
def _use_fixed_seeds() -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python, and restore their states on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(devices):
            for generator in (torch.default_generator, *(torch.cuda.default_generators[x] for x in devices)):
                generator.manual_seed(0)
            np.random.seed(0)
            random.seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
