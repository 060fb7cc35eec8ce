"""Samples from text: one for each line of a text file, or each pair of a JSON Lines file."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from ....runtime.bundle.generation import TOKENS
from ....runtime.bundle.preprocessing import TextPreprocessing
from ....runtime.errors import InputError, summarize_exception
from ....runtime.media.batching import pad_row
from ....runtime.media.prompts import MASK, POSITIONS, TokenRow, encode_item, resolve_prompt
from ....runtime.shapes import Feed, InputSpec
from ..samples import Label, SampleLayout, Samples, Shapes, sample_stratified
from . import records
from .arrays import Spool, find_label_key, parse_labels

_MAX_LINE_LENGTH = 2000
"""In characters: about 512 tokens, the limit of most encoders."""
_CHUNK_PATTERN = re.compile(rf".{{1,{_MAX_LINE_LENGTH}}}(?!\S)|.{{{_MAX_LINE_LENGTH}}}", re.DOTALL)
"""Matches as many whole words as fit in `_MAX_LINE_LENGTH`, or else part of one word."""
_WINDOW_TOKENS = 256
"""Activation statistics converge well before this length, and more windows cover more topics."""
_WINDOW_CHARACTERS, _MIN_WINDOWS = 1300, 32
"""About `_WINDOW_TOKENS` in characters. A short text is split into shorter windows, since no text is reused."""
_MIN_DEDUPLICATED_LENGTH = 20
"""In characters. Shorter lines recur in any text, and longer ones only if the text was duplicated."""
_WORD_CHARACTERS = 6
"""Roughly the length of a word, and more than that of a token."""
_VARIANT_COUNT_BY_LENGTH = {1: 16, 12: 16, 40: 12, 160: 8, 700: 2}
"""The number of variants per length in characters: a word, a query, a sentence, a short and a long passage."""
_REPLACED_WORD_FRACTION = 0.3
"""Most words keep their context, and a dozen windows still add several hundred new ones."""
_MIN_LENGTH_COVERAGE = 0.2
"""If this fraction of the data is near a length, each stage already draws several such samples."""
_MAX_VARIANT_SOURCES = 256
"""Enough to estimate the length distribution, and to take each variant from a different text."""
_MAX_LENGTH_RATIO = 3
"""A batch's longest text is at most this many times its shortest."""
_MIN_ENCODING_LENGTH = 8
"""A tokenizer cannot truncate to fewer tokens than its special ones."""
DECODER_TOKENS = "decoder_input_ids"
_QUERY_CHARACTERS = 40
"""A typical search query."""
TextItem = str | tuple[str, ...]
"""One text, or a pair."""
EXAMPLE_PROMPT = "Represent the sentence: "
EXAMPLE_TEXT = (
    "The harbour froze in January, and the ferries stayed in port until the thaw.",
    "How many moons does Jupiter have?",
    "Stir the flour into the butter, add the milk a little at a time, and simmer for five minutes.",
    "def mean(values): return sum(values) / len(values)",
    "In 1869 the canal opened, cutting about 7,000 kilometres from the voyage between Europe and Asia.",
    "I did not enjoy the film at all, though the music was lovely.",
    "Water expands as it freezes, which is why ice floats and why pipes burst in cold weather.",
    "Thanks! See you on Tuesday.",
)


