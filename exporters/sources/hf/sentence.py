"""A SentenceTransformer or CrossEncoder checkpoint, loaded by sentence-transformers itself."""

from __future__ import annotations

import contextlib
import copy
import importlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ....runtime.bundle.preprocessing import TextPreprocessing
from ....runtime.errors import InputError, import_extra
from ....runtime.media.prompts import MASK, TokenRow, resolve_prompt
from ....runtime.shapes import DEFAULT_BATCH, DEFAULT_SEQUENCE, DEFAULT_SHAPES, InputSpec, ShapeOption, resolve_profile
from ...data.readers.text import TextItem, Tokenizer
from ...patching import patch_attribute
from ..base import ModuleSource
from ..output_metadata import OutputMetadata
from .chat_formats import describe_chat_formats
from .checkpoints import Checkpoint
from .files import Repository
from .sentence_modules import SentenceModel, get_pooling_class
from .text import create_example

_EMBEDDING_TASK, _RANKING_TASK = "sentence-similarity", "text-ranking"
TASKS = {_EMBEDDING_TASK: "SentenceTransformer", _RANKING_TASK: "CrossEncoder"}
"""The library's class for each task, which is also its `model_type`."""
_MODULES, _SETTINGS = "modules.json", "config_sentence_transformers.json"
_TEXT_SETTINGS = {"max_length", "truncation", "padding", "pad_to_multiple_of"}
"""The tokenizer keywords that a checkpoint may save. The comparison of final results shows if padding matters."""
_NO_LIMIT = 1 << 30
"""A tokenizer without a limit reports 1e30."""
_MAX_ATTENTION_SCORES = 1 << 27
"""512 MB in FP32 for one layer at the max shape: about what BERT has at 32 rows of 512 tokens."""
_MIN_ROWS = 2
"""Fewer would make the batch axis static."""


class SentenceSource(ModuleSource):
    def __init__(self, name: str, library_model: Any, task: str) -> None:
        self._library_model, self._is_ranker = library_model, task == _RANKING_TASK
        first_module, steps = library_model[0], _describe_steps(library_model, self._is_ranker)
        features = library_model.preprocess([("a", "b") if self._is_ranker else "a"])
        constants = {key: value for key, value in features.items() if not isinstance(value, torch.Tensor)}
        output_name, meaning = "sentence_embedding", "embedding"
        if self._is_ranker:
            is_raw = isinstance(library_model.activation_fn, torch.nn.Identity)
            output_name, meaning = "logits" if is_raw else "scores", "classes"
        module = SentenceModel(library_model, constants, output_name, steps.pools_prompt)
        example = create_example(first_module.model, first_module.tokenizer)
        super().__init__(name, module.eval(), example, borrowed=False)
        self.tokenizer = Tokenizer(first_module.tokenizer, steps=steps)
        self.params, self.max_sequence_length = {"task": task}, steps.max_tokens
        label_count = library_model.num_labels if self._is_ranker else 0
        names = module.config.id2label
        labels = [str(names[index]) for index in range(label_count)] if len(names) == label_count else []
        self.output_metadata = OutputMetadata({output_name: meaning}, MASK, labels)

    def create_profile(self, shapes: Sequence[ShapeOption]) -> list[InputSpec]:
        """Default to the library's maximum sequence length, with fewer rows, if within `_MAX_ATTENTION_SCORES`."""
        config = self._library_model[0].config.get_text_config()
        length = super().create_profile(DEFAULT_SHAPES)[0].max[1]
        if not hasattr(config, "max_position_embeddings"):
            length = self.max_sequence_length or length
        if length > DEFAULT_SEQUENCE[2]:
            max_rows = _MAX_ATTENTION_SCORES // (getattr(config, "num_attention_heads", 1) * length**2)
            if max_rows >= _MIN_ROWS:
                batch = tuple(min(rows, max_rows) for rows in DEFAULT_BATCH)
                return self._resolve_profile(batch, length, shapes)
        return self._resolve_profile(DEFAULT_BATCH, min(length, DEFAULT_SEQUENCE[2]), shapes)

    def _resolve_profile(self, batch: Any, length: int, shapes: Sequence[ShapeOption]) -> list[InputSpec]:
        axes = [batch, (1, min(DEFAULT_SEQUENCE[1], length), length)]
        return resolve_profile(
            [InputSpec.from_axes(name, x.dtype.name, axes) for name, x in self.example.items()], shapes
        )

    def tokenize_with_library(self, item: TextItem, max_tokens: int | None = None, **options: str) -> TokenRow:
        steps = self.get_tokenizer().get_steps()
        overrides = {}
        if max_tokens and max_tokens < (steps.max_tokens or _NO_LIMIT):
            settings = {"max_length": max_tokens, "truncation": True}
            overrides = {"processing_kwargs": {"text": settings, "common": settings}}
        features = self._library_model.preprocess([item], prompt=resolve_prompt(steps, **options), **overrides)
        is_token = features[MASK][0] != 0
        return {name: features[name][0][is_token].tolist() for name in self.example}

    def run_library(self, item: TextItem, **options: str) -> list[np.ndarray]:
        run = self._library_model.predict if self._is_ranker else self._library_model.encode
        return [np.atleast_1d(run([item], show_progress_bar=False, **options)[0])]


