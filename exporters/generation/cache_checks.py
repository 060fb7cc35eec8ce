"""Check that a key-value cache holds everything that a model's next token depends on."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ...graphs import edit
from ...graphs.cache.lowering import CacheLayout, add_kv_cache
from ...graphs.layers import WEIGHTED_OPS
from ...runtime.bundle.generation import CACHE_LENGTHS, ENCODER_MASK, TOKEN_COUNTS, TOKENS
from ...runtime.errors import InputError, summarize_exception
from ...runtime.media.prompts import MASK
from ...runtime.shapes import Feed, InputSpec
from ..calibration.interpreter import Interpreter, Observer
from . import hooks

_TOLERANCE = 1e-3
"""Relative. FP32 results differ by about 1% of this between batch shapes, and a lost position or state by far more."""
_MAX_TOKENS = 256
"""Longer than the blocks and windows in which layers group tokens, and a small part of what validation runs."""
_ATTEMPT_COUNT = 2
"""Rounding can break a router's tie on one text, whereas a fault shows on every text."""
_LAYOUT = CacheLayout(is_dynamic=True, needs_fusable_attention=False)


def check_no_stateful_layers(name: str, model: Any, inputs: dict[str, Tensor]) -> None:
    """Raise InputError if a layer reads earlier tokens while each token attends only to itself.

    `inputs` are keyword arguments of `model`. The probe is two copies of their first row, with different first tokens.
    """
    inputs = {key: x[[0, 0]] for key, x in inputs.items()}
    ids = inputs[hooks.get_decoder_input_name(inputs)]
    ids[1, 0] = (ids[0, 0] + 1) % (ids.max() + 1)

    def has_difference(tree: Any) -> bool | None:
        """Whether the rows differ after the first token. None if `tree` holds no tensor of rows and tokens."""
        tensors = [x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor) and x.ndim < 4]  # Axis 1 is not heads.
        tensors = [x for x in tensors if x.shape[:2] == ids.shape]
        return _is_different(*tensors[0][:, 1:].float()) if tensors else None

    def check_layer(path: str, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if has_difference(output) and has_difference((args, kwargs)) is False:
            raise InputError(
                f"`actforge deploy --generate` cannot cache the layer {path} ({type(layer).__name__}) of {name}. It "
                "reads earlier tokens outside Transformers' attention interface, as a convolutional or recurrent "
                "layer does, and a bundle keeps no state but keys and values. Without `generate=`, the model is one "
                "forward pass and needs no state."
            )

    with contextlib.ExitStack() as stack, torch.no_grad():
        for path, layer in model.named_modules():
            stack.enter_context(layer.register_forward_hook(functools.partial(check_layer, path), with_kwargs=True))
        positions = stack.enter_context(hooks.patch_for_capture(model, ids, isolates_tokens=True))
        try:
            model(**inputs, **positions, use_cache=False)
        except InputError:
            raise
        except Exception:  # The capture reports the failure, with its source line.
            return


def check_cached_step(name: str, model: ir.Model, profile: Sequence[InputSpec], example: Feed) -> None:
    """Raise InputError if a prefill and a decode step give other logits than the FP32 `model` does without a cache."""
    ids_name, rng = hooks.get_decoder_input_name(example), np.random.default_rng(0)
    shape = 1, min(profile[-1].max[1], _MAX_TOKENS)
    symptom = None
    for _ in range(_ATTEMPT_COUNT):
        feed = {key: x[:1] for key, x in example.items()}
        feed |= {MASK: np.ones(shape, np.int64)} if ids_name == TOKENS else {}
        feed[ids_name] = rng.integers(example[ids_name].max() + 1, size=shape)
        if (symptom := _describe_mismatch(model, profile, feed)) is None:
            return
    raise InputError(
        f"A cached step of {name} {symptom}. This is a fault in capture, which no precision corrects: the model uses "
        "a position or an earlier token in a way that `actforge deploy --generate` does not follow."
    )


def _describe_mismatch(model: ir.Model, profile: Sequence[InputSpec], feed: Feed) -> str | None:
    expected, actual = _LayerRecorder(), _LayerRecorder()
    expected_logits = Interpreter(model).run(feed, expected)[0][0, -1]
    try:
        logits = _run_cached_step(model, profile, feed, actual)
    except (RuntimeError, IndexError) as error:
        return f"fails with {summarize_exception(error)}"
    mean = expected_logits.nan_to_num(0, 0, 0).mean()  # Softmax ignores a shared offset.
    if _is_different(logits - mean, expected_logits - mean):
        paths = (
            path
            for path, y in actual.outputs.items()
            if path in expected.outputs
            and y.shape == expected.outputs[path].shape
            and _is_different(y, expected.outputs[path])
        )
        location = next((f", first at {path}" for path in paths), "")
        return f"gives other logits than the same FP32 graph without a cache{location}"
    return None


class _LayerRecorder(Observer):
    """Records each weighted layer's output for the last token, by module path."""

    def __init__(self) -> None:
        self.outputs: dict[str, Tensor] = {}

    def on_output(self, value: ir.Value, tensor: Tensor, inputs: list[Any]) -> Tensor:
        if (node := value.producer()) and node.op_type in WEIGHTED_OPS and tensor.ndim in (2, 3):
            self.outputs[edit.get_module_path(node)] = tensor.flatten(0, -2)[-1:].clone()
        return tensor


def _run_cached_step(model: ir.Model, profile: Sequence[InputSpec], feed: Feed, observer: Observer) -> Tensor:
    """Return the logits of the last token of `feed`. `observer` sees only the decode step."""
    ids = feed[hooks.get_decoder_input_name(feed)]
    token_count = ids.shape[1]
    cached = add_kv_cache(model, profile, token_count, _LAYOUT)
    state = {
        spec.name: np.zeros((1, *spec.max[1:]), spec.dtype)
        for spec in cached.inputs
        if spec.name in cached.feedback.values()
    }
    if cached.encoder and cached.encoder_model:
        source = {spec.name: x for spec, x in zip(cached.encoder.inputs, feed.values(), strict=False)}
        encoded = (y.numpy() for y in Interpreter(cached.encoder_model).run(source))
        state |= dict(zip(cached.encoder.outputs, encoded, strict=True))
        state |= {key: x for key, x in source.items() if key == ENCODER_MASK}
    decoder = Interpreter(cached.decoder)

    def run_tokens(start: int, end: int, step_observer: Observer | None) -> Tensor:
        inputs = {TOKENS: ids[:, start:end], CACHE_LENGTHS: np.array([start]), TOKEN_COUNTS: np.array([end - start])}
        logits, *caches = decoder.run(state | inputs, step_observer)
        state.update(zip(cached.feedback.values(), (cache.numpy() for cache in caches), strict=True))
        return logits[0, 0]

    run_tokens(0, token_count - 1, None)
    return run_tokens(token_count - 1, token_count, observer)


def _is_different(actual: Tensor, expected: Tensor) -> bool:
    is_finite = expected.isfinite()
    return not (actual - expected)[is_finite].norm() <= _TOLERANCE * expected[is_finite].norm()
