"""Time subprocesses, and print Markdown tables."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

ACTFORGE = (sys.executable, "-m", "actforge")
BENCHMARKS_DIRECTORY = Path(__file__).parent


@dataclass
class ProcessResult:
    seconds: float
    peak_bytes: int
    """The largest sum of resident memory over the process and its children, sampled 20 times a second."""
    peak_allocated_bytes: int
    """Like `peak_bytes`, but excluding memory-mapped files, which the OS can evict at any time."""
    code: int
    out: str
    err: str

    @property
    def resource_usage(self) -> str:
        return f"{self.seconds:.0f} s, {self.peak_bytes / 1e9:.1f} GB"


def run_process(*command: object, check: bool = True) -> ProcessResult:
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        start, peak_bytes, peak_allocated_bytes = time.perf_counter(), 0, 0
        process = psutil.Popen(list(map(str, command)), stdout=stdout, stderr=stderr, stdin=subprocess.DEVNULL)
        while process.poll() is None:
            try:
                memory_infos = [part.memory_info() for part in (process, *process.children(recursive=True))]
            except psutil.Error:
                continue
            peak_bytes = max(peak_bytes, sum(part.rss for part in memory_infos))
            peak_allocated_bytes = max(peak_allocated_bytes, sum(part.rss - part.shared for part in memory_infos))
            time.sleep(0.05)
        seconds = time.perf_counter() - start
        stdout.seek(0), stderr.seek(0)
        result = ProcessResult(
            seconds, peak_bytes, peak_allocated_bytes, process.returncode, stdout.read(), stderr.read()
        )
    if check and result.code:
        raise SystemExit(f"{' '.join(map(str, command))} exited with {result.code}:\n{result.err[-2000:]}")
    return result


def print_header(*cells: str) -> None:
    print_row(cells)
    print_row(["---"] * len(cells))


def print_row(cells: Sequence[object]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
