"""Running the ordinary suites once for each fault, until one of their checks fails."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pytest
from _pytest.runner import runtestprotocol

from truestep.errors import SetupError, unknown
from truestep.features import not_offered
from truestep.frontends.pytest_glue.outcomes import case_id, case_of, record_of
from truestep.frontends.selftest.catalog import BY_NAME, FAULTS, NO_PLACE, Fault
from truestep.protocol.messages import TrainerWrapper
from truestep.results.storage.records import LiveCase
from truestep.runs.planning.scope import Case, Scope
from truestep.runs.running.run import Run

PLANTED = pytest.StashKey[TrainerWrapper | None]()
# Each of these takes seconds, where the others take tenths.
_SLOW = (
    "test_resume_in_a_new_process",
    "test_bert_pretraining_losses",
    "test_a_save_that_is_cut_short",
)


@dataclass
class FaultTrial:
    fault: Fault
    case: str | None = None
    """The case that caught the fault."""
    cause: str = ""
    hint: str = ""
    """The likely cause's id, and its words."""
    broken_rules: tuple[str, ...] = ()
    operators: tuple[str, ...] = ()
    """The operators that the findings name."""
    no_place: str = ""

    @property
    def diagnosis(self) -> str:
        if not self.hint:
            return "none"
        named = [name.removeprefix("aten.") for name in self.operators]
        beginnings = tuple(self.fault.operators.split())
        is_named = not beginnings or any(name.startswith(beginnings) for name in named)
        return "right" if is_named and self.cause in self.fault.causes.split() else "wrong"


def chosen_faults(names: Sequence[str]) -> list[Fault]:
    for name in names:
        if name.lower() not in BY_NAME:
            raise unknown("fault", name, BY_NAME)
    return [BY_NAME[name.lower()] for name in names] or list(FAULTS)


def check_of(item: pytest.Item) -> str:
    return item.name.partition("[")[0]


def _case(item: pytest.Item) -> Case:
    case = case_of(item)
    assert case is not None
    return case


def _lacks(scope: Scope, fault: Fault) -> str | None:
    config, several = scope.config, scope.ranks > 1
    has = {"replicas": config.replicated and several, "ranks": config.distributed and several}
    has["one_path"] = not config.has("path_per_rank")
    has["dispatcher"], has["compiler"] = scope.shows_calls, not scope.shows_calls
    return next((need for need in fault.needs if not has.get(need, config.has(need))), None)


class Selftest:
    """One target's trials. A catch counts only if that case does not fail without the fault."""

    def __init__(self, run: Run, items: Sequence[pytest.Item]) -> None:
        self._items = [item for item in items if not _case(item).why_not()]
        self._scopes = list(dict.fromkeys(_case(item).scope for item in items))
        self.client = run.client(self._scopes[0])
        self._healthy: dict[pytest.Item, LiveCase] = {}
        self.has_failed: set[str] = set()
        """The checks that some fault has made fail."""

    def preflight(self) -> None:
        with self.client.workers.on_duty():
            self.client.preflight(_case(self._items[0]))
        if problem := self.client.problem or next(iter(self.client.stopped.values()), None):
            name = self._scopes[0].selection.name
            raise SetupError(f"target {name} cannot run: {problem}")

    def try_fault(self, fault: Fault, only: str | None = None) -> FaultTrial:
        lacking = [_lacks(scope, fault) for scope in self._scopes]
        if None not in lacking:
            return FaultTrial(fault, no_place=not_offered(str(lacking[0])))
        if not self._candidates(fault, None) and (models := self._only_in_refused_models(fault)):
            return FaultTrial(
                fault, no_place=f"it needs a model such as {models[0]}, which cannot run"
            )
        obstacles: dict[Scope, str] = {}
        tried, wrapper = (
            set(),
            TrainerWrapper("truestep.frontends.selftest.planted:with_fault", fault.name),
        )
        try:
            for item in self._candidates(fault, only):
                if (scope := _case(item).scope) in obstacles:
                    continue
                tried.add(scope)
                record = self._run(item, wrapper)
                if record.reason.startswith(NO_PLACE):
                    obstacles[scope] = record.reason.removeprefix(NO_PLACE)
                elif record.outcome == "known":
                    self.has_failed.add(check_of(item))
                elif record.outcome in ("failed", "error") and self._is_healthy(item):
                    if record.outcome == "failed":
                        self.has_failed.add(check_of(item))
                        told = (record.cause or "", record.likely_cause, record.broken_rules)
                        return FaultTrial(
                            fault, case_id(item), *told, tuple(f.operator for f in record.findings)
                        )
                    loudly = record.reason.partition("\n")[0]
                    obstacles[scope] = f"it is not silent there, since {loudly}"
        finally:
            self.client.traces.forget(wrapper)
        is_placeless = obstacles and tried <= obstacles.keys()
        return FaultTrial(fault, no_place=next(iter(obstacles.values())) if is_placeless else "")

    def _only_in_refused_models(self, fault: Fault) -> list[str]:
        """The models in which the fault would change a case, unless the target can run one."""
        places = [
            (case.scope, spec)
            for case in map(_case, self._items)
            for name in case.scope.workloads
            if fault.when(spec := case.specs[0].replace(workload=name))
        ]
        is_refused = not any(scope.can_run(spec) for scope, spec in places)
        return [spec.workload for _, spec in places] if is_refused else []

    def idle_checks(self, trials: Sequence[FaultTrial]) -> Iterator[str]:
        """The checks that no fault makes fail, now that each fault has had its turn at them."""
        caught = [trial.fault for trial in trials if trial.case]
        for check in dict.fromkeys(map(check_of, self._items)):
            faults = sorted(caught, key=lambda fault: check not in fault.suspects)
            if check in _SLOW:
                faults = [fault for fault in faults if check in fault.suspects]
            if check not in self.has_failed and not any(
                self.try_fault(fault, only=check).case for fault in faults
            ):
                yield check

    def _candidates(self, fault: Fault, only: str | None) -> list[pytest.Item]:
        def order(item: pytest.Item) -> tuple[bool, bool, int, bool, int]:
            check, case = check_of(item), _case(item)
            place = fault.suspects.index(check) if check in fault.suspects else len(fault.suspects)
            is_narrow = case.specs[0].precision != "fp32"
            unsuspected = check not in fault.suspects
            return unsuspected, check in _SLOW, self._scopes.index(case.scope), is_narrow, place

        return sorted(
            (
                item
                for item in self._items
                if only in (None, check_of(item))
                and not _lacks(_case(item).scope, fault)
                and fault.when(_case(item).specs[0])
            ),
            key=order,
        )

    def _is_healthy(self, item: pytest.Item) -> bool:
        if item not in self._healthy:
            self._healthy[item] = self._run(item, None)
        return self._healthy[item].outcome in ("passed", "known")

    def _run(self, item: pytest.Item, wrapper: TrainerWrapper | None) -> LiveCase:
        item.stash = pytest.Stash()
        item.stash[PLANTED] = wrapper
        with self.client.workers.on_duty():
            reports = runtestprotocol(item, log=False)
        return next(filter(None, map(record_of, reports)))
