"""Printing that cannot cost a night."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path
from typing import TextIO

from truestep.results.report.words import visible


def say(text: str, stream: TextIO | None = None) -> None:
    """Print `text`. A terminal that has hung up, or a log on a full disk, is given up."""
    stream = stream or sys.stdout
    try:
        print(visible(text), file=stream, flush=True)
    except OSError:
        # Or Python would flush it again as it exits, and change the exit status.
        with contextlib.suppress(OSError), Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def complain(text: str) -> None:
    say(f"truestep: {text}", sys.stderr)
