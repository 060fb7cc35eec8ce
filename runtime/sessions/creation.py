"""Create ONNX Runtime sessions on the CPU and CUDA providers."""

from __future__ import annotations

import importlib.metadata
import os
import re
from pathlib import Path

import onnxruntime as ort

from ..errors import UnavailableError

CPU_PROVIDER, CUDA_PROVIDER = "CPUExecutionProvider", "CUDAExecutionProvider"


def create_session_options(optimized: bool) -> ort.SessionOptions:
    if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":  # It has no effect if ONNX Runtime was imported before actforge.
        ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.log_severity_level = 4  # Errors are raised as exceptions.
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def create_session(
    model_path: Path,
    *,
    cuda: bool = False,
    optimized: bool = True,
    threads: int | None = None,
    stream: int = 0,
    profile_prefix: Path | None = None,
    shares_cores: bool = False,
) -> ort.InferenceSession:
    """Create a session with ONNX Runtime's default options, except that TF32 is disabled to keep FP32 accuracy.

    With `shares_cores`, its threads stop spinning after each run, so that another session can be timed in alternation.
    """
    options, provider = create_session_options(optimized), (CPU_PROVIDER, {})
    options.intra_op_num_threads = threads or 0
    if shares_cores:
        options.add_session_config_entry("session.force_spinning_stop", "1")
    if profile_prefix:
        options.enable_profiling, options.profile_file_prefix = True, str(profile_prefix)
    if cuda:
        load_cuda_libraries()
        provider = CUDA_PROVIDER, {"use_tf32": "0"} | ({"user_compute_stream": str(stream)} if stream else {})
    session = ort.InferenceSession(str(model_path), options, [provider])
    session.disable_fallback()
    if provider[0] not in session.get_providers():
        raise UnavailableError(f"ONNX Runtime could not start its CUDA provider. {_explain_missing_provider()}")
    return session


def load_cuda_libraries() -> None:
    if CUDA_PROVIDER not in ort.get_available_providers():
        raise UnavailableError("This ONNX Runtime is built for CPUs only. Replace it with onnxruntime-gpu.")
    ort.preload_dlls()


def _explain_missing_provider() -> str:
    built_for = str(getattr(ort, "cuda_version", "")).partition(".")[0]
    wheels = (item for item in importlib.metadata.distributions() if re.match("nvidia.cuda.runtime", item.name or ""))
    installed = sorted({wheel.version.partition(".")[0] for wheel in wheels})
    if installed and built_for and built_for not in installed:
        return (
            f"onnxruntime-gpu {ort.__version__} is built for CUDA {built_for}, and the CUDA libraries here are "
            f"version {installed[-1]}. Install an onnxruntime-gpu that is built for CUDA {installed[-1]}."
        )
    return 'It needs the CUDA and cuDNN libraries, which `pip install "onnxruntime-gpu[cuda,cudnn]"` installs.'
