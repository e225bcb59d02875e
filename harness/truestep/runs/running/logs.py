"""The end of the log of a worker or a watched command, fit to be shown."""

from __future__ import annotations

import re
from pathlib import Path

END = "truestep watch ends the command here."
"""What a launcher says after this line is about the signal, and no fault of the script."""
_MOST_BYTES = 1 << 17
_MESSAGE_LINES = 3
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_CLUTTER = re.compile(r"(\[rank\d+\]:)?[ ~^]*|Extension modules: .*")
# As a traceback writes a frame, or faulthandler, which has no comma and no source.
_FRAME = re.compile(r'^  File "(.*)", line (\d+)(,?) in (.*)\n((?:    .*\n)*)', re.MULTILINE)
_STACK = re.compile(rf"(?:{_FRAME.pattern}|^  \[Previous line repeated.*\n)+", re.MULTILINE)
_HEADING = re.compile(r"Traceback \(most recent|(Stack|Current thread .*) \(most recent")
_STAGED = re.compile(r".*/runs/[^/]+/(?:[^/]+/code|models/[^/]+/sources)/")
_LIBRARY = re.compile(r"^<|/(site|dist)-packages/|/lib(64)?/python\d")
# By its rooms, since a user's files may lie in a clone that is called truestep too.
_ROOMS = "accelerators|findings|optimizers|protocol|capture|engine|worker|watch|frontends"
_HARNESS = re.compile(rf"(^|/)truestep/(({_ROOMS})/(\w+/)*)?\w+\.py$")
_DEEPER_FRAMES = 3


def tail(path: Path, most: int, exception: str = "") -> str:
    """The last lines, or those up to the `exception`, where a launcher's long report follows it."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _MOST_BYTES))
            text = file.read(_MOST_BYTES).decode(errors="replace").partition(END)[0]
    except OSError:
        return ""
    # Of a progress bar, only what a terminal would still show.
    lines = [line.rstrip().rpartition("\r")[2] for line in _CONTROL.sub("", text).split("\n")]
    lines = [line for line in lines if not _CLUTTER.fullmatch(line)]
    places = [n for n, line in enumerate(lines) if exception and exception.rstrip(": ") in line]
    if places and len(lines) - places[-1] > most // 2:
        lines = lines[: places[-1] + 1 + _MESSAGE_LINES]
    return "\n".join(line[:300] for line in lines[-most:])


def last_words(path: Path, lines: int, told: str) -> str:
    """The last lines of a log, without stack traces or what the text `told` has already said."""
    kept = _STACK.sub("", tail(path, _MOST_BYTES) + "\n").splitlines()
    kept = [line for line in kept if not (_HEADING.match(line) or line.split(": ", 1)[-1] in told)]
    return "\n".join(kept[-lines:])


def place(path: Path) -> list[str]:
    """The user's own line in the log's last stack trace, and the last calls beneath it."""
    stacks = [found[0] for found in _STACK.finditer(tail(path, _MOST_BYTES) + "\n")]
    frames = list(_FRAME.finditer(stacks[-1])) if stacks else []
    if frames and not frames[0][3]:
        frames.reverse()
    frames = [f for f in frames if not _HARNESS.search(f[1])] or frames[-1:]
    own = [index for index, frame in enumerate(frames) if not _LIBRARY.search(frame[1])]
    first = own[-1] if own else 0
    lines: list[str] = []
    for frame in frames[first : first + 1] + frames[first + 1 :][-_DEEPER_FRAMES:]:
        file = _STAGED.sub("", frame[1]).rpartition("-packages/")[2]
        lines.append(f'  {"then" if lines else "at"} "{file}", line {frame[2]}, in {frame[4]}')
        if len(lines) == 1 and frame[5]:
            lines.append(f"    {frame[5].splitlines()[0].strip()}")
    return lines


def quoted(text: str) -> str:
    return "\n".join(f"  | {line}" for line in text.splitlines())
