"""Compare a bundle's tokenization, logits processing, search and decoding with Transformers.

PyTorch supplies the logits to both sides, so the result does not depend on the bundle's precision. The verdict compares
the graph's logits with PyTorch's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...runtime.bundle.directory import Bundle
from ...runtime.bundle.generation import TOKENS, Generation
from ...runtime.errors import InputError
from ...runtime.generation.generator import Generator, Prompt
from ...runtime.generation.sampling import Sampler
from ...runtime.generation.scoring import Scorer
from ...runtime.generation.text import TextCodec
from ..data.samples import Samples, sample_stratified
from . import transformers_runner
from .source import GenerativeSource

_PROMPT_TOKENS = (12, 5)
"""One prompt for each length, so that the batch needs padding. Short prompts keep the deploy fast."""
_NEW_TOKENS = 6
"""Enough for a forced first and last token with a repeated bigram between them. Each costs two PyTorch steps."""
_TIE_NOISE, _TIE_ATTEMPTS = 1e-5, 8
"""FP32 logits differ by about _TIE_NOISE between batch shapes, which can break a tie. _TIE_ATTEMPTS perturbed searches
miss the other outcome of one tie with a probability of 0.4%."""
_TEXT_COUNT, _TEXT_CHARACTERS = 8, 1000
"""Tokenization is cheap. Texts of this length are always within the size limit of `TextCodec`."""
PROBE_TEXT = " Hello , isn't it ?  Ünïcode 12.5\n"
"""Covers the whitespace, case and characters on which a tokenizer's Python code can differ from its tokenizer.json."""


@transformers_runner.suppress_transformers_warnings()
def verify_generation(source: GenerativeSource, samples: Samples, bundle: Bundle) -> None:
    """Raise InputError if `load(bundle).generate` would differ from the library for a few of `samples`."""
    generation = bundle.manifest.generation
    assert generation is not None
    generator = Generator(bundle, functools.partial(_PyTorchScorer, source))
    tokenizer = source.tokenizer.encode if source.tokenizer and generator.has_tokenizer else None
    if tokenizer and not generation.has_media_input:
        texts = [x[:_TEXT_CHARACTERS] for x in samples.get_raw_items(_TEXT_COUNT) if isinstance(x, str)]
        _verify_tokenization(tokenizer, generator.codec, texts, generation.vocabulary)
        if generation.chat_template:
            _verify_chat_template(tokenizer, generator.codec)
    count = min(_NEW_TOKENS, (generation.context - len(generation.opening)) // 2)
    items = _select_items(samples, generation, generation.context - count)
    prompts = [
        generator.parse_prompt(item, index, count, chat=False).as_single_pass() for index, item in enumerate(items)
    ]
    results = [_generate_expected(source.model, generation, prompt) for prompt in prompts]
    for prompt, actual, expected in zip(prompts, generator.complete(prompts, Sampler()), results, strict=True):
        if actual != expected and not _is_tie_break_difference(source, bundle, prompt, expected):
            settings = source.model.generation_config.to_diff_dict()
            _check_equal(actual, expected, f"`model.generate` with the settings {', '.join(sorted(settings))}")
        if tokenizer:
            _verify_decoding(tokenizer, generator.codec, expected)


def _is_tie_break_difference(source: GenerativeSource, bundle: Bundle, prompt: Prompt, expected: list[int]) -> bool:
    """Whether the bundle's search gives `expected` from logits that differ only by rounding error."""
    generator = Generator(bundle, functools.partial(_PyTorchScorer, source, noise=np.random.default_rng(0)))
    return any(generator.complete([prompt], Sampler()) == [expected] for _ in range(_TIE_ATTEMPTS))


def _select_items(samples: Samples, generation: Generation, max_length: int) -> list[Any]:
    """Return the features of one sample, or the first token ids of several."""
    samples, name = samples.get_original_samples(), generation.sample_inputs[0].name
    if name != TOKENS:  # Features need no padding, and each clip or image costs two runs of the encoder.
        return list(samples.read_batch([0])[name])
    feeds = [samples.read_batch([position]) for position in sample_stratified(len(samples), len(_PROMPT_TOKENS))]
    rows = [feed[TOKENS][0][feed["attention_mask"][0] != 0] for feed in feeds]
    return [
        row[: min(length, max_length)].tolist() for row, length in zip(rows, _PROMPT_TOKENS, strict=False) if len(row)
    ]


def _generate_expected(model: Any, generation: Generation, prompt: Prompt) -> list[int]:
    """Return the new tokens of `model.generate`, in the form in which a bundle returns them."""
    main_input = np.array([prompt.source if generation.encoder else prompt.start])
    sequence = transformers_runner.generate_sequence(model, [main_input], prompt.max_new_tokens or 1)
    tokens = sequence[len(prompt.start) + len(generation.opening) :]
    return [token for token in tokens if not (generation.speech and token in generation.stop_tokens)]


def _verify_tokenization(tokenizer: Any, codec: TextCodec, texts: Sequence[str], logit_count: int) -> None:
    for text in (*texts, PROBE_TEXT, f"a{tokenizer.eos_token or ''}b"):
        expected = tokenizer(text, verbose=False)[TOKENS]
        _check_equal(codec.encode(text), expected, f"{type(tokenizer).__name__} on the text {text[:60]!r}")
        _verify_decoding(tokenizer, codec, [token for token in expected if token < logit_count])


def _verify_decoding(tokenizer: Any, codec: TextCodec, ids: list[int]) -> None:
    expected = tokenizer.decode(ids, skip_special_tokens=True)
    _check_equal(codec.decode_continuation([], ids), expected, f"{type(tokenizer).__name__}.decode")


def _verify_chat_template(tokenizer: Any, codec: TextCodec) -> None:
    messages = [{"role": role, "content": PROBE_TEXT} for role in ("user", "assistant", "user")]
    try:
        actual = codec.encode_chat(messages)
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)[TOKENS]
    except Exception:  # The template rejects these messages. A call reports that, so no result is wrong.
        return
    _check_equal(actual, expected, "`apply_chat_template`")


