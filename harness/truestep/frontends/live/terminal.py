"""What truestep adds to pytest's output."""

from __future__ import annotations

import collections
import re
import shlex
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from truestep.features import NOT_OFFERED
from truestep.frontends.live.account import Account
from truestep.results.operators.forms import aligned
from truestep.results.operators.table import STATES, tables_of
from truestep.results.report import speeds, words
from truestep.results.storage.records import OUTCOMES, Gap, RunRecord
from truestep.runs.judging.damage import TRIALS
from truestep.runs.planning.scope import Case
from truestep.runs.planning.selection import Selection
from truestep.runs.planning.settings import Settings
from truestep.runs.running.run import Run
from truestep.target import Backend

_MOST_NAMES = 4
"""How many operators to name on a line, and how many reasons, unless the run is verbose."""


def header(run: Run) -> list[str]:
    settings = run.settings
    scopes = ", ".join(scope.name for scope in run.scopes)
    lines = [f"truestep: {scopes}; level {settings.level}, seed {settings.seed}"]
    for selection in run.selections:
        if selection.options:
            options = ", ".join(f"{key}={value}" for key, value in selection.options.items())
            lines.append(f"truestep: options of {selection.name}: {options}")
        if pool := selection.pool:
            lines.append(f"truestep: {selection.name} leases {pool.kind} {', '.join(pool.ids)}")
        if settings.ranks_rule != "given" and (line := _ranks(selection, settings)):
            lines.append(f"truestep: {line}")
    return lines + [f"truestep: {line}" for line in (*run.remarks, *run.registry.refused)]


def _ranks(selection: Selection, settings: Settings) -> str:
    """A line on the target's number of ranks, where the user could expect another."""
    name, count = selection.name, len(selection.pool.ids) if selection.pool else 0
    if not any(config.replicated or config.distributed for config in selection.configs):
        return ""
    if settings.ranks_rule == "all":
        return (
            "" if count else f"{name} has no devices to count, so it takes {settings.ranks} ranks"
        )
    if count > settings.ranks:
        return f"{name} takes {settings.ranks} ranks; --target-ranks all uses its {count} devices"
    return f"{name} has one device, so it takes 1 rank" * (count == 1 and settings.nodes == 1)


def banner(target: str, backend: Backend) -> str:
    return f"truestep: {target} {runs_on(backend)}"


def runs_on(backend: Backend) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in backend.versions.items())
    return f"runs on {backend.description} ({versions})"


def last_lines(account: Account, is_verbose: bool = False) -> Iterator[str]:
    """What was not judged and why, and then what each target ran on."""
    if account.balance is None:
        return
    results = account.of_targets(complete=True)
    blocking = [gap for gap in results.gaps if gap.blocks]
    lines = results.remarks() if is_verbose else _short_remarks(results)
    lines += [
        f"--truestep-accept-gap {name} matches no gap of this run"
        for name in account.balance.idle_acceptances
        if not _accepts_a_link(account, name)
    ]
    for gap in blocking:
        lines += gap.line().split("\n") if gap.cause == "required" else [gap.line()]
    # No option makes up for an error, so none is offered beside one.
    broken = {record.target for record in account.records if record.outcome == "error"}
    if flags := [f"--truestep-accept-gap={g.name}" for g in blocking if g.target not in broken]:
        lines.append(
            f"to be green without {'it' if len(flags) == 1 else 'them'}: {shlex.join(flags)}"
        )
    if last := "; ".join(_places(account, blocking)):
        lines.append(last)
    yield from (f"truestep: {words.one_line(line)}" for line in lines)


def _short_remarks(results: RunRecord) -> list[str]:
    """The run's remarks in short.

    Models that a target cannot run share a line, since the summary has said why.
    """
    outcomes: dict[str, set[str]] = collections.defaultdict(set)
    for case in results.cases:
        for place in (case.target, f"{case.target}:{case.config}"):
            outcomes[f"{place}/{case.workload}"].add(case.outcome)
    unchosen = (gap for gap in results.gaps if not (gap.named or gap.accepted or gap.set_aside))
    names = [gap.name for gap in unchosen if outcomes[gap.name] == {"unsupported"}]
    lines = [f"left out as unsupported: {', '.join(names)}"] * bool(names)
    rest = replace(results, gaps=[gap for gap in results.gaps if gap.name not in names])
    return lines + [line.removeprefix("left out: benchmarks: ") for line in rest.remarks()]


