"""What is left to do if guard is killed: say so, and keep the job's folder until it has ended.

Run as a program, with the run's folder and the files of its results.
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
from pathlib import Path

from truestep.errors import SetupError
from truestep.results.report.outputs import write_outputs
from truestep.results.storage.results import read_results
from truestep.watch.outside.tree import Tree

COMMAND = Path("commands", "command")
_POLL_SECONDS = 2


def _mark_results(json: Path, page: Path | None) -> None:
    results = read_results(json)
    for script in results.scripts:
        timelines, since = [], 1
        for own in script.timelines:
            since = own.unguarded_from or max((look.last for look in own.looks), default=0) + 1
            why = own.why_unguarded or "guard was killed"
            timelines.append(dataclasses.replace(own, unguarded_from=since, why_unguarded=why))
        script.timelines = tuple(timelines)
        script.headline = f"UNGUARDED from step {since:,}, since guard was killed"
    write_outputs(results, json, page)


def _main(run: str, json: str = "", page: str = "") -> None:
    folder = Path(run) / COMMAND
    (folder / "heartbeat").unlink(missing_ok=True)
    with contextlib.suppress(SetupError, OSError):
        if json:
            _mark_results(Path(json), Path(page) if page else None)
    # The job may still import from this folder, and its shell finds programs in there.
    tree = Tree(folder)
    while tree.members():
        time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    _main(*sys.argv[1:])
