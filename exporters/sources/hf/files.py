"""Files of a local directory, or of one commit of a Hub repository."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import json
from pathlib import Path
from typing import Any

from ....runtime.errors import InputError


@dataclasses.dataclass(frozen=True)
class Repository:
    name: str
    """A directory, or a repository ID."""
    commit: str | None = None
    """None for a directory."""
    subfolder: str = ""

    def __str__(self) -> str:
        return self.name

    @property
    def hub_options(self) -> dict[str, Any]:
        """Keywords of `from_pretrained`."""
        return {"revision": self.commit, "subfolder": self.subfolder}

    def with_subfolder(self, subfolder: str) -> Repository:
        if self.commit is None:
            return Repository(str(Path(self.name, subfolder)))
        return dataclasses.replace(self, subfolder=subfolder)

    def find_file(self, name: str) -> Path | None:
        if self.commit is None:
            return Path(self.name, name) if Path(self.name, name).is_file() else None
        hub = importlib.import_module("huggingface_hub")
        try:
            return Path(hub.hf_hub_download(self.name, Path(self.subfolder, name).as_posix(), revision=self.commit))
        except hub.errors.EntryNotFoundError:
            return None

    def read_json(self, name: str) -> Any:
        """An empty dict if the file does not exist."""
        path = self.find_file(name)
        return json.loads(path.read_bytes()) if path else {}


def resolve_repository(reference: str, default_revision: str | None = None) -> Repository:
    """Resolve `DIRECTORY`, `REPO` or `REPO@REVISION`. Every file then has one commit, even if a branch moves."""
    if (directory := Path(reference).expanduser()).is_dir():
        return Repository(str(directory))
    name, separator, revision = reference.partition("@")
    if separator and not revision:
        raise InputError(f"{reference} has no revision after the @. Give a branch, a tag or a commit.")
    if Path(name).expanduser().is_dir():  # Transformers would load the directory and ignore the revision.
        raise InputError(f"{name} is a local directory, so it has no revision {revision!r}.")
    hub, revision = importlib.import_module("huggingface_hub"), revision or default_revision
    try:
        resolved = hub.resolve_revision(name, revision=revision, local_files_only=hub.is_offline_mode())
    except hub.errors.RevisionNotFoundError as error:
        raise InputError(f"{name} has no branch, tag or commit {revision!r}.") from error
    except hub.errors.HfHubHTTPError:
        # A download also falls back to the cache, for example for a private repository without a token.
        with contextlib.suppress(hub.errors.RevisionResolutionError):
            return Repository(name, hub.resolve_revision(name, revision=revision, local_files_only=True).resolved)
        raise
    return Repository(name, resolved.resolved)
