"""`truestep nightly`, `truestep report` and `truestep accept`."""

from __future__ import annotations

import argparse
import contextlib
import gc
import re
import shlex
import sys
import tempfile
import traceback
from collections.abc import Iterator
from pathlib import Path

from truestep.commands.nightly_options import BENCHMARK_FLAGS, DEFAULT_HISTORY
from truestep.errors import SetupError
from truestep.nightly import changes, trends
from truestep.nightly.passes import Passes
from truestep.planning.units import figure
from truestep.report import html, junit, summary, words
from truestep.report.digest import Digest, Status
from truestep.storage.files import check_writable, write_whole
from truestep.storage.history import History, Past, Series
from truestep.storage.results import read_run, write_results

_FORMS = {"html": html.render, "markdown": summary.markdown, "junit_xml": junit.render}


def nightly(parsed: argparse.Namespace) -> int:
    history = History(parsed.history)
    history.check_writable()
    parsed.html = parsed.html or history.folder / "report.html"
    _check_outputs(parsed, [*_FORMS, "json"])
    with tempfile.TemporaryDirectory(prefix="truestep-nightly-") as scratch:
        passes = Passes(parsed.for_pytest, Path(scratch))
        with passes.stopping_gently():
            if not parsed.benchmark_only:
                passes.conformance(parsed.numprocesses)
            if not parsed.benchmark_skip:
                passes.benchmarks(_benchmark_flags(parsed))
            try:
                return _finish(parsed, history, passes)
            except SetupError as error:
                print(f"truestep: {error}", file=sys.stderr)
            except Exception:
                traceback.print_exc()  # Python's own status, 1, would mean a conformance failure
            return Status.BROKEN


def _benchmark_flags(parsed: argparse.Namespace) -> list[str]:
    given = {flag: getattr(parsed, flag) for flag in BENCHMARK_FLAGS}
    flags = [f"{flag}={value}" for flag, value in given.items() if value]
    return flags + ["--benchmark-autosave"] * int(parsed.benchmark_autosave)


def _finish(parsed: argparse.Namespace, history: History, passes: Passes) -> int:
    past = _read(history, parsed.nights)
    passes.measure_again(trends.lines(past))
    run = passes.run
    for target in run.targets:
        target.versions.update(parsed.with_version)
    past.append(history.add(run), run)  # with the details that the history leaves out
    if parsed.json:
        write_results(parsed.json, run)
    del past.nights[: -parsed.nights]
    digest = _digest(history, past)
    print("\ntruestep nightly: the verdict")
    _publish(parsed, digest)
    return digest.status


def report(parsed: argparse.Namespace) -> int:
    source: Path = parsed.source or parsed.history
    if source.is_file():
        digest = Digest.of_run(read_run(source))
        parsed.html = parsed.html or source.with_suffix(".html")
    else:
        history = History(source)
        digest = _digest(history, _read_some(history, parsed.nights))
        parsed.html = parsed.html or source / "report.html"
    _check_outputs(parsed, list(_FORMS), source)
    _publish(parsed, digest)
    return 0


def accept(parsed: argparse.Namespace) -> int:
    history = History(parsed.history)
    past = _read_some(history, parsed.nights)
    digest = changes.digest(past)
    flagged: dict[Series, tuple[str, str]] = {}
    for trend in digest.trends:
        if trend.fell:
            level = f"{figure(trend.level)} samples/s on {words.ran_on(trend.target)}"
            night = past.nights[next(p.night for p in trend.points if p.level == trend.level)]
            flagged[Series.of(trend.case.id, trend.target)] = night.name, level
    for change in digest.changes.get("dropped", ()):
        series = Series.of(change.case.id, digest.targets[change.case.target])
        flagged[series] = past.nights[-1].name, "unsupported"
    chosen = {} if parsed.patterns else flagged
    for pattern in parsed.patterns:
        regex = re.compile(".*".join(map(re.escape, pattern.split("*"))), re.IGNORECASE)
        matches = {series: what for series, what in flagged.items() if regex.search(series.id)}
        if not matches:
            names = "".join(f"\n  {series.id}" for series in flagged) or " none"
            raise SetupError(f"no flagged case matches {pattern!r}. Flagged cases:{names}")
        chosen.update(matches)
    if chosen:
        history.accept({series: night for series, (night, _) in chosen.items()}, parsed.note)
    lines = [f"accepted {series.id}: {what}" for series, (_, what) in chosen.items()]
    print("\n".join(lines) or "nothing to accept: no benchmark is slower and no case lost support")
    return 0


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A year is a million small objects without a cycle, which the collector would walk in vain."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@_collector_paused()
def _read(history: History, nights: int) -> Past:
    past = history.read(nights)
    for warning in past.warnings:
        print(f"truestep: warning: {warning}", file=sys.stderr)
    return past


def _read_some(history: History, nights: int) -> Past:
    past = _read(history, nights)
    if not past.nights:
        state = "holds no readable night" if history.folder.exists() else "does not exist"
        raise SetupError(f"{history.folder} {state}; 'truestep nightly' makes a history")
    return past


@_collector_paused()
def _digest(history: History, past: Past) -> Digest:
    digest = changes.digest(past)
    if history.folder != DEFAULT_HISTORY:
        digest.accept += f" --history {shlex.quote(str(history.folder))}"
    return digest


def _check_outputs(parsed: argparse.Namespace, names: list[str], *inputs: Path) -> None:
    taken = {path.resolve(): "the report's source" for path in inputs}
    for name in names:
        flag = "--truestep-json" if name == "json" else f"--{name.replace('_', '-')}"
        if path := getattr(parsed, name):
            check_writable(path, flag)
            if (other := taken.setdefault(path.resolve(), flag)) != flag:
                raise SetupError(f"{path} is also {other}; give {flag} another file")


def _publish(parsed: argparse.Namespace, digest: Digest) -> None:
    print(summary.text(digest), flush=True)
    for name, render in _FORMS.items():
        if path := getattr(parsed, name):
            write_whole(path, render(digest))
    print(f"report: {parsed.html}")
