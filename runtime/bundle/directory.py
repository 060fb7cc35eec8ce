"""A bundle: a directory with a graph, its engine, its validation samples, and a manifest."""

from __future__ import annotations

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
from pydantic import ValidationError

from ..engine.library import ENGINE_MARKER
from ..errors import InputError, summarize_exception
from ..progress import log
from ..report import page, readme, rendering
from . import onnx_io, staging
from .manifest import FORMAT_VERSION, SHAPE_ROLES, Engine, ExecutionRecord, Manifest, OutputSpec
from .migration import migrate_manifest
from .preprocessing import TextPreprocessing

MANIFEST, MODEL, ENGINE, REPORT = "manifest.json", "model.onnx", "model.engine", "report.html"
README, POSTPROCESS = "README.md", "postprocess.onnx"
ENCODER, TOKENIZER = "encoder", "tokenizer"
SENTENCEPIECE_SPEC = "sentencepiece.json"
"""Subdirectories of a bundle. The encoder directory has its own graph and engine."""
FAILED_SUFFIX = ".failed"
"""Marks a failed bundle written next to one that passed. Searches of the parent directory skip it."""
_TEXT_SUFFIXES = {".json", ".jinja"}
_MARKER_SEARCH_BYTES = 1 << 20
"""TensorRT serializes the network name before the weights."""


