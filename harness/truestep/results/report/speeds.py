"""The table of throughputs at the end of a run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from truestep.results import units
from truestep.results.report import words
from truestep.results.storage.records import CaseRecord, Speed

_TITLES = (
    *("benchmark", "samples/s", "tokens/s", "step", "memory"),
    *("start-up", "data", "compile", "warm-up", "against its baseline"),
)


def rows(cases: Sequence[CaseRecord]) -> list[Sequence[str]]:
    in_order = sorted(cases, key=lambda case: words.natural(case.id))
    timed = [_row(case.id, case.throughput) for case in in_order if case.throughput]
    table: list[Sequence[str]] = [_TITLES, *timed] if timed else []
    return table if any(row[-1] for row in timed) else [row[:-1] for row in table]


def remarks(cases: Sequence[CaseRecord]) -> Iterator[str]:
    speeds = [case.throughput for case in cases if case.throughput]
    yield from dict.fromkeys(f"INVALID: {s.invalid_because}" for s in speeds if not s.valid)
    if any(speed.memory_of == "host" and speed.peak_memory for speed in speeds):
        yield "* the host's memory, since the target reports no device's"


def _row(case_id: str, speed: Speed) -> list[str]:
    name = case_id.partition("[")[2].removesuffix("]").partition("-vs-")[0]
    rate = f"{units.figure(speed.samples_per_second)} ±{speed.spread or 0:.0%}"
    is_hosts = speed.peak_memory and speed.memory_of == "host"
    apart = (speed.startup_seconds, speed.data_seconds, speed.compile_seconds, speed.warmup_seconds)
    return [
        name + ("" if speed.hardware else f" [{speed.backend}]"),
        rate if speed.valid else f"{rate} INVALID",
        units.figure(speed.tokens_per_second),
        units.seconds(speed.step_seconds),
        units.size(speed.peak_memory or None) + ("*" if is_hosts else ""),
        *(units.seconds(part or None) for part in apart),
        words.sweep(speed),
    ]
