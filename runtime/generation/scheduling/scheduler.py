"""Continuous batching: assign jobs to rows of the cache, and advance all of them in one step."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Sequence

import numpy as np

from ...errors import InputError
from ..completion import Completion
from ..scoring import Scorer
from .job import EncoderSource, Job


class Scheduler:
    """Thread-safe, and has no thread of its own: a caller that waits for a chunk runs the steps, for every job.

    A running job advances and buffers its chunks even if nobody reads them. So each row becomes free, and a thread
    that interleaves more streams than there are rows cannot deadlock.
    """

    def __init__(
        self, create_scorer: Callable[[int, Sequence[EncoderSource]], Scorer], row_count: int, has_encoder: bool
    ) -> None:
        self._create_scorer, self._has_encoder = create_scorer, has_encoder
        self._scorer: Scorer | None = None
        self._queue, self._running = collections.deque[Job](), list[Job]()
        self._rows_by_last_use = list(range(row_count))
        self._condition, self._is_stepping = threading.Condition(), False
        self._close_message: str | None = None

    def submit_job(self, job: Job) -> None:
        self._queue.append(job)

    def wait_for_chunk(self, job: Job) -> Completion | None:
        """Return the next chunk of a submitted `job`, or None after its last. Raise its error after its last chunk."""
        while True:
            with self._condition:
                self._condition.wait_for(lambda: job.chunks or job.is_finished or not self._is_stepping)
                if self._close_message is not None:
                    raise InputError(self._close_message)
                # Read first, since a concurrent step appends the last chunk and then finishes the job.
                is_finished = job.is_finished
                if job.chunks:
                    return job.chunks.popleft()
                if is_finished:
                    if job.error is not None:
                        raise job.error
                    return None
                if self._is_stepping:
                    continue
                self._is_stepping = True
            try:
                self._run_step()
            finally:
                with self._condition:
                    self._is_stepping = False
                    self._condition.notify_all()

    def close(self, message: str) -> None:
        """Wait for the current step. Each waiting or later caller then gets an InputError with `message`."""
        with self._condition:
            self._close_message = message
            self._condition.wait_for(lambda: not self._is_stepping)
            self._scorer = None

    def _run_step(self) -> None:
        self._release_rows()
        try:
            self._admit_jobs()
            results = self._score_jobs()
        except BaseException as error:
            jobs = self._running
            self._discard_cache()
            if not isinstance(error, Exception):
                raise
            self._retry_separately(jobs)
        else:
            for job, logits in zip(self._running, results, strict=True):
                job.resume(logits)

    def _discard_cache(self) -> None:
        """After a failed step the cache may hold a NaN, which would propagate through the mask to later sequences."""
        self._scorer = None
        for job in self._running:
            job.row = None

    def _retry_separately(self, jobs: Sequence[Job]) -> None:
        """Repeat a failed step for each of `jobs` in an empty cache, so that only those that cause an error fail."""
        for job in jobs:
            try:
                logits = self._create_scorer(self._count_rows([job]), [job.source])(job.sequences)
            except Exception as error:
                job.fail(error)
            else:
                job.resume(logits)

    def _release_rows(self) -> None:
        """An unfinished job that has lost its row returns to the front of the queue."""
        unfinished = [job for job in self._running if not job.is_finished]
        self._queue.extendleft(job for job in reversed(unfinished) if job.row is None)
        self._running = [job for job in unfinished if job.row is not None]

    def _admit_jobs(self) -> None:
        """Jobs start in order. Beam search runs alone, and an encoder's outputs are set only for a whole batch."""
        was_idle, row_count = not self._running, len(self._rows_by_last_use)
        while self._queue and len(self._running) < row_count and (was_idle or not self._has_encoder):
            if (job := self._queue[0]).is_finished:
                self._queue.popleft()
            elif self._running and max(job.beam_count, self._running[0].beam_count) > 1:
                break
            else:
                self._running.append(self._queue.popleft())
        if not (new_jobs := [job for job in self._running if job.row is None]):
            return
        max_length = max(len(sequence) for job in new_jobs for sequence in job.sequences)
        if self._has_encoder:
            self._scorer = self._create_scorer(self._count_rows(new_jobs), [job.source for job in new_jobs])
        elif self._scorer is None or (was_idle and self._scorer.is_oversized(max_length)):
            self._scorer = self._create_scorer(row_count, [])
        for index, job in enumerate(new_jobs):
            job.row = index if self._has_encoder or job.beam_count > 1 else self._select_row(job.sequences[0])
            self._rows_by_last_use.remove(job.row)
            self._rows_by_last_use.append(job.row)
            if job.cached_token_count is None:
                job.cached_token_count = self._scorer.count_reusable_tokens(job.row, job.sequences[0])

    def _count_rows(self, jobs: Sequence[Job]) -> int:
        return min(sum(job.beam_count for job in jobs), len(self._rows_by_last_use))

    def _select_row(self, sequence: list[int]) -> int:
        """Return the free row whose cached tokens `sequence` continues, or else one that is cheap to overwrite."""
        scorer, busy_rows = self._scorer, [job.row for job in self._running if job.row is not None]
        assert scorer is not None
        reusable_counts = {
            row: scorer.count_reusable_tokens(row, sequence) for row in self._rows_by_last_use if row not in busy_rows
        }
        # A row that matches in under half of its tokens holds another chat, whose next turn would reuse more.
        if matches := [x for x, count in reusable_counts.items() if 2 * count >= len(scorer.get_cached_tokens(x)) > 0]:
            return max(matches, key=lambda row: reusable_counts[row])
        # A step also runs the idle rows between two busy ones. Among equals, the least recently used row is first.
        return min(reusable_counts, key=lambda row: max([row, *busy_rows]) - min([row, *busy_rows]))

    def _score_jobs(self) -> list[Sequence[np.ndarray]]:
        """Return the logits for each running job."""
        spans = [slice(job.row, (job.row or 0) + len(job.sequences)) for job in self._running]
        if self._scorer is None or not spans:
            return []
        sequences: list[list[int]] = [[]] * max(span.stop for span in spans)
        for job, span in zip(self._running, spans, strict=True):
            sequences[span] = job.sequences
        logits = self._scorer(sequences)
        return [logits[span] for span in spans]
