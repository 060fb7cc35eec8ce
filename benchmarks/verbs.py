"""Time each subcommand as a subprocess, and then as an API call with all imports already loaded.

DATA holds photos/calibration and text/calibration.txt.
"""

import argparse
import tempfile
import time
from pathlib import Path

from measure import ACTFORGE, print_header, print_row, run_process

import actforge

SUBCOMMANDS = ("inspect", "export", "build", "validate", "explain", "package", "deploy")
CASES = [
    ("gelu", "fp16", None),
    ("timm:resnet18.a1_in1k", "int8", "photos/calibration"),
    ("hf:intfloat/e5-small-v2", "fp16", "text/calibration.txt"),
    ("hf:distilbert/distilgpt2", "int8", "text/calibration.txt"),
]


def time_subcommand(subcommand: str, target: str, options: dict[str, str]) -> str:
    process = run_process(*ACTFORGE, subcommand, target, *(f"--{name}={value}" for name, value in options.items()))
    start = time.perf_counter()
    getattr(actforge, subcommand)(target, **options)
    return f"{process.seconds:.1f}, {time.perf_counter() - start:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    args = parser.parse_args()
    print_header("Model", *(f"`{subcommand}`" for subcommand in SUBCOMMANDS))
    for source, precision, data in CASES:
        actforge.inspect(source)  # Warm-up: loads the imports and downloads the weights.
        with tempfile.TemporaryDirectory() as directory:
            out = f"{directory}/out"
            export_arguments = (
                source,
                {"precision": precision, "out": out} | ({"data": str(args.data / data)} if data else {}),
            )
            calls = {
                "inspect": (source, {}),
                "export": export_arguments,
                "deploy": export_arguments,
                "package": (out, {"triton": directory}),
            }
            cells = [time_subcommand(subcommand, *calls.get(subcommand, (out, {}))) for subcommand in SUBCOMMANDS]
        print_row([f"{source.rpartition('/')[2].removeprefix('timm:')}, {precision.upper()}", *cells])


if __name__ == "__main__":
    main()
