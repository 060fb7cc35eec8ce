"""Validate a bundle before its first use on a kind of device, or with another driver or ONNX Runtime."""

from __future__ import annotations

from ..bundle.directory import ENGINE, Bundle
from ..execution.runner import Runner
from ..progress import log
from .validator import compute_verdict, evaluate_stored_cases


def validate_on_first_load(bundle: Bundle, runner: Runner) -> list[str]:
    """Return the bundle's failures on this device, and record its verdict. A verdict for this environment is reused."""
    manifest, previous = bundle.manifest, bundle.manifest.verdict
    environment = manifest.files.get(ENGINE), runner.device, runner.runtime_version, runner.driver_version
    if (
        previous
        and (previous.engine_sha256, previous.device, previous.runtime_version, previous.driver_version) == environment
    ):
        return previous.failures
    log.info("%s: validating on %s.", bundle.path, runner.device)
    try:
        if manifest.budget.metric:
            return _validate_without_metric(bundle, runner)
        verdict = compute_verdict(bundle, runner)
    finally:
        runner.release()
    bundle.update_manifest(verdict=verdict)
    bundle.save_unless_read_only()
    return verdict.failures


def _validate_without_metric(bundle: Bundle, runner: Runner) -> list[str]:
    """Run every check except the custom metric, whose code is not in the bundle. No verdict is recorded."""
    if bundle.manifest.verdict is None:
        return ["it is validated with a custom metric, and has no verdict. Run `actforge validate --metric` on it"]
    return evaluate_stored_cases(bundle, runner).failures
