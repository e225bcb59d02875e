"""What `truestep watch` and the recorders in a script's processes say to each other.

The command's folder holds `settings`, a `heartbeat` and at last `end`. Each process that trains
makes a folder of its own in there, with `process`, its steps, and at last `parked` or `exit`.
"""

from __future__ import annotations

import functools
import json
import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Mapping, Sequence

from truestep.codec import decode
from truestep.errors import SetupError
from truestep.findings import Verdict
from truestep.findings.training import Training
from truestep.protocol.channel import Channel
from truestep.protocol.messages import Request

WATCH_FORMAT = 1
FOLDER_VARIABLE = "TRUESTEP_WATCH"
LINKS = (
    *("kernels", "backward", "objective", "loss", "combine"),
    *("update", "settings", "replicas", "loop", "saved"),
)
COMPARISONS = ("resume", "same-as")
MOST_IDLE_STEPS = 50
"""Steps that are skipped, or have a rate of zero, before the script is ended all the same."""
MOST_PASSES = 1024
"""Backward passes without an optimizer's step, before the script is ended."""


@dataclass(frozen=True)
class WatchSettings:
    steps: int = 3
    memory: int = 1 << 33
    """The bytes that judging may take on a machine."""
    compiles: bool = True
    """Whether `torch.compile` stays on."""
    replayed: bool = True
    """Follow what the links `kernels` and `backward` need."""
    compared: bool = False
    """Keep what a comparison with another run needs."""
    one_more: bool = False
    """Take one more step and end before anything saves it, so that a resume overlaps."""
    shows_tokens: bool = False
    """Keep the ids of one row's inputs and targets, which are the user's data."""
    stacks: tuple[str, ...] = ()
    """Plugins' `StackView` classes, as `module:Class`."""
    budget: float = 0.0
    """The share of a job's time that guarding it may take. Zero is for `watch`."""


@dataclass(frozen=True)
class Process:
    """A process that has begun to train. It rewrites this record after every step."""

    python: str
    host: str
    pid: int
    path: tuple[str, ...] = ()
    """The process's `sys.path`."""
    command: tuple[str, ...] = ()
    launch: str = ""
    """A key that is the same for the ranks that one launcher started."""
    rank: int = 0
    ranks: int = 1
    versions: Mapping[str, str] = field(default_factory=dict)
    devices: tuple[str, ...] = ()
    device: str = ""
    """Where its last loss lay, such as `cuda:3`."""
    passes: int = 0
    steps: int = 0
    """Calls of any optimizer, skipped ones too."""
    updates: int = 0
    """The optimizer calls that count towards `WatchSettings.steps`."""
    saves: tuple[int, ...] = ()
    """The steps after which the process saved tensors."""
    calls_compile: bool = False
    idle_optimizers: tuple[str, ...] = ()
    """The classes of the optimizers that never stepped."""
    unjudged: Mapping[str, str] = field(default_factory=dict)
    """Why the recorder had to leave a link out, by link."""
    format: int = WATCH_FORMAT

    @property
    def title(self) -> str:
        return title_of(self.command)


def title_of(command: Sequence[str]) -> str:
    """A command as messages show it. It is not cut off, since half a secret cannot be masked."""
    return shlex.join([Path(command[0]).name, *command[1:]]) if command else ""


def processes_in(folder: Path) -> dict[Path, Process]:
    """The processes by their folders, in the order in which they began to train."""
    found = {}
    for name in sorted(Channel(folder).names()):
        if name[0].isdigit() and _holds(folder / name, "process"):
            found[folder / name] = _process_of((folder / name / "process").read_bytes())
    return found


@functools.lru_cache(maxsize=1024)
def _process_of(text: bytes) -> Process:
    if (data := json.loads(text))["format"] != WATCH_FORMAT:
        raise SetupError(f"a script's record has format {data['format']}; upgrade truestep")
    return decode(Process, data)


def jobs_of(processes: Mapping[Path, Process]) -> list[dict[Path, Process]]:
    """The groups of ranks that train together, each in the order of its ranks."""
    jobs: list[dict[Path, Process]] = []
    for own, process in processes.items():
        job = next((job for job in jobs if all(_are_peers(process, p) for p in job.values())), {})
        jobs += [] if job else [job]
        job[own] = process
    return [dict(sorted(job.items(), key=lambda item: item[1].rank)) for job in jobs]


def _are_peers(one: Process, other: Process) -> bool:
    return (one.launch, one.ranks) == (other.launch, other.ranks) and one.rank != other.rank


def has_parked(own: Path) -> bool:
    return _holds(own, "parked")


def _holds(folder: Path, name: str) -> bool:
    """NFS caches "no such file" for many seconds, and forgets that when the folder is opened."""
    os.close(os.open(folder, os.O_RDONLY))
    return (folder / name).exists()


def exit_status(own: Path) -> int | None:
    """The exit status of the process in `own`. None while it runs, or if a signal killed it."""
    said = (own / "exit").read_bytes() if _holds(own, "exit") else b""
    return max(said, default=None)


@dataclass(frozen=True)
class LinkVerdict:
    verdict: Verdict = field(default_factory=Verdict)
    """The link's findings, which are failures, and its notes, which are only stated."""
    warnings: Verdict = field(default_factory=Verdict)
    """Findings that may be intended."""
    summary: str = ""
    """What was judged, in a few words."""
    unjudged: str = ""
    """Why nothing was judged, if so."""
    gaps: tuple[str, ...] = ()
    """What was not judged and why, where the rest was."""
    applies: bool = True
    """Whether there is anything to judge. The replicas of one process, for one, give nothing."""
    scripts: tuple[str, ...] = ()
    """For `kernels`, a program that repeats each wrong call. Its data lies in the `folder`."""
    trains: tuple[Training, ...] = ()
    """For `settings`, what each job trains."""
    had_only_zeros: bool = False
    """Nothing was judged only because every gradient was zero."""


@dataclass(frozen=True)
class ScriptVerdict:
    links: Mapping[str, LinkVerdict]


@dataclass(frozen=True)
class JudgeScript(Request[ScriptVerdict]):
    """Judge what was recorded of a script. Each path is a command's folder."""

    folder: Path
    resumed: Path | None = None
    other: Path | None = None
    """The run with which `--same-as` or `--compiled` compares the one in `folder`."""
