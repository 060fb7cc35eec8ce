"""Run a Transformers model with its native KV cache or its `generate` method."""

from __future__ import annotations

import contextlib
import copy
import inspect
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ...runtime.errors import InputError, summarize_exception
from ..capture.adapter import to_numpy
from ..patching import patch_attribute
from .speech import is_whisper

_REFERENCE_OPTIONS = {
    "do_sample": False,
    "use_cache": True,
    "cache_implementation": None,
    "return_dict_in_generate": False,
}
"""Greedy search overrides a checkpoint's sampling settings. The other options do not change the tokens."""


def run_encoder(model: Any, source: Sequence[np.ndarray]) -> dict[str, Any]:
    """Run the encoder on `source`, and return its outputs as keyword arguments for the decoder."""
    main_input, mask = _convert_inputs(model, source)
    with torch.no_grad():
        return mask | {"encoder_outputs": model.get_encoder()(main_input, **mask)}


def create_step_function(
    model: Any,
    source: Sequence[np.ndarray],
    only_last: bool = False,
    encoder_kwargs: dict[str, Any] | None = None,
    pad_id: int | None = None,
) -> Callable[[Any], np.ndarray]:
    """Return a function from each row's new token ids to logits. `source` is the encoder input and optional mask.

    `encoder_kwargs` is the result of `run_encoder` on `source`, if the caller has it. A token that follows `pad_id`
    starts a new call, which gives it the position that it has in `generate`.
    """
    parameters, kwargs = inspect.signature(model.forward).parameters, dict(encoder_kwargs or {})
    cache_key = "cache" if "cache" in parameters else "past_key_values"  # Transformers has renamed it.
    if only_last and "logits_to_keep" in parameters:
        kwargs["logits_to_keep"] = 1

    def run_call(ids: np.ndarray) -> np.ndarray:
        try:
            with torch.no_grad():
                if source and "encoder_outputs" not in kwargs:
                    kwargs.update(run_encoder(model, source))
                tokens = {"decoder_input_ids" if source else "input_ids": torch.tensor(ids, device=model.device)}
                result = model(**tokens, **kwargs, use_cache=True)
        except Exception as error:
            raise InputError(f"The model runs, but not with use_cache=True. {summarize_exception(error)}") from error
        kwargs[cache_key] = result[cache_key]
        return to_numpy(result.logits[:, -1] if only_last else result.logits)

    def run_step(ids: np.ndarray) -> np.ndarray:
        is_pad = ids == pad_id
        starts = np.flatnonzero((is_pad[:, :-1] & ~is_pad[:, 1:]).any(0)) + 1
        logits = [run_call(part) for part in np.split(ids, starts, axis=1)]
        return logits[-1] if only_last else np.concatenate(logits, axis=1)

    return run_call if pad_id is None else run_step


def generate_sequence(model: Any, inputs: Sequence[np.ndarray], max_new_tokens: int, **overrides: Any) -> list[int]:
    """Return the decoder's whole sequence from `model.generate`. `inputs` is one row of the input, and any mask."""
    main_input, options = _convert_inputs(model, inputs)
    if model.main_input_name == "input_ids":
        options.setdefault("attention_mask", torch.ones_like(main_input))
    # Whisper would replace a keyword of None with the saved value, so the overrides go into a copy of the config.
    config = copy.copy(model.generation_config)
    vars(config).update(_REFERENCE_OPTIONS | overrides, max_new_tokens=max_new_tokens)
    try:
        with torch.no_grad(), suppress_transformers_warnings(), patch_attribute(model, "generation_config", config):
            if is_whisper(model):
                options["force_unique_generate_call"] = True  # The result then includes the forced and EOS tokens.
                # Given the features, it would run the encoder again after detecting the language.
                main_input, options = None, options | run_encoder(model, inputs)
            output = model.generate(main_input, **options)
    except Exception as error:
        raise InputError(f"The model's own `generate` fails in Transformers. {summarize_exception(error)}") from error
    return output[0].tolist()


def _convert_inputs(model: Any, inputs: Sequence[np.ndarray]) -> tuple[torch.Tensor, dict[str, Any]]:
    """Return the main input, and the mask as a keyword."""
    main_input, *masks = (torch.tensor(x, device=model.device) for x in inputs)
    return main_input.to(model.dtype) if main_input.is_floating_point() else main_input, {
        "attention_mask": masks[0]
    } if masks else {}


@contextlib.contextmanager
def suppress_transformers_warnings() -> Iterator[None]:
    """Suppress the warning that Transformers emits for each saved setting that it overrides or ignores."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
