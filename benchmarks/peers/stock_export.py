"""The baseline: torch.onnx.export with its defaults, as a user would call it.

stock_export.py SOURCE OUT.onnx [AUTO_CLASS [half]]
"""

from __future__ import annotations

import sys
from typing import Any

import torch


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(self.names, tensors, strict=True)))[0]


def load_source_model(source: str, auto_class: str) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    kind, _, name = source.partition(":")
    if kind == "timm":
        import timm

        return timm.create_model(name, pretrained=True), {"x": torch.randn(2, 3, 224, 224)}
    import transformers

    model = getattr(transformers, auto_class).from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    model.config.use_cache = False
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.randn(2, 3, 224, 224)}
    else:
        inputs = dict(transformers.AutoTokenizer.from_pretrained(name)(["one two three"] * 2, return_tensors="pt"))
        if auto_class == "AutoModelForSeq2SeqLM":
            inputs["decoder_input_ids"] = inputs["input_ids"][:, :3].clone()
    return FirstOutput(model, list(inputs)), inputs


def main(source: str, output_path: str, auto_class: str = "", half: str = "") -> None:
    model, inputs = load_source_model(source, auto_class)
    if half:
        model, inputs = model.half(), {name: x.half() if x.is_floating_point() else x for name, x in inputs.items()}
    shapes: Any = tuple(
        dict.fromkeys((0, 1) if x.ndim == 2 else (0,), torch.export.Dim.DYNAMIC) for x in inputs.values()
    )
    shapes = (shapes,) if isinstance(model, FirstOutput) else shapes
    torch.onnx.export(
        model.eval(), tuple(inputs.values()), output_path, input_names=list(inputs), dynamic_shapes=shapes
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
