"""What was asked, less what was judged. A run is green only if this leaves nothing that was named.

Everything here is a function of plain records, so that it can be tried on any run one can think of.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from truestep.results.operators.required import Requirement, unmet
from truestep.results.operators.table import rows_of, with_findings
from truestep.results.storage.records import Gap, LiveCase, RunRecord

_MOST_EXPLAINED = 10


@dataclass(frozen=True)
class JudgedPlace:
    """A target, or with `config` one of its configurations."""

    target: str
    config: str = ""
    is_named: bool = True

    @property
    def name(self) -> str:
        return f"{self.target}:{self.config}" if self.config else self.target

    def holds(self, case: LiveCase) -> bool:
        return case.target == self.target and self.config in ("", case.config)


@dataclass(frozen=True)
class Setting:
    """A setting that the user gave, and that a run may end without having used."""

    target: str
    key: str
    why: str
    """What to say if no case that came to a verdict lists the key as `used`."""
    is_declared: bool = False
    """Whether the plugin has said that no case judges the setting."""
    is_set_aside: bool = False
    """Whether the user narrowed the run to cases that have no use for the setting."""


@dataclass(frozen=True)
class Asked:
    places: Sequence[JudgedPlace]
    workloads: Mapping[str, str] = field(default_factory=dict)
    """The workloads that the user named: each one's name in case ids, and the user's words."""
    settings: Sequence[Setting] = ()
    cases: Sequence[str] = ()
    accepted: Sequence[str] = ()
    is_narrowed: bool = False
    is_picked: bool = False
    """Whether the cases were given one by one, as a rerun command gives its case."""
    judged_before: frozenset[str] = frozenset()
    """The names that the earlier runs judged, under `--lf`."""
    is_stopped: bool = False
    benchmarks_left_out: int = 0
    operators: Sequence[Requirement] = ()
    may_skip_operators: bool = False
    """Whether the user narrowed the run so that it need not try the required operators."""


@dataclass(frozen=True)
class Balance:
    judged: frozenset[str]
    gaps: list[Gap]
    idle_acceptances: list[str]
    """Names that the user accepted, and that no gap has."""
    is_green: bool


def balance(asked: Asked, cases: Sequence[LiveCase]) -> Balance:
    entries = dict(_entries(asked, cases))
    gaps = [gap for gap in entries.values() if gap]
    met = set()
    for gap in gaps:
        names = _names(gap, asked) & {name.strip().lower() for name in asked.accepted}
        gap.accepted = bool(names)
        met |= names
    has_failed = any(case.outcome in ("failed", "error") for case in cases)
    return Balance(
        frozenset(name for name, gap in entries.items() if gap is None),
        sorted(gaps, key=lambda gap: not gap.blocks),
        [name for name in dict.fromkeys(asked.accepted) if name.strip().lower() not in met],
        not has_failed and not any(gap.blocks for gap in gaps),
    )


def merged(earlier: RunRecord, later: RunRecord) -> list[Gap]:
    """The gaps of a night's conformance pass and of its benchmarks, less what the other judged."""
    # Two steps beside a benchmark do not make up for the central checks.
    gaps = [gap for gap in earlier.gaps if gap.cause == "central" or gap.name not in later.judged]
    gaps += [gap for gap in later.gaps if gap.name not in earlier.judged]
    worst: dict[str, Gap] = {}
    for gap in sorted(gaps, key=lambda gap: (gap.set_aside, not gap.blocks)):
        worst.setdefault(gap.name, gap)
    return list(worst.values())


def _names(gap: Gap, asked: Asked) -> set[str]:
    """The names that accept a gap. A workload's own name accepts it on every target."""
    workload = gap.name.partition("/")[2] if gap.kind == "workload" else gap.name
    return {name.lower() for name in (gap.name, workload, asked.workloads.get(workload, workload))}


_Entry = tuple[str, Gap | None]
"""A name, with its gap or with None if it was judged."""


def _entries(asked: Asked, cases: Sequence[LiveCase]) -> Iterator[_Entry]:
    lost: set[str] = set()  # targets of which nothing more need be said
    for place in sorted(asked.places, key=lambda place: bool(place.config)):
        own = [case for case in cases if place.holds(case)]
        if not place.is_named and (place.target in lost or (not own and asked.is_narrowed)):
            continue
        kind = "configuration" if place.config else "target"
        gap = _gap(asked, own, Gap(place.name, kind, place.target, place.is_named))
        yield place.name, gap
        if gap is None:
            yield from _workloads(asked, place, own, cases)
        elif not place.config:
            lost.add(place.target)
    for setting in asked.settings:
        if setting.is_declared or setting.target not in lost:
            yield _setting(asked, setting, cases)
    for target in dict.fromkeys(place.target for place in asked.places):
        own = [case for case in cases if case.target == target]
        yield from _optimizer_state(target, own)
        yield from _own_backward(asked, target, own)
        if asked.operators and target not in lost:
            yield _required_operators(asked, target, own)
    by_id = {case.id: case for case in cases}
    for name in asked.cases:
        case = by_id.get(name)
        if case is None or not case.has_verdict:
            own = [case] if case else []
            yield name, _gap(asked, own, Gap(name, "case", case.target if case else ""))
    if count := asked.benchmarks_left_out:
        why = (
            f"{count} benchmarks were left out, since xdist cannot time them; "
            "run the same command with --benchmark-only and without -n"
        )
        yield "benchmarks", Gap("benchmarks", "case", named=False, cause="no_verdict", reason=why)


