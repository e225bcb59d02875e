"""Figures with their units: as people type them, and as every message and report words them."""

from __future__ import annotations

import math
import re

from truestep.errors import SetupError

NONE = "–"

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
# A letter alone is binary, as for Slurm and Docker.
_BYTES = {"b": 1, "byte": 1, "bytes": 1} | {
    f"{prefix}{ending}": base**power
    for power, prefix in enumerate("kmgtp", 1)
    for ending, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS = {
    name: length
    for length, names in (
        (0.001, "ms msec msecs millisecond milliseconds"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
        (604800, "w week weeks"),
    )
    for name in names.split()
}
_TERM = re.compile(rf"({_NUMBER})\s*([a-z]+)[\s,]*")
_CLOCK = re.compile(r"(?:(\d+)-(?=.*:.*:))?(?:(\d+):)?(\d+):([0-5]\d(?:\.\d+)?)")


def parse_size(value: str | float, option: str, unit: str = "B") -> int:
    """Bytes above zero, from `12GiB`, `12G`, `12 GB`, or a bare number of `unit`."""
    found = re.fullmatch(rf"\+?({_NUMBER})\s*([a-z]*)", str(value).strip().lower())
    count = float(found[1]) * _BYTES.get(found[2] or unit.lower(), 0) if found else 0
    if not 0 < count < math.inf:
        raise SetupError(
            f"{option} is {str(value)[:40]!r}; give a size above 0, such as 12GiB or 512M, "
            f"or a number of {'bytes' if unit == 'B' else unit}"
        )
    return math.ceil(count)


def parse_seconds(value: str | float, option: str, may_be_zero: bool = False) -> float:
    """Seconds, from `10m`, `1h30m`, `2 min`, `1:30:00` or a bare number. `inf` is no limit."""
    length = _length(str(value).strip().lower())
    if not (length > 0 or (length == 0 and may_be_zero)):
        raise SetupError(
            f"{option} is {str(value)[:40]!r}; give a time{' above 0' * (not may_be_zero)}, "
            "such as 90s, 10m or 1h30m, or a number of seconds"
        )
    return length


def parse_share(value: str | float, option: str) -> float:
    """A share above 0 and up to 1, from `2%`, `2` or `0.02`."""
    found = re.fullmatch(rf"\+?({_NUMBER})\s*(%?)", str(value).strip().lower().replace(",", "."))
    number = float(found[1]) if found else 0.0
    share = number / 100 if found and (found[2] or number >= 1) else number
    if not 0 < share <= 1:
        raise SetupError(
            f"{option} is {str(value)[:40]!r}; give a share above 0% and up to 100%, such as 2%"
        )
    return share


def _length(text: str) -> float:
    """The seconds that `text` means, or NaN."""
    if clock := _CLOCK.fullmatch(text):
        parts = map(float, clock.groups("0"))
        return sum(part * length for part, length in zip(parts, (86400, 3600, 60, 1)))
    try:
        return float(text)
    except ValueError:
        terms = _TERM.findall(text) if text and not _TERM.sub("", text) else [("0", "")]
    return sum(float(count) * _SECONDS.get(unit, math.nan) for count, unit in terms)


def figure(value: float | None) -> str:
    """`value` to three significant digits, or with all those before the point."""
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
    """A count of bytes, of memory or of disk, in MiB or GiB."""
    if count is None:
        return NONE
    return f"{figure(count / 2**30)} GiB" if count >= 2**30 else f"{figure(count / 2**20)} MiB"


def small_size(count: float) -> str:
    """As `size`, for a count that may be of a few bytes."""
    if count >= 2**20:
        return size(count)
    return f"{figure(count / 2**10)} KiB" if count >= 2**10 else f"{count:.3g} bytes"
