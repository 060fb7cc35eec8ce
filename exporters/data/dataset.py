"""The dataset of one export: the user's samples, or substitutes for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from ...runtime.errors import InputError
from ..recording.samples import RecordedSamples
from .readers.loader import SampleLoader
from .samples import LazyBatch, Samples, sample_stratified
from .validation import DatasetStats, is_constant_sample

if TYPE_CHECKING:
    from ..sources.base import Source

HELD_OUT_FRACTION = 0.25
"""Validation needs fewer samples than calibration for a stable result."""
_MAX_HASHED_SAMPLES, _MAX_HASHED_BYTES = 1 << 14, 1 << 30
"""Hashing this much takes a second or two. By default no stage uses more than a quarter of it."""
_MIN_STAGE_SAMPLES = 16
"""The number of samples that a stage uses even if they are very large."""
_MIN_REAL_SAMPLES = 2
"""One sample cannot be split between calibration and validation."""


@dataclass
class Dataset:
    samples: Samples
    """Deduplicated."""
    evaluation: Samples | None
    """The separate validation samples, if any. They are disjoint from `samples`."""
    origin: Literal["held out", "generated", "example"]
    """The origin of the validation samples."""
    not_real_reason: str | None = None
    """Why `samples` are not representative of real inputs, for example because they come from the example."""
    mismatch_reason: str | None = None
    """Why the distribution of `samples` does not match the example."""
    validates_example: bool = False
    covers_example: bool = True
    """Whether the example is within the range of `samples`. If not, calibration includes the example."""
    example_row_count: int | None = None
    """The example's row count, if `samples` consist of its rows and variations of them."""
    recorded_calls: Sequence[LazyBatch] = ()
    """For a recording: one whole call for each combination of shapes and scalars."""

    @classmethod
    def load(cls, source: Source, loader: SampleLoader, data: Any, eval_data: Any) -> Dataset:
        evaluation = None if eval_data is None or eval_data is data else loader.load(eval_data, is_complete=True)
        if evaluation and (reason := find_insufficiency_reason(evaluation)):
            raise InputError(f"eval_data cannot validate a model, since {reason}. Pass more distinct samples.")
        if data is None:
            origin = "held out" if evaluation else "generated" if source.has_synthetic_samples else "example"
            not_real_reason = None if source.has_synthetic_samples else "none were given"
            is_varied = origin == "example" and not (source.tokenizer and not source.transcriber)
            row_count = len(source.example[loader.layout.batched_inputs[0].name]) if is_varied else None
            return cls(
                source.create_default_samples(loader.layout),
                evaluation,
                origin,
                not_real_reason,
                example_row_count=row_count,
            )
        loaded = loader.load(data)
        samples, evaluation = _deduplicate_samples(loaded, evaluation, loader.max_samples)
        stats = DatasetStats(samples.get_original_samples())
        not_real_reason = find_insufficiency_reason(samples)
        if len(samples) < _MIN_REAL_SAMPLES:
            not_real_reason = "it has 1" if len(loaded) == 1 else f"its {len(loaded)} samples are all the same"
        origin = "held out" if evaluation or not not_real_reason else "example"
        if isinstance(loaded, RecordedSamples) and not source.has_user_example:  # The example is one of the calls.
            return cls(samples, evaluation, origin, not_real_reason, recorded_calls=loaded.distinct_calls)
        validates_example = source.has_user_example and not stats.is_placeholder(source.example)
        return cls(
            samples,
            evaluation,
            origin,
            not_real_reason,
            stats.find_mismatch_reason(source.example),
            validates_example,
            stats.contains_example(source.example),
        )

    @property
    def is_real(self) -> bool:
        return self.not_real_reason is None

    def check_sufficient(self, purpose: str, min_samples: int) -> None:
        if not self.is_real or len(self.samples) < min_samples:
            detail = self.not_real_reason or f"it has {len(self.samples)} that differ"
            hint = " Each row of a call is one sample. Record calls with more inputs." if self.recorded_calls else ""
            raise InputError(f"{purpose} needs `data=` with at least {min_samples} real samples, and {detail}.{hint}")
        if self.mismatch_reason:
            raise InputError(
                f"This data cannot calibrate {purpose}, since {self.mismatch_reason}. Preprocess "
                "the data as the model "
                "expects it. If it is already correct, pass one of its samples as the example."
            )


def find_insufficiency_reason(samples: Samples) -> str | None:
    """Return why passing on `samples` would not generalize, or None. Duplicate and constant samples are not counted."""
    positions, digests = sample_stratified(len(samples), _MAX_HASHED_SAMPLES), set[bytes]()
    for position in positions:
        if not is_constant_sample(samples.get_original_samples(), position):
            digests.add(samples.hash_sample(position)[0])
        if len(digests) >= _MIN_REAL_SAMPLES:
            return DatasetStats(samples.get_original_samples()).find_degeneracy_reason()
    return f"it has {len(digests)} distinct non-constant samples, and {_MIN_REAL_SAMPLES} are required"


def _deduplicate_samples(
    data: Samples, evaluation: Samples | None, max_samples: int | None
) -> tuple[Samples, Samples | None]:
    """Remove duplicates from `data`, and assign each sample that is also in `evaluation` to only one of the two."""
    data_positions = {digest: position for position, digest in reversed(_hash_samples(data, max_samples).items())}
    data = data.select(sorted(data_positions.values())) if len(data_positions) < len(data) else data
    evaluation_digests = _hash_samples(evaluation, max_samples) if evaluation else {}
    digests, shared = (
        sorted(data_positions, key=lambda digest: data_positions[digest]),
        data_positions.keys() & evaluation_digests.values(),
    )
    if evaluation is None or not shared:
        return data, evaluation
    held_out = shared
    if len(shared) > HELD_OUT_FRACTION * len(data):
        candidates = [digest for digest in digests if digest in shared]
        held_out = {
            candidates[index]
            for index in sample_stratified(len(candidates), max(1, round(HELD_OUT_FRACTION * len(data))))
        }
    if len(held_out) == len(data):
        return data, None if set(evaluation_digests.values()) == shared else evaluation
    data_subset = [position for position, digest in enumerate(digests) if digest not in held_out]
    evaluation_subset = [
        sample_index
        for sample_index in range(len(evaluation))
        if evaluation_digests.get(sample_index) not in shared or evaluation_digests[sample_index] in held_out
    ]
    return data.select(data_subset), evaluation.select(evaluation_subset)


def _hash_samples(samples: Samples, max_samples: int | None) -> dict[int, bytes]:
    limit = min(_MAX_HASHED_SAMPLES, _MAX_HASHED_BYTES // max(1, samples.hash_sample(0)[1]))
    return {
        sample_index: samples.hash_sample(sample_index)[0]
        for sample_index in sample_stratified(len(samples), max(limit, 4 * (max_samples or _MIN_STAGE_SAMPLES)))
    }
