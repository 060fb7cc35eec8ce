"""`record_inputs`: store the arguments of a module's calls while the user's own code runs."""

from __future__ import annotations

import contextlib
import copy
import inspect
import pickle
import threading
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn

from ...runtime.errors import InputError
from ...runtime.keywords import validate_keywords
from ...runtime.shapes import Feed, Shape
from ..capture.adapter import map_leaves, to_numpy
from ..data.readers.arrays import Spool
from . import arguments
from .methods import MethodOverride, install_override, resolve_method

_DEFAULT_MAX_MEMORY_BYTES = 256 << 20
"""About eight 50-step runs of Stable Diffusion's UNet, and little beside such a model's weights."""


@dataclass(frozen=True)
class RecordedCall:
    shapes: dict[str, Shape]
    dtypes: dict[str, np.dtype]
    """Both are of the tensors and the Python numbers, by path. Floats are FP32."""
    constants: dict[str, str]
    """The descriptions of all leaves other than tensors, including Python numbers."""
    return_dict: str


class Recording:
    """The calls of one method. Pass it as `data=` or `eval_data=`. `len` counts the calls."""

    def __init__(self, module: nn.Module, method: str, max_memory_bytes: int) -> None:
        self.method, self.title = method, f"{type(module).__name__}.{method}"
        self.calls: list[RecordedCall] = []
        self.generator_names: set[str] = set()
        """The arguments that held a random generator in any call."""
        self._first_call: tuple[inspect.BoundArguments, int] | None = None
        self._spool, self._lock, self._is_closed = Spool(max_memory_bytes), threading.Lock(), False

    def __len__(self) -> int:
        return len(self.calls)

    def __repr__(self) -> str:
        location = "on disk" if self.is_on_disk else "in memory"
        return f"<Recording of {self.title}: {len(self)} calls, {self._spool.size} bytes {location}>"

    @property
    def is_on_disk(self) -> bool:
        return self._spool.is_on_disk

    def close(self) -> None:
        """Free the stored tensors now. Garbage collection and the end of the process do that too."""
        self._is_closed, self._first_call = True, None
        self._spool.close()

    def check_readable(self) -> None:
        if self._is_closed:
            raise InputError(f"The recording of {self.title} has been closed.")
        if not self.calls:
            raise InputError(
                f"The recording of {self.title} has no calls. Call it through the module inside the `with` block: a "
                "bound method that was saved earlier is not recorded. If your code calls another method, record that "
                "one, as in record_inputs(vae.decode)."
            )

    def copy_first_call(self) -> tuple[inspect.BoundArguments, int]:
        """Return the first call's arguments, and the number of them that were positional."""
        assert self._first_call is not None
        call, positional_count = self._first_call
        return _copy_call(call), positional_count

    def read_arrays(self, index: int) -> Feed:
        """Return the tensors and Python numbers of call `index`."""
        return pickle.loads(self._spool[index])  # Only this process has written it.

    def find_inputs(self) -> tuple[dict[str, np.dtype], dict[str, str]]:
        """Return the dtype of each input, and the constants. An input is a tensor, or a Python number that varies."""
        self.check_readable()
        first, dtypes = self.calls[0], dict[str, np.dtype]()
        for name, shape in first.shapes.items():
            is_constant = name in first.constants and len({call.constants.get(name) for call in self.calls}) == 1
            if not is_constant and all(name in call.shapes for call in self.calls):
                if len(ranks := {len(call.shapes[name]) for call in self.calls}) > 1:
                    raise self._create_variation_error(name, *(f"a tensor of rank {x}" for x in sorted(ranks)[:2]))
                all_dtypes = sorted({call.dtypes[name] for call in self.calls}, key=str)
                kinds = {dtype.kind for dtype in all_dtypes}
                if len(kinds) > 1 and (shape or "b" in kinds):
                    raise self._create_variation_error(name, str(all_dtypes[0]), str(all_dtypes[-1]))
                dtypes[name] = np.dtype(np.float32) if "f" in kinds else np.result_type(*all_dtypes)
        constants = _omit_inputs(first, dtypes)
        for call in self.calls:
            if difference := arguments.find_difference(_omit_inputs(call, dtypes), constants):
                raise self._create_variation_error(*difference)
        return dtypes, constants

    def check_constants(self, input_names: Collection[str], constants: Mapping[str, str]) -> None:
        """Raise InputError unless each call has the `constants` of a graph with `input_names`."""
        for call in self.calls:
            arguments.check_constants(_omit_inputs(call, input_names), constants)

    @contextlib.contextmanager
    def record_call(self, call: inspect.BoundArguments, positional_count: int) -> Iterator[None]:
        """Copy the arguments before the method can modify them, and store them if the method returns."""
        named = arguments.get_arguments_with_defaults(call)
        generator_names = [name for name, value in named.items() if arguments.is_generator(value)]
        leaves = arguments.flatten_arguments(named, generator_names)
        tensor_names = [name for name, leaf in leaves.items() if arguments.is_array(leaf)]
        constants = arguments.describe_constants(leaves, tensor_names)
        arrays = {name: to_numpy(x) for name, x in leaves.items() if name in tensor_names or arguments.is_number(x)}
        record = RecordedCall(
            {name: x.shape for name, x in arrays.items()},
            {name: x.dtype for name, x in arrays.items()},
            constants,
            arguments.describe_constant(arguments.RETURN_DICT, named.get(arguments.RETURN_DICT)),
        )
        content, first_call = pickle.dumps(arrays), self._first_call or (_copy_call(call), positional_count)
        yield
        with self._lock:
            self._spool.append(content)
            self.calls.append(record)
            self.generator_names.update(generator_names)
            self._first_call = self._first_call or first_call

    def _create_variation_error(self, name: str, first: str, second: str) -> InputError:
        return InputError(
            f"The argument {name!r} of {self.title} is {first} in one recorded call and {second} in another. One graph "
            "can vary only in its tensors' sizes and values, and in numbers. Record each kind of call separately."
        )


