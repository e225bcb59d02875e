"""What a user asks to have watched."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from truestep.errors import SetupError
from truestep.protocol.watched import COMPARISONS, LINKS
from truestep.results.units import parse_seconds, parse_size

TARGET = "watch"
"""The target, and the suite, under which links are stored and known failures name them."""
DEFAULT_STEPS, MOST_STEPS = 3, 1000
DEFAULT_TIMEOUT = 3600.0
DEFAULT_BUDGET = 0.02

Command = str | Sequence[str | Path]
"""A line for the shell, or a program and its arguments."""


def as_line(command: Command) -> str:
    return command if isinstance(command, str) else shlex.join(map(str, command))


def limits(timeout: str | float, memory: str | float | None) -> tuple[float, int | None]:
    """Seconds and bytes, from what a user typed. A bare number of `memory` is in GiB."""
    size = None if memory is None else parse_size(memory, "--memory", "GiB")
    return parse_seconds(timeout, "--timeout"), size


def link_named(word: str) -> str | None:
    """The link that a word of --truestep-accept-gap means: `loss`, or its case `watch::loss`."""
    name = word.strip().lower().removeprefix(f"{TARGET}::")
    return name if name in (*LINKS, *COMPARISONS) else None


def links_named(words: Iterable[str]) -> tuple[str, ...]:
    """The links that words of --truestep-accept-gap name. A word may list several, with commas."""
    parts = [part for word in words for part in word.split(",")]
    if unknown := [part for part in parts if not link_named(part)]:
        links = ", ".join((*LINKS, *COMPARISONS))
        raise SetupError(f"--truestep-accept-gap is {unknown[0]!r}; give one of the links {links}")
    return tuple(dict.fromkeys(filter(None, map(link_named, parts))))


@dataclass(frozen=True)
class Watch:
    command: Command
    steps: int = DEFAULT_STEPS
    strict: bool = False
    resume: Command | None = None
    same_as: Command | None = None
    compiled: bool = False
    timeout: float = DEFAULT_TIMEOUT
    """The seconds that each command may take."""
    memory: int | None = None
    """The bytes that judging may take on a machine. By default, most of what is free."""
    cwd: Path | None = None
    env: Mapping[str, str] | None = None
    """Added to this process's own variables."""
    allow_writes: bool = False
    accepted_gaps: Sequence[str] = ()
    """The links that need not be judged whole."""
    show_tokens: bool = False
    budget: float = 0.0
    """For `guard`, the share of the job's time that it may take. Zero is for `watch`."""
    stop: bool = False

    def __post_init__(self) -> None:
        if not as_line(self.command).strip():
            how = f"truestep {self.verb} -- python train.py"
            raise SetupError(f"give the command to {self.verb}, as in: {how}")
        for flag, command in (("--resume", self.resume), ("--same-as", self.same_as)):
            if command is not None and not as_line(command).strip():
                raise SetupError(f'{flag} is empty; give a command, as in {flag} "python train.py"')
        for command in self.commands:
            if Path(as_line(command).split()[0]).name == "sbatch":
                raise SetupError(
                    f"a job that sbatch has queued is out of reach; put `truestep {self.verb} --` "
                    "inside the batch script, before its srun, or start the job with srun"
                )
        if not 1 <= self.steps <= MOST_STEPS:
            raise SetupError(f"--steps is {self.steps}; give a number from 1 to {MOST_STEPS}")
        if self.compiled and self.same_as is not None:
            raise SetupError("--compiled is a --same-as of its own; give one of them at a time")

    @property
    def verb(self) -> str:
        return "guard" if self.budget else "watch"

    @property
    def project(self) -> Path:
        """The folder in which its commands start."""
        return (self.cwd or Path()).resolve()

    @property
    def commands(self) -> list[Command]:
        return [each for each in (self.command, self.resume, self.same_as) if each is not None]

    @property
    def links(self) -> tuple[str, ...]:
        return (*LINKS, *self.comparisons)

    @property
    def comparisons(self) -> tuple[str, ...]:
        """The links that were asked for by a flag."""
        has_other = self.compiled or self.same_as is not None
        return ("resume",) * (self.resume is not None) + ("same-as",) * has_other

    def rerun(self) -> str:
        words = ["truestep", self.verb, *["--strict"] * self.strict, *["--stop"] * self.stop]
        words += [f"--budget={100 * self.budget:g}%"] * (self.budget not in (0, DEFAULT_BUDGET))
        words += ["--compiled"] * self.compiled
        words += [f"--steps={self.steps}"] * (self.steps != DEFAULT_STEPS)
        words += [f"--timeout={self.timeout:g}"] * (self.timeout != DEFAULT_TIMEOUT)
        words += [f"--memory={self.memory / 2**30:g}GiB"] if self.memory else []
        words += ["--allow-writes"] * self.allow_writes
        words += ["--show-tokens"] * self.show_tokens
        words += [f"--truestep-accept-gap={link}" for link in self.accepted_gaps]
        for flag, other in (("--resume", self.resume), ("--same-as", self.same_as)):
            words += [flag, as_line(other)] if other is not None else []
        if self.env:
            words[:0] = ["env", *(f"{name}={value}" for name, value in self.env.items())]
        own = [self.command] if isinstance(self.command, str) else map(str, self.command)
        line = shlex.join([*words, "--", *own])
        return f"cd {shlex.quote(str(self.cwd))} && {line}" if self.cwd else line