def _workloads(
    asked: Asked, place: JudgedPlace, own: Sequence[LiveCase], cases: Sequence[LiveCase]
) -> Iterator[_Entry]:
    chosen = sorted({case.workload for case in own}) if place.is_named else []
    for workload in asked.workloads or chosen:
        name, is_named = f"{place.name}/{workload}", bool(asked.workloads) and place.is_named
        selected = [case for case in own if case.workload == workload]
        gap = _gap(asked, selected, Gap(name, "workload", place.target, is_named))
        if gap and not selected:
            is_elsewhere = any(case.workload == workload for case in cases)
            gap.set_aside |= asked.is_picked or (asked.is_narrowed and is_elsewhere)
        is_said_of_the_target = not place.is_named and not any(
            _judged_gradients(case)
            for case in cases
            if (case.target, case.workload) == (place.target, workload)
        )
        if not is_said_of_the_target:
            yield name, gap


def _gap(asked: Asked, cases: Sequence[LiveCase], gap: Gap) -> Gap | None:
    """Fill `gap` in, unless these cases judged its subject."""
    about_gradients = [case for case in cases if "gradients" in case.central]
    central = about_gradients or [case for case in cases if case.central]
    is_judged = any(map(_judged_gradients, cases)) or (
        not about_gradients and any(case.central.get("updates") for case in cases)
    )
    has_verdict = any(case.has_verdict for case in cases)
    if central and not is_judged:
        what = "gradients" if about_gradients else "updates"
        gap.cause = "central"
        gap.reason = f"its {what} were not judged: " if has_verdict else "no case gave a verdict: "
        gap.reason += _why(central)
    elif not has_verdict:
        gap.cause = "no_verdict"
        gap.reason = f"no case gave a verdict: {_why(cases)}" if cases else _why_no_case(asked)
        gap.set_aside = not cases and gap.name in asked.judged_before
    elif not (is_judged or asked.is_narrowed) and gap.named:
        gap.cause, gap.reason = "central", f"its gradients were not judged: {_why_no_case(asked)}"
    else:
        return None
    return gap


def _judged_gradients(case: LiveCase) -> bool:
    """Whether the CPU judged the case's gradients.

    Updates stand in for them on a configuration that shows nothing else.
    """
    checks = ["gradients"] if case.shows_gradients else ["gradients", "updates"]
    return any(case.central.get(check) for check in checks)


def _why(cases: Sequence[LiveCase]) -> str:
    # Of the cases that a failed preflight stops, only one says why.
    telling = [case for case in cases if not case.quiet] or cases
    reasons = collections.Counter(map(_reason, telling))
    return reasons.most_common(1)[0][0]


def _reason(case: LiveCase) -> str:
    speed = case.throughput
    reason = case.reason or (speed and speed.invalid_because) or "the check was not reached"
    line = reason.strip().partition("\n")[0]
    return f"a known failure stopped it ({line})" if case.outcome == "known" else line


def _why_no_case(asked: Asked) -> str:
    if asked.is_stopped:
        return "the run stopped first"
    return "none of its cases was selected" if asked.is_narrowed else "no check has a case for it"


def _setting(asked: Asked, setting: Setting, cases: Sequence[LiveCase]) -> _Entry:
    name = f"{setting.target}.{setting.key}"
    gap = Gap(name, "setting", setting.target, cause="declared", reason=setting.why)
    if setting.is_declared:
        return name, gap
    users = [case for case in cases if case.target == setting.target and setting.key in case.used]
    if any(case.has_verdict for case in users):
        return name, None
    gap.cause = "unused"
    if users:
        gap.reason = f"no case that used it gave a verdict: {_why(users)}"
    else:
        gap.set_aside = setting.is_set_aside or name in asked.judged_before
    return name, gap


def _required_operators(asked: Asked, target: str, cases: Sequence[LiveCase]) -> _Entry:
    name = f"{target}.require_operators"
    lacks = unmet(asked.operators, target, with_findings(rows_of(cases), cases))
    if not lacks:
        return name, None
    is_excused = asked.may_skip_operators or name in asked.judged_before
    shown = [lack for lack in lacks if lack.was_tried or not is_excused]
    told = [str(lack) for lack in shown[:_MOST_EXPLAINED]]
    for verb in dict.fromkeys(lack.verb for lack in shown[_MOST_EXPLAINED:]):
        names = (lack.operator for lack in shown[_MOST_EXPLAINED:] if lack.verb == verb)
        told.append(f"also {verb}: {', '.join(names)}")
    why = "\n  ".join(told) or "the cases that ran did not try them all"
    return name, Gap(name, "operator", target, cause="required", reason=why, set_aside=not shown)


def _own_backward(asked: Asked, target: str, cases: Sequence[LiveCase]) -> Iterator[_Entry]:
    """The gap for a model's own backward functions that were not judged.

    The CPU runs such a function as the target does, so to agree with it proves little.
    """
    if lacking := [case for case in cases if case.backward_not_judged]:
        name = f"{target}.own_backward"
        why = "; ".join(dict.fromkeys(line for c in lacking for line in c.backward_not_judged))
        is_named = any(case.workload in asked.workloads for case in lacking)
        yield name, Gap(name, "workload", target, is_named, "opaque", why)


def _optimizer_state(target: str, cases: Sequence[LiveCase]) -> Iterator[_Entry]:
    """The gap for optimizer state that was not judged.

    To claim `optimizer_state` is to ask for it to be judged.
    """
    absent = ", ".join(sorted({slot for case in cases for slot in case.absent_slots}))
    unknown = ", ".join(sorted({slot for case in cases for slot in case.unknown_slots}))
    if not (absent or unknown):
        return
    why = f"the CPU's optimizer has nothing to hold {unknown} against"
    if absent:
        why = f"the trainer shows no {absent}" + f", only {unknown}" * bool(unknown)
        why += "; return the state under the CPU's names from Trainer.optimizer_state"
    name = f"{target}.optimizer_state"
    yield name, Gap(name, "state", target, bool(absent), "slots", why)
