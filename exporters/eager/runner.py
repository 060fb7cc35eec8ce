"""Run a module in PyTorch: as the FP32 reference, or as the user wrote it."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ...runtime.errors import InputError, summarize_exception
from ...runtime.shapes import Feed, format_shapes
from ..capture.adapter import Adapter, to_numpy
from ..capture.rewrites.half_precision import FORMAT_NAMES, compute_in_fp32
from ..capture.source_location import is_raised_in, locate_error
from .shape_limits import RejectedInputError

_MIN_MIXED_FP32_FRACTION = 0.1
"""With a smaller fraction of its weights in FP32, as for norms or a LoRA adapter, a model is a 16-bit checkpoint."""


class OriginalModule(NamedTuple):
    """The caller's module, which is never run or modified."""

    module: nn.Module
    create_copy: Callable[[], nn.Module]
    """Returns a copy in eval mode, with the same dtypes and devices."""


class EagerRunner:
    def __init__(self, adapter: Adapter, original: OriginalModule | None, has_user_example: bool) -> None:
        """`original` is set if `adapter` holds an FP32 copy."""
        self._adapter, self._original, self._has_user_example = adapter, original, has_user_example
        self._accepts_example = False

    @functools.cached_property
    def half_precision_locations(self) -> dict[str, str]:
        """For each 16-bit format that the model uses beside FP32, the location of its first use."""
        locations = self._cast_locations.copy()
        parameters = {} if self._original is None else dict(self._original.module.named_parameters())
        fp32_count = sum(x.numel() for x in parameters.values() if x.dtype == torch.float32)
        if fp32_count > _MIN_MIXED_FP32_FRACTION * sum(x.numel() for x in parameters.values()):
            for path, parameter in parameters.items():
                if parameter.dtype in FORMAT_NAMES:
                    locations.setdefault(FORMAT_NAMES[parameter.dtype], f" in the parameter {path}")
        return locations

    @contextlib.contextmanager
    def use_fp32(self) -> Iterator[None]:
        """Override 16-bit casts, if the model has any. That is slow, and disables some of torch's fused kernels."""
        with compute_in_fp32(self._adapter) if self._cast_locations else contextlib.nullcontext():
            yield

    def run_reference(self, feed: Feed) -> list[np.ndarray]:
        try:
            with self.use_fp32():
                return _run_adapter(self._adapter, feed)
        except InputError:
            raise
        except Exception as error:
            if feed is self._adapter.example:
                raise InputError(self._describe_example_failure(error)) from error
            if not self._accepts_example:
                self.run_reference(self._adapter.example)
            raise RejectedInputError.from_feed(feed, _describe_failure(error, self._adapter)) from error

    def run_as_written(self, feed: Feed) -> list[np.ndarray]:
        """Run the model with its own dtypes, device, casts and autocast. Its exceptions are not converted."""
        if self._original is None:
            return _run_adapter(self._adapter, feed)
        default_options = {
            "device": next((parameter.device for parameter in self._original.module.parameters()), "cpu")
        }
        options = {name: self._adapter.example_options.get(name, default_options) for name in feed}
        return _run_adapter(self._unconverted_adapter, feed, options)

    @functools.cached_property
    def _cast_locations(self) -> dict[str, str]:
        """The 16-bit formats that the model's code requests on the example. `run_reference` reports any exception."""
        with compute_in_fp32(self._adapter) as locations, contextlib.suppress(Exception):
            _run_adapter(self._adapter, self._adapter.example)
            self._accepts_example = True
        return locations

    @functools.cached_property
    def _unconverted_adapter(self) -> Adapter:
        assert self._original is not None
        adapter = copy.copy(self._adapter)
        adapter._modules = {}
        adapter.wrapped = self._original.create_copy()
        return adapter

    def _describe_example_failure(self, error: Exception) -> str:
        example, failure = self._adapter.example, _describe_failure(error, self._adapter)
        shapes = format_shapes({name: array.shape for name, array in example.items()})
        if not is_raised_in(error, self._adapter.wrapped):
            return f"actforge cannot convert the model's arguments or results to dense tensors{failure}"
        if self._original is None and not self._has_user_example:
            return (
                f"The model rejects the inputs that actforge created for it, {shapes}{failure}\n"
                "Load the model yourself, and pass the module with example inputs."
            )
        plain_failure = failure if self._original is None else self._find_plain_failure(self._original.module)
        if plain_failure:
            return f"The model fails in PyTorch on its example inputs {shapes}{plain_failure}"
        return (
            "The model runs as you passed it, but actforge captures a copy in FP32, on the CPU and in eval mode, and "
            f"that copy fails{failure}\nTake each dtype and device from an input or a parameter."
        )

    def _find_plain_failure(self, original: nn.Module) -> str | None:
        if not self._has_user_example:  # The example is from a recording, so the call has succeeded.
            return None
        adapter = self._unconverted_adapter.train(original.training)
        try:
            self.run_as_written(adapter.example)
        except Exception as error:
            return _describe_failure(error, adapter)
        return None


def _run_adapter(adapter: Adapter, feed: Feed, options: Mapping[str, Any] | None = None) -> list[np.ndarray]:
    """`options` has the keywords of `Tensor.to` for each input."""
    tensors = [torch.from_numpy(np.array(x)) for x in feed.values()]
    if options:
        tensors = [x.to(**options[name]) for name, x in zip(feed, tensors, strict=True)]
    with torch.no_grad():
        return list(map(to_numpy, adapter(*tensors)))


def _describe_failure(error: Exception, adapter: Adapter) -> str:
    return f"{locate_error(error, adapter)}. {summarize_exception(error)}"
