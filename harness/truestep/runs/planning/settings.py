"""What the user asked of a run, on the command line and in the settings file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

LEVELS = ("quick", "full")
DEFAULT_TARGET = "cpu"
DEFAULT_RANKS = 2
MOST_RANKS = 1024
MOST_LOCAL_RANKS = 64
"""The most processes that one worker may start on pytest's own machine."""


class Given(NamedTuple):
    """A value that may name a program or a file, and where it was written."""

    text: str
    folder: Path
    is_typed: bool

    def locate(self, program: str) -> str:
        """A program's path, relative to where it was written. A bare name is left for PATH."""
        return str(self.folder / os.path.expanduser(program)) if os.sep in program else program


@dataclass(frozen=True)
class Settings:
    targets: list[str]
    pythons: list[Given]
    launchers: list[Given]
    target_options: list[Given]
    timeout: float
    compile_timeout: float
    ranks: int
    nodes: int
    require_hardware: bool
    workloads: list[Given]
    folder: Path
    """The folder in which pytest was started."""
    known_failures: list[Path]
    level: str
    seed: int
    workdir: Path
    fresh_workers: bool
    json: Path | None
    html: Path | None
    cases: list[str]
    save_to: Path | None
    resume_from: Path | None
    plugins: list[str]
    plan: bool
    accepted_gaps: tuple[str, ...] = ()
    operator_lists: Sequence[Given] = ()
    soak: float = 0.0
    is_target_named: bool = True
    ranks_rule: Literal["given", "default", "all"] = "given"
    """How the number of ranks is chosen.

    Unless it is given, the devices decide, and `ranks` holds where there are none.
    """
