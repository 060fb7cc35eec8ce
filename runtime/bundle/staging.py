"""Atomic writes of files and bundle directories."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from pathlib import Path

# A lock on a network directory is valid on one host only, so each host removes only its own stale directories.
_PREFIX = f".actforge-staging-{zlib.crc32(os.uname().nodename.encode()):08x}-"
_INNER_DIRECTORY = "work"
"""The outer directory stays locked while in use, so callers get an inner one that can itself be locked as a parent."""
_BACKUP_SUFFIX = ".actforge-previous"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
"""Linux's values for renameat2."""


@contextlib.contextmanager
def create_scratch_directory(parent: Path) -> Iterator[Path]:
    """Create a hidden temporary directory in `parent`, and remove stale ones that killed processes left there."""
    parent.mkdir(parents=True, exist_ok=True)
    directory = parent / f"{_PREFIX}{uuid.uuid4().hex}"
    with contextlib.ExitStack() as stack:
        with _lock_directory(parent):
            for stale in parent.glob(f"{_PREFIX}*"):
                with contextlib.suppress(OSError), _lock_directory(stale, wait=False):
                    for backup in stale.rglob(f"*{_BACKUP_SUFFIX}"):  # The process was killed between two renames.
                        if not (
                            original_path := parent / backup.relative_to(stale / _INNER_DIRECTORY).with_suffix("")
                        ).exists():
                            backup.rename(original_path)
                    shutil.rmtree(stale)
            (directory / _INNER_DIRECTORY).mkdir(parents=True)
            stack.callback(shutil.rmtree, directory, ignore_errors=True)
            stack.enter_context(_lock_directory(directory))
        yield directory / _INNER_DIRECTORY


def is_scratch(name: Path) -> bool:
    return any(part.startswith(_PREFIX) for part in name.parts)


def write_text(path: Path, text: str) -> None:
    with create_scratch_directory(path.parent) as scratch:
        (scratch / path.name).write_text(text, encoding="utf-8")
        (scratch / path.name).replace(path)


def replace_directory(staged: Path, target: Path) -> None:
    """Atomically move `staged` to `target`. The previous `target` ends up at or next to `staged`."""
    with _lock_directory(target.parent):
        if target.exists():
            exchange = getattr(ctypes.CDLL(None), "renameat2", None)
            if exchange and exchange(_AT_FDCWD, bytes(staged), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE) == 0:
                return
            # Network file systems cannot exchange two names.
            backup = target.rename(staged.with_name(target.name + _BACKUP_SUFFIX))
            try:
                staged.rename(target)
            except BaseException:
                backup.rename(target)
                raise
        else:
            staged.rename(target)


@contextlib.contextmanager
def _lock_directory(directory: Path, wait: bool = True) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