def infer_task(repo: Repository) -> str | None:
    """None if sentence-transformers did not save this checkpoint."""
    has_modules, config = repo.find_file(_MODULES) is not None, repo.read_json("config.json")
    if has_modules and (model_type := repo.read_json(_SETTINGS).get("model_type")):
        if model_type not in TASKS.values():
            raise InputError(
                f"hf:{repo} is a sentence-transformers {model_type}, which is not supported. Use FILE.py:FUNCTION, or "
                "give `task=` for its Transformers model alone."
            )
        return next(task for task, class_name in TASKS.items() if class_name == model_type)
    if (config.get("architectures") or [""])[0].endswith("ForSequenceClassification"):
        return _RANKING_TASK if _get_saved_activation(config) else None
    return _EMBEDDING_TASK if has_modules else None


def open_sentence_model(name: str, root_checkpoint: Checkpoint, task: str) -> SentenceSource:
    """An adapter that PEFT saved has no modules, so it gets those of its base model."""
    repo, trust_code = root_checkpoint.find_repo_with([_MODULES]) or root_checkpoint.repo, root_checkpoint.trust_code
    entries = repo.read_json(_MODULES) or []
    if entries and repo.read_json(_SETTINGS).get("model_type", TASKS[_EMBEDDING_TASK]) != TASKS[task]:
        if task == _EMBEDDING_TASK:
            raise InputError(
                f"hf:{repo} has another model_type than {TASKS[task]}, so {task} would ignore its modules."
            )
        entries = []
    if task == _EMBEDDING_TASK and not entries:
        raise InputError(f"{repo} has no {_MODULES}, so it is not a sentence-transformers model.")
    _check_modules(repo, entries, trust_code)
    checkpoint = root_checkpoint.open_subfolder(entries[0]["path"] if entries and repo == root_checkpoint.repo else "")
    checkpoint.load_config()  # This refuses a quantized checkpoint.
    library_class = getattr(import_extra("sentence_transformers", "hf"), TASKS[task])
    with _load_base_model_only(checkpoint) if checkpoint.adapter else contextlib.nullcontext():
        library_model = library_class(
            repo.name,
            revision=repo.commit,
            device="cpu",
            trust_remote_code=trust_code,
            local_files_only=not (repo.commit or checkpoint.base_repo.commit),
            use_kernels=False,
            model_kwargs=checkpoint.model_options,
        ).eval()
    model = library_model[0].model
    config = copy.deepcopy(model.config)
    checkpoint.apply_adapter_labels(config)
    # The library does not report missing or unused weights, so they are loaded once more.
    checked = checkpoint.load_model(type(model), config, task, False, replaces_head=True)
    if checkpoint.adapter:
        library_model[0].model = checked
    elif getattr(model, "pooler", None) is not None and checked.pooler is None:
        model.pooler = None
    del checked
    return SentenceSource(name, library_model, task)


