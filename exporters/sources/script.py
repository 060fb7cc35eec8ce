"""`FILE.py:FUNCTION`: a function in the user's own file that returns a module and its example inputs."""

from __future__ import annotations

from pathlib import Path

import torch

from ...runtime.errors import InputError
from ...runtime.host.user_code import call_user_code, load_function
from .base import ModuleSource
from .yolo.loader import is_yolo_source, open_yolo


def open_script(reference: str) -> ModuleSource:
    file, _, name = reference.rpartition(":")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # Makes randomly initialized weights reproducible.
        result = call_user_code(load_function(reference), Path(file))
    if not isinstance(result, tuple | list) or len(result) != 2 or not isinstance(result[0], torch.nn.Module):
        raise InputError(f"{reference} must return (module, example_inputs), but returned {type(result).__name__}.")
    source_name = f"{Path(file).name}:{name}"
    return open_yolo(*result, name=source_name) if is_yolo_source(*result) else ModuleSource(source_name, *result)
