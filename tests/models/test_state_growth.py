"""Static growth analysis of recurrent states, compared with long rollouts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import parse_onnx_text, sample_normal

from actforge.graphs.precision.autocast.state.growth import GrowthAnalysis
from actforge.graphs.precision.measurements import TensorRange

STEP_COUNT = 4096


def analyze_growth(body, **constants):
    """Return the degree of each tensor by name, and the names of the tensors that calibration cannot cover."""
    model = parse_onnx_text(
        "g (float[4] x, float[4] s, float[4] n) => (float[4] next_s, float[4] next_n) "
        f"{{ next_n = Add(n, one)\n gate = Sigmoid(x)\n {body} }}",
        constants={name: np.asarray(x, np.float32) for name, x in (constants | {"one": 1}).items()},
    )
    graph = model.graph
    updates = dict(zip(graph.inputs[1:], graph.outputs, strict=True))
    analysis = GrowthAnalysis(graph, updates, {"gate": TensorRange(1, 0.5)}, STEP_COUNT)
    return {x.name: degree for x, degree in analysis.degrees.items()}, {x.name for x in analysis.uncalibrated}


@given(st.sampled_from([0, 0.5, -0.9, 0.99, 0.999, 0.9999, 0.99999, 1]), st.integers(0, 99), st.booleans())
def test_linear_state_reported_as_calibrated_has_converged(decay, seed, uses_matrix):
    basis = np.linalg.qr(sample_normal(4, 4, seed=seed).astype(np.float64))[0] if uses_matrix else np.eye(4)
    matrix = basis @ np.diag([decay, 0.1, 0.2, 0.3]) @ basis.T
    body = f"carry = {'MatMul' if uses_matrix else 'Mul'}(s, w)\n next_s = Add(carry, x)"
    degrees, uncalibrated = analyze_growth(body, w=matrix if uses_matrix else np.diag(matrix))
    calibrated_value, long_run_value = (
        sum(decay**step for step in range(count)) for count in (STEP_COUNT, 20 * STEP_COUNT)
    )
    assert ("s" in degrees) == (long_run_value > 4 * calibrated_value)
    assert ("s" in uncalibrated) == (long_run_value > 1.06 * calibrated_value)


@pytest.mark.parametrize(
    ("body", "degree"),
    [
        ("next_s = Add(s, x)", 1),
        ("next_s = Add(s, n)", 2),
        ("a = Mul(gate, s)\n next_s = Add(a, x)", 1),
        ("a = Sub(s, x)\n b = Mul(gate, a)\n next_s = Add(x, b)", 0),
        ("a = Sub(one, gate)\n b = Mul(a, x)\n c = Mul(s, gate)\n next_s = Add(b, c)", 0),
        ("a = Sub(x, s)\n b = Div(a, next_n)\n next_s = Add(s, b)", 0),
        ("next_s = Max(s, x)", 0),
    ],
)
def test_accumulators_grow_and_interpolations_do_not(body, degree):
    degrees, uncalibrated = analyze_growth(body)
    assert (degrees.get("s", 0), "s" in uncalibrated) == (degree, degree > 0)


def test_mean_is_bounded_and_unsaturated_function_of_a_counter_is_uncalibrated():
    degrees, uncalibrated = analyze_growth("next_s = Add(s, x)\n mean = Div(next_s, next_n)\n ramp = Tanh(n)")
    assert not {"mean", "ramp"} & set(degrees)
    assert {"mean", "ramp"} & uncalibrated == {"ramp"}
