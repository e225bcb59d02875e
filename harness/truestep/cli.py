"""The `truestep` command."""

from __future__ import annotations

import argparse
import io
import sys
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest

import truestep
from truestep.errors import SetupError
from truestep.host.compare import Comparison, read_results
from truestep.host.registry import Registry, unknown
from truestep.host.selection import COMMON_OPTIONS
from truestep.target import Target


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # an ASCII locale has no "×"
    if arguments[:1] == ["run"]:
        return _run(arguments[1:])
    parser = argparse.ArgumentParser(prog="truestep", description="Judge a training stack.")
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
    parsed = parser.parse_args(arguments)
    try:
        status: int = parsed.carry_out(parsed)
    except SetupError as error:
        print(f"truestep: {error}", file=sys.stderr)
        return int(pytest.ExitCode.USAGE_ERROR)
    return status


def _run(arguments: Sequence[str]) -> int:
    words = ["--truestep-plan" if word == "--plan" else word for word in arguments]
    return int(pytest.main(["--pyargs", "truestep_suites", *words]))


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
