"""Who may use which device: file locks, which the kernel frees however their holder ends."""

from __future__ import annotations

import fcntl
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from truestep.errors import SetupError
from truestep.target import Devices

_POLL_SECONDS = 0.05
_LISTING_SECONDS = 60
_MOST_DEVICES = 4096


@dataclass
class Lease:
    ids: Sequence[str]
    descriptors: list[int]
    """The worker inherits these, so the lease lasts until it and pytest have both let go."""
    since: float = field(default_factory=time.monotonic)

    def release(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())


@dataclass(frozen=True)
class DevicePool:
    """The devices of one kind on this machine, which all of this user's runs share."""

    kind: str
    ids: tuple[str, ...]
    variable: str | None = None

    def lease(self, count: int, waiting: Callable[[], None] = lambda: None) -> Lease:
        """Call `waiting` until it has `count` devices. The caller must hold no other lease.

        Only the holder of the turnstile gathers devices, so nobody waits in a circle, and a
        stream of small cases cannot starve a large one.
        """
        held: dict[str, int] = {}
        while (turnstile := self._try_lock("turnstile")) is None:
            waiting()
            time.sleep(_POLL_SECONDS)
        try:
            while True:
                for name in self.ids:
                    if name in held or len(held) == count:
                        continue
                    if (lock := self._try_lock(f"device.{name}")) is not None:
                        held[name] = lock
                if len(held) == count:
                    return Lease([name for name in self.ids if name in held], [*held.values()])
                waiting()
                time.sleep(_POLL_SECONDS)
        except BaseException:
            Lease((), [*held.values()]).release()
            raise
        finally:
            os.close(turnstile)

    def is_wanted(self) -> bool:
        """Whether someone is waiting for a device."""
        # A shared lock, so that two who only look do not take each other for waiting.
        turnstile = self._try_lock("turnstile", fcntl.LOCK_SH)
        if turnstile is not None:
            os.close(turnstile)
        return turnstile is None

    def _try_lock(self, name: str, mode: int = fcntl.LOCK_EX) -> int | None:
        folder = Path(tempfile.gettempdir(), f"truestep-leases-{os.getuid()}")
        try:
            folder.mkdir(mode=0o700, exist_ok=True)
            lock = os.open(folder / quote(f"{self.kind}.{name}", ""), os.O_CREAT | os.O_RDWR, 0o600)
        except OSError as error:
            raise SetupError(
                f"devices cannot be leased in {folder} ({error.strerror}); set TMPDIR to a "
                "local folder, or give --target-option devices=shared"
            ) from None
        try:
            fcntl.flock(lock, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            return None
        return lock


def find_pool(
    target: str, devices: Devices | None, given: str, has_launcher: bool
) -> DevicePool | None:
    """The pool that the option `devices` names, or else what this machine has.

    None where there is nothing to share, or where a launcher's scheduler does the sharing.
    """
    devices = devices or Devices(target)
    given = given.strip()
    if given.lower() == "shared":
        return None
    visible = os.environ.get(devices.variable) if devices.variable and not has_launcher else None
    if (float(given) if given.isdecimal() else given.count(",")) > _MOST_DEVICES:
        raise SetupError(f"option devices of {target} has too many; give at most {_MOST_DEVICES}")
    if given.isdecimal():
        ids = [str(number) for number in range(int(float(given)))]
        ids = ids if visible is None else _split(visible)[: len(ids)]
    elif given:
        ids = _split(given) if "," in given else []
    elif has_launcher:
        return None
    else:
        ids = _listed(devices) if visible is None else _split(visible)
    if given and not ids:
        raise SetupError(
            f"option devices of {target} is {given!r}, which leaves none; give a count (4), "
            "ids with commas (0,2 or 3,) or 'shared'"
        )
    return DevicePool(devices.kind, tuple(ids), devices.variable) if ids else None


def _split(text: str) -> list[str]:
    names = (name.strip() for name in text.split(","))
    return list(dict.fromkeys(name for name in names if name not in ("", "-1")))


def _listed(devices: Devices) -> list[str]:
    if not devices.lister:
        return []
    line = f"truestep: waiting for {devices.lister[0]!r} to list the devices"
    notice = threading.Timer(5, print, [line], {"file": sys.stderr})
    notice.start()
    try:
        listing = subprocess.run(
            devices.lister, capture_output=True, text=True, timeout=_LISTING_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired):
        return []  # the preflight says what is wrong with the stack
    finally:
        notice.cancel()
    return list(dict.fromkeys(re.findall(devices.pattern, listing.stdout, re.MULTILINE)))
