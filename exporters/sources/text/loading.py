"""Load a tokenizer that is given apart from its model."""

from __future__ import annotations

import copy
import dataclasses
import os
from pathlib import Path
from typing import Any

from ....runtime.errors import ActforgeError, InputError, import_extra, summarize_exception
from ....runtime.host.paths import TOKENIZER_FILE
from ...data.readers.text import DECODER_TOKENS, Tokenizer
from ..base import ModuleSource, Source
from ..hf.files import resolve_repository
from ..output_metadata import is_from_transformers

_CONFIG_FILE = "tokenizer_config.json"
VOCABULARY_FILES = (TOKENIZER_FILE, _CONFIG_FILE, "vocab.txt", "vocab.json", "spiece.model")


def load_tokenizer(value: Any, trust_code: bool) -> Tokenizer:
    """`value` is a file, a directory, `REPO[@REVISION]`, or an object of Transformers or `tokenizers`."""
    transformers, tokenizers = import_extra("transformers", "hf"), import_extra("tokenizers", "hf")
    if isinstance(value, str | os.PathLike):
        try:
            value = _read_tokenizer(transformers, tokenizers, os.fspath(value).removeprefix("hf:"), trust_code)
        except ActforgeError:
            raise
        except Exception as error:
            raise InputError(f"Cannot load the tokenizer {value}. {summarize_exception(error)}") from error
    if isinstance(value, transformers.ProcessorMixin):
        value = getattr(value, "tokenizer", value)
    if isinstance(value, transformers.PreTrainedTokenizerBase):
        return Tokenizer(copy.deepcopy(value), is_external=True)  # Each call changes its truncation settings.
    if not isinstance(value, tokenizers.Tokenizer | tokenizers.implementations.BaseTokenizer):
        raise InputError(
            "`tokenizer=` must be a path, a Hub name, or a tokenizer of Transformers or of the tokenizers package; got "
            f"{type(value).__name__}."
        )
    return _wrap_backend(transformers, tokenizers.Tokenizer.from_str(value.to_str()))


def attach_tokenizer(source: Source, tokenizer: Tokenizer) -> None:
    """Set `source.tokenizer`, with the settings that a Transformers model implies."""
    model: Any = source.adapter.wrapped if isinstance(source, ModuleSource) else None
    is_continuous, decoder_start = source.params.get("task") == "text-generation", 0
    if is_from_transformers(model):
        is_continuous |= model.can_generate() and not model.config.is_encoder_decoder
        decoder_start = getattr(model.config, "decoder_start_token_id", None) or 0
    if DECODER_TOKENS in source.example:
        source.params["decoder_start"] = decoder_start
    source.tokenizer = dataclasses.replace(tokenizer, continuous=is_continuous, decoder_start=decoder_start)


def _read_tokenizer(transformers: Any, tokenizers: Any, reference: str, trust_code: bool) -> Any:
    path = Path(reference).expanduser()
    if path.is_file() and path.name not in VOCABULARY_FILES:
        return tokenizers.Tokenizer.from_file(str(path))
    if not path.exists() and (path.name in VOCABULARY_FILES or path.suffix == ".json" or path.is_absolute()):
        raise InputError(f"The tokenizer {reference} does not exist.")
    repo = resolve_repository(str(path.parent) if path.is_file() else reference)
    if not repo.find_file(_CONFIG_FILE) and (file := repo.find_file(TOKENIZER_FILE)):
        return tokenizers.Tokenizer.from_file(str(file))
    if not any(map(repo.find_file, VOCABULARY_FILES)):
        raise InputError(f"{reference} holds no tokenizer: it has no {TOKENIZER_FILE} or {_CONFIG_FILE}.")
    return transformers.AutoTokenizer.from_pretrained(repo.name, trust_remote_code=trust_code, **repo.hub_options)


def _wrap_backend(transformers: Any, backend: Any) -> Tokenizer:
    """Unlike Transformers, the tokenizers package applies its saved truncation and padding to every text."""
    max_tokens, padded_length = (backend.truncation or {}).get("max_length"), (backend.padding or {}).get("length")
    tokenizer = Tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=backend), is_external=True)
    steps = tokenizer.get_steps().model_copy(update={"max_tokens": max_tokens})
    return dataclasses.replace(tokenizer, steps=steps, padded_length=padded_length)
