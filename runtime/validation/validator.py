"""Compute a bundle's verdict, using only the bundle's files."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..bundle.cases import read_batch
from ..bundle.directory import ENGINE, Bundle
from ..bundle.manifest import Evaluation, Verdict
from ..errors import InputError, RunError
from ..execution.runner import Runner
from ..execution.runners import RunnerSelection
from ..progress import iter_with_progress
from .batch_execution import run_stored_batch
from .comparator import Comparator
from .metric import Metric, probe_metric
from .tasks.selection import create_bundle_tasks

EvaluationHook = Callable[[Bundle, Runner], None]


def compute_verdict(bundle: Bundle, runner: Runner, metric: Metric | None = None) -> Verdict:
    """Run each stored case on the unmodified graph or engine. Failures from recorded evaluations are retained."""
    manifest = bundle.manifest
    stored = evaluate_stored_cases(bundle, runner, metric)
    evaluations = list(filter(None, (manifest.later_evaluation, manifest.evaluation, stored, manifest.loop_evaluation)))
    failures = [manifest.shortfall] if manifest.shortfall else []
    failures += dict.fromkeys(failure for evaluation in evaluations for failure in evaluation.failures)
    is_smoke_test = manifest.samples == "example" and manifest.is_approximate and not manifest.later_evaluation
    # The largest evaluation supplies the checks. The others replace one only if they score worse.
    checks = {(check.output, check.kind): check for check in evaluations[0].checks}
    for check in (check for evaluation in evaluations[1:] for check in evaluation.checks if check.limit is not None):
        current = checks.setdefault((check.output, check.kind), check)
        if check.normalized_loss > current.normalized_loss and (check.sample is not None or not check.passed):
            checks[check.output, check.kind] = check
    return Verdict(
        status="failed" if failures else "smoke test" if is_smoke_test else "passed",
        runner=runner.name,
        device=runner.device,
        runtime_version=runner.runtime_version,
        driver_version=runner.driver_version,
        engine_sha256=manifest.files[ENGINE] if runner.name == "engine" else None,
        samples=manifest.verdict_samples if evaluations[0] is stored else evaluations[0].samples,
        checks=list(checks.values()),
        failures=failures,
    )


def compute_verdict_with_runner(
    selection: RunnerSelection, bundle: Bundle, metric: Metric | None, before_validation: EvaluationHook | None = None
) -> Verdict:
    """Open the runner of `selection` and compute the verdict. `before_validation` runs first, on the same runner."""
    with selection.runner(bundle) as runner:
        if before_validation:
            before_validation(bundle, runner)
        return compute_verdict(bundle, runner, metric).model_copy(update={"why_simulated": selection.simulation_reason})


def check_metric(bundle: Bundle, metric: Metric | None) -> None:
    """Raise InputError unless `metric` matches the one used at export. A bundle stores no code, only probe values."""
    manifest, budget = bundle.manifest, bundle.manifest.budget
    if (budget.metric is None) != (metric is None):
        description = f"the metric {budget.metric!r}; pass it again" if metric is None else "no custom metric"
        raise InputError(f"{bundle.path} was exported with {description}.")
    if metric:
        opt_case = next(case for case in manifest.cases if case.role == "usual")
        probe_values = probe_metric(
            metric, manifest.outputs, budget, read_batch(bundle.path, manifest.case_inputs, opt_case)
        )
        # A bundle of format 1 has no probe values.
        if budget.metric_answers and not np.allclose(
            probe_values, budget.metric_answers, rtol=1e-3, atol=1e-3 * (budget.metric_limit or 0)
        ):
            raise InputError(
                f"This function does not compute the metric {budget.metric!r} that {bundle.path} was exported with."
            )


def evaluate_stored_cases(bundle: Bundle, runner: Runner, metric: Metric | None = None) -> Evaluation:
    """Run all stored cases and compare their outputs with the references."""
    manifest = bundle.manifest
    comparator = Comparator(manifest.outputs, manifest.budget, metric, create_bundle_tasks(bundle, runner))
    # Run the max shape last: a runner retains its memory, and a concurrent build has finished by then.
    cases = sorted(manifest.cases, key=lambda case: case.role == "largest")
    for case in iter_with_progress(cases, f"{manifest.source} {manifest.precision}: validating batch"):
        batch = read_batch(bundle.path, manifest.case_inputs, case)
        try:
            for variant_index, (compared, outputs) in enumerate(run_stored_batch(batch, runner)):
                comparator.add(compared, outputs, case.title, case.file, is_repeat=variant_index > 0)
        except RunError as error:
            comparator.errors.append(f"The run failed ({case.title}): {error}")
    checks = comparator.compute_checks(manifest.recipe.sweep_float_format, on_gpu=runner.uses_gpu)
    return Evaluation(samples=comparator.sample_count, checks=checks, failures=comparator.list_failures(checks))
