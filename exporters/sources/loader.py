"""Create a Source from the user's SOURCE argument or module."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from ...graphs import catalog
from ...runtime.bundle.manifest import Manifest
from ...runtime.errors import ActforgeError, InputError, import_extra
from ..generation.source import GenerativeSource
from ..patching import patch_attribute
from ..recording.recorder import Recording
from ..recording.source import RecordedSource
from .base import ModuleSource, Source
from .catalog_entry import CatalogSource
from .hf.loader import open_hf
from .onnx_file import OnnxSource
from .program import ProgramSource
from .script import open_script
from .text.binding import bind_tokenizer
from .text.input_fields import create_text_example
from .text.loading import attach_tokenizer, load_tokenizer
from .timm_model import open_timm
from .yolo.loader import is_yolo_source, open_yolo

_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")


def open_source(
    source: Any,
    example: Any,
    hidden: int | None,
    params: Mapping[str, Any],
    task: str | None,
    trust_code: bool,
    tokenizer: Any = None,
    data: Any = None,
) -> Source:
    """`tokenizer` and `data` are the values of those options."""
    text = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    is_entry = text is not None and catalog.is_entry_name(text)
    is_yolo = not is_entry and is_yolo_source(source, example)
    if (hidden is not None or (params and not is_yolo)) and not is_entry:
        raise InputError("`hidden=` and `intermediate=` apply to catalog entries only, and `params=` also to YOLO.")
    if task is not None and not (text or "").startswith("hf:"):
        raise InputError("`task=` applies to hf: sources only.")
    tokenizer = None if tokenizer is None else load_tokenizer(tokenizer, trust_code)
    if tokenizer and example is None and isinstance(source, nn.Module):
        example = create_text_example(source, tokenizer)
    if not is_yolo and (text is None) == (example is None):
        raise InputError("A module needs example inputs or a recording, and a source that is named takes no example.")
    if text and text.startswith("hf:"):
        return open_hf(text.removeprefix("hf:"), task, trust_code, tokenizer, data)
    if is_yolo:
        opened_source = open_yolo(source, example, params, trust_code)
    else:
        opened_source = _open_model(source, text, example, hidden, params, trust_code)
    if tokenizer:
        attach_tokenizer(opened_source, tokenizer)
    return opened_source


def _open_model(
    source: Any, text: str | None, example: Any, hidden: int | None, params: Mapping[str, Any], trust_code: bool
) -> Source:
    if isinstance(example, Recording):
        return RecordedSource(source, example)
    if text is None:
        return ModuleSource(type(source).__name__, source, example)
    if catalog.is_entry_name(text):
        return CatalogSource(catalog.get_entry(text), hidden, params)
    if text.startswith("timm:"):
        return open_timm(text.removeprefix("timm:"))
    if text.lower().endswith(".onnx"):
        return OnnxSource(Path(text))
    if text.lower().endswith(".pt2"):
        return ProgramSource(Path(text), trust_code)
    if ".py:" in text:
        return open_script(text)
    if text.lower().endswith(_CHECKPOINT_SUFFIXES):
        raise InputError(_format_checkpoint_hint(text) if Path(text).exists() else f"{text} does not exist.")
    raise InputError(
        f"Cannot read the source {text!r}. Give a catalog name, FILE.py:FUNCTION, timm:NAME, hf:REPO, "
        "FILE.pt2, FILE.onnx or a YOLO checkpoint."
    )


def select_example(source: Any, example: Any, data: Any) -> Any:
    """A recording in `data` is also the example of a module that has none."""
    is_module = not isinstance(source, str | os.PathLike | None)
    return data if example is None and is_module and isinstance(data, Recording) else example


def _format_checkpoint_hint(file: str) -> str:
    is_safetensors = file.lower().endswith(".safetensors")
    load_expression = (
        f"safetensors.torch.load_file({file!r})" if is_safetensors else f'torch.load({file!r}, map_location="cpu")'
    )
    return (
        f"{file} holds weights, and not the code that uses them. Save these lines as net.py, with your own class and "
        "an example input, and give net.py:make as the source:\n\n"
        f"    import {'safetensors.torch, ' * is_safetensors}torch\n"
        "    from my_project import MyModel\n\n"
        "    def make():\n"
        "        model = MyModel()\n"
        f"        model.load_state_dict({load_expression})\n"
        "        return model, torch.randn(1, 3, 224, 224)\n\n"
        "If its directory has a Transformers config.json, give hf:FOLDER instead."
    )


def open_bundle_source(manifest: Manifest, user_source: Any, example: Any) -> Source:
    """Open a bundle's model: `user_source`, or by default the source that `manifest` names."""
    params = dict(manifest.params)
    if user_source in (None, manifest.source) and manifest.source in catalog.CATALOG and "hidden" in params:
        return open_source(manifest.source, None, params.pop("hidden"), params, None, False)
    task = params.get("task") if user_source is None or str(user_source).startswith("hf:") else None
    if user_source is None:
        source = _open_cached_source(manifest)
    elif manifest.commit and user_source == manifest.source:
        source = _open_recorded_commit(manifest)
    else:
        yolo_params = params if is_yolo_source(user_source, example) else {}
        source = open_source(user_source, example, None, yolo_params, task, False)
    if manifest.generation:
        source = GenerativeSource(source, manifest.generation.context)
    if isinstance(source, ModuleSource) and list(source.example) != [spec.name for spec in manifest.case_inputs]:
        raise InputError(f"The source's inputs are {list(source.example)}, unlike the bundle's.")
    source.select_outputs(manifest.postprocess or [spec.name for spec in manifest.outputs])
    if source.tokenizer and not manifest.generation:
        bind_tokenizer(source)
    return source


def _open_recorded_commit(manifest: Manifest) -> Source:
    reference = "@".join(filter(None, (manifest.source.removeprefix("hf:"), manifest.commit)))
    return open_hf(reference, manifest.params.get("task"), False, base_commit=manifest.params.get("base_commit"))


def _open_cached_source(manifest: Manifest) -> Source:
    """Open a hub model from the local cache. A manifest must not trigger code execution or a download."""
    name = manifest.source
    # Without an owner or a commit, the name is that of a local directory.
    if not re.fullmatch(r"hf:([\w.-]+/)?[\w.-]+" if manifest.commit else r"timm:[\w.-]+|hf:[\w.-]+/[\w.-]+", name):
        raise InputError("Give the model with `source=`.")
    try:
        with patch_attribute(import_extra("huggingface_hub.constants", "hf"), "HF_HUB_OFFLINE", True):
            kind, _, rest = name.partition(":")
            return open_timm(rest, download=False) if kind == "timm" else _open_recorded_commit(manifest)
    except ActforgeError as error:
        raise InputError(f"{name} is not on this machine. To download it, give it with `source=`.") from error
