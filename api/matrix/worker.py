"""Run one matrix job in a subprocess, which isolates its memory, imports and crashes.

The worker reads one line of JSON, and writes the new bundles and `outcomes.json` to the results directory.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ...runtime.errors import ActforgeError, describe_error
from ...runtime.host import memory, subprocesses
from ...runtime.host.user_code import run_file
from ..backends.base import BackendDriver
from ..backends.registry import open_driver
from ..pipeline import finishing
from ..pipeline.options import Options
from .config import Job
from .fingerprint import compute_fingerprint

if TYPE_CHECKING:
    from ..pipeline.stages.capture import CapturedModel

OUTCOMES_FILE = "outcomes.json"
UP_TO_DATE, DONE = "up to date", "done"
"""Any other outcome is an error message."""
_UNHASHED_OPTIONS = ("precision", "replace", "data", "eval_data", "preprocess", "metric", "tokenizer")


def run_job(job: Job, fingerprints: dict[str, str], results_directory: Path, outcomes: dict[str, str]) -> None:
    """Run `job` and fill in `outcomes`. `fingerprints` has an entry for each existing bundle that has passed."""
    from ..pipeline.stages import capture
    from ..pipeline.stages.staging import stage_bundles

    for file in job.activations:
        run_file(Path(file))
    options = Options.from_mapping(job.options)
    open_model = functools.partial(capture.load_source, job.source, None, options)
    model = capture.capture_model(capture.open_inputs(open_model(), options))
    function_names = [str(job.options.get(key)).rpartition(":")[2] for key in ("preprocess", "metric")]
    settings = {key: value for key, value in job.options.items() if key not in _UNHASHED_OPTIONS}
    model_digest = _compute_model_digest(model, job, [settings, function_names])
    with contextlib.ExitStack() as stack:
        drivers, stale = dict[str | None, BackendDriver](), dict[finishing.BuildRequest, tuple[str, str]]()
        for cell, (gpu, precision) in job.get_cells().items():
            with _record_error(outcomes, cell):
                if gpu not in drivers:
                    drivers[gpu] = stack.enter_context(
                        open_driver(options, job.builder, gpu, job.plugin_fallback, job.require)
                    )
                digest = hashlib.sha256(f"{model_digest} {precision} {drivers[gpu].identity}".encode()).hexdigest()
                if digest == fingerprints.get(cell):
                    outcomes[cell] = UP_TO_DATE
                else:
                    stale[finishing.BuildRequest(options.get_recipe(precision), drivers[gpu])] = cell, digest
        if not stale:
            return
        (scratch_directory := results_directory / ".staged").mkdir()
        export = stage_bundles(model, list(stale), scratch_directory)
        del model  # Free the model's memory for the build.
        for build_result in finishing.finish_bundles(export, list(stale), open_model):
            cell, fingerprint = stale[build_result.request]
            build_result.bundle.update_manifest(fingerprint=fingerprint)
            build_result.bundle.save()
            (results_directory / cell).parent.mkdir(parents=True, exist_ok=True)
            build_result.bundle.path.rename(results_directory / cell)
            outcomes[cell] = build_result.error or DONE


def _compute_model_digest(model: CapturedModel, job: Job, settings: list[object]) -> str:
    source, samples = model.inputs.source, model.inputs.dataset.samples
    graphs = [model.graph, *([model.postprocess] if model.postprocess else [])]
    feeds = [source.example, samples.read_batch(range(min(len(samples), 4)))]
    # A tokenizer from the Hub is not among the job's paths.
    backend = getattr(source.tokenizer and source.tokenizer.encode, "backend_tokenizer", None)
    origin = [source.name, source.commit, source.params, backend and backend.to_str()]
    return compute_fingerprint(graphs, feeds, job.list_paths(), [*origin, *settings])


@contextlib.contextmanager
def _record_error(outcomes: dict[str, str], cell: str) -> Iterator[None]:
    try:
        yield
    except ActforgeError as error:
        outcomes[cell] = str(error)


def main() -> None:
    memory.tune_allocators()
    request = json.loads(subprocesses.start_stdin_reader().get())
    job, results_directory, outcomes = Job(**request["job"]), Path(request["results"]), dict[str, str]()
    try:
        run_job(job, request["known"], results_directory, outcomes)
    except Exception as error:
        outcomes = dict.fromkeys(job.get_cells(), describe_error(error)[0]) | outcomes
    (results_directory / OUTCOMES_FILE).write_text(json.dumps(outcomes))
    os._exit(0)  # Skip interpreter teardown, which takes seconds with torch.


if __name__ == "__main__":
    main()
