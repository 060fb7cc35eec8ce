"""Marker operators, captured with a model so that a KV cache can be added to its graph later."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18
from torch import Tensor

from ...graphs.cache.markers import MARKER_KEY, OPSET, Marker
from ..calibration.operators import run_attention as exact_attention

_DOMAIN = "actforge.marks"


@torch.library.custom_op("actforge::mark", mutates_args=())
def mark_tensor(x: Tensor, meaning: int) -> Tensor:
    """Return `x`, exported as an Identity node that is annotated with `meaning`, a `Marker` value."""
    return x.clone()


@mark_tensor.register_fake
def _(x: Tensor, meaning: int) -> Tensor:
    return torch.empty_like(x)


@torch.library.custom_op("actforge::attention", mutates_args=())
def compute_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, softcap: float
) -> Tensor:
    """ONNX's Attention."""
    return exact_attention(query, key, value, mask, scale=scale, softcap=softcap).contiguous()


@compute_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float, softcap: float) -> Tensor:
    return query.new_empty((*query.shape[:-1], value.shape[-1]))


def _create_opaque_node(op_type: str, inputs: list[Any], *attributes: ir.Attr) -> Any:
    """Create a node in a custom domain, so that no pass folds it."""
    result: Any = opset18.Concat(*inputs, axis=0)
    node = result.producer()
    node.domain, node.op_type = _DOMAIN, op_type
    node.attributes.clear()
    node.attributes.update({attribute.name: attribute for attribute in attributes})
    return result


def _translate_mark(x: Any, meaning: int) -> Any:
    return _create_opaque_node("Identity", [x], ir.AttrInt64("meaning", meaning))


def _translate_attention(query: Any, key: Any, value: Any, mask: Any, scale: float, softcap: float) -> Any:
    softcap_attributes = [ir.AttrFloat32("softcap", softcap)] if softcap else []
    return _create_opaque_node(
        "Attention",
        [query, key, value, *[mask] * (mask is not None)],
        ir.AttrFloat32("scale", scale),
        *softcap_attributes,
    )


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.actforge.mark.default: _translate_mark,
    torch.ops.actforge.attention.default: _translate_attention,
}


def convert_to_standard_ops(model: ir.Model) -> None:
    """Move the marker nodes to the standard domain. Call this after the last constant folding."""
    for node in model.graph:
        if node.domain == _DOMAIN:
            node.domain, model.opset_imports[""] = "", OPSET
            if node.op_type == "Identity":
                node.metadata_props[MARKER_KEY] = Marker(node.attributes.pop("meaning").as_int()).name
    model.opset_imports.pop(_DOMAIN, None)
