"""The reports of one pytest run: `--truestep-html`, and findings in pytest's `--junitxml`."""

from __future__ import annotations

import pytest

from truestep.errors import SetupError
from truestep.pytest_glue.results import Results
from truestep.report import junit
from truestep.report.digest import Digest
from truestep.storage.files import check_writable, write_whole


class Reports:
    def __init__(self, config: pytest.Config, results: Results) -> None:
        settings = results.run.settings
        is_idle = settings.plan or config.option.collectonly or hasattr(config, "workerinput")
        self._results, self._html = results, None if is_idle else settings.html
        self._said = ""
        if self._html:
            check_writable(self._html, "--truestep-html")
            if settings.json and self._html.resolve() == settings.json.resolve():
                raise SetupError("--truestep-html and --truestep-json name one file; give two")

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        stopped = exitstatus not in (0, 1) or session.shouldstop or session.shouldfail
        if not self._html or (stopped and not self._results.records):
            return
        from truestep.report import html  # Jinja2 is slow to import

        try:
            write_whole(self._html, html.render(Digest.of_run(self._results.data(not stopped))))
            self._said = f"truestep: the report is {self._html}"
        except SetupError as error:
            self._said = f"truestep: {error}"
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._said:
            terminalreporter.write_line(self._said)


def keep_for_junit(item: pytest.Item, report: pytest.TestReport) -> None:
    record = getattr(report, "truestep", None)
    if record and item.config.getoption("xmlpath", None):
        backend = record["backend"] or {}
        item.user_properties += junit.properties(
            record, {**backend, "backend": backend.get("name")}
        )
