"""truestep's flags and settings keys, and how they give way to a project's own.

Each has a name that starts with `truestep`, and that is always ours. A short name, such as
`--target`, is ours only while no plugin or conftest wants it. pytest has no public way to ask which
names are taken, hence the private attributes.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Sequence
from typing import Any

import pytest

# Flag, then its value's name (None for a switch), whether it repeats, and its help.
OPTIONS: dict[str, tuple[str | None, bool, str]] = {
    "--target": ("NAME[:CONFIG]", True, "the stack to judge; repeatable (default: cpu)"),
    "--target-python": ("[NAME=]PATH", True, "the target's interpreter"),
    "--target-launcher": ("[NAME=]CMD", True, "a prefix for workers, such as 'srun -p test'"),
    "--target-option": ("[NAME.]KEY=VALUE", True, "a target's setting; see 'truestep targets'"),
    "--target-timeout": ("TIME", False, "the limit for one request to a worker (default: 5m)"),
    "--target-compile-timeout": ("TIME", False, "the limit for one compilation (default: 1h)"),
    "--target-ranks": ("N", False, "ranks or replicas, or 'all' devices (default: 2, or 1)"),
    "--target-nodes": ("N", False, "nodes on which the launcher starts the worker (default: 1)"),
    "--require-hardware": (None, False, "fail unless the real device ran"),
    "--require-operators": ("FILE", True, "fail unless the operators in this list are right"),
    "--workload": ("NAME", True, "judge this model: a name, FILE.py:FUNCTION or hf:NAME"),
    "--known-failures": ("FILE", True, "a TOML file of expected failures; repeatable"),
    "--truestep-accept-gap": ("NAME", True, "stay green though this was not judged; repeatable"),
    "--truestep-level": ("quick|full", False, "how many cases to run (default: quick)"),
    "--truestep-seed": ("N", False, "the seed of weights and data (default: 0)"),
    "--truestep-soak": ("TIME", False, "repeat steps and calls for this long, to find rare faults"),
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


def full_name(flag: str) -> str:
    return flag if flag.startswith("--truestep-") else f"--truestep-{flag[2:]}"


SHORT = tuple(flag for flag in OPTIONS if flag != full_name(flag))


def key(flag: str) -> str:
    return flag[2:].replace("-", "_")


def destination(flag: str) -> str:
    return f"truestep:{flag}"


def add_full_names(parser: pytest.Parser) -> None:
    for flag, (_, _, text) in OPTIONS.items():
        _add_flag(parser, flag, full_name(flag), argparse.SUPPRESS if flag in SHORT else text)
        _add_key(parser, flag, key(full_name(flag)))


def add_short_names(parser: pytest.Parser) -> None:
    """Add the short flags and keys that are still free."""
    for flag in free_flags(parser):
        _add_flag(parser, flag, flag, OPTIONS[flag][2])
    for flag in SHORT:
        if key(flag) not in {*parser._inidict, *getattr(parser, "_ini_aliases", ())}:
            _add_key(parser, flag, key(flag))


def _add_flag(parser: pytest.Parser, flag: str, name: str, text: str) -> None:
    group = parser.getgroup("truestep", "truestep: conformance of training stacks")
    metavar, repeats, _ = OPTIONS[flag]
    common: dict[str, Any] = {"dest": destination(flag), "default": None, "help": text}
    if metavar is None:
        group.addoption(name, action="store_true", **common)
    else:
        group.addoption(name, action="append" if repeats else "store", metavar=metavar, **common)


def _add_key(parser: pytest.Parser, flag: str, name: str, kind: Any = None) -> None:
    metavar, repeats, _ = OPTIONS[flag]
    usual: Any = "bool" if metavar is None else "linelist" if repeats else "string"
    parser.addini(name, _key_help(flag), type=kind or usual, default=None)


def _key_help(flag: str) -> str:
    return f"as truestep's {flag}"


def _owners(parser: pytest.Parser) -> dict[str, str]:
    """The destination of each flag."""
    groups = (parser._anonymous, *parser._groups)
    return {name: o.dest for group in groups for o in group.options for name in o.names()}


def free_flags(parser: pytest.Parser) -> list[str]:
    owners = _owners(parser)
    return [flag for flag in SHORT if flag not in owners]


def others_flags(parser: pytest.Parser) -> list[str]:
    owners = _owners(parser)
    return [flag for flag in SHORT if owners.get(flag, destination(flag)) != destination(flag)]


def release_short_names(parser: pytest.Parser) -> None:
    """Give our short flags up once the command line is read.

    A conftest that collection finds may add them too.
    """
    actions = getattr(getattr(parser, "optparser", None), "_option_string_actions", {})
    for flag in SHORT:
        if flag in actions and actions[flag].dest == destination(flag):
            del actions[flag]


def our_keys(parser: pytest.Parser, flag: str) -> list[str]:
    names = dict.fromkeys((key(full_name(flag)), key(flag)))
    return [name for name in names if parser._inidict.get(name, [""])[0] == _key_help(flag)]


def setting(config: pytest.Config, flag: str, name: str) -> object:
    """A key's value, of whichever type it was written in. pytest's native TOML converts none."""
    problems = []
    has_native_toml = int(pytest.version_tuple[0]) >= 9
    for kind in (None, "string", "bool", "int", "float") if has_native_toml else (None,):
        _add_key(config._parser, flag, name, kind)
        try:
            return config.getini(name)
        except (TypeError, ValueError, pytest.UsageError) as problem:
            problems.append(problem)
    raise ValueError(problems[0])


def split(words: Sequence[str], flags: Iterable[str] = OPTIONS) -> tuple[list[str], list[str]]:
    """Split `words` into these flags, each as one word under its full name, and all the others.

    pytest looks for its settings before it knows our flags, and takes a value that stands alone
    for a path to test.
    """
    names = {name: flag for flag in flags for name in (flag, full_name(flag))}
    ours, others, left = [], [], list(words)
    while left and left[0] != "--":
        word = left.pop(0)
        name, equals, value = word.partition("=")
        if name not in names:
            others.append(word)
            continue
        if not equals and OPTIONS[names[name]][0] and left and not left[0].startswith("--"):
            equals, value = "=", left.pop(0)
        ours.append(f"{full_name(name)}{equals}{value}")
    return ours, others + left
