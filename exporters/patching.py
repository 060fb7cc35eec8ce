"""Temporary patches of torch, Transformers and the environment. A patch is visible to every thread, so one lock
serializes the sections that hold any.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

from ..runtime.errors import UnavailableError
from ..runtime.host import machine

_LOCK = threading.RLock()


@contextlib.contextmanager
def patch_attribute(target: Any, name: str, value: Any, create: bool = False) -> Iterator[None]:
    """Unless `create` is set, a missing attribute means that the library's version is not supported."""
    with _LOCK:
        if not create and not hasattr(target, name):
            owner = getattr(target, "__name__", type(target).__name__)
            versions = ", ".join(f"{library} {version}" for library, version in machine.get_library_versions().items())
            raise UnavailableError(f"{owner} has no attribute {name!r}. actforge does not support one of: {versions}.")
        with mock.patch.object(target, name, value, create=create):
            yield


@contextlib.contextmanager
def patch_environment(variables: Mapping[str, str]) -> Iterator[None]:
    with _LOCK, mock.patch.dict(os.environ, variables):
        yield
