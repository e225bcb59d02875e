"""Masks hold, through training and through a checkpoint.

A momentum mask is a setting of the run, so the new run's wins. A weight mask is part of the
model, so the checkpoint's is restored.
"""

from __future__ import annotations

from collections.abc import Iterator

from truestep import RunSpec
from truestep.testing import (
    Device,
    Scope,
    assert_gradients_match,
    assert_loaded,
    assert_masked,
    assert_same,
    assert_saves_change_nothing,
    assert_updates_match,
    cases,
)
from truestep_suites.matrix import runnable, some_specs
from truestep_suites.themes import SAVE_AFTER, STEPS, in_turn, themed

REST = STEPS - SAVE_AFTER


def sparse(scope: Scope) -> Iterator[RunSpec]:
    yield from themed(scope, *in_turn(scope, 2, "sparse"))
    for index, spec in enumerate(some_specs(scope)):
        # LAMB's step depends on the norm of weights and momentum that a mask may only hide.
        if spec.optimizer != "lamb":
            yield from runnable(scope, [spec.replace(sparsity=1, prune_after=index % 2 * 2)])


def momentum_masked(scope: Scope) -> Iterator[RunSpec]:
    yield from themed(scope, *in_turn(scope, 0, "momentum_mask"))
    with_momentum = (spec for spec in some_specs(scope) if spec.optimizer != "sgd")
    yield from runnable(scope, (spec.replace(momentum_mask=1) for spec in with_momentum))


def masked(scope: Scope) -> list[RunSpec]:
    return [*sparse(scope), *momentum_masked(scope)]


@cases(masked)
def test_masks_hold(device: Device, spec: RunSpec) -> None:
    trace = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    assert_masked(trace)
    if device.config.has("gradients"):
        assert_updates_match(trace)
        assert_gradients_match(trace)


@cases(masked)
def test_a_save_leaves_masks_unchanged(device: Device, spec: RunSpec) -> None:
    assert_saves_change_nothing(device.train(spec, steps=STEPS, save=[SAVE_AFTER]))


@cases(sparse)
def test_the_checkpoints_weight_mask_is_restored(device: Device, spec: RunSpec) -> None:
    saving = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    other = spec.with_other_weights().replace(sparsity=2)
    resumed = device.train(other, steps=REST, resume=saving.checkpoint)
    assert_masked(resumed, masks_of=saving)
    assert_loaded(resumed, saving.checkpoint)
    assert_same(resumed, saving[SAVE_AFTER:], "the resumed run with an unbroken one")


@cases(momentum_masked)
def test_the_new_runs_momentum_mask_wins(device: Device, spec: RunSpec) -> None:
    saving = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    other = spec.with_other_weights().replace(momentum_mask=2)
    resumed = device.train(other, steps=REST, resume=saving.checkpoint)
    assert_loaded(resumed, saving.checkpoint)
    assert_masked(resumed)


@cases(momentum_masked)
def test_no_momentum_mask_comes_from_a_checkpoint(device: Device, spec: RunSpec) -> None:
    saving = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    other = spec.with_other_weights().replace(momentum_mask=None)
    assert_masked(device.train(other, steps=REST, resume=saving.checkpoint, steps_before_load=2))
