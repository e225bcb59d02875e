"""What `watch` and `guard` both need to judge a record: a reference, and the known failures."""

from __future__ import annotations

import dataclasses
import os
import shlex
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from truestep.protocol.messages import WorkerSettings
from truestep.protocol.watched import Process
from truestep.results.storage.known import KnownFailure
from truestep.runs.running.pool import FOR_THE_REFERENCE
from truestep.runs.running.process import Worker
from truestep.watch.outside.request import TARGET
from truestep.watch.outside.verdict import case_id, versions_of
from truestep.worker.host import limits


def start_reference(
    process: Process,
    boot: Path,
    folder: Path,
    tell: Callable[[str], None],
    is_beside_a_job: bool = False,
) -> Worker:
    settings = WorkerSettings(threads=limits.cores(), environment=FOR_THE_REFERENCE)
    command = [*_interpreter(process), str(boot)]
    if is_beside_a_job:
        settings = dataclasses.replace(settings, threads=1)
        command[:0] = ["nice"] * bool(shutil.which("nice"))
    return Worker("the reference", command, folder, settings, tell)


def _interpreter(process: Process) -> list[str]:
    """The script's own, with the torch and numpy that the script had on its path."""
    if not os.path.exists(process.python):  # it ran on another machine, or in a container
        return [sys.executable]
    prefix = Path(process.python).parent.parent
    places = [
        entry
        for entry in map(Path, process.path)
        if entry.is_absolute() and not entry.is_relative_to(prefix)
        if any((entry / package / "__init__.py").exists() for package in ("torch", "numpy"))
    ]
    path = os.pathsep.join(filter(None, (*map(str, places), os.environ.get("PYTHONPATH"))))
    return ["env", f"PYTHONPATH={path}", process.python] if places else [process.python]


def entries_for(
    link: str, known: Sequence[KnownFailure], processes: Sequence[Process], label: str = ""
) -> list[KnownFailure]:
    versions = versions_of(processes)
    return [
        entry
        for entry in known
        if entry.is_for(TARGET, "")
        and entry.holds_for(versions)
        and entry.fits("script", {})
        and (entry.covers(case_id(link)) or entry.covers(case_id(link, label)))
    ]


def keep_repeats(
    programs: Sequence[str], data: Path, stem: Path, python: str, first: int = 1
) -> Iterator[str]:
    """Keep each program beside what it needs of the folder `data`, and give its command."""
    for file in data.glob("*.pt") if programs else ():
        shutil.move(file, stem.with_name(file.name))
    for number, program in enumerate(programs, first):
        (path := Path(f"{stem}{number}.py")).write_text(program, encoding="utf-8")
        yield shlex.join([python, str(path)])
