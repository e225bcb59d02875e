"""One process's folder and counts, and the guard that keeps the recorder out of a script's way."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import time
import traceback
import uuid
from pathlib import Path
from typing import Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from truestep.capture.tape.aside import unseen
from truestep.codec import encode
from truestep.errors import Unsupported
from truestep.protocol.channel import Channel
from truestep.protocol.saved import SavedFile
from truestep.protocol.tensorfile import write_tensors
from truestep.protocol.watched import Process, WatchSettings

_LIBRARIES = ("torch", "transformers", "accelerate", "peft", "trl", "lightning", "timm")
_OF_A_LAUNCH = ("MASTER_PORT", "SLURM_STEP_ID")


class Journal:
    def __init__(self, root: Path, settings: WatchSettings) -> None:
        self.root, self.settings = root, settings
        self.passes = self.steps = self.updates = self._files_saved = 0
        self.calls_compile = False
        self.idle_optimizers: tuple[str, ...] = ()
        self.saves: list[int] = []
        self.devices: set[str] = set()
        self.packages = list(_LIBRARIES)
        self.unjudged: dict[str, str] = {}
        self.rank, self.ranks = 0, 1
        self.device = ""
        self.out_of_turn: frozenset[str] = frozenset()
        """The weights of which no samples are taken for now."""
        self._home: Path | None = None

    @property
    def home(self) -> Path:
        """This process's own folder."""
        if self._home is None:
            (home := self.root / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}").mkdir()
            self._home = home
        return self._home

    @property
    def folder(self) -> Path:
        """Where the records go."""
        return self.home

    @contextlib.contextmanager
    def aside(self, *links: str) -> Iterator[None]:
        """Hide what is computed in here. An error costs these links, and not the script."""
        try:
            with unseen():
                yield
        except Exception as error:
            self.broke(links, error)

    def broke(self, links: Sequence[str], error: Exception) -> None:
        why = str(error)
        if isinstance(error, OSError):
            why = f"the record cannot be written ({error.strerror})"
        elif not isinstance(error, Unsupported):
            why = f"the recorder broke, which is a fault of truestep: {error!r}"
            if not self.unjudged.keys() >= set(links):
                self.show(error)
        for link in links:
            self.unjudged.setdefault(link, why)

    def show(self, error: Exception) -> None:
        traceback.print_exception(type(error), error, error.__traceback__)

    def write(self, name: str, record: object, tensors: Mapping[str, Tensor]) -> None:
        self.write_to(self.folder, name, record, tensors)

    @staticmethod
    def write_to(folder: Path, name: str, record: object, tensors: Mapping[str, Tensor]) -> None:
        write_tensors(folder / f"{name}.safetensors", tensors)
        Channel(folder).put(f"{name}.json", encode(record))

    def write_save(self, record: SavedFile) -> None:
        self._files_saved += 1
        self.write(f"save{self._files_saved}", record, {})

    def write_process(self) -> None:
        with contextlib.suppress(OSError):  # a full disk must not end the script
            Channel(self.folder).put("process", encode(self.process()))

    def process(self) -> Process:
        if dist.is_available() and dist.is_initialized():
            self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        loaded = {name: vars(sys.modules[name]) for name in self.packages if name in sys.modules}
        return Process(
            python=sys.executable,
            host=socket.gethostname(),
            pid=os.getpid(),
            path=tuple(map(str, sys.path)),
            command=tuple(getattr(sys, "orig_argv", [sys.executable, *sys.argv])),
            launch=" ".join(os.environ.get(name, "") for name in _OF_A_LAUNCH),
            rank=self.rank,
            ranks=self.ranks,
            versions={n: str(m["__version__"]) for n, m in loaded.items() if "__version__" in m},
            devices=tuple(sorted(self.devices)),
            device=self.device,
            passes=self.passes,
            steps=self.steps,
            updates=self.updates,
            saves=tuple(self.saves),
            calls_compile=self.calls_compile,
            idle_optimizers=self.idle_optimizers,
            unjudged=self.unjudged,
        )


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
