"""The directory that `PeftModel.save_pretrained` writes."""

from __future__ import annotations

import importlib
import importlib.util
import re
import warnings
from collections.abc import Collection
from typing import Any

from ....runtime.errors import InputError, summarize_exception
from ..hf.files import Repository
from .merging import find_unmergeable_method

CONFIG_FILE, _WEIGHTS_FILE, _PICKLE_FILE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
_TASKS = {
    "CAUSAL_LM": "text-generation",
    "SEQ_2_SEQ_LM": "text2text-generation",
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
    "QUESTION_ANS": "question-answering",
    "FEATURE_EXTRACTION": "feature-extraction",
}
_CLASSIFIER_WEIGHT = re.compile(r"(^|\.)(score|classifier|(classifier|classification_head)\.out_proj)\.weight$")
_ADAPTER_NAME = "default"
_WRAPPER_PATH = re.compile(rf"^base_model\.model\.|\.(base_layer|token_adapter|modules_to_save\.{_ADAPTER_NAME})(?=\.)")
"""What PEFT adds to the name of a base model's weight."""
_MERGE_ADVICE = "Merge it with `merge_and_unload()`, save the result with `save_pretrained`, and deploy that directory."


class SavedAdapter:
    """Construction refuses an adapter that cannot be applied."""

    def __init__(self, repo: Repository, trust_code: bool) -> None:
        self._origin = f"The PEFT adapter in hf:{repo}"
        if importlib.util.find_spec("peft") is None:
            raise InputError(
                f"{self._origin} is applied only if the peft package is installed. Install it. Or: {_MERGE_ADVICE}"
            )
        path = repo.find_file(_WEIGHTS_FILE) or (repo.find_file(_PICKLE_FILE) if trust_code else None)
        if path is None:
            raise InputError(
                f"{self._origin} has no {_WEIGHTS_FILE}. Pickled weights are loaded only with `trust_code=True`."
            )
        self._peft, self._directory = importlib.import_module("peft"), str(path.parent)
        self.config: Any = self._peft.PeftConfig.from_pretrained(self._directory)
        if method := find_unmergeable_method(self.config):
            raise InputError(
                f"{self._origin} uses {method}, which cannot be merged into its base model. Deploy its PeftModel from "
                "Python or FILE.py:FUNCTION, without `generate=`."
            )
        weights = self._peft.load_peft_weights(self._directory, device="cpu")
        self._shapes = {_WRAPPER_PATH.sub("", name): tensor.shape for name, tensor in weights.items()}

    @property
    def task(self) -> str | None:
        return _TASKS.get(self.config.task_type)

    @property
    def architecture(self) -> str | None:
        """The class that the adapter was trained on. PEFT saves it if there is no task."""
        return (self.config.auto_mapping or {}).get("base_model_class")

    def count_labels(self) -> int | None:
        """An adapter's config does not record the size of the head that it adds."""
        return next((shape[0] for name, shape in self._shapes.items() if _CLASSIFIER_WEIGHT.search(name)), None)

    def apply(self, model: Any, missing_keys: Collection[str]) -> set[str]:
        """Inject the adapter's layers into `model`. Return the keys that neither it nor the base model provides."""
        uninitialized_keys = {*missing_keys, *self._resize_embeddings(model)}
        try:
            with warnings.catch_warnings(action="ignore"):
                wrapper = self._peft.PeftModel.from_pretrained(model, self._directory, torch_device="cpu")
                # Only this method returns the missing and unused weights.
                key_mapping = getattr(model, "_checkpoint_conversion_mapping", None)
                report = wrapper.load_adapter(
                    self._directory, _ADAPTER_NAME, torch_device="cpu", key_mapping=key_mapping
                )
        except Exception as error:
            raise InputError(
                f"{self._origin} cannot be applied. {summarize_exception(error)} {_MERGE_ADVICE}"
            ) from error
        # PEFT saves a resized embedding of `modules_to_save` a second time, under a name that it cannot load.
        unused_keys = [key for key in report.unexpected_keys if not self._is_duplicate(key)]
        for problem, keys in (("lacks", report.missing_keys), ("has the unused weight", unused_keys)):
            if keys:
                raise InputError(f"{self._origin} {problem} {min(keys)}. {_MERGE_ADVICE}")
        tensors = {_WRAPPER_PATH.sub("", name): x for name, x in model.state_dict(keep_vars=True).items()}
        loaded_ids = {id(tensor) for name, tensor in tensors.items() if name in self._shapes}  # Tied weights too.
        return {key for key in uninitialized_keys if id(tensors.get(key)) not in loaded_ids}

    def _is_duplicate(self, key: str) -> bool:
        name = _WRAPPER_PATH.sub("", key)
        return ".modules_to_save." in name and name.replace(".modules_to_save.", ".") in self._shapes

    def _resize_embeddings(self, model: Any) -> list[str]:
        """Match the adapter's vocabulary, which grows if training adds tokens. Return the resized matrices' keys."""
        old_shapes = {name: x.shape for name, x in model.state_dict().items() if x.ndim == 2}
        old_count = getattr(model.config.get_text_config(), "vocab_size", None)
        new_counts = (
            shape[0]
            for name, shape in self._shapes.items()
            if name in old_shapes and old_shapes[name][0] == old_count != shape[0]
        )
        if (new_count := next(new_counts, None)) is None:
            return []
        model.resize_token_embeddings(new_count, mean_resizing=False)
        return [name for name, x in model.state_dict().items() if x.shape != old_shapes.get(name, x.shape)]


def find_saved_adapter(repo: Repository, trust_code: bool) -> SavedAdapter | None:
    if repo.find_file(CONFIG_FILE):
        return SavedAdapter(repo, trust_code)
    if repo.commit is None and (repo.find_file(_WEIGHTS_FILE) or repo.find_file(_PICKLE_FILE)):
        raise InputError(f"The PEFT adapter in hf:{repo} has no {CONFIG_FILE}, so its weights would be ignored.")
    return None