@dataclass(frozen=True)
class Tokenizer:
    encode: Any
    """A Transformers tokenizer."""
    continuous: bool = False
    """Whether the model reads continuous text, as a language model does, instead of one line at a time."""
    decoder_start: int = 0
    steps: TextPreprocessing | None = None
    """The prompts, truncation and padding that the bundle applies. By default, only the tokenizer's own settings."""
    decoder_vocabulary: int | None = None
    """The number of ids that the decoder takes. It can be smaller than the encoder's."""
    padded_length: int | None = None
    """The length to which the library pads every text, if the model's result depends on that padding."""
    is_external: bool = False
    """Whether it was given apart from the model, so that it may not fit."""

    def get_steps(self) -> TextPreprocessing:
        hf_tokenizer = self.encode
        return self.steps or TextPreprocessing(
            pad_token=hf_tokenizer.pad_token_id or 0, pads_left=hf_tokenizer.padding_side == "left"
        )

    def run_tokenizer(self, texts: Sequence[str], **options: Any) -> TokenRow:
        """Return every field, since a model may take one that the tokenizer omits by default."""
        row = dict(self.encode(*texts, return_attention_mask=True, return_token_type_ids=True, **options))
        return row | {POSITIONS: list(range(len(row[TOKENS])))}

    def encode_item(self, texts: Sequence[str], prompt: str, max_tokens: int, exceeds_limit: bool = False) -> TokenRow:
        """Tokenize one text or a pair as the bundle will. `exceeds_limit` ignores the library's truncation length."""
        steps = self.get_steps()
        options = {"add_special_tokens": False} if steps.chat_formats else {}
        if steps.chat_formats and steps.reads_pairs and len(texts) == 1:  # Its template may require two texts.
            texts = [texts[0][:_QUERY_CHARACTERS], texts[0]]

        def tokenize_parts(parts: Sequence[str], max_length: int | None) -> TokenRow:
            return self.run_tokenizer(parts, truncation=True, max_length=max_length, **options)

        limit = max_tokens if exceeds_limit else min(max_tokens, steps.max_tokens or max_tokens)
        return encode_item(steps, tokenize_parts, texts, prompt, limit)

    def get_sample_prompts(self) -> list[str]:
        """The default prompt if there is one. Otherwise each prompt that a call can name, and none."""
        steps = self.get_steps()
        if default_prompt := resolve_prompt(steps):
            return [default_prompt]
        prompts = list(dict.fromkeys(["", *(steps.prompts or {}).values()]))
        return prompts if len(prompts) > 1 or steps.pools_prompt else ["", EXAMPLE_PROMPT]


class TextEntry(NamedTuple):
    texts: list[str]
    """One text or a pair."""
    label: Label = None


