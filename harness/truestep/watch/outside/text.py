"""A script's verdict as a person reads it."""

from __future__ import annotations

import collections
import os
from collections.abc import Container, Iterator, Sequence

from truestep.findings import Finding
from truestep.findings.phrases import count, listed
from truestep.findings.timeline import Timeline
from truestep.findings.training import Training
from truestep.runs.judging.messages import describe_finding
from truestep.runs.running.postmortem import ending_of
from truestep.watch.outside.aside import SetAside
from truestep.watch.outside.verdict import Link, Status, Watched

_MOST_GROUPS = 8
_MOST_NAMED = 4
_MOST_FILES = 20
_WITHOUT_GRAPHS = (("2", "0"), ("2", "1"), ("2", "2"))
_STATES = {"passed": "sound", "failed": "FAILED", "known": "known", "error": "not judged"}


def report(watched: Watched) -> str:
    links = list(watched.links.values())
    is_all_broken = all(link.outcome == "error" for link in links)
    paragraphs = [[headline(watched), *([] if is_all_broken else _table(links))]]
    errors = dict.fromkeys(link.summary for link in links if link.outcome == "error")
    # The first line of the only error is in the headline.
    paragraphs += [error.splitlines()[is_all_broken:] for error in errors]
    if watched.watch.budget:  # each finding was printed when it happened
        paragraphs.append([line for link in links for line in _reminders(link)])
        paragraphs.append(list(_course(watched)))
    else:
        paragraphs += [list(_findings(link.name, "fails", link.failures, link)) for link in links]
        paragraphs += [list(_findings(link.name, "warns", link.warnings, link)) for link in links]
    paragraphs.append([line for link in links for line in _known(link)])
    told = list(unguarded(watched.timelines))
    paragraphs.append([*(line for link in links for line in _gaps(link, told)), *_way_on(watched)])
    paragraphs += [_trains(own) for link in links for own in link.trains]
    paragraphs.append(list(files(watched.set_aside)))
    paragraphs.append([*(f"note: {note}" for note in notes(watched)), *_footer(watched)])
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def headline(watched: Watched) -> str:
    links = list(watched.links.values())
    if all(link.outcome == "error" for link in links):
        return f"NOT JUDGED: {links[0].summary.splitlines()[0]}"
    failed = [link.name for link in links if link.outcome == "failed"]
    warned = [link.name for link in links if link.warnings and link.outcome != "failed"]
    known = [link.name for link in links if link.known]
    left_out = [link.name for link in links if link.is_left_out]
    verdict = "SOUND"
    if watched.status is Status.FAILED:
        verdict = f"FAILED in {listed(failed)}"
    elif watched.status is Status.BROKEN:
        verdict = f"NO VERDICT without {listed(watched.lacking)}"
    elif left_out:
        verdict += f" where judged, with an accepted gap in {listed(left_out)}"
    verdict += f", with a warning in {listed(warned)}" * bool(warned)
    verdict += f", with a known failure in {listed(known)}" * bool(known)
    judged = sum(link.applies for link in links) - len(left_out)
    verdict += " so far" * (not watched.is_complete)
    ending = f"; the job {ending_of(watched.job_status)}" if watched.job_status else ""
    return f"{verdict}: {count(judged, 'link')} judged, {len(left_out)} not judged{ending}"


def state(link: Link) -> str:
    if link.gaps and link.verdict.judged and link.outcome != "failed":
        return "judged in part"
    if link.outcome == "unsupported":
        return "not judged" if link.applies else "n/a"
    return "warning" if link.warnings and link.outcome != "failed" else _STATES[link.outcome]


def reason(link: Link) -> str:
    """All that is said of one link, for its case. The first line stands for the rest."""
    lines = [*findings_of(link), *_known(link)]
    if link.outcome in ("unsupported", "error"):
        return "\n".join([gap(link), *lines])
    return "\n".join([*(lines or [link.summary]), *_gaps(link)])


def findings_of(link: Link) -> Iterator[str]:
    yield from _findings(link.name, "fails", link.failures, link)
    yield from _findings(link.name, "warns", link.warnings, link)


def unguarded(timelines: Sequence[Timeline]) -> Iterator[str]:
    """The gap that every link has where a job went on without guard."""
    lost = (own for own in timelines if own.unguarded_from)
    return (f"the steps from {own.unguarded_from:,} on, since {own.why_unguarded}" for own in lost)


def _reminders(link: Link) -> Iterator[str]:
    for verb, findings in (("failed", link.failures), ("warned", link.warnings)):
        for first in findings[:1]:
            line = f", at {first.line}" * bool(first.line)
            yield f"{link.name} {verb} from step {first.step:,}{line}, as told above"


def _course(watched: Watched) -> Iterator[str]:
    for own in watched.timelines:
        job = f"`{own.job}`: " * (len(watched.timelines) > 1)
        looks = count(sum(look.looks for look in own.looks), "look")
        cost = f", for {own.spent:.1%} of the time after the first" * (own.spent > 0)
        yield f"{job}{looks} judged {own.steps_judged:,} of {count(own.steps, 'step')}{cost}"
        for what, points in (("loss", own.losses), ("highest rate", own.rates)):
            if len({value for _, value in points}) > 1:
                (_, first), (_, last) = points[0], points[-1]
                yield f"{job}the {what} went from {first:.3g} to {last:.3g}"
        if own.unguarded_from:
            yield f"{job}unguarded from step {own.unguarded_from:,}, since {own.why_unguarded}"


