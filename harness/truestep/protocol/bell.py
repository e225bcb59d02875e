"""Waking a process that waits for a message in a channel, so that it need not poll.

A bell carries nothing, and only a process on the same Linux machine can ring it. Any other waiter
finds its messages by polling.
"""

from __future__ import annotations

import contextlib
import socket
import time

from truestep.protocol.channel import pause, pause_seconds

_LONGEST_SECONDS = 0.25


class Bell:
    def __init__(self, name: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._is_bound = False
        with contextlib.suppress(OSError):
            self._socket.bind(_address(name))
            self._is_bound = True

    def wait(self, since: float, will_ring: bool) -> bool:
        """Wait for a ring, or until it is time to look anyway. Return whether it rang."""
        if not self._is_bound:
            pause(since)
            return False
        # What rings no bell, such as a crash, is still noticed soon after a short wait.
        patient = min(_LONGEST_SECONDS, 0.02 + (time.monotonic() - since) / 10)
        self._socket.settimeout(patient if will_ring else pause_seconds(since))
        try:
            self._socket.recv(1)
        except socket.timeout:
            return False
        return True


def ring(name: str) -> bool:
    """Ring a bell, and return whether it is within reach."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
        sender.setblocking(False)
        try:
            sender.sendto(b".", _address(name))
        except OSError as error:
            return isinstance(error, BlockingIOError)  # it has rung often, and nobody has listened
    return True


def _address(name: str) -> str:
    return f"\0truestep.{name}"  # abstract, so it is no file and goes with its process
