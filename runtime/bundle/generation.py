"""The part of the manifest that describes how a bundle generates text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, PositiveInt

from ..shapes import InputSpec

TOKENS, CACHE_LENGTHS, TOKEN_COUNTS, ENCODER_MASK = "input_ids", "cache_lengths", "token_counts", "encoder_mask"
"""The inputs that actforge adds to a generation graph, besides its cache."""

Penalty = Annotated[FiniteFloat, Field(gt=0)]
TokenSequence = Annotated[list[int], Field(min_length=1)]
SourceTemplate = list[int | Literal["text", "language"]]


class Encoder(BaseModel):
    """The encoder runs once per prompt. Its outputs are the decoder's inputs of the same names."""

    inputs: list[InputSpec]
    outputs: list[str]


class DecodingSettings(BaseModel):
    """Each field has the name and the meaning that it has in Transformers' `GenerationConfig`."""

    max_length: PositiveInt | None = None
    max_new_tokens: PositiveInt | None = None
    min_length: int = 0
    min_new_tokens: int | None = None
    num_beams: PositiveInt = 1
    length_penalty: FiniteFloat = 1
    early_stopping: bool | Literal["never"] = False
    sequence_bias: list[tuple[TokenSequence, FiniteFloat]] = []
    encoder_repetition_penalty: Penalty = 1
    no_repeat_ngram_size: NonNegativeInt = 0
    encoder_no_repeat_ngram_size: NonNegativeInt = 0
    bad_words_ids: list[TokenSequence] = []
    forced_bos_token_id: int | None = None
    forced_eos_token_id: list[int] = []
    remove_invalid_values: bool = False
    exponential_decay_length_penalty: tuple[int, FiniteFloat] | None = None
    renormalize_logits: bool = False


class SpeechSettings(BaseModel):
    """The settings for rebuilding Whisper's forced decoder tokens for the `language` and `task` of a call."""

    is_multilingual: bool = True
    language_tokens: dict[str, int] = {}
    """Keyed by language code, English name and token text."""
    task_tokens: dict[str, int] = {}
    no_timestamps_token: int | None = None
    max_initial_timestamp_index: NonNegativeInt | None = 50
    """For clips longer than the encoder's input. The default, for earlier bundles, is that of OpenAI's checkpoints."""
    language: str | None = None
    task: str | None = None


class TranslationSettings(BaseModel):
    """How a multilingual translation model is given the `language` and `source_language` of a call."""

    language_tokens: dict[str, int]
    """Keyed by language code."""
    target_setting: Literal["forced_bos_token_id", "decoder_start_token_id", "source_prefix"]
    """Where the target language's token goes."""
    source_template: SourceTemplate | None = None
    """The parts of a tokenized source text. None if it has no token for its language."""


