"""Batch rows are reported as independent only if the graph structure guarantees it."""

import numpy as np
import pytest
import timm
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from language_models import create_tiny_model, create_token_data
from support import FunctionModule, create_seeded, parse_onnx_text, sample_normal
from torch import nn

import actforge
from actforge.exporters.calibration.interpreter import Interpreter
from actforge.exporters.calibration.row_dependence import has_independent_rows

CONSTANTS = {f"axis{axis}": np.int64([axis]) for axis in range(3)}
CONSTANTS |= {"cube": np.int64([3, 3, 3]), "flat": np.int64([9, 3]), "order": np.int64([1, 2, 0])}
CONSTANTS |= {"weight": sample_normal(3, 3)}
STEPS = [
    "{y} = Tanh({x})",
    "{y} = Mul({x}, x)",
    "{y} = MatMul({x}, weight)",
    "{y} = MatMul(weight, {x})",
    "{y} = MatMul({x}, x)",
    "{y} = Transpose <perm = [1, 0, 2]> ({x})",
    "{y} = Transpose <perm = [0, 2, 1]> ({x})",
    '{y} = Einsum <equation = "bij,cij->bci"> ({x}, x)',
    '{y} = Einsum <equation = "...ij,...kj->...ki"> ({x}, x)',
    "{y}_ = Reshape({x}, flat)\n{y}__ = MatMul({y}_, weight)\n{y} = Reshape({y}__, cube)",
    *(f"{{y}} = Softmax <axis = {axis}> ({{x}})" for axis in range(3)),
    *(f"{{y}} = Gather <axis = {axis}> ({{x}}, order)" for axis in range(3)),
    *(f"{{y}}_ = ReduceMean({{x}}, axis{axis})\n{{y}} = Add({{x}}, {{y}}_)" for axis in range(3)),
]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=4))
def test_analysis_matches_nan_propagation(steps):
    names = ["x", *(f"t{index}" for index in range(len(steps) - 1)), "y"]
    body = "\n".join(step.format(x=x, y=y) for step, x, y in zip(steps, names, names[1:], strict=False))
    model = parse_onnx_text(f"g (float[3,3,3] x) => (float[3,3,3] y) {{ {body} }}", constants=CONSTANTS)
    is_independent = True
    for row in range(3):
        x = sample_normal(3, 3, 3)
        x[row] = np.nan
        is_independent &= not np.isnan(np.delete(Interpreter(model).run({"x": x})[0].numpy(), row, 0)).any()
    assert has_independent_rows(model, {"x": sample_normal(3, 3, 3)}) == is_independent


def export_rows_flag(model, data):
    result = actforge.export(model.eval(), torch.from_numpy(data[:2]), data=data, precision="fp32")
    return result.bundle.manifest.independent_rows


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x.max(),
        pytest.param(lambda x: x * (x[:, :1].mean() > -100), marks=pytest.mark.slow),
        pytest.param(lambda x: x + (x.roll(1, 0) - 50).relu(), marks=pytest.mark.slow),
    ],
    ids=["maximum", "batch statistic", "neighbor"],
)
def test_dependence_not_observable_in_samples_is_detected(function):
    data = sample_normal(32, 8).clip(-1, 1)
    data[:, 0] = 1
    assert not export_rows_flag(FunctionModule(function), data)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "bert", "lstm", "cnn", "swin"])
def test_standard_models_have_independent_rows(family):
    if family in ("lstm", "cnn", "swin"):
        model = {
            "lstm": lambda: FunctionModule(
                lambda x, rnn: rnn(x.flatten(2))[0][:, -1], nn.LSTM(1024, 8, batch_first=True)
            ),
            "cnn": lambda: timm.create_model("test_efficientnet"),
            "swin": lambda: timm.models.SwinTransformer(32, embed_dim=8, depths=(2,), num_heads=(2,), window_size=4),
        }[family]
        assert export_rows_flag(create_seeded(model), sample_normal(16, 3, 32, 32))
        return
    model = create_tiny_model(family, use_cache=False)
    if family in ("gpt2", "bert"):
        model.config.is_decoder = False
        model = transformers.AutoModelForSequenceClassification.from_config(model.config).eval()
    data = create_token_data(model)
    result = actforge.export(model, {name: x[:2] for name, x in data.items()}, data=data, precision="fp32")
    assert result.bundle.manifest.independent_rows
