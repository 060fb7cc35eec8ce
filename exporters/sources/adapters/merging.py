"""A model keeps its PEFT layers, so the reference is PEFT's own computation. Only the capture sees them merged."""

from __future__ import annotations

import contextlib
import copy
import importlib
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from ....runtime.errors import InputError, summarize_exception
from ....runtime.progress import log
from ...preprocessing.padding import FP32_TOLERANCE, measure_error


def find_unmergeable_method(config: Any) -> str | None:
    """Return the name of the method in a PeftConfig if PeftModel applies it around the model, not inside its layers."""
    peft = importlib.import_module("peft")
    if getattr(config, "alora_invocation_tokens", None):
        return "activated LoRA"
    tuner_class, method = peft.PEFT_TYPE_TO_TUNER_MAPPING[config.peft_type], peft.PeftType(config.peft_type)
    # AdaLoRA's forward only adds a term to the training loss.
    return method.value if "forward" in vars(tuner_class) and method != peft.PeftType.ADALORA else None


def unwrap_peft_model(module: nn.Module, example: Any) -> tuple[nn.Module, Any]:
    """Return the model inside a PeftModel and its example, or both unchanged if the wrapper affects the result."""
    if not is_peft_model(module) or _find_active_unmergeable_method(module):
        return module, example
    wrapper: Any = module
    if isinstance(example, inspect.BoundArguments):  # A recorded call is bound to the wrapper's own signature.
        return module, example
    if not type(wrapper).__module__.startswith("peft.") or wrapper._forward_hooks or wrapper._forward_pre_hooks:
        return module, example
    if isinstance(example, Mapping):
        return module if example.keys() & wrapper.special_peft_forward_args else wrapper.get_base_model(), example
    # The wrapper of a task orders its parameters differently than the model.
    arguments, signature = (
        example if isinstance(example, tuple | list) else [example],
        inspect.signature(module.forward),
    )
    names = [name for name, x in signature.parameters.items() if x.kind is x.POSITIONAL_OR_KEYWORD]
    is_named = len(arguments) <= len(names)
    return wrapper.get_base_model(), dict(zip(names, arguments, strict=False)) if is_named else example


def check_supports_generation(module: Any) -> None:
    if is_peft_model(module) and (method := _find_active_unmergeable_method(module)):
        raise InputError(f"`generate=True` needs a PEFT adapter that can be merged, such as LoRA; got {method}.")


def check_adapters_are_applied(module: nn.Module) -> None:
    """The fused kernel of a TransformerEncoderLayer reads its layers' weights without calling those layers."""
    for path, block in module.named_modules():
        if not isinstance(block, nn.TransformerEncoderLayer) or not torch.backends.mha.get_fastpath_enabled():
            continue
        attention = block.self_attn
        is_fused = attention.batch_first and block.activation_relu_or_gelu and attention.num_heads % 2 == 0
        if is_fused and not all(getattr(layer, "merged", False) for _, layer in _iter_adapter_layers(block)):
            raise InputError(
                f"In eval mode, PyTorch's fast path ignores the PEFT adapter in the TransformerEncoderLayer {path!r}, "
                "so the reference is ambiguous. To apply it, call `torch.backends.mha.set_fastpath_enabled(False)` "
                "first, or pass the result of `merge_and_unload()`."
            )


def isolate_mutating_layers(module: nn.Module) -> None:
    """PEFT merges or unmerges some layers in place during `forward`, and their storage may be the caller's."""
    for _, layer in _iter_adapter_layers(module):
        is_attention = isinstance(getattr(layer, "base_layer", None), nn.MultiheadAttention)
        is_merged = getattr(layer, "merged", False)
        if is_attention or is_merged:
            for parameter in layer.parameters():
                parameter.data = parameter.data.clone()
        if is_attention and not (is_merged or layer.disable_adapters):
            layer.merge()  # Each call would merge it, run it and unmerge it, which looks like state.


@contextlib.contextmanager
def use_merged_layers(module: nn.Module, run_example: Callable[[], list[np.ndarray]]) -> Iterator[None]:
    """Replace each PEFT layer with a merged copy, unless that changes the result of `run_example`."""
    layers = dict(_iter_adapter_layers(module))
    if not layers:
        yield
        return

    def set_layers(replacements: Mapping[str, nn.Module]) -> None:
        for name, layer in replacements.items():
            module.set_submodule(name, layer)

    expected = run_example()
    merged_layers = {layer: _merge_layer(layer) for layer in dict.fromkeys(layers.values())}
    try:
        set_layers({name: merged_layers[layer] for name, layer in layers.items()})
        errors = (measure_error([y], [reference]) for y, reference in zip(run_example(), expected, strict=True))
        if not max(errors) <= FP32_TOLERANCE:
            log.warning("Merging the PEFT adapter changes the model's result, so its layers stay in the graph.")
            set_layers(layers)
        yield
    finally:
        set_layers(layers)


def is_peft_model(module: Any) -> bool:
    return "peft" in sys.modules and isinstance(module, importlib.import_module("peft").PeftModel)


def _find_active_unmergeable_method(peft_model: Any) -> str | None:
    methods = (find_unmergeable_method(peft_model.peft_config[name]) for name in peft_model.active_adapters)
    return next(filter(None, methods), None)


def _iter_adapter_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the outermost tuned layers and wrappers of `modules_to_save`, with their paths."""
    if "peft" not in sys.modules:
        return
    tuned_class = importlib.import_module("peft.tuners.tuners_utils").BaseTunerLayer
    wrapper_class = importlib.import_module("peft.utils.other").AuxiliaryTrainingWrapper
    for name, child in module._modules.items():  # `named_children` omits a layer's second name.
        if isinstance(child, tuned_class | wrapper_class):
            yield prefix + name, child
        elif child is not None:
            yield from _iter_adapter_layers(child, f"{prefix}{name}.")


def _merge_layer(layer: Any) -> nn.Module:
    """Return a plain layer with its own weights, which unties tied ones, or `layer` if PEFT cannot merge it."""
    try:
        merged, is_enabled = copy.deepcopy(layer), not layer.disable_adapters
        with warnings.catch_warnings(action="ignore"):  # The user may have merged it already.
            if hasattr(merged, "unload_and_optionally_merge_module"):
                return merged.unload_and_optionally_merge_module(is_enabled, safe_merge=False, adapter_names=None)
            if is_enabled:
                merged.merge()
        return merged.get_base_layer()
    except Exception as error:  # Each method has its own exception for a setting that it cannot merge.
        log.debug("%s stays unmerged. %s", type(layer).__name__, summarize_exception(error))
        return layer
