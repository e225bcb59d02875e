"""Lines that cannot wait for a case to end, such as "waiting in the queue".

Any process of a run appends them to one file, and the one that owns the terminal shows them.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from truestep.runs.running.screen import printable

_POLL_SECONDS = 0.2
_terminals: dict[Path, int] = {}
"""The terminal of each run that this process shows to a person, by its file of notices."""
_drawn: set[Path] = set()


def tell(file: Path, line: str) -> None:
    if not file.exists():  # nobody reads it, as in a plan
        return say(line)
    with contextlib.suppress(OSError), file.open("a", encoding="utf-8") as notices:
        notices.write(_notice(line))


def say(line: str) -> None:
    with contextlib.suppress(OSError):
        sys.stderr.write(_notice(line))


def _notice(line: str) -> str:
    return printable(f"truestep: {line.removeprefix('truestep: ')}\n")


def status_width(file: Path) -> int:
    """The columns of the run's terminal; 0 if there is none, or another process has it."""
    try:
        return os.get_terminal_size(_terminals[file]).columns or 80
    except (KeyError, OSError):
        return 0


def show_status(file: Path, text: str) -> None:
    """Write `text` on the line below the cursor, and leave the cursor where pytest has it."""
    # Down and up again first, which scrolls if the cursor is on the last line.
    drawn = f"\x1bD\x1b[A\x1b7\x1b[B\r{printable(text)}\x1b[K\x1b8"
    with contextlib.suppress(KeyError, OSError):
        os.write(_terminals[file], drawn.encode())
    (_drawn.add if text else _drawn.discard)(file)


class Crier:
    """Shows notices past pytest's capture, which holds standard output while a case runs."""

    def __init__(self, file: Path, is_mid_line: Callable[[], bool]) -> None:
        file.touch()
        self._notices, self._terminal = file.open("rb"), os.dup(1)
        self._file, self._is_mid_line = file, is_mid_line
        if os.isatty(self._terminal) and os.environ.get("TERM") != "dumb":
            _terminals[file] = self._terminal
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        with self._notices, open(self._terminal, "wb", buffering=0) as terminal:
            is_last = False
            while not is_last:
                is_last = self._stopped.wait(_POLL_SECONDS)
                if news := self._notices.read():
                    if self._file in _drawn:
                        show_status(self._file, "")
                    with contextlib.suppress(OSError):
                        terminal.write(b"\n" * self._is_mid_line() + news)

    def stop(self) -> None:
        _terminals.pop(self._file, None)
        self._stopped.set()
        self._thread.join()
