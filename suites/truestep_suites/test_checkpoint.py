"""Nothing is lost through a checkpoint."""

from __future__ import annotations

import pytest

from truestep import RunSpec
from truestep.testing import (
    Device,
    assert_export_opens,
    assert_loaded,
    assert_same,
    assert_saves_change_nothing,
    assert_that,
    assert_updates_match,
)
from truestep_suites.table import from_table
from truestep_suites.themes import SAVE_AFTER, STEPS

pytestmark = pytest.mark.truestep_rehearsed
REST = STEPS - SAVE_AFTER
RESUMED = "the resumed run with an unbroken one"


@pytest.mark.truestep_new_process
@from_table
def test_resume_in_a_new_process(device: Device, spec: RunSpec) -> None:
    """It comes first, so that the worker that it replaces has imported little."""
    saving = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    resumed = device.train(
        spec.with_other_weights(), steps=REST, resume=saving.checkpoint, new_process=True
    )
    assert_loaded(resumed, saving.checkpoint)
    assert_same(resumed, saving[SAVE_AFTER:], RESUMED)


@from_table
def test_resume_continues_the_same_run(device: Device, spec: RunSpec) -> None:
    """Weights with their ties, frozen tensors, optimizer, schedule, loss scale, data and step."""
    unbroken = device.train(spec, steps=STEPS)
    saving = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    resumed = device.train(spec.with_other_weights(), steps=REST, resume=saving.checkpoint)
    assert_loaded(resumed, saving.checkpoint)
    assert_same(resumed, unbroken[SAVE_AFTER:], RESUMED)


@from_table
def test_saving_disturbs_nothing(device: Device, spec: RunSpec) -> None:
    saving = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    assert_saves_change_nothing(saving)
    assert_same(saving, device.train(spec, steps=STEPS), "a run that saves with one that does not")


@from_table
def test_resume_into_a_trainer_that_has_trained(device: Device, spec: RunSpec) -> None:
    saving = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    resumed = device.train(
        spec.with_other_weights(), steps=REST, resume=saving.checkpoint, steps_before_load=2
    )
    assert_loaded(resumed, saving.checkpoint)
    assert_same(resumed, saving[SAVE_AFTER:], RESUMED)


@from_table
def test_resume_on_another_number_of_ranks(
    device: Device, spec: RunSpec, other_spec: RunSpec
) -> None:
    saving = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    resumed = device.train(other_spec.with_other_weights(), steps=REST, resume=saving.checkpoint)
    assert_loaded(resumed, saving.checkpoint)
    assert_same(resumed, saving[SAVE_AFTER:], RESUMED)


@from_table
def test_save_for_another_release(device: Device, spec: RunSpec) -> None:
    saving = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    assert_saves_change_nothing(saving)
    device.keep(saving)


@from_table
def test_resume_from_another_release(device: Device, spec: RunSpec) -> None:
    """The old release may have trained wrongly, so the CPU judges what follows the load."""
    saving = device.fetch(spec)
    resumed = device.train(saving.spec.with_other_weights(), steps=REST, resume=saving.checkpoint)
    assert_loaded(resumed, saving.checkpoint)
    if device.config.has("gradients"):
        assert_updates_match(resumed)
    else:
        assert_same(resumed, saving[SAVE_AFTER:], "the resumed run with the earlier release's")


@from_table
def test_weights_only_load(device: Device, spec: RunSpec) -> None:
    """The step restarts at 0 with a new optimizer, and training goes on from those weights."""
    saving = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    tuned = device.train(
        spec.with_other_weights(), steps=2, resume=saving.checkpoint, weights_only=True
    )
    assert_loaded(tuned, saving.checkpoint)
    if device.config.has("gradients") or spec.workload == "probe":
        assert_updates_match(tuned)


@from_table
def test_the_earlier_of_two_checkpoints_loads(device: Device, spec: RunSpec) -> None:
    """A stack that follows its own note of the latest gives the later one, whatever is asked."""
    earlier, _ = device.train(spec, steps=2, save=[1, 2]).checkpoints
    for alone in (False, True):
        loaded = device.train(spec.with_other_weights(), 0, resume=earlier, weights_only=alone)
        assert_loaded(loaded, earlier)


@from_table
def test_two_saves_at_one_step_both_open(device: Device, spec: RunSpec) -> None:
    saving = device.train(spec, steps=2, save=[2, 2])
    first, second = saving.checkpoints
    otherwise = "took the first one's name"
    is_apart = first.path != second.path
    assert_that(is_apart, saving, "save", "checkpoint", otherwise, cause_id="same_name")
    for checkpoint in (first, second):
        assert_loaded(device.train(spec.with_other_weights(), 0, resume=checkpoint), checkpoint)


@from_table
def test_latest_is_chosen_by_number(device: Device, spec: RunSpec) -> None:
    """As text, 9 comes after 10."""
    saving = device.train(spec, steps=10, save=[9, 10], observe=False)
    listed = [path.name for path in saving.checkpoint.listed_after or ()]
    is_last = listed[-1:] == [saving.checkpoint.path.name]
    cause_id = "ordered_as_text" if listed[1:] and listed == sorted(listed) else ""
    otherwise = f"is not step 10's, among {listed}"
    assert_that(is_last, saving, "load", "latest checkpoint", otherwise, cause_id=cause_id)


@from_table
def test_checkpoint_before_the_first_step(device: Device, spec: RunSpec) -> None:
    """Scenario A2, first half."""
    fresh = device.train(spec, steps=0, save=True)
    saved = fresh.checkpoint
    assert_saves_change_nothing(fresh)
    if device.config.has("checkpoint_listing"):
        listings = (saved.listed_before, saved.listed_after)
        is_alone = listings == ((), (saved.path,))
        assert_that(is_alone, fresh, "save", "listing", f"before and after the save is {listings}")
    resumed = device.train(spec.with_other_weights(), steps=2, resume=saved)
    assert_loaded(resumed, saved)
    assert_same(resumed, device.train(spec, steps=STEPS)[:2], RESUMED)


@from_table
def test_export_opens_with_from_pretrained(device: Device, spec: RunSpec) -> None:
    """Scenario A2, second half, after real training."""
    assert_export_opens(device.train(spec, steps=2, export=True, observe=False))
