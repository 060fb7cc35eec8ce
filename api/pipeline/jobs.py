"""Run the pipeline for the arguments of `export` or `deploy`, and publish the bundles."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...graphs import catalog
from ...runtime.bundle import staging
from ...runtime.bundle.directory import list_managed_files
from ...runtime.bundle.manifest import Precision
from ...runtime.errors import InputError, create_unknown_name_error
from ...runtime.formats import RECIPES
from . import finishing, index
from .options import Options, get_default_directory
from .publish import check_replaceable, check_same_backend, publish_bundle
from .result import Result


def run_pipeline(
    source: Any, example: Any, options: Options, create_request: Callable[[Precision], finishing.BuildRequest]
) -> Result:
    jobs, result = list(_iter_jobs(source, options)), Result()
    requests_by_precision = {precision: create_request(precision) for precision in options.precisions}
    for _, item_options, output_directory in jobs:
        for precision in item_options.precisions:
            if output_directory and list_managed_files(output_directory / precision) and not options.replace:
                check_same_backend(output_directory / precision, options.backend)
    from .stages import capture  # Imports torch, so the fast checks run first.
    from .stages.staging import stage_bundles

    for item, item_options, output_directory in jobs:
        open_model = functools.partial(capture.load_source, item, example, item_options)
        inputs = capture.open_inputs(open_model(), item_options)
        output_directory = output_directory or get_default_directory(
            f"{inputs.source.name}-{str(inputs.source.weights_hash)[:8]}"
        )
        if inputs.source.variant and not options.out:
            output_directory = output_directory.with_name(f"{output_directory.name}-{inputs.source.variant}")
        for precision in () if options.replace else item_options.precisions:
            check_same_backend(output_directory / precision, options.backend)
            can_pass = requests_by_precision[precision].driver is not None and inputs.can_pass(precision)
            check_replaceable(
                output_directory / precision, can_pass, None if options.out else inputs.source.weights_hash
            )
        with staging.create_scratch_directory(output_directory) as scratch_directory:
            requests = [requests_by_precision[name] for name in item_options.precisions]
            export = stage_bundles(capture.capture_model(inputs), requests, scratch_directory)
            del inputs  # Free the model's memory for the build.
            for build_result in finishing.finish_bundles(export, requests, open_model):
                publish_bundle(
                    build_result.bundle,
                    output_directory / build_result.request.precision,
                    result,
                    build_result.error,
                    options.replace,
                )
    if isinstance(source, list | tuple) and jobs:
        result.pages += index.write_index(Path(options.out or "bundles"))
    return result.raise_on_failure()


def _iter_jobs(source: Any, options: Options) -> Iterator[tuple[Any, Options, Path | None]]:
    """Yield each source with its options and output directory. A module's is None, as it depends on the weights.

    Each entry of a list gets only the parameters that it defines, and FP8 or INT4 only if it has weighted layers.
    """
    if not isinstance(source, list | tuple):
        if isinstance(source, str) and catalog.is_entry_name(source):
            catalog.get_entry(source).resolve(options.entry_params)
            if unsupported := [
                name for name in options.precisions if not _supports_precision(name, catalog.get_entry(source))
            ]:
                title = RECIPES[unsupported[0]].title
                raise InputError(f"{title} is a format for weighted layers, and {source} has none. Use fp16 or int8.")
        default_directory = get_default_directory(source) if isinstance(source, str | os.PathLike) else None
        yield source, options, Path(options.out) if options.out else default_directory
        return
    entries = [catalog.get_entry(name) for name in source]
    valid_names = dict.fromkeys(name for entry in entries for name in entry.params)
    if unknown_names := [name for name in options.entry_params if name not in valid_names]:
        raise create_unknown_name_error("parameter", unknown_names[0], valid_names)
    if any(isinstance(data, Iterator) for data in (options.data, options.eval_data)):
        raise InputError("Several sources cannot share an iterator, which the first one exhausts. Pass a list.")
    for entry in entries:
        params = {name: value for name, value in options.entry_params.items() if name in entry.params}
        entry.resolve(params)
        if precisions := [name for name in options.precisions if _supports_precision(name, entry)]:
            entry_options = options.model_copy(update={"precision": precisions, "params": params, "intermediate": None})
            yield entry.name, entry_options, Path(options.out or "bundles", entry.name)


def _supports_precision(precision: Precision, entry: catalog.CatalogEntry) -> bool:
    return entry.kind == "ffn" or not RECIPES[precision].needs_weighted_layers
