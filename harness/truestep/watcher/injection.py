"""Getting the recorder into every Python that a command starts, with nothing installed there."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from truestep.errors import SetupError
from truestep.imports import top_package
from truestep.protocol.watched import FOLDER_VARIABLE
from truestep.running.workdir import Workdir
from truestep.watcher.request import Command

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
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_SETS_PATH = re.compile(r"(?<![^\s;&|(])PYTHONPATH=(?=\S)")


class Injection:
    def __init__(self, workdir: Workdir, stacks: Sequence[str], added: Mapping[str, str]) -> None:
        """`stacks` names the plugins' views, and `added` holds variables for the commands."""
        if os.pathsep in str(workdir.run):
            raise SetupError(
                f"the work folder {workdir.root} has a {os.pathsep!r} in its path, which "
                "PYTHONPATH cannot hold; give another with --truestep-workdir"
            )
        self.boot = workdir.stage(map(top_package, stacks))
        self.code = self.boot.parents[2]
        self._variables = {**os.environ, **added}
        self._path = self._variables.get("PATH", os.defpath)
        self._shims = self.code / ".shims"
        self._shims.mkdir()
        shutil.copy(Path(__file__).with_name("at_start.py"), self.code / "sitecustomize.py")
        for program in _PROGRAMS:
            if shutil.which(program, path=self._path):
                (self._shims / program).write_text(_SHIM)
                (self._shims / program).chmod(0o755)

    def environment(self, folder: Path) -> dict[str, str]:
        return {
            **self._variables,
            FOLDER_VARIABLE: str(folder),
            _CODE_VARIABLE: str(self.code),
            "PYTHONPATH": self._first_in(self._variables.get("PYTHONPATH", "")),
            "PATH": f"{self._shims}{os.pathsep}{self._path}",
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
