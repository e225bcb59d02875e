"""What a tape holds. Every tensor of the pass has a number, its slot."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Mapping

from torch import Tensor

from truestep.codec import decode, encode
from truestep.errors import SetupError
from truestep.protocol.tensorfile import TensorFile, write_tensors

TAPE_FORMAT = 1


@dataclass(frozen=True)
class Call:
    operator: str
    args: Any
    kwargs: Any
    """`args` and `kwargs` are as `encode_argument` gives them, with slots for tensors."""
    outputs: tuple[int, ...]
    pins: tuple[str | None, ...] = ()
    """For each output that is drawn, or is an index or a mask, the stored tensor that it was."""
    no_grad: bool = False


@dataclass
class Span:
    """Calls with a backward pass of their own: an `autograd.Function`, or a foreign operator."""

    name: str
    first: int
    end: int = 0
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    constants: list[int] = field(default_factory=list)
    """The outputs that the span marks as having no derivative."""
    leaks: bool = False
    """Whether values left the dispatcher in the span, so its calls may not be all it computed."""
    opaque: bool = False
    """Whether the span's calls are certainly not all that it computed."""
    line: str = ""
    """Where a function's backward pass is written."""


@dataclass(frozen=True)
class Leaf:
    """A parameter. Its value is in the trace's snapshot, under this name."""

    slot: int
    name: str
    dtype: str
    trainable: bool


@dataclass(frozen=True)
class Tape:
    """The calls of one forward pass. Beside it lie tensors, by these names:

    `given/SLOT`, which came from outside; `pin/N`; `input/NAME`, the model's rows; `seed/SLOT`, the
    gradient that reached a root; `hooked/SLOT`, what a tensor's hook made of its gradient; and for
    span N, `span/N/value/SLOT`, `span/N/from/SLOT` and `span/N/to/SLOT`: its outputs, their
    gradients, and those that it gave its inputs.
    """

    calls: tuple[Call, ...] = ()
    leaves: tuple[Leaf, ...] = ()
    roots: tuple[int, ...] = ()
    spans: tuple[Span, ...] = ()
    strides: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The strides, by slot, of the tensors that came from outside and were not contiguous."""
    obstacle: str = ""
    """Why the tape cannot be replayed, if it cannot."""
    format: int = TAPE_FORMAT


@dataclass(frozen=True)
class Recording:
    tape: Tape
    tensors: Mapping[str, Tensor]

    def write(self, stem: Path) -> None:
        Path(f"{stem}.json").write_text(json.dumps(encode(self.tape)), encoding="utf-8")
        write_tensors(Path(f"{stem}.safetensors"), self.tensors)

    @classmethod
    def read(cls, stem: Path) -> Recording:
        data = json.loads(Path(f"{stem}.json").read_text(encoding="utf-8"))
        if data["format"] != TAPE_FORMAT:
            raise SetupError(f"{stem}.json has tape format {data['format']}; upgrade truestep")
        return cls(decode(Tape, data), TensorFile.open(Path(f"{stem}.safetensors")))
