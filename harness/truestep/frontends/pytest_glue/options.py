"""From the command line and pytest's settings file to a run's `Settings`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import pytest

from truestep.errors import SetupError
from truestep.frontends.pytest_glue import flags
from truestep.frontends.pytest_glue.flags import OPTIONS
from truestep.results.storage import kept
from truestep.results.units import parse_seconds
from truestep.runs.planning.settings import (
    DEFAULT_RANKS,
    DEFAULT_TARGET,
    LEVELS,
    MOST_RANKS,
    Given,
    Settings,
)

_MOST_SEED = 2**63 - 1
_SWITCHES = {"true": True, "false": False}


class _Reader:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config

    def on_command_line(self, flag: str) -> Any:
        return self.config.getoption(flags.destination(flag))

    def in_file(self, flag: str) -> Any:
        for key in flags.our_keys(self.config._parser, flag):
            try:
                if (value := flags.setting(self.config, flag, key)) is not None:
                    return _as_typed(flag, value)
            except ValueError as error:
                raise SetupError(f"{key} in {self.config.inipath}: {error}") from None
        return None

    def value(self, flag: str, default: Any = None) -> Any:
        found = (read(flag) for read in (self.on_command_line, self.in_file))
        return next((value for value in found if value is not None), default)

    def seconds(self, flag: str, default: float) -> float:
        return parse_seconds(self.value(flag, default), flag)

    def soak(self) -> float:
        """Zero switches off a soak that the settings file asks for."""
        flag = "--truestep-soak"
        seconds = parse_seconds(self.value(flag, 0), flag, may_be_zero=True)
        if math.isinf(seconds):
            raise SetupError(f"{flag} must come to an end; give a time such as 10m or 8h")
        return seconds

    def number(self, flag: str, default: int, least: int, most: int) -> int:
        text, kind = str(self.value(flag, default)), "a whole number"
        try:
            number = int(text)
        except ValueError:
            raise SetupError(f"{flag} is {text!r}; give {kind}") from None
        if number < least:
            raise SetupError(f"{flag} is {text}; give {kind} of at least {least}")
        if number > most:
            raise SetupError(f"{flag} is {text}; give {kind} of at most {most}")
        return number

    def path(self, flag: str, text: str) -> Path:
        """The path that a flag's value names.

        One in the configuration file is relative to that file.
        """
        config = self.config
        typed = self.on_command_line(flag) is not None or not self.in_file(flag)
        base = config.inipath.parent if config.inipath and not typed else None
        return (base or config.invocation_params.dir) / Path(text).expanduser()

    def placed(self, flag: str) -> list[Given]:
        here, file = self.config.invocation_params.dir, self.config.inipath
        filed = [Given(t, file.parent if file else here, False) for t in self.in_file(flag) or []]
        return filed + [Given(text, here, True) for text in self.on_command_line(flag) or []]

    def optional_path(self, flag: str) -> Path | None:
        text = self.value(flag)
        return self.path(flag, text) if text else None


def _as_typed(flag: str, value: object) -> object:
    """A setting in the form that the command line gives."""
    metavar, repeats, _ = OPTIONS[flag]
    if metavar is None:
        if str(value).lower() not in _SWITCHES:
            raise ValueError(f"{value!r} is neither true nor false")
        return _SWITCHES[str(value).lower()]
    if repeats:
        lines = value.splitlines() if isinstance(value, str) else value
        if not (isinstance(lines, list) and all(isinstance(line, str) for line in lines)):
            raise ValueError(f'{value!r} is not a list of texts; write ["{metavar}"]')
        return [line.strip() for line in lines if line.strip()]
    if not (isinstance(value, str) or metavar in ("N", "TIME")):
        raise ValueError(f'{value!r} is not one text; write "{metavar}"')
    return str(value)


def any_given(config: pytest.Config) -> bool:
    return any(_Reader(config).on_command_line(flag) is not None for flag in OPTIONS)


def is_in_file(config: pytest.Config, flag: str) -> bool:
    return bool(_Reader(config).in_file(flag))


def given_values(config: pytest.Config, flag: str) -> list[Any]:
    """What the command line has for this flag; True for a switch."""
    value = _Reader(config).on_command_line(flag)
    return value if isinstance(value, list) else [] if value is None else [value]


def read_settings(config: pytest.Config) -> Settings:
    read = _Reader(config)
    level = read.value("--truestep-level", "quick").lower()
    if level not in LEVELS:
        raise SetupError(f"--truestep-level is {level!r}; choose from {', '.join(LEVELS)}")
    asked = read.value("--target-ranks")
    is_all = str(asked).strip().lower() == "all"
    ranks = DEFAULT_RANKS if is_all else read.number("--target-ranks", DEFAULT_RANKS, 1, MOST_RANKS)
    nodes = read.number("--target-nodes", 1, 1, MOST_RANKS)
    if ranks % nodes and not is_all:
        raise SetupError(
            f"{ranks} ranks do not divide over {nodes} nodes; "
            f"give --target-ranks a multiple of {nodes}"
        )
    resume_from = read.optional_path("--truestep-resume-from")
    save_to = read.optional_path("--truestep-save-to")
    kept.check_folders(save_to, resume_from)
    models = read.placed("--workload")
    return Settings(
        targets=read.value("--target") or [DEFAULT_TARGET],
        pythons=read.placed("--target-python"),
        launchers=read.placed("--target-launcher"),
        # Settings add up, and the command line has the last word on each.
        target_options=read.placed("--target-option"),
        timeout=read.seconds("--target-timeout", 300),
        compile_timeout=read.seconds("--target-compile-timeout", 3600),
        ranks=ranks,
        nodes=nodes,
        require_hardware=read.value("--require-hardware", False),
        operator_lists=read.placed("--require-operators"),
        workloads=[given for given in models if given.is_typed] or models,
        folder=config.invocation_params.dir,
        known_failures=[
            read.path("--known-failures", text) for text in read.value("--known-failures", [])
        ],
        level=level,
        seed=read.number("--truestep-seed", 0, -_MOST_SEED, _MOST_SEED),
        workdir=read.path("--truestep-workdir", read.value("--truestep-workdir", ".truestep")),
        fresh_workers=read.value("--truestep-fresh-workers", False),
        json=read.optional_path("--truestep-json"),
        html=read.optional_path("--truestep-html"),
        cases=read.value("--truestep-case", []),
        save_to=save_to,
        resume_from=resume_from,
        plugins=read.value("--truestep-plugin", []),
        plan=read.value("--truestep-plan", False),
        accepted_gaps=(
            *(read.in_file("--truestep-accept-gap") or []),
            *(read.on_command_line("--truestep-accept-gap") or []),
        ),
        soak=read.soak(),
        is_target_named=bool(read.value("--target")),
        ranks_rule="all" if is_all else "default" if asked is None else "given",
    )
