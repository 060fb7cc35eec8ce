"""Functions that the user names as FILE.py:FUNCTION."""

from __future__ import annotations

import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import InputError, create_unknown_name_error, summarize_exception


def resolve_function(function: Any) -> Any:
    """Load `function` if it is a FILE.py:FUNCTION string, and otherwise return it unchanged."""
    return load_function(function) if isinstance(function, str) else function


def run_file(file: Path) -> types.ModuleType:
    path = file.absolute()
    if not path.is_file():
        raise InputError(f"{file} does not exist.")
    module = types.ModuleType(f"_actforge_user_{path.stem}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    if str(path.parent) not in sys.path:  # The file may import sibling modules, as a script can.
        sys.path.insert(0, str(path.parent))
    call_user_code(lambda: exec(compile(path.read_bytes(), path, "exec"), vars(module)), file)
    return module


def load_function(reference: str) -> Callable[..., Any]:
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name:
        raise InputError(f"Expected FILE.py:FUNCTION, but got {reference!r}.")
    module = run_file(Path(file))
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise create_unknown_name_error(f"function in {file}", name, functions)
    return functions[name]


def call_user_code(function: Callable[[], Any], file: Path) -> Any:
    """Call `function`, and convert an exception to an InputError that cites the last traceback line in `file`."""
    try:
        return function()
    except Exception as error:
        frames = [
            frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file.absolute())
        ]
        line = f" at line {frames[-1].lineno}: `{frames[-1].line}`" if frames else ""
        raise InputError(f"{file} failed{line}. {summarize_exception(error)}") from error
