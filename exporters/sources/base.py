"""The interface between the pipeline and a model from any source."""

from __future__ import annotations

import abc
import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from torch import nn

from ...runtime.bundle.manifest import CallSpec
from ...runtime.errors import InputError, create_unknown_name_error
from ...runtime.media.prompts import TokenRow
from ...runtime.shape_rules import ShapeRule
from ...runtime.shapes import (
    DEFAULT_BATCH,
    DEFAULT_SEQUENCE,
    Feed,
    InputSpec,
    Shape,
    ShapeOption,
    resolve_profile,
)
from ..calibration.interpreter import Interpreter
from ..capture.adapter import Adapter, copy_module, hash_module, hash_weights
from ..capture.attribute_state import StateSnapshot, check_stateless
from ..capture.branches import GuardVerifier
from ..capture.randomness import reject_host_randomness
from ..capture.rewrites import detection, rotary
from ..capture.rewrites.fake_quantization import disable_observers
from ..capture.shape_space import ShapeSpace
from ..capture.translate import translate_program
from ..data.generated import generate_samples
from ..data.readers.audio import AudioSpec
from ..data.readers.images import Preprocess
from ..data.readers.text import EXAMPLE_TEXT, TextEntry, TextItem, TextSamples, Tokenizer
from ..data.samples import SampleLayout, Samples, from_example
from ..data.transcribed import Transcriber
from ..eager.runner import EagerRunner, OriginalModule
from ..eager.shape_limits import explain_rejections
from ..recording.call_spec import describe_call
from .adapters import merging
from .output_metadata import OutputMetadata, infer_output_metadata, is_from_transformers, select_default_outputs

_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids", "decoder_input_ids")
_MAX_LOGIT_COUNT = 1 << 27
"""512 MB in FP32 for one batch."""


class Source(abc.ABC):
    preprocess: Preprocess | None = None
    tokenizer: Tokenizer | None = None
    audio_spec: AudioSpec | None = None
    transcriber: Transcriber | None = None
    is_generation_only = False
    """Whether the model is usable only for generation, not as a single forward pass."""
    has_synthetic_samples = False
    """Whether the result of `create_default_samples` counts as real data."""
    has_user_example = False
    """Whether the user supplied the example."""
    shape_rules: Sequence[ShapeRule] = ()
    """Conditions on the input shapes that are known before capture."""
    postprocess_model: ir.Model | None = None
    """A detector's graph that selects detections from the outputs on the CPU. `capture_graph` may set it."""
    is_published = False
    """Whether it can be reloaded by name, as a catalog entry or a hub model can."""
    commit: str | None = None
    """The commit of a Hub repository."""
    variant: str | None = None
    """Distinguishes the default output directories of one checkpoint's parts."""
    sequence_range: tuple[int, int, int] | None = None
    """The default min, opt and max length of the inputs that a tokenizer fills."""

    def __init__(self, name: str, example: Feed) -> None:
        self.name, self.example = name, example
        self.params: dict[str, Any] = {}

    @abc.abstractmethod
    def create_profile(self, shapes: Sequence[ShapeOption]) -> list[InputSpec]:
        """Return the input shape profile, from the model's defaults and the user's min, opt and max `shapes`."""

    @abc.abstractmethod
    def run_reference(self, feed: Feed) -> list[np.ndarray]:
        """Run the original model on `feed`."""

    @abc.abstractmethod
    def capture_graph(self, sizes: ShapeSpace) -> ir.Model:
        """Return the model as FP32 ONNX, and add the size constraints found to `sizes`. Call it only once."""

    @abc.abstractmethod
    def select_outputs(self, names: Sequence[str] | None) -> None:
        """Keep the outputs in `names`, in that order, or by default the useful ones. Call it before other methods."""

    @functools.cached_property
    def output_metadata(self) -> OutputMetadata:
        return OutputMetadata()

    @property
    def pad_ids(self) -> list[int]:
        """The pad token ID from the model's configuration, if it has one."""
        return []

    @functools.cached_property
    def weights_hash(self) -> str | None:
        """A hash that identifies the checkpoint, or None if the source name already does."""
        return None

    @functools.cached_property
    def call_spec(self) -> CallSpec | None:
        """What `load_module` needs, or None if no module can be replaced. Read it after the reference has run."""
        return None

    @functools.cached_property
    def uses_nms(self) -> bool:
        """Whether it uses non-maximum suppression."""
        return False

    def create_default_samples(self, layout: SampleLayout) -> Samples:
        """Return the samples to use when no data is provided."""
        if self.tokenizer and not self.transcriber:
            return TextSamples(layout, (TextEntry([line]) for line in EXAMPLE_TEXT), self.tokenizer)
        return from_example(layout)

    def get_tokenizer(self) -> Tokenizer:
        assert self.tokenizer is not None
        return self.tokenizer

    def tokenize_with_library(self, item: TextItem, max_tokens: int | None = None, **options: Any) -> TokenRow:
        """Return the fields that the user's library creates for `item`. `options` are keywords of its call."""
        tokenizer = self.get_tokenizer()
        limit = min(filter(None, (max_tokens, tokenizer.get_steps().max_tokens)), default=None)
        texts = [item] if isinstance(item, str) else item
        return tokenizer.run_tokenizer(texts, truncation=bool(limit), max_length=limit, **options)

    def run_library(self, item: TextItem, **options: str) -> list[np.ndarray]:
        """Return the library's outputs for the unbatched `item`, each without its batch axis."""
        length, steps = self.get_tokenizer().padded_length, self.get_tokenizer().get_steps()
        row = self.tokenize_with_library(item, length, padding="max_length" if length else False, **options)
        feed = {name: np.array([row[steps.get_field(name)]], x.dtype) for name, x in self.example.items()}
        return [output[0] for output in self.run_reference(feed)]


