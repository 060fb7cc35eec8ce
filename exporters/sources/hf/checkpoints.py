"""Load a Transformers checkpoint with all of its weights, and with its PEFT adapter if it has one."""

from __future__ import annotations

import contextlib
import importlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ....runtime.errors import InputError, summarize_exception
from ..adapters.saved_adapter import CONFIG_FILE, find_saved_adapter
from .files import Repository, resolve_repository
from .weights import check_missing_weights, check_unused_weights

_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class Checkpoint:
    def __init__(self, repo: Repository, trust_code: bool, base_commit: str | None = None) -> None:
        """`base_commit` overrides the revision that an adapter names for its base model."""
        self.repo = self.base_repo = repo
        self.trust_code, self.adapter, self._base_commit = trust_code, find_saved_adapter(repo, trust_code), base_commit
        # Transformers uses the weights beside an adapter only in a local directory.
        if self.adapter and (repo.commit or not any(map(repo.find_file, _WEIGHT_FILES))):
            if not (base_name := self.adapter.config.base_model_name_or_path):
                raise InputError(f"The adapter in hf:{repo} has no base_model_name_or_path.")
            with self._translate_base_errors(base_name):
                self.base_repo = resolve_repository(base_name, base_commit or self.adapter.config.revision)

    def open_subfolder(self, subfolder: str) -> Checkpoint:
        return (
            Checkpoint(self.repo.with_subfolder(subfolder), self.trust_code, self._base_commit) if subfolder else self
        )

    @property
    def model_options(self) -> dict[str, Any]:
        """Keywords of `from_pretrained`."""
        use_safetensors = None if self.trust_code else True
        return {"dtype": torch.float32, "attn_implementation": "eager", "use_safetensors": use_safetensors}

    def find_repo_with(self, file_names: Sequence[str]) -> Repository | None:
        """The checkpoint, or else its adapter's base model, if it has one of `file_names`."""
        repos = dict.fromkeys([self.repo, self.base_repo])
        return next((repo for repo in repos if any(map(repo.find_file, file_names))), None)

    def load_component(self, auto_class: Any, file_names: Sequence[str]) -> Any:
        """Load a tokenizer or a processor, or return None if there is none of `file_names`."""
        repo = self.find_repo_with(file_names)
        return None if repo is None else self._load_pretrained(auto_class, repo)

    def load_config(self) -> Any:
        with self._translate_base_errors(self.base_repo.name) if self.adapter else contextlib.nullcontext():
            config = self._load_pretrained(importlib.import_module("transformers").AutoConfig, self.base_repo)
        for part in (config, config.get_text_config()):
            if getattr(part, "quantization_config", None):
                raise InputError(
                    f"hf:{self.base_repo} is already quantized: its config.json has a quantization_config. Deploy the "
                    "float checkpoint that it was made from."
                )
        self.apply_adapter_labels(config)
        return config

    def apply_adapter_labels(self, config: Any) -> None:
        """Size the head as the adapter's. Its class names are known only if a config.json was saved beside it."""
        if self.adapter and (label_count := self.adapter.count_labels()):
            config.num_labels, saved_config = label_count, self.repo.read_json("config.json")
            if len(labels := saved_config.get("id2label", ())) == label_count:
                config.id2label = {int(index): name for index, name in labels.items()}
                config.problem_type = saved_config.get("problem_type")

    def load_model(
        self, model_class: Any, config: Any, task: str, is_task_explicit: bool, replaces_head: bool = False
    ) -> Any:
        """Refuse missing and unused weights. `replaces_head` allows the saved class's own head to be unused."""
        with self.open_base_repo() as base_repo:
            model, report = self._load_pretrained(
                model_class,
                base_repo,
                config=config,
                output_loading_info=True,
                ignore_mismatched_sizes=self.adapter is not None,  # It may replace a head of another size.
                **self.model_options,
            )
        replaces_head = replaces_head or is_task_explicit
        replaces_head |= bool(self.adapter and (self.adapter.task or self.adapter.architecture))
        check_unused_weights(self.repo.name, model, report["unexpected_keys"], replaces_head, is_task_explicit)
        missing_keys = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        if self.adapter:
            model.name_or_path = self.base_repo.name  # A temporary directory's name would change the model's hash.
            missing_keys = self.adapter.apply(model, missing_keys)
        check_missing_weights(self.repo.name, model, missing_keys, task)
        return model

    @contextlib.contextmanager
    def open_base_repo(self) -> Iterator[Repository]:
        """Hide an adapter beside the weights: Transformers would apply it, and not report missing or unused weights."""
        if not self.adapter or self.base_repo != self.repo:
            yield self.base_repo
            return
        with tempfile.TemporaryDirectory() as directory:
            for path in Path(self.repo.name).resolve().iterdir():
                if path.name != CONFIG_FILE:
                    Path(directory, path.name).symlink_to(path)
            yield Repository(directory)

    def _load_pretrained(self, auto_class: Any, repo: Repository, **options: Any) -> Any:
        return auto_class.from_pretrained(repo.name, trust_remote_code=self.trust_code, **repo.hub_options, **options)

    @contextlib.contextmanager
    def _translate_base_errors(self, base_name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise InputError(
                f"Cannot load {base_name}, the base model of the adapter in hf:{self.repo}. "
                f"{summarize_exception(error)}"
            ) from error
