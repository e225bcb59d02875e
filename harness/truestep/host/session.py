"""The pytest hooks of a run that uses truestep. They are registered for no other run."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Generator
from typing import Any

import pytest

from truestep.errors import SetupError, Unsupported
from truestep.host import causes, terminal
from truestep.host.cleanup import stop_as_on_ctrl_c
from truestep.host.device import Device
from truestep.host.lookahead import look_ahead
from truestep.host.notices import Crier
from truestep.host.options import read_settings
from truestep.host.outcomes import DEVICE, TargetStopped, case_id, case_of, settle_report
from truestep.host.results import Results, check_writable
from truestep.host.run import Run
from truestep.host.scope import Case, expand
from truestep.host.stopwatch import CLOCK
from truestep.report.in_pytest import Reports, keep_for_junit
from truestep.spec import RunSpec

_LETTERS = {"known": "k", "unsupported": "u", "error": "E"}


class Session:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.is_xdist_worker = hasattr(config, "workerinput")
        self.run = Run(read_settings(config), getattr(config, "workerinput", {}))
        self.results = Results(self.run)
        self._announced: set[str] = set()
        self._benchmarks_left_out = 0
        self._deselected = False
        self._crier: Crier | None = None
        if self.run.settings.json and not self.is_xdist_worker:
            check_writable(self.run.settings.json)
        config.pluginmanager.register(Reports(config, self.results))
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

    def add_plugins_checks(self) -> None:
        files = (self.run.registry.checks[selection.name] for selection in self.run.selections)
        self.config.args += dict.fromkeys(str(file) for own in files for file in own)

    def parametrize(self, metafunc: pytest.Metafunc) -> None:
        marker = metafunc.definition.get_closest_marker("truestep_cases")
        default = {"choose": lambda scope: [scope.shape(RunSpec())], "needs": (), "labels": True}
        chooser: Any = marker.kwargs if marker else default
        owners = [
            t for t, files in self.run.registry.checks.items() if metafunc.definition.path in files
        ]
        scopes = [s for s in self.run.scopes if not owners or s.selection.name in owners]
        cases = [case for scope in scopes for case in expand(scope, **chooser)]
        # pytest would report a test without cases as skipped; this one is dropped instead.
        values: list[Case | None] = [*cases] or [None]
        ids = [case.id if case else "none" for case in values]
        metafunc.parametrize("truestep_case", values, ids=ids, indirect=True)

    def device(self, item: pytest.Item, case: Case) -> Device:
        station = self.run.station(case.scope)
        if reason := case.why_not():
            raise Unsupported(reason)
        station.preflight(case)
        name = case.scope.selection.name
        if station.problem and self.run.workdir.first_to_say(f"{name}.stopped"):
            raise SetupError(f"target {name} cannot run, so its cases stop: {station.problem}")
        if station.problem:
            raise TargetStopped(f"not run, since the preflight of {name} failed")
        known = self.run.known_for(case.scope, case_id(item))
        item.stash[DEVICE] = Device(station, case.scope, known, self.run.cpu)
        return item.stash[DEVICE]

    def pytest_report_header(self) -> list[str]:
        return terminal.header(self.run)

    @pytest.hookimpl(wrapper=True)
    def pytest_pycollect_makeitem(self) -> Generator[None, Any, Any]:
        made = yield
        if isinstance(made, list):
            return [item for item in made if case_of(item) or not _takes(item, "truestep_case")]
        return made

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        timed = [item for item in items if _takes(item, "stopwatch") and case_of(item)]
        for item in timed:
            own = item.get_closest_marker("benchmark")
            settings = {**(own.kwargs if own else {}), "timer": CLOCK}
            item.add_marker(pytest.mark.benchmark(**settings), append=False)
        # Left out, which is not the same as unsupported.
        left_out = []
        if self.config.getoption("benchmark_only", False):
            left_out = [item for item in items if case_of(item) and item not in timed]
        elif self.config.getoption("benchmark_skip", False):
            left_out = timed
        elif self.is_xdist_worker:
            left_out = timed
            self.config.workeroutput["truestep_benchmarks"] = len(timed)  # type: ignore[attr-defined]
        if chosen := self.run.settings.cases:
            absent = set(chosen) - set(map(case_id, items))
            if absent and not self.is_xdist_worker:
                raise pytest.UsageError(f"no case is {min(absent)}; --truestep-plan lists the ids")
            left_out = [item for item in items if item in left_out or case_id(item) not in chosen]
        if left_out:
            self.config.hook.pytest_deselected(items=left_out)
            items[:] = [item for item in items if item not in left_out]
        # One configuration after another, so that one worker at a time holds the device.
        places = [index for index, item in enumerate(items) if case_of(item)]
        ordered = sorted((items[index] for index in places), key=self._scope_index)
        for index, item in zip(places, ordered):
            items[index] = item

    def _scope_index(self, item: pytest.Item) -> int:
        case = case_of(item)
        assert case is not None
        return self.run.scopes.index(case.scope)

    def pytest_deselected(self) -> None:
        self._deselected = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if self.run.settings.plan:
            for line in terminal.plan(self.run, session.items):
                self._say(line)
            return True
        return None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        case, following = case_of(item), case_of(nextitem)
        if case is None:
            return (yield)
        station = self.run.station(case.scope)
        with station.crew.on_duty():
            if not self.is_xdist_worker and not case.why_not():
                station.preflight(case)  # here, so that the backend is named above the first dot
                if station.backend:
                    self._announce(case.scope.selection.name, dataclasses.asdict(station.backend))
                if not (self.run.settings.fresh_workers or station.problem):
                    look_ahead(station.crew, item)
            result = yield
        if self.run.settings.fresh_workers or (
            following and following.scope.selection is not case.scope.selection
        ):
            station.retire()
        elif following and following.scope is not case.scope:
            station.trim(0)
        else:
            station.trim()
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
        keep_for_junit(item, report)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        record = getattr(report, "truestep", None)
        if record and not self.is_xdist_worker:
            self.results.add(record)
            if record["backend"]:
                self._announce(record["target"], record["backend"])

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: pytest.TestReport) -> tuple[str, str, Any] | None:
        record = getattr(report, "truestep", None)
        if record and record.get("quiet"):
            return "not run", "", "NOT RUN"
        if record and record["outcome"] in _LETTERS:
            outcome = record["outcome"]
            colour = "red" if outcome == "error" else "yellow"
            return outcome, _LETTERS[outcome], (outcome.upper(), {colour: True})
        return None

    def _announce(self, target: str, backend: dict[str, Any]) -> None:
        if target not in self._announced:
            self._announced.add(target)
            self._say(terminal.banner(target, backend))

    def _say(self, line: str) -> None:
        if reporter := self.config.pluginmanager.get_plugin("terminalreporter"):
            if reporter._tw.width_of_current_line:
                reporter.write("\n")
            reporter.currentfspath = None
            reporter.write_line(line)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["truestep_run"] = str(self.run.workdir.run)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        self.results.lost_a_worker |= bool(error)
        left_out = getattr(node, "workeroutput", {}).get("truestep_benchmarks", 0)
        self._benchmarks_left_out = max(self._benchmarks_left_out, left_out)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        if config.getoption("dist") != "load":
            return None
        from truestep.host.scheduling import SharedTraceScheduling

        config.option.loadscopereorder = False
        return SharedTraceScheduling(config, log)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        try:
            if not self.is_xdist_worker:  # first, since a second Ctrl-C may cut the rest short
                self._conclude(session, exitstatus)
        finally:
            self.run.retire()
            if self._crier:
                self._crier.stop()

    def _conclude(self, session: pytest.Session, exitstatus: int) -> None:
        if exitstatus == pytest.ExitCode.OK and self.results.unjudged_targets():
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        settings = self.run.settings
        if settings.json and not (settings.plan or self.config.option.collectonly):
            stopped = exitstatus not in (0, 1) or session.shouldstop or session.shouldfail
            if self.results.records or not stopped:
                self.results.write(settings.json, complete=not stopped)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(
        self, terminalreporter: pytest.TerminalReporter
    ) -> Generator[None, object, object]:
        groups = causes.groups(self.results.records)
        repeats = set() if self.config.option.verbose > 0 else causes.repeats(groups)
        with causes.hidden(terminalreporter.stats, repeats):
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
        if self.results.records:
            narrowed = self._deselected or self.config.option.keyword or self.run.settings.workloads
            has_all = {"loss_match", "checkpoint", "recompute", "masks"} <= {
                record["suite"] for record in self.results.records
            }
            whole_run = self.run.settings.level == "full" and has_all and not narrowed
            lines += terminal.summary(self.results, whole_run)
        if self._benchmarks_left_out:
            lines.append(
                f"{self._benchmarks_left_out} benchmarks were left out, since xdist cannot time "
                "them; run the same command with --benchmark-only and without -n"
            )
        if lines:
            terminalreporter.section("truestep")
            for line in lines:
                terminalreporter.write_line(line)

    def pytest_unconfigure(self) -> None:
        self.run.close_workdir()
        if line := terminal.last_line(self.results):
            self._say(line)


def _takes(item: pytest.Item, fixture: str) -> bool:
    return fixture in getattr(item, "fixturenames", ())
