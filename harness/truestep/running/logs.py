"""The end of a worker's log, fit to be shown."""

from __future__ import annotations

import re
from pathlib import Path

_MOST_BYTES = 1 << 16
_CONTROL = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# A stack trace is mostly truestep's own frames, which would push the cause out of sight.
_CLUTTER = re.compile(
    r'^  File "[^"\n]*/code/truestep/(?!workloads).*\n(?:    .*\n)*'
    r"|^ *[~^]+\n|^Extension modules: .*\n|^\n",
    re.MULTILINE,
)


def tail(path: Path, lines: int) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _MOST_BYTES))
            text = file.read(_MOST_BYTES).decode(errors="replace")
    except OSError:
        return ""
    kept = _CLUTTER.sub("", _CONTROL.sub("", text) + "\n").splitlines()
    return "\n".join(line[:300] for line in kept[-lines:])


def printable(text: str) -> str:
    """Without what a terminal would obey."""
    return _CONTROL.sub("", text)


def quoted(text: str) -> str:
    return "\n".join(f"  | {line}" for line in text.splitlines())
