"""Each error of capture names its real cause, and the option that it suggests works."""

import ast
import re

import numpy as np
import onnx_ir as ir
import pytest
import torch
from support import FunctionModule, parse_onnx_text, sample_normal
from torch import nn

import actforge

EXAMPLE = torch.from_numpy(sample_normal(2, 8, 4))
SHAPES = {"min_shapes": "x:1x2x4", "opt_shapes": "x:2x8x4", "max_shapes": "x:4x40x4"}
TABLE = torch.from_numpy(sample_normal(16, 4))
LINE = r"at \S*test_capture_errors.py:\d+"
slow = pytest.mark.slow


def get_error_message(source, example=EXAMPLE, **options):
    with pytest.raises(actforge.InputError) as exception_info:
        actforge.export(source, example, precision="fp32", **options)
    return str(exception_info.value)


def parse_suggested_options(message):
    return {name: ast.literal_eval(value) for name, value in re.findall(r"`(\w+)=([^`]+)`", message.splitlines()[-1])}


def assert_suggestion_passes(message, source, example=EXAMPLE, **options):
    options |= parse_suggested_options(message)
    assert actforge.deploy(source, example, precision="fp32", backend="onnxruntime-cpu", **options).passed


def add_table(x):
    return x + TABLE[: x.shape[1]]


def assert_short(x):
    assert x.shape[1] <= 16, "The sequence is too long."
    return x * 2


@pytest.mark.parametrize(
    ("model", "shapes"),
    [
        (FunctionModule(add_table), {"opt_shapes": "x:2x20x4"}),
        (FunctionModule(lambda x, table: x + table(torch.arange(x.shape[1])), nn.Embedding(16, 4)), {}),
        pytest.param(FunctionModule(add_table), {}, marks=slow),
        pytest.param(FunctionModule(add_table), {"opt_shapes": "x:2x16x4"}, marks=slow),
        pytest.param(FunctionModule(assert_short), {}, marks=slow),
    ],
    ids=["opt shape", "embedding", "max shape", "opt shape at the limit", "assertion"],
)
def test_shape_past_a_position_table_is_told_the_limit_and_the_option(model, shapes):
    message = get_error_message(model, **SHAPES | shapes)
    assert re.match(rf"The model accepts a size of at most 16 on axis 1 of input 'x'\..*{LINE}", message)
    assert parse_suggested_options(message)["max_shapes"] == "x:4x16x4"
    assert_suggestion_passes(message, model, **SHAPES | shapes)


@slow
@pytest.mark.parametrize(
    ("function", "limit"),
    [
        (lambda x: x.unfold(1, 5, 1).sum(-1), "a size of at least 5"),
        (lambda x: x + TABLE[:8], "only the size 8"),
        (lambda x: x.reshape(x.shape[0], -1, 4, 4).sum(2), "only some sizes"),
    ],
)
def test_other_size_limits_are_told_apart(function, limit):
    shapes = SHAPES | {"opt_shapes": "x:2x9x4"} if "only" in limit else SHAPES
    message = get_error_message(FunctionModule(function), **shapes)
    assert message.startswith(f"The model accepts {limit} on axis 1 of input 'x'")
    assert_suggestion_passes(message, FunctionModule(function), **shapes)


@slow
@pytest.mark.parametrize(
    ("function", "start"),
    [
        (lambda x: x + TABLE[:8], "The model accepts only the size 8 on axis 1"),
        (lambda x: x * sum(range(x.shape[1])), "Axis 1 of input 'x' should range from 2 to 40"),
    ],
)
def test_size_that_the_trace_makes_constant_is_told_the_static_shapes(function, start):
    message = get_error_message(FunctionModule(function), **SHAPES)
    assert message.startswith(start)
    assert parse_suggested_options(message) == {"min_shapes": "x:1x8x4", "max_shapes": "x:4x8x4"}


@slow
def test_limit_of_a_transformers_model_applies_to_each_input():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=32, max_position_embeddings=24, **sizes))
    example = {"input_ids": torch.randint(32, (2, 6)), "attention_mask": torch.ones(2, 6, dtype=torch.int64)}
    message = get_error_message(model, example, max_shapes="input_ids:4x100")
    assert "at most 24 on axis 1 of input 'input_ids'" in message
    assert parse_suggested_options(message) == {"max_shapes": "input_ids:4x24,attention_mask:4x24"}


