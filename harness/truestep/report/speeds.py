"""The table of throughputs at the end of a run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_TITLES = (
    *("benchmark", "samples/s", "tokens/s", "step", "memory"),
    *("start-up", "data", "compile", "warm-up", "against its baseline"),
)


def rows(records: Sequence[Mapping[str, Any]]) -> list[Sequence[str]]:
    timed = [record for record in records if record.get("throughput")]
    table = [_TITLES, *map(_row, timed)] if timed else []
    has_sweep = any(record["throughput"]["sweep"] for record in timed)
    return table if has_sweep else [row[:-1] for row in table]


def remarks(records: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    figures = [record["throughput"] for record in records if record.get("throughput")]
    yield from dict.fromkeys(f"INVALID: {f['invalid_because']}" for f in figures if not f["valid"])
    if any(figure["memory_of"] == "host" and figure["peak_memory"] for figure in figures):
        yield "* the host's memory, since the target reports no device's"


def _row(record: Mapping[str, Any]) -> list[str]:
    figure, name = record["throughput"], record["id"].partition("[")[2].removesuffix("]")
    rate = f"{_count(figure['samples_per_second'])} ±{figure['spread']:.0%}"
    memory, sweep, against = figure["peak_memory"], figure["sweep"], ""
    if sweep:
        against = f"{sweep['axis']} {sweep['value']}: speed ×{sweep['speed']:.2f}"
        against += f", memory ×{sweep['memory']:.2f}" if sweep["memory"] else ""
    backend = record["backend"]
    return [
        name.partition("-vs-")[0] + ("" if backend["hardware"] else f" [{backend['name']}]"),
        rate if figure["valid"] else f"{rate} INVALID",
        _count(figure["tokens_per_second"]),
        _duration(figure["step_seconds"]),
        f"{memory / 1e6:,.0f} MB{'*' if figure['memory_of'] == 'host' else ''}" if memory else "-",
        *(
            _duration(figure[f"{part}_seconds"])
            for part in ("startup", "data", "compile", "warmup")
        ),
        against,
    ]


def _count(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _duration(seconds: float) -> str:
    if not seconds:
        return "-"
    milliseconds = 1000 * seconds
    return f"{seconds:.1f} s" if seconds >= 1 else f"{milliseconds:.{int(milliseconds < 100)}f} ms"
