"""The model source that `--generate` uses for a Transformers model."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from ...graphs.cache.markers import Marker, find_cached_attentions, find_marked_nodes
from ...runtime.bundle.generation import TOKENS, Generation
from ...runtime.errors import InputError
from ...runtime.shapes import DEFAULT_SEQUENCE, Feed, InputSpec, ShapeOption, resolve_profile
from ..capture.adapter import Adapter
from ..capture.rewrites import rotary
from ..capture.shape_space import ShapeSpace
from ..data.transcribed import Transcriber
from ..sources.adapters.merging import check_supports_generation
from ..sources.base import ModuleSource, Source
from ..sources.output_metadata import OutputMetadata, is_from_transformers
from . import hooks, transformers_runner
from .cache_checks import check_no_stateful_layers
from .positions import PositionTable, compute_position_table
from .settings import read_generation

DEFAULT_CONTEXT = 2048
"""Enough for a long chat. Each step reads the whole cache, so a larger context slows down short sequences too."""
_DEFAULT_BATCH_RANGE = (1, 1, 8)
"""The min, opt and max batch size. Each row allocates a full KV cache."""
_MIN_CONTEXT, _MAX_CONTEXT = 8, 1 << 17
"""Validation needs a few tokens, and runs one sequence that fills the whole context."""
_OPT_TRANSCRIPT_LENGTH = 32
"""In tokens: about one spoken sentence or one printed line."""
_REFERENCE_CHUNK_SIZE = 256
"""The number of tokens whose logits PyTorch holds at once."""


class _GenerationAdapter(Adapter):
    """Passes an all-ones decoder mask: rows are right-padded, and padding cannot affect earlier tokens."""

    position_table: PositionTable | None = None

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        arguments, self.output_names[:] = self.build_kwargs(tensors), ["logits"]
        ids, table = arguments[self.decoder_input_name], self.position_table
        with contextlib.ExitStack() as stack:
            if torch.compiler.is_exporting():
                arguments |= stack.enter_context(hooks.patch_for_capture(self.wrapped, ids, table))
            elif table and table.pad_id is not None and table.pad_id in ids:  # Count its position as `generate` does.
                stack.enter_context(table.patch_module(ids, torch.arange(ids.shape[1])))
            return (self.wrapped(**arguments, use_cache=False).logits,)

    @property
    def decoder_input_name(self) -> str:
        return hooks.get_decoder_input_name(self.example)

    def build_kwargs(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        inputs = dict(zip(self.example, tensors, strict=True))
        # Without a mask, Transformers would inspect the position ids to detect packed sequences.
        return inputs | {
            self.decoder_input_name.replace("input_ids", "attention_mask"): torch.ones_like(
                inputs[self.decoder_input_name]
            )
        }


class GenerativeSource(ModuleSource):
    def __init__(self, base_source: Source, context: int | None) -> None:
        model: Any = base_source.adapter.wrapped if isinstance(base_source, ModuleSource) else None
        check_supports_generation(model)
        if not (is_from_transformers(model) and model.can_generate() and _can_be_prompted(model)):
            raise InputError(
                f"`generate=True` takes a Transformers model that generates text, and {base_source.name} is not one. "
                "For a module that keeps its own state, use `feedback=`."
            )
        assert isinstance(base_source, ModuleSource)
        self._model, self._has_encoder = model, model.config.is_encoder_decoder
        self._is_transcriber = model.main_input_name != "input_ids"
        embedding = model.get_output_embeddings() if self._is_transcriber else model.get_input_embeddings()
        id_count = min(len(embedding.weight), len(model.get_output_embeddings().weight))
        ids = torch.randint(id_count, (2, 8), generator=torch.Generator().manual_seed(0))
        example = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if self._is_transcriber:
            example = {name: torch.from_numpy(x[[0, 0]]) for name, x in base_source.example.items()}
        example |= {"decoder_input_ids": ids[:, :6].clone()} if self._has_encoder else {}
        super().__init__(base_source.name, model, example, borrowed=False)
        self.adapter = self._adapter = _GenerationAdapter(model, example)
        self.example, self.params, self.is_published = (
            self.adapter.example,
            base_source.params,
            base_source.is_published,
        )
        if not self._is_transcriber:  # Its encoder would make this slow. `check_cached_step` covers its decoder.
            check_no_stateful_layers(self.name, model, self._adapter.build_kwargs(list(example.values())))
        self.context = _resolve_context(model, context)
        self._adapter.position_table = compute_position_table(model, self.context)
        self.preprocess, self.audio_spec = base_source.preprocess, base_source.audio_spec
        self.commit = base_source.commit
        self._generation = read_generation(model, base_source.tokenizer and base_source.tokenizer.encode, self.context)
        if self._is_transcriber:
            if not self._generation.stop_tokens:
                raise InputError(f"The generation config of {self.name} has no eos_token_id within its vocabulary.")
            self.transcriber = Transcriber(self._generate_transcript, self._generation.stop_tokens[0])
        if base_source.tokenizer:
            base_source.tokenizer.encode.padding_side = "right"
            self.tokenizer = dataclasses.replace(
                base_source.tokenizer,
                steps=None,
                continuous=not self._has_encoder,
                decoder_vocabulary=self._generation.vocabulary,
            )

    def create_profile(self, shapes: Sequence[ShapeOption]) -> list[InputSpec]:
        """Resolve `shapes`. The max sequence length is the prefill chunk size, or an encoder's whole input length."""
        if self._is_transcriber:
            return self._resolve_feature_profile(shapes)
        defaults = []
        for name in self.example:
            is_encoder_input = self._has_encoder and name != self._adapter.decoder_input_name
            limit = _get_position_limit(self._model, self._model.config) if is_encoder_input else self.context
            lengths = tuple(min(length, limit or length) for length in DEFAULT_SEQUENCE)
            defaults.append(InputSpec.from_axes(name, "int64", [_DEFAULT_BATCH_RANGE, lengths]))  # pyright: ignore[reportArgumentType]
        profile = resolve_profile(defaults, shapes)
        if any(spec.min != (1, 1) or spec.max[1] == 1 for spec in profile):
            raise InputError(
                "With `generate=True`, the smallest shape is 1x1, and the largest has more than one token."
            )
        if self._has_encoder:  # `resolve_profile` gave the decoder the encoder's length, so reset it.
            profile[-1] = InputSpec.from_axes(profile[-1].name, "int64", [profile[0].axes[0], defaults[-1].axes[1]])
        if profile[-1].max[1] > self.context:
            raise InputError(f"`max_shapes=` has {profile[-1].max[1]} tokens, and the context only {self.context}.")
        return profile

    def _resolve_feature_profile(self, shapes: Sequence[ShapeOption]) -> list[InputSpec]:
        (name, features), lengths = (
            next(iter(self.example.items())),
            (1, min(_OPT_TRANSCRIPT_LENGTH, self.context), self.context),
        )
        defaults = [InputSpec.from_axes(name, "float32", [_DEFAULT_BATCH_RANGE, *features.shape[1:]])]
        profile = resolve_profile(
            [
                *defaults,
                InputSpec.from_axes(self._adapter.decoder_input_name, "int64", [_DEFAULT_BATCH_RANGE, lengths]),
            ],
            shapes,
        )
        if profile[0].axes[1:] != defaults[0].axes[1:] or profile[1].axes[1] != lengths or profile[0].min[0] != 1:
            raise InputError(f"For this model, the shapes can change only the opt and max batch size of {name}.")
        return profile

    def _generate_transcript(self, features: np.ndarray, max_length: int, may_stop: bool) -> np.ndarray:
        """Return the decoder's input: the output of `model.generate` without its EOS token."""
        if not may_stop:
            return self.generate_greedy_text([features], max_length)
        max_new_tokens = max(1, max_length - 1 - len(self._generation.opening))
        with self.eager_runner.use_fp32():
            sequence = transformers_runner.generate_sequence(self._model, [features], max_new_tokens)
        return np.array(sequence[: -1 if sequence[-1] in self._generation.stop_tokens else None][:max_length])

    def generate_greedy_text(self, inputs: Sequence[np.ndarray], length: int) -> np.ndarray:
        """Return `length` decoder tokens from `model.generate`, with one beam and no early stop."""
        prefix_length = 1 + len(self._generation.opening) if self._has_encoder else inputs[0].shape[1]
        count = max(1, length - prefix_length)
        overrides = dict.fromkeys(("forced_eos_token_id", "exponential_decay_length_penalty"))
        overrides |= {"num_beams": 1, "min_new_tokens": count}
        with self.eager_runner.use_fp32():
            return np.array(transformers_runner.generate_sequence(self._model, inputs, count, **overrides)[:length])

    @property
    def model(self) -> Any:
        return self._model

    def select_outputs(self, names: Sequence[str] | None) -> None:
        if names is not None and list(names) != ["logits"]:
            raise InputError("With `generate=True`, the only output is logits.")

    @functools.cached_property
    def output_metadata(self) -> OutputMetadata:
        return OutputMetadata({"logits": "tokens"}, None if self._is_transcriber else "attention_mask")

    def capture_graph(self, sizes: ShapeSpace) -> ir.Model:
        # The patched attention compares no sizes, so the capture would not find that the inputs share them.
        first_name, *other_names = self.example
        shared_axes = [((first_name, 0), (name, 0)) for name in other_names]
        shared_axes += [] if self._is_transcriber else [((TOKENS, 1), ("attention_mask", 1))]
        for axes in shared_axes:
            if set(axes) <= set(sizes.dynamic_axes):
                sizes.merge_axes(*axes)
        model = super().capture_graph(sizes)
        graph = model.graph
        if not find_cached_attentions(graph) or len(find_marked_nodes(graph, Marker.HEAD_INPUT)) != 1:
            raise InputError(
                f"{self.name} does not compute its attention through Transformers' attention interface, so it cannot "
                "use a KV cache. Deploy it without `generate=`."
            )
        return model

    def get_generation_spec(self, profile: list[InputSpec]) -> Generation:
        return self._generation.model_copy(update={"sample_inputs": profile}, deep=True)

    def iter_logit_chunks(self, row: Feed) -> Iterator[np.ndarray]:
        """Yield the logits of `row` in chunks. Transformers' KV cache avoids memory that is quadratic in the length."""
        ids, run_step = row[self._adapter.decoder_input_name], self.create_step_function(row)
        for start in range(0, ids.shape[1], _REFERENCE_CHUNK_SIZE):
            yield run_step(ids[:, start : start + _REFERENCE_CHUNK_SIZE])[0]

    def create_step_function(self, feed: Feed, only_last: bool = False) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function from new token ids to logits. Only the encoder inputs of `feed` are read."""
        source = list(feed.values())[:-1] if self._has_encoder else []
        run_step = transformers_runner.create_step_function(self._model, source, only_last, pad_id=self.position_pad_id)
        return self.eager_runner.use_fp32()(run_step)

    @property
    def position_pad_id(self) -> int | None:
        """See `PositionTable.pad_id`."""
        return table.pad_id if (table := self._adapter.position_table) else None

    @property
    def logit_count(self) -> int:
        return self._generation.vocabulary


def _can_be_prompted(model: Any) -> bool:
    """Whether `model` takes token ids, or has an encoder for audio or images."""
    return model.main_input_name == "input_ids" or model.config.is_encoder_decoder


def _get_position_limit(model: Any, config: Any) -> int | None:
    """Return the maximum sequence length in `config`, capped where a rotary embedding changes its frequencies."""
    config = getattr(config, "text_config", None) or config
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", None)
    return min(filter(None, (limit, rotary.find_switch_length(model))), default=None)


def _resolve_context(model: Any, requested: int | None) -> int:
    limit = _get_position_limit(model, getattr(model.config, "decoder", model.config))
    if requested is None:
        return min(DEFAULT_CONTEXT, limit or DEFAULT_SEQUENCE[2])
    max_context = min(limit or _MAX_CONTEXT, _MAX_CONTEXT)
    if not isinstance(requested, int) or not _MIN_CONTEXT <= requested <= max_context:
        raise InputError(
            f"`context=` must be from {_MIN_CONTEXT} to {max_context} tokens for this model, not {requested!r}."
        )
    return requested
