"""Translate an exported program to an FP32 ONNX graph whose nodes record their PyTorch module paths."""

from __future__ import annotations

import ast
import copy
import functools
import operator
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from torch._export import utils as export_utils
from torch.onnx._internal.exporter import _fx_passes
from torch.onnx._internal.exporter._errors import DispatchError
from torch.onnx._internal.exporter._registration import ONNXRegistry

from ...graphs import cleanup, edit
from ...runtime.bundle.onnx_io import ArrayTensor
from ...runtime.errors import InputError, summarize_exception
from ..patching import patch_attribute
from . import blocks, marks, source_location
from .program import describe_symbolic_failure
from .rewrites import detection, fake_quantization, half_precision, reductions
from .rewrites.dispatch import RECURRENT_OPERATORS, use_loop_decompositions
from .rewrites.targets import replace_targets

_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
_TRACE_KEY = "pkg.torch.onnx.stack_trace"
_MAX_DETAIL_LENGTH = 300
"""In characters. The exporter's messages go on to print signatures and graphs."""
_TRANSLATIONS = (
    blocks.TRANSLATIONS
    | marks.TRANSLATIONS
    | fake_quantization.TRANSLATIONS
    | detection.TRANSLATIONS
    | reductions.TRANSLATIONS
)
_load_default_registry = functools.cache(ONNXRegistry.from_torchlib)
_decompose_with_registry = _fx_passes.decompose_with_registry
_load_operators = functools.cache(getattr(export_utils, "_materialize_cpp_cia_ops", lambda: None))
"""torch looks up every composite operator about 60 times per export. Once per process is equivalent."""


def translate_program(
    program: torch.export.ExportedProgram, input_names: Sequence[str], output_names: Sequence[str]
) -> ir.Model:
    """Translate `program`, which is modified in place and cannot be reused."""
    replace_targets(program.graph)
    block_groups = blocks.collapse_repeats(program)
    try:
        with (
            use_loop_decompositions(any(node.target in RECURRENT_OPERATORS for node in program.graph.nodes)),
            patch_attribute(ONNXRegistry, "from_torchlib", staticmethod(_copy_default_registry)),
            patch_attribute(_fx_passes, "decompose_with_registry", _decompose_if_needed),
            patch_attribute(export_utils, "_materialize_cpp_cia_ops", _load_operators, create=True),
        ):
            exported = torch.onnx.export(
                program,
                opset_version=cleanup.OPSET,
                custom_translation_table=_TRANSLATIONS,
                optimize=False,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise InputError(_describe_failure(error)) from error
    assert exported is not None
    model = exported.model
    passes.InlinePass()(model)
    keep_module_paths(model)
    half_precision.promote_initializers(model.graph)
    cleanup.fold_constants(model)
    _fill_module_paths(model.graph)
    blocks.expand_repeats(model.graph, block_groups)
    passes.IdentityEliminationPass()(model)
    marks.convert_to_standard_ops(model)
    for value in list(model.graph.initializers.values()):
        assert value.const_value is not None
        value.const_value = ArrayTensor(value.const_value.numpy(), value.const_value.dtype)
        if (name := source_location.strip_adapter_prefix(edit.get_name(value))) not in model.graph.initializers:
            value.name = name
    passes.OutputFixPass()(model)
    names = dict(zip([*model.graph.inputs, *model.graph.outputs], [*input_names, *output_names], strict=True))
    for value in (*model.graph.initializers.values(), *(value for node in model.graph for value in node.outputs)):
        if value not in names and value.name in names.values():
            value.name = f"{value.name}.inner"
    for value, name in names.items():
        value.name = name
    return model


def _copy_default_registry(opset_version: int) -> ONNXRegistry:
    """Copy the cached registry. Parsing all translations on each call would dominate a small model's export time."""
    registry = copy.copy(_load_default_registry(opset_version))
    registry.functions = {target: list(overloads) for target, overloads in registry.functions.items()}
    return registry


def _decompose_if_needed(program: torch.export.ExportedProgram, registry: ONNXRegistry) -> torch.export.ExportedProgram:
    """Decomposition retraces the whole program, so skip it if it would change no operator."""

    def is_preserved(target: Any) -> bool:
        if not isinstance(target, torch._ops.OpOverload):
            return target is operator.getitem
        is_preservable = (
            target is torch.ops.aten.flatten.using_ints
            or not export_utils._is_cia_op(target)
            or export_utils._is_preservable_cia_op(target)
        )
        return is_preservable and not target._schema.is_mutable and registry.is_registered(target)

    is_final = all(is_preserved(node.target) for node in program.graph.nodes if node.op == "call_function")
    return program if is_final else _decompose_with_registry(program, registry)


def keep_module_paths(model: ir.Model) -> None:
    """Keep each node's module path. Remove the exporter's other metadata, which contains local file paths."""
    traces = model.meta.setdefault(source_location.STACK_TRACES_KEY, {})
    for graph in model.graphs():
        graph.metadata_props.clear()
        for value in (*graph.inputs, *graph.initializers.values()):
            value.metadata_props.clear()
        for node in graph:
            scopes, trace = node.metadata_props.get(_SCOPES_KEY), node.metadata_props.get(_TRACE_KEY, "")
            node.metadata_props.clear()
            if scopes:
                paths = [path for path in ast.literal_eval(scopes)[:-1] if not path.startswith("_empty_nn_module")]
                node.metadata_props[edit.MODULE_KEY] = source_location.strip_adapter_prefix(paths[-1]) if paths else ""
            traces.setdefault((edit.get_module_path(node), node.op_type), trace)
            for value in node.outputs:
                value.metadata_props.clear()


def _fill_module_paths(graph: ir.Graph) -> None:
    """Assign each node that constant folding created to the module of its first consumer."""
    for node in reversed(graph):
        consumers = node.successors()
        module = node.metadata_props.get(edit.MODULE_KEY, edit.get_module_path(consumers[0]) if consumers else "")
        node.metadata_props.clear()
        node.metadata_props[edit.MODULE_KEY] = module


def _describe_failure(error: BaseException) -> str:
    cause, subject = error, "The model"
    while cause.__cause__ is not None:
        cause = cause.__cause__
    if node := source_location.find_failed_node(error):
        subject = f"The operator {source_location.get_operator_name(node)}{source_location.locate_fx_node(node)}"
    if symbolic_cause := describe_symbolic_failure(cause):
        return f"{subject} cannot be captured. {symbolic_cause}"
    detail = "" if isinstance(cause, DispatchError) else f" {summarize_exception(cause)[:_MAX_DETAIL_LENGTH]}\n"
    return f"{subject} has no ONNX translation.{detail or ' '}Use other operators, or leave it out of the model."
