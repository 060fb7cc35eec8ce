"""`hf:REPO[@REVISION]` or `hf:FOLDER`: a Transformers model with its tokenizer or processor."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ....runtime.errors import ActforgeError, InputError, create_unknown_name_error, import_extra, summarize_exception
from ....runtime.media.prompts import MASK
from ...data.readers.text import Tokenizer
from ..base import ModuleSource
from ..output_metadata import OutputMetadata
from ..text.loading import VOCABULARY_FILES
from . import media, sentence, towers
from .checkpoints import Checkpoint
from .files import resolve_repository
from .text import open_text_model

_HEADLESS_TASK, _PROJECTION_SUFFIX = "feature-extraction", "WithProjection"
# Each task's auto class, and the architecture name suffixes that imply the task.
_TASKS = {
    "text-generation": ("AutoModelForCausalLM", ("ForCausalLM", "LMHeadModel")),
    "text2text-generation": ("AutoModelForSeq2SeqLM", ("ForConditionalGeneration", "MTModel")),
    "fill-mask": ("AutoModelForMaskedLM", ("ForMaskedLM",)),
    "text-classification": ("AutoModelForSequenceClassification", ("ForSequenceClassification",)),
    "token-classification": ("AutoModelForTokenClassification", ("ForTokenClassification",)),
    "question-answering": ("AutoModelForQuestionAnswering", ("ForQuestionAnswering",)),
    "image-classification": ("AutoModelForImageClassification", ("ForImageClassification",)),
    "object-detection": ("AutoModelForObjectDetection", ("ForObjectDetection",)),
    "semantic-segmentation": ("AutoModelForSemanticSegmentation", ("ForSemanticSegmentation",)),
    "depth-estimation": ("AutoModelForDepthEstimation", ("ForDepthEstimation",)),
    "audio-classification": ("AutoModelForAudioClassification", ("ForAudioClassification",)),
    "ctc": ("AutoModelForCTC", ("ForCTC",)),
    "speech-to-text": ("AutoModelForSpeechSeq2Seq", ()),
    "image-to-text": ("VisionEncoderDecoderModel", ("VisionEncoderDecoderModel",)),
    _HEADLESS_TASK: ("AutoModel", ("Model", _PROJECTION_SUFFIX)),
    **dict.fromkeys(towers.TASKS, ("AutoModel", ())),
}
_AUDIO_TASKS = {"text-classification": "audio-classification", "text2text-generation": "speech-to-text"}
"""The audio task for each text task whose architectures have the same name suffix."""
_GENERATING_TASKS = ("speech-to-text", "image-to-text")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def open_hf(
    reference: str,
    task: str | None,
    trust_code: bool,
    tokenizer: Tokenizer | None = None,
    data: Any = None,
    base_commit: str | None = None,
) -> ModuleSource:
    """`tokenizer` replaces the checkpoint's, `data` can select a tower, and `base_commit` pins an adapter's base."""
    transformers = import_extra("transformers", "hf")
    if task not in (None, *_TASKS, *sentence.TASKS):
        raise create_unknown_name_error("task", task or "", [*_TASKS, *sentence.TASKS])
    try:
        with _suppress_library_logging(transformers):
            checkpoint = Checkpoint(resolve_repository(reference), trust_code, base_commit)
            source = _open_source(transformers, checkpoint, task, tokenizer, data)
    except ActforgeError:
        raise
    except Exception as error:
        needs_trust = any(word in str(error) for word in ("trust_remote_code", "safetensors"))
        hint = " Its own code and pickled weights are loaded only with `trust_code=True`." if needs_trust else ""
        raise InputError(f"Cannot load hf:{reference}. {summarize_exception(error)}{hint}") from error
    repo, base_repo = checkpoint.repo, checkpoint.base_repo
    source.commit, source.is_published = repo.commit, bool(repo.commit and base_repo.commit)
    if base_repo != repo and base_repo.commit:
        source.params["base_commit"] = base_repo.commit
    return source


@contextlib.contextmanager
def _suppress_library_logging(transformers: Any) -> Iterator[None]:
    settings, sentence_logger = transformers.logging, logging.getLogger("sentence_transformers")
    verbosity, has_progress_bars, level = (
        settings.get_verbosity(),
        settings.is_progress_bar_enabled(),
        sentence_logger.level,
    )
    settings.set_verbosity_error()
    settings.disable_progress_bar()
    sentence_logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        settings.set_verbosity(verbosity)
        sentence_logger.setLevel(level)
        if has_progress_bars:
            settings.enable_progress_bar()


def _open_source(
    transformers: Any, checkpoint: Checkpoint, requested_task: str | None, tokenizer: Tokenizer | None, data: Any
) -> ModuleSource:
    repo = checkpoint.repo
    name = f"hf:{repo if repo.commit else Path(repo.name).resolve().name}"
    task = requested_task or sentence.infer_task(repo)
    if task in sentence.TASKS:
        if tokenizer:
            raise InputError(f"{name} is a sentence-transformers model, which takes no other `tokenizer=`.")
        return sentence.open_sentence_model(name, checkpoint, task)
    config = checkpoint.load_config()
    task = _select_task(transformers, checkpoint, config, requested_task, data)
    model = checkpoint.load_model(_select_model_class(transformers, config, task), config, task, bool(requested_task))
    for submodule in model.modules():
        if hasattr(getattr(submodule, "config", None), "use_cache"):
            submodule.config.use_cache = False
    model = towers.create_tower(name, model, task) if task in towers.TASKS else model
    if model.main_input_name == "input_ids" or task in (*_GENERATING_TASKS, "ctc"):
        own_tokenizer = None if tokenizer else checkpoint.load_component(transformers.AutoTokenizer, VOCABULARY_FILES)
        tokenizer = tokenizer if own_tokenizer is None else Tokenizer(own_tokenizer)
    elif tokenizer:
        raise InputError(f"{name} reads and returns no text for the task {task}, so it takes no `tokenizer=`.")
    if model.main_input_name == "input_ids":
        if checkpoint.adapter and tokenizer and task == "text-classification":
            _set_missing_pad_id(model.config.get_text_config(), tokenizer.encode)
        source = open_text_model(name, model, tokenizer, task)
    else:
        source = _open_media_model(transformers, name, checkpoint, model.eval())
        source.params, source.is_generation_only = {"task": task}, task in _GENERATING_TASKS
        if source.is_generation_only:
            source.tokenizer = tokenizer
        elif tokenizer:
            _add_vocabulary(source, tokenizer.encode)
    if isinstance(model, towers.Tower):
        source.variant = task
        source.output_metadata = OutputMetadata(
            {model.output_name: "embedding"}, MASK if MASK in source.example else None
        )
    return source


def _select_task(transformers: Any, checkpoint: Checkpoint, config: Any, requested_task: str | None, data: Any) -> str:
    name, adapter = f"hf:{checkpoint.repo}", checkpoint.adapter
    task = requested_task or (adapter and adapter.task)
    task = task or _infer_task((adapter and adapter.architecture) or _get_architecture(config))
    if towers.has_two_towers(transformers, config):
        return towers.infer_tower_task(name, data) if task == _HEADLESS_TASK else task
    if task in towers.TASKS:
        raise InputError(
            f"{task} selects a tower of a model such as CLIP, and {name} has no text and image towers. Leave out "
            f"`task=`, or give `task={_HEADLESS_TASK!r}`."
        )
    if requested_task:
        return requested_task
    task = _select_modality(transformers, config, task)
    if task == _HEADLESS_TASK and config.is_encoder_decoder and not _is_encoder(config):
        raise InputError(
            f"{name} holds decoder weights, which the inferred task would drop. Give `task={_HEADLESS_TASK!r}` for "
            "the encoder alone, or `task='text2text-generation'`."
        )
    return task


def _set_missing_pad_id(config: Any, hf_tokenizer: Any) -> None:
    """A decoder's classifier finds each row's last token by this ID. Training sets it, and PEFT does not save it."""
    if getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = hf_tokenizer.eos_token_id if hf_tokenizer.pad_token is None else hf_tokenizer.pad_token_id


def _get_architecture(config: Any) -> str:
    return (config.architectures or ["Model"])[0]


def _is_encoder(config: Any) -> bool:
    return _get_architecture(config).endswith("EncoderModel")


def _is_vision_language_model(transformers: Any, config: Any) -> bool:
    """Whether the checkpoint is a decoder whose images are optional, so that it runs on text alone."""
    model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    if model_class is None or model_class.__name__ != _get_architecture(config):
        return False
    return model_class.main_input_name == "input_ids" and not config.is_encoder_decoder


def _select_model_class(transformers: Any, config: Any, task: str) -> Any:
    if task == "text-generation" and _is_vision_language_model(transformers, config):
        return transformers.AutoModelForImageTextToText
    if task == _HEADLESS_TASK and _get_architecture(config).endswith(_PROJECTION_SUFFIX):
        return getattr(transformers, _get_architecture(config))  # AutoModel would drop the projection.
    if task == _HEADLESS_TASK and (config.is_encoder_decoder or _is_encoder(config)):
        return transformers.AutoModelForTextEncoding
    return getattr(transformers, _TASKS[task][0])


def _infer_task(architecture: str) -> str:
    task = next((task for task, (_, suffixes) in _TASKS.items() if architecture.endswith(suffixes)), None)
    if task is None:
        raise InputError(f"Cannot infer the task of {architecture}. Give `task=`: {', '.join(_TASKS)}.")
    return task


def _select_modality(transformers: Any, config: Any, task: str) -> str:
    if _is_vision_language_model(transformers, config):
        return "text-generation"
    mappings = transformers.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING, transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
    return _AUDIO_TASKS.get(task, task) if any(type(config) in mapping for mapping in mappings) else task


def _open_media_model(transformers: Any, name: str, checkpoint: Checkpoint, model: Any) -> ModuleSource:
    if model.main_input_name == "pixel_values":
        processor = checkpoint.load_component(transformers.AutoImageProcessor, _PROCESSOR_FILES)
        return media.create_vision_source(name, model, processor)
    if model.main_input_name not in ("input_values", "input_features"):
        raise InputError(
            f"{name} reads {model.main_input_name}; hf: takes text, images and audio. Use FILE.py:FUNCTION."
        )
    if (extractor := checkpoint.load_component(transformers.AutoFeatureExtractor, _PROCESSOR_FILES)) is None:
        raise InputError(f"{name} has no {_PROCESSOR_FILES[0]}, so sampling_rate is unknown.")
    return media.create_audio_source(name, model, extractor)


def _add_vocabulary(source: ModuleSource, tokenizer: Any) -> None:
    """Add the vocabulary of a CTC model to its output metadata."""
    metadata, space = source.output_metadata, getattr(tokenizer, "word_delimiter_token_id", None)
    metadata.labels = [
        str(x) for x in tokenizer.convert_ids_to_tokens(list(range(source.example_output_shapes[0][-1])))
    ]
    metadata.details["logits"] = {"blank": tokenizer.pad_token_id or 0, "space": space}
