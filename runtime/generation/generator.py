"""Generate the continuations of prompts."""

from __future__ import annotations

import collections
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..bundle.directory import Bundle
from ..bundle.generation import TOKENS, Generation
from ..bundle.preprocessing import AudioPreprocessing
from ..errors import InputError
from ..execution.runner import Runner
from ..media.items import ItemReader, parse_items, read_long_clip
from ..progress import log
from ..shapes import format_shape
from .completion import Completion, FinishReason, StopStringFilter, TokenLogprob, compute_token_logprob, merge_chunks
from .processors import LogitsProcessor
from .sampling import DEFAULT_SAMPLER, Sampler
from .scheduling.job import EncoderSource, Job
from .scheduling.scheduler import Scheduler
from .scheduling.stream import Stream
from .scoring import CachedScorer, ScorerFactory, ScoringSteps
from .search import search_tokens
from .speech import (
    Segment,
    TimestampProcessor,
    has_timestamp_tokens,
    is_long_clip,
    resolve_forced_tokens,
    select_forced_tokens,
)
from .translation import add_source_language, add_target_prefix, apply_decoder_tokens

if TYPE_CHECKING:
    from .text import IncrementalDecoder, TextCodec

DEFAULT_NEW_TOKENS = 256
"""A few paragraphs. A model without a chat template seldom emits an EOS token."""


@dataclass
class Prompt:
    index: int
    source: EncoderSource
    """The encoder's input: token ids, or the features of an audio clip or an image."""
    start: list[int]
    """The decoder's input before the first generated token."""
    max_new_tokens: int | None
    """The caller's value, before defaults and the context limit apply."""
    is_text: bool
    follows_timestamps: bool = True
    """Whether Whisper's timestamps may start another pass. See `Segment`."""

    def as_single_pass(self) -> Prompt:
        """Return a prompt whose result is the token ids of one search, as references store them."""
        return replace(self, is_text=False, follows_timestamps=False)


@dataclass(frozen=True)
class _Request:
    """A prompt that fits the context under the options of its call."""

    prompt: Prompt
    max_new_tokens: int
    ends_at_context: bool
    """Whether the context has lowered `max_new_tokens`."""
    forced_tokens: list[list[int]]
    sampler: Sampler
    needs_text: bool


