"""Input and output metadata that a model's library guarantees. It is never inferred from an output name alone."""

from __future__ import annotations

import functools
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

_TRANSFORMERS_MEANINGS = {
    ("ForCausalLM", "LMHeadModel"): {"logits": "tokens"},
    ("ForConditionalGeneration", "MTModel", "ForMaskedLM", "ForTokenClassification"): {"logits": "classes"},
    ("ForCTC",): {"logits": "transcript"},
    ("ForObjectDetection",): {"logits": "detections", "pred_boxes": "boxes"},
    ("ForSequenceClassification", "ForImageClassification", "ForAudioClassification"): {"logits": "classes"},
    ("ForQuestionAnswering",): {"start_logits": "classes", "end_logits": "classes"},
    ("ForSemanticSegmentation",): {"logits": "segments"},
}
"""Output meanings by class name suffix."""
_IMAGENET_CLASSES = 1000
_VISION_LIBRARIES = ("timm", "torchvision")


@dataclass
class OutputMetadata:
    meanings: dict[str, str] = field(default_factory=dict)
    """By output name, as in `--meaning`."""
    padding_mask: str | None = None
    labels: list[str] = field(default_factory=list)
    """Class names."""
    details: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Additional `OutputSpec` fields by output name."""

    @functools.cached_property
    def class_indices(self) -> dict[str, int]:
        """Class indices by case-folded class name and by the first word of that name."""
        names = [unicodedata.normalize("NFC", name).casefold() for name in self.labels]
        return {name.partition(" ")[0]: n for n, name in enumerate(names)} | {name: n for n, name in enumerate(names)}


def is_from_transformers(module: Any) -> bool:
    return type(module).__module__.partition(".")[0] == "transformers" and hasattr(module, "config")


def select_default_outputs(names: Sequence[str]) -> list[str]:
    """Select from a Transformers model's outputs. With a head, drop the hidden states that it always returns."""
    if "pred_boxes" in names:  # A detector also returns each decoder layer's predictions.
        return [name for name in names if name in ("logits", "pred_boxes", "pred_masks")]
    has_head = any(name == "logits" or name.endswith("_logits") for name in names)
    return [name for name in names if not (has_head and name.endswith("last_hidden_state"))]


def infer_output_metadata(
    module: Any, inputs: Collection[str], outputs: Mapping[str, tuple[int, ...]]
) -> OutputMetadata:
    """Only the library's own classes are trusted, since a subclass or a wrapper may return anything."""
    library, config = type(module).__module__.partition(".")[0], getattr(module, "config", None)
    if is_from_transformers(module):
        meanings = next(
            (x for suffixes, x in _TRANSFORMERS_MEANINGS.items() if type(module).__name__.endswith(suffixes)), {}
        )
        if getattr(config, "problem_type", None) in ("multi_label_classification", "regression"):
            meanings = {}
        names = getattr(config, "id2label", None) or {}
        has_labels = any(len(names) in (x - 1, x) for shape in outputs.values() for x in shape[1:2] + shape[-1:])
        has_labels &= type(module).__name__.endswith(("Classification", "Detection", "Segmentation"))
        # There is no "no object" class.
        if "pred_boxes" in meanings and outputs.get("logits", (0,))[-1] == len(names):
            meanings = meanings | {"logits": "objects"}
        return OutputMetadata(
            {name: meaning for name, meaning in meanings.items() if len(outputs.get(name, ())) > 1},
            "attention_mask" if "attention_mask" in inputs else None,
            [str(names.get(index, index)) for index in range(len(names))] if has_labels else [],
        )
    is_vision_model = any(base.__module__.partition(".")[0] in _VISION_LIBRARIES for base in type(module).__mro__)
    if library in _VISION_LIBRARIES and [shape[1:] for shape in outputs.values()] == [(_IMAGENET_CLASSES,)]:
        return OutputMetadata(dict.fromkeys(outputs, "classes"))
    # A replaced head may be a regression head.
    if is_vision_model and getattr(module, "num_classes", None) != 0:
        score_names = [name for name, shape in outputs.items() if len(shape) == 2 and shape[1] > 1]
        return OutputMetadata(details={name: {"may_be_classes": True} for name in score_names})
    return OutputMetadata()
