"""Learning which run a case will ask for next, by calling its check with nothing judged."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NoReturn

import pytest

from truestep.findings import Verdict
from truestep.protocol.messages import Request, TrainerWrapper
from truestep.protocol.requests import Compare, Plan
from truestep.runs.judging.device import Device
from truestep.runs.planning.scope import Case, Scope
from truestep.runs.running.client import TargetClient
from truestep.runs.running.traces import Key, Origin
from truestep.spec import RunSpec
from truestep.trace import Trace

ARGUMENTS = ("device", "spec", "other_spec")
"""The fixtures that a rehearsal can stand in for."""


class _Halt(BaseException):
    """The check wants something that only its real turn can have. No check catches this."""


def _halt(*_: object, **__: object) -> NoReturn:
    raise _Halt


class _Understudy(TargetClient):
    """It has the traces that the real client has made, and finds every comparison sound."""

    def __init__(self, real: TargetClient) -> None:
        super().__init__(real.workers, real.settings, real.workdir)
        self.traces = real.traces
        self.wanted: Origin | None = None

    ask_target = store = _halt

    def ask_reference(self, scope: Scope, request: Request[Any]) -> Any:
        return Verdict(judged=1) if isinstance(request, Compare) else _halt()

    def record(
        self,
        scope: Scope,
        spec: RunSpec,
        plan: Plan,
        wrapper: TrainerWrapper | None = None,
        turn: int = 0,
    ) -> Trace:
        if trace := self.traces.find((origin := Origin(scope, spec, plan, wrapper)).key()):
            return trace
        self.wanted = origin
        raise _Halt


class _Stage(Device):
    keep = fetch = replace_workers = _halt


class Rehearsal:
    def __init__(
        self, client: TargetClient, case: Case, check: Callable[..., object], names: tuple[str, ...]
    ) -> None:
        """`check` takes the `names`, which are among `ARGUMENTS`."""
        self._client, self._case, self._check, self._names = client, case, check, names
        self._wanted: tuple[Origin, Key] | None = None
        self._is_over = False

    def next_run(self) -> Origin | None:
        """The first of the case's runs that has not been made, if that can be known."""
        if not self._is_over and (self._wanted is None or self._wanted[1] in self._client.traces):
            origin = self._rehearse()
            self._wanted, self._is_over = origin and (origin, origin.key()), origin is None
        return self._wanted[0] if self._wanted else None

    def _rehearse(self) -> Origin | None:
        understudy = _Understudy(self._client)
        given = dict(
            zip(ARGUMENTS, (_Stage(understudy, self._case.scope, (), None), *self._case.specs))
        )
        # The case's real turn will meet the same error, and report it.
        with contextlib.suppress(_Halt, Exception, pytest.skip.Exception):
            self._check(**{name: given[name] for name in self._names})
        return understudy.wanted
