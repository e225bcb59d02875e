"""Keeping what the replay of a script's backward passes needs, where that fits."""

from __future__ import annotations

import contextlib
import shutil
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from truestep.capture.script import lines
from truestep.capture.script.journal import Journal
from truestep.capture.script.models import Models
from truestep.capture.script.samples import local, sample
from truestep.capture.tape.endless import EndlessPass
from truestep.capture.tape.format import Recording
from truestep.capture.tape.own_backward import Listener
from truestep.errors import Unsupported
from truestep.protocol.observed import MOST_TAPES, ONLY_IF_SMALL, ONLY_THE_FIRST
from truestep.protocol.tensorfile import write_tensors

_CHEAP_ELEMENTS = 1 << 25
"""Elements on a step's tapes beyond which only a pass from a new place in the script gets one."""
_BYTES = {"trained": 28, "frozen": 16, "computed": 14}
"""The bytes that a replay and its twin take for each element."""
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Taping:
    def __init__(
        self, journal: Journal, models: Models, listener: Listener, run: Callable[..., Any]
    ) -> None:
        self._journal, self._models, self._listener, self._run = journal, models, listener, run
        self.current: EndlessPass | None = None
        self._why_not = "no model was called"
        self._files: dict[tuple[object, ...], str] = {}
        self._sites: list[str] = []
        self._elements = self._weight_bytes = 0

    @property
    def _is_on(self) -> bool:
        return self._journal.settings.replayed and "backward" not in self._journal.unjudged

    def begin_step(self) -> None:
        self._sites, self._elements = [], 0
        if self._is_on and self.current is None:
            self.current = EndlessPass(self._file_of, self._listener, self._run)

    def stop(self, why: str) -> None:
        self.current, self._why_not = None, why

    def estimate(self) -> None:
        """Give up taping, before any weight is written, if disk or memory would not suffice."""
        sizes = {"trained": 0, "frozen": 0}
        for weight in dict(self._models.weights()).values():
            with contextlib.suppress(Unsupported):
                count = self._models.part_between_steps(weight)[1].total
                sizes["trained" if weight.requires_grad else "frozen"] += count
        self._weight_bytes = sum(_BYTES[kind] * count for kind, count in sizes.items())
        settings, ranks = self._journal.settings, self._journal.ranks
        on_disk = 4 * ranks * (sizes["frozen"] + (settings.steps + 1) * sizes["trained"])
        if on_disk > (free := shutil.disk_usage(self._journal.root).free) / 2:
            self._give_up(f"its weights would take {_size(on_disk)} of {_size(free)} of free disk")
        self.check_size()

    def check_size(self) -> None:
        fresh = self.current.fresh_elements if self.current else 0
        need, free = self._weight_bytes + _BYTES["computed"] * fresh, self._journal.settings.memory
        if need > free > 0:
            self._give_up(f"its replay would take over {_size(need)}, and {_size(free)} are free")

    def _give_up(self, why: str) -> None:
        if self._is_on:
            self._journal.unjudged["backward"] = why
        self.stop(why)

    def _file_of(self, tensor: Tensor) -> str | None:
        """The file that holds a weight, which is written once for each value that it has."""
        with self._journal.aside("backward"):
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
        self.stop("")
        return None

    def take(self, roots: Sequence[Tensor], site: str) -> Recording:
        """The tape of a backward pass that is about to run."""
        if self.current is None or not self._is_on:
            raise Unsupported(self._why_not)
        is_repeat = site in self._sites
        self._sites.append(site)
        if is_repeat and self._elements > _CHEAP_ELEMENTS:
            raise Unsupported(ONLY_IF_SMALL)
        recording = self.current.finish(roots)
        if recording.tape.obstacle:
            raise Unsupported(recording.tape.obstacle)
        self._elements += self.current.elements_for(recording.tape.roots)
        return recording

    def write(self, recording: Recording, number: int) -> None:
        for span in recording.tape.spans:
            span.line = lines.shortened(span.line)
        recording.write(self._journal.folder / f"tape{number}")

    def end_pass(self, spent: Sequence[Tensor]) -> None:
        if len(self._sites) >= MOST_TAPES:
            self.stop(ONLY_THE_FIRST)
        elif self.current and self.current.obstacle:
            self.current = EndlessPass(self._file_of, self._listener, self._run)
        elif self.current:
            self.current.forget(spent)


def _size(count: float) -> str:
    return f"{count / 2**30:.3g} GiB"
