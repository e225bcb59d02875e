"""A worker's process group: starting it and ending it."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from truestep.errors import SetupError
from truestep.protocol.channel import pause
from truestep.worker.host.placement import TASK_VARIABLES

# One task's failure must end the job, and an unneeded task's exit must not.
_LAUNCHER_DEFAULTS = {"SLURM_KILL_BAD_EXIT": "1", "SLURM_WAIT": "0"}
_PATIENCE_SECONDS = 10
# A queued job, a rank stuck in C code and a stack's own children would not notice by themselves.
_GUARD = f"""read line; kill -s TERM -- -$0; n=0
while kill -s 0 -- -$0 && [ $((n += 1)) -le {_PATIENCE_SECONDS} ]; do sleep 1; done
kill -s KILL -- -$0"""


class Launch:
    def __init__(
        self, command: Sequence[str], log: Path, held: Sequence[int], variables: Mapping[str, str]
    ) -> None:
        # pytest may itself be a task of a job, which says nothing of the worker's tasks.
        inherited = {k: v for k, v in os.environ.items() if k not in TASK_VARIABLES}
        with log.open("wb") as file:
            try:
                self._process = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=file,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                    pass_fds=held,
                    env={**_LAUNCHER_DEFAULTS, **variables, **inherited},
                )
            except OSError as error:
                raise SetupError(f"{command[0]} cannot be run: {error.strerror}") from None
        # It ends the group if pytest is killed.
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, str(self._process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def status(self) -> int | None:
        """The command's exit status, or None while it runs."""
        return self._process.poll()

    def end(self, grace: float) -> None:
        """Give the process group `grace` seconds to end by itself, and return once it is gone."""
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(grace)
        finally:
            # The whole group gets time: behind a wrapper that dies at once, a launcher that is
            # killed outright would leave its job running.
            for number in (signal.SIGTERM, signal.SIGKILL):
                self._signal(number)
                began = time.monotonic()
                while self._lives() and time.monotonic() - began < _PATIENCE_SECONDS:
                    pause(began)
            self._guard.kill()
            self._guard.communicate()
            assert self._process.stdin is not None
            self._process.stdin.close()

    def _signal(self, number: int) -> bool:
        try:
            os.killpg(self._process.pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True

    def _lives(self) -> bool:
        if self.status is None:
            return True
        # A signal also reaches zombies, which a container's process 1 may never reap.
        return self._signal(0) and any(map(self._is_live_member, Path("/proc").glob("[0-9]*")))

    def _is_live_member(self, process: Path) -> bool:
        try:
            state, _, group = (process / "stat").read_bytes().rpartition(b")")[2].split()[:3]
        except (OSError, ValueError):
            return False
        return state != b"Z" and int(group) == self._process.pid
