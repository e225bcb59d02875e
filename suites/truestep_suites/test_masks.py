"""Masks hold, through training and through a checkpoint.

A momentum mask is a setting of the run, so the new run's wins. A weight mask is part of the
model, so the checkpoint's is restored.
"""

from __future__ import annotations

import pytest

from truestep import RunSpec
from truestep.testing import (
    Device,
    assert_gradients_match,
    assert_loaded,
    assert_masked,
    assert_same,
    assert_saves_change_nothing,
    assert_updates_match,
)
from truestep_suites.table import from_table
from truestep_suites.themes import SAVE_AFTER, STEPS

pytestmark = pytest.mark.truestep_rehearsed
REST = STEPS - SAVE_AFTER


@from_table
def test_masks_hold(device: Device, spec: RunSpec) -> None:
    trace = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    assert_masked(trace)
    if device.config.has("gradients"):
        assert_updates_match(trace)
        assert_gradients_match(trace)


@from_table
def test_a_save_leaves_masks_unchanged(device: Device, spec: RunSpec) -> None:
    assert_saves_change_nothing(device.train(spec, steps=STEPS, save=[SAVE_AFTER]))


@from_table
def test_the_checkpoints_weight_mask_is_restored(device: Device, spec: RunSpec) -> None:
    saving = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    other = spec.with_other_weights().replace(sparsity=2)
    resumed = device.train(other, steps=REST, resume=saving.checkpoint)
    assert_masked(resumed, masks_of=saving)
    assert_loaded(resumed, saving.checkpoint)
    assert_same(resumed, saving[SAVE_AFTER:], "the resumed run with an unbroken one")


@from_table
def test_the_new_runs_momentum_mask_wins(device: Device, spec: RunSpec) -> None:
    saving = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    other = spec.with_other_weights().replace(momentum_mask=2)
    resumed = device.train(other, steps=REST, resume=saving.checkpoint)
    assert_loaded(resumed, saving.checkpoint)
    assert_masked(resumed)


@from_table
def test_no_momentum_mask_comes_from_a_checkpoint(device: Device, spec: RunSpec) -> None:
    saving = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    other = spec.with_other_weights().replace(momentum_mask=None)
    assert_masked(device.train(other, steps=REST, resume=saving.checkpoint, steps_before_load=2))
