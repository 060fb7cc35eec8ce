"""A softmax on ONNX Runtime's kernel. Without AVX-512, NumPy's `exp` alone takes over twice as long."""

from __future__ import annotations

import functools

import numpy as np
import onnx.parser
import onnxruntime as ort

from .creation import CPU_PROVIDER, create_session_options

_MODEL = '<ir_version: 9, opset_import: ["" : 17]> softmax (float[N] x) => (float[N] y) { y = Softmax(x) }'


def compute_softmax(scores: np.ndarray) -> np.ndarray:
    """`scores` is a vector of float32. A score of -inf gives exactly 0."""
    return np.asarray(_create_softmax_session().run(["y"], {"x": scores})[0])


@functools.cache
def _create_softmax_session() -> ort.InferenceSession:
    options = create_session_options(optimized=False)
    options.intra_op_num_threads = 1
    return ort.InferenceSession(onnx.parser.parse_model(_MODEL).SerializeToString(), options, [CPU_PROVIDER])