@dataclass
class Bundle:
    path: Path
    manifest: Manifest

    @classmethod
    def open(cls, path: str | os.PathLike[str], for_rebuild: bool = False) -> Bundle:
        """Read a bundle and verify its files against the manifest. With `for_rebuild`, the engine may be missing."""
        bundle = cls(Path(path), read_manifest(Path(path)))
        manifest = bundle.manifest
        if for_rebuild:
            _reject_foreign_engine(bundle.path, manifest)
        for missing in [name for name in bundle.list_engine_files() if not (bundle.path / name).exists()]:
            if not for_rebuild:
                raise InputError(f"{missing!r} is missing from the bundle {path}. `actforge build` makes a new one.")
            manifest = bundle.update_manifest(engine=None, files=_omit_files(manifest.files, [missing]))
        required_files = {
            *bundle._get_component_paths(MODEL),
            *(case.file for case in manifest.cases),
            *bundle.list_engine_files(),
        }
        required_files |= {POSTPROCESS} if manifest.postprocess else set()
        required_files |= (
            {f"{TOKENIZER}/tokenizer.json"} if isinstance(manifest.preprocessing, TextPreprocessing) else set()
        )
        try:
            if unlisted := required_files - set(manifest.files):
                raise InputError(f"its manifest has no hash for {min(unlisted)!r}.")
            if not set(SHAPE_ROLES) <= {case.role for case in manifest.cases}:
                raise InputError("its manifest lacks samples at the min, opt or max shape.")
            if any(len(case.output_shapes) != len(manifest.outputs) for case in manifest.cases):
                raise InputError("its manifest's samples do not match its outputs.")
            for name, digest in bundle.compute_hashes(manifest.files).items():
                if digest != manifest.files[name]:
                    raise InputError(f"{name!r} has changed since it was written.")
        except InputError as error:
            raise InputError(f"The bundle {path} is damaged: {error} Export it again.") from error
        return bundle

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def passed(self) -> bool:
        """Whether the verdict's status is `passed`. A smoke test does not count."""
        return self.manifest.verdict is not None and self.manifest.verdict.status == "passed"

    def update_manifest(self, **fields: Any) -> Manifest:
        """Replace the manifest in memory, and return the new one. `save` writes it."""
        self.manifest = self.manifest.with_fields(**fields)
        return self.manifest

    def load_model(self) -> ir.Model:
        return onnx_io.load_model(self.path / MODEL, self.manifest.files)

    def load_postprocess_model(self) -> ir.Model:
        return onnx_io.load_model(self.path / POSTPROCESS, self.manifest.files)

    def list_model_files(self) -> list[str]:
        return [name for name in self.manifest.files if name.startswith(self._get_component_paths(MODEL))]

    def find_tokenizer_file(self) -> Path | None:
        """Return the path of tokenizer.json, or of the description of a SentencePiece tokenizer."""
        names = (f"{TOKENIZER}/{name}" for name in ("tokenizer.json", SENTENCEPIECE_SPEC))
        return next((self.path / name for name in names if name in self.manifest.files), None)

    def list_engine_files(self) -> tuple[str, ...]:
        return self._get_component_paths(ENGINE) if self.manifest.engine else ()

    def get_encoder_bundle(self) -> Bundle | None:
        """Return the encoder of an encoder-decoder model, as a bundle that can be built and run."""
        manifest, prefix = self.manifest, f"{ENCODER}/"
        if manifest.generation is None or (encoder := manifest.generation.encoder) is None:
            return None
        encoder_fields = {
            "inputs": encoder.inputs,
            "outputs": [OutputSpec(name=name) for name in encoder.outputs],
            "files": {name.removeprefix(prefix): x for name, x in manifest.files.items() if name.startswith(prefix)},
            "feedback": {},
            "generation": None,
        }
        return Bundle(self.path / ENCODER, manifest.with_fields(**encoder_fields))

    def _get_component_paths(self, name: str) -> tuple[str, ...]:
        generation = self.manifest.generation
        return (name, f"{ENCODER}/{name}") if generation and generation.encoder else (name,)

    def count_model_bytes(self) -> int:
        return sum((self.path / name).stat().st_size for name in self.list_model_files())

    def compute_hashes(self, names: Iterable[str]) -> dict[str, str]:
        return hash_files(self.path, names)

    def save(self) -> None:
        """Write the manifest, and the report and README derived from it. A user-edited README is preserved."""
        staging.write_text(self.path / MANIFEST, self.manifest.model_dump_json(indent=1))
        self.write_report()
        if not _has_user_readme(self.path):
            staging.write_text(self.path / README, readme.render_readme(self.manifest))

    def write_report(self) -> None:
        """Write `report.html`. A catalog entry's report links to the catalog index, if there is one."""
        entry = self.path.absolute().parent
        has_index = entry.name == self.manifest.source and rendering.is_generated_page(entry.parent / rendering.INDEX)
        staging.write_text(self.path / REPORT, page.render_report(self.manifest, has_index))

    def save_unless_read_only(self) -> None:
        """Record a new result in a published bundle, unless another run has replaced that bundle meanwhile."""
        stored = read_manifest(self.path).files
        if stored != {name: x for name, x in self.manifest.files.items() if name in stored or not _is_sample(name)}:
            return
        try:
            self.save()
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
            log.info("%s is read-only, so this result is not recorded in it.", self.path)

    def install_engine(self, directory: Path, engine: Engine) -> None:
        """Move in the new engine from `directory`, and the graph that it was built from if that is there too."""
        manifest, new_hashes = self.manifest, hash_files(directory)
        engine_files, graph_files = (
            self._get_component_paths(ENGINE),
            [name for name in manifest.files if name.startswith(MODEL)],
        )
        outdated = {*engine_files, *(graph_files if MODEL in new_hashes else ())} & set(manifest.files)
        self.manifest = manifest.clear_records(ExecutionRecord)
        manifest = self.update_manifest(files=_omit_files(manifest.files, engine_files))
        if MODEL in new_hashes:
            self._replace_directory(directory, new_hashes, outdated, engine)
            return
        if outdated:  # The manifest must never list a hash that does not match its file.
            self.save()
        for name in engine_files:
            (directory / name).replace(self.path / name)
        self.update_manifest(engine=engine, files=manifest.files | new_hashes)
        self.save()

    def _replace_directory(
        self, directory: Path, new_hashes: dict[str, str], outdated: set[str], engine: Engine
    ) -> None:
        """Replace the bundle directory atomically, since the graph, weights and manifest must change together."""
        original_path, manifest = self.path, self.manifest
        retained_hashes = _omit_files(manifest.files, outdated)
        with staging.create_scratch_directory(original_path.resolve().parent) as scratch:
            self.path = scratch / "new"
            for name in (*retained_hashes, *new_hashes):
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                if name in new_hashes:
                    (directory / name).replace(self.path / name)
                else:
                    shutil.copyfile(original_path / name, self.path / name)
            self.update_manifest(engine=engine, files=retained_hashes | new_hashes, trace=None)
            self.save()
            # The working directory may be inside the directory that is about to be replaced.
            self.publish(
                original_path.resolve() if Path.cwd().is_relative_to(original_path.resolve()) else original_path
            )

    def publish(self, target: Path) -> None:
        """Move this staged bundle to `target`, preserving files that a user added to an earlier bundle there."""
        managed_files = list_managed_files(target)
        for file in sorted(target.rglob("*")):
            name = file.relative_to(target)
            if any(Path(managed).is_relative_to(name) for managed in managed_files):  # A subdirectory may be a symlink.
                continue
            if (file.is_symlink() or file.is_file()) and not staging.is_scratch(name):
                if str(name) != README and (self.path / name).exists():
                    raise InputError(f"Will not overwrite {file}, which actforge did not write. Move it away.")
                (self.path / name).unlink(missing_ok=True)
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, self.path / name, follow_symlinks=False)
        if managed_files and _contains_foreign_engine(
            target, read_manifest(target)
        ):  # A damaged engine looks the same.
            shutil.copy2(target / ENGINE, self.path / f"earlier-{compute_sha256(target / ENGINE)[:8]}.engine")
        staging.replace_directory(self.path, target.resolve())
        self.path = target


