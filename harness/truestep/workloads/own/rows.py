"""The first rows of the user's batches, from which batches of any size are drawn."""

from __future__ import annotations

import collections
from typing import Any, Dict, Iterator, Mapping

import torch
from torch import Tensor

from truestep.errors import SetupError

_MOST_ROWS, _MOST_BYTES = 512, 256 << 20
_Named = Dict[str, Tensor]


class OwnRows:
    def __init__(self, title: str, batches: Any) -> None:
        self.kind, self.count, self.has_more = "", 0, False
        by_shape: dict[object, list[_Named]] = collections.defaultdict(list)
        size = 0
        for batch in [batches] if isinstance(batches, (Mapping, Tensor)) else batches:
            if self.count >= _MOST_ROWS or size >= _MOST_BYTES:
                self.has_more = True
                break
            named = self._named(title, batch)
            by_shape[frozenset((n, t.shape[1:], t.dtype) for n, t in named.items())].append(named)
            self.count += _count(named)
            size += _bytes(named)
        if self.count < 2:
            raise SetupError(f"the batches of {title} hold {self.count} rows; give at least 2")
        joined = [
            {name: torch.cat([batch[name].detach().cpu() for batch in alike]) for name in alike[0]}
            for alike in by_shape.values()
        ]
        self.groups = _telling_first(joined)
        """Rows of one shape, which alone can share a batch."""

    def _named(self, title: str, batch: Any) -> _Named:
        if isinstance(batch, Mapping):
            self.kind, named = "mapping", dict(batch)
        else:
            self.kind = "sequence" if isinstance(batch, (tuple, list)) else "tensor"
            items = batch if self.kind == "sequence" else [batch]
            named = {f"input{number}": item for number, item in enumerate(items)}
        rows = {n: len(t) if isinstance(t, Tensor) and t.ndim else None for n, t in named.items()}
        if not all(rows.values()) or len(set(rows.values())) != 1:
            raise SetupError(
                f"a batch of {title} must be a dict or tuple of tensors with the same number of "
                f"rows along dimension 0, but the rows are {rows}"
            )
        return named

    def draw(self, count: int, index: int, generator: torch.Generator) -> _Named:
        """Each index has the next shape."""
        group = self.groups[index % len(self.groups)]
        held = _count(group)
        order = torch.randperm(held, generator=generator).repeat(-(-count // held))[:count]
        if len(self.groups) > 1 and held < count:
            # Few rows, repeated in turn, would make every micro-batch the same.
            order[held:] = torch.randint(held, (count - held,), generator=generator)
        return {name: tensor[order] for name, tensor in group.items()}

    def as_given(self, inputs: Mapping[str, Tensor]) -> Any:
        """A micro-batch in the form of the user's batches, without what a stack has added to it."""
        names = dict.fromkeys(name for group in self.groups for name in group)
        batch = {name: inputs[name] for name in names if name in inputs}
        if self.kind == "mapping":
            return batch
        return tuple(batch.values()) if self.kind == "sequence" else batch["input0"]

    def remarks(self) -> Iterator[str]:
        if self.has_more:
            yield f"only the first {self.count} rows of its batches are drawn from"
        if len(self.groups) > 1:
            yield (
                f"its batches have {len(self.groups)} shapes. Each step takes the next, and "
                "test_gradients in fp32 with SGD goes through them all. Timings, and the other "
                "cases of a target whose builds are slow, get only the commonest: "
                f"{_count(self.groups[0])} of {self.count} rows"
            )


def _count(named: _Named) -> int:
    return len(next(iter(named.values())))


def _bytes(named: _Named) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in named.values())


def _telling_first(groups: list[_Named]) -> list[_Named]:
    """The commonest shape, the largest and the smallest, so that even a short run has those."""
    commonest, *rest = sorted(groups, key=_count, reverse=True)
    by_size = sorted(rest, key=lambda group: _bytes(group) / _count(group))
    return [commonest, *by_size[-1:], *by_size[:-1]]