def _places(account: Account, blocking: Sequence[Gap]) -> Iterator[str]:
    for name in (selection.name for selection in account.run.selections):
        backend = account.backends.get(name)
        if not any(record.has_verdict for record in account.of(name)):
            yield f"nothing was judged for {name}" + (
                f" on {backend.description}" if backend else ""
            )
            blocking = [gap for gap in blocking if gap.target != name]
        elif backend:
            yield f"{name} ran on {backend.description}"
        yield from (
            f"in {name}:{configs}, {text}" for configs, text in account.caveats(name).items()
        )
    for verb, is_required in (("met", True), ("judged", False)):
        if names := [gap.name for gap in blocking if (gap.cause == "required") == is_required]:
            yield f"NOT GREEN, since this was not {verb}: {', '.join(names)}"


def summary(
    account: Account, all_suites: bool, is_verbose: bool = False, had_header: bool = False
) -> Iterator[str]:
    """The summary's paragraphs, with an empty line between them, less what the header said."""
    paragraphs = (
        [*aligned(speeds.rows(account.records)), *speeds.remarks(account.records)],
        list(_table(account)),
        list(_damage(account)),
        list(_operators(account, is_verbose)),
        list(_reasons(account, "known", "known failures")),
        list(_reasons(account, "unsupported", "unsupported")),
        [*([] if had_header else account.run.remarks), *_notes(account, all_suites, is_verbose)],
    )
    for number, paragraph in enumerate(filter(None, paragraphs)):
        yield from ["", *paragraph] if number else paragraph


def _accepts_a_link(account: Account, name: str) -> bool:
    link = re.sub(r"^watch::|\[.*", "", name.strip().lower())
    gaps = (gap for script in account.watched for gap in script.gaps)
    return any(gap.accepted and gap.name.startswith(f"watch::{link}[") for gap in gaps)


def scripts(account: Account) -> Iterator[str]:
    """What a test that passed would hide of the script that it watched."""
    for case in (case for script in account.watched for case in script.cases):
        if case.outcome == "known" or (case.warnings and case.outcome != "failed"):
            yield f"{case.id}: {words.first_line(case)}"
    yield from (gap.line() for script in account.watched for gap in script.gaps)


def _reasons(account: Account, outcome: str, title: str) -> Iterator[str]:
    for target in (selection.name for selection in account.run.selections):
        reasons: dict[str, list[str]] = collections.defaultdict(list)
        for record in account.of(target):
            if record.outcome == outcome:
                reasons[record.reason].append(record.config)
        if reasons:
            yield f"{title} on {target}"
        # What the same configurations lack goes on one line.
        rows: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
        for reason, configs in reasons.items():
            opening = NOT_OFFERED if reason.startswith(NOT_OFFERED) else reason
            ending = reason.removeprefix(opening)
            rows[", ".join(dict.fromkeys(configs)), opening] += [ending] * len(configs)
        for (names, opening), endings in rows.items():
            yield f"  {len(endings):>3} in {names}: {opening}{', '.join(dict.fromkeys(endings))}"


def _notes(account: Account, all_suites: bool, is_verbose: bool) -> Iterator[str]:
    yield from account.stale_known_failures(all_suites)
    for selection in account.run.selections:
        name = selection.name
        in_last_line = {f"in {config}, {text}" for config, text in account.caveats(name).items()}
        yield from (f"{name}: {note}" for note in account.notes(name) if note not in in_last_line)
        exact = [r.bit_exact for r in account.of(name) if r.bit_exact is not None]
        if exact and is_verbose:  # one that had to be bit-exact and was not has failed its case
            yield f"{name}: {sum(exact)} of {len(exact)} comparisons with itself were bit-exact"
        if selection.target.compiles:
            yield f"{name}: {account.builds(name)} builds"


