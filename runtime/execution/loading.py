"""The callable that `load` returns."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Self, Unpack

import numpy as np

from ..bundle.directory import Bundle
from ..errors import InputError
from ..generation.generator import Generator
from ..generation.sampling import Sampler, SamplerKeywords
from ..generation.scheduling.stream import Stream
from ..limits.value_checks import ValueChecker
from ..media.batching import Batcher
from ..media.items import ItemReader, parse_items
from ..media.outputs import Outputs, Postprocessor
from ..shapes import Feed, check_feed
from ..validation.tasks.word_error import decode_ctc_words
from . import tensors
from .engine import EngineRunner
from .runner import Runner


class LoadedBundle:
    """Call it with the model's inputs, as NumPy arrays or torch tensors. The outputs have the same type. A bundle that
    includes its preprocessing also accepts a list of texts, images or audio clips.

    Outputs are newly allocated, unless `out=` provides an array or tensor for each.
    """

    def __init__(self, bundle: Bundle, runner: Runner, check_values: bool = True) -> None:
        self.bundle, self.runner, self._lock = bundle, runner.name, threading.Lock()
        self._runner: Runner | None = runner
        self._check_feed = runner.check
        self._checker = ValueChecker(bundle) if check_values else None
        self._graph_output_names = [spec.name for spec in bundle.manifest.outputs]
        self._input_names = [spec.name for spec in bundle.manifest.inputs]
        self._scores_pairs = any(spec.kind == "ranking" for spec in bundle.manifest.outputs)
        self.labels = bundle.manifest.labels
        self.output_names = bundle.manifest.postprocess or [spec.name for spec in bundle.manifest.outputs]
        self._postprocess = Postprocessor(bundle.load_postprocess_model()) if bundle.manifest.postprocess else None
        self._is_started = False
        self._validated_signature: object = None
        """The shapes and types of the last positional arrays that passed the input checks."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is not None:
            self._checker = None
        self.close()

    def close(self) -> None:
        """Raises InputError if a call on CUDA tensors failed its value checks, and no later call has reported that."""
        with self._lock:
            if generator := vars(self).pop("_generator", None):
                generator.scheduler.close(self._describe_closed())
            if self._runner is not None:
                self._runner.close()
            checker, self._runner, self._checker = self._checker, None, None
        if checker:
            checker.wait_for_pending()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        signature = None if kwargs else [(x.shape, x.dtype) if type(x) is np.ndarray else None for x in args]
        if signature and signature == self._validated_signature:
            with self._lock:
                return self._pack_outputs(self._run_on_host(dict(zip(self._input_names, args, strict=True))))
        if self.bundle.manifest.generation:
            raise InputError(f"{self.bundle.path} generates text. Call its `generate` or `stream` method.")
        preprocessing = self.bundle.manifest.preprocessing
        if len(args) == 1 and (items := parse_items(args[0], preprocessing, self._scores_pairs)) is not None:
            return self._pack_outputs(self._run_items(items, **kwargs))
        out = None if "out" in self._input_names else kwargs.pop("out", None)
        if out is not None and self._postprocess and self._postprocess.is_per_image:
            raise InputError("out= does not apply to this detector, whose outputs are lists with an array per image.")
        inputs = _bind_arguments(self._input_names, args, kwargs)
        self._check_feed(inputs)
        if signature and None not in signature and not self._postprocess:
            self._validated_signature = signature
        output_count = len(self.output_names)
        output_buffers = [None] * output_count if out is None else list(out) if isinstance(out, tuple | list) else [out]
        if len(output_buffers) != output_count:
            raise InputError(f"out= needs one array or tensor for each of the {output_count} outputs.")
        with self._lock:
            outputs = self._run({name: inputs[name] for name in self._input_names}, output_buffers)
        if out is not None:
            outputs = tensors.copy_into(output_buffers, outputs)
        return self._pack_outputs(outputs)

    def transcribe(self, clips: Any) -> Any:
        """Return the transcript of each of `clips`, or of a single clip, from a model that was trained with CTC."""
        manifest = self.bundle.manifest
        index = next((index for index, spec in enumerate(manifest.outputs) if spec.kind == "transcript"), None)
        if index is None or not self.labels or (items := parse_items(clips, manifest.preprocessing)) is None:
            raise InputError("`transcribe` takes clips, for a CTC model with its vocabulary. Whisper has `generate`.")
        spec = manifest.outputs[index]
        words = (decode_ctc_words(scores.argmax(-1), spec) for scores in self._run_items(items)[index])
        texts = [" ".join("".join(self.labels[token] for token in word) for word in clip_words) for clip_words in words]
        return texts[0] if items[0] is clips else texts

    def generate(
        self,
        prompts: Any,
        max_new_tokens: int | None = None,
        *,
        chat: bool = False,
        details: bool = False,
        **sampling: Unpack[SamplerKeywords],
    ) -> Any:
        """Return the continuation of each of `prompts`, or of a single prompt: text for text, and ids for token ids.

        `sampling` has the options of sampling, beam search and translation. Without them, the model's settings apply.
        With `details`, each result is a `Completion`. Calls from several threads share one batch.
        """
        sampler, inputs = Sampler.from_mapping(sampling), list(prompts) if isinstance(prompts, Iterator) else prompts
        with self._lock:
            self._require_runner()
            generator = self._generator
            is_single = generator.is_single_prompt(inputs)
            parsed_prompts = [
                generator.parse_prompt(x, index, max_new_tokens, chat, sampler)
                for index, x in enumerate([inputs] if is_single else inputs)
            ]
        completions = generator.complete(parsed_prompts, sampler, details)
        return completions[0] if is_single else completions

    def stream(
        self,
        prompt: Any,
        max_new_tokens: int | None = None,
        *,
        chat: bool = False,
        details: bool = False,
        **sampling: Unpack[SamplerKeywords],
    ) -> Stream:
        """Like `generate` for one prompt, but yield each chunk as it is generated."""
        with self._lock:
            self._require_runner()
            generator, sampler = self._generator, Sampler.from_mapping(sampling)
            return generator.stream(generator.parse_prompt(prompt, 0, max_new_tokens, chat, sampler), sampler, details)

    def start(self, *args: Any, **kwargs: Any) -> None:
        """Set the initial value of each state input (one that an output feeds back into). `step` then updates it."""
        state = _bind_arguments(names := self._get_state_input_names(), args, kwargs)
        if set(state) != set(names):
            raise InputError(f"Expected the inputs {names}, but got {list(state)}.")
        with self._lock:
            self._is_started = False
            self._require_runner().set_state({name: tensors.to_numpy(x) for name, x in state.items()})
            self._is_started = True

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Run one step on the non-state inputs. Return the outputs that do not feed back, or all if every one does."""
        manifest, state_names = self.bundle.manifest, self._get_state_input_names()
        inputs = _bind_arguments([name for name in self._input_names if name not in state_names], args, kwargs)
        if conflicts := [name for name in inputs if name in state_names]:
            raise InputError(f"The input {conflicts[0]!r} comes from the step before. To set it, call `start`.")
        all_names = [spec.name for spec in manifest.outputs]
        names = [name for name in all_names if name not in manifest.feedback] or all_names
        with self._lock:
            runner = self._require_runner()
            if not self._is_started:
                raise InputError(f"Call `start` first, with the first value of {', '.join(state_names)}.")
            feed = {name: tensors.to_numpy(x) for name, x in inputs.items()}
            if self._checker:
                check_feed([spec for spec in manifest.inputs if spec.name not in state_names], feed)
                self._checker.check_inputs(feed)
            outputs = runner.step(feed, names)
            if self._checker:
                self._checker.check_outputs(feed, names, outputs)
        outputs = [tensors.from_numpy(y, tensors.get_output_device(inputs)) for y in outputs]
        return outputs[0] if len(outputs) == 1 else Outputs(outputs, names)

    def _pack_outputs(self, outputs: list[Any]) -> Any:
        return outputs[0] if len(outputs) == 1 else Outputs(outputs, self.output_names)

    def _run_items(self, items: list[Any], **options: Any) -> list[Any]:
        with self._lock:
            return self._batcher.run(items, lambda feed: self._run(feed, []), **options)

    @functools.cached_property
    def _batcher(self) -> Batcher:
        manifest = self.bundle.manifest
        if manifest.preprocessing is None:
            raise InputError(f"{self.bundle.path} carries no preprocessing. Give it arrays for {self._input_names}.")
        return Batcher(manifest, ItemReader(manifest.preprocessing, manifest.inputs, self.bundle.path))

    @functools.cached_property
    def _generator(self) -> Generator:
        return Generator(self.bundle, self._require_runner())

    def _describe_closed(self) -> str:
        return f"{self.bundle.path} has been closed. Load it again."

    def _get_state_input_names(self) -> list[str]:
        manifest = self.bundle.manifest
        if manifest.generation or not manifest.feedback:
            raise InputError(f"{self.bundle.path} was not deployed with `feedback=`, so it has no `start` or `step`.")
        return [name for name in self._input_names if name in manifest.feedback.values()]

    def _require_runner(self) -> Runner:
        if self._runner is None:
            raise InputError(self._describe_closed())
        return self._runner

    def _run(self, inputs: dict[str, Any], output_buffers: list[Any]) -> list[Any]:
        runner = self._require_runner()
        device = tensors.get_output_device(inputs)
        if isinstance(runner, EngineRunner) and device is not None and device.type == "cuda" and not self._postprocess:
            checker = None if self._checker is None or tensors.is_capturing_on(device) else self._checker
            if checker:
                checker.raise_completed()
            device_inputs = tensors.prepare_device_inputs(inputs)
            if (outputs := tensors.run_on_cuda_tensors(runner, device_inputs, output_buffers)) is not None:
                if checker:
                    checker.enqueue_checks(device_inputs, self._graph_output_names, outputs)
                return outputs
        runner.check(feed := {name: tensors.to_numpy(x) for name, x in inputs.items()})
        outputs = self._run_on_host(feed)
        return [
            [tensors.from_numpy(row, device) for row in y] if isinstance(y, list) else tensors.from_numpy(y, device)
            for y in (self._postprocess.select_detections(outputs) if self._postprocess else outputs)
        ]

    def _run_on_host(self, feed: Feed) -> list[np.ndarray]:
        """The caller must have checked the shapes and dtypes of `feed`."""
        runner, checker = self._require_runner(), self._checker
        if checker is None:
            return runner.run_unchecked(feed)
        checker.raise_completed()
        checker.check_inputs(feed)
        outputs = runner.run_unchecked(feed)
        checker.check_outputs(feed, self._graph_output_names, outputs)
        return outputs


def _bind_arguments(names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    inputs = dict(zip(names, args, strict=False)) | kwargs
    if len(inputs) != len(args) + len(kwargs):
        raise InputError(f"Expected each of the inputs {list(names)} once.")
    return {name: x if tensors.is_tensor(x) else np.asarray(x) for name, x in inputs.items()}
