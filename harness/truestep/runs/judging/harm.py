"""Ways to harm a copy of a checkpoint, and the files to harm."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from truestep.errors import Unsupported
from truestep.trace import Trace

_MOST_TRIED = {False: 8, True: 16}
_RANDOM = re.compile("random|rng|seed|generator", re.IGNORECASE)
_WINDOWS, _NOISE = 200, 120
"""How many stretches of 256 bytes are looked at, and how many different bytes make one noise."""


@contextlib.contextmanager
def copy_of(saving: Trace, folder: Path) -> Iterator[Path]:
    """Give the checkpoint's copy, with all that the stack wrote around it in `folder`."""

    def ours(parent: str, names: list[str]) -> list[str]:
        return [n for n in names if Path(parent) == saving.folder and n.endswith(".safetensors")]

    try:
        shutil.copytree(saving.folder, folder, ignore=ours)
        yield folder / saving.checkpoint.path.relative_to(saving.folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def victims(saving: Trace, thorough: bool) -> list[list[Path]]:
    """Sets of files to harm together, the largest first. Of too many, those of middle size go.

    The ranks' counterparts of a file are one set: if one rank alone refuses, the rest may hang.
    """
    path = saving.checkpoint.path
    files = [f for f in sorted(path.rglob("*")) or [path] if f.is_file() and f.stat().st_size]
    if not files:
        raise Unsupported("its checkpoint is not in the file or folder that save returned")
    sets: dict[str, list[Path]] = {}
    for file in sorted(files, key=lambda file: -file.stat().st_size):
        name = file.relative_to(saving.folder)
        key = re.sub(r"\d+", "", str(name)) if saving.ranks > 1 else str(name)
        sets.setdefault(key, []).append(name)
    every = list(sets.values())

    def urgency(index: int) -> tuple[bool, bool, int]:
        is_random = bool(_RANDOM.search(str(every[index][0])))
        return index > 1, not is_random, min(index, len(every) - 1 - index)

    tried = sorted(range(len(every)), key=urgency)[: _MOST_TRIED[thorough]]
    chosen = [every[index] for index in sorted(tried)]
    alone = [shards[-1:] for shards in chosen if thorough and shards[1:]]
    return chosen + alone[:1]


def truncate(file: Path) -> None:
    os.truncate(file, file.stat().st_size // 2)


def flipper(share: float) -> Callable[[Path], None]:
    def flip(path: Path) -> None:
        size = path.stat().st_size
        with path.open("r+b") as file:
            # Much of a file may be padding and tables. Weights look like noise.
            starts = [int(size * (share + turn / _WINDOWS)) % size for turn in range(_WINDOWS)]
            windows = {start: os.pread(file.fileno(), 256, start) for start in starts}
            noisy = (start for start, data in windows.items() if len(set(data)) > _NOISE)
            start = next(noisy, starts[0])
            place = start + len(windows[start]) // 2
            (byte,) = os.pread(file.fileno(), 1, place)
            os.pwrite(file.fileno(), bytes([byte ^ 0x10]), place)

    return flip
