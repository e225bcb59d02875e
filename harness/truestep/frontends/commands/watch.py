"""`truestep watch`: its options, and what it prints and writes."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from truestep.errors import SetupError
from truestep.results.storage.files import check_outputs, write_whole
from truestep.results.storage.known import read_known_failures
from truestep.results.storage.records import RunRecord
from truestep.results.storage.results import write_results
from truestep.results.storage.secrets import Secrets
from truestep.runs.planning.registry import Registry
from truestep.runs.running.cleanup import stop_as_on_ctrl_c
from truestep.runs.running.notices import say
from truestep.runs.running.screen import Screen
from truestep.watch.outside import text
from truestep.watch.outside.request import (
    DEFAULT_STEPS,
    DEFAULT_TIMEOUT,
    Command,
    Watch,
    limits,
    links_named,
)
from truestep.watch.outside.results import results_of
from truestep.watch.outside.verdict import Status, cut_short
from truestep.watch.outside.watch import Watcher

_DESCRIPTION = """\
Run your training command once, unchanged, end it between two steps, and judge
those steps on the CPU. Your files stay as they are: what the script saves is set
aside, its trackers are told not to publish, and its output goes to a log."""
_EPILOG = """\
example: truestep watch -- torchrun --nproc-per-node 2 train.py --lr 3e-4
status:  0 sound, 1 a failure, 3 the script broke or was not judged, 4 bad options"""
_UNFINISHED = "the run was cut short, or is still going, so nothing was judged"


class _WatchParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SetupError(f"{message}; see truestep watch --help")


def _path(word: str) -> Path:
    return Path(os.path.expanduser(word))


def _parser() -> _WatchParser:
    parser = _WatchParser(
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
    add(
        "--compiled", action="store_true", help="run it without and with torch.compile, and compare"
    )
    add("--allow-writes", action="store_true", help="let the script really change your files")
    add("--show-tokens", action="store_true", help="put one row's token ids into the results")
    timeout = "for each command, such as 10m (default: 1h)"
    add("--timeout", default=DEFAULT_TIMEOUT, metavar="TIME", help=timeout)
    add("--memory", metavar="SIZE", help="for judging, such as 12G (default: most of what is free)")
    gap = "pass though this link was not judged whole; repeatable"
    add("--truestep-accept-gap", action="append", default=[], metavar="LINK", help=gap)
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
    secrets = Secrets().learn(arguments)
    try:
        return _watch(_parser().parse_args(arguments), secrets)
    except SetupError as error:
        say(secrets.mask(str(error)))
        return Status.BAD_OPTIONS
    except KeyboardInterrupt as stop:
        say(_stopped(stop))
        return Status.BROKEN
    finally:
        undo()


def _stopped(stop: KeyboardInterrupt) -> str:
    return f"stopped by {stop.args[0] if stop.args else 'Ctrl-C'}, so nothing was judged"


def _command(words: list[str]) -> Command:
    words = words[1:] if words[:1] == ["--"] else words
    is_a_line = len(words) == 1 and " " in words[0] and not os.path.exists(words[0])
    return words[0] if is_a_line else words


def _request(given: argparse.Namespace) -> Watch:
    timeout, memory = limits(given.timeout, given.memory)
    asked = ("steps", "strict", "resume", "same_as", "compiled", "allow_writes", "show_tokens")
    return Watch(
        _command(given.command),
        timeout=timeout,
        memory=memory,
        accepted_gaps=links_named(given.truestep_accept_gap),
        **{name: getattr(given, name) for name in asked},
    )


def _watch(given: argparse.Namespace, secrets: Secrets) -> int:
    watch, json, html = _request(given), given.truestep_json, given.truestep_html
    inputs = [*given.known_failures, *map(Path, filter(os.path.isfile, given.command))]
    check_outputs(json, html, inputs)
    if given.truestep_plugin:
        sys.path.append(os.getcwd())
    registry = Registry(given.truestep_plugin)
    known = [entry for path in given.known_failures for entry in read_known_failures(path)]
    known += registry.read_known_failures()
    for line in registry.refused:
        say(line)
    secrets.learn(*watch.commands, env=watch.env)
    # Should this process be killed, an earlier run's results must not pass for its own.
    earlier = [path if path and _is_replaced(path) else None for path in (json, html)]
    _write(results_of(cut_short(watch, _UNFINISHED), secrets), *earlier)
    watcher = Watcher(given.truestep_workdir, registry.stack_views, known, say, secrets)
    try:
        watched = watcher.watch(watch)
    except KeyboardInterrupt as stop:
        with contextlib.suppress(SetupError):
            why = f"the run was cut short: it was {_stopped(stop)}"
            _write(results_of(cut_short(watch, why), secrets), json, html)
        raise
    screen = Screen(sys.stdout)
    screen.write(f"{secrets.mask(text.report(watched))}\n")
    screen.flush()
    try:
        _write(results_of(watched, secrets), json, html)
    except SetupError as error:
        say(str(error))
        return watched.status or Status.BAD_OPTIONS
    if html:
        say(f"the report is {html}")
    return watched.status


def _is_replaced(path: Path) -> bool:
    """Whether a write replaces `path`. A device such as /dev/stdout gets the results only once."""
    return path.is_file() and not os.path.abspath(path).startswith(("/dev/std", "/dev/fd", "/proc"))


def _write(results: RunRecord, json: Path | None, page: Path | None) -> None:
    if json:
        write_results(json, results)
    if page:
        from truestep.results.report import html  # Jinja2 is slow to import
        from truestep.results.report.digest import Digest

        write_whole(page, html.render(Digest.of_run(results)))
