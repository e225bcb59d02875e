"""The check that a device's memory does not grow from step to step."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

from truestep.errors import Unsupported
from truestep.findings import Finding, Verdict
from truestep.findings.causes import cause
from truestep.findings.operators import Tried
from truestep.findings.phrases import count
from truestep.protocol.requests import Leak, MemoryUse, ReadMemory
from truestep.results.units import small_size
from truestep.runs.judging.device import Device
from truestep.spec import RunSpec

__tracebackhide__ = True

_FIRST_LOOK = (4, 12)
"""The steps after which memory is read. By the first, optimizer state and workspaces are made."""
_LONG_LOOK = (32, 64, 96, 128)
"""A cache fills at first as a leak does, and only a longer run tells them apart."""


def assert_memory_is_steady(device: Device, spec: RunSpec) -> None:
    """The device's memory stops growing as `spec` trains. Trips to the host are noted."""
    ranks = device.ask(spec, ReadMemory(_in_pairs(_FIRST_LOOK), counts_trips=True))
    _note_trips(device, spec, ranks[0])
    if not all(rank.in_use for rank in ranks):
        raise Unsupported("it does not show the device's memory (Trainer.memory_in_use)")
    verdict = Verdict(judged=len(ranks))
    if any(_rises(rank)[0] > 0 for rank in ranks):
        try:
            device.require_operators()
            sees_calls = True
        except Unsupported:
            sees_calls = False
        ranks = device.ask(spec, ReadMemory(_in_pairs(_LONG_LOOK), finds_leaks=sees_calls))
        for number, rank in enumerate(ranks):
            rises = _rises(rank)
            # What fills up grows less and less.
            if min(rises) > 0 and 2 * rises[-1] >= rises[0] and not verdict.findings:
                each = sum(rises) / (_LONG_LOOK[-1] - _LONG_LOOK[0])
                found = _findings(each, rank.leaks, sees_calls)
                place = number if ranks[1:] else None
                verdict.findings = [dataclasses.replace(one, rank=place) for one in found]
                verdict.tried = [
                    Tried(leak.operator, leak.dtype, "wrong", calls=leak.calls)
                    for leak in rank.leaks
                ]
    device.report("", spec, verdict)


def _in_pairs(steps: Sequence[int]) -> tuple[int, ...]:
    """Two readings for each, of which the lower counts: a stack may free a step's tensors late."""
    return tuple(step - earlier for step in steps for earlier in (1, 0))


def _rises(rank: MemoryUse) -> list[int]:
    floors = map(min, rank.in_use[::2], rank.in_use[1::2])
    return [after - before for before, after in itertools.pairwise(floors)]


def _findings(each: float, leaks: Sequence[Leak], sees_calls: bool) -> list[Finding]:
    size, findings = small_size(each), []
    for leak in leaks:
        finding = Finding.of(
            "keeps_memory",
            ("memory", 0, leak.operator),
            kept=small_size(leak.bytes_kept),
            size=size,
            calls=count(leak.calls, "call"),
            arguments=leak.arguments,
        ).because(cause("kernel_leaks", operator=leak.operator))
        findings.append(dataclasses.replace(finding, operator=leak.operator))
    # Else a known leak of one operator would cover for any other growth.
    if sum(leak.bytes_kept for leak in leaks) < each / 2:
        whole = Finding.of("grows", ("memory", 0, "memory in use"), size=size, steps=_LONG_LOOK[-1])
        findings.append(whole.because(cause("step_leaks") if sees_calls and not leaks else None))
    return findings


def _note_trips(device: Device, spec: RunSpec, rank: MemoryUse) -> None:
    if rank.trips:
        most_first = sorted(rank.trips.items(), key=lambda pair: (-pair[1], pair[0]))
        listed = ", ".join(f"{name} ({count(calls, 'call')})" for name, calls in most_first)
        device.notes.append(f"trips to the host in a step of {spec.workload}: {listed}")
    elif rank.trips is None and rank.in_use and device.backend.name != "cpu":
        device.notes.append(f"{device.backend.name} does not show its trips to the host")
