"""Open a `YOLO` object, its inner `DetectionModel`, or a checkpoint of one."""

from __future__ import annotations

import ast
import contextlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ....runtime.errors import InputError, create_unknown_name_error, summarize_exception
from ...capture.adapter import iter_named_tensors
from ...recording.recorder import Recording
from .library import use_ultralytics
from .predictor import YoloPredictor
from .source import YoloSource

_PARAMETER_NAMES = ("imgsz", "rect", "conf", "iou", "max_det", "classes", "agnostic_nms", "nms")
"""The arguments of `predict` that a bundle reproduces."""
_INHERITED_OVERRIDES = {*_PARAMETER_NAMES} - {"conf", "rect"}
"""`predict` ignores these two in `model.overrides`."""
_UNSUPPORTED_OVERRIDES = ("augment", "tile")
_FACADE_CLASS, _NETWORK_CLASS = "ultralytics.engine.model.Model", "ultralytics.nn.tasks.BaseModel"
_HEAD_METHODS = ("forward", "_inference")
"""Each head other than a plain detector's overrides one of these."""


def is_yolo_source(source: Any, example: Any) -> bool:
    """With an `example`, the network of a task other than detection is an ordinary module. So is a recorded one."""
    if isinstance(source, str | os.PathLike):
        return _is_yolo_checkpoint(Path(source))
    if _inherits_from(source, _NETWORK_CLASS):
        return example is None or (not isinstance(example, Recording) and _is_detector(source))
    return _inherits_from(source, _FACADE_CLASS)


def open_yolo(
    source: Any, example: Any, params: Mapping[str, Any] | None = None, trust_code: bool = False, name: str = ""
) -> YoloSource:
    """`example` supplies only the image size."""
    params = params or {}
    if unknown_names := [key for key in params if key not in _PARAMETER_NAMES]:
        raise create_unknown_name_error("YOLO parameter", unknown_names[0], _PARAMETER_NAMES)
    arguments = _get_example_arguments(example) | {key: _parse_value(key, value) for key, value in params.items()}
    is_file = isinstance(source, str | os.PathLike)
    name = name or (Path(source).name if is_file else type(source).__name__)
    model = _load_checkpoint(Path(source), trust_code) if is_file else source
    is_facade = _inherits_from(model, _FACADE_CLASS)
    network = model.model if is_facade else model
    if not _is_detector(network):
        raise InputError(_describe_unsupported_model(name, network))
    defaults = _get_facade_arguments(name, model) if is_facade else _get_network_arguments(network)
    yolo_source = YoloSource(name, YoloPredictor(network, defaults | arguments))
    yolo_source.params = arguments
    return yolo_source


def _inherits_from(instance: Any, class_name: str) -> bool:
    return any(f"{base.__module__}.{base.__name__}" == class_name for base in type(instance).__mro__)


def _is_detector(network: Any) -> bool:
    if not _inherits_from(network, _NETWORK_CLASS):
        return False
    with use_ultralytics() as ultralytics:
        head_class, detect_class = type(network.model[-1]), ultralytics.nn.modules.Detect
    return all(getattr(head_class, name, None) is getattr(detect_class, name, False) for name in _HEAD_METHODS)


def _describe_unsupported_model(name: str, network: Any) -> str:
    if not _inherits_from(network, _NETWORK_CLASS):
        return f"{name} holds {type(network).__name__}, and not a YOLO network. Load it from its .pt checkpoint."
    return (
        f"{name} ends in {type(network.model[-1]).__name__}, and actforge reproduces `predict` only for the Detect "
        "head of a box detector. To deploy its network with plain tensors as outputs, pass the inner module "
        "`model.model` with an example input."
    )


def _is_yolo_checkpoint(path: Path) -> bool:
    """Read the names of the pickled classes, which runs no code."""
    with contextlib.suppress(Exception):  # The file is missing, or is not one that `torch.save` wrote.
        return any(x.startswith("ultralytics.") for x in torch.serialization.get_unsafe_globals_in_checkpoint(path))
    return False


def _load_checkpoint(path: Path, trust_code: bool) -> Any:
    if not trust_code:
        raise InputError(
            f"{path} is an Ultralytics checkpoint, a pickle that runs code when it is loaded. Pass `trust_code=True` "
            "if you trust it."
        )
    with use_ultralytics() as ultralytics, tempfile.TemporaryDirectory() as directory:
        # Ultralytics requires the suffix .pt, and replaces some file names with those of models that it downloads.
        (link := Path(directory, "checkpoint.pt")).symlink_to(path.resolve())
        try:
            return ultralytics.YOLO(link)
        except Exception as error:
            raise InputError(f"Ultralytics cannot load {path}. {summarize_exception(error)}") from error


def _get_facade_arguments(name: str, model: Any) -> dict[str, Any]:
    if unsupported := [key for key in _UNSUPPORTED_OVERRIDES if model.overrides.get(key)]:
        raise InputError(f"A bundle cannot reproduce `overrides[{unsupported[0]!r}]` of {name}. Remove that entry.")
    predictor_class = type(model.predictor) if model.predictor else model.task_map[model.task]["predictor"]
    if not all(code.__module__.startswith("ultralytics.") for code in (type(model).predict, predictor_class)):
        raise InputError(
            f"{name} has a custom `predict` or predictor, which a bundle cannot reproduce. To deploy it with "
            "Ultralytics' own, pass `model.model`."
        )
    reused = {"nms": model.predictor.args.nms} if model.predictor else {}  # `predict` keeps its last call's head.
    return reused | {key: value for key, value in model.overrides.items() if key in _INHERITED_OVERRIDES}


def _get_network_arguments(network: Any) -> dict[str, Any]:
    """Return the image size that `network` was trained at, and the head that its `forward` uses."""
    size = dict(getattr(network, "args", {})).get("imgsz")
    return ({"imgsz": size} if size else {}) | ({"nms": False} if network.end2end else {})


def _get_example_arguments(example: Any) -> dict[str, Any]:
    if example is None:
        return {}
    shapes = [tuple(tensor.shape) for _, tensor in iter_named_tensors(example, "")]
    if list(map(len, shapes)) != [4]:
        raise InputError(f"A YOLO detector's example must be one tensor of (N, C, H, W), or omitted; got {shapes}.")
    return {"imgsz": list(shapes[0][2:])}


def _parse_value(name: str, value: Any) -> Any:
    """A value from the command line is a string, such as `0.4`, `false` or `384,640`."""
    try:
        return ast.literal_eval(value.capitalize()) if isinstance(value, str) else value
    except (SyntaxError, ValueError) as error:
        raise InputError(f"The parameter {name} must be a number, a list, true or false; got {value!r}.") from error
