"""Which IPUs a graph needs, whether its layout is legal, and who holds the IPUs."""

from __future__ import annotations

import collections
import gc
import os
import weakref

from ._graph import Block, Graph
from ._options import Settings
from ._types import Error

MOST_IPUS = 64
IPU_BYTES = 1472 * 638_976  # tiles, and the bytes on each

_holders: weakref.WeakKeyDictionary[object, range] = weakref.WeakKeyDictionary()


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """Always false: an emulator must not pass for hardware."""
    return False


def _system_ipus() -> int:
    given = os.environ.get("TRUESTEP_EMULATED_IPUS", str(MOST_IPUS))
    if not (given.isdecimal() and 1 <= int(given) <= MOST_IPUS):
        raise Error(f"TRUESTEP_EMULATED_IPUS is {given!r}: give a count from 1 to {MOST_IPUS}")
    return int(given)


def acquire_ipus(holder: object, count: int) -> None:
    """Reserve an aligned group of IPUs until ``holder`` releases it or is garbage collected."""
    if not count:
        return
    groups = [range(end - count, end) for end in range(count, _system_ipus() + 1, count)]
    for _ in range(2):
        taken = {ipu for group in list(_holders.values()) for ipu in group}
        for group in groups:
            if taken.isdisjoint(group):
                _holders[holder] = group
                return
        gc.collect()  # So that the answer does not depend on when the collector last ran.
    absent = "" if groups else f"\nNo device found on the system with {count} IPUs"
    raise Error(f"Failed to acquire {count} IPU(s){absent}")


def release_ipus(holder: object) -> None:
    """Return the IPUs that ``holder`` has reserved, if any."""
    _holders.pop(holder, None)


def is_pipeline(graph: Graph, settings: Settings) -> bool:
    """Say whether the graph runs as a pipeline over more than one IPU."""
    return settings.pipelined and len({node.block.ipu for node in graph.nodes}) > 1


def ipus_needed(graph: Graph, settings: Settings) -> int:
    """Return how many IPUs the executable holds while attached."""
    per_replica = 1 + max((block.ipu for block in graph.blocks), default=0)
    count = per_replica * settings.replication_factor
    if settings.use_ipu_model:
        return 0
    rounded = 1 << (count - 1).bit_length()
    needs = f"{per_replica} IPUs x {settings.replication_factor} replicas is {count} IPUs"
    if rounded > MOST_IPUS:
        raise Error(f"{needs}, but at most {MOST_IPUS} can be used")
    if rounded != count and not settings.auto_round_num_ipus:
        raise Error(f"{needs}, not a power of two: use autoRoundNumIPUs() to reserve {rounded}")
    return rounded


def check_layout(graph: Graph, settings: Settings, training: bool) -> None:
    """Refuse a layout that PopTorch cannot compile."""
    _check_shared_weights(graph)
    if settings.pipelined:
        _check_pipeline(graph, settings, training)
    if settings.replication_factor > 1 and settings.broadcast_buffers:
        changed = graph.changed_in_place()
        for name, slot in graph.weights.items():
            if slot in changed:
                raise Error(
                    f"Forward changes {name}, and replicas cannot keep it in step: "
                    "use broadcastBuffers(False) to let them drift apart"
                )


def check_memory(graph: Graph, held: dict[str, int]) -> None:
    """Refuse weights and state that overfill an IPU. Code and activations are not counted."""
    homes = {slot: node.block.ipu for node in graph.nodes for slot in node.reads}
    used: collections.Counter[int] = collections.Counter()
    for name, slot in graph.weights.items():
        if slot in homes:
            used[homes[slot]] += held[name]
    for ipu, size in used.items():
        if size > IPU_BYTES:
            raise Error(f"Out of memory: IPU {ipu} has {IPU_BYTES} bytes, and needs {size}")


def _check_shared_weights(graph: Graph) -> None:
    names = {slot: name for name, slot in graph.parameters.items()}
    homes: dict[int, int] = {}
    for node in graph.nodes:
        for slot in names.keys() & node.reads:
            if homes.setdefault(slot, node.block.ipu) != node.block.ipu:
                raise Error(
                    f"{names[slot]} is used on IPU {homes[slot]} and IPU {node.block.ipu}: "
                    "layers that share a weight must be on one IPU"
                )


def _check_pipeline(graph: Graph, settings: Settings, training: bool) -> None:
    stages = 1
    previous = Block(stage=0, ipu=0)
    for block in graph.blocks:
        if block.ipu != previous.ipu:
            stages += 1
            if block.stage <= previous.stage:
                raise Error(
                    f"The pipeline returns from stage {previous.stage} to stage {block.stage}: "
                    "use AutoStage.AutoIncrement and give each block its own user_id"
                )
        previous = block
    if training and settings.gradient_accumulation < 2 * stages - 1:
        raise Error(
            f"Training a pipeline of {stages} stages needs gradientAccumulation of at least "
            f"{2 * stages - 1}, not {settings.gradient_accumulation}"
        )
    if not training and settings.device_iterations < stages:
        raise Error(
            f"Inference on a pipeline of {stages} stages needs deviceIterations of at least "
            f"{stages}, not {settings.device_iterations}"
        )
