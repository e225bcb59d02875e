"""The machine that a worker really runs on, and how much of its memory a trainer takes."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import platform
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Callable

_SAMPLE_SECONDS = 0.0005
_LARGE_BYTES = 1500 << 20


def usable_cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return count or 1


def describe_machine() -> str:
    name = platform.machine()
    with contextlib.suppress(OSError, IndexError):
        name = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)[0]
    cores = usable_cores()
    return f"{' '.join(name.split())}, {cores} core{'s' if cores != 1 else ''}"


def share_crowded_cores(ranks_on_node: int) -> None:
    """With no core to spare, keep a woken thread from pre-empting the one that woke it.

    gloo's small collectives are otherwise several times slower. Later threads inherit this.
    """
    with contextlib.suppress(OSError, AttributeError):
        crowded = ranks_on_node >= max(2, usable_cores())
        if crowded and os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def release_memory() -> None:
    """Give memory back after a large model, so that an idle worker leaves room for a busy one."""
    with contextlib.suppress(OSError, AttributeError):
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        if pages * os.sysconf("SC_PAGE_SIZE") > _LARGE_BYTES:
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)


class _MallocInfo(ctypes.Structure):
    """glibc's `mallinfo2`: ten counters, of which two add up to the bytes in use."""

    _fields_ = (("counters", ctypes.c_size_t * 10),)


class HostMemory:
    """How far the bytes that malloc has handed out rise above where they stand now.

    Resident memory would mostly show how the heap is fragmented.
    """

    def __init__(self) -> None:
        gc.collect()
        self._query = getattr(ctypes.CDLL(None), "mallinfo2", None)
        if self._query is not None:
            self._query.restype = _MallocInfo
            self._before = self._in_use()

    def _in_use(self) -> int:
        assert self._query is not None
        counters: list[int] = list(self._query().counters)
        return counters[4] + counters[7]

    def peak_during(self, work: Callable[[], None]) -> int | None:
        if self._query is None:
            return None
        done = threading.Event()

        def watch() -> int:
            peak = self._in_use()
            while not done.wait(_SAMPLE_SECONDS):
                peak = max(peak, self._in_use())
            return peak

        with ThreadPoolExecutor(1) as watcher:
            peak = watcher.submit(watch)
            try:
                work()
            finally:
                done.set()
        return max(0, peak.result() - self._before)
