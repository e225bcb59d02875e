"""A watched command's log, and the end of it that is fit to be shown."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

_END = "truestep watch ends the command here."
_MOST_BYTES = 1 << 17
_MOST_COLUMNS = 300
_MESSAGE_LINES = 3
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CLUTTER = re.compile(r"(\[rank\d+\]:)?[ ~^]*")


def mark_end(log: Path) -> None:
    """What a launcher says after this is about the signal, and no fault of the script."""
    with contextlib.suppress(OSError), log.open("a", encoding="utf-8") as file:
        file.write(f"\n{_END}\n")


def last_lines(log: Path, most: int, exception: str = "") -> str:
    """Up to the `exception`, where a launcher's long report follows that."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - _MOST_BYTES))
            text = file.read(_MOST_BYTES).decode(errors="replace").partition(_END)[0]
    except OSError:
        return ""
    # Of a progress bar, only what a terminal would still show.
    lines = [line.rstrip().rpartition("\r")[2] for line in _ESCAPE.sub("", text).split("\n")]
    lines = [line for line in lines if not _CLUTTER.fullmatch(line)]
    places = [n for n, line in enumerate(lines) if exception and exception.rstrip(": ") in line]
    if places and len(lines) - places[-1] > most // 2:
        lines = lines[: places[-1] + 1 + _MESSAGE_LINES]
    return "\n".join(line[:_MOST_COLUMNS] for line in lines[-most:])