class Generator:
    """`complete` and `stream` are thread-safe, and their prompts share one batch."""

    def __init__(self, bundle: Bundle, model: Runner | ScorerFactory) -> None:
        """`model` computes the logits. Verification passes a factory, to replace the graph with PyTorch."""
        manifest = bundle.manifest
        if (generation := manifest.generation) is None:
            raise InputError(
                f"{bundle.path} is one forward pass, with no cache. Deploy the model with `generate=True`."
            )
        self._bundle, self._generation = bundle, generation
        factory = functools.partial(CachedScorer, model) if isinstance(model, Runner) else model
        self._max_rows = next(spec.max[0] for spec in manifest.inputs if spec.name == TOKENS)
        self.scheduler = Scheduler(
            lambda row_count, sources: factory(row_count, _build_encoder_inputs(generation, sources)),
            self._max_rows,
            has_encoder=generation.encoder is not None,
        )

    @functools.cached_property
    def codec(self) -> TextCodec:
        from .text import TextCodec  # A lazy import: only text prompts need the tokenizer libraries.

        return TextCodec(self._bundle)

    @functools.cached_property
    def has_tokenizer(self) -> bool:
        return self._bundle.find_tokenizer_file() is not None

    def is_single_prompt(self, prompt: Any) -> bool:
        """Return whether `prompt` is a single prompt and not a list of prompts."""
        if not self._generation.has_media_input:
            return _is_single_text(prompt)
        items = parse_items(prompt, self._bundle.manifest.preprocessing)
        is_features = getattr(prompt, "shape", None) == self._generation.sample_inputs[0].max[1:]
        return is_features or bool(items and items[0] is prompt)

    def decode_tokens(self, tokens: Sequence[int]) -> str:
        """Without a tokenizer, each token id is rendered as one word."""
        return self.codec.decode_continuation([], tokens) if self.has_tokenizer else " ".join(map(str, tokens))

    def parse_prompt(
        self, prompt: Any, index: int, max_new_tokens: int | None, chat: bool, sampler: Sampler = DEFAULT_SAMPLER
    ) -> Prompt:
        """Validate and encode one prompt. All prompts are parsed before any is run."""
        generation = apply_decoder_tokens(self._generation, sampler)
        if sampler.source_language is not None and (chat or generation.has_media_input or not isinstance(prompt, str)):
            raise InputError("`source_language=` applies only to a prompt that is plain text.")
        if (sampler.tools or sampler.template_variables) and not chat:
            raise InputError("`tools=` and `template_variables=` apply only with `chat=True`.")
        start_tokens = [] if generation.start_token is None else [generation.start_token]
        if generation.has_media_input:
            source, start, is_text = self._extract_features(prompt, index, chat), start_tokens, self.has_tokenizer
        else:
            ids, is_text = self._encode_prompt(prompt, chat, sampler), chat or isinstance(prompt, str)
            ids = add_target_prefix(generation, ids, sampler.language)
            vocabulary_size = generation.input_vocabulary or generation.vocabulary
            if ids and not 0 <= min(ids) <= max(ids) < vocabulary_size:
                raise InputError(f"Token ids must be from 0 to {vocabulary_size - 1}; prompt {index} has others.")
            source, start = (ids, start_tokens) if generation.encoder else ([], ids or start_tokens)
        if not start or (generation.encoder and not len(source)):
            raise InputError(f"Prompt {index} is empty, and this model has no token to start from.")
        if max_new_tokens is not None and not (isinstance(max_new_tokens, int | np.integer) and max_new_tokens >= 0):
            raise InputError(f"max_new_tokens must be an integer of 0 or more; got {max_new_tokens!r}.")
        if generation.encoder and len(source) > (max_length := generation.encoder.inputs[0].max[1]):
            raise InputError(
                f"Prompt {index} has {len(source)} tokens, and this bundle's encoder takes at most {max_length}. "
                "Shorten it, or deploy the model with larger `max_shapes=`."
            )
        return Prompt(index, source, start, max_new_tokens, is_text)

    def complete(self, prompts: Sequence[Prompt], sampler: Sampler, details: bool = False) -> list[Any]:
        """Prompts of similar length share a batch. At most one batch is queued, so other callers are not starved."""
        requests = [self._create_request(prompt, sampler, details) for prompt in prompts]
        requests.sort(key=lambda request: len(request.prompt.source) + len(request.prompt.start))
        streams, results = collections.deque[Stream](), dict[int, Any]()
        try:
            for index, request in enumerate(requests):
                for next_request in requests[index + len(streams) : index + self._max_rows]:
                    streams.append(Stream(self.scheduler, self._create_job(next_request), lambda chunk: chunk))
                    streams[-1].submit()
                completion, prompt = merge_chunks(list(streams[0])), request.prompt
                streams.popleft()
                if request.needs_text and not sampler.stop_strings:
                    text = self.codec.decode_continuation(prompt.start, completion.tokens)
                    completion = replace(completion, text=text)
                plain_result = completion.text if prompt.is_text else completion.tokens
                results[prompt.index] = completion if details else plain_result
        finally:
            for stream in streams:
                stream.close()
        return [results[prompt.index] for prompt in prompts]

    def stream(self, prompt: Prompt, sampler: Sampler, details: bool = False) -> Stream:
        def convert_chunk(chunk: Completion) -> Any:
            return chunk if details else (chunk.text or None) if prompt.is_text else next(iter(chunk.tokens), None)

        return Stream(self.scheduler, self._create_job(self._create_request(prompt, sampler, details)), convert_chunk)

    def _create_request(self, prompt: Prompt, sampler: Sampler, details: bool) -> _Request:
        if sampler.logprobs is not None and not details:
            raise InputError("`logprobs=` needs `details=True`, since a plain result has no log probabilities.")
        if sampler.stop_strings and not self.has_tokenizer:
            raise InputError(f"`stop=` needs a tokenizer, and {self._bundle.path} has none.")
        forced_tokens = select_forced_tokens(self._generation, sampler.language, sampler.task)
        if (speech := self._generation.speech) and is_long_clip(self._generation, prompt.source):
            forced_tokens = [tokens for tokens in forced_tokens if tokens != [speech.no_timestamps_token]]
        forced_token_count = len(forced_tokens)
        context, settings, length = self._generation.context, self._generation.settings, len(prompt.start)
        available, requested = context - length - forced_token_count, prompt.max_new_tokens
        if available < (1 if requested is None else requested):
            raise InputError(
                f"Prompt {prompt.index} takes {length + forced_token_count} of the {context} tokens in this bundle's "
                f"context, which leaves no room for {requested or 'any'} more. Shorten it, ask for fewer, or deploy "
                "the model with a larger `context=`."
            )
        if requested is None:
            requested = settings.max_new_tokens
        if requested is None and settings.max_length is not None and (requested := settings.max_length - length) < 1:
            raise InputError(
                f"Prompt {prompt.index} has {length} tokens, and the model's saved max_length is "
                f"{settings.max_length}. Give max_new_tokens."
            )
        requested = DEFAULT_NEW_TOKENS if requested is None else int(requested)
        needs_text = prompt.is_text or bool(sampler.stop_strings) or (details and self.has_tokenizer)
        return _Request(prompt, min(requested, available), requested > available, forced_tokens, sampler, needs_text)

    def _create_job(self, request: _Request) -> Job:
        beam_count = request.sampler.get_beam_count(self._generation.settings.num_beams)
        return Job(functools.partial(self._run_job, request), request.prompt.source, beam_count)

    def _create_text_decoder(self, prefix: list[int]) -> IncrementalDecoder:
        from .text import IncrementalDecoder

        return IncrementalDecoder(self.codec, prefix)

    def _run_job(self, request: _Request, job: Job) -> ScoringSteps[None]:
        """Append a chunk to `job` for each token, and a last one with the finish reason."""
        prompt, sampler, speech = request.prompt, request.sampler, self._generation.speech
        generation = apply_decoder_tokens(self._generation, sampler)
        decoder = self._create_text_decoder(prompt.start) if request.needs_text else None
        text_filter = StopStringFilter(decoder, sampler.stop_strings)
        decode_token = self.codec.decode_token if request.needs_text else lambda _: ""
        prompt_token_count = len(self._get_source_ids(prompt))
        segment: Segment | None = None
        pending_logprobs = collections.deque[TokenLogprob]()  # Those of the tokens that `segment` withholds.

        def append_chunk(text: str, tokens: list[int], finish_reason: FinishReason | None = None) -> None:
            logprobs = None if sampler.logprobs is None else [pending_logprobs.popleft() for _ in tokens]
            cached_count = job.cached_token_count or 0
            job.chunks.append(Completion(text, tokens, finish_reason, prompt_token_count, cached_count, logprobs))

        def append_tokens(tokens: list[int]) -> None:
            for token in tokens:
                if not text_filter.has_stopped:
                    append_chunk(text_filter.add_token(token), [token])

        def emit_token(token: int, logits: np.ndarray | None) -> bool:
            if not (speech and token in generation.stop_tokens):  # Whisper's EOS token is omitted, as in Transformers.
                if sampler.logprobs is not None and logits is not None:
                    pending_logprobs.append(compute_token_logprob(token, logits, sampler.logprobs, decode_token))
                append_tokens(segment.add_token(token) if segment else [token])
            return not text_filter.has_stopped

        start = yield from resolve_forced_tokens(prompt.start, request.forced_tokens if request.max_new_tokens else [])
        is_truncated = not request.max_new_tokens
        processor_class = TimestampProcessor if is_long_clip(generation, prompt.source) else LogitsProcessor
        while request.max_new_tokens:  # Each pass after the first continues an unfinished Whisper clip.
            if speech and speech.no_timestamps_token is not None and prompt.follows_timestamps:
                segment = Segment(speech.no_timestamps_token, generation.window_frames)
            processor = processor_class(
                generation, start, self._get_source_ids(prompt), request.max_new_tokens, sampler
            )
            tokens = yield from search_tokens(processor, sampler, sampler.create_rng(prompt.index), emit_token)
            is_natural_end = tokens[-1] in generation.stop_tokens and not generation.settings.forced_eos_token_id
            is_truncated = len(tokens) == request.max_new_tokens and not is_natural_end
            if is_truncated and request.ends_at_context and not text_filter.has_stopped:
                log.warning("The text was cut short at the bundle's context of %d tokens.", generation.context)
            tokens, features = segment.finish(np.asarray(job.source)) if segment else ([], None)
            append_tokens(tokens)
            if features is None or text_filter.has_stopped:
                break
            pending_logprobs.clear()
            job.replace_source(features)
        text = text_filter.flush()
        append_chunk(text, [], "length" if is_truncated and not text_filter.has_stopped else "stop")

    def _get_source_ids(self, prompt: Prompt) -> list[int]:
        """Return the ids that the `encoder_` settings apply to. Without an encoder, Transformers uses the prompt."""
        return [] if self._generation.has_media_input else list(prompt.source) or prompt.start

    def _extract_features(self, prompt: Any, index: int, chat: bool) -> np.ndarray:
        """Preprocess an audio clip or an image. An array with the shape of the features is used as it is."""
        preprocessing, spec = self._bundle.manifest.preprocessing, self._generation.sample_inputs[0]
        if chat:
            raise InputError(f"{self._bundle.path} reads clips or images, so it takes no chat.")
        if getattr(prompt, "shape", None) == spec.max[1:]:
            return np.asarray(prompt)
        if preprocessing is None:
            raise InputError(f"{self._bundle.path} has no preprocessing. Give arrays of {format_shape(spec.max[1:])}.")
        if isinstance(preprocessing, AudioPreprocessing) and has_timestamp_tokens(self._generation):
            return read_long_clip(preprocessing, prompt, index).astype(spec.dtype, copy=False)
        return ItemReader(preprocessing, [spec], self._bundle.path).read(prompt, index)[spec.name]

    def _encode_prompt(self, prompt: Any, chat: bool, sampler: Sampler) -> list[int]:
        if sampler.source_language is not None:
            text_ids = self.codec.encode(prompt, add_special_tokens=False)
            return add_source_language(self._generation, text_ids, sampler.source_language)
        if chat:
            is_chat = isinstance(prompt, list | tuple) and prompt
            messages = prompt if is_chat else [{"role": "user", "content": prompt}]
            return self.codec.encode_chat(messages, sampler.tools, sampler.template_variables)
        if isinstance(prompt, str):
            return self.codec.encode(prompt)
        ids = np.asarray(prompt)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise InputError("A prompt is a string or a list of token ids. With chat=True it may list messages.")
        return ids.tolist()


def _is_single_text(prompt: Any) -> bool:
    """Return whether `prompt` is a string, a list of token ids or a list of messages, and not a list of those."""
    if isinstance(prompt, str | Mapping) or not hasattr(prompt, "__len__"):
        return True
    first = next(iter(prompt), "")
    return not isinstance(first, str | list | tuple) and np.ndim(first) == 0


def _build_encoder_inputs(generation: Generation, sources: Sequence[Any]) -> Sequence[np.ndarray]:
    if generation.has_media_input:
        windows = [x[..., : generation.window_frames] for x in sources]  # The last pass over a clip has fewer frames.
        paddings = [[(0, 0)] * (x.ndim - 1) + [(0, generation.window_frames - x.shape[-1])] for x in windows]
        return [np.stack([np.pad(x, padding) for x, padding in zip(windows, paddings, strict=True)])]
    return _pad_rows(sources) if generation.encoder else ()


def _pad_rows(rows: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    ids, mask = np.zeros((2, len(rows), max(map(len, rows))), np.int64)
    for index, row in enumerate(rows):
        ids[index, : len(row)], mask[index, : len(row)] = row, 1
    return ids, mask
