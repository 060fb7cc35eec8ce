"""Run a function on a Ray cluster without a shared file system. Files are transferred as tar archives."""

from __future__ import annotations

import contextlib
import functools
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ...runtime.errors import UnavailableError, import_extra, summarize_exception
from ...runtime.host.paths import list_files

_CHUNK_BYTES = 64 << 20
"""Both sides hold a complete chunk in memory."""
RemoteFunction = Callable[[Path, Path], None]
"""`function(root, results_directory)`. Each uploaded file is at its absolute path below `root`."""


class Cluster:
    def __init__(self, ray: Any, resources: Mapping[str, Any]) -> None:
        self._ray, self._running_tasks = ray, set[Any]()
        self._task = ray.remote(_run_task).options(**resources)

    def run(self, function: RemoteFunction, files: list[Path], results_directory: Path) -> None:
        """Upload `files`, run `function` and download its output to `results_directory`. Thread-safe."""
        chunks = _pack_files(self._ray, {str(file.relative_to(file.anchor)): file for file in files})
        self._running_tasks.add(task := self._task.remote(function, chunks))
        _unpack_files(self._ray, self._ray.get(task), results_directory)
        self._running_tasks.discard(task)

    def stop(self) -> None:
        for task in list(self._running_tasks):
            self._ray.cancel(task, force=True)


@contextlib.contextmanager
def connect_cluster(address: str, resources: Mapping[str, Any]) -> Iterator[Cluster]:
    """Connect to Ray at `address`. An existing connection is reused and left open."""
    ray = import_extra("ray", "ray")
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            try:
                ray.init(address, logging_level="ERROR", log_to_driver=False)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise UnavailableError(f"Cannot reach Ray at {address}. {summarize_exception(error)}") from error
            stack.callback(ray.shutdown)
        yield Cluster(ray, resources)


def _run_task(function: RemoteFunction, chunks: list[Any]) -> list[Any]:
    ray = import_extra("ray", "ray")
    with tempfile.TemporaryDirectory() as directory:
        root, results_directory = Path(directory, "root"), Path(directory, "results")
        results_directory.mkdir()
        _unpack_files(ray, chunks, root)
        function(root, results_directory)
        return _pack_files(
            ray, {str(file.relative_to(results_directory)): file for file in list_files(results_directory)}
        )


def _pack_files(ray: Any, files: Mapping[str, Path]) -> list[Any]:
    with tempfile.TemporaryFile() as buffer:
        with tarfile.open(fileobj=buffer, mode="w", dereference=True) as archive:
            for name, file in files.items():
                archive.add(file, name)
        buffer.seek(0)
        return [ray.put(chunk) for chunk in iter(functools.partial(buffer.read, _CHUNK_BYTES), b"")]


def _unpack_files(ray: Any, chunks: list[Any], output_directory: Path) -> None:
    with tempfile.TemporaryFile() as buffer:
        for chunk in chunks:
            buffer.write(ray.get(chunk))
        buffer.seek(0)
        with tarfile.open(fileobj=buffer) as archive:
            archive.extractall(output_directory, filter="data")
