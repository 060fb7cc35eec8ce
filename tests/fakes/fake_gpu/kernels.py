"""Simulate an engine from its source graph, including TensorRT's known numerical deviations."""

import functools

import numpy as np
import onnx_ir as ir

from actforge.graphs import edit
from actforge.runtime.execution.simulation import Simulation, get_aliased_input

from . import settings

_ACCUMULATION_BLOCK_SIZE = 16


class SimulatedEngine:
    def __init__(self, path):
        self._model = model = ir.load(path)
        graph = model.graph
        self.inputs, self.outputs = [x.name for x in graph.inputs], [y.name for y in graph.outputs]
        self.tensors = {value.name: value for value in (*graph.inputs, *graph.outputs)}
        self.aliases = {y.name: x.name for y in graph.outputs if (x := get_aliased_input(y))}
        self._data_dependent = self.outputs[:1] if "late_sizes" in settings.faults else []
        self.capturable = not (self._data_dependent or list(graph.subgraphs()) or "uncapturable" in settings.faults)
        self._simulation, self.get_output_shapes = (
            Simulation(_simulate_compiler(model.clone())),
            functools.cache(self._compute_output_shapes),
        )

    def run(self, feed, generic):
        faulty = {"wrong", "wrong_generic" if generic else "wrong_specialised"} & set(settings.faults)
        outputs = self._simulation.run(feed)
        return {name: y * 1.5 if faulty else y for name, y in zip(self.outputs, outputs, strict=True)}

    def list_layers(self):
        def get_operand_types(node):
            return "i8i8" if all(edit.match_producer(x, "DequantizeLinear") for x in node.inputs[:2]) else "f16f16"

        gemms = [node for node in self._model.graph if node.op_type in ("Gemm", "MatMul", "Conv")]
        return [
            {"Metadata": f"[ONNX Layer: {x.name}]", "TacticName": f"xmma_{get_operand_types(x)}_f32"} for x in gemms
        ]

    def _compute_output_shapes(self, shapes):
        feed = {name: np.ones(shape, self.tensors[name].dtype.numpy()) for name, shape in shapes}
        outputs = zip(self.outputs, self._simulation.run(feed), strict=True)
        return {name: (-1, *y.shape[1:]) if name in self._data_dependent else y.shape for name, y in outputs}


def _simulate_compiler(model):
    for node in list(model.graph):
        if node.op_type in ("Gemm", "MatMul") and node.outputs[0].dtype == edit.HALF:
            sources = [edit.match_producer(value, "DequantizeLinear") for value in node.inputs[:2]]
            if all(sources):
                _cast_accumulators_to_fp16(node, *sources)
            elif "half_sums" in settings.faults and node.inputs[1].const_value is not None:
                _accumulate_in_fp16(node)
    return model


def _cast_accumulators_to_fp16(node, activation, weight):
    """With per-channel FP16 scales, TensorRT casts the unscaled integer accumulators to FP16."""
    scales = edit.get_const_array(weight.inputs[1])
    if scales.size > 1:
        op, attributes = edit.Tape(node), {name: item.value for name, item in node.attributes.items()}
        quantized = [op.Cast(source.inputs[0], to=edit.FLOAT) for source in (activation, weight)]
        accumulators = op.Cast(getattr(op, node.op_type)(*quantized, **attributes), to=edit.HALF)
        _replace_gemm(node, op, op.Mul(accumulators, scales * edit.get_const_array(activation.inputs[1])))


def _accumulate_in_fp16(node):
    weights, op, total = edit.get_const_array(node.inputs[1]), edit.Tape(node), None
    weights = weights.T if node.attributes.get_int("transB", 0) else weights
    for start in range(0, len(weights), _ACCUMULATION_BLOCK_SIZE):
        x = op.Slice(node.inputs[0], *(np.array([n]) for n in (start, start + _ACCUMULATION_BLOCK_SIZE, -1)))
        partial_sum = op.MatMul(x, weights[start : start + _ACCUMULATION_BLOCK_SIZE])
        total = partial_sum if total is None else op.Add(total, partial_sum)
    _replace_gemm(node, op, total)


def _replace_gemm(node, op, product):
    result = product if edit.get_optional_input(node, 2) is None else op.Add(product, node.inputs[2])
    for added in op.nodes:
        added.outputs[0].shape = None
    edit.replace_uses(node.outputs[0], result)
