"""Calling the examples of every operator on a device, so that a crash loses only its own call."""

from __future__ import annotations

import collections
import os
import time
import traceback
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from truestep.accelerators.tf32 import wide_partial_sums
from truestep.capture.tape.arguments import results_in, written_by
from truestep.capture.tape.calls import CallLog, gist
from truestep.capture.tape.places import ON_THE_TOUR, in_backward
from truestep.protocol.requests import Leg
from truestep.workloads.kernels.examples import WORDS, Example, read_examples
from truestep.workloads.kernels.layouts import Placed, layout_of, placed
from truestep.workloads.kernels.opinfo import POOLS_OF_ROWS
from truestep.workloads.kernels.substitutes import filler, substitute
from truestep.workloads.kernels.tour import without_autocast

_PART_BYTES, _MOST_PARTS = 24 << 20, 24
"""A crash loses the calls since the last part. After so many, the reference frees the disk."""
_BUDGET = 2 << 30
_MOST_CALLS = 256
"""Of one operator in one example. In torch 2.4, cumprod's backward pass loops over elements."""


class _Abandoned(Exception):
    """An example has come to an operator that is called no more."""


class Sweeper(TorchDispatchMode):
    def __init__(self, wanted: Leg, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._wanted, self._device = wanted, device
        with _disable_current_modes():
            self.examples = read_examples(wanted.examples)
        self._forward = {example.name for example in self.examples.calls}
        self._mishaps = {mishap.operator: mishap for mishap in wanted.mishaps}
        self.log = CallLog(_BUDGET, lambda: self._where)
        self._number, self._where = wanted.start, ""
        self._calls: collections.Counter[str] = collections.Counter()
        self._calling = os.open(wanted.folder / "calling", os.O_WRONLY | os.O_CREAT)

    def run(self) -> None:
        wanted, calls = self._wanted, self.examples.calls
        for name, why in self.examples.left_out.items():
            self.log.not_judged(name, why)
        end, parts = time.monotonic() + wanted.seconds, 0
        with torch.enable_grad(), without_autocast(), wide_partial_sums():
            for number in range(wanted.start, len(calls)):
                self.take(number)
                is_last, is_late = number == len(calls) - 1, time.monotonic() > end
                if is_last or is_late or self.log.bytes_held > _PART_BYTES:
                    self.log.write(wanted.folder / f"part{number:07}")
                    (wanted.folder / "done").write_text(str(-1 if is_last else number + 1))
                    if is_late or (parts := parts + 1) == _MOST_PARTS:
                        break
        os.close(self._calling)
        (wanted.folder / "calling").unlink()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name, is_backward = str(operator.overloadpacket), in_backward()
        if (mishap := self._mishaps.get(name)) and self._number >= mishap.number:
            if self._number == mishap.number:
                self.log.mishap(operator, args, kwargs, mishap.what)
            if not is_backward:
                raise _Abandoned
            return filler(operator, args, kwargs)
        self._announce(name)
        self._calls[name] += 1
        is_known = is_backward and name in self._forward and not self._wanted.every_backward
        try:
            if is_known or self._calls[name] > _MOST_CALLS:
                return operator(*args, **kwargs)
            return self.log.call(operator, args, kwargs, even_a_view=not is_backward)
        except Exception as error:
            self.log.refused(operator, args, error)
            if not is_backward:
                raise
        self._require_a_working_device()
        return substitute(operator, args, kwargs)  # an error on autograd's thread may end a process

    def _announce(self, name: str) -> None:
        os.pwrite(self._calling, f"{self._number} {name:100}".encode(), 0)

    def take(self, number: int) -> None:
        """Make the calls of one example."""
        self._number, example = number, self.examples.calls[number]
        if (mishap := self._mishaps.get(example.name)) and self._number > mishap.number:
            return
        self._where = f"{ON_THE_TOUR}example {number}: {WORDS[example.kind]}"
        self._announce(example.name)
        self._calls.clear()
        try:
            with self:
                self._both_ways(example)
        except _Abandoned:
            pass
        except Exception as error:  # if it is the device's refusal, the log has it already
            self.log.not_judged(example.name, f"its example could not be run ({gist(error)})")
            self._require_a_working_device()

    def _both_ways(self, example: Example) -> None:
        with _disable_current_modes():
            given, written = self._laid_out(example)
            tensors = [own.tensor for own in given]
            leaves = [
                tensors[place].requires_grad_()
                for place, own in enumerate(example.operands)
                if own.is_differentiable and example.backward and place not in written
            ]
        args, kwargs = example.arguments(tensors, self._device)
        if example.name in POOLS_OF_ROWS:  # torch takes them apart before a mode could see them
            self.log.call(example.function, args, kwargs)
        results = results_in(example.function(*args, **kwargs))
        roots = [own for own in results if isinstance(own, Tensor) and own.requires_grad][:1]
        with _disable_current_modes():
            if any(given[place].strays() for place in written):
                anew = [own.tensor for own in self._laid_out(example)[0]]
                args, kwargs = example.arguments(anew, self._device)
                self.log.mishap(example.function, args, kwargs, "overruns")
            generator = torch.Generator().manual_seed(self._number)
            layout = example.layout.replace("others_", "")
            draws = (torch.randn(own.shape, generator=generator).to(own.dtype) for own in roots)
            seeds = [placed(own, layout, self._device, False).tensor for own in draws]
        if roots and leaves:
            torch.autograd.grad(roots, leaves, seeds, allow_unused=True)

    def _laid_out(self, example: Example) -> tuple[list[Placed], list[int]]:
        """The operands on the device, and the places of those that the call writes."""
        values = example.tensors(torch.initial_seed() + self._number)
        changed = written_by(example.function, *example.arguments(values))
        written = [n for n, own in enumerate(values) if any(own is other for other in changed)]
        try:
            return [
                placed(own, layout_of(example.layout, n, len(values)), self._device, n in written)
                for n, own in enumerate(values)
            ], written
        except Exception as error:
            self.log.refused(example.function, values, error)
            raise

    def _require_a_working_device(self) -> None:
        """After some errors a device fails every call, so the process must make way for another."""
        try:
            with _disable_current_modes():
                torch.ones(1).to(self._device).cpu()
        except Exception:
            traceback.print_exc()
            os._exit(1)
