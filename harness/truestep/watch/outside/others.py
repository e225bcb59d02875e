"""What else a command runs beside a job that has its steps, or would have run after it."""

from __future__ import annotations

import contextlib
import itertools
import re
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from truestep.protocol.watched import Process, exit_status, has_parked, jobs_of, title_of
from truestep.watch.outside.tree import Tree, has_torch, is_shell, runs_a_script

_STRAGGLER_SECONDS = 60
_IDLE_SECONDS = 3
_MOST_SCRIPT_BYTES = 1 << 16
_LAUNCH = re.compile(r"(^|[\s/])(python[\d.]*|torchrun|accelerate|deepspeed|\$\{?PYTHON\}?)\s")
_LOOP = re.compile(r"(^|[\s;])(for|while|until)\s")


class Others:
    """A command's other processes, from the moment at which its first job has parked."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._progress: object = None
        self._progressed = time.monotonic()
        self._work: dict[psutil.Process, tuple[float, float]] = {}
        """Each process's CPU time, and when that last rose."""

    def are_coming(self, processes: Mapping[Path, Process]) -> bool:
        """Whether it is worth waiting for another rank or job."""
        now, progress = time.monotonic(), [(p.pid, p.steps) for p in processes.values()]
        if progress != self._progress:
            self._progress, self._progressed = progress, now
        # A rank that serves the others, and does not train, never parks.
        if now - self._progressed > _STRAGGLER_SECONDS:
            return False
        for job in jobs_of(processes):
            parked = [process for own, process in job.items() if has_parked(own)]
            done = sum(has_parked(own) or exit_status(own) is not None for own in job)
            if parked and done < parked[0].ranks:
                return True
        going = [p for own, p in processes.items() if p.steps and not has_parked(own)]
        going = [p for p in going if p.host == socket.gethostname()]
        members, family = self._tree.members(), self._family(processes, descendants=False)
        if {p.pid for p in going} & {member.pid for member in members if member not in family}:
            return True
        return sum(self._is_working(member, now) for member in self._strangers(processes)) > 0

    def _is_working(self, process: psutil.Process, now: float) -> bool:
        with contextlib.suppress(psutil.Error):
            used = sum(process.cpu_times()[:2])
            if process not in self._work or used > self._work[process][0] + 0.1:
                self._work[process] = used, now
            return now - self._work[process][1] < _IDLE_SECONDS
        return False

    def _parked(self, processes: Mapping[Path, Process]) -> list[psutil.Process]:
        here = socket.gethostname()
        pids = {p.pid for own, p in processes.items() if has_parked(own) and p.host == here}
        return [member for member in self._tree.members() if member.pid in pids]

    def _family(self, processes: Mapping[Path, Process], descendants: bool) -> set[psutil.Process]:
        """The parked processes with their launchers, and perhaps their loaders and savers."""
        found = set()
        for process in self._parked(processes):
            with contextlib.suppress(psutil.Error):
                found.update([process, *process.parents()])
                found.update(process.children(recursive=True) if descendants else ())
        return found

    def _strangers(self, processes: Mapping[Path, Process]) -> Iterator[psutil.Process]:
        """The Pythons that may be about to train a job of their own."""
        family = self._family(processes, descendants=True)
        trainers = {process.pid for process in processes.values() if process.steps}
        others = (member for member in self._tree.members() if member not in family)
        return (member for member in others if member.pid not in trainers and runs_a_script(member))

    def left_out(self, processes: Mapping[Path, Process]) -> list[str]:
        """What ending the command now keeps from being judged, in words."""
        lines = []
        for member in filter(has_torch, self._strangers(processes)):
            with contextlib.suppress(psutil.Error):
                lines.append(f"`{title_of(member.cmdline())}`, which had not begun to train")
        members, seen = self._tree.members(), {process.title for process in processes.values()}
        for process in self._parked(processes)[:1]:
            with contextlib.suppress(psutil.Error, OSError):
                chain = [process, *(parent for parent in process.parents() if parent in members)]
                for child, shell in itertools.pairwise(chain):
                    lines += (
                        _later(_text_of(shell), child.cmdline(), seen) if is_shell(shell) else []
                    )
        return list(dict.fromkeys(lines))


def _text_of(shell: psutil.Process) -> str:
    words = shell.cmdline()[1:]
    if not (first := next((word for word in words if not word.startswith("-")), "")):
        return ""
    if any(re.fullmatch(r"-[a-z]*c[a-z]*", word) for word in words[: words.index(first)]):
        return first
    # By its descriptor, since the shell may have left the folder in which it was started.
    names = [file.path for file in shell.open_files() if Path(file.path).name == Path(first).name]
    with open(names[0] if names else Path(shell.cwd(), first), errors="replace") as file:
        return file.read(_MOST_SCRIPT_BYTES)


def _later(text: str, running: Sequence[str], seen: set[str]) -> list[str]:
    """The launches in a shell's text that follow the one which is `running`, less those `seen`."""
    text = re.sub(r"(^|\s)#.*", "", text.replace("\\\n", " "))
    pieces = [
        " ".join(piece.split()).strip("() ") for piece in re.split(r"(?<![>|])&+|\|\||[;\n]", text)
    ]
    launches = [n for n, piece in enumerate(pieces) if _LAUNCH.search(f"{piece} ")]

    def likeness(n: int) -> tuple[int, int]:
        words = {word.strip("'\"") for word in pieces[n].split()}
        return len(words.intersection(running[1:])), -len(words)

    place = max(launches, key=likeness, default=len(pieces))
    lines = [f"`{pieces[n]}`" for n in launches if n > place and pieces[n] not in seen]
    opened = sum(bool(_LOOP.search(piece)) - piece.startswith("done") for piece in pieces[:place])
    return lines + ["the later rounds of the shell's loop"] * (opened > 0)
