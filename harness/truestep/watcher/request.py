"""What a user asks to have watched."""

from __future__ import annotations

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from truestep.errors import SetupError

TARGET = "watch"
"""The target, and the suite, under which links are stored and known failures name them."""
DEFAULT_STEPS, MOST_STEPS = 3, 1000
DEFAULT_TIMEOUT = 3600.0

Command = str | Sequence[str | Path]
"""A line for the shell, or a program and its arguments."""


def as_line(command: Command) -> str:
    return command if isinstance(command, str) else shlex.join(map(str, command))


@dataclass(frozen=True)
class Watch:
    command: Command
    steps: int = DEFAULT_STEPS
    strict: bool = False
    resume: Command | None = None
    same_as: Command | None = None
    compiled: bool = False
    timeout: float = DEFAULT_TIMEOUT
    """In seconds, for each command."""
    memory: float | None = None
    """The GiB that a replay may take. By default, most of what is free."""
    cwd: Path | None = None
    env: Mapping[str, str] | None = None
    """Added to this process's own variables."""

    def __post_init__(self) -> None:
        if not as_line(self.command).strip():
            raise SetupError("give the command to watch, as in: truestep watch -- python train.py")
        for flag, command in (("--resume", self.resume), ("--same-as", self.same_as)):
            if command is not None and not as_line(command).strip():
                raise SetupError(f'{flag} is empty; give a command, as in {flag} "python train.py"')
        for command in filter(None, (self.command, self.resume, self.same_as)):
            if Path(as_line(command).split()[0]).name == "sbatch":
                raise SetupError(
                    "a job that sbatch has queued could not be ended; put `truestep watch --` "
                    "inside the batch script, before its srun, or start the job with srun"
                )
        if not 1 <= self.steps <= MOST_STEPS:
            raise SetupError(f"--steps is {self.steps}; give a number from 1 to {MOST_STEPS}")
        if not self.timeout > 0:
            raise SetupError(f"--timeout is {self.timeout:g}; give a number of seconds above 0")
        if self.memory is not None and not 0 < self.memory < math.inf:
            raise SetupError(f"--memory is {self.memory:g}; give a number of GiB above 0")
        if self.compiled and self.same_as is not None:
            raise SetupError("--compiled is a --same-as of its own; give one of them at a time")

    @property
    def comparisons(self) -> tuple[str, ...]:
        """The links that were asked for by a flag."""
        has_other = self.compiled or self.same_as is not None
        return ("resume",) * (self.resume is not None) + ("same-as",) * has_other

    def rerun(self) -> str:
        words = ["truestep", "watch", *["--strict"] * self.strict, *["--compiled"] * self.compiled]
        words += [f"--steps={self.steps}"] * (self.steps != DEFAULT_STEPS)
        for flag, other in (("--resume", self.resume), ("--same-as", self.same_as)):
            words += [flag, as_line(other)] if other is not None else []
        if self.env:
            words[:0] = ["env", *(f"{name}={value}" for name, value in self.env.items())]
        own = [self.command] if isinstance(self.command, str) else map(str, self.command)
        line = shlex.join([*words, "--", *own])
        return f"cd {shlex.quote(str(self.cwd))} && {line}" if self.cwd else line
