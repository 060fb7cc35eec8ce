"""Fake ONNX Runtime CUDA provider, backed by the CPU provider. Softsign has no kernel and falls back to the CPU."""

import json
import pathlib

from . import log_event, settings

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


def patch_module(ort):
    class InferenceSession(ort.InferenceSession):
        def __init__(self, model, sess_options=None, providers=(), **options):
            self._on_cuda = any(provider[0] == CUDA for provider in providers)
            super().__init__(model, sess_options, [CPU], **options)

        def get_providers(self):
            return [CUDA, CPU] if self._on_cuda else [CPU]

        def end_profiling(self):
            path = pathlib.Path(super().end_profiling())
            events = json.loads(path.read_bytes())
            for event in events:
                if self._on_cuda and event["args"].get("op_name") not in (None, "Softsign"):
                    event["args"]["provider"] = CUDA
            path.write_text(json.dumps(events))
            return str(path)

    def create_value(array, device_type="cpu", device_id=0, create=ort.OrtValue.ortvalue_from_numpy):
        log_event(f"uploaded to {device_type}")
        return create(array)

    if settings.arch:
        ort.InferenceSession, ort.OrtValue.ortvalue_from_numpy = InferenceSession, staticmethod(create_value)
        ort.preload_dlls = lambda: None
