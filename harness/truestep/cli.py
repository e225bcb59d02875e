"""The `truestep` command."""

from __future__ import annotations

import argparse
import io
import sys
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

import pytest

import truestep
from truestep.errors import SetupError
from truestep.host.compare import Comparison, read_results
from truestep.host.registry import Registry, unknown
from truestep.host.selection import COMMON_OPTIONS
from truestep.nightly.arguments import add_commands
from truestep.target import Target


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """With pytest's status for bad options: argparse's own, 2, means a slowdown."""
        self.print_usage(sys.stderr)
        self.exit(pytest.ExitCode.USAGE_ERROR, f"{self.prog}: {message}\n")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # an ASCII locale has no "×"
    if arguments[:1] == ["run"]:
        return _run(arguments[1:])
    parser = _Parser(prog="truestep", description="Judge a training stack.")
    parser.add_argument("--version", action="version", version=truestep.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "run", help="run the installed suites; takes pytest's options, and --plan to run nothing"
    )
    targets = commands.add_parser("targets", help="list targets, configurations and options")
    targets.add_argument("names", nargs="*", metavar="TARGET")
    targets.add_argument("--truestep-plugin", action="append", default=[], metavar="MODULE")
    targets.set_defaults(carry_out=_targets)
    compare = commands.add_parser("compare", help="what an upgrade broke, fixed or dropped")
    compare.add_argument("old", type=Path, metavar="OLD.json")
    compare.add_argument("new", type=Path, metavar="NEW.json")
    compare.add_argument("--all", action="store_true", help="list every case that changed")
    compare.set_defaults(carry_out=_compare)
    add_commands(commands)
    parser.set_defaults(carry_out=_with_history)
    parsed, rest = parser.parse_known_args(arguments)
    if rest and parsed.command != "nightly":
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    parsed.for_pytest = rest
    try:
        status: int = parsed.carry_out(parsed)
    except SetupError as error:
        print(f"truestep: {error}", file=sys.stderr)
        return int(pytest.ExitCode.USAGE_ERROR)
    return status


def _run(arguments: Sequence[str]) -> int:
    words = ["--truestep-plan" if word == "--plan" else word for word in arguments]
    # truestep is imported by now, and its own modules need no rewriting of asserts.
    quiet = "-Wignore:Module already imported:pytest.PytestAssertRewriteWarning"
    return int(pytest.main(["--pyargs", "truestep_suites", quiet, *words]))


def _with_history(parsed: argparse.Namespace) -> int:
    if {"--plan", "--truestep-plan", "--collect-only", "--co"} & set(parsed.for_pytest):
        return _run(parsed.for_pytest)  # nothing runs, so there is no night to record
    # Imported here, since it needs numpy, and `truestep run` is pytest's process.
    from truestep.nightly import commands

    carry_out = {"nightly": commands.nightly, "report": commands.report, "accept": commands.accept}
    return int(carry_out[parsed.command](parsed))


def _compare(parsed: argparse.Namespace) -> int:
    comparison = Comparison(read_results(parsed.old), read_results(parsed.new))
    print(*comparison.lines(parsed.all), sep="\n")
    return int(comparison.is_regression)


def _targets(parsed: argparse.Namespace) -> int:
    registry = Registry(parsed.truestep_plugin)
    for reason in registry.refused:
        print(f"truestep: {reason}", file=sys.stderr)
    names = [name.lower() for name in parsed.names] or list(registry.targets)
    for name in names:
        if name not in registry.targets:
            raise unknown("target", name, registry.targets)
    for name in names:
        print(*_describe(registry.targets[name]), "", sep="\n")
    print("workloads")
    for workload in registry.workloads.values():
        print(f"  {workload.name:<11} {workload.summary}")
    return 0


def _describe(target: Target) -> Iterator[str]:
    yield f"{target.name}: {target.summary}"
    for config in target.configs:
        level = "" if config.level == "quick" else f" ({config.level} level only)"
        yield f"  {target.name}:{config.name}  {config.summary}{level}"
        lists = {
            "from the stack": config.from_stack,
            "from the plugin": config.from_plugin,
            **config.variants,
        }
        for title, words in lists.items():
            if words:
                text = f"{title}: {', '.join(words)}"
                yield textwrap.fill(text, 100, initial_indent=" " * 6, subsequent_indent=" " * 8)
    for option in (*target.options, *COMMON_OPTIONS):
        value = "|".join(option.choices) or ("N" if option.count else "VALUE")
        default = f" (default: {option.default})" if option.default else ""
        yield f"  --target-option {option.name}={value}  {option.help}{default}"
