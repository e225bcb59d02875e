"""The pytest plugin behind `truestep selftest`, and what it prints."""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import pytest

from truestep.errors import SetupError
from truestep.frontends.commands.trials import PLANTED, FaultTrial, Selftest
from truestep.frontends.live import terminal
from truestep.frontends.pytest_glue.hooks import SESSION
from truestep.frontends.pytest_glue.outcomes import case_of
from truestep.frontends.selftest.catalog import BEYOND_A_PLUGIN, FAULTS, Fault
from truestep.protocol.messages import TrainerWrapper
from truestep.runs.running.run import Run


class Command:
    def __init__(self, faults: Sequence[Fault]) -> None:
        self._faults = faults
        self.status: int | None = None

    def pytest_truestep_wrap_trainer(self, item: pytest.Item) -> TrainerWrapper | None:
        return item.stash.get(PLANTED, None)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool | None:
        if session.testsfailed or session.config.option.collectonly:
            return None
        reporter = session.config.pluginmanager.getplugin("terminalreporter")
        ours = session.config.pluginmanager.getplugin(SESSION)
        ours.gives_verdict = False
        run: Run = ours.run
        suites = Path(str(sys.modules["truestep_suites"].__file__)).parent
        self.status = int(pytest.ExitCode.OK)
        for selection in run.selections:
            # A plugin's own checks and the benchmarks do not train through the contract.
            items = [
                item
                for item in session.items
                if (case := case_of(item))
                and case.scope.selection is selection
                and item.path.parent == suites
                and "stopwatch" not in getattr(item, "fixturenames", ())
            ]
            try:
                if not any((case := case_of(item)) and not case.why_not() for item in items):
                    raise SetupError(f"no case of {selection.name} is selected; drop -k")
                if not self._judge(Selftest(run, items), selection.name, reporter.write_line):
                    self.status = int(pytest.ExitCode.TESTS_FAILED)
            except SetupError as error:
                reporter.write_line(f"truestep: {error}")
                self.status = int(pytest.ExitCode.USAGE_ERROR)
            run.retire()
        return True

    def _judge(self, selftest: Selftest, name: str, say: Callable[[str], None]) -> bool:
        selftest.preflight()
        backend = selftest.client.backend
        assert backend is not None
        say(terminal.banner(name, backend))
        trials, kind = [], ""
        for fault in self._faults:
            trials.append(trial := selftest.try_fault(fault))
            if not trial.no_place:
                if fault.kind != kind:
                    say(kind := fault.kind)
                say(f"  {fault.name:<22} {fault.what}")
                say(f"    caught by {trial.case}" if trial.case else "    MISSED")
                if trial.hint:
                    say(
                        f"    likely cause{' (WRONG)' * (trial.diagnosis == 'wrong')}: {trial.hint}"
                    )
                for rule in trial.broken_rules:
                    say(f"    the diagnosis broke: {rule}")
        apart = {trial.fault.name: trial.no_place for trial in trials if trial.no_place}
        is_whole = len(trials) == len(FAULTS)
        if apart or is_whole:
            say(f"cannot be planted in {name}")
        for what, why in {**apart, **(BEYOND_A_PLUGIN if is_whole else {})}.items():
            say(f"  {what}: {why}")
        if is_whole:
            idle = ", ".join(selftest.idle_checks(trials)) or "none"
            say(f"checks that no fault makes fail: {idle}")
        planted = [trial for trial in trials if not trial.no_place]
        say(f"{name} on {backend.description}: {_score(planted)}")
        return bool(planted) and all(trial.case and not trial.broken_rules for trial in planted)


def _score(planted: Sequence[FaultTrial]) -> str:
    missed = [trial.fault.name for trial in planted if not trial.case]
    causes = collections.Counter(trial.diagnosis for trial in planted if trial.case)
    return (
        f"{len(planted) - len(missed)} of {len(planted)} faults caught"
        + (f", MISSED: {', '.join(missed)}" if missed else "")
        + f"; likely cause right for {causes['right']}, wrong for {causes['wrong']}"
    )
