"""Run subprocesses against the fake GPU."""

import json
import os
import pathlib
import subprocess
import sys

import triton

FAKE_GPU_DIRECTORY = pathlib.Path(__file__).with_name("fakes")
CUDA_HEADER = pathlib.Path(triton.__file__).with_name("backends") / "nvidia/include/cuda.h"


class FakeGpuMachine:
    """Runs commands with a fake GPU. `settings` are the fields of `fake_gpu.Settings`."""

    def __init__(self, records_directory, **settings):
        self._records_directory, self._settings = pathlib.Path(records_directory).absolute(), settings
        self._records_directory.mkdir(exist_ok=True)

    def with_settings(self, **settings):
        return FakeGpuMachine(self._records_directory, **self._settings | settings)

    @property
    def environment(self):
        settings = json.dumps({"records": str(self._records_directory), "header": str(CUDA_HEADER)} | self._settings)
        path = os.pathsep.join(filter(None, (str(FAKE_GPU_DIRECTORY), os.environ.get("PYTHONPATH"))))
        return os.environ | {"PYTHONPATH": path, "FAKE_GPU": settings}

    def run(self, *command, code=0, cwd=None):
        """Run `command`, assert that it exits with `code`, and attach the fake GPU's `events` to the result."""
        (events_file := self._records_directory / "events").write_text("")
        process = subprocess.run(list(map(str, command)), env=self.environment, capture_output=True, text=True, cwd=cwd)
        process.events = events_file.read_text().splitlines()
        assert process.returncode == code, f"{process.stdout[-3000:]}\n{process.stderr[-3000:]}\n{process.events[-3:]}"
        return process

    def run_cli(self, *arguments, code=0):
        return self.run(sys.executable, "-m", "actforge", *arguments, code=code)

    def run_python(self, script, code=0):
        return self.run(sys.executable, "-c", f"import sys, actforge, numpy as np\n{script}", code=code)