@contextlib.contextmanager
def _load_base_model_only(checkpoint: Checkpoint) -> Iterator[None]:
    """The library would ignore the revisions of an adapter and of its base model, and load DoRA only in part."""
    module_class = importlib.import_module("sentence_transformers.base.modules").Transformer
    load_config, load_model = module_class._load_config, module_class._load_model
    with checkpoint.open_base_repo() as base_repo:

        def load_base_config(module: Any, _: str, backend: str, options: dict[str, Any]) -> Any:
            return load_config(module, base_repo.name, backend, options | base_repo.hub_options)

        def load_base_model(module: Any, _: str, *args: Any, **options: Any) -> Any:
            options |= base_repo.hub_options | {"ignore_mismatched_sizes": True}
            return load_model(module, base_repo.name, *args, **options)

        with (
            patch_attribute(module_class, "_load_config", load_base_config),
            patch_attribute(module_class, "_load_model", load_base_model),
        ):
            yield


def _get_saved_activation(config: dict[str, Any]) -> str | None:
    """Read the activation from the config keys that CrossEncoder used before it had modules."""
    return (config.get("sentence_transformers") or {}).get("activation_fn") or config.get(
        "sbert_ce_default_activation_function"
    )


def _check_modules(repo: Repository, entries: Sequence[dict[str, Any]], trust_code: bool) -> None:
    if entries and (first_type := entries[0]["type"].rpartition(".")[2]) != "Transformer":
        raise InputError(f"The sentence-transformers input module {first_type} is not supported. Use FILE.py:FUNCTION.")
    if trust_code:
        return
    activations = [
        repo.read_json(_SETTINGS).get("activation_fn"),
        _get_saved_activation(repo.read_json("config.json")),
    ]
    for entry in entries[1:]:
        path = entry["path"]
        if entry["type"].endswith(".Normalize"):  # It has no weights, and often no directory.
            continue
        if not repo.find_file(f"./{path}/model.safetensors") and repo.find_file(f"./{path}/pytorch_model.bin"):
            raise InputError(f"The module {path} of hf:{repo} has pickled weights, which need `trust_code=True`.")
        activations.append(repo.read_json(f"./{path}/config.json").get("activation_function"))
    for activation in filter(None, activations):
        if not activation.startswith("torch.nn."):  # The library would substitute its default activation.
            raise InputError(f"hf:{repo} has the activation function {activation}, which needs `trust_code=True`.")


def _describe_steps(library_model: Any, reads_pairs: bool) -> TextPreprocessing:
    first_module, tokenizer = library_model[0], library_model[0].tokenizer
    uses_chat = "message" in first_module.modality_config
    if tokenizer is None or not (uses_chat or "text" in first_module.modality_config):
        raise InputError("Only sentence-transformers models that read text are supported. Use FILE.py:FUNCTION.")
    settings = first_module.processing_kwargs.get("text", {}) | first_module.processing_kwargs.get("common", {})
    truncation = settings.get("truncation", True)
    unknown_names = sorted(settings.keys() - _TEXT_SETTINGS)
    if unknown_names or truncation not in (True, False, "longest_first", "do_not_truncate"):
        name = (unknown_names or ["truncation"])[0]
        raise InputError(
            f"The sentence-transformers setting processing_kwargs {name}={settings[name]!r} is not supported."
        )
    max_tokens = settings.get("max_length") or first_module.max_seq_length
    truncates = truncation in (True, "longest_first") and max_tokens < _NO_LIMIT
    chat_formats = describe_chat_formats(first_module) if uses_chat else []
    if uses_chat and not chat_formats:
        raise InputError("The model's chat template accepts neither a text nor a pair of texts.")
    poolings = [module for module in library_model.children() if isinstance(module, get_pooling_class())]
    pools_prompt = uses_chat or all(module.include_prompt for module in poolings)
    if not pools_prompt and any(type(module) is not get_pooling_class() for module in poolings):
        raise InputError("include_prompt=False is not supported in a subclass of Pooling.")
    settings = {
        "max_tokens": max_tokens if truncates else None,
        "reads_pairs": reads_pairs,
        "prompts": dict(library_model.prompts),
        "default_prompt_name": library_model.default_prompt_name,
        "pools_prompt": pools_prompt,
        "special_ids": [] if pools_prompt else sorted(tokenizer.all_special_ids),
        "chat_formats": chat_formats,
    }
    return Tokenizer(tokenizer).get_steps().model_copy(update=settings)
