"""Deploy a generated model of over 2 GB, and report the peak memory of the process and its builder together."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from measure import ACTFORGE, print_header, print_row, run_process


def create_model() -> tuple[Any, Any]:
    import torch

    import actforge

    class Block(torch.nn.Sequential):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return x + super().forward(x)

    blocks = [Block(torch.nn.RMSNorm(2048), actforge.nn.SwiGLU(2048)) for _ in range(16)]
    return torch.nn.Sequential(*blocks), torch.randn(2, 2048)


def main() -> None:
    print_header("Weights", "Time", "Peak resident memory", "Without mapped files")
    with tempfile.TemporaryDirectory() as directory:
        result = run_process(*ACTFORGE, "deploy", f"{__file__}:create_model", "--precision", "fp32", "--out", directory)
        weight_bytes = Path(directory, "fp32/model.onnx.data").stat().st_size
    peaks = [
        f"{size / 1e9:.2f} GB, {size / weight_bytes:.2f}×" for size in (result.peak_bytes, result.peak_allocated_bytes)
    ]
    print_row([f"{weight_bytes / 1e9:.2f} GB", f"{result.seconds:.0f} s", *peaks])


if __name__ == "__main__":
    main()
