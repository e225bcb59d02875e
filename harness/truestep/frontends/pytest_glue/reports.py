"""What one pytest run writes: its results, its page, and findings in pytest's `--junitxml`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
from msgspec.structs import replace

from truestep.errors import SetupError
from truestep.frontends.live.account import Account
from truestep.frontends.live.asked import lists_in
from truestep.frontends.pytest_glue.outcomes import case_of, record_of
from truestep.results.report import junit
from truestep.results.report.digest import Digest
from truestep.results.storage.files import check_outputs, write_whole
from truestep.results.storage.kept import kept_in
from truestep.results.storage.records import RunRecord, TargetRecord
from truestep.results.storage.results import write_results
from truestep.runs.running.run import Run

_PYTESTS_OUTPUTS = {
    "LogXML": "--junitxml",
    "LFPlugin": "pytest's cache",
    "NFPlugin": "pytest's cache",
}


class Reports:
    def __init__(self, config: pytest.Config, account: Account) -> None:
        settings = account.run.settings
        is_idle = settings.plan or config.option.collectonly or hasattr(config, "workerinput")
        self._has_lost_one = False
        self._json, self._html = (None, None) if is_idle else (settings.json, settings.html)
        self._said: list[str] = []
        self._secrets = account.run.secrets
        check_outputs(self._json, self._html, list(_inputs(config, account.run)))

    def write(self, session: pytest.Session, run: RunRecord) -> None:
        # Each case was masked as it ended, in the process that knew its secrets.
        head = self._secrets.without_env().masked(replace(run, cases=[], operators={}))
        run = replace(head, cases=run.cases, operators=run.operators)
        if self._json:
            with self._alone("--truestep-json"):
                write_results(self._json, run)
        if self._html:
            with self._alone("--truestep-html"):
                _write_page(self._html, run)
                self._said.append(f"truestep: the report is {self._html}")
        _add_gaps_to_junit(session.config, run)

    def guard_other_outputs(self, session: pytest.Session) -> None:
        """Keep an output of pytest's or a plugin's that cannot be written from ending the session.

        pytest lets one plugin's full disk do that, before any failure is printed.
        """

        def guarded(write: Callable[..., object], output: str) -> Callable[..., None]:
            def call(*arguments: object) -> None:
                with self._alone(output):
                    write(*arguments)

            return call

        for hook in session.config.hook.pytest_sessionfinish.get_hookimpls():
            if output := _PYTESTS_OUTPUTS.get(type(hook.plugin).__name__):
                hook.function = guarded(hook.function, output)  # type: ignore[misc]
        if benchmarks := getattr(session.config, "_benchmarksession", None):
            benchmarks.handle_saving = guarded(benchmarks.handle_saving, "pytest-benchmark")

    @contextlib.contextmanager
    def _alone(self, output: str) -> Iterator[None]:
        """Guard one output. If it cannot be written it costs no other, and the run is not green."""
        try:
            yield
        except (SetupError, OSError) as error:
            problem = f"the file of {output} cannot be written: {getattr(error, 'strerror', '')}"
            self._said.append(f"truestep: {error if isinstance(error, SetupError) else problem}")
            self._has_lost_one = True

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._has_lost_one:
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for line in self._said:
            terminalreporter.write_line(line)


def _inputs(config: pytest.Config, run: Run) -> Iterator[Path]:
    settings = run.settings
    yield from filter(None, [config.inipath, *settings.known_failures])
    yield from lists_in(settings)
    for folder in filter(None, (settings.save_to, settings.resume_from)):
        yield from kept_in(folder)
    for selection in run.selections:
        for option in selection.target.options:
            names = selection.options.get(option.name, "").split(",") if option.path else []
            yield from filter(Path.is_file, (Path(name).expanduser() for name in names))


def _write_page(path: Path, run: RunRecord) -> None:
    from truestep.results.report import html  # Jinja2 is slow to import

    write_whole(path, html.render(Digest.of_run(run)))


def _add_gaps_to_junit(config: pytest.Config, run: RunRecord) -> None:
    """Add blocking gaps to pytest's XML, or a CI that reads only that would show a green run."""
    for xml in (p for p in config.pluginmanager.get_plugins() if type(p).__name__ == "LogXML"):
        for gap in (gap for gap in run.gaps if gap.blocks):
            name, place = f"truestep::judged[{gap.name}]", ("truestep", None, gap.name)
            for report in (
                pytest.TestReport(name, place, {}, "failed", gap.line(), "call"),
                pytest.TestReport(name, place, {}, "passed", None, "teardown"),
            ):
                xml.pytest_runtest_logreport(report)


def mask_report(run: Run, item: pytest.Item, report: pytest.TestReport) -> None:
    """Mask the secrets in a test's report.

    pytest shows the source of a test, its output and its variables, and JUnit keeps them.
    """
    is_watching = "truestep_watch" in getattr(item, "fixturenames", ())
    if is_watching or case_of(item):
        secrets = run.secrets if is_watching else run.secrets.without_env()
        report.longrepr, report.sections = secrets.masked((report.longrepr, report.sections))


def keep_for_junit(item: pytest.Item, report: pytest.TestReport) -> None:
    if item.config.getoption("xmlpath", None) and (record := record_of(report)):
        target = TargetRecord.of(record.target, record.backend)
        item.user_properties += junit.properties(record, target)
