"""A job that has guard's terminal, input and output, and gets each signal exactly once."""

from __future__ import annotations

import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from truestep.watch.outside.injection import launching

_PASSED_ON = (
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU),
)
_WITNESS = """
import os, signal, sys
parent, *numbers = map(int, sys.argv[1:])
while os.getppid() == parent:
    if got := signal.sigtimedwait(numbers, 5):
        os.write(1, bytes([got.si_signo]))
"""
_WITNESS_SECONDS = 0.2


class GuardedJob:
    """A terminal or a scheduler signals the whole group, and a second SIGINT often means "at once".

    So a witness stands in the group beside the job, and only what it did not get is passed on.
    """

    def __init__(self, words: Sequence[str], cwd: Path | None, env: Mapping[str, str]) -> None:
        numbers = [own for own in _PASSED_ON if signal.getsignal(own) != signal.SIG_IGN]
        self._seen: list[int] = []
        self._last = 0
        self._process: subprocess.Popen[bytes] | None = None
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)  # which the witness inherits
        try:
            witness = [
                sys.executable,
                "-ISc",
                _WITNESS,
                str(os.getpid()),
                *map(str, map(int, numbers)),
            ]
            self._witness = subprocess.Popen(
                witness, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            )
            self._handlers = {own: signal.signal(own, self._pass_on) for own in numbers}
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            with launching(words):
                self._process = subprocess.Popen(words, cwd=cwd, env=env, close_fds=False)
        except BaseException:
            self.close()
            raise
        self.pid = self._process.pid

    def _pass_on(self, number: int, _: object) -> None:
        if self._process is None or self._process.poll() is not None:
            if not self._was_seen(number) or number == signal.SIGINT == self._last:
                raise KeyboardInterrupt(signal.Signals(number).name)
        elif not self._was_seen(number):
            self._process.send_signal(number)
        self._last = number

    def _was_seen(self, number: int) -> bool:
        pipe = self._witness.stdout
        assert pipe is not None
        while number not in self._seen and select.select([pipe], [], [], _WITNESS_SECONDS)[0]:
            if not (said := os.read(pipe.fileno(), 64)):
                break
            self._seen += said
        if was_seen := number in self._seen:
            self._seen.remove(number)
        return was_seen

    def wait(self, seconds: float) -> int | None:
        """The job's status, which is negative for a signal, or None while it runs."""
        assert self._process is not None
        if self._process.poll() is None:
            time.sleep(seconds)
        return self._process.poll()

    def close(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._witness.kill()
        self._witness.communicate()