class _RecordingOverride(MethodOverride):
    def __init__(self, module: nn.Module, recording: Recording) -> None:
        super().__init__(module, recording.method)
        self._method, self._recording, self._thread = getattr(module, recording.method), recording, threading.local()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(self._thread, "is_in_call", False):  # The graph of the outer call includes a recursive one.
            return self._method(*args, **kwargs)
        self._thread.is_in_call = True
        try:
            with self._recording.record_call(arguments.bind_arguments(self.__signature__, args, kwargs), len(args)):
                return self._method(*args, **kwargs)
        finally:
            self._thread.is_in_call = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy of the module is not recorded."""
        return copy.deepcopy(self._method, memo)


@validate_keywords
@contextlib.contextmanager
def record_inputs(module: Any, *, max_memory_bytes: NonNegativeInt = _DEFAULT_MAX_MEMORY_BYTES) -> Iterator[Recording]:
    """Record the calls of `module`, or of a bound method such as `vae.decode`, inside a `with` block.

    The tensors are copied. Once they exceed `max_memory_bytes`, they move to an unnamed temporary file.
    """
    owner, method = resolve_method(module)
    recording = Recording(owner, method, max_memory_bytes)
    with install_override(_RecordingOverride(owner, recording)):
        yield recording


def _omit_inputs(call: RecordedCall, input_names: Collection[str]) -> dict[str, str]:
    descriptions = dict.fromkeys(call.shapes, "a tensor") | call.constants
    return {name: text for name, text in descriptions.items() if name not in input_names}


def _copy_call(call: inspect.BoundArguments) -> inspect.BoundArguments:
    """Return a deep copy whose tensors, generators and devices are on the CPU."""

    def copy_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return to_numpy(leaf).copy()
        if isinstance(leaf, torch.Generator):
            return torch.Generator()
        return torch.device("cpu") if isinstance(leaf, torch.device) else copy.deepcopy(leaf)

    return inspect.BoundArguments(call.signature, map_leaves(dict(call.arguments), copy_leaf))
