"""The record of one forward pass: what compilation produces and every call replays."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable

import torch


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands for a tensor in a recorded operation's arguments or in forward's result."""

    index: int


@dataclasses.dataclass(frozen=True)
class Block:
    """Where operations run."""

    stage: int
    ipu: int


@dataclasses.dataclass
class Node:
    """One aten operation."""

    name: str
    kernel: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: list[int]
    outputs: list[int]
    # The storages it changes in place. Views share a storage, so slots alone would not tell.
    writes: list[int]
    block: Block
    # Rises at each change of IPU and at each recomputation checkpoint.
    segment: int
    differentiable: bool
    # Its place among the random operations, which selects its share of the random stream.
    draw: int | None
    label: str
    # It has a handler, or depends on no data and so is worked out on the host.
    compiles: bool
    # The positions and keywords of the Python numbers that become constants on the device.
    numbers: list[int | str]


@dataclasses.dataclass(frozen=True)
class Value:
    """What is known about a slot without running the graph."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    storage: int


@dataclasses.dataclass
class Graph:
    """Operations over numbered slots, and the slots that hold its sources and results."""

    nodes: list[Node] = dataclasses.field(default_factory=list)
    values: list[Value] = dataclasses.field(default_factory=list)
    blocks: list[Block] = dataclasses.field(default_factory=list)
    inputs: list[int] = dataclasses.field(default_factory=list)
    parameters: dict[str, int] = dataclasses.field(default_factory=dict)
    buffers: dict[str, int] = dataclasses.field(default_factory=dict)
    constants: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)
    outputs: list[int] = dataclasses.field(default_factory=list)
    # Forward's return value, with a Slot in place of each tensor.
    result: Any = None
    loss: int | None = None

    @property
    def weights(self) -> dict[str, int]:
        """The slots of the parameters and the buffers."""
        return {**self.parameters, **self.buffers}

    def changed_in_place(self) -> set[int]:
        """Return the slots whose storage some operation writes to."""
        storages = {storage for node in self.nodes for storage in node.writes}
        return {slot for slot, value in enumerate(self.values) if value.storage in storages}

    def drop_unused_nodes(self) -> None:
        """Remove what no output, loss or in-place change needs, such as autograd's bookkeeping."""
        needed = {*self.outputs, self.loss}
        kept = []
        for node in reversed(self.nodes):
            if node.writes or needed.intersection(node.outputs):
                needed.update(node.reads)
                kept.append(node)
        self.nodes = kept[::-1]

    def segments(self) -> list[list[Node]]:
        """Split the operations into the runs that are recomputed together."""
        runs: list[list[Node]] = []
        for position, node in enumerate(self.nodes):
            starts_run = not runs or (
                node.segment != runs[-1][-1].segment and self._can_split_at(position)
            )
            if starts_run:
                runs.append([])
            runs[-1].append(node)
        return runs

    def _can_split_at(self, position: int) -> bool:
        # An activation that is overwritten later is not there to recompute from.
        before, after = self.nodes[:position], self.nodes[position:]
        made = {slot for node in before for slot in node.outputs if slot not in node.reads}
        carried = made.intersection(slot for node in after for slot in node.reads)
        overwritten = {storage for node in after for storage in node.writes}
        return all(self.values[slot].storage not in overwritten for slot in carried)
