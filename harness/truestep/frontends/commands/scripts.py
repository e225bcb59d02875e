"""What `truestep watch` and `truestep guard` share: options, outputs and ways to end."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn, TextIO

from truestep.errors import SetupError
from truestep.results.report.outputs import write_outputs
from truestep.results.storage.files import check_outputs
from truestep.results.storage.known import read_known_failures
from truestep.results.storage.secrets import Secrets
from truestep.runs.planning.registry import Registry
from truestep.runs.running.cleanup import stop_as_on_ctrl_c
from truestep.runs.running.notices import say
from truestep.runs.running.screen import Screen
from truestep.watch.outside import text
from truestep.watch.outside.request import Command, Watch
from truestep.watch.outside.results import results_of
from truestep.watch.outside.verdict import Status, Watched, cut_short
from truestep.watch.outside.watch import Watcher

_UNFINISHED = "the run was cut short, or is still going, so nothing was judged"


class ScriptParser(argparse.ArgumentParser):
    def __init__(self, name: str, description: str, epilog: str) -> None:
        super().__init__(
            prog=f"truestep {name}",
            usage="%(prog)s [options] -- COMMAND ...",
            description=description,
            epilog=epilog,
            formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, 2, 28),
            allow_abbrev=False,
        )
        self.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
        self.add_argument("--strict", action="store_true", help="fail on a warning too")

    def error(self, message: str) -> NoReturn:
        raise SetupError(f"{message}; see {self.prog} --help")

    def add_shared(self, memory: str) -> None:
        """`memory` says how much of that judging takes by default."""
        add = self.add_argument
        add("--show-tokens", action="store_true", help="put one row's token ids into the results")
        add("--memory", metavar="SIZE", help=f"for judging, such as 12G (default: {memory})")
        gap = "pass though this link was not judged whole; repeatable"
        add("--truestep-accept-gap", action="append", default=[], metavar="LINK", help=gap)
        known = "findings that are expected"
        add("--known-failures", type=_path, action="append", default=[], metavar="FILE", help=known)
        add("--truestep-json", type=_path, metavar="FILE", help="write the results")
        add("--truestep-html", type=_path, metavar="FILE", help="write them as a page")
        workdir = "for records and logs (default: %(default)s)"
        add("--truestep-workdir", type=_path, default=".truestep", metavar="DIR", help=workdir)
        add(
            "--truestep-plugin", action="append", default=[], metavar="MODULE", help="load a plugin"
        )


def _path(word: str) -> Path:
    return Path(os.path.expanduser(word))


def run_command(
    parser: ScriptParser,
    carry_out: Callable[[argparse.Namespace, Secrets], int],
    arguments: Sequence[str],
) -> int:
    undo = stop_as_on_ctrl_c()
    secrets = Secrets().learn(arguments)
    try:
        return carry_out(parser.parse_args(arguments), secrets)
    except SetupError as error:
        say(secrets.mask(str(error)))
        return Status.BAD_OPTIONS
    except KeyboardInterrupt as stop:
        say(stopped(stop))
        return Status.BROKEN
    finally:
        undo()


def stopped(stop: KeyboardInterrupt) -> str:
    return f"stopped by {stop.args[0] if stop.args else 'Ctrl-C'}, so nothing was judged"


def command_in(words: list[str]) -> Command:
    words = words[1:] if words[:1] == ["--"] else words
    is_a_line = len(words) == 1 and " " in words[0] and not os.path.exists(words[0])
    return words[0] if is_a_line else words


def prepare(given: argparse.Namespace, watch: Watch, secrets: Secrets) -> Watcher:
    json, html = given.truestep_json, given.truestep_html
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
    earlier = [path if path and path.is_file() else None for path in rewritable(given)]
    write_outputs(results_of(cut_short(watch, _UNFINISHED), secrets), *earlier)
    return Watcher(given.truestep_workdir, registry.stack_views, known, say, secrets)


def rewritable(given: argparse.Namespace) -> list[Path | None]:
    """The two outputs, if a write replaces them. A device gets the results only once."""

    def is_replaced(path: Path) -> bool:
        is_a_stream = os.path.abspath(path).startswith(("/dev/std", "/dev/fd", "/proc"))
        return not is_a_stream and (path.is_file() or not path.exists())

    paths = given.truestep_json, given.truestep_html
    return [path if path and is_replaced(path) else None for path in paths]


def conclude(given: argparse.Namespace, watched: Watched, secrets: Secrets, to: TextIO) -> int:
    """Print the verdict, write the outputs, and return the status."""
    screen = Screen(to)
    screen.write(f"{secrets.mask(text.report(watched))}\n")
    screen.flush()
    try:
        write_outputs(results_of(watched, secrets), given.truestep_json, given.truestep_html)
    except SetupError as error:
        say(str(error))
        return watched.status or Status.BAD_OPTIONS
    if given.truestep_html:
        say(f"the report is {given.truestep_html}")
    return watched.status
