"""truestep's pytest options. Each can also be set in pytest's configuration file."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import pytest

from truestep.errors import SetupError
from truestep.planning.settings import DEFAULT_TARGET, LEVELS, Given, Settings

# Flag, then its value's name (None for a switch), whether it repeats, and its help.
_OPTIONS: dict[str, tuple[str | None, bool, str]] = {
    "--target": ("NAME[:CONFIG]", True, "the stack to judge; repeatable (default: cpu)"),
    "--target-python": ("[NAME=]PATH", True, "the target's interpreter"),
    "--target-launcher": ("[NAME=]CMD", True, "a prefix for workers, such as 'srun -p test'"),
    "--target-option": ("[NAME.]KEY=VALUE", True, "a target's setting; see 'truestep targets'"),
    "--target-timeout": ("SECONDS", False, "the limit for one request to a worker (default: 300)"),
    "--target-compile-timeout": ("SECONDS", False, "the limit for one compilation (default: 3600)"),
    "--target-ranks": ("N", False, "ranks or replicas, where there are several (default: 2)"),
    "--target-nodes": ("N", False, "nodes on which the launcher starts the worker (default: 1)"),
    "--require-hardware": (None, False, "fail unless the real device ran"),
    "--workload": ("NAME", True, "judge this model: a name, FILE.py:FUNCTION or hf:NAME"),
    "--known-failures": ("FILE", True, "a TOML file of expected failures; repeatable"),
    "--truestep-accept-gap": ("NAME", True, "stay green though this was not judged; repeatable"),
    "--truestep-level": ("quick|full", False, "how many cases to run (default: quick)"),
    "--truestep-seed": ("N", False, "the seed of weights and data (default: 0)"),
    "--truestep-workdir": ("DIR", False, "the folder shared with workers (default: .truestep)"),
    "--truestep-fresh-workers": (None, False, "start new processes for every case"),
    "--truestep-json": ("FILE", False, "write the results here"),
    "--truestep-html": ("FILE", False, "write a report here, as one HTML file"),
    "--truestep-case": ("ID", True, "run only the case with this id; repeatable"),
    "--truestep-save-to": ("DIR", False, "keep checkpoints here, for another release to resume"),
    "--truestep-resume-from": ("DIR", False, "judge resumes from the checkpoints kept here"),
    "--truestep-plugin": ("MODULE", True, "load a plugin that is not installed; repeatable"),
    "--truestep-plan": (None, False, "print cases, builds and devices, and run nothing"),
}


def _key(flag: str) -> str:
    return flag[2:].replace("-", "_")


def _destination(flag: str) -> str:
    return f"truestep:{flag}"


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("truestep", "truestep: conformance of training stacks")
    for flag, (metavar, repeats, text) in _OPTIONS.items():
        common: dict[str, Any] = {"dest": _destination(flag), "default": None, "help": text}
        if metavar is None:
            group.addoption(flag, action="store_true", **common)
            parser.addini(_key(flag), f"as {flag}", type="bool", default=None)
        else:
            action = "append" if repeats else "store"
            group.addoption(flag, action=action, metavar=metavar, **common)
            kind: Any = "linelist" if repeats else "string"
            parser.addini(_key(flag), f"as {flag}", type=kind, default=None)


class _Reader:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config

    def on_command_line(self, flag: str) -> Any:
        return self.config.getoption(_destination(flag))

    def in_file(self, flag: str) -> Any:
        try:
            return self.config.getini(_key(flag))
        except (TypeError, ValueError) as error:
            raise SetupError(f"{_key(flag)} in {self.config.inipath}: {error}") from None

    def value(self, flag: str, default: Any = None) -> Any:
        found = (read(flag) for read in (self.on_command_line, self.in_file))
        return next((value for value in found if value is not None), default)

    def number(self, flag: str, default: Any, least: float | None = None) -> Any:
        text = str(self.value(flag, default))
        kind = "a whole number" if isinstance(default, int) else "a number"
        try:
            number = type(default)(text)
        except ValueError:
            raise SetupError(f"{flag} is {text!r}; give {kind}") from None
        if math.isnan(number) or (least is not None and number < least):
            raise SetupError(f"{flag} is {text}; give {kind} of at least {least:g}")
        return number

    def path(self, flag: str, text: str) -> Path:
        """A path in the configuration file is relative to that file."""
        config = self.config
        typed = self.on_command_line(flag) is not None or not self.in_file(flag)
        base = config.inipath.parent if config.inipath and not typed else None
        return (base or config.invocation_params.dir) / Path(text).expanduser()

    def programs(self, flag: str) -> list[Given]:
        here, file = self.config.invocation_params.dir, self.config.inipath
        filed = [Given(t, file.parent if file else here, False) for t in self.in_file(flag) or []]
        return filed + [Given(text, here, True) for text in self.on_command_line(flag) or []]

    def optional_path(self, flag: str) -> Path | None:
        text = self.value(flag)
        return self.path(flag, text) if text else None


def any_given(config: pytest.Config) -> bool:
    return any(_Reader(config).on_command_line(flag) is not None for flag in _OPTIONS)


def given_flags(config: pytest.Config, flags: tuple[str, ...]) -> list[str]:
    """These flags as they were typed, for a command that repeats the run."""
    words = []
    for flag in flags:
        value = _Reader(config).on_command_line(flag)
        for item in value if isinstance(value, list) else [value]:
            if item is not None:
                words.append(flag if item is True else f"{flag}={item}")
    return words


def read_settings(config: pytest.Config) -> Settings:
    read = _Reader(config)
    level = read.value("--truestep-level", "quick").lower()
    if level not in LEVELS:
        raise SetupError(f"--truestep-level is {level!r}; choose from {', '.join(LEVELS)}")
    ranks, nodes = read.number("--target-ranks", 2, 1), read.number("--target-nodes", 1, 1)
    if ranks % nodes:
        raise SetupError(
            f"{ranks} ranks do not divide over {nodes} nodes; "
            f"give --target-ranks a multiple of {nodes}"
        )
    resume_from = read.optional_path("--truestep-resume-from")
    if resume_from and not any(resume_from.glob("*/trace.json")):
        raise SetupError(f"{resume_from} holds no checkpoints; fill it with --truestep-save-to")
    models = read.programs("--workload")
    return Settings(
        targets=read.value("--target") or [DEFAULT_TARGET],
        pythons=read.programs("--target-python"),
        launchers=read.programs("--target-launcher"),
        # Settings add up, and the command line has the last word on each.
        target_options=[
            *(read.in_file("--target-option") or []),
            *(read.on_command_line("--target-option") or []),
        ],
        timeout=read.number("--target-timeout", 300.0, 0.001),
        compile_timeout=read.number("--target-compile-timeout", 3600.0, 0.001),
        ranks=ranks,
        nodes=nodes,
        require_hardware=read.value("--require-hardware", False),
        workloads=[given for given in models if given.is_typed] or models,
        folder=config.invocation_params.dir,
        known_failures=[
            read.path("--known-failures", text) for text in read.value("--known-failures", [])
        ],
        level=level,
        seed=read.number("--truestep-seed", 0),
        workdir=read.path("--truestep-workdir", read.value("--truestep-workdir", ".truestep")),
        fresh_workers=read.value("--truestep-fresh-workers", False),
        json=read.optional_path("--truestep-json"),
        html=read.optional_path("--truestep-html"),
        cases=read.value("--truestep-case", []),
        save_to=read.optional_path("--truestep-save-to"),
        resume_from=resume_from,
        plugins=read.value("--truestep-plugin", []),
        plan=read.value("--truestep-plan", False),
        accepted_gaps=(
            *(read.in_file("--truestep-accept-gap") or []),
            *(read.on_command_line("--truestep-accept-gap") or []),
        ),
        is_target_named=bool(read.value("--target")),
    )