class TextSamples(Samples):
    def __init__(self, layout: SampleLayout, entries: Iterable[TextEntry], tokenizer: Tokenizer) -> None:
        self._spool, self._tokenizer = Spool(), tokenizer
        for entry in _join_into_windows(entries) if tokenizer.continuous else entries:
            self._spool.append(json.dumps(entry).encode())
        spool = self._spool

        def get_entry(index: int) -> TextEntry:
            return TextEntry(*json.loads(spool[index]))

        def read_raw(index: int) -> str | tuple[str, ...]:
            texts = get_entry(index).texts
            return texts[0] if len(texts) == 1 else tuple(texts)

        self._get_entry, self._steps, self._prompts = get_entry, tokenizer.get_steps(), tokenizer.get_sample_prompts()
        super().__init__(
            layout, len(spool), lambda _: {}, lambda i: get_entry(i).label, lambda i: repr(get_entry(i).texts).encode()
        )
        self.read_raw = read_raw

    @property
    def _token_spec(self) -> InputSpec:
        return next(spec for spec in self.layout.profile if self._steps.get_field(spec.name) == TOKENS)

    def create_length_variants(self) -> Samples | None:
        """Return None for a language model, which processes every prefix of a text anyway."""
        min_length, _, max_length = self._token_spec.axes[1]
        if self._tokenizer.continuous or min_length == max_length:
            return None
        entries = [self._get_texts(position) for position in sample_stratified(len(self), _MAX_VARIANT_SOURCES)]
        lengths, generator, variants = np.array([len(texts[-1]) for texts in entries]), np.random.default_rng(0), []
        for length, count in _VARIANT_COUNT_BY_LENGTH.items():
            covered = (
                np.mean((lengths > length / 2) & (lengths <= 2 * length + _WORD_CHARACTERS)) >= _MIN_LENGTH_COVERAGE
            )
            if not covered and length <= _WORD_CHARACTERS * max_length:
                for start in generator.permutation(len(entries))[:count]:
                    *first, _ = entries[start]
                    following = (texts[-1] for texts in entries[start:] + entries[:start])
                    variants.append(
                        TextEntry(
                            [
                                *(_sample_span([x], length, generator) for x in first),
                                _sample_span(following, length, generator),
                            ]
                        )
                    )
        return TextSamples(self.layout, variants, self._tokenizer) if variants else None

    def create_vocabulary_variants(self, count: int) -> Samples | None:
        """A short text leaves most of a language model's neurons inactive, so their ranges would be too narrow."""
        if not self._tokenizer.continuous or count <= 0:
            return None
        hf_tokenizer, generator, variants = self._tokenizer.encode, np.random.default_rng(0), []
        texts = itertools.cycle(self._get_texts(position)[0] for position in range(len(self)))
        for _ in range(count):
            words = next(texts).split(" ")
            for index in np.flatnonzero(generator.random(len(words)) < _REPLACED_WORD_FRACTION):
                token_id = int(generator.integers(hf_tokenizer.vocab_size))
                words[index] = hf_tokenizer.decode([token_id], skip_special_tokens=True).strip() or words[index]
            variants.append(TextEntry([" ".join(words)]))
        return TextSamples(self.layout, variants, self._tokenizer)

    def sort_by_size(self, positions: list[int]) -> list[int]:
        if self._tokenizer.continuous:
            return positions
        return sorted(positions, key=self._measure_length)

    def split(self, fraction: float) -> tuple[Self, Self]:
        """Split continuous text at one index, so that the two parts cover different topics."""
        if not self._tokenizer.continuous:
            return super().split(fraction)
        split_index = len(self) - max(1, round(fraction * len(self)))
        return self.select(range(split_index)), self.select(range(split_index, len(self)))

    def can_batch_together(self, a: int, b: int) -> bool:
        """Limit the length ratio, since excess padding costs time and would dominate calibration."""
        if self._tokenizer.continuous:
            return True
        short, long = sorted(map(self._measure_length, (a, b)))
        return long <= (_MAX_LENGTH_RATIO if self._steps.allows_padding else 1) * short

    def _measure_length(self, position: int) -> int:
        """Return the length in bytes, which is cheap, or in tokens if a batch requires equal lengths."""
        if self._steps.allows_padding:
            return len(self._spool[self._indices[position]])
        return len(self._encode_sample(position, self._token_spec.max[1], fill=False)[TOKENS])

    def read_batch(self, positions: Sequence[int], shapes: Shapes | None = None) -> Feed:
        """With `shapes`, the first row has the full length and the others are padded by varying amounts."""
        specs, tokenizer = {spec.name: spec for spec in self.layout.profile}, self._tokenizer
        min_length, _, max_length = self._token_spec.axes[1]
        if shapes:
            min_length = max_length = shapes[self._token_spec.name][1]
        elif tokenizer.continuous:
            max_length = max(min_length, min(max_length, _WINDOW_TOKENS))
        rows = []
        for row, position in enumerate(positions):
            fill = shapes is not None and (row == 0 or tokenizer.continuous)
            length = max_length - (max_length * row // (2 * len(positions)) if shapes and fill else 0)
            rows.append(self._encode_sample(position, length, fill))
        width = max(min_length, *(len(row["input_ids"]) for row in rows))
        width = width if shapes else self.layout.get_next_allowed_size(self._token_spec, 1, width)
        feed = {
            name: np.stack([pad_row(self._steps, name, np.array(row[field], np.int64), width) for row in rows])
            for name in specs
            if (field := self._steps.get_field(name)) in rows[0]
        }
        if DECODER_TOKENS in specs:
            low, _, high = specs[DECODER_TOKENS].axes[1]
            length = shapes[DECODER_TOKENS][1] if shapes else min(max(width, low), high)
            shifted = [np.resize([tokenizer.decoder_start, *row["input_ids"]], length) for row in rows]
            feed[DECODER_TOKENS] = np.stack(shifted) % (tokenizer.decoder_vocabulary or np.iinfo(np.int64).max)
        if missing := set(specs) - set(feed):
            raise InputError(f"The tokenizer returns no values for the input {min(missing)!r}.")
        return {name: feed[name].astype(spec.dtype) for name, spec in specs.items()}

    def _get_texts(self, position: int) -> list[str]:
        return self._get_entry(self._indices[position % len(self)]).texts

    def _encode_sample(self, position: int, length: int, fill: bool) -> TokenRow:
        entries = map(self._get_texts, itertools.count(position))
        texts, prompt = next(entries), self._prompts[self._indices[position % len(self)] % len(self._prompts)]
        for attempt in range(1, 8):
            while fill and len(texts[-1]) < 5 * length * attempt:
                texts[-1] += "\n" + next(entries)[-1]
            encoded = self._tokenizer.encode_item(texts, prompt, max(length, _MIN_ENCODING_LENGTH), exceeds_limit=fill)
            if not fill or len(encoded[TOKENS]) >= length:
                row = {name: values[:length] for name, values in encoded.items()}
                # A row truncated inside its prompt must still pool one token.
                row[MASK][-1:] = [1] * bool(row[MASK])
                return row
        raise InputError(f"The tokenizer returns too few tokens for this text: {texts[-1][:60]!r}")


@dataclass(frozen=True)
class RecordParser:
    """Converts records to text entries."""

    tokenizer: Tokenizer
    text_columns: Sequence[str] = ()
    label_column: str | None = None

    def iter_entries(self, numbered: records.LocatedRecords) -> Iterator[TextEntry]:
        """Yield an entry for each string, sequence or mapping. Skip blank ones."""
        fields, numbered = records.select_text_fields(numbered, self.text_columns, self.label_column)
        for origin, record in numbered:
            if isinstance(record, Mapping):
                texts = [_require_text(record.get(name), name, origin) for name in fields] or [
                    self._render_chat(record, origin)
                ]
                texts = texts[:1] if fields[1:] == ["text_pair"] and "text_pair" not in record else texts
                label = record.get(find_label_key(record, self.label_column, origin))
            else:
                texts = list(itertools.takewhile(_is_string, record if isinstance(record, list | tuple) else [record]))
                label = record[-1] if isinstance(record, list | tuple) and len(record) > len(texts) else None
            if len(texts) not in (1, 2):
                raise InputError(
                    f'{origin}: expected one or two texts, as ["a", "b"] or {{"text": "a", "text_pair": "b"}}.'
                )
            if all(map(str.strip, texts)):
                yield TextEntry(texts, (parse_labels(label, 1) or [None])[0])

    def _render_chat(self, record: Mapping[str, Any], origin: str) -> str:
        """Render `record` with the model's chat template, as at inference time."""
        messages, hf_tokenizer = records.extract_messages(record), self.tokenizer.encode
        if messages is None:
            raise InputError(f"{origin} is not a chat like the records before it.")
        if not messages or not getattr(hf_tokenizer, "chat_template", None):
            return "\n".join(message["content"] for message in messages)
        try:
            return hf_tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception as error:
            raise InputError(
                f"{origin} does not fit the model's chat template. {summarize_exception(error)}"
            ) from error


def read_lines(path: Path) -> Iterator[TextEntry]:
    with records.open_text(path) as lines:
        for line in map(str.strip, lines):
            if "\0" in line:
                raise InputError(f"{path} is not UTF-8 text: it holds NUL bytes. Save it as UTF-8.")
            yield from (TextEntry([chunk]) for chunk in map(str.strip, _CHUNK_PATTERN.findall(line)) if chunk)


def _require_text(value: Any, name: str, origin: str) -> str:
    if value is not None and not isinstance(value, str):
        raise InputError(f"{origin}: {name!r} holds {type(value).__name__}, not text. Name another `text_column=`.")
    return value or ""


def _join_into_windows(entries: Iterable[TextEntry]) -> Iterator[TextEntry]:
    """Join lines into non-overlapping windows, dropping duplicate lines."""
    lines, seen = Spool(), set[int]()
    for line in ("\n".join(entry.texts) for entry in entries):
        if len(line) < _MIN_DEDUPLICATED_LENGTH or hash(line) not in seen:
            seen.add(hash(line))
            lines.append(line.encode(errors="replace"))
    size, window = max(1, min(_WINDOW_CHARACTERS, lines.size // _MIN_WINDOWS)), list[str]()
    for index in range(len(lines)):
        window.append(lines[index].decode())
        if sum(map(len, window)) >= size or index == len(lines) - 1:
            yield TextEntry(["\n".join(window)])
            window.clear()


def _sample_span(texts: Iterable[str], length: int, generator: np.random.Generator) -> str:
    """Join words from a random offset in the first text, and then from the others, up to `length` characters."""
    texts = iter(texts)
    words = next(texts).split()
    word_stream = itertools.chain(
        words[generator.integers(len(words)) :], (word for text in texts for word in text.split())
    )
    span = ""
    while len(span) < length and (word := next(word_stream, None)):
        span += f" {word}"
    return span[1 : 2 * length + 2 * _WORD_CHARACTERS]  # Some scripts have no spaces.


def _is_string(item: Any) -> bool:
    return isinstance(item, str)