def read_manifest(directory: Path) -> Manifest:
    if not (directory / MANIFEST).is_file():
        raise InputError(f"{directory} is not a bundle: it has no {MANIFEST}.")
    try:
        fields = json.loads(onnx_io.require_file_inside(directory, MANIFEST).read_bytes())
    except ValueError as error:
        raise InputError(f"{directory / MANIFEST} is damaged: {error}") from error
    if not isinstance(fields, dict) or fields.get("tool") != "actforge":
        raise InputError(f"{directory} is not a bundle: actforge did not write its {MANIFEST}.")
    try:
        migrate_manifest(fields)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{directory / MANIFEST} is damaged: {summarize_exception(error)}") from error
    if fields.get("format_version") != FORMAT_VERSION:
        raise InputError(
            f"{directory} has bundle format {fields.get('format_version')}, and this release reads formats up to "
            f"{FORMAT_VERSION}. Upgrade actforge."
        )
    try:
        return Manifest.model_validate(fields)
    except ValidationError as error:
        first_error = error.errors()[0]
        field = ".".join(map(str, first_error["loc"]))
        raise InputError(f"{directory / MANIFEST} is damaged: {field}: {first_error['msg']}.") from error


def list_managed_files(target: Path) -> set[str]:
    """Return the files at `target` that a new bundle replaces. Raise InputError if actforge did not write `target`."""
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return set()
    try:
        manifest = read_manifest(target)
    except InputError as error:
        raise InputError(f"Will not overwrite {target}. {error} Remove it, or choose another `out=`.") from error
    if ENGINE not in manifest.files:
        _reject_foreign_engine(target, manifest)
    return {MANIFEST, REPORT, *manifest.files} | (set() if _has_user_readme(target) else {README})


def _reject_foreign_engine(directory: Path, manifest: Manifest) -> None:
    if _contains_foreign_engine(directory, manifest):
        raise InputError(f"Will not overwrite {directory / ENGINE}, which actforge did not write. Move it away.")


def _contains_foreign_engine(directory: Path, manifest: Manifest) -> bool:
    engine = directory / ENGINE
    return engine.is_file() and not is_actforge_engine(engine) and compute_sha256(engine) != manifest.files.get(ENGINE)


def is_actforge_engine(file: Path) -> bool:
    with file.open("rb") as stream:
        return ENGINE_MARKER.encode() in stream.read(_MARKER_SEARCH_BYTES)


def find_bundles(target: Any, include_failed: bool = False) -> list[Path]:
    """Return the bundle paths of a command's result or of a directory.

    A directory that is not itself a bundle is searched up to three levels deep.
    """
    if hasattr(target, "bundles"):
        return [bundle.path for bundle in target.bundles]
    directory = Path(target)

    def is_excluded(name: str) -> bool:
        return name.startswith(".") or (name.endswith(FAILED_SUFFIX) and not include_failed)

    for pattern in ([MANIFEST], [f"{'*/' * depth}{MANIFEST}" for depth in (1, 2, 3)]):
        bundle_paths = sorted(file.parent for glob in pattern for file in directory.glob(glob))
        bundle_paths = [path for path in bundle_paths if not any(map(is_excluded, path.relative_to(directory).parts))]
        bundle_paths = [path for path in bundle_paths if path == directory or not _is_foreign_directory(path)]
        if bundle_paths:
            return bundle_paths
    raise InputError(f"There is no bundle in {directory}: no {MANIFEST} was found there.")


def _omit_files(hashes: dict[str, str], names: Collection[str]) -> dict[str, str]:
    return {name: digest for name, digest in hashes.items() if name not in names}


def _is_sample(name: str) -> bool:
    return name.startswith("samples/")


def _has_user_readme(directory: Path) -> bool:
    file = directory / README
    return file.is_file() and not readme.is_unedited(file.read_bytes())


def _is_foreign_directory(directory: Path) -> bool:
    """Whether another tool wrote the manifest. A damaged bundle must not match, so that it is reported as damaged."""
    return not (directory / MODEL).exists() and b"actforge" not in (directory / MANIFEST).read_bytes()


def hash_files(directory: Path, names: Iterable[str] | None = None) -> dict[str, str]:
    """Return the SHA-256 of each of `names` in `directory`, or of every file if `names` is None."""
    if names is None:
        names = sorted(str(file.relative_to(directory)) for file in directory.rglob("*") if file.is_file())
    paths = {name: onnx_io.require_file_inside(directory, name) for name in names}
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(paths, pool.map(compute_sha256, paths.values()), strict=True))


def compute_sha256(path: Path) -> str:
    if path.suffix in _TEXT_SUFFIXES:  # git may change its line endings.
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
