"""Which cases a run has, and in which order."""

from __future__ import annotations

import re
from collections.abc import Generator
from typing import Any

import pytest

from truestep.frontends.live.asked import Narrowing
from truestep.frontends.pytest_glue import again
from truestep.frontends.pytest_glue.options import given_values
from truestep.frontends.pytest_glue.outcomes import case_id, case_of
from truestep.runs.judging.stopwatch import CLOCK
from truestep.runs.planning.scope import Case, expand
from truestep.runs.running.run import Run
from truestep.spec import RunSpec

_NARROWING = {
    "keyword": "-k",
    "markexpr": "-m",
    "deselect": "--deselect",
    "ignore": "--ignore",
    "ignore_glob": "--ignore-glob",
    "lf": "--lf",
    "benchmark_only": "--benchmark-only",
    "benchmark_skip": "--benchmark-skip",
}


class Collection:
    def __init__(self, config: pytest.Config, run: Run) -> None:
        self.config, self.run = config, run
        self.benchmarks_left_out = 0
        """How many benchmarks xdist's workers left out, since they cannot time them."""
        self.has_all_files = False
        self._deselected = False
        self._absent: set[str] = set()
        """Ids given with `--truestep-case` that no case has."""

    @property
    def is_narrowed(self) -> bool:
        return bool(self._deselected or self.config.option.keyword or self.run.settings.workloads)

    def narrowing(self) -> Narrowing:
        config, cases = self.config, self.run.settings.cases
        means = [flag for key, flag in _NARROWING.items() if config.getoption(key, None)]
        means += ["--truestep-case"] * bool(cases)
        if self._deselected and not means:
            means.append("another plugin's deselection")
        if not self.has_all_files:
            means.append("the choice of files")
        typed = given_values(config, "--target-option")
        keys = (word.partition("=")[0].rpartition(".")[2].strip().lower() for word in typed)
        return Narrowing(
            tuple(means),
            is_picked=bool(cases) or all(re.search(r"::.*\]$", text) for text in config.args),
            judged_before=again.judged_before(config) if "--lf" in means else frozenset(),
            typed_options=frozenset(key.replace("-", "_") for key in keys),
            benchmarks_left_out=self.benchmarks_left_out,
        )

    def add_plugins_checks(self) -> None:
        self.has_all_files = True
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

    @pytest.hookimpl(wrapper=True)
    def pytest_pycollect_makeitem(self) -> Generator[None, Any, Any]:
        made = yield
        if isinstance(made, list):
            return [item for item in made if case_of(item) or not _takes(item, "truestep_case")]
        return made

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        is_xdist_worker = hasattr(self.config, "workerinput")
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
        elif is_xdist_worker:
            left_out = timed
            self.config.workeroutput["truestep_benchmarks"] = len(timed)  # type: ignore[attr-defined]
        if chosen := self.run.settings.cases:
            self._absent = set(chosen) - set(map(case_id, items))
            if not is_xdist_worker:
                self._refuse_absent()
            elif self._absent:  # a worker's error would read as a crash, so the controller tells
                self.config.workeroutput["truestep_absent"] = sorted(self._absent)  # type: ignore[attr-defined]
                chosen = []
            left_out = [item for item in items if item in left_out or case_id(item) not in chosen]
        if left_out:
            self.config.hook.pytest_deselected(items=left_out)
            items[:] = [item for item in items if item not in left_out]
        # One configuration after another, so that one worker at a time holds the device.
        places = [index for index, item in enumerate(items) if case_of(item)]
        ordered = sorted((items[index] for index in places), key=self._scope_index)
        for index, item in zip(places, ordered):
            items[index] = item

    def _refuse_absent(self) -> None:
        if self._absent:
            name = min(self._absent)
            raise pytest.UsageError(f"no case is {name}; --truestep-plan lists the ids")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        result = yield
        if not hasattr(self.config, "workerinput"):
            self._refuse_absent()
        return result

    def _scope_index(self, item: pytest.Item) -> int:
        case = case_of(item)
        assert case is not None
        return self.run.scopes.index(case.scope)

    def pytest_deselected(self) -> None:
        self._deselected = True

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        told = getattr(node, "workeroutput", {})
        self.benchmarks_left_out = max(self.benchmarks_left_out, told.get("truestep_benchmarks", 0))
        self._absent.update(told.get("truestep_absent", ()))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        if config.getoption("dist") != "load":
            return None
        from truestep.frontends.pytest_glue.scheduling import SharedTraceScheduling

        config.option.loadscopereorder = False
        return SharedTraceScheduling(config, log)


def _takes(item: pytest.Item, fixture: str) -> bool:
    return fixture in getattr(item, "fixturenames", ())
