"""Dispatch torch calls to the rewrites. A rewrite returns None for a call that should be captured unchanged."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.export import _patches
from torch.overrides import TorchFunctionMode

from . import detection, experts, fake_quantization, resampling, rotary, tensors

RECURRENT_OPERATORS = (torch.ops.aten.lstm.input, torch.ops.aten.gru.input)
_REWRITES = resampling.REWRITES | tensors.REWRITES


class _RewriteMode(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A random node is later removed or rejected, and the overloads with a generator take no symbolic sizes.
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "generator"}
        rewrite = detection.compute_roi_align if str(func) == "torchvision.roi_align" else _REWRITES.get(func)
        result = rewrite(*args, **kwargs) if rewrite else None
        return func(*args, **kwargs) if result is None else result


@contextlib.contextmanager
def apply_rewrites(root: nn.Module) -> Iterator[None]:
    with (
        experts.patch_experts(root),
        fake_quantization.freeze_scales(root),
        rotary.patch_frequencies(root),
        detection.patch_batched_nms(),
        _RewriteMode(),
    ):
        yield


@contextlib.contextmanager
def use_loop_decompositions(is_recurrent: bool) -> Iterator[None]:
    """torch infers the shapes of an LSTM or a GRU by unrolling it, which would specialize the sequence length."""
    with contextlib.ExitStack() as stack:
        if is_recurrent:
            stack.enter_context(_patches.register_lstm_while_loop_decomposition())
            stack.enter_context(_patches.register_gru_while_loop_decomposition())
        yield
