"""Which configuration sends the operators through its target's compiler."""

from __future__ import annotations

from truestep import RunSpec
from truestep.testing import Scope


def for_the_compiler(scope: Scope) -> list[RunSpec]:
    """A plain step, where the configuration compiles.

    If the whole target does, it has one compiler, and so its simplest configuration takes it.
    """
    if scope.shows_calls:
        return []
    able = [own for own in scope.siblings() if own.can_run(_step(own))] if scope.compiles else []
    simplest = min(able, key=lambda own: _step(own).global_batch, default=scope)
    return [_step(scope)] if simplest.name == scope.name else []


def _step(scope: Scope) -> RunSpec:
    return scope.shape(RunSpec("probe"))
