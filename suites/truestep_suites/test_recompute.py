"""Recomputing activations, or splitting an embedding, saves memory and changes nothing else."""

from __future__ import annotations

import pytest

from truestep import RunSpec
from truestep.testing import Device, assert_loaded, assert_same, assert_that
from truestep_suites.table import from_table
from truestep_suites.themes import SAVE_AFTER, STEPS

pytestmark = pytest.mark.truestep_rehearsed


@from_table
def test_on_equals_off(device: Device, spec: RunSpec, other_spec: RunSpec) -> None:
    """`device.train` has already required that blocks ran twice where they should."""
    on, off = device.train(spec, steps=STEPS), device.train(other_spec, steps=STEPS)
    is_off = not off.activity["recompute"]
    assert_that(is_off, off, "activity", "recompute", "happened in the run without it")
    assert_same(on, off, "recompute on with recompute off")


@from_table
def test_checkpoints_cross(device: Device, spec: RunSpec, other_spec: RunSpec) -> None:
    """Scenario A1, after real training, and between serialization factors too."""
    saving = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    resumed = device.train(
        other_spec.with_other_weights(), steps=STEPS - SAVE_AFTER, resume=saving.checkpoint
    )
    assert_loaded(resumed, saving.checkpoint)
    assert_same(resumed, saving[SAVE_AFTER:], "the run resumed the other way with an unbroken one")
