"""Putting the gate into a Python of a watched command, before any of the script's code runs."""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import os
import posix
import stat
import sys
from typing import Any

from truestep.watch.writes.calls import WRITING, replace_calls
from truestep.watch.writes.gate import Gate, is_path
from truestep.watch.writes.imports import after_import
from truestep.watch.writes.natives import follow_natives
from truestep.watch.writes.overlay import Overlay
from truestep.watch.writes.places import Places
from truestep.watch.writes.saves import Saves

SETTINGS = "writes"
"""The file in the command's folder that holds the store, the project and whether to divert."""
_CHANGES = {
    **dict.fromkeys(("open", "os.remove", "os.rmdir", "os.truncate", "sqlite3.connect"), 1),
    "os.rename": 2,
}
"""The audit events that can change a file, each with the number of its paths."""
_EVENTS = frozenset({*_CHANGES, "tempfile.mkdtemp", "os.exec"})
_TRUSTED = ("truestep.watch.writes.", "importlib._bootstrap", "_frozen_importlib")
"""The gate's own modules, and those that write Python's bytecode."""


def start(folder: str, code: str) -> Gate:
    """`code` is the folder through which truestep comes into each Python."""
    with open(os.path.join(folder, SETTINGS), encoding="utf-8") as file:
        store, project, diverts = json.load(file)
    saves = Saves(folder)
    gate = Gate(Overlay(store, Places(store, project), saves.refuse), saves, diverts)
    replace_calls(gate)
    follow_natives(gate)
    after_import("subprocess", functools.partial(_follow_children, gate, code))
    os.putenv = functools.partial(_keep_path, code)  # which `os.environ` calls
    atexit.register(saves.leave)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            _notice(gate, event, arguments)

    sys.addaudithook(audit)
    return gate


def _notice(gate: Gate, event: str, arguments: tuple[Any, ...]) -> None:
    """Whatever gets past the replaced functions ends the command before it changes a real file."""
    if event == "os.exec":
        gate.saves.leave()
    elif event == "tempfile.mkdtemp":
        gate.overlay.places.note_temporary(os.fsdecode(arguments[0]))
    elif gate.diverts and (event != "open" or arguments[2] & WRITING):
        if str(sys._getframe(2).f_globals.get("__name__")).startswith(_TRUSTED):
            return
        for path in filter(is_path, arguments[: _CHANGES[event]]):
            real = gate.real_path(path, follow=event not in ("os.remove", "os.rename"))
            if real and not gate.overlay.is_open(gate.entry(real, follow=False)):
                gate.saves.refuse(f"change {real} in a way that cannot be diverted")


def _with(code: str, path: Any) -> str:
    """A value for PYTHONPATH that begins with `code`."""
    others = (entry for entry in os.fsdecode(path).split(os.pathsep) if path and entry != code)
    return os.pathsep.join([code, *others])


def _keep_path(code: str, name: Any, value: Any) -> None:
    posix.putenv(name, _with(code, value) if os.fsdecode(name) == "PYTHONPATH" else value)


def _follow_children(gate: Gate, code: str) -> None:
    """A child keeps the gate whatever its variables, and finds the files that it is told of."""
    popen = sys.modules["subprocess"].Popen
    real, ours = popen._execute_child, {n: v for n, v in os.environ.items() if "TRUESTEP_W" in n}

    def located(word: Any) -> Any:
        with contextlib.suppress(OSError, ValueError):
            # A bare word may be a subcommand, as in `git log`.
            is_a_name = is_path(word) and set(os.fsdecode(word)) & set("./")
            if is_a_name and stat.S_ISREG((entry := gate.entry(word)).layer_mode):
                return gate.overlay.actual(entry)
        return word

    def execute(child: Any, words: Any, *rest: Any, **kwargs: Any) -> Any:
        *before, cwd, env = rest[:6]
        if cwd is not None:
            with contextlib.suppress(OSError):
                cwd = gate.to_work_in(cwd)
        elif not (is_path(words) or gate.overlay.is_empty):
            words = list(words)
            # A Python sees the layer by itself, once it has found its script.
            count = 2 if "python" in os.path.basename(os.fsdecode(words[0])) else len(words)
            words[:count] = map(located, words[:count])
        if env is not None or not os.environ.keys() >= {"PYTHONPATH", *ours}:
            env = {os.fsdecode(n): v for n, v in (os.environ if env is None else env).items()}
            env = {**ours, **env, "PYTHONPATH": _with(code, env.get("PYTHONPATH", ""))}
        return real(child, words, *before, cwd, env, *rest[6:], **kwargs)

    popen._execute_child = execute