class ModuleSource(Source):
    max_sequence_length: int | None = None

    def __init__(self, name: str, module: Any, example: Any, borrowed: bool = True) -> None:
        """If `borrowed` is False, this source owns `module`, which must already be FP32 on the CPU."""
        if not isinstance(module, nn.Module):
            raise InputError(f"Expected a torch.nn.Module, but got {type(module).__name__}.")
        example = detection.stack_example_images(module, example)
        self.adapter = _create_adapter(copy_module(module) if borrowed else module.requires_grad_(False), example)
        self.default_axes: dict[str, list[Any]] = {}
        """Default axis ranges by input name. They override the example's shape with a dynamic batch axis."""
        self._initial_state: StateSnapshot | None = None
        super().__init__(name, self.adapter.example)
        self.has_user_example = borrowed

        def copy_original() -> nn.Module:
            return _create_adapter(copy_module(module, converts_tensors=False), example).wrapped

        self._original = OriginalModule(module, copy_original) if borrowed else None

    @functools.cached_property
    def eager_runner(self) -> EagerRunner:
        return EagerRunner(self.adapter, self._original, self.has_user_example)

    def create_profile(self, shapes: Sequence[ShapeOption]) -> list[InputSpec]:
        row_count = next((len(array) for array in self.example.values() if array.ndim), 0)
        batch, sequence = (*DEFAULT_BATCH[:2], max(DEFAULT_BATCH[2], row_count)), None
        config = getattr(self.adapter.wrapped, "config", None)
        if config is not None and "input_ids" in self.example:
            limit = min(
                self.max_sequence_length or DEFAULT_SEQUENCE[2], _get_position_limit(self.adapter.wrapped, config)
            )
            sequence = (1, min(DEFAULT_SEQUENCE[1], limit), limit)
            head = getattr(self.adapter.wrapped, "get_output_embeddings", lambda: None)()
            if head is not None:  # 32 rows of a language model's logits would be gigabytes.
                max_rows = max(2, 1 << max(0, (_MAX_LOGIT_COUNT // (limit * len(head.weight))).bit_length() - 1))
                batch = (1, min(batch[1], max(1, max_rows // 2)), min(batch[2], max_rows))
        defaults = []
        for name, array in self.example.items():
            axes: list[Any] = list(array.shape)
            if axes and axes[0] == row_count:
                axes[0] = batch
            if sequence and name in _TOKEN_INPUTS and array.ndim == 2:
                axes[1] = sequence
            if self.sequence_range:
                axes[1] = self.sequence_range
            defaults.append(InputSpec.from_axes(name, array.dtype.name, self.default_axes.get(name, axes)))
        return resolve_profile(defaults, shapes)

    def select_outputs(self, names: Sequence[str] | None) -> None:
        if names is None and not is_from_transformers(self.adapter.wrapped):
            return
        self.run_reference(self.example)  # This sets the adapter's output names.
        all_names = self.adapter.output_names
        self.adapter.output_indices = get_output_indices(names or select_default_outputs(all_names), all_names)

    def create_default_samples(self, layout: SampleLayout) -> Samples:
        if self.tokenizer or not self.has_user_example:
            return super().create_default_samples(layout)
        embedding_sizes = [
            submodule.num_embeddings for submodule in self.adapter.modules() if isinstance(submodule, nn.Embedding)
        ]
        return generate_samples(layout, self.run_reference, min(embedding_sizes, default=None))

    @property
    def pad_ids(self) -> list[int]:
        pad_id = getattr(getattr(self.adapter.wrapped, "config", None), "pad_token_id", None)
        return [pad_id] if isinstance(pad_id, int) and pad_id >= 0 else []

    def run_reference(self, feed: Feed) -> list[np.ndarray]:
        self._initial_state = self._initial_state or StateSnapshot(self.adapter.wrapped)
        return self.eager_runner.run_reference(feed)

    def capture_graph(self, sizes: ShapeSpace) -> ir.Model:
        self.example_output_shapes  # noqa: B018 - Sets the output names, and raises the model's own errors before capture.
        assert self._initial_state is not None
        check_stateless(self._initial_state, self.example, self.run_reference)
        verifier = GuardVerifier(sizes, self.run_reference)
        run_example = functools.partial(self.run_reference, self.example)
        with explain_rejections(self.run_reference, self.example, sizes.profile):
            with reject_host_randomness(run_example), merging.use_merged_layers(self.adapter, run_example):
                captured = verifier.capture(self.adapter)
            model = translate_program(captured.program, list(self.example), self.adapter.output_names)
            get_interpreter = functools.cache(lambda: Interpreter(model))
            verifier.check(captured, lambda feed: [y.numpy() for y in get_interpreter().run(feed)])
        return model

    @functools.cached_property
    def uses_nms(self) -> bool:
        if "torchvision" not in sys.modules or is_from_transformers(self.adapter.wrapped):
            return False
        with detection.NmsDetector() as watcher:
            self.run_reference(self.example)
        return watcher.has_called_nms

    @functools.cached_property
    def call_spec(self) -> CallSpec | None:
        try:
            with self.eager_runner.use_fp32():
                return describe_call(self.adapter, includes_hooks=True) if self.has_user_example else None
        except InputError:  # The bundle still serves `load`.
            return None

    @functools.cached_property
    def example_output_shapes(self) -> list[Shape]:
        return [y.shape for y in self.run_reference(self.example)]

    @functools.cached_property
    def output_metadata(self) -> OutputMetadata:
        shapes = self.example_output_shapes
        return infer_output_metadata(
            self.adapter.wrapped, self.example, dict(zip(self.adapter.output_names, shapes, strict=True))
        )

    @functools.cached_property
    def weights_hash(self) -> str | None:
        if self.commit:  # The commit identifies everything else.
            return hash_weights(self.adapter.wrapped)
        return None if self.is_published else hash_module(self.adapter.wrapped)


def _create_adapter(module: nn.Module, example: Any) -> Adapter:
    """Wrap `module`, which this modifies so that no call changes a later result or the caller's weights."""
    merging.check_adapters_are_applied(module)
    merging.isolate_mutating_layers(module)
    adapter = Adapter(*merging.unwrap_peft_model(module, example))
    disable_observers(adapter)
    rotary.reset_between_calls(adapter)
    return adapter


def get_output_indices(names: Sequence[str], outputs: Sequence[str]) -> list[int]:
    if unknown_names := [name for name in names if name not in outputs]:
        raise create_unknown_name_error("output", unknown_names[0], outputs)
    return [outputs.index(name) for name in names]


def _get_position_limit(module: nn.Module, config: Any) -> int:
    config = getattr(config, "text_config", None) or config
    limit = getattr(config, "max_position_embeddings", None) or DEFAULT_SEQUENCE[2]
    # RoBERTa and related models start their position IDs after the padding index.
    tables = (submodule for name, submodule in module.named_modules() if name.endswith("position_embeddings"))
    offsets = [index + 1 for submodule in tables if (index := getattr(submodule, "padding_idx", None)) is not None]
    return limit - max(offsets, default=0)
