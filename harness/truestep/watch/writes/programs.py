"""`rm`, `mv`, `cp`, `ln` and `tee`, where a watched command calls them by name.

`stand_in` runs in a Python that has the gate, so that what they change is diverted too.
"""

from __future__ import annotations

import contextlib
import getopt
import os
import shutil
import sys
from typing import NoReturn, Sequence

from truestep.watch.writes.gate import Gate

PROGRAMS = {"rm": "dfrRv", "mv": "fvT", "cp": "afprRvT", "ln": "fnsvT", "tee": "aip"}
"""The programs that have a stand-in, each with the options that it understands."""
_LONG = {"force": "f", "recursive": "r", "verbose": "v", "symbolic": "s", "append": "a"}


def stand_in(gate: Gate, program: str, words: Sequence[str]) -> NoReturn:
    """`program` is the path of the real one."""
    name = os.path.basename(program)
    try:
        found, paths = getopt.gnu_getopt(list(words), PROGRAMS[name], list(_LONG))
    except getopt.GetoptError:
        for word in words if name in ("rm", "mv", "tee") else _destinations(words):
            if _is_protected(gate, word):
                gate.saves.refuse(f"change {os.path.abspath(word)} with `{name} {' '.join(words)}`")
        os.execv(program, [name, *words])
    flags = {_LONG.get(option[2:], option[1:]) for option, _ in found}
    paths = [gate.overlay.named(path) for path in paths]
    if name == "tee":
        how = os.O_CREAT | (0 if "a" in flags else os.O_TRUNC)
        paths = [gate.for_writing(path, how)[0] for path in paths]
        os.execv(program, [name, *(option for option, _ in found), "--", *paths])
    if not paths or (name == "cp" and _is_harmless(gate, paths, flags)):
        os.execv(program, [name, *words])
    status = 0
    for old, new in zip(paths, paths) if name == "rm" else _pairs(paths, flags):
        try:
            _carry_out(name, flags, old, new)
        except OSError as error:
            if not (name == "rm" and "f" in flags and isinstance(error, FileNotFoundError)):
                print(f"{name}: {error}", file=sys.stderr)
                status = 1
    sys.exit(status)


def _destinations(words: Sequence[str]) -> list[str]:
    """The paths that a copy with unknown options may change. Any folder may be its target."""
    paths = [word.partition("=")[2] if word.startswith("-") else word for word in words]
    names = [os.path.basename(path.rstrip(os.sep)) for path in paths if path]
    inside = [
        os.path.join(folder, name) for folder in filter(os.path.isdir, paths) for name in names
    ]
    return inside + [path for path in paths[-1:] if not os.path.isdir(path)]


def _pairs(paths: Sequence[str], flags: set[str]) -> list[tuple[str, str]]:
    *olds, new = paths if len(paths) > 1 else [*paths, os.curdir]
    if os.path.isdir(new) and "T" not in flags and not ("n" in flags and os.path.islink(new)):
        return [(old, os.path.join(new, os.path.basename(old.rstrip(os.sep)))) for old in olds]
    return [(old, new) for old in olds]


def _is_protected(gate: Gate, path: str) -> bool:
    with contextlib.suppress(OSError):
        entry = gate.entry(path)
        return bool(entry.mode) and not gate.overlay.is_open(entry)
    return False


def _is_harmless(gate: Gate, paths: Sequence[str], flags: set[str]) -> bool:
    """A copy of real files to a new place, as when data is staged on a local disk."""
    with contextlib.suppress(OSError):
        return all(
            gate.entry(old).is_plain and gate.entry(new).is_plain and not _is_protected(gate, new)
            for old, new in _pairs(paths, flags)
        )
    return False


def _carry_out(name: str, flags: set[str], old: str, new: str) -> None:
    is_folder, goes_down = os.path.isdir(old) and not os.path.islink(old), flags & set("rRa")
    if name == "rm" and is_folder and (goes_down or "d" in flags):
        shutil.rmtree(old) if goes_down else os.rmdir(old)
    elif name == "rm":
        os.remove(old)
    elif name == "mv":
        os.rename(old, new)
    elif name == "cp" and is_folder and goes_down:
        shutil.copytree(old, new, symlinks=True, dirs_exist_ok=True)
    elif name == "cp":
        shutil.copy(old, new)
    else:
        if "f" in flags and os.path.lexists(new):
            os.remove(new)
        (os.symlink if "s" in flags else os.link)(old, new)
