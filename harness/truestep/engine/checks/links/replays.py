"""A backward pass of a script, replayed from its tape."""

from __future__ import annotations

from typing import Any, Iterator

import torch
from torch import Tensor

from truestep.engine.measure.arithmetic import twin_kernels
from truestep.engine.oracles.model import NUDGES
from truestep.engine.oracles.tape import Replay, Result
from truestep.engine.views import RankRecord
from truestep.numerics import Numerics
from truestep.protocol.observed import Backward


class Replayed:
    def __init__(self, rank: RankRecord, backward: Backward) -> None:
        self._weights, recording = rank.taped_weights, rank.tapes[backward.number]()
        self.replay, tape = Replay(recording, self._weight), recording.tape
        words = {leaf.dtype for leaf in tape.leaves}
        words.update(word for call in tape.calls for word in _types_in(call.kwargs))
        compute = "bf16" if "bfloat16" in words else "fp16" if "float16" in words else "fp32"
        self._numerics = Numerics(compute=compute, tf32=backward.tf32)
        self.nudge = NUDGES["fp16" if backward.tf32 and compute == "fp32" else compute]
        self.is_smooth = self.replay.is_smooth

    def _weight(self, key: str) -> Tensor:
        return next(iter(self._weights[key]().values()))

    def twin(self, number: int) -> Result:
        with twin_kernels(self._numerics):
            return self.replay.run(number, self.nudge)

    def gradients(self, result: Result, view: Any) -> dict[str, Tensor]:
        """The gradients by weight name. One weight may be on the tape with several values."""
        found: dict[str, Tensor] = {}
        for key, gradient in result.gradients.items():
            name, own = next(iter(self._weights[key]())), view(gradient).to(torch.float64)
            found[name] = found[name] + own if name in found else own
        return found


def _types_in(kwargs: Any) -> Iterator[str]:
    return (value.get("torch", "") for value in kwargs.values() if isinstance(value, dict))
