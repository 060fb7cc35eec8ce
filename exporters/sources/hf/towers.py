"""A model with a text tower and an image tower, such as CLIP or SigLIP. Each tower is deployed on its own."""

from __future__ import annotations

import inspect
import os
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor, nn

from ....runtime.errors import InputError
from ...data.readers.records import JSON_LINES_SUFFIXES, TABLE_SUFFIXES

TASKS = TEXT_TASK, IMAGE_TASK = "text-embedding", "image-embedding"
_TEXT_SUFFIXES = (".txt", ".parquet", *TABLE_SUFFIXES, *JSON_LINES_SUFFIXES)


class Tower(nn.Module):
    main_input_name: str
    output_name: str

    def __init__(self, model: Any, config: Any, unused_tower: str) -> None:
        super().__init__()
        model._modules.pop(unused_tower, None)
        # Sharing the children keeps each layer's path, and registering `model` would lengthen it.
        self._modules, self.config = model._modules, config
        self._get_text_features, self._get_image_features = model.get_text_features, model.get_image_features


class TextTower(Tower):
    main_input_name, output_name = "input_ids", "text_embeds"

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> dict[str, Tensor]:
        features = self._get_text_features(input_ids=input_ids, attention_mask=attention_mask)
        return {self.output_name: features.pooler_output}


class ImageTower(Tower):
    main_input_name, output_name = "pixel_values", "image_embeds"

    def forward(self, pixel_values: Tensor) -> dict[str, Tensor]:
        return {self.output_name: self._get_image_features(pixel_values=pixel_values).pooler_output}


def has_two_towers(transformers: Any, config: Any) -> bool:
    model_class = transformers.MODEL_MAPPING.get(type(config), None)
    has_methods = hasattr(model_class, "get_text_features") and hasattr(model_class, "get_image_features")
    return has_methods and hasattr(config, "text_config") and hasattr(config, "vision_config")


def infer_tower_task(name: str, data: Any) -> str:
    """Select the tower that reads the user's `data`, if that is a path or a list of texts or images."""
    first_item = data[0] if isinstance(data, list | tuple) and data else None
    path = Path(data) if isinstance(data, str | os.PathLike) else None
    if isinstance(first_item, str) or (path and path.suffix.lower() in _TEXT_SUFFIXES):
        return TEXT_TASK
    if isinstance(first_item, Image.Image) or (path and path.is_dir()):
        return IMAGE_TASK
    raise InputError(
        f"{name} has a text tower and an image tower, and each is its own bundle. Give `task={TEXT_TASK!r}` or "
        f"`task={IMAGE_TASK!r}`."
    )


def create_tower(name: str, model: Any, task: str) -> Tower:
    if task == TEXT_TASK:
        return TextTower(model, model.config.text_config, "vision_model")
    if "spatial_shapes" in inspect.signature(model.get_image_features).parameters:
        raise InputError(
            f"The image tower of {name} takes patches with their spatial_shapes (NaFlex), not one image tensor. "
            "Deploy a checkpoint with a fixed resolution."
        )
    return ImageTower(model, model.config.vision_config, "text_model")
