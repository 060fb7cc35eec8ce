"""`make gpu`: run every check that needs a GPU, offline and in under sixteen minutes, and write one results file.

Each step is a subprocess with a timeout, and a failure does not stop the others. If no TensorRT build supports the GPU,
the steps that need one are skipped; the Triton kernel and calibration steps still run.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
_MAX_OUTPUT_LINES = 200
"""Enough for the catalog's table, or for pytest's summary."""

CALIBRATION_SCRIPT = """
import actforge
from actforge.exporters.settings import is_gpu_usable
assert is_gpu_usable(), "torch cannot use this GPU"
result = actforge.export("swiglu", hidden=1024, precision="int8", max_samples=256, out={out!r})
print(actforge.validate(result, require="simulation").bundle.manifest.verdict.checks[0].describe())
"""


@dataclass
class Step:
    name: str
    timeout: float
    arguments: list[str]
    """Command-line arguments for the Python interpreter."""
    needs_tensorrt: bool = False


def create_steps(directory: Path) -> list[Step]:
    """Return the steps, whose timeouts sum to 920 seconds. The catalog gets over 4 seconds for each entry."""
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    files = [str(file) for file in sorted(REPOSITORY.glob("tests/**/test_*.py")) if "mark.gpu" in file.read_text()]
    catalog = f"deploy --all --precision fp32,fp16,int8 --require engine --out {shlex.quote(str(directory / 'all'))}"
    return [
        Step("kernel tests", 75, [*pytest, "-m", "kernels", *files]),
        Step("calibration", 40, ["-c", CALIBRATION_SCRIPT.format(out=str(directory / "calibrated"))]),
        Step("engine tests", 100, [*pytest, "-m", "gpu and not kernels", *files], needs_tensorrt=True),
        Step("catalog", 220, ["-m", "actforge", *shlex.split(catalog)], needs_tensorrt=True),
        Step("plans against the clock", 60, ["benchmarks/gpu.py", "plans"], needs_tensorrt=True),
        Step("kernel speed", 75, ["benchmarks/gpu.py", "kernels"]),
        Step("engine speed", 80, ["benchmarks/gpu.py", "engines"], needs_tensorrt=True),
        Step("model speed", 270, ["benchmarks/gpu_models.py"], needs_tensorrt=True),
    ]


def run_with_timeout(arguments: list[str], timeout: float, environment: dict[str, str]) -> tuple[str, str]:
    """Return the outcome and the process's output up to its exit or `timeout`."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        options = {"stdout": output, "stderr": output, "cwd": REPOSITORY, "env": environment}
        process = subprocess.Popen([sys.executable, *arguments], start_new_session=True, **options)
        try:
            outcome = f"failed with exit code {code}" if (code := process.wait(timeout)) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        return outcome, output.read()


def create_offline_environment(directory: Path) -> dict[str, str]:
    """Return an environment that imports this checkout, whether or not it is installed."""
    (directory / "actforge").symlink_to(REPOSITORY)
    path = os.pathsep.join(filter(None, (str(directory), os.environ.get("PYTHONPATH"))))
    return os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}


def format_section(title: str, text: str) -> str:
    return f"\n## {title}\n\n" + "".join(f"    {line.rstrip()}\n" for line in text.splitlines()[-_MAX_OUTPUT_LINES:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-results.md"))
    parser.add_argument("--only", nargs="*", help="names of the steps to run")
    parser.add_argument("--limit", type=float, help="timeout in seconds, overriding each step's default")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        environment = create_offline_environment(Path(directory))
        outcome, text = run_with_timeout(["-m", "actforge", "doctor", "--json"], 20, environment)
        if outcome != "passed" or not (diagnostics := json.loads(text[text.index("{") :]))["gpu"]:
            raise SystemExit(f"This needs an NVIDIA GPU, and actforge's requirements. `actforge doctor` says:\n{text}")
        table = f"# Results on {diagnostics['gpu']}\n\n| Step | Outcome | Seconds |\n|---|---|---|\n"
        details, failed = format_section("This machine", text), False
        for step in (step for step in create_steps(Path(directory)) if not args.only or step.name in args.only):
            start, (outcome, text) = time.monotonic(), ("left out, since no TensorRT serves this GPU", "")
            if diagnostics["runs_engines"] or not step.needs_tensorrt:
                outcome, text = run_with_timeout(step.arguments, args.limit or step.timeout, environment)
                failed |= outcome != "passed"
                details += format_section(step.name.capitalize(), text)
            table += (line := f"| {step.name} | {outcome} | {time.monotonic() - start:.0f} |\n")
            print(line, end="", flush=True)
            args.out.write_text(table + details)
    print(f"See {args.out}.")
    sys.exit(failed)


if __name__ == "__main__":
    main()
