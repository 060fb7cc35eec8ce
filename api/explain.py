"""`explain`: attribute a bundle's error to the model's modules."""

from __future__ import annotations

import functools
from typing import Any

from ..runtime.bundle.directory import Bundle, find_bundles
from ..runtime.errors import ActforgeError
from ..runtime.report.explanation import Explanation
from .analysis.trace import update_trace


def explain(target: Any, source: Any = None, example_inputs: Any = None) -> list[Explanation]:
    """Explain each bundle under `target`, including failed ones. Verdicts are not modified.

    Rounding error is traced from the bundle alone. Tracing a graph that is wrong even in FP32 requires `source`.
    """
    explanations = []
    for bundle in map(Bundle.open, find_bundles(target, include_failed=True)):
        open_model = functools.cache(functools.partial(_try_open_source, bundle, source, example_inputs))
        if source is not None:
            open_model()  # Raise for an invalid `source` even if the trace does not need it.
        if update_trace(bundle, open_model):
            bundle.save_unless_read_only()
        explanations.append(Explanation.from_manifest(str(bundle.path), bundle.manifest))
    return explanations


def _try_open_source(bundle: Bundle, source: Any, example: Any) -> Any:
    from ..exporters.sources.loader import open_bundle_source

    try:
        return open_bundle_source(bundle.manifest, source, example)
    except ActforgeError:
        if source is None:
            return None
        raise
