"""Parse a matrix's TOML file: default options, followed by one `[[models]]` table per model."""

from __future__ import annotations

import os
import re
import tomllib
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from ...graphs import catalog
from ...runtime.engine.gpus import parse_gpu_names
from ...runtime.errors import InputError, create_unknown_name_error
from ...runtime.execution.runners import RUNNERS
from ...runtime.host.machine import BUILDER_MODULES
from ...runtime.host.paths import list_tokenizer_files
from ..pipeline.options import OptionKeywords, Options, get_default_directory

_NAME_PATTERN = re.compile(r"\w[\w .+-]*")
_MAX_FILE_BYTES = 1 << 20
"""Enough for thousands of models, so a larger file is not a matrix configuration."""


class MatrixKeywords(OptionKeywords, total=False):
    """The keys that `deploy_matrix` can override for every model."""

    gpu: str | list[str]
    builder: str | None
    plugin_fallback: bool
    require: str | None
    activations: list[str]
    files: list[str]


@dataclass
class Job:
    """One model, at each precision and for each GPU. Its paths are absolute."""

    source: str
    name: str
    gpu: list[str] = field(default_factory=list)
    builder: str | None = None
    plugin_fallback: bool = False
    require: str | None = None
    activations: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    """Additional files that the user's code reads, such as a checkpoint."""
    options: dict[str, Any] = field(default_factory=dict)

    def get_cells(self) -> dict[str, tuple[str | None, Any]]:
        """Return each bundle's GPU and precision, keyed by its path relative to the output directory."""
        precisions = Options.from_mapping(self.options).precisions
        return {str(Path(self.name, gpu or "", name)): (gpu, name) for name in precisions for gpu in self.gpu or [None]}

    def map_paths(self, map_path: Callable[[str], str]) -> Job:
        """Return a copy of this job with `map_path` applied to each path."""
        job_fields = {key: value for key, value in vars(self).items() if key != "options"}
        return Job(**_map_table_paths(job_fields, map_path), options=_map_table_paths(self.options, map_path))

    def list_paths(self) -> list[Path]:
        paths: list[Path] = []
        self.map_paths(lambda path: paths.append(Path(path)) or path)
        paths = [path for path in paths if path.is_absolute()]  # A relative path is a repository name.
        return paths + [file for path in paths for file in list_tokenizer_files(path)]


@dataclass
class Matrix:
    out: Path
    working_directory: Path
    """The directory of the TOML file. Jobs run in it."""
    jobs: list[Job]
    ray: dict[str, Any]
    """Resources for each Ray task."""


_OPTION_TYPES = {
    **get_type_hints(MatrixKeywords),
    **dict.fromkeys(("source", "name", "data", "eval_data", "tokenizer", "backend", "lowering", "io"), str),
}
"""A name such as the backend's is only checked as a string here, so that `Options` can suggest the closest one."""
_RAY_OPTION_TYPES = {"num_cpus": float, "num_gpus": float, "memory": float, "accelerator_type": str}


def read_matrix(file: Path, overrides: Mapping[str, Any]) -> Matrix:
    """Read `file`, whose paths are relative to its directory.

    `overrides` take precedence, and their paths are relative to the current directory.
    """
    directory = file.absolute().parent
    defaults = _parse_toml(file)
    tables, ray = defaults.pop("models", None), defaults.pop("ray", {})
    if not isinstance(tables, list) or not tables or not all(isinstance(item, dict) for item in (*tables, ray)):
        raise InputError(f"{file} needs a [[models]] table for each model, with its `source`.")
    override_values = {key: os.fspath(value) if isinstance(value, Path) else value for key, value in overrides.items()}
    _validate_table(ray, _RAY_OPTION_TYPES, f"{file}, [ray]")
    _validate_table(
        defaults,
        {key: value_type for key, value_type in _OPTION_TYPES.items() if key not in ("source", "name")},
        str(file),
    )
    if non_path_keys := [
        key
        for key in ("data", "eval_data", "preprocess", "metric")
        if not isinstance(override_values.get(key, ""), str)
    ]:
        raise InputError(f"A matrix's jobs run in other processes, so `{non_path_keys[0]}` must name a file.")
    out = Path(override_values.pop("out", None) or _create_path_resolver(file.parent)(defaults.get("out", "bundles")))
    defaults.pop("out", None)
    jobs = []
    for model_number, table in enumerate(tables, start=1):
        location = f"{file}, model {model_number}"
        _validate_table(table, {key: value_type for key, value_type in _OPTION_TYPES.items() if key != "out"}, location)
        if "source" not in table:
            raise InputError(f"{location} has no `source`.")
        table.setdefault("name", get_default_directory(table["source"]).name)
        try:
            jobs.append(
                _create_job(
                    _map_table_paths(defaults | table, _create_path_resolver(directory))
                    | _map_table_paths(override_values, _create_path_resolver(Path.cwd()))
                )
            )
        except InputError as error:
            raise InputError(f"{location}: {error}") from error
        if any(job.name == jobs[-1].name for job in jobs[:-1]):
            raise InputError(
                f"{location} has the same output directory as another model, {jobs[-1].name!r}. Set a unique `name`."
            )
    return Matrix(out, directory, jobs, ray)


