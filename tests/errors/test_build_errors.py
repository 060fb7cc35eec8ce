"""TensorRT's errors, without its C++ conditions and source paths."""

import logging

import onnx_ir as ir
import pytest
import torch
from support import FunctionModule, parse_onnx_text

import actforge
from actforge.runtime.engine.diagnostics import summarize_message

UNSUPPORTED = "This operator, or this form of it, is not supported."


@pytest.mark.parametrize(
    ("message", "summary"),
    [
        ("node '/a/Det' (Det): false", f"node '/a/Det' (Det): {UNSUPPORTED}"),
        ("node 'a' (Pad): Assertion failed: inputs.at(1).is_weights()", f"node 'a' (Pad): {UNSUPPORTED}"),
        ("node 'a' (Resize): (antialias == 0) && \"No antialiasing.\"", "node 'a' (Resize): No antialiasing."),
        ('Assertion failed: convertDtype(x.elem_type(), &y) && "Failed to convert."', "Failed to convert."),
        (
            "node 'a' (ReduceMax): Assertion failed: status.is_success(): Found unsupported input type of BOOL",
            "node 'a' (ReduceMax): Found unsupported input type of BOOL",
        ),
        (
            "IBuilder::build: Error Code 4: API Usage Error (/TopK: K exceeds the maximum value allowed (3840). "
            "In processCheck at /_src/a.cpp:1066 In analyzeShapes at /_src/b.cpp:2825)",
            "/TopK: K exceeds the maximum value allowed (3840).",
        ),
        (
            "[graph.cpp::run::12] Error Code 2: Internal Error (Assertion a.size() > 0 failed. )",
            "An internal check failed.",
        ),
        ("Error Code 2: Internal Error (Assertion !n->empty() failed. No tactic for /Conv.)", "No tactic for /Conv."),
        ("The builder crashed: Segmentation fault", "The builder crashed: Segmentation fault"),
    ],
)
def test_message_keeps_only_the_node_and_the_reason(message, summary):
    assert summarize_message(message) == summary


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        ("(int16[2] x) => (int16[2] y) { y = Abs(x) }", "Failed to convert ONNX date type to TensorRT data type."),
        pytest.param(
            "(float[2, 2] x) => (float y) { [layer] y = Det(x) }",
            f"node 'layer' (Det): {UNSUPPORTED}",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_build_error_has_the_reason_and_the_debug_log_has_the_original(graph, reason, monkeypatch):
    ir.save(parse_onnx_text(f"net {graph}"), "net.onnx")
    records, logger = [], logging.getLogger("actforge")
    monkeypatch.setattr(logger, "debug", lambda template, *values: records.append(template % values))
    with pytest.raises(actforge.BuildError) as exception_info:
        actforge.build("net.onnx")
    assert str(exception_info.value).splitlines()[1:] == [f"  {reason}"]
    assert any("Assertion failed" in record or record.endswith(": false") for record in records)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: (x * 9).short().float(), "Cast operator .*int32"),
        (lambda x: x.flatten().sort().values, "TopK operator .*3,840"),
    ],
    ids=["int16", "fails only at the max shape"],
)
def test_unbuildable_operator_is_rejected_before_calibration(function, expected):
    with pytest.raises(actforge.InputError, match=f"cannot build the {expected}") as exception_info:
        actforge.deploy(FunctionModule(function), torch.randn(2, 200), precision="fp32")
    assert "test_build_errors.py" in str(exception_info.value)
