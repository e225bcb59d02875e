"""A damaged checkpoint is refused, not half loaded."""

from __future__ import annotations

from collections.abc import Iterator

from truestep import RunSpec
from truestep.testing import (
    Device,
    Scope,
    assert_damage_is_refused,
    assert_foreign_is_refused,
    assert_saves_are_atomic,
    cases,
)
from truestep_suites.matrix import runnable
from truestep_suites.themes import SAVE_AFTER, STEPS, THEMES, themed


def _best(scope: Scope) -> list[RunSpec]:
    """With an optimizer's state to lose, on a graph that is built anyway."""
    choices = (runnable(scope, themed(scope, name)) for name in ("dropout", "awkward", "plain"))
    return next(filter(None, choices), [])


def _strangers(scope: Scope, spec: RunSpec) -> list[RunSpec]:
    """Those that share no tensor's name first: even a lax load raises on another shape."""
    others = themed(scope, "probe", "everything", "sparse", "bf16", "awkward", "plain")
    if scope.level == "full" or not scope.compiles:
        others += [THEMES[name].fit(scope) for name in ("probe", "awkward", "plain")]
    # The plain GPTs have the same tensors, so nothing could tell their checkpoints apart.
    kin = {spec.workload, *(("gpt", "gpt_unit") if spec.workload.startswith("gpt") else ())}
    return runnable(scope, (other for other in others if other.workload not in kin))


def saved(scope: Scope) -> list[RunSpec]:
    """Each trial builds a trainer, so where that is slow the quick level has one configuration."""
    if scope.level == "quick" and (scope.compiles or scope.shares_checks):
        merits = {
            s.name: [(bool(_strangers(s, spec)), spec.optimizer != "sgd") for spec in _best(s)]
            for s in scope.siblings()
        }
        able = [name for name, merit in merits.items() if merit == max(merits.values())]
        if scope.name != able[(len(able) - 1) // 2]:
            return []
    return _best(scope)


def with_formats(scope: Scope) -> Iterator[RunSpec]:
    for spec in saved(scope):
        formats = scope.config.variants.get("format", ())[1:] if scope.level == "full" else ()
        yield from runnable(scope, [spec, *(spec.with_variant("format", f) for f in formats)])


@cases(with_formats)
def test_damaged_files_are_refused(device: Device, spec: RunSpec) -> None:
    """A truncated file, a missing one, and a flipped bit."""
    saving = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    assert_damage_is_refused(saving, thorough=device.level == "full")


def with_another_model(scope: Scope) -> Iterator[tuple[RunSpec, RunSpec]]:
    for spec in with_formats(scope):
        for other in _strangers(scope, spec)[:1]:
            yield spec, other.replace(variants=spec.variants)


@cases(with_another_model)
def test_another_models_checkpoint_is_refused(
    device: Device, spec: RunSpec, other_spec: RunSpec
) -> None:
    ours, theirs = (device.train(s, steps=STEPS, save=[SAVE_AFTER]) for s in (spec, other_spec))
    assert_foreign_is_refused(ours, theirs)


def interruptible(scope: Scope) -> list[RunSpec]:
    """It costs a new worker, so few of many configurations have a case.

    At the quick level that is one that claims it.
    """
    if scope.level == "full":
        sharing = [s.name for s in scope.siblings()][::3] if scope.shares_checks else [scope.name]
        return list(with_formats(scope)) if scope.name in sharing else []
    claiming = [s.name for s in scope.siblings() if s.config.has("atomic_saves")]
    return _best(scope) if claiming[-1:] == [scope.name] else []


@cases(interruptible)
def test_a_save_that_is_cut_short(device: Device, spec: RunSpec) -> None:
    """By a full disk, and at the full level by a kill."""
    saving = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    assert_saves_are_atomic(saving, kill=device.level == "full")
