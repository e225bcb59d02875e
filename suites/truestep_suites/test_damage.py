"""A damaged checkpoint is refused, not half loaded."""

from __future__ import annotations

from truestep import RunSpec
from truestep.testing import (
    Device,
    assert_damage_is_refused,
    assert_foreign_is_refused,
    assert_saves_are_atomic,
)
from truestep_suites.table import from_table
from truestep_suites.themes import SAVE_AFTER, STEPS


@from_table
def test_damaged_files_are_refused(device: Device, spec: RunSpec) -> None:
    """A truncated file, a missing one, and a flipped bit."""
    saving = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    assert_damage_is_refused(saving, thorough=device.level == "full")


@from_table
def test_another_models_checkpoint_is_refused(
    device: Device, spec: RunSpec, other_spec: RunSpec
) -> None:
    ours, theirs = (device.train(s, steps=STEPS, save=[SAVE_AFTER]) for s in (spec, other_spec))
    assert_foreign_is_refused(ours, theirs)


@from_table
def test_a_save_that_is_cut_short(device: Device, spec: RunSpec) -> None:
    """By a full disk, and at the full level by a kill."""
    saving = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    assert_saves_are_atomic(saving, kill=device.level == "full")