def gap(link: Link) -> str:
    """Why a link was not judged, or how much of it was."""
    if not link.gaps:
        return link.summary
    return f"{link.summary}; not judged: {'; '.join(link.gaps)}"


def _trains(training: Training) -> list[str]:
    first, *others = training.lines
    return [f"it trains {first}", *(f"  {line}" for line in others)]


def _gaps(link: Link, told: Container[str] = ()) -> Iterator[str]:
    return (f"{link.name} did not judge {what}" for what in link.gaps if what not in told)


def _way_on(watched: Watched) -> Iterator[str]:
    lacking = [name for name in watched.lacking if watched.links[name].outcome != "error"]
    if lacking and watched.status is Status.BROKEN:
        flags = " ".join(f"--truestep-accept-gap={name}" for name in lacking)
        yield f"to pass without what was not judged, add {flags}"


def files(set_aside: Sequence[SetAside]) -> Iterator[str]:
    """What became of the script's writes."""
    for aside in set_aside:
        for names, words in (
            (aside.saved, f"set aside in {aside.folder}"),
            (aside.spared, "left as they were, though the script would have changed them"),
            (aside.dropped, "thrown away, since the script had not finished writing them"),
        ):
            if names:
                yield f"{words}: {_paths(names)}"


def _paths(names: Sequence[str]) -> str:
    """Many files are told by their folders."""
    if len(names) > _MOST_FILES:
        folders = collections.Counter(os.path.dirname(name) or os.curdir for name in names)
        names = [f"{count(number, 'file')} in {folder}" for folder, number in folders.items()]
    return listed(names, _MOST_FILES + 1, "more folders")


def notes(watched: Watched) -> list[str]:
    """The remarks that are neither failures nor warnings."""
    links = watched.links.values()
    lines = [f"{link.name}: {note}" for link in links for note in link.verdict.notes]
    is_old = tuple(watched.versions.get("torch", "").split(".")[:2]) in _WITHOUT_GRAPHS
    if is_old and any(process.calls_compile for process in watched.processes):
        lines.append("the script was judged uncompiled, since its torch is older than 2.3")
    return [*lines, *watched.remarks]


def ran_on(watched: Watched) -> str:
    ranks = max((process.ranks for process in watched.processes), default=1)
    return (", ".join(watched.devices) or "no device") + f", {ranks} ranks" * (ranks > 1)


def _table(links: Sequence[Link]) -> Iterator[str]:
    names, states = max(len(link.name) for link in links), max(len(state(link)) for link in links)
    for link in links:
        summary = link.summary.partition("\n")[0]
        yield f"  {link.name:<{names}}  {state(link):<{states}}  {summary}".rstrip()


def _findings(name: str, verb: str, findings: Sequence[Finding], link: Link) -> Iterator[str]:
    """Word the findings. Those of one kind, cause and line are told once, by the worst."""
    groups: dict[tuple[str, ...], list[Finding]] = collections.defaultdict(list)
    for finding in findings:
        cause = finding.cause or finding.hint
        groups[finding.stage, finding.kind, cause, finding.line].append(finding)
    for first, *others in list(groups.values())[:_MOST_GROUPS]:
        step = f" at step {first.step}" if first.step else ""
        factor = "" if first.factor is None or "×" in first.detail else f" (×{first.factor:.3g})"
        is_a_figure = first.kind == "over_limit" and first.stage in ("gradient", "update")
        what = f"the {first.stage} of " * is_a_figure
        yield f"{name} {verb}{step}: {what}{describe_finding(first).strip()}{factor}"
        if alike := _alike(first, others):
            yield f"  likewise: {alike}"
        if first.module:
            is_first = first.kind != "not_the_derivative"
            yield f"  {'first module that differs:' if is_first else 'in'} {first.module}"
        if first.hint:
            yield f"  likely cause: {first.hint}"
        if first.line:
            yield f"  at {first.line}"
        if first.device:
            since = f"; it was sound at step {first.sound_at}" * (first.sound_at is not None)
            yield f"  on {first.device}{since}"
    if (more := sum(map(len, list(groups.values())[_MOST_GROUPS:]))) > 0:
        yield f"{name} {verb} in {count(more, 'more finding')}, which --truestep-json lists"
    if findings and findings is link.failures:
        yield from (f"  to repeat a call without truestep: {line}" for line in link.repeats)


def _alike(first: Finding, others: Sequence[Finding]) -> str:
    tensors = list(dict.fromkeys(f.tensor for f in others if f.tensor != first.tensor))
    ranks = sorted({f.rank for f in others if f.rank not in (None, first.rank)}, key=str)
    steps = sorted({f.step for f in others} - {first.step})
    parts = [listed(tensors, _MOST_NAMED)] if tensors else []
    for word, numbers in (("on rank", ranks), ("at step", steps)):
        if numbers:
            parts.append(
                f"{word}{'s' * (len(numbers) > 1)} {listed(list(map(str, numbers)), _MOST_NAMED)}"
            )
    return "; ".join(parts)


def _known(link: Link) -> Iterator[str]:
    for why, number in collections.Counter(entry.reason for _, entry in link.known).items():
        yield f"{link.name} has a known failure, in {count(number, 'finding')}: {why}"


def _footer(watched: Watched) -> Iterator[str]:
    if watched.processes:
        versions = ", ".join(f"{name} {version}" for name, version in watched.versions.items())
        yield f"ran on {ran_on(watched)} ({versions})"
    if watched.trackers:
        yield watched.trackers
    yield from (f"log: {log}" for log in watched.logs)
