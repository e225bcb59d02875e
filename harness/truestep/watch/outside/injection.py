"""Getting the recorder into every Python that a command starts, with nothing installed there."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from truestep.errors import SetupError
from truestep.imports import top_package
from truestep.protocol.watched import FOLDER_VARIABLE
from truestep.runs.running.workdir import Workdir
from truestep.watch.outside.request import Command, as_line
from truestep.watch.writes.programs import PROGRAMS

_CODE_VARIABLE = "TRUESTEP_WATCH_CODE"
_PROGRAMS = (
    *("python", "python3", *(f"python3.{minor}" for minor in range(8, 20))),
    *("torchrun", "accelerate", "deepspeed", "uv", "poetry"),
)
# For a shell script that sets PYTHONPATH anew. It leaves PATH first, or a shim of pyenv's and
# this one could call each other for ever.
_SHIM = """#!/bin/sh
own=${0%/*} rest=:$PATH:
while [ "${rest#*":$own:"}" != "$rest" ]; do rest=${rest%%":$own:"*}:${rest#*":$own:"}; done
rest=${rest#:}
PATH=${rest%:}
case $PYTHONPATH: in
    "${own%/*}":*) ;;
    *) export PYTHONPATH="${own%/*}${PYTHONPATH:+:$PYTHONPATH}" ;;
esac
exec "${0##*/}" "$@"
"""
# On another machine there may be no such Python.
_STAND_IN = """#!/bin/sh
[ -x {python} ] && [ -d "$TRUESTEP_WATCH" ] && exec {python} -I -S {start} {real} "$@"
exec {real} "$@"
"""
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_ISOLATED = re.compile(r"(?<![^\s/;&|('\"])python[\d.]*\s+(-[a-zB]+\s+)*-[bdiqsuvBO]*[IES]")
_SETS_PATH = re.compile(r"(?<![^\s;&|(])PYTHONPATH=(?=\S)")


class Injection:
    def __init__(
        self,
        workdir: Workdir,
        stacks: Sequence[str],
        given: Mapping[str, str],
        ours: Mapping[str, str],
        diverts: bool,
    ) -> None:
        """`stacks` names the plugins' views. The commands get the user's variables, and `ours`."""
        if os.pathsep in str(workdir.run):
            raise SetupError(
                f"the work folder {workdir.root} has a {os.pathsep!r} in its path, which "
                "PYTHONPATH cannot hold; give another with --truestep-workdir"
            )
        self.boot = workdir.stage(map(top_package, stacks))
        self.code = self.boot.parents[2]
        self._variables, self._ours = {**os.environ, **given}, ours
        self._path = self._variables.get("PATH", os.defpath)
        self._shims = self.code / ".shims"
        self._stand_ins = self.code / ".programs"
        for folder in (self._shims, self._stand_ins):
            folder.mkdir()
        shutil.copy(Path(__file__).with_name("at_start.py"), self.code / "sitecustomize.py")
        for program in _PROGRAMS:
            if shutil.which(program, path=self._path):
                _write_program(self._shims / program, _SHIM)
        for program in PROGRAMS if diverts else ():
            if real := shutil.which(program, path=self._path):
                start = str(self.code / "sitecustomize.py")
                parts = {"python": sys.executable, "start": start, "real": real}
                text = _STAND_IN.format_map({key: shlex.quote(own) for key, own in parts.items()})
                _write_program(self._stand_ins / program, text)

    def environment(self, folder: Path) -> dict[str, str]:
        """A command's variables. Ours are also left for a Python that gets only PYTHONPATH."""
        ours = {**self._ours, FOLDER_VARIABLE: str(folder), _CODE_VARIABLE: str(self.code)}
        pairs = (os.fsencode(f"{name}={value}") for name, value in ours.items())
        (self.code / ".variables").write_bytes(b"\0".join(pairs))
        return {
            **self._variables,
            **ours,
            "PYTHONPATH": self._first_in(self._variables.get("PYTHONPATH", "")),
            "PATH": os.pathsep.join(map(str, (self._shims, self._stand_ins, self._path))),
        }

    def words(self, command: Command) -> list[str]:
        """What to execute. A PYTHONPATH that the command itself sets keeps the recorder first."""
        if isinstance(command, str):
            line = _SETS_PATH.sub(f'PYTHONPATH="${_CODE_VARIABLE}"{os.pathsep}', command)
            return [shutil.which("bash", path=self._path) or "/bin/sh", "-c", line]
        words = list(map(str, command))
        if _ASSIGNMENT.match(words[0]):
            words.insert(0, "env")
        for index, word in enumerate(words[1:] if Path(words[0]).name == "env" else [], 1):
            if not _ASSIGNMENT.match(word):
                break
            if word.startswith("PYTHONPATH="):
                words[index] = f"PYTHONPATH={self._first_in(word.partition('=')[2])}"
        # Past the shims, whose shell would drop the variables that it cannot name.
        found = None if os.sep in words[0] else shutil.which(words[0], path=self._path)
        return [found or words[0], *words[1:]]

    def _first_in(self, path: str) -> str:
        return os.pathsep.join(filter(None, (str(self.code), path)))


@contextlib.contextmanager
def launching(words: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cure = "; put its interpreter before it" * words[0].endswith((".py", ".sh"))
        what = error.filename or words[0]
        raise SetupError(f"{what} cannot be run: {error.strerror}{cure}") from None


def is_isolated(command: Command) -> bool:
    """Whether a command starts a Python that ignores PYTHONPATH, and so would write unguarded."""
    return bool(_ISOLATED.search(as_line(command)))


def _write_program(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8")
    path.chmod(0o755)
