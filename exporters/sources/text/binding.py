"""Connect a source's tokenizer to its inputs, and measure the lengths and the padding that the model accepts."""

from __future__ import annotations

import bisect
import dataclasses
from collections.abc import Sequence

import numpy as np

from ....runtime.bundle.generation import TOKENS
from ....runtime.errors import ActforgeError, InputError
from ....runtime.host.paths import find_tokenizer_file
from ....runtime.media.prompts import MASK, POSITIONS
from ....runtime.progress import log
from ....runtime.shapes import DEFAULT_SEQUENCE, DEFAULT_SHAPES, Feed, InputSpec, ShapeOption
from ...data.readers.text import DECODER_TOKENS, EXAMPLE_TEXT, Tokenizer
from ...preprocessing.padding import FP32_TOLERANCE, Probe, measure_error, select_padding
from ...recording.source import RecordedSource
from ..base import ModuleSource, Source
from ..hf.sentence import SentenceSource
from ..onnx_file import OnnxSource
from .input_fields import infer_input_fields
from .loading import load_tokenizer
from .siglip import pads_to_max_length

_PROBE_PADDINGS = (3, 40)
"""In tokens. Any padding exposes shifted positions. Padding longer than the text also exposes a weak mask leak."""
_PROBE_TOKEN_COUNT = 12
"""A short sentence."""


def bind_tokenizer(
    source: Source, shapes: Sequence[ShapeOption] = DEFAULT_SHAPES, padding_mask: str | None = None
) -> None:
    """Call it after `select_outputs`, since the padding depends on the outputs, and before the first sample."""
    if source.tokenizer:
        _Binder(source, source.tokenizer, shapes, padding_mask).bind()
    elif isinstance(source, OnnxSource) and (file := find_tokenizer_file(source.path)):
        try:
            infer_input_fields(source.create_profile(shapes), padding_mask)  # This needs no Transformers.
            _Binder(source, load_tokenizer(file, trust_code=False), shapes, padding_mask).bind()
        except ActforgeError as error:  # The user did not ask for it, and may deploy with arrays.
            log.info("%s is not used. %s", file, error)


