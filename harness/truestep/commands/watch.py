"""`truestep watch`: its options, and what it prints and writes."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from truestep.errors import SetupError
from truestep.planning.registry import Registry
from truestep.running.cleanup import stop_as_on_ctrl_c
from truestep.running.notices import say
from truestep.running.screen import Screen
from truestep.storage.files import check_writable, write_whole
from truestep.storage.known import read_known_failures
from truestep.storage.records import RunRecord
from truestep.storage.results import write_results
from truestep.watcher import text
from truestep.watcher.request import DEFAULT_STEPS, DEFAULT_TIMEOUT, Command, Watch
from truestep.watcher.results import results_of
from truestep.watcher.verdict import Status
from truestep.watcher.watch import Watcher

_DESCRIPTION = """\
Run your training command once, unchanged, end it between two steps, and judge
those steps on the CPU. The script's own writes and logging do happen: it saves
its checkpoints and reports to its trackers as usual. Its output goes to a log."""
_EPILOG = """\
example: truestep watch -- torchrun --nproc-per-node 2 train.py --lr 3e-4
status:  0 sound, 1 a failure, 3 the script broke or was not judged, 4 bad options"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SetupError(f"{message}; see truestep watch --help")


def _path(word: str) -> Path:
    return Path(os.path.expanduser(word))


def _parser() -> _Parser:
    parser = _Parser(
        prog="truestep watch",
        usage="%(prog)s [options] -- COMMAND ...",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, 2, 28),
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    steps = "updates to judge (default: %(default)s)"
    add("--steps", type=int, default=DEFAULT_STEPS, metavar="N", help=steps)
    add("--strict", action="store_true", help="fail on a warning too")
    add("--resume", metavar='"CMD"', help="a command that should go on from its checkpoint")
    add("--same-as", metavar='"CMD"', help="a command that should train alike")
    add("--compiled", action="store_true", help="run it again, with torch.compile on, and compare")
    timeout = "for each command (default: %(default)g)"
    add("--timeout", type=float, default=DEFAULT_TIMEOUT, metavar="SECONDS", help=timeout)
    add("--memory", type=float, metavar="GIB", help="for a replay (default: most of what is free)")
    known = "findings that are expected"
    add("--known-failures", type=_path, action="append", default=[], metavar="FILE", help=known)
    add("--truestep-json", type=_path, metavar="FILE", help="write the results")
    add("--truestep-html", type=_path, metavar="FILE", help="write them as a page")
    workdir = "for records and logs (default: %(default)s)"
    add("--truestep-workdir", type=_path, default=".truestep", metavar="DIR", help=workdir)
    add("--truestep-plugin", action="append", default=[], metavar="MODULE", help="load a plugin")
    return parser


def main(arguments: Sequence[str]) -> int:
    undo = stop_as_on_ctrl_c()
    try:
        return _watch(_parser().parse_args(arguments))
    except SetupError as error:
        say(str(error))
        return Status.BAD_OPTIONS
    except KeyboardInterrupt as stop:
        say(f"stopped by {stop.args[0] if stop.args else 'Ctrl-C'}, so nothing was judged")
        return Status.BROKEN
    finally:
        undo()


def _command(words: list[str]) -> Command:
    words = words[1:] if words[:1] == ["--"] else words
    is_a_line = len(words) == 1 and " " in words[0] and not os.path.exists(words[0])
    return words[0] if is_a_line else words


def _watch(given: argparse.Namespace) -> int:
    asked = ("steps", "strict", "resume", "same_as", "compiled", "timeout", "memory")
    watch = Watch(_command(given.command), **{name: getattr(given, name) for name in asked})
    json, html = given.truestep_json, given.truestep_html
    for flag, path in (("--truestep-json", json), ("--truestep-html", html)):
        if path:
            check_writable(path, flag)
    if json and html and json.resolve() == html.resolve():
        raise SetupError("--truestep-html and --truestep-json name one file; give two")
    if given.truestep_plugin:
        sys.path.append(os.getcwd())
    registry = Registry(given.truestep_plugin)
    known = [entry for path in given.known_failures for entry in read_known_failures(path)]
    known += registry.read_known_failures()
    for line in registry.refused:
        say(line)
    watched = Watcher(given.truestep_workdir, registry.stack_views, known, say).watch(watch)
    screen = Screen(sys.stdout)
    screen.write(f"{text.report(watched)}\n")
    screen.flush()
    try:
        _write(results_of(watched), json, html)
    except SetupError as error:
        say(str(error))
        return watched.status or Status.BAD_OPTIONS
    return watched.status


def _write(results: RunRecord, json: Path | None, page: Path | None) -> None:
    if json:
        write_results(json, results)
    if page:
        from truestep.report import html  # Jinja2 is slow to import
        from truestep.report.digest import Digest

        write_whole(page, html.render(Digest.of_run(results)))
        say(f"the report is {page}")
