"""Lines that cannot wait for a case to end, such as "waiting in the queue".

Any process of a run appends them to one file, and the one that owns the terminal shows them.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path

_POLL_SECONDS = 0.2


def tell(file: Path, line: str) -> None:
    with contextlib.suppress(OSError), file.open("a", encoding="utf-8") as notices:
        notices.write(f"truestep: {line.removeprefix('truestep: ')}\n")


class Crier:
    """Writes past pytest's capture, which holds standard output while a case runs."""

    def __init__(self, file: Path, is_mid_line: Callable[[], bool]) -> None:
        file.touch()
        self._notices, self._terminal = file.open("rb"), os.dup(1)
        self._is_mid_line = is_mid_line
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        with self._notices, open(self._terminal, "wb", buffering=0) as terminal:
            is_last = False
            while not is_last:
                is_last = self._stopped.wait(_POLL_SECONDS)
                if news := self._notices.read():
                    with contextlib.suppress(OSError):
                        terminal.write(b"\n" * self._is_mid_line() + news)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
