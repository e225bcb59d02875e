"""Who may use which device: file locks, which the kernel frees however their holder ends."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote

from truestep.errors import SetupError
from truestep.target import Devices

_POLL_SECONDS = 0.05
_LISTING_SECONDS = 60
_MOST_DEVICES = 4096
_MOST_TURNSTILES = 256
"""The most turnstiles that a pool takes, since each is an open file."""


@dataclass
class Lease:
    ids: Sequence[str]
    descriptors: list[int]
    """The open locks. The worker inherits them, so the lease lasts until it and pytest let go."""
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
    identities: Mapping[str, str] = field(default_factory=dict, hash=False)
    """What other runs call each device, by its id here. By default they use that id."""

    def lease(self, count: int, waiting: Callable[[], None] = lambda: None) -> Lease:
        """Lease `count` devices, and call `waiting` meanwhile. The caller must hold no other lease.

        Only who holds the turnstile of each device gathers devices, and all take the turnstiles
        in one order. So nobody waits in a circle, and small cases cannot starve a large one.
        """
        held: dict[str, int] = {}
        with contextlib.ExitStack() as turnstiles, contextlib.ExitStack() as on_failure:
            for name in self._turnstiles():
                while (turnstile := self._try_lock(name)) is None:
                    waiting()
                    time.sleep(_POLL_SECONDS)
                turnstiles.callback(os.close, turnstile)
            while True:
                for name in self.ids:
                    if name in held or len(held) == count:
                        continue
                    if (lock := self._try_lock(self._lock_of(name))) is not None:
                        held[name] = lock
                        on_failure.callback(os.close, lock)
                        os.pwrite(lock, f"{os.getpid():<20}".encode(), 0)
                if len(held) == count:
                    on_failure.pop_all()
                    return Lease([name for name in self.ids if name in held], [*held.values()])
                waiting()
                time.sleep(_POLL_SECONDS)

    def is_wanted(self) -> bool:
        """Whether someone is waiting for one of these devices."""
        return any(map(self._is_locked, self._turnstiles()))

    def holders(self) -> list[int]:
        """The other pytest processes that hold some of these devices."""
        taken = filter(self._is_locked, map(self._lock_of, self.ids))
        written = (self._file(name).read_text().strip() for name in taken)
        return sorted({int(text) for text in written if text.isdecimal()} - {os.getpid()})

    def _lock_of(self, name: str) -> str:
        return f"device.{self.identities.get(name, name)}"

    def _turnstiles(self) -> list[str]:
        return sorted({f"turnstile.{self._lock_of(name)}" for name in self.ids})[:_MOST_TURNSTILES]

    def _is_locked(self, name: str) -> bool:
        # A shared lock, so that two who only look do not take each other for waiting.
        if (lock := self._try_lock(name, fcntl.LOCK_SH)) is not None:
            os.close(lock)
        return lock is None

    def _file(self, name: str) -> Path:
        folder = Path(tempfile.gettempdir(), f"truestep-leases-{os.getuid()}")
        return folder / quote(f"{self.kind}.{name}", "")

    def _try_lock(self, name: str, mode: int = fcntl.LOCK_EX) -> int | None:
        file = self._file(name)
        try:
            file.parent.mkdir(mode=0o700, exist_ok=True)
            lock = os.open(file, os.O_CREAT | os.O_RDWR, 0o600)
        except OSError as error:
            raise SetupError(
                f"devices cannot be leased in {file.parent} ({error.strerror}); set TMPDIR to a "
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
    if given.lower() == "shared" or (has_launcher and not given):
        return None
    text = os.environ.get(devices.variable) if devices.variable and not has_launcher else None
    visible = None if text is None else _split(text)
    if (float(given) if given.isdecimal() else given.count(",")) > _MOST_DEVICES:
        raise SetupError(f"option devices of {target} has too many; give at most {_MOST_DEVICES}")
    is_listed = visible is None and not given
    is_asked = is_listed or (devices.identities and visible != [] and not has_launcher)
    listing = _listing(devices) if is_asked else ""
    if given.isdecimal():
        ids = [str(number) for number in range(int(float(given)))]
        ids = ids if visible is None else visible[: len(ids)]
    elif given:
        ids = _among(_split(given) if "," in given else [], visible, target, devices)
    else:
        ids = visible or list(dict.fromkeys(re.findall(devices.pattern, listing, re.MULTILINE)))
    if given and not ids:
        raise SetupError(
            f"option devices of {target} is {given!r}, which leaves none; give a count (4), "
            "ids with commas (0,2 or 3,) or 'shared'"
        )
    identities = _identities(ids, devices, listing)
    return DevicePool(devices.kind, tuple(ids), devices.variable, identities) if ids else None


def _split(text: str) -> list[str]:
    names = (name.strip() for name in text.split(","))
    return list(dict.fromkeys(name for name in names if name not in ("", "-1")))


def _among(ids: list[str], visible: list[str] | None, target: str, devices: Devices) -> list[str]:
    """Ids that the variable lists, or else places in its list, as torch numbers them."""
    if visible is None or set(ids) <= set(visible):
        return ids
    by_place = {str(place): name for place, name in enumerate(visible)}
    if not set(ids) <= set(by_place):
        raise SetupError(
            f"option devices of {target} names {', '.join(ids)[:80]}, but {devices.variable} "
            f"allows {', '.join(visible) or 'none'}; choose among those, or unset it"
        )
    return [by_place[place] for place in ids]


def _identities(ids: Sequence[str], devices: Devices, listing: str) -> dict[str, str]:
    """What other runs call each device, by its id here.

    Where the listing does not tell, the devices of two jobs are taken to be different.
    """
    pairs = re.findall(devices.identities, listing, re.MULTILINE) if devices.identities else ()
    listed = dict(pairs)
    job = os.environ.get("SLURM_JOB_ID")

    def identity(name: str) -> str:
        # CUDA's variable may also hold the start of a UUID.
        begun = (whole for whole in listed.values() if len(name) > 4 and whole.startswith(name))
        return str(listed.get(name) or next(begun, f"job{job}.{name}" if job else name))

    return {name: identity(name) for name in ids}


def _listing(devices: Devices) -> str:
    if not devices.lister:
        return ""
    line = f"truestep: waiting for {devices.lister[0]!r} to list the devices"
    notice = threading.Timer(5, print, [line], {"file": sys.stderr})
    notice.start()
    try:
        return subprocess.run(
            devices.lister, capture_output=True, text=True, timeout=_LISTING_SECONDS
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""  # the preflight says what is wrong with the stack
    finally:
        notice.cancel()
