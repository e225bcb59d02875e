"""The short form of a report: Markdown for CI, and plain text for a terminal or a mail."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from truestep.results.report import words
from truestep.results.report.changes import BAD_CHANGES, CHANGES
from truestep.results.report.digest import Change, Digest, NightStatus

STATES = {
    "slower": "Slower",
    "heavier": "More memory",
    "invalid": "Invalid throughputs",
    "faster": "Faster",
    "suspect": "Suspects, not confirmed",
}
ACCEPTABLE = ("gone", "dropped", "unrun", "slower", "heavier")
"""The groups that `truestep accept` can clear."""
MEASURABLE = ("slower", "heavier", "suspect")
"""The groups whose benchmarks are worth measuring again."""
ALARMS = (*BAD_CHANGES, *ACCEPTABLE)
_MOST_LISTED, _MOST_OTHERS = 10, 3
_MARKS = {
    NightStatus.WELL: "✅",
    NightStatus.FAILED: "❌",
    NightStatus.SLOWER: "🐢",
    NightStatus.BROKEN: "⚠️",
}


class Item(NamedTuple):
    case: str
    lines: list[str]
    past: str = ""
    """The line of `lines` that says since when the case has been so, and what changed then."""
    again: str = ""
    """The command that measures a benchmark again."""


class SummaryGroup(NamedTuple):
    kind: str
    title: str
    items: list[Item]


class _Form(NamedTuple):
    heading: str
    bullet: str
    indent: str
    code: Callable[[str], str]
    plain: Callable[[str], str]


def groups(digest: Digest) -> list[SummaryGroup]:
    """The groups of all that is news, the worst first."""
    found = {
        kind: SummaryGroup(kind, CHANGES[kind], [_item(kind, change) for change in changes])
        for kind, changes in digest.changes.items()
    }
    level = digest.run.level
    for state, title in STATES.items():
        story = digest.memory_story if state == "heavier" else digest.story
        items = [
            Item(own.case.id, story(own), "", own.measure_again(level) * (state in MEASURABLE))
            for own in digest.having(state)
        ]
        found[state] = SummaryGroup(state, title, items)
    gone = [Item(f"target {target.name}", [target.story]) for target in digest.missing]
    found["gone"] = SummaryGroup("gone", "Missing targets", gone)
    for group in found.values():
        group.items.sort(key=lambda item: words.natural(item.case))
    first = ("gone", *BAD_CHANGES[:-1], "slower", "heavier", "still", "unrun", "fixed")
    order = dict.fromkeys((*first, *STATES, *CHANGES))
    return [found[kind] for kind in order if kind in found and found[kind].items]


def alarms(digest: Digest) -> list[SummaryGroup]:
    return [group for group in groups(digest) if group.kind in ALARMS]


def _item(kind: str, change: Change) -> Item:
    case = change.case
    if kind in ("fixed", "missing"):
        return Item(case.id, [])
    if kind == "unrun" and change.since:
        return Item(case.id, [f"last run on {words.day(change.since)}"])
    history = [f"Since {words.day(change.since)}"] if change.since else []
    history += [f"Changed then: {', '.join(change.versions)}"] if change.versions else []
    past = ". ".join(history)
    return Item(case.id, [*filter(None, (words.first_line(case), words.cause(case), past))], past)


def counts(tally: dict[str, int]) -> str:
    return ", ".join(f"{number:,} {outcome}" for outcome, number in tally.items())


def text(digest: Digest) -> str:
    lines = [digest.banner + (f" ({counts(digest.totals)})" if digest.totals else "")]
    lines += [f"  {problem}".replace("\n", "\n  ") for problem in _remarked(digest)]
    form = _Form("{}: {}", "  {}", "      ", words.one_line, words.one_line)
    lines += _news(digest, form)
    lines += [form.plain(f"{name}: {words.ran_on(t)}") for name, t in digest.targets.items()]
    lines += _other_jobs(digest, form)
    return words.visible("\n".join(lines))


def markdown(digest: Digest) -> str:
    lines = [f"## {_MARKS[digest.overall]} {_plain(digest.banner)}", ""]
    lines += [f"{words.day(digest.started)}: {counts(digest.totals) or 'no cases'}", ""]
    lines += [f"- {_plain(line[:1000])}" for line in (*_remarked(digest), *digest.warnings)]
    form = _Form("\n**{}: {}**\n", "- {}", "  - ", _code, _plain)
    lines += _news(digest, form)
    if digest.matrix:
        heads = [f"{name} ({words.backend(target)})" for name, target in digest.targets.items()]
        rows = [[suite, *map(counts, row.values())] for suite, row in digest.matrix.items()]
        table = [f"| {' | '.join(map(_plain, row))} |" for row in [["Suite", *heads], *rows]]
        lines += ["", table[0], "|---" * (len(heads) + 1) + "|", *table[1:]]
    lines.append("")
    for name, target in digest.targets.items():
        lines.append("- " + _plain(f"{name}: {words.ran_on(target)} {words.versions(target)}"))
    lines += _other_jobs(digest, form)
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)) + "\n"


def _remarked(digest: Digest) -> list[str]:
    cure = [f"if that is intended, add {digest.accept_gaps}"] if digest.accept_gaps else []
    own = (digest.script.record.command, digest.script.extent) if digest.script else ()
    script = [": ".join(filter(None, own))] * any(own)
    return [*script, *_notices(digest), *cure, *digest.remarks]


def _notices(digest: Digest) -> list[str]:
    return [*digest.staleness, *digest.problems]


def _other_jobs(digest: Digest, form: _Form) -> Iterator[str]:
    heading, bullet, indent, code, plain = form
    if digest.others:
        yield heading.format(f"Jobs beside {plain(digest.job)}", len(digest.others))
    for other in digest.others:
        yield bullet.format(f"{code(other.job)}, {words.day(other.started)}: {other.headline}")
        lines = _notices(other) + [
            f"{group.title}: {': '.join([item.case, *item.lines[:1]])}"
            for group in alarms(other)
            for item in group.items
        ]
        yield from (indent + plain(line[:1000]) for line in lines[:_MOST_LISTED])
        if len(lines) > _MOST_LISTED:
            yield f"{indent}and {len(lines) - _MOST_LISTED} more in the HTML report"


def _news(digest: Digest, form: _Form) -> Iterator[str]:
    heading, bullet, indent, code, plain = form
    for group in groups(digest):
        yield heading.format(group.title, len(group.items))
        most = _MOST_LISTED if group.kind in ALARMS else _MOST_OTHERS
        for item in group.items[:most]:
            yield bullet.format(code(item.case))
            yield from (indent + plain(line[:1000]) for line in item.lines)
            if item.again and group.kind in ALARMS:
                yield f"{indent}Measure it again: {code(item.again)}"
        if len(group.items) > most:
            yield bullet.format(f"and {len(group.items) - most} more in the HTML report")
        if group.kind in ACCEPTABLE:
            yield bullet.format(f"If that is intended: {code(digest.accept)}")
    if digest.drift:
        yield heading.format("Targets that changed", len(digest.drift))
        yield from (bullet.format(plain(line)) for line in digest.drift)


def _plain(text: str) -> str:
    """Markdown that shows `text` as it is, on one line."""
    text = words.visible(text)
    escaped = re.sub(r"[\\`*_\[\]<>|&~#!$@]|^[-+=]|:(?=\S)", r"\\\g<0>", " ".join(text.split()))
    return re.sub(r"^(\d+)([.)])", r"\1\\\2", escaped)


def _code(text: str) -> str:
    text = words.visible(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " * (len(fence) > 1)
    return f"{fence}{space}{' '.join(text.split())}{space}{fence}"
