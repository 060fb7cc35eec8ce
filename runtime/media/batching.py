"""Run a list of items of any length, in batches whose shapes the bundle accepts."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..bundle.generation import TOKENS
from ..bundle.manifest import Manifest
from ..bundle.preprocessing import TextPreprocessing
from ..errors import InputError, create_unknown_name_error
from ..shape_rules import ShapeRule, find_next_allowed_size
from ..shapes import Feed
from .items import IMAGE_SIZE_KEY, ItemReader
from .letterbox import restore_boxes
from .prompts import resolve_prompt

_BATCHES_PER_CHUNK = 8
"""The items of this many batches are read and sorted by size together, which avoids most padding and bounds memory."""

_Row = tuple[int, Feed]
"""An item's index, and its inputs."""


class Batcher:
    def __init__(self, manifest: Manifest, reader: ItemReader) -> None:
        self._manifest, self._reader, self._first_input = manifest, reader, manifest.inputs[0]
        self._rules = [ShapeRule(text) for text in manifest.shape_rules]
        self._max_batch_size = self._first_input.max[0] if manifest.independent_rows else 1

    def run(
        self,
        items: Sequence[Any],
        run: Callable[[Feed], list[Any]],
        /,
        truncate: bool = False,
        prompt: str | None = None,
        prompt_name: str | None = None,
        **unknown_options: Any,
    ) -> list[Any]:
        """Return, per output, an array with a row for each item, or a list if the row shape depends on the item."""
        if unknown_options:
            raise create_unknown_name_error("keyword", min(unknown_options), ("truncate", "prompt", "prompt_name"))
        if not items:
            raise InputError("The list is empty.")
        steps = self._reader.steps
        prompt = resolve_prompt(steps if isinstance(steps, TextPreprocessing) else None, prompt, prompt_name)
        results: dict[int, list[np.ndarray]] = {}
        for rows in self._iter_batches(items, truncate, prompt):
            feed = self._stack_rows([row for _, row in rows])
            outputs = run(feed)
            for row_index, (item_index, row) in enumerate(rows):
                results[item_index] = item_outputs = [
                    self._extract_item_output(index, y, row_index, feed) for index, y in enumerate(outputs)
                ]
                if IMAGE_SIZE_KEY in row:
                    index, input_size = self._manifest.postprocess.index("boxes"), row[self._first_input.name].shape[1:]
                    item_outputs[index] = restore_boxes(item_outputs[index], input_size, row[IMAGE_SIZE_KEY].tolist())
        columns = zip(*(results[item_index] for item_index in range(len(items))), strict=True)
        return [
            list(column) if self._has_variable_shape(index) else np.stack(column)
            for index, column in enumerate(columns)
        ]

    def _iter_batches(self, items: Sequence[Any], truncate: bool, prompt: str) -> Iterator[list[_Row]]:
        def get_row_shape(row: _Row) -> tuple[int, ...]:
            return row[1][self._first_input.name].shape

        steps, chunk_size = self._reader.steps, self._max_batch_size * _BATCHES_PER_CHUNK
        allows_padding = isinstance(steps, TextPreprocessing) and steps.allows_padding
        for start in range(0, len(items), chunk_size):
            chunk = enumerate(items[start : start + chunk_size], start)
            rows = [(index, self._reader.read(item, index, truncate, prompt)) for index, item in chunk]
            for _, group in itertools.groupby(
                sorted(rows, key=get_row_shape), lambda row: allows_padding or get_row_shape(row)
            ):
                yield from map(list, itertools.batched(group, self._max_batch_size))

    def _stack_rows(self, rows: list[Feed]) -> Feed:
        """Repeat rows and pad texts up to the next shape that the bundle accepts, and stack them."""
        inputs, steps = self._manifest.inputs, self._reader.steps
        rows = [
            rows[index % len(rows)]
            for index in range(find_next_allowed_size(self._rules, inputs, self._first_input, 0, len(rows)))
        ]
        if isinstance(steps, TextPreprocessing):
            length = max(len(row[self._first_input.name]) for row in rows)
            width = find_next_allowed_size(self._rules, inputs, self._first_input, 1, length)
            if not steps.allows_padding and width != length:
                raise InputError(
                    f"A text has {length} tokens, and this bundle's next length is {width}. Padding "
                    "would change the model's result, so deploy it with shapes that include this length."
                )
            rows = [{name: pad_row(steps, name, x, width) for name, x in row.items()} for row in rows]
        return {spec.name: np.stack([row[spec.name] for row in rows]) for spec in inputs}

    def _extract_item_output(self, index: int, output: Any, row_index: int, feed: Feed) -> np.ndarray:
        """Return row `row_index` of `output`, without its padding."""
        if self._manifest.postprocess:
            return output[row_index] if isinstance(output, list) else output
        spec = self._manifest.outputs[index]
        if output.shape[:1] != feed[self._first_input.name].shape[:1]:
            raise InputError(f"The output {spec.name!r} has no row for each item. Call the bundle with arrays.")
        mask = feed.get(self._manifest.padding_mask or "")
        has_positions = mask is not None and output.shape[:2] == mask.shape and self._has_variable_shape(index)
        return output[row_index][mask[row_index] != 0] if mask is not None and has_positions else output[row_index]

    def _has_variable_shape(self, index: int) -> bool:
        manifest = self._manifest
        if manifest.postprocess or manifest.outputs[index].mask:
            return True
        return len({case.output_shapes[index][1:] for case in manifest.cases}) > 1


def pad_row(steps: TextPreprocessing, name: str, row: np.ndarray, width: int) -> np.ndarray:
    pad_count, pad_value = width - len(row), steps.pad_token if steps.get_field(name) == TOKENS else 0
    return np.pad(row, (pad_count, 0) if steps.pads_left else (0, pad_count), constant_values=pad_value)
