"""Reject input values on which a bundle would give a wrong result: clipped, non-finite, or out-of-range indices."""

from __future__ import annotations

import collections
import functools
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..bundle.cases import read_batch
from ..bundle.directory import Bundle
from ..bundle.input_limits import IndexRange
from ..errors import InputError
from ..execution import tensors
from .value_ranges import RangeMeter

_ROW_FACTOR = 4
"""One row may be this many times the limit on a batch. Validation allows its worst sample 5 times the budget."""
_SCALAR_SHAPE = (1, 1)
"""A scalar is measured as a batch of one row."""
_PENDING = -1.0
"""No statistic is negative, so this marks host memory that the GPU has not written yet."""
_OPT_OUT = "To run it anyway, load the bundle with check_values=False."


class ValueChecker:
    """Host arrays are checked at once. CUDA tensors are checked on their stream, and a later call raises the error."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self._limits = bundle, bundle.manifest.input_limits
        self._ranks = {spec.name: len(spec.min or _SCALAR_SHAPE) for spec in bundle.manifest.inputs}
        self._host_meters = {name: RangeMeter(x, self._ranks[name]) for name, x in self._limits.value_ranges.items()}
        self._pending = collections.deque[tuple[Any, list[str], list[str], list[str]]]()

    def check_inputs(self, feed: Mapping[str, np.ndarray]) -> None:
        for item in self._limits.index_ranges:
            x = _select_column(feed.get(item.input), item)
            if x is not None and x.size and not item.low <= x.min() <= x.max() <= item.high:
                raise InputError(f"{_describe_index_range(item)} Its values are from {x.min()} to {x.max()}.")
        for name, meter in self._host_meters.items():
            x = feed.get(name)
            x = x if x is None or x.ndim else x.reshape(_SCALAR_SHAPE).astype(np.float32)
            if x is None or not x.size or meter.is_clearly_valid(x, _ROW_FACTOR):
                continue
            with np.errstate(all="ignore"):
                if not all(ratio <= 1 for ratio in self._compute_ratios(meter, x)):
                    actual = "It holds NaN." if np.isnan(x).any() else f"It spans {x.min():.4g} to {x.max():.4g}."
                    raise InputError(f"{self._describe_value_range(name)} {actual} {_OPT_OUT}")

    def check_outputs(self, feed: Mapping[str, np.ndarray], names: Sequence[str], outputs: Sequence[Any]) -> None:
        for x in (*feed.values(), *outputs):
            if x.dtype.kind == "f" and np.count_nonzero(np.isfinite(x)) < x.size:
                self._check_finiteness(_compute_amaxes(feed), _compute_amaxes(dict(zip(names, outputs, strict=True))))
                return

    def enqueue_checks(self, feed: Mapping[str, Any], names: Sequence[str], outputs: Sequence[Any]) -> None:
        """Check CUDA tensors without synchronization. An input outside its limit sets the float outputs to NaN."""
        torch = sys.modules["torch"]
        feed = {name: x for name, x in feed.items() if x.numel()}
        float_outputs = [
            (name, y) for name, y in zip(names, outputs, strict=True) if y.is_floating_point() and y.numel()
        ]
        float_inputs = [(name, x) for name, x in feed.items() if x.is_floating_point()]
        limits = list(self._compute_device_ratios(feed))
        amaxes = [torch.linalg.vector_norm(x, math.inf).float() for _, x in (*float_inputs, *float_outputs)]
        if not (amaxes or limits):
            return
        statistics = torch.stack([*(ratio for _, ratio in limits), *amaxes])
        on_host = torch.full(statistics.shape, _PENDING, dtype=torch.float32, device="cpu", pin_memory=True)
        on_host.copy_(statistics, non_blocking=True)
        if limits:
            is_invalid = ~(statistics[: len(limits)] <= 1).all()
            for _, y in float_outputs:
                y.masked_fill_(is_invalid, math.nan)
        messages = [message for message, _ in limits]
        self._pending.append((on_host, messages, list(dict(float_inputs)), list(dict(float_outputs))))

    def raise_completed(self) -> None:
        """Raise the error of the first earlier call on CUDA tensors that has completed and failed a check."""
        while self._pending and _PENDING not in (values := self._pending[0][0].tolist()):
            _, messages, input_names, output_names = self._pending.popleft()
            remaining = iter(values)
            try:
                for message, ratio in zip(messages, remaining, strict=False):
                    if not ratio <= 1:
                        raise InputError(message)
                self._check_finiteness(*(dict(zip(x, remaining, strict=False)) for x in (input_names, output_names)))
            except InputError as error:
                raise InputError(f"An earlier call on CUDA tensors gave an invalid result. {error}") from None

    def wait_for_pending(self) -> None:
        if self._pending:
            sys.modules["torch"].cuda.synchronize(0)
            self.raise_completed()

    def _compute_ratios(self, meter: RangeMeter, x: Any) -> Iterator[Any]:
        """Scalars that are at most 1 for a valid input, and NaN for one that holds NaN."""
        if self._limits.handles_nan:
            x = _get_namespace(x).where(x == x, x, meter.mean)
        limits = meter.value_range
        for limit, compute in (
            (limits.max_excess, meter.compute_excess),
            (limits.max_deviation, meter.compute_deviation),
        ):
            if limit is not None:
                rows = compute(x)
                yield _get_namespace(x).maximum(rows.mean(), rows.max() / _ROW_FACTOR**2) / limit**2
        if limits.max_excess is None and limits.max_deviation is None:
            yield x.clip(0, 0).sum()

    def _compute_device_ratios(self, feed: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        for item in self._limits.index_ranges:
            if (x := _select_column(feed.get(item.input), item)) is not None:
                x = x.long()
                yield _describe_index_range(item), (x != x.clip(item.low, item.high)).any() * 2.0
        for name, meter in self._device_meters.items():
            if name in feed:
                message = f"{self._describe_value_range(name)} {_OPT_OUT}"
                x = feed[name] if feed[name].ndim else feed[name].reshape(_SCALAR_SHAPE)
                yield from ((message, ratio) for ratio in self._compute_ratios(meter, x.float()))

    @functools.cached_property
    def _device_meters(self) -> dict[str, RangeMeter]:
        upload = functools.partial(tensors.from_numpy, device="cuda:0")
        return {name: RangeMeter(x, self._ranks[name], upload) for name, x in self._limits.value_ranges.items()}

    def _check_finiteness(self, inputs: Mapping[str, float], outputs: Mapping[str, float]) -> None:
        """Each value is NaN if its tensor holds NaN, else infinite if it holds an infinity, and else finite."""
        precision = self._bundle.manifest.precision
        if nan_inputs := [name for name, amax in inputs.items() if math.isnan(amax)]:
            if not self._limits.handles_nan and not any(map(math.isnan, outputs.values())):
                raise InputError(
                    f"The input {nan_inputs[0]!r} holds NaN, which the {precision} graph turned into ordinary numbers. "
                    + _OPT_OUT
                )
        elif all(map(math.isfinite, inputs.values())):
            for name, amax in outputs.items():
                if math.isnan(amax) or (math.isinf(amax) and name not in self._infinite_outputs):
                    raise InputError(
                        f"The inputs are finite, and the output {name!r} holds {amax}: "
                        f"a value overflowed at {precision}, or the model is undefined there. Deploy it with such "
                        f"inputs in `data=`. {_OPT_OUT}"
                    )

    @functools.cached_property
    def _infinite_outputs(self) -> set[str]:
        """The outputs in which the reference itself contains infinities, such as masked scores."""
        manifest = self._bundle.manifest
        if manifest.postprocess:
            return {spec.name for spec in manifest.outputs}
        batches = (read_batch(self._bundle.path, manifest.case_inputs, case) for case in manifest.cases)
        return {
            spec.name
            for batch in batches
            for spec, expected in zip(manifest.outputs, batch.expected, strict=True)
            if np.isinf(expected.values).any()
        }

    def _describe_value_range(self, name: str) -> str:
        value_range = self._limits.value_ranges[name]
        by_index = "" if value_range.axis is None else f", with a range for each index of axis {value_range.axis}"
        return (
            f"The input {name!r} is too far outside the calibrated range ({min(value_range.low):.4g} to "
            f"{max(value_range.high):.4g}{by_index}) for quantized values to meet the budget. Check its preprocessing, "
            "or deploy the model with such inputs in `data=`."
        )


def _compute_amaxes(arrays: Mapping[str, np.ndarray]) -> dict[str, float]:
    return {name: float(np.abs(x).max(initial=0)) for name, x in arrays.items() if x.dtype.kind == "f"}


def _select_column(x: Any, item: IndexRange) -> Any:
    return x if x is None or item.column is None else x[..., item.column]


def _describe_index_range(item: IndexRange) -> str:
    column = "" if item.column is None else f" in column {item.column}"
    return f"The input {item.input!r} indexes a table{column}, so each id must be from {item.low} to {item.high}."


def _get_namespace(x: Any) -> Any:
    return sys.modules["torch"] if tensors.is_tensor(x) else np
