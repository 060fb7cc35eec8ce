"""A module with a recording as a source: the recording gives its example, its constants and its shapes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from ...runtime.bundle.manifest import CallSpec
from ...runtime.errors import InputError
from ...runtime.progress import log
from ...runtime.shape_rules import ShapeRule, to_identifier
from ...runtime.shapes import Feed, InputSpec, ShapeOption, parse_shapes, resolve_profile
from ..capture.adapter import Adapter, Leaves, get_named_arguments, iter_named_leaves, iter_named_tensors, map_leaves
from ..capture.shape_space import ShapeSpace
from ..data.samples import SampleLayout
from ..sources.base import ModuleSource
from ..sources.output_metadata import OutputMetadata
from . import arguments
from .call_spec import UPDATED_SUFFIX, describe_call
from .methods import FORWARD, get_method, resolve_method
from .outputs import get_constructor_fields
from .recorder import Recording
from .samples import infer_profile
from .scalar_tracing import trace_scalars


class _MethodAdapter(Adapter):
    """Calls the recorded method as the user's code did. The module's own hooks are outside that method."""

    def __init__(
        self,
        module: nn.Module,
        call: inspect.BoundArguments,
        method: str,
        positional_count: int,
        number_names: Collection[str],
    ) -> None:
        super().__init__(module, call)
        self.method, self._positional_count, self._number_names = method, positional_count, number_names

    def get_function(self, module: nn.Module) -> Any:
        return get_method(module, self.method)

    def build_arguments(self, tensors: Iterable[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The reference gets Python numbers again, so validation detects a module that treats a tensor differently."""
        number_names = () if torch.compiler.is_exporting() else self._number_names
        args, kwargs = super().build_arguments(
            x.item() if name in number_names else x for name, x in zip(self.example, tensors, strict=True)
        )
        keywords = list(zip(self.call.signature.parameters, args, strict=False))[self._positional_count :]
        return args[: self._positional_count], dict(keywords) | kwargs

    def run_module(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Leaves]:
        call = arguments.bind_arguments(self.call.signature, args, kwargs)
        inputs = dict(iter_named_tensors(get_named_arguments(call), ""))
        if torch.compiler.is_exporting():
            with trace_scalars():
                result, leaves = super().run_module(args, kwargs)
        else:
            versions = {name: x._version for name, x in inputs.items()}
            result, leaves = super().run_module(args, kwargs)
            self.updated_inputs = [name for name, x in inputs.items() if x._version != versions[name]]
        leaves = [
            item
            for name, leaf in leaves
            for item in iter_named_leaves(get_constructor_fields(leaf, self.wrapped) or leaf, name)
        ]
        return result, leaves + [(f"{name}{UPDATED_SUFFIX}", inputs[name]) for name in self.updated_inputs]


