"""Taping each forward pass of a workload's model, whoever calls it."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Iterator, Mapping

import torch
from torch import Tensor, nn

from truestep.capture.tape.format import Recording, Tape
from truestep.capture.tape.recorder import Recorder, names_in
from truestep.capture.tape.slots import copy_of


class Taper:
    def __init__(self, model: nn.Module) -> None:
        self._recorder: Recorder | None = None
        self._passes: list[Recording] = []
        # `Workload.build` made this class for this model, and a copy of the model shares it.
        kind: Any = type(model)
        plain = kind.forward

        def forward(module: nn.Module, inputs: Mapping[str, Tensor]) -> Any:
            recorder = self._recorder
            if recorder is None or recorder.current or torch._C._current_graph_task_id() != -1:
                return plain(module, inputs)
            if not torch.is_grad_enabled():
                self._passes.append(Recording(Tape(obstacle="it runs without gradients"), {}))
                return plain(module, inputs)
            rows = {f"input/{name}": copy_of(tensor) for name, tensor in inputs.items()}
            recorder.begin(names_in(module)).slots.stored.update(rows)
            loss = plain(module, inputs)
            self._passes.append(recorder.finish([loss]))
            return loss

        kind.forward = forward

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with Recorder().installed() as self._recorder:
            try:
                yield
            finally:
                self._recorder = None

    def write(self, folder: Path, step: int, rank: int) -> None:
        """Write the passes since the last call, or else one that says why there are none."""
        unseen = Recording(Tape(obstacle="it never calls the whole model"), {})
        for turn, recording in enumerate(self._passes or [unseen]):
            recording.write(folder / f"tape{step}.rank{rank}.{turn:04}")
        self._passes.clear()
