"""A failure as one zip file: `bundle.json`, and the traces without their checkpoints."""

from __future__ import annotations

import json
import os
import re
import shutil
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import truestep
from truestep.errors import SetupError
from truestep.trace import Trace

BUNDLE_FORMAT = 1
MANIFEST = "bundle.json"
# No checkpoint fits this, since most are pickles.
_MEMBER = re.compile(
    r"\d+/(trace\.json|[\w.]+\.safetensors|export/(config\.json|model\.safetensors))", re.ASCII
)
_PACKED_UNASKED_BYTES = 64 << 20
_MOST_JSON_BYTES = 64 << 20
_MOST_MEMBERS = 100_000
_MOST_GROWTH = 100
_CASE_KEYS = ("id", "target", "config", "backend", "reason", "rerun", "findings")


def with_ancestors(folders: Iterable[Path]) -> list[Path]:
    """These traces, and those that they resume."""
    found = list(dict.fromkeys(folders))
    for folder in found:
        earlier = Trace.read(folder).resumed_from
        if earlier and earlier.exists() and earlier not in found:
            found.append(earlier)
    return found


def write_bundle(
    kept: Path, record: Mapping[str, Any], spec: Mapping[str, Any], check: Mapping[str, Any]
) -> str:
    """Bundle the traces in `kept`, beside that folder. Return the line that tells the user."""
    views = [{**view, "folder": Path(view["folder"]).name} for view in check.get("traces", ())]
    manifest = {
        "format": BUNDLE_FORMAT,
        "truestep": truestep.__version__,
        **{key: record[key] for key in _CASE_KEYS},
        "spec": spec,
        "check": {**check, "traces": views} if check else None,
    }
    path, size = bundle_of(kept), sum(file.stat().st_size for file in _members(kept))
    is_small = size <= _PACKED_UNASKED_BYTES
    _write(path, manifest, kept, with_tensors=is_small)
    if is_small:
        return f"bundle: {path}"
    return f"bundle: {path} (`truestep pack` adds its {size >> 20} MiB of tensors)"


def bundle_of(kept: Path) -> Path:
    return kept.with_name(f"{kept.name}.zip")


def _members(kept: Path) -> list[Path]:
    files = sorted(file for file in kept.rglob("*") if file.is_file() and not file.is_symlink())
    return [file for file in files if _MEMBER.fullmatch(file.relative_to(kept).as_posix())]


def _write(path: Path, manifest: Mapping[str, Any], kept: Path, with_tensors: bool) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with zipfile.ZipFile(draft, "w", strict_timestamps=False) as archive:
            archive.writestr(MANIFEST, json.dumps({**manifest, "tensors": with_tensors}, indent=1))
            for file in _members(kept):
                if with_tensors or file.suffix == ".json":
                    archive.write(file, file.relative_to(kept))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def pack(path: Path) -> int:
    """Add the tensors that a large failure's bundle was written without. Return its size."""
    with Bundle(path) as bundle:
        manifest = bundle.manifest
    if not manifest["tensors"]:
        try:
            _write(path, manifest, _traces_beside(path), with_tensors=True)
        except OSError as error:
            raise SetupError(f"{path} cannot be written: {error.strerror}") from None
    return path.stat().st_size


def _traces_beside(path: Path) -> Path:
    kept = path.with_suffix("")
    if not _members(kept):
        raise SetupError(
            f"{path} was written without its tensors, and the folder {kept.name} is not beside "
            "it; run `truestep pack` on it where the case failed"
        )
    return kept


class Bundle:
    """A bundle from anyone. Only members with the names and sizes of a trace's are ever read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._archive = zipfile.ZipFile(path)
        except OSError as error:
            raise SetupError(f"the bundle {path} cannot be read: {error.strerror}") from None
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            raise self.refusal("it is not a whole zip file") from None
        try:
            self.manifest = self._read_manifest()
        except SetupError:
            self._archive.close()
            raise

    def __enter__(self) -> Bundle:
        return self

    def __exit__(self, *_: object) -> None:
        self._archive.close()

    def refusal(self, why: str) -> SetupError:
        return SetupError(
            f"{self.path} is refused: {why}; give the file that a failure names after `bundle:`"
        )

    def _read_manifest(self) -> dict[str, Any]:
        members = self._archive.infolist()
        if len(members) > _MOST_MEMBERS:
            raise self.refusal(f"it has over {_MOST_MEMBERS:,} members")
        most = _MOST_JSON_BYTES + _MOST_GROWTH * self.path.stat().st_size
        if sum(member.file_size for member in members) > most:
            raise self.refusal(f"it unpacks to over {_MOST_GROWTH} times its size")
        for member in members:
            if member.filename.endswith(".json") and member.file_size > _MOST_JSON_BYTES:
                raise self.refusal(f"{member.filename!r} is over {_MOST_JSON_BYTES >> 20} MiB")
        try:
            manifest: dict[str, Any] = json.loads(self._archive.read(MANIFEST))
            version = manifest["format"]
        except Exception:  # each codec of a zip file has an error of its own
            raise self.refusal(f"it has no readable {MANIFEST}") from None
        if version != BUNDLE_FORMAT:
            raise SetupError(f"{self.path} has bundle format {version!r}; upgrade truestep")
        if absent := [key for key in (*_CASE_KEYS, "check", "tensors") if key not in manifest]:
            raise self.refusal(f"its {MANIFEST} lacks {absent[0]!r}")
        return manifest

    def unpack(self, folder: Path) -> None:
        members = [m for m in self._archive.infolist() if m.filename != MANIFEST and not m.is_dir()]
        for member in members:
            if not _MEMBER.fullmatch(member.filename):
                raise self.refusal(f"{member.filename!r} is no part of a trace")
        folder.mkdir(parents=True)
        if (size := sum(m.file_size for m in members)) > shutil.disk_usage(folder).free:
            raise SetupError(
                f"{folder} lacks room for {size >> 20} MiB; set TMPDIR to a larger disk"
            )
        try:
            self._archive.extractall(folder, members)
        except Exception as error:
            raise self.refusal(f"it cannot be unpacked ({error})") from None
        if not self.manifest["tensors"]:
            kept = _traces_beside(self.path).resolve()
            for file in _members(kept):
                link = folder / file.relative_to(kept)
                if file.suffix == ".safetensors" and link.parent.is_dir() and not link.exists():
                    link.symlink_to(file)
