"""The state of one prompt while it is scheduled."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence

import numpy as np

from ...errors import RunError
from ..completion import Completion
from ..scoring import ScoringSteps

EncoderSource = list[int] | np.ndarray


class Job:
    """Only the thread that runs a step resumes a job. Any thread may pop `chunks` and set `is_finished`."""

    def __init__(self, search: Callable[[Job], ScoringSteps[None]], source: EncoderSource, beam_count: int) -> None:
        """`search` takes this job, and appends its results to `chunks`."""
        self.source, self.beam_count = source, beam_count
        self.chunks = collections.deque[Completion]()
        self.sequences: Sequence[list[int]] = []
        """The sequence of each beam whose logits the search needs next."""
        self.row: int | None = None
        """The row of the first beam, or None while the job is queued."""
        self.cached_token_count: int | None = None
        """None until the job first gets a row."""
        self.is_finished = False
        self.error: Exception | None = None
        self._steps = search(self)
        self.resume(None)

    def replace_source(self, source: EncoderSource) -> None:
        """Release the row, which holds the encoder's outputs for the previous source."""
        self.source, self.row = source, None

    def resume(self, logits: Sequence[np.ndarray] | None) -> None:
        """Run the search until it needs more logits. `logits` is None only for the first call."""
        try:
            self.sequences = next(self._steps) if logits is None else self._steps.send(logits)
        except StopIteration:
            self.is_finished = True
        except Exception as error:
            self.fail(error)
        except BaseException as interrupt:
            self.fail(RunError(f"Generation was interrupted by {type(interrupt).__name__}."))
            raise

    def fail(self, error: Exception) -> None:
        self.error = error
        self.is_finished = True
