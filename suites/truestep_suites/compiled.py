"""Which configuration sends the operators through its target's compiler."""

from __future__ import annotations

from truestep import RunSpec
from truestep.testing import Scope


def for_the_compiler(scope: Scope) -> list[RunSpec]:
    """A plain step, where the configuration compiles.

    If the whole target does, it has one compiler, and so only its simplest configurations take it.
    """
    if scope.shows_calls:
        return []
    able = [own for own in scope.siblings() if own.can_run(_step(own))] if scope.compiles else []
    rows = _step(scope).global_batch
    return [_step(scope)] if all(rows <= _step(own).global_batch for own in able) else []


def _step(scope: Scope) -> RunSpec:
    return scope.shape(RunSpec("probe"))
