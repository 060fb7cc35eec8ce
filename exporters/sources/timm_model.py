"""`timm:NAME`: a pretrained timm model, with its own preprocessing."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ...runtime.errors import InputError, UnavailableError, create_unknown_name_error, import_extra, summarize_exception
from .base import ModuleSource
from .output_metadata import OutputMetadata


def open_timm(name: str, download: bool = True) -> ModuleSource:
    timm = import_extra("timm", "timm")
    name = name.removeprefix("timm/")
    if not name.startswith(("hf_hub:", "hf-hub:", "local-dir:")):
        if not timm.is_model(name):
            raise create_unknown_name_error("timm model", name, timm.list_pretrained())
        if "." in name and name not in timm.list_pretrained():
            raise create_unknown_name_error("timm weights", name, timm.list_pretrained(name.partition(".")[0] + "*"))
    if not download and not getattr(timm.models.get_pretrained_cfg(name), "hf_hub_id", None):
        raise InputError(f"timm:{name} is not on this machine.")  # timm would download it from a non-hub URL.
    try:
        model = timm.create_model(name, pretrained=True, exportable=True).eval()
    except RuntimeError as error:
        raise InputError(f"Cannot load timm:{name}. {summarize_exception(error)}") from error
    except Exception as error:
        raise UnavailableError(f"Cannot fetch the weights of timm:{name}. {summarize_exception(error)}") from error
    config = timm.data.resolve_model_data_config(model)
    if _count_input_channels(model) == 1:  # Its saved config may still be that of the RGB model.
        # timm's own loader averages the statistics too.
        statistics = {name: (float(np.mean(config[name])),) for name in ("mean", "std")}
        config |= statistics | {"input_size": (1, *config["input_size"][1:])}
    example = torch.randn(1, *config["input_size"], generator=torch.Generator().manual_seed(0))
    source = ModuleSource(f"timm:{name}", model, example, borrowed=False)
    source.preprocess = timm.data.create_transform(**config)
    source.is_published = not name.startswith("local-dir:")
    class_count = getattr(model, "num_classes", 0)
    source.output_metadata = OutputMetadata(
        {"output": "classes" if class_count else "embedding"}, labels=_get_labels(timm, model)
    )
    return source


def _count_input_channels(model: Any) -> int | None:
    convolutions = (module for module in model.modules() if isinstance(module, torch.nn.Conv2d))
    return getattr(model, "in_chans", None) or next((module.in_channels for module in convolutions), None)


def _get_labels(timm: Any, model: Any) -> list[str]:
    """Return the model's class names. ImageNet names start with the WordNet ID, which names its directories."""
    if names := model.pretrained_cfg.get("label_names"):
        return [str(name) for name in (names.values() if isinstance(names, dict) else names)]
    if (subset := timm.data.infer_imagenet_subset(model)) is None:
        return []
    info = timm.data.ImageNetInfo(subset)
    return [f"{name} {info.label_name_to_description(name)}" for name in info.label_names()]
