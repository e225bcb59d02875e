"""What the follower of a pass hands to its judge."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable, Iterable, Mapping, NamedTuple, Protocol, Sequence

import torch
from torch import Tensor

from truestep.capture.tape.format import Recording
from truestep.errors import Unsupported

CHEAP_ELEMENTS = 1 << 21
"""The size up to which judging a call costs next to nothing."""
BYTES_TO_REPLAY = 24
"""The memory that a replay takes for each element that it reads or computes."""
_COPIES_TO_CALL = 6


class TooLarge(Unsupported):
    """A piece would be judged, but for the limit on memory."""


class MustWait(Unsupported):
    """A piece can be judged only by calling the user's code."""


def require_room(tensors: Iterable[Tensor], memory: int) -> None:
    """Refuse a call on these tensors that could not even be judged by calling it."""
    if (need := _COPIES_TO_CALL * sum(t.numel() * t.element_size() for t in tensors)) > memory:
        raise TooLarge(f"it would take {need / 2**30:.3g} GiB, which is more than --memory")


class Place(NamedTuple):
    module: str = ""
    line: str = ""

    def __str__(self) -> str:
        return f"{self.module} ({self.line})" if all(self) else self.module or self.line


@dataclass(frozen=True)
class Arithmetic:
    """How coarsely a call may round."""

    narrowest: torch.dtype = torch.float32
    tf32: bool = False

    @property
    def epsilon(self) -> float:
        return max(torch.finfo(self.narrowest).eps, 2.0**-10 * self.tf32)

    @property
    def nudge(self) -> float:
        """How far a twin moves each number, as a share of it."""
        return max(self.epsilon / 2, 2.0**-19)


@dataclass
class Piece:
    """One call with a backward pass of its own, and what really went in and came out of both."""

    name: str
    place: Place
    arithmetic: Arithmetic
    inputs: dict[str, Tensor]
    """The tensors that the call reads, as they were before it."""
    again: Callable[[Mapping[str, Tensor]], Sequence[Tensor]] | None = None
    """Makes the call again with these of its inputs changed. It leaves the process as it was."""
    recording: Recording | None = None
    """The operators of its forward pass, whose leaves are `inputs` and whose roots its results."""
    results: dict[int, Tensor] = field(default_factory=dict)
    """Sketches of its floating results, by their place among those."""
    incoming: dict[int, Tensor] = field(default_factory=dict)
    """The gradients that reached its results."""
    given: dict[str, Tensor] = field(default_factory=dict)
    """The gradients that it gave its inputs."""
    backward_line: str = ""
    """Where its backward pass is written, if that is not torch's own."""
    communicates: bool = False
    quantises: bool = False
    """Whether its forward pass casts to 8 bits."""
    is_distributed: bool = False
    """Whether its tensors were gathered from the ranks that they are split over."""
    judges_results: bool = False
    """Whether `recording` is a formula, to which the results are held as well."""
    must_wait: bool = False
    """Whether `again` runs the user's code in a job that is only to be observed."""

    @property
    def is_idle(self) -> bool:
        """Whether no gradient reached the call, or only one that had already overflowed."""
        return not any(map(Tensor.any, self.incoming.values())) or not all(
            gradient.isfinite().all() for gradient in self.incoming.values()
        )


class Divergence(NamedTuple):
    """Where a compiled graph first parts from its uncompiled form."""

    node: str = ""
    may_be_a_draw: bool = True
    """Whether other random numbers may be all that sets the two apart."""


@dataclass(frozen=True)
class GraphCall:
    """One call of a compiled graph. Its tensors are sketches of its results and gradients."""

    name: str
    place: Place
    arithmetic: Arithmetic
    is_recompile: bool
    compiled: Mapping[str, Tensor]
    uncompiled: Mapping[str, Tensor]
    twin: Callable[[int], Mapping[str, Tensor]]
    """Runs the uncompiled form again, with other rounding for each number."""
    is_smooth: bool
    first_to_differ: Callable[[float], Divergence] = lambda _: Divergence()
    """Looks for the first node whose compiled result is off by more than this share."""
    opaque: Callable[[], Piece] | None = None
    """For a graph that draws random numbers, the call as a piece without any uncompiled form."""


RESULT = "result"
"""How the names of a graph's results begin. Its other tensors are gradients."""


@dataclass(frozen=True)
class Repeat:
    """Two samples of one tensor that should be equal, and are not."""

    way: str
    """How the second came about: `saved`, `recomputed`, `packed` by a hook, or `handed` over."""
    first: Tensor
    again: Tensor
    order: int
    """The tensor's place in the forward pass."""
    place: Place
    arithmetic: Arithmetic
    weights: Sequence[str] = ()
    """The trained weights whose gradients the difference spoils first."""


class PieceTaker(Protocol):
    def piece(self, piece: Piece) -> None: ...

    def graph(self, call: GraphCall) -> None: ...

    def repeats(self, repeats: Sequence[Repeat], compared: int) -> None: ...

    def left_out(self, name: str, why: str | Unsupported) -> None: ...
