"""Figures and places, as every form of the report words them."""

from __future__ import annotations

import datetime
import math
from collections.abc import Mapping
from typing import Any

NONE = "–"


def count(number: int, one: str, several: str | None = None) -> str:
    return f"{number:,} {one if number == 1 else several or one + 's'}"


def figure(value: float | None) -> str:
    """Three significant digits, or all those before the point."""
    if value is None:
        return NONE
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:#.3g}".rstrip(".")


def share(value: float | None) -> str:
    if value is None:
        return NONE
    return f"{100 * value:,.0f}%" if 0.1 <= abs(value) < 1e4 else f"{100 * value:.2g}%"


def change(ratio: float) -> str:
    return f"{100 * (ratio - 1):+.1f}%".replace("-", "−")


def seconds(value: float | None) -> str:
    if value is None:
        return NONE
    return f"{figure(1000 * value)} ms" if 0 < value < 1 else f"{figure(value)} s"


def size(value: float | None) -> str:
    if value is None:
        return NONE
    return f"{figure(value / 2**30)} GiB" if value >= 2**30 else f"{figure(value / 2**20)} MiB"


def day(moment: datetime.datetime) -> str:
    return f"{moment.day} {moment:%b %Y}"


def first_line(case: Mapping[str, Any]) -> str:
    return next(iter((case.get("reason") or "").strip().splitlines()), str(case["outcome"]))


def cause(case: Mapping[str, Any]) -> str:
    lines = map(str.strip, (case.get("reason") or "").splitlines())
    return next((line for line in lines if line.startswith("likely cause")), "")


def finding(found: Mapping[str, Any]) -> str:
    rank = "" if found.get("rank") is None else f" on rank {found['rank']}"
    parts = [found.get("detail"), found.get("hint")]
    if found.get("error") is not None:
        parts.insert(0, f"off by {share(found['error'])}, limit {share(found.get('limit'))}")
    where = f"{found.get('stage')} at step {found.get('step')}{rank}, {found.get('tensor')}"
    return f"{where}: {'; '.join(map(str, filter(None, parts)))}"


def worst_first(case: Mapping[str, Any]) -> list[dict[str, Any]]:
    def order(found: Mapping[str, Any]) -> tuple[int, float]:
        error, limit = found.get("error"), found.get("limit")
        excess = error / limit if error is not None and limit else math.inf
        return found.get("step") or 0, -(math.inf if math.isnan(excess) else excess)

    return sorted(case.get("findings") or [], key=order)


def backend(target: Mapping[str, Any]) -> str:
    if not target.get("backend"):
        return "did not start"
    return "hardware" if target.get("hardware") else f"{target['backend']}, not hardware"


def ran_on(target: Mapping[str, Any]) -> str:
    if not target.get("backend"):
        return backend(target)
    machine = f" ({target['machine']})" if target.get("machine") else ""
    return f"{target.get('description') or target['backend']}{machine} [{backend(target)}]"


def versions(target: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {version}" for name, version in target["versions"].items())


def sweep(throughput: Mapping[str, Any]) -> str:
    if not (swept := throughput.get("sweep")):
        return ""
    ratios = [f"×{swept[key]:.2f} {key}" for key in ("speed", "memory") if swept.get(key)]
    return f"{swept.get('axis')} {swept.get('value')}: {', '.join(ratios)}".rstrip(": ")
