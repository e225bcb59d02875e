"""The part of a pass that leads to some of its tensors."""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Iterator, Mapping, Sequence

from torch import Tensor

from truestep.capture.tape.arguments import numbers_in
from truestep.capture.tape.format import Call, Span


@dataclass(frozen=True)
class Needed:
    calls: list[bool]
    spans: dict[int, Span]
    """The needed spans by their numbers in the pass, with their places among the needed calls."""
    slots: set[int]
    pins: set[str]

    def has(self, name: str) -> bool:
        """Whether the stored tensor of this name is needed."""
        kind, number = name.split("/")[:2]
        if kind in ("given", "seed", "hooked"):
            return int(number) in self.slots
        return int(number) in self.spans if kind == "span" else kind != "pin" or name in self.pins


def needed_for(
    roots: Sequence[int],
    calls: Sequence[Call],
    written: Sequence[set[int]],
    spans: Mapping[int, Span],
    storages: Mapping[int, int],
) -> Needed:
    """What leads to `roots`. `written` has the storages that each call fills; views share one."""
    slots, needed = set(roots), {storages[slot] for slot in roots}
    waiting, numbers, kept = list(spans.items()), [], [False] * len(calls)
    pins: set[str] = set()

    def need(more: Sequence[int]) -> None:
        slots.update(more)
        needed.update(storages[slot] for slot in more)

    for place in range(len(calls) - 1, -2, -1):
        while waiting and waiting[-1][1].end > place:
            number, span = waiting.pop()
            if any(storages[slot] in needed for slot in span.outputs):
                numbers.append(number)
                need([*span.inputs, *span.outputs])
        if place >= 0 and not needed.isdisjoint(written[place]):
            call, kept[place] = calls[place], True
            need(numbers_in([call.args, list(call.kwargs.values())]))
            slots.update(call.outputs)
            pins.update(filter(None, call.pins))
    places = [0, *itertools.accumulate(kept)]
    moved = {
        n: dataclasses.replace(spans[n], first=places[spans[n].first], end=places[spans[n].end])
        for n in reversed(numbers)
    }
    return Needed(kept, moved, slots, pins)


class NeededTensors(Mapping[str, Tensor]):
    """A view of the needed tensors, as gradients come in later. Spans have the tape's numbers."""

    def __init__(self, stored: Mapping[str, Tensor], needed: Needed) -> None:
        self._stored, self._needed, self._spans = stored, needed, list(needed.spans)

    def __getitem__(self, name: str) -> Tensor:
        if name.startswith("span/"):
            _, number, rest = name.split("/", 2)
            name = f"span/{self._spans[int(number)]}/{rest}"
        return self._stored[name]

    def __iter__(self) -> Iterator[str]:
        places = {number: place for place, number in enumerate(self._spans)}
        for name in filter(self._needed.has, self._stored):
            if name.startswith("span/"):
                _, number, rest = name.split("/", 2)
                name = f"span/{places[int(number)]}/{rest}"
            yield name

    def __len__(self) -> int:
        return sum(1 for _ in self)