class _Binder:
    def __init__(
        self, source: Source, tokenizer: Tokenizer, shapes: Sequence[ShapeOption], padding_mask: str | None
    ) -> None:
        self._source, self._tokenizer, self._shapes, self._declared_mask = source, tokenizer, shapes, padding_mask
        self._profile = source.create_profile(shapes)
        self._fields = infer_input_fields(self._profile, padding_mask)
        self._input_names = {field: name for name, field in self._fields.items()}
        self._token_spec = self._find_token_spec(self._profile)
        self._module = source.adapter.wrapped if isinstance(source, ModuleSource) else None

    def bind(self) -> None:
        source, tokenizer, mask_name = self._source, self._tokenizer, self._input_names.get(MASK)
        # A module's default shapes reflect its config, which the user's shapes would hide.
        profile = self._profile if self._module is None else source.create_profile(DEFAULT_SHAPES)
        lengths = self._find_token_spec(profile).axes[1]
        if tokenizer.is_external:
            lengths = self._measure_lengths(lengths)
            self._check_inputs(min(max(lengths[0], _PROBE_TOKEN_COUNT), lengths[2]))
            source.sequence_range = lengths
        renamed_fields = {name: field for name, field in self._fields.items() if name != field}
        steps = tokenizer.get_steps().model_copy(update={"input_fields": renamed_fields})
        # The user's own code may read the padded positions of a recorded module.
        output_mask = None if isinstance(source, RecordedSource) else mask_name
        padded_length = self._get_library_padded_length(lengths[2])
        if not padded_length and DECODER_TOKENS not in self._fields:
            probes = self._create_padding_probes()
            selected = select_padding(steps, probes, source.pad_ids, source.run_reference, output_mask is not None)
            padded_length = None if selected.allows_padding else self._infer_padded_length()
            steps = steps if padded_length else selected
        if padded_length:  # The result then depends on the padded positions too.
            source.sequence_range, output_mask = (padded_length, padded_length, padded_length), None
        source.output_metadata.padding_mask = output_mask
        source.tokenizer = dataclasses.replace(tokenizer, steps=steps, padded_length=padded_length)

    def _get_library_padded_length(self, max_length: int) -> int | None:
        """Return the length to which the user's library pads every text, unless a mask makes that padding useless."""
        hf_tokenizer, config = self._tokenizer.encode, getattr(self._module, "config", None)
        if pads_to_max_length(hf_tokenizer, config) and not isinstance(self._source, SentenceSource):
            return min(hf_tokenizer.model_max_length, max_length)
        return None if MASK in self._input_names else self._tokenizer.padded_length

    def _infer_padded_length(self) -> int | None:
        """A model without a mask is run on padded texts if its length is fixed, or if the user's example is padded."""
        if MASK in self._input_names or (pad_id := self._tokenizer.encode.pad_token_id) is None:
            return None
        low, _, high = self._find_token_spec(self._source.create_profile(self._shapes)).axes[1]
        is_padding = self._source.example[self._token_spec.name] == pad_id
        has_padded_row = (is_padding[:, 0] != is_padding[:, -1]).any() and self._source.has_user_example
        return high if low == high else is_padding.shape[1] if has_padded_row else None

    def _find_token_spec(self, profile: Sequence[InputSpec]) -> InputSpec:
        return next(spec for spec in profile if self._fields[spec.name] == TOKENS)

    def _create_feed(self, ids: np.ndarray, mask: np.ndarray | None = None) -> Feed:
        values = {TOKENS: ids, DECODER_TOKENS: ids, MASK: np.ones_like(ids) if mask is None else mask}
        values[POSITIONS] = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
        return {x.name: values.get(self._fields[x.name], np.zeros_like(ids)).astype(x.dtype) for x in self._profile}

    def _find_run_error(self, length: int, token_id: int = 1) -> InputError | None:
        try:
            self._source.run_reference(self._create_feed(np.full((self._token_spec.min[0], length), token_id)))
        except InputError as error:
            return error
        return None

    def _measure_lengths(self, lengths: tuple[int, int, int]) -> tuple[int, int, int]:
        """Return the min, opt and max length. Only a config or a program's guards state the model's own limit."""
        low, _, high = lengths
        if self._module is not None and low < high:
            return lengths
        lengths_to_try = (low, _PROBE_TOKEN_COUNT, high) if low < high else (low,)
        if (start := next((x for x in lengths_to_try if not self._find_run_error(x)), None)) is None:
            return lengths  # The export reports the model's own error.
        limit = self._tokenizer.get_steps().max_tokens or self._tokenizer.encode.model_max_length
        high = max(start, min(limit, DEFAULT_SEQUENCE[2]))
        if self._find_run_error(high):
            high = bisect.bisect(range(high), False, start + 1, key=lambda x: bool(self._find_run_error(x))) - 1
        low = 1
        if self._find_run_error(low):
            low = bisect.bisect(range(start), False, low + 1, key=lambda x: not self._find_run_error(x))
        return low, min(max(low, DEFAULT_SEQUENCE[1]), high), high

    def _check_inputs(self, length: int) -> None:
        """Refuse a model that would run on the tokenizer's output, or fail on some texts only, without fitting it."""
        name, vocabulary_size = self._source.name, self._tokenizer.encode.vocab_size
        if self._find_run_error(length):
            return
        if error := self._find_run_error(length, vocabulary_size - 1):
            raise InputError(
                f"The tokenizer has {vocabulary_size} tokens, and {name} fails on its last ID. Give the "
                "`tokenizer=` that the model was trained with."
            ) from error
        if (position_name := self._input_names.get(POSITIONS)) and self._source.example[position_name].min() != 0:
            raise InputError(f"The example's {position_name!r} does not start at 0, as a tokenizer's positions would.")
        row_count = min(max(2, self._token_spec.min[0]), self._token_spec.max[0])
        ids, other_ids = np.random.default_rng(0).integers(vocabulary_size, size=(2, row_count, length))
        is_first_row = np.broadcast_to(np.arange(row_count)[:, None] == 0, ids.shape)
        if self._depends_on_other_ids(ids, other_ids, is_first_row):
            raise InputError(
                f"The rows of {self._token_spec.name!r} affect each other in {name}. With `tokenizer=`, its axes must "
                "be (batch, sequence), as with batch_first=True."
            )
        mask_name = self._input_names.get(MASK)
        is_token = np.broadcast_to(np.arange(length) < (length + 1) // 2, ids.shape)
        is_guessed = mask_name not in (None, MASK, self._declared_mask)
        if is_guessed and self._depends_on_other_ids(ids, other_ids, is_token, mask=is_token):
            raise InputError(
                f"{name} reads the tokens where {mask_name!r} is 0, and a tokenizer's mask is 0 for padding and 1 for "
                f"tokens. If the model expects the opposite, invert it in `forward`. Otherwise give "
                f"`padding_mask={mask_name!r}`."
            )

    def _depends_on_other_ids(
        self, ids: np.ndarray, other_ids: np.ndarray, is_kept: np.ndarray, mask: np.ndarray | None = None
    ) -> bool:
        """Whether the first row's result changes when the IDs outside `is_kept` are replaced."""
        try:
            feeds = (self._create_feed(x, mask) for x in (ids, np.where(is_kept, ids, other_ids)))
            results = [self._source.run_reference(feed) for feed in feeds]
        except InputError:  # The export reports the model's own error.
            return False
        for outputs in zip(*results, strict=True):
            if outputs[0].shape[:1] == ids.shape[:1]:
                expected, actual = (y[0][is_kept[0]] if y.shape[:2] == ids.shape else y[:1] for y in outputs)
                if not measure_error([actual], [expected]) <= FP32_TOLERANCE:
                    return True
        return False

    def _create_padding_probes(self) -> list[Probe]:
        tokenizer = self._tokenizer
        input_limit = self._find_token_spec(self._source.create_profile(self._shapes)).max[1]
        # A vocabulary may map every word of an English sentence to one unknown token.
        id_count = tokenizer.encode.vocab_size if tokenizer.is_external else self._source.example[TOKENS].max() + 1
        ids = np.random.default_rng(0).integers(id_count, size=_PROBE_TOKEN_COUNT)
        random_text = tokenizer.encode.decode((ids % len(tokenizer.encode)).tolist(), skip_special_tokens=True)
        probes = []
        for text, padding in zip((EXAMPLE_TEXT[1], random_text.strip() or "a"), _PROBE_PADDINGS, strict=True):
            row = tokenizer.encode_item([text], "", input_limit)
            length = min(len(row[TOKENS]), max(input_limit - _PROBE_PADDINGS[0], 1))
            if length:
                feed = {x.name: np.array(row[self._fields[x.name]][:length], x.dtype) for x in self._profile}
                probes.append((feed, min(input_limit, length + padding)))
        return probes
