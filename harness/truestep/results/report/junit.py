"""JUnit XML that keeps the findings, and what the run was made on."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from xml.etree import ElementTree

from truestep.results.report import words
from truestep.results.report.digest import Digest
from truestep.results.report.levels import counted
from truestep.results.storage.records import CaseRecord, TargetRecord

_TAGS = {"failed": "failure", "error": "error", "known": "skipped", "unsupported": "skipped"}
_COUNTS = {"failure": "failures", "error": "errors", "skipped": "skipped"}


def properties(case: CaseRecord, target: TargetRecord) -> list[tuple[str, str]]:
    """A case's JUnit properties, for pytest's own --junitxml too."""
    pairs: list[tuple[str, str]] = [("outcome", case.outcome), ("ran_on", words.ran_on(target))]
    pairs += [("finding", words.finding(found)) for found in case.worst_first()]
    if case.throughput:
        name = "samples_per_second" if case.valid_speed else "invalid_samples_per_second"
        pairs.append((name, str(counted(case.throughput).samples_per_second)))
    return [(f"truestep.{name}", words.visible(value)) for name, value in pairs]


def render(digest: Digest) -> str:
    """The digest as JUnit XML, in which whatever fails a night is a failure or an error."""
    alarms = {
        trend.case.id: f"slower: {'. '.join(digest.story(trend))}"
        for trend in digest.having("slower")
        if not trend.is_absent and trend.case.outcome != "failed"
    }
    for change in digest.changes.get("dropped", ()):
        alarms[change.case.id] = f"passed before, unsupported now: {words.first_line(change.case)}"
    root = ElementTree.Element("testsuites", name="truestep")
    suites = {}
    for name, target in digest.targets.items():
        suites[name] = _add(root, "testsuite", name=f"{name} ({words.backend(target)})")
        _add_properties(suites[name], [("ran_on", words.ran_on(target)), *target.versions.items()])
    for case in digest.run.cases:
        _add_case(suites[case.target], case, digest.targets[case.target], alarms.get(case.id))
    if beyond := list(_beyond_the_cases(digest, alarms.keys() & {c.id for c in digest.run.cases})):
        suite = _add(root, "testsuite", name="truestep")
        for name, tag, message, text in beyond:
            whole = _add(suite, "testcase", classname="truestep", name=name)
            _add(whole, tag, text, message=message)
    for element in (root, *root):
        for tag, total in {"testcase": "tests", **_COUNTS}.items():
            element.set(total, str(len(element.findall(f".//{tag}"))))
    for element in root:
        element.set("timestamp", f"{digest.started:%Y-%m-%dT%H:%M:%S}")
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _beyond_the_cases(digest: Digest, told: Container[str]) -> Iterator[tuple[str, str, str, str]]:
    """The name, tag, message and text of each alarm that no case of tonight carries."""
    if problems := [*digest.staleness, *digest.problems]:
        message = "the job was still running" if digest.is_running else "the run is broken"
        yield "the run is whole", "error", message, "\n".join(problems)
    for target in digest.missing:
        tag = "failure" if target.failing else "error"
        yield f"target {target.name}", tag, "the target is missing", target.story
    for change in digest.changes.get("unrun", ()):
        yield change.case.id, "failure", "no longer run", "it failed when it was last run"
    for trend in digest.having("slower"):
        if trend.is_absent or trend.case.id not in told:
            yield trend.case.id, "failure", "slower", f"slower: {'. '.join(digest.story(trend))}"
    for trend in digest.having("heavier"):
        yield (
            f"{trend.case.id} memory",
            "failure",
            "more memory",
            ". ".join(digest.memory_story(trend)),
        )


def _add_case(
    suite: ElementTree.Element, case: CaseRecord, target: TargetRecord, alarm: str | None
) -> None:
    module, _, name = case.id.partition("::")
    time = str(case.seconds)
    element = _add(suite, "testcase", classname=module, name=name or module, time=time)
    _add_properties(element, properties(case, target))
    if alarm:
        _add(element, "failure", alarm, message=alarm)
    elif tag := _TAGS.get(case.outcome):
        lines = [case.reason, *map(words.finding, case.worst_first())]
        lines += [f"and {case.more_findings} more"] if case.more_findings else []
        lines += [f"rerun: {case.rerun}"] if case.rerun else []
        message = f"{case.outcome}: {words.first_line(case)}"
        _add(element, tag, "\n".join(lines), message=message)


def _add_properties(parent: ElementTree.Element, pairs: Iterable[tuple[str, object]]) -> None:
    element = _add(parent, "properties")
    for name, value in pairs:
        _add(element, "property", name=name, value=str(value))


def _add(
    parent: ElementTree.Element, tag: str, text: str = "", **attributes: str
) -> ElementTree.Element:
    element = ElementTree.SubElement(parent, tag)
    element.attrib.update({key: words.visible(value) for key, value in attributes.items()})
    element.text = words.visible(text)
    return element
