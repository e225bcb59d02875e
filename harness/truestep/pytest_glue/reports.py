"""What one pytest run writes: its results, its page, and findings in pytest's `--junitxml`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import pytest

from truestep.errors import SetupError
from truestep.pytest_glue.outcomes import record_of
from truestep.report import junit
from truestep.report.account import Account
from truestep.report.digest import Digest
from truestep.storage.files import check_writable, write_whole
from truestep.storage.records import RunRecord, TargetRecord
from truestep.storage.results import write_results


class Reports:
    def __init__(self, config: pytest.Config, account: Account) -> None:
        settings = account.run.settings
        is_idle = settings.plan or config.option.collectonly or hasattr(config, "workerinput")
        self._account = account
        self._json, self._html = (None, None) if is_idle else (settings.json, settings.html)
        self._said: list[str] = []
        if self._json:
            check_writable(self._json, "--truestep-json")
        if self._html:
            check_writable(self._html, "--truestep-html")
            if self._json and self._html.resolve() == self._json.resolve():
                raise SetupError("--truestep-html and --truestep-json name one file; give two")

    def write_results(self, session: pytest.Session, exitstatus: int) -> None:
        self._write(self._json, write_results, session, exitstatus)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if self._write(self._html, _write_page, session, exitstatus):
            self._said.append(f"truestep: the report is {self._html}")

    def _write(
        self,
        path: Path | None,
        write: Callable[[Path, RunRecord], None],
        session: pytest.Session,
        exitstatus: int,
    ) -> bool:
        stopped = exitstatus not in (0, 1) or session.shouldstop or session.shouldfail
        if not path or (stopped and not self._account.records):
            return False
        try:
            write(path, self._account.results(complete=not stopped))
        except SetupError as error:
            self._said.append(f"truestep: {error}")
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR
            return False
        return True

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for line in self._said:
            terminalreporter.write_line(line)


def _write_page(path: Path, run: RunRecord) -> None:
    from truestep.report import html  # Jinja2 is slow to import

    write_whole(path, html.render(Digest.of_run(run)))


def keep_for_junit(item: pytest.Item, report: pytest.TestReport) -> None:
    if item.config.getoption("xmlpath", None) and (record := record_of(report)):
        target = TargetRecord.of(record.target, record.backend)
        item.user_properties += junit.properties(record, target)