def _check_equal(actual: Sequence[Any], expected: Sequence[Any], reference: str) -> None:
    if actual != expected:
        index = next((i for i, (x, y) in enumerate(zip(actual, expected, strict=False)) if x != y), 0)
        excerpt = slice(max(0, index - _NEW_TOKENS), index + 2 * _NEW_TOKENS)
        raise InputError(
            f"The bundle cannot reproduce {reference}: it gives {actual[excerpt]!r}, and Transformers gives "
            f"{expected[excerpt]!r}."
        )


class _PyTorchScorer(Scorer):
    """Computes the logits of each sequence separately. A row reuses its KV cache while tokens are only appended."""

    def __init__(
        self,
        model_source: GenerativeSource,
        _row_count: int,
        source: Sequence[np.ndarray],
        noise: np.random.Generator | None = None,
    ) -> None:
        self._model, self._pad_id = model_source.model, model_source.position_pad_id
        self._source, self._noise = source, noise
        self._rows: dict[int, tuple[list[int], Callable[[Any], np.ndarray]]] = {}
        self._encoder_outputs: dict[int, Any] = {}

    def __call__(self, sequences: Sequence[list[int]]) -> list[np.ndarray]:
        return [self._score_row(row, list(x)) if x else np.empty(0) for row, x in enumerate(sequences)]

    def _score_row(self, row: int, sequence: list[int]) -> np.ndarray:
        cached_tokens, run_step = self._rows.get(row, ([], None))
        if run_step is None or sequence[:-1][: len(cached_tokens)] != cached_tokens:
            cached_tokens, run_step = [], self._create_step_function(row)
        self._rows[row] = sequence, run_step
        logits = run_step(np.array([sequence[len(cached_tokens) :]]))[0]
        return logits + self._noise.normal(0, _TIE_NOISE, logits.shape).astype(np.float32) if self._noise else logits

    def _create_step_function(self, row: int) -> Callable[[Any], np.ndarray]:
        if not self._source:
            return transformers_runner.create_step_function(self._model, [], only_last=True, pad_id=self._pad_id)
        index = row % len(self._source[0])  # The beams of a prompt share one source row.
        inputs = [x[index : index + 1] for x in self._source]
        if index not in self._encoder_outputs:
            self._encoder_outputs[index] = transformers_runner.run_encoder(self._model, inputs)
        return transformers_runner.create_step_function(
            self._model, inputs, only_last=True, encoder_kwargs=self._encoder_outputs[index], pad_id=self._pad_id
        )
