"""A tape of each step's first pass, from which a comparison of two runs takes its limits."""

from __future__ import annotations

import contextlib
import shutil
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from truestep.capture.samples import local, sample
from truestep.capture.script.journal import Journal
from truestep.capture.script.models import Models
from truestep.capture.tape.endless import EndlessPass
from truestep.capture.tape.format import Recording
from truestep.capture.tape.own_backward import Listener
from truestep.errors import Unsupported
from truestep.protocol.tensorfile import write_tensors

_BYTES = {"trained": 28, "frozen": 16, "computed": 14}
"""The bytes that a replay and its twin take for each element."""
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Taping:
    """Where a whole pass does not fit, there is no tape, and the limits come from the types."""

    def __init__(
        self, journal: Journal, models: Models, listener: Listener, run: Callable[..., Any]
    ) -> None:
        self._journal, self._models, self._listener, self._run = journal, models, listener, run
        self.current: EndlessPass | None = None
        self._files: dict[tuple[object, ...], str] = {}
        self._is_on, self._is_wanted, self._weight_bytes = journal.settings.compared, True, 0

    def begin_step(self) -> None:
        self._is_wanted = True
        if self._is_on and (self.current is None or self.current.obstacle):
            self.current = EndlessPass(self._file_of, self._listener, self._run)

    def _give_up(self) -> None:
        self.current, self._is_on = None, False

    def estimate(self) -> None:
        """Give up, before any weight is written, if disk or memory would not suffice."""
        sizes = {"trained": 0, "frozen": 0}
        for weight in dict(self._models.weights()).values() if self._is_on else ():
            with contextlib.suppress(Unsupported):
                count = self._models.part_between_steps(weight)[1].total
                sizes["trained" if weight.requires_grad else "frozen"] += count
        self._weight_bytes = sum(_BYTES[kind] * count for kind, count in sizes.items())
        settings, ranks = self._journal.settings, self._journal.ranks
        on_disk = 4 * ranks * (sizes["frozen"] + (settings.steps + 1) * sizes["trained"])
        if on_disk > shutil.disk_usage(self._journal.root).free / 2:
            self._give_up()
        self.check_size()

    def check_size(self) -> None:
        fresh = self.current.fresh_elements if self.current else 0
        if self._weight_bytes + _BYTES["computed"] * fresh > self._journal.settings.memory:
            self._give_up()

    def _file_of(self, tensor: Tensor) -> str | None:
        """The file that holds a weight, which is written once for each value that it has."""
        with self._journal.aside():
            if (name := self._models.name_of(tensor)) is None:
                return None
            own = local(tensor)
            words = own.contiguous().view(-1).view(_WORDS[own.element_size()])
            mark = name, own.shape, own.dtype, int(words.sum()), hash(tuple(sample(words).tolist()))
            if mark not in self._files:
                file = f"weight{len(self._files)}"
                value = tensor if tensor.is_complex() else own
                write_tensors(self._journal.folder / f"{file}.safetensors", {name: value})
                self._files[mark] = file
            return self._files[mark]
        self._give_up()
        return None

    def take(self, roots: Sequence[Tensor]) -> Recording | None:
        """The tape of a backward pass that is about to run, if this step has none yet."""
        recording = self.current.finish(roots) if self.current and self._is_wanted else None
        return None if recording is None or recording.tape.obstacle else recording

    def end_pass(self, recording: Recording | None, spent: Sequence[Tensor]) -> None:
        if recording:
            self._is_wanted = False
            recording.write(self._journal.folder / f"tape{self._journal.passes}")
        if self.current and not self.current.obstacle:
            self.current.forget(spent)
