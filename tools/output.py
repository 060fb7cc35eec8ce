"""What the command line prints: progress on standard error, and a table or JSON on standard output."""

from __future__ import annotations

import collections
import contextlib
import json
import logging
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from ..runtime.errors import describe_error
from ..runtime.progress import log
from .messages import convert_keywords_to_flags

if TYPE_CHECKING:
    from pydantic import BaseModel

    from ..api.pipeline.result import Result
    from ..runtime.bundle.directory import Bundle

_SECONDS_BETWEEN_LINES = 5
"""Frequent enough to show progress in a log, without flooding it."""
_MAX_DETAILED_BUNDLES = 6
"""One bundle per precision. With more, as for the whole catalog, the details appear only in the reports."""
_FILE_WIDTH, _COLUMN_GAP = 120, "  "
"""In columns, for output that goes to a file or a log."""
_LAST_COLUMN_WIDTH = 30
"""The width that the last column needs for most of its cells to fit."""
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@dataclass
class CommandOutput:
    data: Any
    """For --json."""
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    failures: Sequence[str] = field(default_factory=list)
    text: Iterator[str] | None = None
    """Streamed text, printed chunk by chunk instead of a table."""


def run_and_print(run_command: Callable[[], CommandOutput], as_json: bool, verbose: bool) -> int:
    """Run a command, print its output, and return the exit code."""
    error_console = Console(file=sys.stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
    try:
        # Keep anything that the user's model prints out of the JSON.
        with _show_progress(error_console, verbose), contextlib.redirect_stdout(sys.stderr):
            command_output = run_command()
        if command_output.text is not None:
            command_output.data = {
                "text": "".join(command_output.text if as_json else _print_chunks(command_output.text))
            }
    except KeyboardInterrupt:
        error_console.print("Interrupted.")
        return 130
    except Exception as error:
        if verbose:
            error_console.print_exception()
        message, code = describe_error(error)
        message = convert_keywords_to_flags(message)
        error_console.print(f"error: {message}", style="red")
        if as_json:
            print(json.dumps({"passed": False, "failures": [message], "exit_code": code}))
        return code
    if as_json:
        print(json.dumps(command_output.data, indent=1))
    else:
        _print_table(command_output)
    for failure in command_output.failures:
        error_console.print(f"failed: {failure}", style="red")
    return 1 if command_output.failures else 0


def summarize_bundles(run_command: Callable[[], Result]) -> CommandOutput:
    """Format up to `_MAX_DETAILED_BUNDLES` bundles as paragraphs, and more as a table."""
    from ..api.pipeline.result import DeployError

    try:
        result = run_command()
    except DeployError as error:
        result = error.result
    is_detailed = len(result.bundles) <= _MAX_DETAILED_BUNDLES
    paragraphs = [line for bundle in result.bundles for line in _format_paragraph(bundle)] if is_detailed else []
    rows = [] if is_detailed else [_format_row(bundle) for bundle in result.bundles]
    headers = ("Bundle", "Verdict", "Result", "Speed")
    failures = [convert_keywords_to_flags(failure) for failure in result.failures]
    notes = paragraphs + _format_notes(result, is_detailed)
    return CommandOutput(result.to_json() | {"failures": failures}, headers, rows, notes, failures)


def to_json_dict(record: BaseModel, *excluded_fields: str) -> dict[str, Any]:
    """Convert `record` for --json, serializing infinities as the manifest does."""
    return json.loads(record.model_dump_json(exclude=set(excluded_fields)))


def format_params(params: dict[str, Any]) -> str:
    return ", ".join(f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}".lower() for k, v in params.items())


def _format_paragraph(bundle: Bundle) -> list[str]:
    from ..runtime.report import overview, replacement, speed

    manifest = bundle.manifest
    closest, engine = manifest.verdict and manifest.verdict.find_worst_check(), manifest.engine
    profile = manifest.session_profile
    lines = [
        *overview.describe_bundle(manifest),
        speed.compare_with_pytorch(manifest),
        *replacement.describe_replacement(manifest),
        manifest.choice,
        speed.explain_slowdown(manifest),
        *([speed.describe_slowest_modules(profile), *speed.describe_fallbacks(profile)] if profile else []),
        closest and closest.passed and f"Closest to its limit is this check of {closest.describe()}.",
        engine and f"The engine was built by {engine.describe()}, for {', '.join(engine.gpus)}.",
    ]
    return [str(bundle.path), *(f"  {line}" for line in lines if line), ""]


def _format_row(bundle: Bundle) -> list[str]:
    from ..runtime.report import overview, speed

    manifest = bundle.manifest
    status = manifest.verdict.status if manifest.verdict else "not validated"
    return [str(bundle.path), status, overview.format_main_metrics(manifest), speed.summarize_speed(manifest)]


def _format_notes(result: Result, is_detailed: bool) -> list[str]:
    verdicts = [bundle.manifest.verdict for bundle in result.bundles if bundle.manifest.verdict]
    statuses = collections.Counter(verdict.status for verdict in verdicts)
    notes = [f"Built {engine}. It has no reference, so it is not validated." for engine in result.engines]
    if not is_detailed:
        notes += _compare_mobile_variants(result.bundles) + _list_fallbacks(result.bundles)
        notes += [
            f"{n} {description}." for description, n in collections.Counter(x.describe() for x in verdicts).items()
        ]
    if validated_count := len(result.bundles) - statuses["smoke test"] if verdicts else 0:
        notes.append(f"{statuses['passed']} of {validated_count} passed.")
    if statuses["smoke test"]:
        notes.append(
            f"{statuses['smoke test']} had only a smoke test. Example inputs are not real data, so give "
            "--data for a verdict."
        )
    for reason in dict.fromkeys(filter(None, (verdict.why_simulated for verdict in verdicts))):
        notes.append(f"The engine was not run, since {reason}.")
    if any(bundle.manifest.plan and not bundle.manifest.measured for bundle in result.bundles):
        notes.append("An estimated speed is actforge's own roofline model of the compiler's kernels, not a timing.")
    if result.skipped:
        notes.append(f"{len(result.skipped)} were up to date.")
    if result.pages:
        notes.append(f"See {' and '.join(map(str, result.pages))}.")
    if failed := [bundle.path for bundle in result.bundles if bundle.manifest.failures]:
        notes.append(f"To see where the error starts: actforge explain {shlex.quote(str(failed[0]))}")
    return notes


def _compare_mobile_variants(bundles: Sequence[Bundle]) -> list[str]:
    """The measured latency of each mobile variant beside its smooth counterpart."""
    from ..graphs.catalog import CATALOG
    from ..runtime.report.speed import format_duration

    manifests = [bundle.manifest for bundle in bundles]
    latencies = {(x.source, x.recipe.title): x.measured.microseconds for x in manifests if x.measured}
    return [
        f"At {title}, {mobile} takes a measured {format_duration(latencies[mobile, title])}, and {name} "
        f"{format_duration(latency)}."
        for (name, title), latency in latencies.items()
        if name in CATALOG and (mobile := CATALOG[name].mobile) and (mobile, title) in latencies
    ]


def _list_fallbacks(bundles: Sequence[Bundle]) -> list[str]:
    from ..runtime.report.speed import describe_fallbacks

    profiles = [(bundle.path, profile) for bundle in bundles if (profile := bundle.manifest.session_profile)]
    return [f"{path}: {sentence}" for path, profile in profiles for sentence in describe_fallbacks(profile)]


def _print_chunks(chunks: Iterator[str]) -> Iterator[str]:
    """Print and yield each chunk. On a terminal, strip control characters so that a model cannot emit escape codes."""
    for chunk in chunks:
        print(_CONTROL_CHARACTERS.sub("", chunk) if sys.stdout.isatty() else chunk, end="", flush=True)
        yield chunk
    print()


def _print_table(command_output: CommandOutput) -> None:
    """Only the last column may overflow. A table that does not fit is printed as a list, so that no name is split."""
    console = Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else _FILE_WIDTH)
    widths = [max(map(len, column)) for column in zip(command_output.headers, *command_output.rows, strict=True)]
    if (
        command_output.rows
        and sum(width + len(_COLUMN_GAP) for width in widths[:-1]) + min(widths[-1], _LAST_COLUMN_WIDTH)
        <= console.width
    ):
        for index, row in enumerate((command_output.headers, *command_output.rows)):
            line = _COLUMN_GAP.join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
            console.print(line.rstrip(), style=None if index else "bold", soft_wrap=True)
    else:
        for first, *cells in command_output.rows:
            console.print(first, style="bold", soft_wrap=True)
            for header, cell in zip(command_output.headers[1:], cells, strict=True):
                if cell:
                    console.print(f"  {header}: {cell}", soft_wrap=True)
    for note in [""] * bool(command_output.rows and command_output.notes) + list(command_output.notes):
        console.print(convert_keywords_to_flags(note), soft_wrap=True)


@contextlib.contextmanager
def _show_progress(console: Console, verbose: bool) -> Iterator[None]:
    """Show progress as a spinner on a terminal, else as a line every few seconds. Records above DEBUG are always
    printed.
    """
    last_line_time = time.monotonic()

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            nonlocal last_line_time
            status.update(Text(message := convert_keywords_to_flags(record.getMessage())))
            is_due = not console.is_terminal and time.monotonic() - last_line_time > _SECONDS_BETWEEN_LINES
            if verbose or is_due or record.levelno > logging.DEBUG:
                console.print(f"[{record.relativeCreated / 1000:6.1f} s] {message}", style="dim")
                last_line_time = time.monotonic()

    handler, level, propagate = Handler(), log.level, log.propagate
    with console.status("") as status:
        log.addHandler(handler)
        log.setLevel(logging.DEBUG)
        log.propagate = False
        try:
            yield
        finally:
            log.removeHandler(handler)
            log.setLevel(level)
            log.propagate = propagate
