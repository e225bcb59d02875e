"""What changed between two results files, as before and after an upgrade."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from truestep.errors import SetupError
from truestep.pytest_glue.outcomes import OUTCOMES
from truestep.pytest_glue.results import RESULTS_FORMAT
from truestep.userfiles import read_user_file

_MOST_BYTES = 256 << 20
_TITLES = {
    "broke": "broke (passed before)",
    "dropped": "dropped (passed before, unsupported now)",
    "new_failures": "fails now, and did not pass or fail before",
    "fixed": "fixed",
    "gained": "passes now, and was not judged before",
    "missing": "not in the new run",
    "still": "still fails",
}
_MOST_LISTED = 20


def read_results(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(read_user_file(path, "results file", _MOST_BYTES))
    except json.JSONDecodeError as error:
        raise SetupError(f"{path}, line {error.lineno}: this is not JSON ({error.msg})") from None
    except (ValueError, RecursionError):
        data = None
    if isinstance(data, dict) and data.get("format", RESULTS_FORMAT) != RESULTS_FORMAT:
        raise SetupError(
            f"{path} has results format {data['format']!r}; upgrade truestep to read it"
        )
    try:
        is_sound = all(
            isinstance(t["name"], str)
            and all(isinstance(part, dict) for part in (t["versions"], t.get("options", {})))
            for t in data["targets"]
        )
        is_sound &= all(
            isinstance(c["id"], str) and c["outcome"] in OUTCOMES for c in data["cases"]
        )
    except (KeyError, TypeError):
        is_sound = False
    if not is_sound:
        raise SetupError(f"{path} is not a results file; make one with --truestep-json")
    results: dict[str, Any] = data
    return results


def _change(before: str | None, now: str | None) -> str | None:
    was_wrong = before in ("failed", "known", "error")
    if now is None:
        return "missing"
    if before == "passed":
        return {"passed": None, "unsupported": "dropped"}.get(now, "broke")
    if now == "passed":
        return "fixed" if was_wrong else "gained"
    if now in ("failed", "error"):
        return "still" if before in ("failed", "error") else "new_failures"
    return None


@dataclass
class Comparison:
    old: Mapping[str, Any]
    new: Mapping[str, Any]
    changes: dict[str, list[Mapping[str, Any]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        before, now = ({case["id"]: case for case in run["cases"]} for run in (self.old, self.new))
        self.shared = len(before.keys() & now.keys())
        for name in sorted({*before, *now}):
            change = _change(
                *(run[name]["outcome"] if name in run else None for run in (before, now))
            )
            if change:
                self.changes.setdefault(change, []).append(now.get(name) or before[name])

    @property
    def is_regression(self) -> bool:
        """A new run that stopped early, or shares no case with the old, has not shown otherwise."""
        lost = [case for case in self.changes.get("missing", ()) if case["outcome"] == "passed"]
        cut_short = bool(lost) and not (self.new.get("complete", True) and self.shared)
        return cut_short or "broke" in self.changes or "dropped" in self.changes

    def lines(self, everything: bool) -> Iterator[str]:
        yield from self._what_ran()
        for change, title in _TITLES.items():
            cases = self.changes.get(change, [])
            if not cases:
                continue
            yield f"\n{title}: {len(cases)}"
            shown = cases if everything or change in ("broke", "dropped") else cases[:_MOST_LISTED]
            for case in shown:
                yield f"  {case['id']}"
                reason = str(case.get("reason") or case["outcome"]).splitlines()
                if change in ("broke", "dropped", "new_failures"):
                    causes = [line for line in reason if line.startswith("  likely cause")]
                    yield from (f"      {line.strip()}" for line in (reason[0], *causes))
            if len(shown) < len(cases):
                yield f"  and {len(cases) - len(shown)} more (--all lists them)"
        counts = (
            f"{len(self.changes.get(name, ()))} {name}" for name in ("broke", "dropped", "fixed")
        )
        yield f"\n{', '.join(counts)}, of {self.shared} cases in both runs"

    def _what_ran(self) -> Iterator[str]:
        before, now = ({t["name"]: t for t in run["targets"]} for run in (self.old, self.new))
        for name in {**before, **now}:
            if name not in before or name not in now:
                yield f"{name}: only in the {'old' if name in before else 'new'} run"
                continue
            old, new = (
                {"backend": t.get("backend"), **t["versions"], **t.get("options", {})}
                for t in (before[name], now[name])
            )
            differ = [
                f"{key} {old.get(key, 'none')} -> {new.get(key, 'none')}"
                for key in {**old, **new}
                if old.get(key) != new.get(key)
            ]
            stand_in = "" if now[name].get("hardware") else f" [{new['backend']}]"
            yield f"{name}{stand_in}: {', '.join(differ) or 'the same versions'}"
        for key in ("level", "seed"):
            if self.old.get(key) != self.new.get(key):
                yield f"{key}: {self.old.get(key)} -> {self.new.get(key)}"
        for age, run in (("old", self.old), ("new", self.new)):
            if not run.get("complete", True):
                yield f"the {age} run stopped early"
