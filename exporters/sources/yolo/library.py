"""Import and run Ultralytics offline, on the CPU, and without its process-wide side effects."""

from __future__ import annotations

import contextlib
import importlib
import logging
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch._tensor_str import PRINT_OPTS

from ....runtime.errors import import_extra
from ...patching import patch_attribute, patch_environment


@contextlib.contextmanager
def use_ultralytics() -> Iterator[Any]:
    """Yield the package. Its first import replaces functions of torch, Pillow and NumPy, which are restored on exit.

    Its logger is disabled, since it writes to standard output.
    """
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        variables = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": directory}
        stack.enter_context(patch_environment(variables))
        stack.enter_context(patch_attribute(logging.getLogger("ultralytics"), "disabled", True))
        stack.enter_context(np.printoptions())
        stack.callback(vars(PRINT_OPTS).update, dict(vars(PRINT_OPTS)))
        for owner, name in ((torch, "load"), (torch, "save"), (Image, "open"), (np, "issubdtype")):
            stack.enter_context(patch_attribute(owner, name, getattr(owner, name)))
        import_extra("ultralytics.models.yolo", "yolo")
        ultralytics = importlib.import_module("ultralytics")
        # Selecting a device would change torch's thread count and the allocator's settings.
        with patch_attribute(ultralytics.nn.autobackend, "select_device", lambda *_, **__: torch.device("cpu")):
            yield ultralytics
