"""Having processes that train the same weights in shared memory take their steps in turn.

That is one of the orders which such a script allows, and the only one in which a step has a right
result.
"""

from __future__ import annotations

import fcntl
import os
import time
from pathlib import Path

from truestep.protocol.channel import pause

_PATIENCE_SECONDS = 30


class SharedWeights:
    def __init__(self, folder: Path) -> None:
        self._file, self._descriptor = folder / "turn", -1
        self._has_given_up = False

    @property
    def is_alone(self) -> bool:
        """Whether no other process may step now, nor has had to while this one held the turn."""
        return self._descriptor >= 0 and not self._file.with_suffix(".lost").exists()

    def take_turn(self) -> None:
        """Wait for the turn, unless its holder may be waiting for this process."""
        if self._descriptor >= 0 or self._has_given_up:
            return
        began, descriptor = time.monotonic(), os.open(self._file, os.O_RDWR | os.O_CREAT)
        while time.monotonic() - began < _PATIENCE_SECONDS:
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                pause(began)
            else:
                self._descriptor = descriptor
                return
        os.close(descriptor)
        self._has_given_up = True
        self._file.with_suffix(".lost").touch()

    def end_turn(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1