def _table(account: Account) -> Iterator[str]:
    targets = [s.name for s in account.run.selections if account.of(s.name)]
    titles = []
    for target in targets:
        backend = account.backends.get(target)
        stand_in = backend and not backend.hardware
        titles.append(f"{target} [{backend.name}]" if backend and stand_in else target)
    rows = [["suite", *titles]]
    for suite in sorted({record.suite for record in account.records}):
        cells = []
        for target in targets:
            outcomes = [r.outcome for r in account.of(target) if r.suite == suite]
            cells.append(", ".join(f"{outcomes.count(o)} {o}" for o in OUTCOMES if o in outcomes))
        rows.append([suite, *(cell or "-" for cell in cells)])
    yield from aligned(rows)


def _damage(account: Account) -> Iterator[str]:
    """What each target did with damaged checkpoints. Those that agree share a line."""
    for target in (selection.name for selection in account.run.selections):
        rows: dict[tuple[str, str, str], list[str]] = collections.defaultdict(list)
        for trial in TRIALS:
            for record in account.of(target):
                if entry := (record.damage or {}).get(trial):
                    name = "/".join(filter(None, (record.config, record.variants.get("format"))))
                    rows[trial, entry.does, entry.promise].append(name)
        trials: dict[tuple[str, str, str], list[str]] = collections.defaultdict(list)
        for (trial, does, promise), names in rows.items():
            trials[does, promise, ", ".join(dict.fromkeys(names))].append(trial)
        if trials:
            yield f"damaged checkpoints on {target}"
        for (does, promise, configs), alike in trials.items():
            yield f"  {', '.join(alike)}: {does} ({promise}; in {configs})"


def _operators(account: Account, is_verbose: bool) -> Iterator[str]:
    """Each target's operator table in one line, and below it the operators that are not right."""

    def named(names: Iterable[str]) -> str:
        listed = list(names)
        if len(listed) > _MOST_NAMES and not is_verbose:
            listed[_MOST_NAMES - 1 :] = [f"and {len(listed) - _MOST_NAMES + 1} more"]
        return ", ".join(listed)

    run = account.of_targets(complete=True)
    for target, table in tables_of(run).items():
        judged = table.judged
        yield f"operators on {target}: {table.headline()}" + " (-v names them)" * (not is_verbose)
        if is_verbose:
            names = " ".join(sorted(name.removeprefix("aten.") for name in judged))
            yield from textwrap.wrap(names, 100, initial_indent="  ", subsequent_indent="  ")
        for state in ("wrong", "known", "refused"):
            if own := table.having(state):
                yield f"  {STATES[state]}: {named(own)}"
        reasons: dict[str, set[str]] = collections.defaultdict(set)
        for record in account.of(target):
            for name, reason in (record.operators_not_judged or {}).items():
                reasons[reason].add(name)
        commonest = sorted(reasons.items(), key=lambda pair: -len(pair[1]))
        shown = commonest if is_verbose else commonest[:_MOST_NAMES]
        for reason, missed in shown:
            listed = (f"some calls of {n}" if n in judged else n for n in sorted(missed))
            yield f"  not judged, since {reason}: {named(listed)}"
        if rest := {name for _, missed in commonest[len(shown) :] for name in missed}:
            yield f"  not judged, for other reasons: calls of {named(sorted(rest))}"


def plan(run: Run, cases: Sequence[tuple[str, Case]]) -> Iterator[str]:
    """Every case by its id, and for each target how many graphs it builds and what it occupies."""
    for name, case in cases:
        reason = case.why_not()
        yield f"{name}  (unsupported: {reason})" if reason else name
    for selection in run.selections:
        own = [case for _, case in cases if case.scope.selection is selection]
        runnable = [case for case in own if not case.why_not()]
        graphs = {(c.scope.name, spec.graph(), "") for c in runnable for spec in c.specs}
        graphs |= {
            (c.scope.name, c.specs[0].graph(), "evaluation")
            for c in runnable
            if "evaluation" in c.needs
        }
        devices = [c.scope.devices(spec.replicas) for c in runnable for spec in c.specs]
        notes = dict.fromkeys(note for config in selection.configs for note in config.notes)
        yield from (f"note on {selection.name}: {note}" for note in notes)
        for key, why in {k: v for c in selection.configs for k, v in c.unjudged.items()}.items():
            yield f"will not be judged: {selection.name}.{key}: {why}"
        builds = len(graphs) if selection.target.compiles else 0
        yield (
            f"{selection.name}: {len(own)} cases, {builds} builds, "
            f"at most {max(devices, default=0)} devices at a time"
        )
