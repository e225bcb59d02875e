"""A failure as one zip file: `bundle.json`, and the traces without their checkpoints."""

from __future__ import annotations

import dataclasses
import json
import re
import shutil
import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import truestep
from truestep.codec import decode, encode
from truestep.errors import SetupError
from truestep.findings import Finding
from truestep.findings.recurrence import Recurrence
from truestep.protocol.requests import View
from truestep.results.storage.files import write_whole, writing
from truestep.results.storage.records import LiveCase
from truestep.results.storage.results import plain
from truestep.results.storage.secrets import Secrets
from truestep.spec import RunSpec
from truestep.target import Backend
from truestep.trace import Trace

BUNDLE_FORMAT = 1
MANIFEST = "bundle.json"
# No checkpoint fits this, since most are pickles. truestep never opens a `repeat_` file.
_MEMBER = re.compile(
    r"\d+/((trace|(tape|calls)[\w.]+)\.json|[\w.]+\.safetensors"
    r"|export/(config\.json|model\.safetensors)|repeat_\w+\.(py|pt))",
    re.ASCII,
)
_PACKED_UNASKED_BYTES = 64 << 20
_MOST_JSON_BYTES = 64 << 20
_MOST_MEMBERS = 100_000
_MOST_GROWTH = 100
OUTPUTS_FILE = "outputs.safetensors"
RELEASED_PATHS = {
    "truestep.reference.replay:judge_gradients": "gradients",
    "truestep.reference.replay:judge_buffers": "buffers",
    "truestep.reference.replay:judge_evaluations": "evaluations",
    "truestep.reference.updates:judge_updates": "updates",
    "truestep.reference.free_run:judge_loss_curve": "loss_curve",
    "truestep.reference.free_run:judge_losses_close": "losses_close",
    "truestep.reference.dropout:judge_dropout": "dropout",
    "truestep.reference.same:judge_same": "same",
    "truestep.reference.masks:judge_masks": "masks",
    "truestep.reference.band:judge_band": "band_of_points",
    "truestep.reference.checks:judge_replicas": "replicas",
    "truestep.reference.checks:judge_saves": "saves",
    "truestep.reference.checks:judge_load": "load",
    "truestep.reference.checks:judge_handover": "handover",
    "truestep.reference.checks:judge_export": "export",
}
"""The id of each check that the bundles of the first release name by its place in the source."""


@dataclass(frozen=True)
class FailedCheck:
    """What the reference was asked when it found the difference that failed a case."""

    check: str
    traces: tuple[View, ...]
    settings: Mapping[str, Any]
    what: str
    known: tuple[tuple[str, int, str], ...]
    """The stage, step and tensor of each finding that a known failure excused."""
    outputs: Path | None = None
    """The folder with the modules' outputs, if the diagnosis asked for them."""
    imitating: tuple[str, ...] = ()
    """The known faults that the CPU had too."""
    calls: View | None = None
    """The failed run with its operator calls logged, if one of them was wrong."""

    def moved(self, place: Callable[[Path], Path]) -> FailedCheck:
        views = tuple(View(place(view.folder), view.steps) for view in self.traces)
        calls = self.calls and View(place(self.calls.folder), self.calls.steps)
        outputs = self.outputs and place(self.outputs)
        return dataclasses.replace(self, traces=views, outputs=outputs, calls=calls)


@dataclass(frozen=True)
class Manifest:
    id: str
    target: str
    config: str
    backend: Backend
    reason: str
    rerun: str | None
    findings: tuple[Finding, ...]
    check: FailedCheck | None
    """The failed check, with bare names as folders. None for one that watches the device itself."""
    tensors: bool
    spec: Any = None
    truestep: str = truestep.__version__
    format: int = BUNDLE_FORMAT
    recurrence: Recurrence | None = None


