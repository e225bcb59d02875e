"""`truestep nightly`, `truestep report` and `truestep accept`."""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import os
import shlex
import tempfile
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from truestep.errors import SetupError
from truestep.frontends.commands.nightly_options import (
    BENCHMARK_FLAGS,
    DEFAULT_HISTORY,
    DEFAULT_NIGHTS,
)
from truestep.results.nightly import accepting, changes, trends
from truestep.results.nightly.output import complain, say
from truestep.results.nightly.passes import Passes
from truestep.results.report import html, junit, summary, words
from truestep.results.report.digest import Digest, NightStatus
from truestep.results.storage.files import check_writable, write_whole
from truestep.results.storage.history import History, Past, Retired, Series, new_name
from truestep.results.storage.records import JobRecord
from truestep.results.storage.results import read_run, without_secrets, write_results

_FORMS = {"html": html.render, "markdown": summary.markdown, "junit_xml": junit.render}


def nightly(parsed: argparse.Namespace) -> int:
    history = History(parsed.history)
    history.check_writable()
    parsed.nights = parsed.nights or DEFAULT_NIGHTS
    parsed.html = parsed.html or history.folder / "report.html"
    named = [Path(word.rpartition("=")[2]) for word in parsed.for_pytest]
    _check_outputs(parsed, [*_FORMS, "json"], *history.parts(), *filter(os.path.isfile, named))
    with tempfile.TemporaryDirectory(prefix="truestep-nightly-") as scratch:
        passes = Passes(parsed.for_pytest, Path(scratch))
        only = "benchmarks" * parsed.benchmark_only or "conformance" * parsed.benchmark_skip
        passes.run.job = JobRecord(name=parsed.job or "", only=only, nights=parsed.nights)
        with passes.stopping_gently():
            if not parsed.benchmark_only:
                passes.conformance(parsed.numprocesses)
            if not parsed.benchmark_skip:
                passes.benchmarks(_benchmark_flags(parsed))
            try:
                return _finish(parsed, history, passes)
            except SetupError as error:
                complain(str(error))
            except Exception:
                # Python's own status, 1, would mean a conformance failure.
                complain(traceback.format_exc())
            return NightStatus.BROKEN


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
    run = without_secrets(run)
    _read(history, parsed.nights, past)  # another job may have ended meanwhile
    try:
        name = history.add(run)
    except SetupError as error:
        name = new_name()
        run.problems.append(f"the night is not in the history: {error}")
    past.append(name, run)  # with the details that the history leaves out
    del past.nights[: -parsed.nights]
    is_kept = not parsed.json or _attempt(lambda: write_results(parsed.json, run))
    digest = _digest(history, past, None, parsed.nights)
    say("\ntruestep nightly: the verdict")
    is_whole = _publish(parsed, digest) and is_kept
    return digest.status if is_whole else NightStatus.worst(digest.status, NightStatus.BROKEN)


def report(parsed: argparse.Namespace) -> int:
    source: Path = parsed.source or parsed.history
    if source.is_file():
        digest = Digest.of_run(without_secrets(read_run(source)))
        parsed.html = parsed.html or source.with_suffix(".html")
    else:
        history = History(source)
        digest = _digest(history, _read_some(history, parsed.nights), parsed.job, parsed.nights)
        parsed.html = parsed.html or source / "report.html"
    inputs = [source] if source.is_file() else History(source).parts()
    _check_outputs(parsed, list(_FORMS), *inputs)
    if not _publish(parsed, digest):
        raise SetupError("not every form of the report was written")
    return 0


def accept(parsed: argparse.Namespace) -> int:
    history = History(parsed.history)
    past = _read_some(history, parsed.nights)
    if unread := [name for name in past.unread if name > past.nights[-1].name]:
        raise SetupError(
            f"the newest night, {unread[-1]}, cannot be read, so what it flagged is not known; "
            "restore or delete its file, upgrade truestep, or run another night"
        )
    digest = changes.digest(past, parsed.job)
    shown = [digest] if parsed.job else [digest, *digest.others]
    chosen = accepting.choose(past, shown, parsed.patterns)
    if chosen:
        nights = {f.subject: f.night for f in chosen if isinstance(f.subject, Series)}
        retired = [f.subject for f in chosen if isinstance(f.subject, Retired)]
        history.accept(nights, parsed.note, retired)
    lines = [words.one_line(str(flag)) for flag in chosen]
    say("\n".join(lines) or "nothing to accept: nothing is slower or missing, or has lost support")
    return 0


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector.

    A year of nights is a million small objects without a cycle, which it would walk in vain.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@_collector_paused()
def _read(history: History, nights: int, past: Past | None = None) -> Past:
    told = len(past.warnings) if past else 0
    past = history.read(nights, past)
    for warning in past.warnings[told:]:
        complain(f"warning: {warning}")
    return past


def _read_some(history: History, nights: int | None) -> Past:
    """Read the last nights of a history, which must have one.

    By default it reads as many as the last night did, so that the verdict is the one that it
    showed.
    """
    past = _read(history, nights or DEFAULT_NIGHTS)
    if not nights and past.nights and past.nights[-1].job.nights not in (None, DEFAULT_NIGHTS):
        past = history.read(past.nights[-1].job.nights or DEFAULT_NIGHTS)
    if not past.nights:
        state = "holds no readable night" if history.folder.exists() else "does not exist"
        raise SetupError(f"{history.folder} {state}; 'truestep nightly' makes a history")
    return past


@_collector_paused()
def _digest(history: History, past: Past, job: str | None, nights: int | None) -> Digest:
    digest = changes.digest(past, job)
    for one in (digest, *digest.others):
        if history.folder != DEFAULT_HISTORY:
            one.accept += f" --history {shlex.quote(str(history.folder))}"
        if nights not in (None, DEFAULT_NIGHTS):
            one.accept += f" --nights {nights}"
        if digest.others:
            one.accept += f" --job={shlex.quote(one.job)}"
    return digest


def _check_outputs(parsed: argparse.Namespace, names: list[str], *inputs: Path) -> None:
    taken = {path.resolve(): "an input" for path in inputs}
    for name in names:
        flag = "--truestep-json" if name == "json" else f"--{name.replace('_', '-')}"
        if path := getattr(parsed, name):
            if (other := taken.setdefault(path.resolve(), flag)) != flag:
                raise SetupError(f"{path} is also {other}; give {flag} another file")
            check_writable(path, flag, inputs)


def _publish(parsed: argparse.Namespace, digest: Digest) -> bool:
    """Write each form of the report, and say whether all were. One that fails costs no other."""
    say(summary.text(digest))
    written = {
        name: _attempt(functools.partial(_write, path, render, digest))
        for name, render in _FORMS.items()
        if (path := getattr(parsed, name))
    }
    if written["html"]:
        say(f"report: {parsed.html}")
    return all(written.values())


def _write(path: Path, render: Callable[[Digest], str], digest: Digest) -> None:
    write_whole(path, render(digest))


def _attempt(write: Callable[[], None]) -> bool:
    try:
        write()
    except SetupError as error:
        complain(str(error))
        return False
    return True
