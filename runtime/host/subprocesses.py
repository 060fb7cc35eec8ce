"""Child processes that never outlive their parent, however it exits."""

from __future__ import annotations

import os
import queue
import signal
import subprocess
import sys
import threading
from typing import Any


def start_worker(module: str, *arguments: str, **options: Any) -> subprocess.Popen[str]:
    """Run the actforge `module` in a child process. The module must call `start_stdin_reader`."""
    # -P keeps the working directory off the child's import path. A new session delivers Ctrl-C only to the parent.
    command = [sys.executable, "-P", "-m", module, *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True, **options)


def start_stdin_reader() -> queue.Queue[str]:
    """Return a queue of stdin lines. This process exits at EOF, which means that the parent finished or crashed."""
    lines: queue.Queue[str] = queue.Queue()
    pipe = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def read_lines() -> None:
        for line in pipe:
            lines.put(line)
        os._exit(0)

    threading.Thread(target=read_lines, daemon=True).start()
    return lines


def describe_exit(exit_code: int, log: str) -> str:
    cause = signal.strsignal(-exit_code) if exit_code < 0 else f"exit code {exit_code}"
    return f"{cause}. {' '.join(log.strip().splitlines()[-2:])}".strip()