class RecordedSource(ModuleSource):
    def __init__(self, target: Any, recording: Recording) -> None:
        self.original, method = resolve_method(target)
        """The user's own module, which `loop=` calls."""
        if method != recording.method and target is not self.original:
            raise InputError(f"The recording is of {recording.title}, and the source is the method {method}.")
        if hasattr(get_method(self.original, recording.method), "loaded_bundle"):
            raise InputError(f"{recording.title} already runs a bundle. Deploy the original module.")
        _check_inference_mode(self.original)
        dtypes, self.constants = recording.find_inputs()
        self._recording, (self._profile, opt_index) = recording, infer_profile(recording, dtypes)
        call, positional_count = recording.copy_first_call()
        arrays = recording.read_arrays(opt_index)
        _insert_inputs(call, {name: arrays[name].astype(dtype) for name, dtype in dtypes.items()})
        suffix = "" if recording.method == FORWARD else f".{recording.method}"
        super().__init__(f"{type(self.original).__name__}{suffix}", self.original, call)
        self._number_names = [name for name in dtypes if all(name in x.constants for x in recording.calls)]
        self.adapter = _MethodAdapter(
            self.adapter.wrapped, call, recording.method, positional_count, self._number_names
        )
        self.has_user_example = False

    def create_profile(self, shapes: Sequence[ShapeOption]) -> list[InputSpec]:
        """A batch range that `shapes` gives one input also applies to the other batched inputs."""
        specs = {spec.name: spec for spec in self._profile}
        recorded = [specs[name] for name in self.example]
        profile = resolve_profile(recorded, shapes)
        batched_names = {spec.name for spec in SampleLayout(recorded, self.example).batched_inputs}
        overridden_names = batched_names & {name for option in shapes for name in parse_shapes(option)}
        batch = next((spec.axes[0] for spec in profile if spec.name in overridden_names), None)
        return [
            InputSpec.from_axes(spec.name, spec.dtype, [batch, *spec.axes[1:]])
            if batch and spec.name in batched_names - overridden_names
            else spec
            for spec in profile
        ]

    def select_outputs(self, names: Sequence[str] | None) -> None:
        """The user's code may read any output, so all are kept by default, and the updated inputs always."""
        if names is not None:
            self.run_reference(self.example)
            updates = [f"{name}{UPDATED_SUFFIX}" for name in self.adapter.updated_inputs]
            super().select_outputs(list(dict.fromkeys([*names, *updates])))

    def capture_graph(self, sizes: ShapeSpace) -> ir.Model:
        """If no graph covers the recorded ranges, retry with only the multiples of the recorded sizes' divisor."""
        try:
            return super().capture_graph(sizes)
        except InputError as error:
            if rules := self._infer_stride_rules(sizes):
                log.info("%s: retrying with the shape rules %s.", self.name, [rule.text for rule in rules])
                sizes.rules += rules
                with contextlib.suppress(InputError):
                    return super().capture_graph(sizes)
            if not self._number_names:
                raise
            raise InputError(
                f"{error}\nThe numbers {self._number_names} vary between the recorded calls, so they were traced as "
                "tensors. To make one a constant, record calls with a single value."
            ) from error

    @functools.cached_property
    def output_metadata(self) -> OutputMetadata:
        """The library's meanings describe only `forward`. The user's code may read padded positions too."""
        metadata = super().output_metadata if self._recording.method == FORWARD else OutputMetadata()
        metadata.padding_mask = None
        return metadata

    @functools.cached_property
    def call_spec(self) -> CallSpec:
        with self.eager_runner.use_fp32():
            call_spec = describe_call(self.adapter, False, self._recording.generator_names)
        if unsupported := {call.return_dict for call in self._recording.calls} - call_spec.outputs.keys():
            raise InputError(f"{self.name} computes other tensors if return_dict is {min(unsupported)}.")
        return call_spec

    def _infer_stride_rules(self, sizes: ShapeSpace) -> list[ShapeRule]:
        rules = []
        for spec in sizes.profile:
            for axis in spec.dynamic_axes:
                stride = math.gcd(*spec.axes[axis], *(call.shapes[spec.name][axis] for call in self._recording.calls))
                rules += [ShapeRule(f"{to_identifier(spec.name)}.shape[{axis}] % {stride} == 0")] * (stride > 1)
        return rules


def _check_inference_mode(module: nn.Module) -> None:
    """The graph is captured in eval mode, but it replaces `module` in code that runs it in its current mode."""
    for path, layer in module.named_modules():
        has_dropout = isinstance(layer, _DropoutNd) and layer.p > 0
        if layer.training and (has_dropout or getattr(layer, "track_running_stats", False)):
            raise InputError(
                f"The {type(layer).__name__} {path!r} is in training mode, so your code computes another result than "
                "a graph in eval mode would. Call `eval()` on the module, and record it again. To keep batch "
                "statistics, create the norm with track_running_stats set to False."
            )


def _insert_inputs(call: inspect.BoundArguments, inputs: Feed) -> None:
    """Replace the leaves of `call` that `inputs` names. An omitted argument that varies is added."""
    named = arguments.get_arguments_with_defaults(call)

    def replace_argument(name: str) -> Any:
        paths = (path for path, _ in iter_named_leaves(named[name], name))
        return map_leaves(named[name], lambda leaf: inputs.get(next(paths), leaf))

    for name, parameter in call.signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD and name in call.arguments:
            call.arguments[name] = {key: replace_argument(key) for key in call.arguments[name]}
        elif name in named and any(path in inputs for path, _ in iter_named_leaves(named[name], name)):
            call.arguments[name] = replace_argument(name)
