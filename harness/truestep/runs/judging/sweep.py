"""Taking a target through the examples of every operator, with a new worker after each crash."""

from __future__ import annotations

import shutil
from pathlib import Path

from truestep.errors import Unsupported, WorkerError
from truestep.findings import Verdict
from truestep.protocol.requests import Logging, Mishap, SiftCalls, Sweep
from truestep.runs.judging.device import Device
from truestep.runs.running.postmortem import TimedOut
from truestep.trace import Trace

__tracebackhide__ = True
_MOST_MISHAPS = 40


def sweep(device: Device, trace: Trace) -> None:
    """Each stretch is judged as it ends, and only its wrong calls stay on the disk."""
    examples, verdict = device.operator_examples(), Verdict()
    folders: list[Path] = []
    mishaps: list[Mishap] = []
    start, logged = 0, trace
    while start >= 0:
        folders.append(folder := device.workdir.made("calls"))
        is_full, seconds = device.level == "full", device.timeout / 4
        wanted = Sweep(examples, folder, start, seconds, is_full, tuple(mishaps))
        try:
            logged = device.logged(trace, Logging(sweep=wanted))
        except WorkerError as error:
            mishap = _mishap(folder, error)
            if not mishap or mishap in mishaps or len(mishaps) == _MOST_MISHAPS:
                raise
            mishaps.append(mishap)
        else:
            if not (folder / "done").exists():
                raise Unsupported("the trainer did not call the model's forward pass")
        start = int((folder / "done").read_text()) if (folder / "done").exists() else start
        verdict.absorb(device.referee.ask(SiftCalls(folder, trace.numerics)))
    for folder in folders:
        for file in folder.glob("part*"):
            file.rename(logged.folder / f"calls{logged.steps[0].number}.{file.name}")
        shutil.rmtree(folder)
    wrong, verdict.findings = verdict.findings, []
    device.report("", trace, verdict)
    if wrong:  # judged again where they now lie, for the known failures and the bundle
        device.judge("", "operators", logged)


def _mishap(folder: Path, error: WorkerError) -> Mishap | None:
    calling = folder / "calling"
    if error.exception or len(words := calling.read_text().split() if calling.exists() else []) < 2:
        return None
    return Mishap(int(words[0]), words[1], "hangs" if isinstance(error, TimedOut) else "crashes")
