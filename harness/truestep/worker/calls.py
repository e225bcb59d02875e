"""Logging the operator calls of a run, whichever trainer makes them."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Iterator

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from truestep.capture.modes import put_modes_on, take_modes_off
from truestep.capture.tape.calls import DEFAULT_BUDGET, CallLog, gist
from truestep.capture.tape.places import IN_THE_LOOP, ON_THE_TOUR, Whereabouts, in_backward
from truestep.errors import Unsupported
from truestep.findings import IN_THE_OPTIMIZER
from truestep.protocol.requests import Logging
from truestep.toolkit import DTYPES
from truestep.worker.kernels.inside import in_forward
from truestep.worker.kernels.sweep import Sweeper
from truestep.worker.rank import Rank
from truestep.workloads.kernels.substitutes import REFUSALS, substitute
from truestep.workloads.kernels.tour import take_tour


class CallLogger(TorchDispatchMode):
    def __init__(self, model: nn.Module, wanted: Logging, this: Rank) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._wanted, self._whereabouts = wanted, Whereabouts(model)
        self._log = CallLog(DEFAULT_BUDGET // min(this.ranks, 4), lambda: self._where)
        self._where, self._stop, self._saw_backward = "", "", False
        self.step: int | None = None
        """The step that is under way. None while the harness itself reads the trainer."""
        if (wanted.tour or wanted.sweep) and not this.rank:  # the others have the same kernels
            self._tour_in_forward(model)

    def _tour_in_forward(self, model: nn.Module) -> None:
        """Take the tour in forward, where all that a stack sets up for its kernels is in force."""
        types = [DTYPES[name] for name in self._wanted.tour]
        sweeps = [self._wanted.sweep] if self._wanted.sweep else []

        def tour(device: torch.device) -> None:
            while types and self.step is not None:  # a trainer may try the model as it starts
                for stop in take_tour(device, types.pop(), self._cut_short):
                    self._stop = ON_THE_TOUR + stop
                self._stop = ""
            while sweeps and self.step is not None:
                with _lifted(self):
                    Sweeper(sweeps.pop(), device).run()

        in_forward(model, tour)

    def _cut_short(self, part: str, error: Exception) -> None:
        self._log.not_judged(f"the tour's {part}", f"torch refused it ({gist(error)})")

    def _on_the_tour(self, func: Any, args: Any, kwargs: Any) -> Any:
        try:
            return self._log.call(func, args, kwargs)
        except REFUSALS as error:
            self._log.refused(func, args, error)
        return substitute(func, args, kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        names = {kind.__name__ for kind in types}
        if "DTensor" in names:
            return NotImplemented  # it then makes the same call on its shards, which comes here
        if self.step is None or "FakeTensor" in names:
            return func(*args, **(kwargs or {}))
        self._where = self._stop or self._whereabouts.now()
        self._saw_backward |= in_backward() and not self._stop and names <= {"Tensor"}
        wanted, is_outside = self._wanted, self._where in (IN_THE_OPTIMIZER, IN_THE_LOOP)
        if self._stop:
            return self._on_the_tour(func, args, kwargs or {})
        if self.step in wanted.whole or (is_outside and self.step in wanted.updates):
            return self._log.call(func, args, kwargs)
        return func(*args, **(kwargs or {}))

    @contextlib.contextmanager
    def running(self, step: int) -> Iterator[None]:
        self.step = step
        with self:
            yield

    def write(self, folder: Path, step: int, rank: int) -> None:
        self.step = None
        if not self._saw_backward:
            raise Unsupported(
                "its backward pass does not run as torch's operators on plain tensors, so no "
                "call can be judged alone"
            )
        self._log.write(folder / f"calls{step}.rank{rank}")


@contextlib.contextmanager
def _lifted(mode: TorchDispatchMode) -> Iterator[None]:
    """Without this mode, and with all others as they are."""
    modes = take_modes_off()
    put_modes_on(own for own in modes if own is not mode)
    try:
        yield
    finally:
        take_modes_off()
        put_modes_on(modes)
