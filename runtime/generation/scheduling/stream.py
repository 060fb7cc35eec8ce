"""The iterator that `LoadedBundle.stream` returns."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from ..completion import Completion
from .job import Job
from .scheduler import Scheduler


class Stream(Iterator[Any]):
    """Joins the batch when its first item is requested. Closing or dropping it frees its row."""

    def __init__(self, scheduler: Scheduler, job: Job, convert_chunk: Callable[[Completion], Any]) -> None:
        """`convert_chunk` returns the item to yield, or None to skip the chunk."""
        self._scheduler, self._job, self._convert_chunk = scheduler, job, convert_chunk
        self._is_submitted = self._is_closed = False

    def __del__(self) -> None:
        self.close()

    def __next__(self) -> Any:
        self.submit()
        try:
            while not self._is_closed and (chunk := self._scheduler.wait_for_chunk(self._job)) is not None:
                if (item := self._convert_chunk(chunk)) is not None:
                    return item
        except BaseException:
            self.close()
            raise
        self.close()
        raise StopIteration

    def submit(self) -> None:
        """Join the queue now, without waiting for an item."""
        if not self._is_submitted:
            self._is_submitted = True
            self._scheduler.submit_job(self._job)

    def close(self) -> None:
        """May be called from any thread. It takes no lock, since the garbage collector may call it during a step."""
        self._is_closed = self._job.is_finished = True
