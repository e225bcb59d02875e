"""Why a command left nothing to judge, with the cure and the script's own last lines."""

from __future__ import annotations

import re
from collections.abc import Container, Sequence
from pathlib import Path

from truestep.findings.phrases import count
from truestep.protocol.channel import Channel
from truestep.protocol.watched import MOST_PASSES, Process, exit_status, jobs_of
from truestep.runs.running.logs import quoted, tail
from truestep.runs.running.postmortem import ending_of
from truestep.watch.outside.script import HowItEnded, Ran
from truestep.watch.writes.saves import REFUSAL

_LINES = 16
_KEEP_THE_PATH = (
    "The recorder comes in through PYTHONPATH and TRUESTEP_WATCH. Where the command sets "
    'PYTHONPATH, keep the old value, as in PYTHONPATH="src:$PYTHONPATH". Leave out Python\'s -I, '
    "-E and -S. A container or another machine must get both variables, and see the work folder."
)
_UNSEEN_FILES = (
    "If the script has just saved that file, a program or a native library may not see it, since "
    "saves are set aside. Give --allow-writes, with an output folder that holds nothing of value."
)


def trouble(ran: Ran, timeout: float, is_diverted: bool) -> str:
    """Say why a command cannot be judged, if so. `is_diverted` says that writes were set aside."""
    if not (what := _what(ran, timeout)):
        return ""
    raised = _raised(ran)
    said = tail(ran.log, _LINES, _text(raised[0]) if raised else "")
    last = f"its last lines:\n{quoted(said)}" if said else "it printed nothing"
    if re.search("No such file|FileNotFound", said) and is_diverted:
        last += f"\n{_UNSEEN_FILES}"
    return f"{ran.title} {what}\n{last}"


def _what(ran: Ran, timeout: float) -> str:
    marks, processes = Channel(ran.folder).names(), ran.processes.values()
    steps = max((process.steps for process in processes), default=0)
    progress = f"after {count(steps, 'step')}" if steps else "before its first step"
    if ran.ending is HowItEnded.REFUSED:
        return f"was ended, since {_refusal(ran.folder)}"
    if ran.ending is HowItEnded.UNWATCHED:
        return f"was ended, since it would train without the recorder\n{_KEEP_THE_PATH}"
    if ran.ending is HowItEnded.FORBIDDEN:
        return (
            f"was ended before it could {_text(ran.folder / REFUSAL)}\n"
            "Nothing was changed. To let all of its writes through, give --allow-writes."
        )
    if ran.ending is HowItEnded.TIMED_OUT:
        return f"ran out of time {progress}; give --timeout more than {timeout:g} seconds"
    if ran.ending is HowItEnded.BY_ITSELF:
        if ran.status:
            return f"crashed {progress}: it {ending_of(ran.status)}"
        # Another of its programs may have failed on purpose, as a test for a GPU does.
        if any(not steps or _stopped_training(ran, mark) for mark in _raised(ran)):
            return f"crashed {progress}, though its status was 0"
        if failed := next((own for own in _last_job(ran) if exit_status(own) != 0), None):
            return f"crashed {progress}, though its status was 0: {how_it_ended(failed)}"
    return "" if steps else _why_no_step(marks, list(processes))


def why_unguarded(folder: Path, processes: Sequence[Process], why: str) -> str:
    """Say why no look at a guarded command was judged. `why` is what guard itself knows."""
    if "refused" in (marks := Channel(folder).names() if folder.exists() else set()):
        why = _refusal(folder)
    if why:
        return f"the job was unguarded from step 1, since {why}"
    return f"the command {_why_no_step(marks, processes)}"


def _refusal(folder: Path) -> str:
    python, *lines = _text(folder / "refused").splitlines() or [""]
    return (
        f"the recorder cannot start in {python}, where it needs Python 3.8, "
        f"torch 2.0 and numpy:\n{quoted(chr(10).join(lines[-4:]))}"
    )


def _why_no_step(marks: Container[str], processes: Sequence[Process]) -> str:
    if "python" not in marks:
        return f"started no Python program that the recorder could reach\n{_KEEP_THE_PATH}"
    if "torch" not in marks:
        return "is no PyTorch program: none of its Python processes imported torch"
    passes = max((process.passes for process in processes), default=0)
    idle = sorted({name for process in processes for name in process.idle_optimizers})
    done = f"ran {count(passes, 'backward pass', 'backward passes')}"
    if passes >= MOST_PASSES:
        done = f"was ended after {count(passes, 'backward pass', 'backward passes')}"
    if idle:
        return f"never stepped: it {done}, and did not call step() of its {', '.join(idle)}"
    if passes:
        return f"never stepped: it {done}, but called no optimizer and wrote to no parameter"
    return "never stepped: it imported torch, but ended before any backward pass or optimizer step"


def _last_job(ran: Ran) -> list[Path]:
    """Where an earlier one has failed, the verdict on the others still stands, with a gap."""
    stepped = {own: process for own, process in ran.processes.items() if process.steps}
    return [own for job in jobs_of(stepped)[-1:] for own in job]


def how_it_ended(own: Path) -> str:
    status = exit_status(own)
    how = "was killed by a signal" if status is None else f"exited with status {status}"
    return f"the process that trained {how}"


def _raised(ran: Ran) -> list[Path]:
    """The marks of the processes that ended in an exception: those that trained, then by time."""
    marks = ran.folder.glob("raised.*")
    return sorted(marks, key=lambda m: (not _is_of_training(ran, m), m.stat().st_mtime_ns))


def _is_of_training(ran: Ran, mark: Path) -> bool:
    return any(mark.suffix == f".{process.pid}" for process in ran.processes.values())


def _stopped_training(ran: Ran, mark: Path) -> bool:
    """A worker of a pool hands its exception to its parent, and itself ends well."""
    last = max((own / "process").stat().st_mtime_ns for own in ran.processes)
    is_short = all(process.updates < ran.asked for process in ran.processes.values())
    return _is_of_training(ran, mark) or (is_short and mark.stat().st_mtime_ns >= last)


def _text(mark: Path) -> str:
    return mark.read_text(encoding="utf-8", errors="replace")