def _parse_toml(file: Path) -> dict[str, Any]:
    if not file.is_file() or file.stat().st_size > _MAX_FILE_BYTES:
        raise InputError(f"{file} is not a file of at most {_MAX_FILE_BYTES >> 20} MiB.")
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError(f"{file} is not UTF-8. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        hint = " Write paths with forward slashes." if re.search("(?i)escape|hex", str(error)) else ""
        raise InputError(f"{file} is not valid TOML: {error}.{hint}") from error


def _validate_table(table: Mapping[str, Any], types: Mapping[str, Any], location: str) -> None:
    for key, value in table.items():
        if key not in types:
            raise InputError(f"{location}: {create_unknown_name_error('key', key, types)}")
        try:
            TypeAdapter(types[key]).validate_python(value, strict=True)
        except ValidationError as error:
            raise InputError(f"{location}: `{key}` cannot be {value!r}. {error.errors()[0]['msg']}.") from error


def _create_job(table: dict[str, Any]) -> Job:
    job_fields = {key: table.pop(key) for key in get_type_hints(Job) if key in table}
    job = Job(**job_fields, options=table)
    job.gpu = parse_gpu_names(job_fields.get("gpu"))
    if not _NAME_PATTERN.fullmatch(unicodedata.normalize("NFC", job.name)):
        raise InputError(f"The name {job.name!r} must be a single directory name.")
    for category, name, valid_names in (("builder", job.builder, BUILDER_MODULES), ("runner", job.require, RUNNERS)):
        if name is not None and name not in valid_names:
            raise create_unknown_name_error(category, name, valid_names)
    if missing_files := [file for file in job.files if not Path(file).exists()]:
        raise InputError(f"{missing_files[0]}, in `files`, does not exist.")
    options = Options.from_mapping(job.options)
    job.options = {key: getattr(options, key) for key in job.options}  # Built-in types, which JSON can encode.
    if catalog.is_entry_name(job.source) and not job.activations:
        catalog.get_entry(job.source).resolve(options.entry_params)
    return job


def _create_path_resolver(directory: Path) -> Callable[[str], str]:
    def resolve_path(path: str) -> str:
        if re.search(r"[\\\t\n\r\b\f]", path) and not (directory / path).exists():
            raise InputError(f"The path {path!r} does not exist. Write paths with forward slashes.")
        return os.path.normpath(directory / Path(path).expanduser())

    return resolve_path


def _map_table_paths(table: Mapping[str, Any], map_path: Callable[[str], str]) -> dict[str, Any]:
    def map_function_reference(reference: str) -> str:
        file, colon, name = reference.rpartition(":")
        return f"{map_path(file)}:{name}" if colon else reference

    def map_path_or_repository(text: str) -> str:
        path = map_path(text.removeprefix("hf:"))
        return "hf:" * text.startswith("hf:") + path if Path(path).exists() else text

    def map_source(text: str) -> str:
        if text.startswith("hf:"):
            return map_path_or_repository(text)
        return (
            map_function_reference(text)
            if ".py:" in text
            else map_path(text)
            if text.lower().endswith((".onnx", ".pt2"))
            else text
        )

    def map_each(paths: list[str]) -> list[str]:
        return [map_path(os.fspath(path)) for path in paths]

    mappers: dict[str, Callable[[Any], Any]] = {
        "source": map_source,
        "tokenizer": map_path_or_repository,
        "preprocess": map_function_reference,
        "metric": map_function_reference,
    }
    mappers |= {"data": map_path, "eval_data": map_path, "activations": map_each, "files": map_each}
    return {key: mappers[key](value) if key in mappers else value for key, value in table.items()}
