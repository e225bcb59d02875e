"""Waiting for IPUs. PopTorch needs one of the system's fixed groups to be wholly free.

Its own `POPTORCH_WAIT_FOR_IPU` waits in silence and without an end.
"""

from __future__ import annotations

import contextlib
import re
import time
from pathlib import Path
from typing import Any, Callable

from truestep import Context, SetupError, Unsupported
from truestep_ipu import lacking

WAIT_SECONDS = 600
_POLL_SECONDS = 2.0
_BUSY = re.compile(r"Failed to acquire (\d+) IPU")


def is_busy(error: Exception) -> bool:
    return _BUSY.search(str(error)) is not None


def compile_when_free(poptorch: Any, context: Context, attempt: Callable[[], None]) -> None:
    """PopTorch takes its IPUs before it compiles, so an attempt that fails costs little."""
    limit = int(context.options.get("wait", WAIT_SECONDS))
    end, gave_up = time.monotonic() + limit, context.cache / f"busy.{limit}"
    with context.compiling(), lacking.as_unsupported(poptorch):
        while True:
            try:
                return attempt()
            except poptorch.Error as error:
                if not (busy := _BUSY.search(str(error))) or "No IPU detected" in str(error):
                    raise
                group = "IPU" if busy[1] == "1" else f"group of {busy[1]} IPUs"
                if "No device found on the system" in str(error):
                    raise Unsupported(f"this system has no {group}") from None
            # One wait in vain is enough: the cases that follow it do not each sit it out again.
            if not _is_newer(gave_up, limit):
                if time.monotonic() < end:
                    with context.doing(f"waiting for a free {group}, for up to {limit} s"):
                        time.sleep(_POLL_SECONDS)
                    continue
                gave_up.touch()
            raise SetupError(
                f"no {group} came free in {limit} s; see who holds the IPUs with `gc-monitor`, "
                "lower -n, or wait longer with --target-option wait=TIME"
            )


def _is_newer(file: Path, seconds: float) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return time.time() - file.stat().st_mtime < seconds
    return False
