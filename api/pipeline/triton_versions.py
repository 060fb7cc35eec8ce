"""Add a version to a model of a Triton repository, keeping its earlier versions and the user's edits."""

from __future__ import annotations

import hashlib
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ...runtime.bundle import staging
from ...runtime.bundle.directory import hash_files
from ...runtime.errors import InputError

_RECORD_FILE, _CONFIG_FILE = "actforge.json", "config.pbtxt"
_CONFIGS_DIRECTORY = "configs"
"""Triton reserves this directory for alternative configurations."""
_INTERFACE_PREFIXES = ("backend:", "input ", "output ")
"""The lines of a generated configuration that an edited one must still have, to fit a new version."""


@dataclass(frozen=True)
class ModelUpdate:
    """A validated addition of one version. All versions of a Triton model share one configuration."""

    directory: Path
    config: str
    record: dict[str, Any]
    """The content of `_RECORD_FILE` before the update, or empty for a new model."""
    previous_version: int | None
    version: int
    replaced_config: str | None = None
    keeps_edited_config: bool = False

    @classmethod
    def prepare(cls, directory: Path, config: str, origin: str | None) -> Self:
        """Write nothing. `origin` must match that of the existing model, unless it is None."""
        if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
            return cls(directory, config, {}, None, 1)
        try:
            record = json.loads((directory / _RECORD_FILE).read_bytes())
            recorded_hash, current_config = record["files"][_CONFIG_FILE], (directory / _CONFIG_FILE).read_text("utf-8")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"Will not change {directory}: it has no {_CONFIG_FILE} and {_RECORD_FILE} that actforge wrote. "
                "Remove it, or choose another `name=`."
            ) from error
        if origin not in (None, record.get("origin")):
            raise InputError(
                f"{directory} came from another bundle. Pass a new `name=`, or this name to add a version."
            )
        is_different = current_config != config
        is_edited = is_different and _hash_text(current_config) != recorded_hash
        interface_lines = [line for line in config.splitlines() if line.startswith(_INTERFACE_PREFIXES)]
        if is_edited and (_hash_text(config) != recorded_hash or any(x not in current_config for x in interface_lines)):
            raise InputError(
                f"{directory / _CONFIG_FILE} has been edited since it was written, and this bundle needs a different "
                "one. Choose another `name=`."
            )
        versions = [int(path.name) for path in directory.iterdir() if path.name.isdecimal()]
        recorded_versions = [int(name) for path in record["files"] if (name := path.split("/")[0]).isdecimal()]
        version = max([0, *versions, *recorded_versions]) + 1  # The number of a deleted version is not reused.
        replaced_config = current_config if is_different and not is_edited and versions else None
        return cls(directory, config, record, max(versions, default=None), version, replaced_config, is_edited)

    def describe(self) -> str:
        if self.keeps_edited_config:
            return f"The edited {_CONFIG_FILE} is kept, with any version_policy that it has."
        if self.replaced_config is not None:
            return f"{_CONFIG_FILE} changed and may not fit earlier versions. To roll back, use {self._backup_name}."
        return ""

    def apply(self, files: Mapping[str, Path], metadata: Mapping[str, str]) -> None:
        """`files` maps each path in the version's directory to the file to copy there."""
        with staging.create_scratch_directory(self.directory.parent) as scratch_directory:
            staged = scratch_directory / self.directory.name
            for name, source in files.items():
                (destination := staged / str(self.version) / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, destination)
            (staged / _CONFIG_FILE).write_text(self.config, "utf-8")
            record = {**metadata, "files": self.record.get("files", {}) | hash_files(staged)}
            record["versions"] = self.record.get("versions", {}) | {str(self.version): metadata}
            (staged / _RECORD_FILE).write_text(json.dumps(record, indent=1))
            if not self.record:
                staging.replace_directory(staged, self.directory.resolve())
                return
            if self.replaced_config is not None and not (backup := self.directory / self._backup_name).exists():
                policy = f"version_policy {{ specific {{ versions: [{self.previous_version}] }} }}\n"
                staging.write_text(backup, self.replaced_config + policy)
            # Each rename is atomic, and the first fails if another process has added this version.
            for name in (str(self.version), *([] if self.keeps_edited_config else [_CONFIG_FILE]), _RECORD_FILE):
                (staged / name).replace(self.directory / name)

    @property
    def _backup_name(self) -> str:
        return f"{_CONFIGS_DIRECTORY}/version_{self.previous_version}.pbtxt"


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
