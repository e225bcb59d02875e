"""Where in the script, or in its libraries, something happens."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import sys
from types import FrameType
from typing import Iterable, Iterator

import torch

import truestep

_UNSEEN = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, truestep.__file__))
_PYTHONS = os.path.dirname(os.__file__) + os.sep
_LIBRARY = re.compile(r".*/(?:site|dist)-packages/")


@functools.lru_cache(maxsize=None)
def _kind(file: str) -> tuple[str, str]:
    """Whether a file is the user's `own`, a `library`'s or neither, and its short name."""
    if file.startswith((*_UNSEEN, "<frozen", "<eval_with_key")):
        return "", file
    if library := _LIBRARY.match(file):
        return "library", file[library.end() :]
    if file.startswith(_PYTHONS):
        return "", file
    file = os.path.normpath(file)
    near = os.path.relpath(file) if os.path.isabs(file) else file
    return "own", file if near.startswith("..") else near


def is_own(file: str) -> bool:
    return _kind(file)[0] == "own"


def shortened(line: str) -> str:
    file, colon, number = line.rpartition(":")
    return _kind(file)[1] + colon + number if file else line


def _frames() -> Iterator[tuple[str, str]]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        kind, file = _kind(frame.f_code.co_filename)
        if kind:
            yield kind, f"{file}:{frame.f_lineno}"
        frame = frame.f_back


def nearest_line() -> str:
    return next(_frames(), ("", ""))[1]


def nearest_among(frames: Iterable[tuple[str, str]]) -> str:
    """The first of these files and line numbers that is the user's or a library's."""
    places = (
        f"{short}:{number}" for file, number in frames for kind, short in [_kind(file)] if kind
    )
    return next(places, "")


def line() -> str:
    """The nearest calling line, and the user's own line too if that is a library's."""
    frames = _frames()
    kind, nearest = next(frames, ("own", ""))
    own = next((place for each, place in frames if each == "own"), "") if kind != "own" else ""
    return f"{nearest}, called from {own}" if own else nearest


def site() -> str:
    """A digest of the nearest calling line and of the user's own lines.

    It leaves out the rest, since a library may take several ways to one line, as Lightning does.
    """
    own = [place for kind, place in _frames() if kind == "own"]
    return hashlib.sha256(repr([nearest_line(), own]).encode()).hexdigest()[:12]
