"""Failures grouped by their cause, with the settings that set them apart from passing cases."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from truestep.findings import STAGES
from truestep.findings.causes import CAUSES
from truestep.findings.recurrence import how_often
from truestep.results.report import words
from truestep.results.storage.records import CaseRecord, LiveCase, first_explained
from truestep.spec import RunSpec

_LEAST_FOLDED = 3
_MOST_SETTINGS = 3
_MOST_ALTERNATIVES = 2
_MOST_FAULTS = 3
_NAMES_A_PLACE = re.compile(r"{(function|module|owner|tensor|layer)}")
_NUMBER = re.compile(r"(?<![\w.])\d[\d.e+-]*")
_CODE = re.compile(r"(?:status|code|errno|error)\W{1,3}(\d+)", re.IGNORECASE)
_QUOTE_A_CALL = ("wrong_kernel", "intermittent")
_WORDING = {"accumulation": "accumulation above 1", "groups": "parameter groups"}


def settings_of(specs: Sequence[RunSpec]) -> list[str]:
    """What a case has switched on, the likelier culprits first."""
    settings = []
    for spec in specs:
        settings += [f"{name} {value}" for name, value in spec.variants]
        settings += [_WORDING.get(need, need.replace("_", " ")) for need in spec.needs()]
        settings += ["several replicas"] * (spec.replicas > 1)
        settings += ["16 bits"] * (spec.precision != "fp32")
        settings += [spec.precision, spec.optimizer, f"workload {spec.workload}"]
    return list(dict.fromkeys(settings))


def _check(record: LiveCase) -> str:
    return record.id.partition("[")[0]


def title_of(record: CaseRecord) -> str:
    unexplained = f"{STAGES[record.stage]}, cause unknown" if record.stage in STAGES else ""
    return words.cause(record) or unexplained or words.first_line(record)


def cause_of(record: CaseRecord) -> tuple[str, str]:
    """What the cases of one cause share. Two wrong kernels, functions or modules are two causes."""
    title = title_of(record)
    if record.cause == "wrong_kernel":
        # A case's findings include those that a known failure excused.
        own = first_explained(f for f in record.findings if f.hint == record.likely_cause)
        return record.cause, own.operator if own and own.operator else title
    if record.cause:
        return record.cause, title if _NAMES_A_PLACE.search(CAUSES.get(record.cause, "")) else ""
    # Without an id, texts that differ only in their numbers count as one: ×3 here, ×5 there.
    rest = _rest_of_error(record) if record.outcome == "error" else ""
    return _NUMBER.sub("", title), rest


def _rest_of_error(record: CaseRecord) -> str:
    """What tells errors with one first line apart: a code, or the lines that it leads up to."""
    first = words.first_line(record).strip()
    if first.endswith(":") or " was killed by " in first:
        return _NUMBER.sub("", record.reason.partition("\nthe end of ")[0])
    return " ".join(_CODE.findall(first))


@dataclass(frozen=True)
class Group:
    cases: Sequence[LiveCase]
    passing: Sequence[LiveCase]
    """The passing cases of the same target and checks: another check may be blind to the fault."""
    is_target_erratic: bool = False
    """Whether some failure of this target did not repeat."""

    def lines(self) -> Iterator[str]:
        first, checks = self.cases[0], collections.Counter(map(_check, self.cases))
        verb = "failed" if first.outcome == "failed" else "ended in an error"
        title = min(map(title_of, self.cases), key=len) if first.cause == "intermittent" else ""
        count = words.count(len(self.cases), "case")
        yield f"{count} {verb} on {first.target}; {title or title_of(first)}"
        yield f"  {self.condition()}"
        others = [case for case in self.cases if title_of(case) != title_of(first)]
        if others and first.cause not in _QUOTE_A_CALL:
            yield f"  {len(others)} of them with other figures, as in {others[0].id}"
        yield f"  in {', '.join(f'{check} ({count})' for check, count in checks.most_common())}"
        yield f"  first: {first.id}"

    def is_set_apart(self) -> bool:
        configs = {case.config for case in self.cases}
        shared = set.intersection(*(set(case.settings) for case in self.cases))
        return not any(c.config in configs and shared <= set(c.settings) for c in self.passing)

    def by_chance(self) -> str:
        """Why no setting is blamed, if it may be chance that decided which cases failed."""
        seen = [case.recurrence for case in self.cases if case.recurrence]
        if self.cases[0].cause == "intermittent":
            found = (finding for case in self.cases for finding in case.findings)
            named = dict.fromkeys(f.operator for f in found if f.cause == "intermittent")
            operators = ", ".join(filter(None, named))
            caught = f"; a wrong call of {operators} was caught" if operators else ""
            return f"no setting is blamed: {how_often(seen)}{caught}"
        if self.is_target_erratic and sum(bool(own.repeats) for own in seen) < len(self.cases):
            return "no setting is blamed: some were not run again, and other failures do not repeat"
        return ""

    def condition(self) -> str:
        if chance := self.by_chance():
            return chance
        if not self.passing:
            return "no case of these checks passed"
        configs = list(dict.fromkeys(case.config for case in self.cases))
        place = " or ".join(configs)
        shared = [s for s in self.cases[0].settings if all(s in c.settings for c in self.cases)]
        others = [{*c.settings, *[place] * (c.config in configs)} for c in self.passing]

        def left(settings: Sequence[str]) -> int:
            return sum(other.issuperset(settings) for other in others)

        def worded(settings: Sequence[str]) -> str:
            rest = " and ".join(setting for setting in settings if setting != place)
            return " ".join(filter(None, (place * (place in settings), rest and f"with {rest}")))

        sizes = range(1, _MOST_SETTINGS + 1)
        choices = [c for size in sizes for c in itertools.combinations([place, *shared], size)]
        best = min(choices, key=left)  # the first of equals, and so the shortest
        if left(best) == len(others):
            return f"no setting sets them apart from the {len(others)} that passed"
        if left(best):
            return f"only {worded(best)}, though {left(best)} such passed"
        alike = [c for c in choices if c != best and len(c) == len(best) and not left(c)]
        also = "; ".join(map(worded, alike[:_MOST_ALTERNATIVES]))
        return f"only {worded(best)}" + (f" (fits as well: {also})" if also else "")


def groups(records: Sequence[LiveCase]) -> list[Group]:
    """Each cause that two or more cases share, the commonest first."""
    found: dict[tuple[str, ...], list[LiveCase]] = collections.defaultdict(list)
    for record in records:
        if record.outcome in ("failed", "error") and not record.quiet:
            found[(record.target, record.outcome, *cause_of(record))].append(record)
    made = []
    for (target, *_), cases in found.items():
        checks = set(map(_check, cases))
        peers = [r for r in records if r.target == target and _check(r) in checks]
        passing = [record for record in peers if record.outcome == "passed"]
        is_erratic = any(r.target == target and r.cause == "intermittent" for r in records)
        parts = (
            [cases] if Group(cases, passing, is_erratic).by_chance() else _faults(cases, passing)
        )
        made += [Group(part, passing, is_erratic) for part in parts if cases[1:]]
    return sorted(made, key=lambda group: -len(group.cases))


def _faults(cases: list[LiveCase], passing: Sequence[LiveCase]) -> list[list[LiveCase]]:
    """Cases that no one condition sets apart, split so that each part has a condition of its own.

    Enough settings would set any case apart, so a split must explain all cases with a few parts.
    """
    if not passing or Group(cases, passing).is_set_apart():
        return [cases]
    parts: list[list[LiveCase]] = []
    left = cases
    while left and len(parts) < _MOST_FAULTS:
        if not (part := _most_set_apart(left, passing)):
            break
        # One fault may show in several configurations.
        if same := next((p for p in parts if Group(p + part, passing).is_set_apart()), None):
            same += part
        else:
            parts.append(part)
        taken = {case.id for case in part}
        left = [case for case in left if case.id not in taken]
    is_telling = not left and sum(len(part) < 2 for part in parts) <= (len(parts) == 2 < len(cases))
    return parts if is_telling else [cases]


def _most_set_apart(cases: Sequence[LiveCase], passing: Sequence[LiveCase]) -> list[LiveCase]:
    """The most cases that share a few settings, or a configuration too, which no passer has."""
    holders: dict[str, int] = collections.defaultdict(int)  # a bit for each case
    for number, case in enumerate((*cases, *passing)):
        for setting in (case.config, *case.settings):
            holders[setting] |= 1 << number
    sets = {bits for bits in holders.values() if bits % (1 << len(cases))}
    found = sets
    for _ in range(_MOST_SETTINGS - 1):
        found = found | {both for one in found for other in sets if (both := one & other)}
    best = max(
        (bits for bits in sorted(found) if not bits >> len(cases)), key=int.bit_count, default=0
    )
    return [case for number, case in enumerate(cases) if best >> number & 1]


def repeats(found: Sequence[Group]) -> set[str]:
    """The cases that the first of their group stands for."""
    return {c.id for g in found if len(g.cases) >= _LEAST_FOLDED for c in g.cases[1:]}
