"""Cases, findings and places, as every form of the report words them."""

from __future__ import annotations

import datetime
import re

from truestep.findings import STAGES, Finding
from truestep.findings.phrases import count as count
from truestep.findings.phrases import listed as listed
from truestep.results.storage.records import CaseRecord, Speed, TargetRecord
from truestep.results.units import percent

# Control characters, marks that reorder or break a line, and what UTF-8 or XML cannot hold.
_UNSEEN = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069"
    r"\ud800-\udfff\ufffe\uffff]"
)


def visible(text: str) -> str:
    """`text` with all that a terminal or a browser would obey escaped, but for its line breaks."""
    return _UNSEEN.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return visible(text).replace("\n", "\\n")


def natural(text: str) -> list[tuple[int, str]]:
    """A key that sorts the numbers in names by their size: batch9 before batch10."""
    parts = re.split(r"([0-9]+)", text)
    return [(len(part.lstrip("0")) * (index % 2), part) for index, part in enumerate(parts)]


def change(ratio: float) -> str:
    return f"{100 * (ratio - 1):+.1f}%".replace("-", "−")


def day(moment: datetime.datetime) -> str:
    return f"{moment.day} {moment:%b %Y}"


def first_line(case: CaseRecord) -> str:
    return next(iter(case.reason.strip().splitlines()), case.outcome)


def cause(case: CaseRecord) -> str:
    lines = case.likely_cause.strip().splitlines()
    return f"likely cause: {lines[0]}" if lines else ""


def why_invalid(case: CaseRecord) -> str:
    because = case.throughput.invalid_because if case.throughput else None
    return next(iter((because or "").strip().splitlines()), first_line(case))


def finding(found: Finding) -> str:
    rank = "" if found.rank is None else f" on rank {found.rank}"
    parts = [found.detail, found.hint]
    if found.error is not None:
        parts.insert(0, f"off by {percent(found.error)}, limit {percent(found.limit)}")
    where = f"{found.stage} at step {found.step}{rank}, {found.tensor}"
    return f"{where}: {'; '.join(filter(None, parts))}"


def difference(found: Finding) -> str:
    """What is wrong, without the step, the rank and the cause."""
    parts = [f"{found.tensor} {found.detail}".strip() or STAGES.get(found.stage, found.stage)]
    if found.error is not None:
        parts.append(f"off by {percent(found.error)}")
        parts += [f"limit {percent(found.limit)}"] * bool(found.limit)
    return ", ".join(parts)


def backend(target: TargetRecord) -> str:
    if not target.backend:
        return "did not start"
    return "hardware" if target.hardware else f"{target.backend}, not hardware"


def ran_on(target: TargetRecord) -> str:
    if not target.backend:
        return backend(target)
    machine = f" ({target.machine})" if target.machine else ""
    return f"{target.description or target.backend}{machine} [{backend(target)}]"


def versions(target: TargetRecord) -> str:
    return ", ".join(f"{name} {version}" for name, version in target.versions.items())


def sweep(speed: Speed) -> str:
    if not (swept := speed.sweep):
        return ""
    ratios = {"speed": swept.get("speed"), "memory": swept.get("memory")}
    worded = ", ".join(f"{name} ×{ratio:.2f}" for name, ratio in ratios.items() if ratio)
    return f"{swept.get('axis')} {swept.get('value')}: {worded}".rstrip(": ")
