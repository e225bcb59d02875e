"""Traces with their checkpoints, kept for another release of the stack to resume."""

from __future__ import annotations

import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from truestep.errors import SetupError, Unsupported
from truestep.results.storage.files import identities, take_access
from truestep.results.storage.records import differences
from truestep.spec import RunSpec
from truestep.target import WorkloadInfo
from truestep.trace import TraceFile

_VERSIONS = "versions.json"


def kept_in(folder: Path) -> list[Path]:
    return [file.parent for file in folder.glob("*/trace.json")]


def check_folders(save_to: Path | None, resume_from: Path | None) -> None:
    if resume_from is None:
        return
    if not (old := kept_in(resume_from)):
        raise SetupError(f"{resume_from} holds no checkpoints; fill it with --truestep-save-to")
    # Through links and `..`, also past a folder that is not there yet.
    replaced = kept_in(Path(os.path.realpath(save_to))) if save_to else []
    if identities(replaced) & identities([*old, *resume_from.resolve().parents]):
        raise SetupError(
            f"--truestep-save-to would replace the checkpoints in {resume_from}, which "
            "--truestep-resume-from is to judge; give --truestep-save-to another folder"
        )


def keep(trace: Path, versions: Mapping[str, str], kept: Path) -> None:
    """Copy `trace` to `kept`.

    It replaces only what the same versions saved, and only once the copy is whole.
    """
    kept = Path(os.path.realpath(kept))
    try:
        _check_replaceable(kept, versions)
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=kept.parent) as scratch:
            draft = shutil.copytree(trace, Path(scratch, "new"))
            (draft / _VERSIONS).write_text(json.dumps(versions))
            if kept.exists():
                for new in (*draft.rglob("*"), draft):
                    if (old := kept / new.relative_to(draft)).exists():
                        take_access(old, new)
                kept.rename(Path(scratch, "old"))
            draft.rename(kept)
    except OSError as error:
        raise SetupError(f"{kept} cannot be written: {error}") from None


def _check_replaceable(kept: Path, versions: Mapping[str, str]) -> None:
    if not (kept.exists() and any(kept.iterdir())):
        return
    cure = "give --truestep-save-to another folder, or delete that one"
    try:
        changed = differences(_versions_of(kept), versions, "->")
    except SetupError:
        raise SetupError(f"{kept} is in the way, and is no whole checkpoint; {cure}") from None
    if changed:
        raise SetupError(
            f"{kept} holds another release's checkpoint ({', '.join(changed)}); {cure}"
        )


def _versions_of(kept: Path) -> dict[str, str]:
    try:
        return dict(json.loads((kept / _VERSIONS).read_text()))
    except (OSError, TypeError, ValueError) as error:
        raise SetupError(f"{kept / _VERSIONS} cannot be read: {error}") from None


def fetch(kept: Path, folder: Path) -> dict[str, str]:
    """Copy a kept trace to `folder`, and return the versions under which it was made."""
    if not (kept / _VERSIONS).exists():
        raise Unsupported("the earlier run kept no checkpoint for this case")
    shutil.copytree(kept, folder)
    return _versions_of(kept)


def refusal(kept: Path, why: str) -> SetupError:
    return SetupError(f"the kept checkpoint {kept} is refused, and was not loaded: {why}")


def adopt(kept: Path, folder: Path, spec: RunSpec, workload: WorkloadInfo) -> None:
    """Leave nothing in the copy's `trace.json` that names other code than this run's own."""
    record = TraceFile.read(folder)
    if (record.spec.label, record.spec.workload) != (spec.label, spec.workload):
        raise refusal(kept, f"it is of the case {record.spec.label[:200]!r}")
    paths = [name for saved in record.checkpoints for name in (saved.path, *saved.other_paths)]
    for name in (*paths, *record.states):
        if folder.resolve() not in (folder / name).resolve().parents:
            raise refusal(kept, f"it names {name[:200]!r}, which is outside its folder")
    own = record.spec.replace(optimizer_class=spec.optimizer_class)
    dataclasses.replace(record, spec=own, workload=workload, resumed_from=None).write(folder)
