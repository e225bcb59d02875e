"""The control channel between pytest and a worker: small files in a shared folder.

Files need no open port, pass through any launcher, and are deaf to noise on stdout and stderr.
"""

from __future__ import annotations

import json
import os
import time
import uuid
from pathlib import Path
from typing import Any


class Channel:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def put(self, name: str, message: Any) -> None:
        """Write a message so that a reader sees all of it or nothing."""
        draft = self.folder / f".{name}.{uuid.uuid4().hex}"  # two nodes may share a process id
        draft.write_text(json.dumps(message), encoding="utf-8")
        draft.replace(self.folder / name)

    def claim(self, name: str) -> bool:
        """Claim `name`, and return True to the first caller only."""
        try:
            (self.folder / name).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def get(self, name: str) -> Any:
        return json.loads((self.folder / name).read_text(encoding="utf-8"))

    def drop(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)

    def names(self) -> set[str]:
        # NFS caches "no such file" for many seconds; listing the folder refreshes that.
        return set(os.listdir(self.folder))

    def log(self, rank: int) -> Path:
        return self.folder / f"rank{rank}.log"


def pause_seconds(waiting_since: float) -> float:
    """Poll often at first and rarely later: a short wait stays short and a long one is cheap."""
    return min(0.02, 0.0005 + (time.monotonic() - waiting_since) / 25)


def pause(waiting_since: float) -> None:
    time.sleep(pause_seconds(waiting_since))
