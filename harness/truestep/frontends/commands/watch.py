"""`truestep watch`: its options, and what it prints and writes."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Sequence

from truestep.errors import SetupError
from truestep.frontends.commands import scripts
from truestep.results.report.outputs import write_outputs
from truestep.results.storage.secrets import Secrets
from truestep.watch.outside.request import (
    DEFAULT_STEPS,
    DEFAULT_TIMEOUT,
    Watch,
    limits,
    links_named,
)
from truestep.watch.outside.results import results_of
from truestep.watch.outside.verdict import cut_short

_DESCRIPTION = """\
Run your training command once, unchanged, end it between two steps, and judge
those steps on the CPU. Your files stay as they are: what the script saves is set
aside, its trackers are told not to publish, and its output goes to a log."""
_EPILOG = """\
example: truestep watch -- torchrun --nproc-per-node 2 train.py --lr 3e-4
status:  0 sound, 1 a failure, 3 the script broke or was not judged, 4 bad options"""


def main(arguments: Sequence[str]) -> int:
    parser = scripts.ScriptParser("watch", _DESCRIPTION, _EPILOG)
    add = parser.add_argument
    steps = "updates to judge (default: %(default)s)"
    add("--steps", type=int, default=DEFAULT_STEPS, metavar="N", help=steps)
    add("--resume", metavar='"CMD"', help="a command that should go on from its checkpoint")
    add("--same-as", metavar='"CMD"', help="a command that should train alike")
    add(
        "--compiled", action="store_true", help="run it without and with torch.compile, and compare"
    )
    add("--allow-writes", action="store_true", help="let the script really change your files")
    timeout = "for each command, such as 10m (default: 1h)"
    add("--timeout", default=DEFAULT_TIMEOUT, metavar="TIME", help=timeout)
    parser.add_shared(memory="most of what is free")
    return scripts.run_command(parser, _watch, arguments)


def _request(given: argparse.Namespace) -> Watch:
    timeout, memory = limits(given.timeout, given.memory)
    asked = ("steps", "strict", "resume", "same_as", "compiled", "allow_writes", "show_tokens")
    return Watch(
        scripts.command_in(given.command),
        timeout=timeout,
        memory=memory,
        accepted_gaps=links_named(given.truestep_accept_gap),
        **{name: getattr(given, name) for name in asked},
    )


def _watch(given: argparse.Namespace, secrets: Secrets) -> int:
    watch = _request(given)
    watcher = scripts.prepare(given, watch, secrets)
    try:
        watched = watcher.watch(watch)
    except KeyboardInterrupt as stop:
        with contextlib.suppress(SetupError):
            why = f"the run was cut short: it was {scripts.stopped(stop)}"
            results = results_of(cut_short(watch, why), secrets)
            write_outputs(results, given.truestep_json, given.truestep_html)
        raise
    return scripts.conclude(given, watched, secrets, sys.stdout)
