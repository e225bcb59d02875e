"""The pytest hooks of a run that uses truestep. They are registered for no other run."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from truestep.errors import SetupError, Unsupported
from truestep.frontends.live import terminal
from truestep.frontends.live.account import Account
from truestep.frontends.pytest_glue import again, watching
from truestep.frontends.pytest_glue.collection import Collection
from truestep.frontends.pytest_glue.lookahead import looking_ahead
from truestep.frontends.pytest_glue.options import any_given, read_settings
from truestep.frontends.pytest_glue.outcomes import (
    DEVICE,
    TargetStopped,
    case_id,
    case_of,
    record_of,
    settle_report,
)
from truestep.frontends.pytest_glue.reports import Reports, keep_for_junit, mask_report
from truestep.results.report import grouping
from truestep.runs.judging.device import Device
from truestep.runs.planning.scope import Case
from truestep.runs.running.cleanup import stop_as_on_ctrl_c
from truestep.runs.running.notices import Crier
from truestep.runs.running.run import Run
from truestep.runs.running.space import DiskFull
from truestep.target import Backend

_LETTERS = {"known": "k", "unsupported": "u", "error": "E"}


class Session:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.is_xdist_worker = hasattr(config, "workerinput")
        self.run = Run(read_settings(config), getattr(config, "workerinput", {}))
        self.account = Account(self.run)
        self._announced: set[str] = set()
        self.collection = Collection(config, self.run)
        self._crier: Crier | None = None
        self._reports = Reports(config, self.account)
        self._benchmarks: dict[str, dict[str, object]] = {}
        """What pytest-benchmark will store beside its timings, by case."""
        config.pluginmanager.register(self.collection)
        config.pluginmanager.register(self._reports)
        config.pluginmanager.register(again.StoppedCases(config))
        self.gives_verdict = not (config.option.collectonly or config.option.setuponly)
        """Whether the run gives a verdict.

        It gives none where the cases are only listed, or are run for another purpose.
        """
        self._has_begun = False
        if not (config.option.collectonly or self.run.settings.plan):
            config.add_cleanup(stop_as_on_ctrl_c())
            self.run.open_workdir()
            self._crier = None if self.is_xdist_worker else self._open_crier()

    def _open_crier(self) -> Crier:
        def is_mid_line() -> bool:
            reporter = self.config.pluginmanager.get_plugin("terminalreporter")
            return bool(reporter and reporter._tw.width_of_current_line)

        capture = self.config.pluginmanager.get_plugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
            return Crier(self.run.workdir.notices, is_mid_line)

    def device(self, item: pytest.Item, case: Case) -> Device:
        client = self.run.client(case.scope)
        if reason := case.why_not():
            raise Unsupported(reason)
        client.preflight(case)
        name = case.scope.selection.name if client.problem else case.scope.name
        problem = client.problem or client.stopped.get(case.scope.config.name)
        if isinstance(problem, DiskFull):
            raise problem
        if problem and self.run.workdir.first_to_say(f"{name}.stopped"):
            raise SetupError(f"target {name} cannot run, so its cases stop: {problem}")
        if problem:
            raise TargetStopped(f"not run, since the preflight of {name} failed")
        known = self.run.known_for(case.scope, case_id(item))
        wrapper = self.config.hook.pytest_truestep_wrap_trainer(item=item)
        item.stash[DEVICE] = Device(client, case.scope, known, self.run.cpu, wrapper)
        item.stash[DEVICE].known_for = lambda other: self.run.known_for(case.scope, other)
        return item.stash[DEVICE]

    def pytest_report_header(self) -> list[str]:
        return self.run.secrets.masked(terminal.header(self.run))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if self.run.settings.plan:
            cases = [(case_id(item), case) for item in session.items if (case := case_of(item))]
            for line in terminal.plan(self.run, cases):
                self._say(line)
            return True
        self._has_begun = True
        self._reports.guard_other_outputs(session)
        return None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        case, following = case_of(item), case_of(nextitem)
        if case is None:
            return (yield)
        client = self.run.client(case.scope)
        with client.workers.on_duty(), contextlib.ExitStack() as stack:
            if not self.is_xdist_worker and not case.why_not():
                client.preflight(case)  # here, so that the backend is named above the first dot
                if client.backend:
                    self._announce(case.scope.selection.name, client.backend)
                if not (self.run.settings.fresh_workers or client.problem):
                    stack.enter_context(looking_ahead(client, item))
            result = yield
        if self.run.settings.fresh_workers or (
            following and following.scope.selection is not case.scope.selection
        ):
            client.retire()
        elif following and following.scope is not case.scope:
            client.traces.leave(case.scope)
        else:
            client.traces.trim()
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        error = call.excinfo.value if call.excinfo else None
        if case_of(item) and isinstance(error, Unsupported | TargetStopped):
            call.excinfo = None  # pytest would spend time on a traceback that nobody sees
        report = yield
        settle_report(self.run, item, error, report)
        watching.attach(item, report)
        mask_report(self.run, item, report)
        keep_for_junit(item, report)
        if case_of(item) and (
            benchmark := (getattr(item, "funcargs", None) or {}).get("benchmark")
        ):
            self._benchmarks[case_id(item)] = benchmark.extra_info
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        record = record_of(report)
        if not self.is_xdist_worker:
            self.account.watched += watching.watched_in(report)
        if record and not self.is_xdist_worker:
            self.account.add(record)
            if record.backend:
                self._announce(record.target, record.backend)
            if record.throughput or record.outcome == "failed":
                self._share_validity()

    def _share_validity(self) -> None:
        """Mark the figures that a failure made invalid in pytest-benchmark's files too."""
        for record in self.account.records:
            if (speed := record.throughput) and (info := self._benchmarks.get(record.id)):
                info.update(valid=speed.valid, invalid_because=speed.invalid_because)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, Any] | None:
        record = record_of(report)
        if record and record.quiet:
            return "not run", "", "NOT RUN"
        if record and record.outcome in _LETTERS:
            outcome = record.outcome
            colour = "red" if outcome == "error" else "yellow"
            return outcome, _LETTERS[outcome], (outcome.upper(), {colour: True})
        return None

    def _announce(self, target: str, backend: Backend) -> None:
        if target not in self._announced:
            self._announced.add(target)
            self._say(terminal.banner(target, backend))

    def _say(self, line: str) -> None:
        if reporter := self.config.pluginmanager.get_plugin("terminalreporter"):
            if reporter._tw.width_of_current_line:
                reporter.write("\n")
            reporter.currentfspath = None
            reporter.write_line(self.run.secrets.without_env().mask(line))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["truestep_run"] = str(self.run.workdir.run)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, error: object) -> None:
        self.account.lost_a_worker |= bool(error)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        try:
            if not self.is_xdist_worker:  # first, since a second Ctrl-C may cut the rest short
                self._conclude(session, exitstatus)
        finally:
            self.run.retire()
            if self._crier:
                self._crier.stop()

    def _conclude(self, session: pytest.Session, exitstatus: int) -> None:
        is_stopped = bool(exitstatus not in (0, 1) or session.shouldstop or session.shouldfail)
        balance = None
        if self._owes_an_account(exitstatus):
            was_cut_short = is_stopped and exitstatus != pytest.ExitCode.NO_TESTS_COLLECTED
            balance = self.account.settle(self.collection.narrowing(), was_cut_short)
            if exitstatus == pytest.ExitCode.OK and not balance.is_green:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if self.account.records or self.account.watched or not is_stopped:
            results = self.account.results(complete=not is_stopped)
            is_green = balance.is_green if balance else bool(self.account.watched)
            is_green &= self.account.are_scripts_sound
            if exitstatus == pytest.ExitCode.TESTS_FAILED and is_green:
                results.problems = ["a test failed outside truestep's cases; see pytest's output"]
            self._reports.write(session, results)
        if balance:
            with contextlib.suppress(OSError):  # pytest warns of a cache that it cannot write
                again.remember(self.config, balance)

    def _owes_an_account(self, exitstatus: int) -> bool:
        """Whether the run must account for what it was asked to judge.

        A run of a project's other tests need not, whatever its settings file names.
        """
        if not self.gives_verdict:
            return False
        if self.account.records:
            return True
        settings = self.run.settings
        is_meant = any_given(self.config) or self.collection.has_all_files
        has_names = settings.is_target_named or settings.workloads or settings.require_hardware
        return bool(self._has_begun and exitstatus in (0, 1, 5) and is_meant and has_names)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(
        self, terminalreporter: pytest.TerminalReporter
    ) -> Generator[None, object, object]:
        option = self.config.option
        # On CI, pytest's closing list would hold each diagnosis in full a second time.
        if self.account.records and option.verbose < 2 and option.tbstyle != "no":
            option.force_short_summary = True
        groups = grouping.groups(self.account.records)
        repeats = set() if option.verbose > 0 else grouping.repeats(groups)
        with _hidden(terminalreporter.stats, repeats):
            result = yield
        self._summarise(terminalreporter)
        if groups:
            terminalreporter.section("failures by cause")
        for line in (line for group in groups for line in group.lines()):
            terminalreporter.write_line(line)
        if repeats:
            terminalreporter.write_line(
                f"{len(repeats)} repeats are not shown above; -v shows them"
            )
        return result

    def _summarise(self, terminalreporter: pytest.TerminalReporter) -> None:
        lines: list[str] = []
        if self.account.records:
            narrowed = self.collection.is_narrowed
            has_all = {"loss_match", "checkpoint", "recompute", "masks"} <= {
                record.suite for record in self.account.records
            }
            lines += terminal.summary(
                self.account,
                all_suites=has_all and not narrowed,
                is_verbose=self.config.option.verbose > 0,
                had_header=terminalreporter.showheader and not terminalreporter.no_header,
            )
        lines += terminal.scripts(self.account)
        if lines:
            terminalreporter.section("truestep")
            for line in self.run.secrets.without_env().masked(lines):
                terminalreporter.write_line(line)

    def pytest_unconfigure(self) -> None:
        self.run.close_workdir()
        for line in terminal.last_lines(self.account, self.config.getoption("verbose", 0) > 0):
            self._say(line)


@contextlib.contextmanager
def _hidden(stats: dict[str, list[Any]], cases: set[str]) -> Iterator[None]:
    """Keep these cases out of pytest's lists of failures, but not out of its last line."""
    whole = {kind: reports for kind, reports in stats.items() if kind in ("failed", "error")}
    for kind, reports in whole.items():
        stats[kind] = [r for r in reports if not ((own := record_of(r)) and own.id in cases)]
    try:
        yield
    finally:
        stats.update(whole)