def with_ancestors(folders: Iterable[Path]) -> list[Path]:
    """The traces in `folders`, and those that they resume."""
    found = list(dict.fromkeys(folders))
    for folder in found:
        earlier = Trace.read(folder).resumed_from
        if earlier and earlier.exists() and earlier not in found:
            found.append(earlier)
    return found


def manifest_of(case: LiveCase, spec: RunSpec, check: FailedCheck | None) -> Manifest:
    assert case.backend is not None
    check = check and check.moved(lambda folder: Path(folder.name))
    told = (case.reason, case.rerun, case.findings)
    whose = (case.id, case.target, case.config, case.backend)
    return Manifest(*whose, *told, check, False, spec, recurrence=case.recurrence)


def write_bundle(kept: Path, manifest: Manifest, secrets: Secrets) -> str:
    """Bundle the traces in `kept`, beside that folder. Return the line that tells the user."""
    for file in _members(kept):  # in the folder, from which `pack` may take them later
        _mask(file, secrets)
    manifest = secrets.masked(manifest)
    path, size = bundle_of(kept), sum(file.stat().st_size for file in _members(kept))
    is_small = size <= _PACKED_UNASKED_BYTES
    _write(path, manifest, kept, with_tensors=is_small)
    if is_small:
        return f"bundle: {path}"
    return f"bundle: {path} (`truestep pack` adds its {size >> 20} MiB of tensors)"


def _mask(file: Path, secrets: Secrets) -> None:
    if file.suffix not in (".json", ".py"):
        return
    text = file.read_text(encoding="utf-8")
    if file.name == "trace.json" or secrets.may_be_in(text):
        is_json = file.suffix == ".json"
        content = json.loads(text) if is_json else text
        if (masked := secrets.masked(content)) != content:
            write_whole(file, json.dumps(masked) if is_json else masked)


def bundle_of(kept: Path) -> Path:
    return kept.with_name(f"{kept.name}.zip")


def _members(kept: Path) -> list[Path]:
    files = sorted(file for file in kept.rglob("*") if file.is_file() and not file.is_symlink())
    return [file for file in files if _MEMBER.fullmatch(file.relative_to(kept).as_posix())]


def _write(path: Path, manifest: Manifest, kept: Path, with_tensors: bool) -> None:
    data = plain(encode(dataclasses.replace(manifest, tensors=with_tensors)))
    with writing(path) as draft, zipfile.ZipFile(draft, "w", strict_timestamps=False) as archive:
        archive.writestr(MANIFEST, json.dumps(data, indent=1))
        for file in _members(kept):
            if with_tensors or file.suffix != ".safetensors":
                archive.write(file, file.relative_to(kept))


def pack(path: Path) -> int:
    """Add the tensors that a large failure's bundle was written without. Return its size."""
    with Bundle(path) as bundle:
        manifest = bundle.manifest
    if not manifest.tensors:
        _write(path, manifest, _traces_beside(path), with_tensors=True)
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

    def malformed(self, error: Exception) -> SetupError:
        return self.refusal(f"its contents are not as truestep writes them ({error!r})")

    def _read_manifest(self) -> Manifest:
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
            data = json.loads(self._archive.read(MANIFEST))
            version = data["format"]
        except Exception:  # each codec of a zip file has an error of its own
            raise self.refusal(f"it has no readable {MANIFEST}") from None
        if version != BUNDLE_FORMAT:
            raise SetupError(f"{self.path} has bundle format {version!r}; upgrade truestep")
        try:
            manifest = decode(Manifest, data)
        except ValueError as error:
            raise self.malformed(error) from None
        if (check := manifest.check) and check.check in RELEASED_PATHS:
            check = dataclasses.replace(check, check=RELEASED_PATHS[check.check])
        return dataclasses.replace(manifest, check=check)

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
        if not self.manifest.tensors:
            kept = _traces_beside(self.path).resolve()
            for file in _members(kept):
                link = folder / file.relative_to(kept)
                if file.suffix == ".safetensors" and not link.exists():
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(file)