class Generation(BaseModel):
    context: PositiveInt
    """The cache capacity of each row, in tokens."""
    vocabulary: PositiveInt
    """The number of logits for each position."""
    input_vocabulary: PositiveInt | None = None
    """The number of token ids that a prompt may use, if that differs from `vocabulary`."""
    sample_inputs: list[InputSpec]
    """The inputs of the model without a cache, which is the form in which samples are stored."""
    encoder: Encoder | None = None
    start_token: int | None = None
    """The decoder start token of an encoder-decoder model, and the substitute for an empty prompt."""
    stop_tokens: list[int] = []
    opening: list[list[int]] = []
    """Forced decoder tokens: the candidates for each initial position, such as Whisper's languages. Not output."""
    suppressed: list[int] = []
    suppressed_first: list[int] = []
    """Tokens that are suppressed at every position after `opening`, and only at the first position after it."""
    repetition_penalty: Penalty = 1
    decoding: DecodingSettings | None = None
    """None in a bundle of format 3, which decodes with the defaults."""
    speech: SpeechSettings | None = None
    translation: TranslationSettings | None = None
    clean_up_tokenization_spaces: bool = False
    chat_template: str | None = None
    tool_chat_template: str | None = None
    """The tokenizer's template named `tool_use`, which replaces `chat_template` in a call with tools."""
    special_tokens: dict[str, str] = {}
    """The names that the template may use, such as `bos_token`."""

    @property
    def has_media_input(self) -> bool:
        """Whether the encoder's input is audio or an image."""
        return self.sample_inputs[0].name != TOKENS

    @property
    def window_frames(self) -> int:
        """The size of the last axis of the encoder's input. For Whisper, it spans 30 seconds."""
        return self.sample_inputs[0].max[-1]

    @property
    def settings(self) -> DecodingSettings:
        return self.decoding or DecodingSettings()

    def check_consistency(self, inputs: Sequence[InputSpec], feedback: Mapping[str, str], logit_count: int) -> None:
        """Raise ValueError if these fields contradict the manifest's. `logit_count` is that of its stored samples."""
        self._check_inputs({spec.name: spec for spec in inputs}, feedback)
        if self.decoding and self.vocabulary != logit_count:  # Format 3 stored the size of the input embedding.
            raise ValueError(f"generation.vocabulary is {self.vocabulary}, but the graph gives {logit_count} logits")
        for name, tokens in self._list_token_ids().items():
            if invalid_ids := [token for token in tokens if not 0 <= token < logit_count]:
                raise ValueError(f"generation.{name} has the token id {invalid_ids[0]}, outside 0 to {logit_count - 1}")
        if not all(self.opening):
            raise ValueError("generation.opening has a position without a token")

    def _check_inputs(self, specs: Mapping[str, InputSpec], feedback: Mapping[str, str]) -> None:
        encoder_names = [*self.encoder.outputs, *(x.name for x in self.encoder.inputs[1:])] if self.encoder else []
        expected_names = {TOKENS, CACHE_LENGTHS, TOKEN_COUNTS, *feedback.values(), *encoder_names}
        if mismatches := expected_names ^ set(specs):
            raise ValueError(f"inputs, feedback and generation.encoder disagree about the input {min(mismatches)!r}")
        if not feedback or any(output != f"{name}_out" for output, name in feedback.items()):
            raise ValueError("feedback must map the output NAME_out to the input NAME for each cache")
        for spec in (specs[name] for name in feedback.values()):
            if len(spec.max) != 4 or spec.max[2] != self.context:
                raise ValueError(f"generation.context is {self.context}, but {spec.name!r} is {spec.describe()}")
        token_shape = specs[TOKENS].max
        if len(token_shape) != 2 or token_shape[1] > self.context:
            raise ValueError(f"generation.context is {self.context}, but {TOKENS!r} is {specs[TOKENS].describe()}")
        if names := [name for name, spec in specs.items() if spec.max[:1] != token_shape[:1]]:
            raise ValueError(f"the inputs {names[0]!r} and {TOKENS!r} have different maximum batch sizes")
        if not self.sample_inputs or (self.has_media_input and not self.encoder):
            raise ValueError("generation.sample_inputs does not match generation.encoder")
        if self.encoder and [x.max for x in self.encoder.inputs[:1]] != [self.sample_inputs[0].max]:
            raise ValueError("generation.encoder.inputs does not match generation.sample_inputs")
        if self.encoder and self.start_token is None:
            raise ValueError("generation.start_token is missing, but an encoder-decoder model requires it")

    def _list_token_ids(self) -> dict[str, list[int]]:
        """Return token ids by field name. Format 3 copied special tokens even if they were outside the vocabulary."""
        token_ids = {"opening": [token for tokens in self.opening for token in tokens]}
        if settings := self.decoding:
            token_ids |= {
                "start_token": [self.start_token or 0],
                "stop_tokens": self.stop_tokens,
                "suppressed": self.suppressed,
                "suppressed_first": self.suppressed_first,
                "decoding.sequence_bias": [token for tokens, _ in settings.sequence_bias for token in tokens],
                "decoding.bad_words_ids": [token for tokens in settings.bad_words_ids for token in tokens],
                "decoding.forced_bos_token_id": [settings.forced_bos_token_id or 0],
                "decoding.forced_eos_token_id": settings.forced_eos_token_id,
            }
        if speech := self.speech:
            token_ids["speech"] = [
                *speech.language_tokens.values(),
                *speech.task_tokens.values(),
                speech.no_timestamps_token or 0,
            ]
        if translation := self.translation:
            token_ids["translation"] = list(translation.language_tokens.values())
        return token_ids
