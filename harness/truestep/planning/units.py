"""Figures with their units, worded the same in every message and report."""

from __future__ import annotations

NONE = "–"


def figure(value: float | None) -> str:
    """Three significant digits, or all those before the point."""
    if value is None:
        return NONE
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:#.3g}".rstrip(".")


def percent(share: float | None) -> str:
    if share is None:
        return NONE
    return f"{100 * share:,.0f}%" if 0.1 <= abs(share) < 1e4 else f"{100 * share:.2g}%"


def seconds(value: float | None) -> str:
    if value is None:
        return NONE
    return f"{figure(1000 * value)} ms" if 0 < value < 1 else f"{figure(value)} s"


def size(count: float | None) -> str:
    """Bytes of memory or of disk."""
    if count is None:
        return NONE
    return f"{figure(count / 2**30)} GiB" if count >= 2**30 else f"{figure(count / 2**20)} MiB"
