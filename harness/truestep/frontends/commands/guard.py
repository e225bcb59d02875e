"""`truestep guard`: its options, and the status that it ends with."""

from __future__ import annotations

import argparse
import contextlib
import os
import resource
import signal
import sys
from collections.abc import Sequence

from truestep.frontends.commands import scripts
from truestep.results.report.outputs import write_outputs
from truestep.results.storage.secrets import Secrets
from truestep.results.units import parse_share
from truestep.watch.outside.guard.guarding import guard
from truestep.watch.outside.request import (
    DEFAULT_BUDGET,
    DEFAULT_TIMEOUT,
    Watch,
    limits,
    links_named,
)
from truestep.watch.outside.results import results_of
from truestep.watch.outside.verdict import Watched

_DESCRIPTION = """\
Run your training command to its own end, with its own output and files, and judge
a few of its steps now and then, and what it saves. A finding is printed when it
happens, and the results can be read while the job runs."""
_EPILOG = """\
example: truestep guard --truestep-html run.html -- torchrun --nproc-per-node 8 train.py
status:  the job's own if it fails; else 0 sound, 1 a failure, 3 not judged, 4 bad options"""


def main(arguments: Sequence[str]) -> int:
    parser = scripts.ScriptParser("guard", _DESCRIPTION, _EPILOG)
    add = parser.add_argument
    add("--stop", action="store_true", help="end the job at the first failure, outside a save")
    budget = "of the job's time, for guarding it (default: 2%%)"
    add("--budget", default=f"{DEFAULT_BUDGET:%}", metavar="SHARE", help=budget)
    parser.add_shared(memory="a quarter of what is free")
    return scripts.run_command(parser, _guard, arguments)


def _guard(given: argparse.Namespace, secrets: Secrets) -> int:
    watch = Watch(
        scripts.command_in(given.command),
        strict=given.strict,
        memory=limits(DEFAULT_TIMEOUT, given.memory)[1],
        accepted_gaps=links_named(given.truestep_accept_gap),
        show_tokens=given.show_tokens,
        budget=parse_share(given.budget, "--budget"),
        stop=given.stop,
    )
    watcher, outputs = scripts.prepare(given, watch, secrets), scripts.rewritable(given)

    def show(watched: Watched) -> None:
        if any(outputs):
            write_outputs(results_of(watched, secrets), *outputs)

    watched = guard(
        watcher, watch, show, [str(path.absolute()) if path else "" for path in outputs]
    )
    status = int(watched.status)
    with contextlib.suppress(OSError):  # whoever read the job's output may have gone
        status = scripts.conclude(given, watched, secrets, sys.stderr)
    if watched.job_status < 0:
        _end_by(-watched.job_status)
    return 128 - watched.job_status if watched.job_status < 0 else watched.job_status or status


def _end_by(number: int) -> None:
    """End as the job did, so that a shell's loop stops at Ctrl-C, as it would unguarded."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # SIGKILL has no handler to set
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
