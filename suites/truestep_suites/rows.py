"""What the table is written in."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias

from truestep import RunSpec
from truestep.testing import Scope
from truestep_suites.matrix import runnable
from truestep_suites.themes import themed

Pair: TypeAlias = tuple[RunSpec, RunSpec]
Source: TypeAlias = Callable[[Scope], Iterable[RunSpec]]
Step: TypeAlias = Callable[[Scope, RunSpec], Iterable[RunSpec]]
"""Turns a spec into none, one or several."""
Partners: TypeAlias = Callable[[Scope, RunSpec], Iterable[Pair]]


class Row:
    """Specs from themes, by name, and from other sources, rows among them.

    `level` keeps the row to one level, and `when` to the runs that it accepts. Only configurations
    that take `share` run it. A `dealt` row is split into lots, which are shares too. Each spec
    then goes through `then`, and with `against` becomes pairs of specs.
    """

    def __init__(
        self,
        *sources: str | Source,
        level: str | None = None,
        when: Callable[[Scope], object] = lambda scope: True,
        share: str | None = None,
        dealt: bool = False,
        then: Step = lambda scope, spec: [spec],
        against: Partners | None = None,
    ) -> None:
        self.sources, self.level, self.when, self.share = sources, level, when, share
        self.dealt, self.then, self.against = dealt, then, against

    def __call__(self, scope: Scope) -> list[RunSpec]:
        is_taken = self.share is None or scope.takes(self.share)
        if not (self.level in (None, scope.level) and is_taken and self.when(scope)):
            return []
        specs = [
            spec
            for source in self.sources
            for spec in (themed(scope, source) if isinstance(source, str) else source(scope))
        ]
        specs = scope.dealt(specs) if self.dealt else specs
        return [made for spec in specs for made in self.then(scope, spec)]

    def cases(self, scope: Scope) -> list[RunSpec] | list[Pair]:
        if self.against is None:
            return self(scope)
        return [pair for spec in self(scope) for pair in self.against(scope, spec)]


class Check:
    """The rows of one test, and the features without which it is unsupported."""

    def __init__(self, *rows: Row, needs: Iterable[str] = ()) -> None:
        self.rows, self.needs = rows, tuple(needs)

    def choose(self, scope: Scope) -> list[RunSpec | Pair]:
        return [case for row in self.rows for case in row.cases(scope)]


def first_of(*sources: Source, all_if: Callable[[Scope], bool] = lambda scope: False) -> Source:
    """The specs of the first source that has any."""

    def choose(scope: Scope) -> list[RunSpec]:
        found = [specs for source in sources if (specs := list(source(scope)))]
        return [spec for specs in (found if all_if(scope) else found[:1]) for spec in specs]

    return choose


def first_able(needed: Source, *shares: str) -> Callable[[Scope], bool]:
    """Accepts the takers of the first share that has one who can run `needed`, or else all.

    So the check is not lost when the user's workload does not fit the configuration that has it.
    """

    def accepts(scope: Scope) -> bool:
        for name in shares:
            if any(runnable(taker, needed(taker)) for taker in scope.takers(name)):
                return scope.takes(name)
        return True

    return accepts


def has(feature: str) -> Callable[[Scope], bool]:
    return lambda scope: scope.config.has(feature)


def lacks(feature: str) -> Callable[[Scope], bool]:
    return lambda scope: not scope.config.has(feature)


def with_trait(trait: str) -> Step:
    return lambda scope, spec: [spec] if scope.has_trait(spec, trait) else []


def if_it_runs(scope: Scope, spec: RunSpec) -> list[RunSpec]:
    """Drops a spec that would be listed as unsupported."""
    return runnable(scope, [spec])


def in_fp32(scope: Scope, spec: RunSpec) -> list[RunSpec]:
    return [spec] if spec.precision == "fp32" else []


def has_no_shares(scope: Scope) -> bool:
    """It is one of several, and no declaration says which of two alternatives is its own."""
    return len(scope.selection.configs) > 1 and not scope.has_shares


def alike_without_shares(scope: Scope) -> bool:
    return scope.level == "quick" and scope.shares_checks and has_no_shares(scope)


def compiles_without_shares(scope: Scope) -> bool:
    return scope.level == "quick" and scope.compiles and has_no_shares(scope)
