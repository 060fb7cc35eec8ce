"""Convert the stock export to INT8 or FP16 with a peer tool. Runs in ModelOpt's environment, without actforge.

quantize.py onnxruntime|modelopt METHOD|fp16 IN.onnx SAMPLES.npz OUT.onnx
"""

from __future__ import annotations

import sys

import numpy as np
import onnx

WEIGHTED_OP_TYPES = ["Conv", "MatMul", "Gemm"]


def convert_with_onnxruntime(method: str, source: str, samples: dict[str, np.ndarray], output_path: str) -> None:
    if method == "fp16":
        from onnxruntime.transformers.float16 import convert_float_to_float16

        onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), output_path)
        return
    from onnxruntime import quantization

    count = len(next(iter(samples.values())))
    feeds = ({name: array[index : index + 1] for name, array in samples.items()} for index in range(count))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(feeds, None)

    quantization.quantize_static(
        source,
        output_path,
        Reader(),
        op_types_to_quantize=WEIGHTED_OP_TYPES,
        per_channel=True,
        calibrate_method=quantization.CalibrationMethod[method],
        extra_options={
            "ActivationSymmetric": True,
            "QuantizeBias": False,
            "MatMulConstBOnly": True,
            "OpTypesToExcludeOutputQuantization": WEIGHTED_OP_TYPES,
        },
    )


def convert_with_modelopt(method: str, source: str, samples: dict[str, np.ndarray], output_path: str) -> None:
    if method == "fp16":
        from modelopt.onnx.autocast import convert_to_mixed_precision

        np.savez(f"{output_path}.npz", **{name: array[:2] for name, array in samples.items()})
        onnx.save(
            convert_to_mixed_precision(source, keep_io_types=True, calibration_data=f"{output_path}.npz"), output_path
        )
        return
    from modelopt.onnx.quantization import quantize

    shapes = ",".join(f"{name}:{'x'.join(map(str, (1, *array.shape[1:])))}" for name, array in samples.items())
    quantize(
        source,
        calibration_data=samples,
        calibration_method=method,
        calibration_shapes=shapes,
        calibration_eps=["cpu"],
        output_path=output_path,
    )


if __name__ == "__main__":
    tool, method, source, file, output_path = sys.argv[1:]
    {"onnxruntime": convert_with_onnxruntime, "modelopt": convert_with_modelopt}[tool](
        method, source, dict(np.load(file)), output_path
    )