def test_limit_of_an_onnx_file():
    body = "n = Shape<start=1>(x)  part = Slice(table, zero, n)  y = Add(x, part)"
    constants = {"table": sample_normal(16), "zero": np.int64([0])}
    ir.save(parse_onnx_text(f"net (float[2, n] x) => (float[2, n] y) {{ {body} }}", constants=constants), "net.onnx")
    message = get_error_message("net.onnx", None, min_shapes="x:2x2", opt_shapes="x:2x30", max_shapes="x:2x40")
    assert "at most 16 on axis 1" in message
    assert parse_suggested_options(message) == {"opt_shapes": "x:2x16", "max_shapes": "x:2x16"}


def test_model_that_fails_on_its_example_is_said_to_fail_in_pytorch():
    message = get_error_message(nn.Sequential(nn.Linear(5, 4)))
    assert message.startswith("The model fails in PyTorch on its example inputs input:2x8x4 in module 0 (Linear).")


def test_failure_of_only_the_fp32_copy_is_not_blamed_on_pytorch():
    model = FunctionModule(lambda x, layer: layer(x.double()), nn.Linear(4, 4).double())
    assert re.match(
        rf"The model runs as you passed it.*copy in FP32.*parts.0 \(Linear\) {LINE}", get_error_message(model)
    )


def test_unreadable_output_is_not_blamed_on_pytorch():
    assert get_error_message(FunctionModule(lambda x: x.to_sparse())).startswith("actforge cannot convert")


def test_failure_only_in_eval_mode_is_not_blamed_on_pytorch():
    model = FunctionModule(lambda x, layer: x if layer.training else layer(x), nn.Linear(5, 4))
    assert get_error_message(model.train()).startswith("The model runs as you passed it")


def test_rejected_sample_values_are_not_blamed_on_the_shape():
    def check_range(x):
        if not torch.compiler.is_exporting() and x.max() > 50:
            raise ValueError("x is not normalized.")
        return x * 2

    message = get_error_message(FunctionModule(check_range), data=sample_normal(32, 8, 4) * 100)
    assert re.match(rf"The model rejects the inputs x:\dx8x4 {LINE}.*not normalized.\n.*values are the cause", message)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: torch.from_numpy(x.numpy() * 2), r"numpy\(\) is not supported"),
        (lambda x: x * float(x.sum()), "depend on tensor values"),
        (lambda x: x[x > 0].split(2)[0], "depend on tensor values"),
    ],
)
def test_failure_under_tracing_says_that_the_model_runs(function, cause):
    message = get_error_message(FunctionModule(function))
    assert re.match(rf"The model runs in PyTorch, but cannot be captured {LINE}.*{cause}", message)
    assert not re.search(r"\b[su]\d+\b|(this|that) line", message)


def test_line_of_interactive_code_is_named():
    function = eval(compile("lambda x: x if x.sum() > 0 else -x", "<stdin>", "eval"))
    assert "cannot be captured at <stdin>:1. " in get_error_message(FunctionModule(function))


def test_line_of_a_torch_layer_is_named_if_the_model_has_no_other_code():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1)
    message = get_error_message(encoder, {"src": EXAMPLE, "mask": nn.Transformer.generate_square_subsequent_mask(8)})
    assert re.search(r"cannot be captured at \S*transformer.py:\d+: `.*depend on tensor values", message)


def test_untranslated_operator_is_located_at_its_own_call():
    model = nn.Sequential(FunctionModule(lambda x: x.cummax(1).values))
    assert re.match(rf"The operator cummax in module 0 {LINE}.* has no ONNX translation. Use", get_error_message(model))


@pytest.mark.parametrize(
    ("function", "option_names"),
    [
        (lambda x: x * 2 if x.shape[1] ** 0.5 > 4 else x + 0, {"shape_rule"}),
        pytest.param(
            lambda x: x * 2 if (x.shape[1] * x.shape[0]) ** 0.5 > 6.5 else x + 0,
            {"min_shapes", "max_shapes"},
            marks=slow,
        ),
    ],
)
def test_branch_error_shows_two_shapes_and_no_guard_expression(function, option_names):
    message = get_error_message(FunctionModule(function), **SHAPES)
    assert re.search(rf"{LINE}.*cannot serve both x:2x8x4 and x:\dx\d+x4", message)
    assert "sym_float" not in message
    assert parse_suggested_options(message).keys() == option_names
    assert_suggestion_passes(message, FunctionModule(function), **SHAPES)
