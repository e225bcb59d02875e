"""The options of `truestep nightly`, `report` and `accept`."""

from __future__ import annotations

import argparse
import functools
from pathlib import Path
from typing import Any

DEFAULT_HISTORY = Path("truestep-history")
DEFAULT_NIGHTS = 365
_LONGEST_NAME = 100
STATUSES = (
    "exit status: 0 all is well, 1 a conformance failure, 2 a confirmed slowdown, "
    "3 a broken run or a missing target, 4 bad options"
)
# These store or judge one pass's timings, so only the benchmark pass gets them.
BENCHMARK_FLAGS = ("--benchmark-json", "--benchmark-save")


def add_commands(commands: Any) -> None:
    nightly = commands.add_parser(
        "nightly",
        help="run conformance and benchmarks, add the night to a history, and write the report",
        description="Every option not listed here goes to pytest, as with 'truestep run'.",
        epilog=STATUSES,
        allow_abbrev=False,
    )
    _add_history(nightly, "name this job, among several that share the history")
    _add_outputs(nightly)
    add = nightly.add_argument
    add("--truestep-json", dest="json", type=_path, metavar="FILE", help="the night's full results")
    add(
        "--with-version",
        type=_version,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="record a version of your own, such as a commit; repeatable",
    )
    add(
        "-n",
        "--numprocesses",
        default="auto",
        metavar="N",
        help="xdist workers for conformance (default: auto)",
    )
    only = nightly.add_mutually_exclusive_group()
    only.add_argument("--benchmark-only", action="store_true", help="leave conformance out")
    only.add_argument("--benchmark-skip", action="store_true", help="leave the benchmarks out")
    for flag in BENCHMARK_FLAGS:
        add(flag, dest=flag, help=argparse.SUPPRESS)
    add("--benchmark-autosave", action="store_true", help=argparse.SUPPRESS)

    report = commands.add_parser("report", help="write the report of a history or a results file")
    report.add_argument(
        "source",
        nargs="?",
        type=_path,
        metavar="HISTORY|RESULTS.json",
        help=f"default: {DEFAULT_HISTORY}",
    )
    _add_history(report, "the job to report in full (default: the one that ran last)")
    _add_outputs(report)

    accept = commands.add_parser(
        "accept", help="take a slowdown, lost support or a missing target as the new normal"
    )
    accept.add_argument(
        "patterns",
        nargs="*",
        metavar="CASE",
        help="part of a case id, in which * is a wildcard, 'target NAME' or 'job NAME' "
        "(default: all that are flagged)",
    )
    accept.add_argument("--note", default="", help="why; the report shows it")
    _add_history(accept, "take only what this job shows (default: every job)")


def _add_history(parser: argparse.ArgumentParser, job: str) -> None:
    add = parser.add_argument
    text = "the history's folder (default: %(default)s)"
    add("--history", type=_path, default=DEFAULT_HISTORY, metavar="DIR", help=text)
    text = f"read only the last N nights (default: {DEFAULT_NIGHTS}, or as the last night did)"
    add("--nights", type=_count, metavar="N", help=text)
    add("--job", type=_name, metavar="NAME", help=job)


def _add_outputs(parser: argparse.ArgumentParser) -> None:
    add = functools.partial(parser.add_argument, type=_path, metavar="FILE")
    add("--html", "--truestep-html", help="default: report.html in the history")
    add("--markdown", help="also write a summary for CI")
    add("--junit-xml", "--junitxml", help="also write JUnit XML")


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty; is a variable unset?")
    return Path(text).expanduser()


def _name(text: str) -> str:
    if not (text.strip() and text.isprintable() and len(text) <= _LONGEST_NAME):
        raise argparse.ArgumentTypeError(
            f"give a name of 1 to {_LONGEST_NAME} printable characters"
        )
    return text


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _version(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name and value):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value
