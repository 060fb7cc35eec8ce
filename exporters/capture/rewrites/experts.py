"""A mixture of experts whose shapes do not depend on the routing, so that it can be captured as one graph.

A call reads each selected expert's weights once: k experts for one token, and at most all of them for a prompt. Each
selected expert computes every token, and the routing masks the results.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...patching import patch_attribute

_TRANSFORMERS_ATTRIBUTES = ("has_gate", "has_bias", "is_transposed", "down_proj", "_apply_gate")
"""The attributes of a module that implements the Transformers experts interface."""


def run_experts(
    x: Tensor,
    expert_indices: Tensor,
    routing_weights: Tensor,
    matrices: Sequence[Tensor],
    activation: Callable[[Tensor], Tensor],
    biases: Sequence[Tensor] = (),
) -> Tensor:
    """`expert_indices` and `routing_weights` are (tokens, k). The two `matrices` are (experts, inputs, outputs)."""
    expert_count = len(matrices[0])
    one_hot = (expert_indices[..., None] == torch.arange(expert_count)).to(x.dtype)
    weights, routed = (one_hot * routing_weights[..., None]).sum(1), one_hot.sum(1)
    active = routed.amax(0).topk(expert_count).indices.narrow(0, 0, torch.sym_min(expert_count, expert_indices.numel()))

    def apply_linear(index: int, inputs: Tensor) -> Tensor:
        result = inputs @ matrices[index].index_select(0, active)
        return result + biases[index][:, None].index_select(0, active) if biases else result

    results = apply_linear(1, activation(apply_linear(0, x[None])))
    weights, routed = (table.T.index_select(0, active)[..., None] for table in (weights, routed))
    return torch.where(routed > 0, results * weights, 0).sum(0)  # An unrouted token may overflow in an expert.


@contextlib.contextmanager
def patch_experts(root: nn.Module) -> Iterator[None]:
    """Patch Transformers expert modules to call `run_experts` inside this context."""
    with contextlib.ExitStack() as stack:
        for submodule in root.modules():
            if all(hasattr(submodule, name) for name in _TRANSFORMERS_ATTRIBUTES) and not getattr(
                submodule, "has_post_expert_norm", 0
            ):
                stack.enter_context(
                    patch_attribute(submodule, "forward", functools.partial(_forward_experts, submodule))
                )
        yield


def _forward_experts(submodule: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    names = "gate_up_proj" if submodule.has_gate else "up_proj", "down_proj"
    matrices = [getattr(submodule, name) if submodule.is_transposed else getattr(submodule, name).mT for name in names]
    biases = [getattr(submodule, f"{name}_bias") for name in names] if submodule.has_bias else []
    activation = submodule._apply_gate if submodule.has_gate else submodule.act_fn
    return run_experts(hidden_states, top_k_index, top_k_weights, matrices, activation, biases)
