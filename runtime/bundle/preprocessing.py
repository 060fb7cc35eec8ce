"""Declarative preprocessing of text, images and audio into model inputs. `runtime/media/` executes it."""

from __future__ import annotations

from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, PositiveInt, model_validator

Size = tuple[PositiveInt, PositiveInt]
"""A height and a width."""
PROMPT_MASK_VALUE = 2
"""In `attention_mask`: a token that is attended to but not pooled. It avoids an extra input for array calls."""


class ChatFormat(BaseModel):
    """The output of a chat template for one kind of item."""

    text_count: Literal[1, 2]
    has_prompt: bool
    parts: list[str | Literal[0, 1, 2]]
    """Literal strings, and field indices: 0 is the prompt, and 1 and 2 are the texts."""
    stripped_fields: list[int] = []
    suffix_ids: list[int] = []
    """The tokens that end the format. They overwrite the end of a truncated row."""

    @model_validator(mode="after")
    def check_fields(self) -> Self:
        if any(isinstance(part, int) and part > self.text_count for part in self.parts):
            raise ValueError(f"parts has a field index above text_count={self.text_count}")
        return self


class TextPreprocessing(BaseModel):
    """Text preprocessing settings. The tokenizer is a separate file in the bundle."""

    kind: Literal["text"] = "text"
    pad_token: int = 0
    pads_left: bool = False
    allows_padding: bool = True
    """If false, padding changes the model's results, so only texts of equal length are batched together."""
    truncates: bool = False
    """Whether every text is truncated to the bundle's max shape. Format 3 uses it instead of `max_tokens`."""
    max_tokens: PositiveInt | None = None
    """The length to which the model's original library truncates every text."""
    truncates_left: bool = False
    splits_special_tokens: bool = False
    reads_pairs: bool = False
    """Whether a top-level list or tuple of two strings is one item, as it is for a CrossEncoder."""
    prompts: dict[str, str] | None = None
    """Keyed by prompt name. None if the model's library has no prompts."""
    default_prompt_name: str | None = None
    pools_prompt: bool = True
    """If false, the prompt's tokens have `PROMPT_MASK_VALUE` in the attention mask."""
    special_ids: list[int] = []
    """One of these at the end of a tokenized prompt does not count toward its length."""
    chat_formats: list[ChatFormat] = []
    """If present, they determine the positions of the prompt and the special tokens."""
    input_fields: dict[str, Literal["input_ids", "attention_mask", "token_type_ids", "position_ids"]] = {}
    """The tokenizer's field for each input that is not named after it."""

    def get_field(self, input_name: str) -> str:
        return self.input_fields.get(input_name, input_name)


class Letterbox(BaseModel):
    """Resize to fit `size` at the image's aspect ratio, with OpenCV's bilinear filter, and pad opposite sides alike."""

    size: Size
    stride: PositiveInt | None = None
    """If set, each side is padded only to the next multiple of it, instead of to `size`."""
    fill: int = Field(ge=0, le=255)


class ImagePreprocessing(BaseModel):
    """Letterbox, resize, center-crop and normalize, in that order."""

    kind: Literal["image"] = "image"
    letterbox: Letterbox | None = None
    """If set, the output `boxes` is mapped back to each image's own coordinates."""
    size: Size | None = None
    keeps_aspect: bool = False
    """If true, only one side is resized to its `size`: the one with the smaller scale factor."""
    shortest: PositiveInt | None = None
    longest: PositiveInt | None = None
    """Instead of `size`: the shorter side's length, reduced if the longer side would exceed `longest`."""
    multiple: PositiveInt = 1
    filter: int = Field(default=2, ge=0, le=5)
    """Pillow's `Resampling` value."""
    resizes_width_first: bool = False
    """torchvision does. Pillow selects the order by size, and each pass rounds and clips to 8 bits."""
    crop: Size | None = None
    rounds_margin: bool = False
    """torchvision rounds an odd margin's half to even, and Transformers rounds it down."""
    pads_less_first: bool = False
    """Whether an image that is smaller than `crop` gets the smaller half of an odd padding first, as in torchvision."""
    mean: tuple[float, float, float] = (0, 0, 0)
    std: tuple[float, float, float] = (1, 1, 1)
    """`mean` and `std` are in pixel values from 0 to 255."""
    reverses_channels: bool = False
    grayscale_channels: Literal[1, 3] | None = None
    """If set, the image is first converted to its luminance, and the result has this many channels."""


class Spectrogram(BaseModel):
    """Whisper's log-mel spectrogram of a clip that is padded to a fixed length."""

    samples: PositiveInt
    window: PositiveInt
    hop: PositiveInt
    bands: PositiveInt


class AudioPreprocessing(BaseModel):
    """Downmix to mono, resample, and then normalize or compute the spectrogram."""

    kind: Literal["audio"] = "audio"
    rate: PositiveInt
    normalises: bool = False
    spectrogram: Spectrogram | None = None


class UnsupportedPreprocessing(BaseModel):
    """Preprocessing that cannot be serialized. The bundle accepts only arrays."""

    kind: Literal["unsupported"] = "unsupported"
    reason: str


PreprocessingConfig = Annotated[
    TextPreprocessing | ImagePreprocessing | AudioPreprocessing | UnsupportedPreprocessing, Field(discriminator="kind")
]
