"""`FILE.pt2`: a program that torch.export saved."""

from __future__ import annotations

import inspect
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir
import torch

from ...graphs.cleanup import select_outputs
from ...runtime.errors import InputError, summarize_exception
from ...runtime.shapes import DEFAULT_BATCH, DEFAULT_SEQUENCE, InputSpec, ShapeOption, resolve_profile
from ..capture.branches import GuardVerifier
from ..capture.guards import read_saved_guards
from ..capture.program import check_ranges, get_size_range, get_user_inputs
from ..capture.randomness import remove_random_nodes
from ..capture.shape_space import ShapeSpace
from ..capture.translate import translate_program
from ..patching import patch_environment
from .base import ModuleSource

_PICKLED_MEMBER = re.compile(r"custom_obj|opaque_obj|aotinductor")


class ProgramSource(ModuleSource):
    def __init__(self, path: Path, trust_code: bool) -> None:
        self._program = _load_program(path, trust_code)
        if not self._program.example_inputs:
            raise InputError(f"{path} was saved without its example inputs.")
        module, (args, kwargs) = self._program.module(check_guards=False), self._program.example_inputs
        example = inspect.signature(module.forward).bind(*args, **kwargs).arguments
        super().__init__(path.name, module, example, borrowed=False)
        self.has_user_example, self._all_outputs = True, list[str]()
        if any((w.is_floating_point() and w.dtype != torch.float32) or not w.is_cpu for w in module.parameters()):
            raise InputError(f"{path} must be exported from an FP32 model on the CPU.")

    def create_profile(self, shapes: Sequence[ShapeOption]) -> list[InputSpec]:
        defaults = []
        for node, (name, array) in zip(get_user_inputs(self._program), self.example.items(), strict=True):
            axes = []
            for axis, size in enumerate(node.meta["val"].shape):
                low, high = get_size_range(self._program, size) or (array.shape[axis],) * 2
                default_range = (
                    DEFAULT_BATCH if axis == 0 else (1, array.shape[axis], max(array.shape[axis], DEFAULT_SEQUENCE[2]))
                )
                axes.append(tuple(int(min(max(size, low), high)) for size in default_range))
            defaults.append(InputSpec.from_axes(name, array.dtype.name, axes))
        profile = resolve_profile(defaults, shapes)
        check_ranges(self._program, profile)
        return profile

    def select_outputs(self, names: Sequence[str] | None) -> None:
        super().select_outputs(names)
        self._all_outputs = list(self.adapter.output_names) if names else []

    def capture_graph(self, sizes: ShapeSpace) -> ir.Model:
        GuardVerifier(sizes, self.run_reference).check_saved(read_saved_guards(self._program, sizes.profile))
        self.example_output_shapes  # noqa: B018 - Sets the output names.
        if self.eager_runner.half_precision_locations:  # A second trace removes the casts.
            return super().capture_graph(sizes)
        remove_random_nodes(self._program, self.adapter.output_indices)
        model = translate_program(self._program, list(self.example), self._all_outputs or self.adapter.output_names)
        select_outputs(model, self.adapter.output_indices)
        return model


def _load_program(path: Path, trust_code: bool) -> torch.export.ExportedProgram:
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            configs = b"".join(archive.read(name) for name in names if name.endswith("_config.json"))
        if not trust_code and (re.search(rb'"use_pickle":\s*true', configs) or any(map(_PICKLED_MEMBER.search, names))):
            raise InputError(f"{path} holds pickled objects or compiled code. Pass `trust_code=True` if you trust it.")
        # torch falls back to a full unpickling of the example inputs unless this forbids it.
        with patch_environment({} if trust_code else {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1"}):
            return torch.export.load(path)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{path} is not a program that torch.export.save wrote, or needs `trust_code=True` to unpickle it. "
            f"{summarize_exception(error)}"
        ) from error
