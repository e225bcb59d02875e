"""Nothing is lost through a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator

import pytest

from truestep import RunSpec
from truestep.testing import (
    Device,
    Scope,
    assert_export_opens,
    assert_loaded,
    assert_same,
    assert_saves_change_nothing,
    assert_that,
    assert_updates_match,
    cases,
)
from truestep_suites.matrix import (
    at_full,
    changed,
    runnable,
    sample,
    some_specs,
    specs,
    variant_specs,
)
from truestep_suites.themes import SAVE_AFTER, STEPS, in_turn, themed

REST = STEPS - SAVE_AFTER
RESUMED = "the resumed run with an unbroken one"


def with_random_state(scope: Scope) -> list[RunSpec]:
    """Starting a process is slow, so one configuration may do it for all."""
    siblings = [s for s in scope.siblings() if runnable(s, themed(s, "dropout"))]
    if not siblings:
        return themed(scope, "everything")
    # The last of many leaves the fewest libraries to import again.
    chosen = siblings[-1] if scope.shares_checks else siblings[0]
    if (scope.level == "quick" or scope.shares_checks) and chosen.name != scope.name:
        return []
    return runnable(scope, themed(scope, "dropout")) or themed(scope, "everything")


@pytest.mark.truestep_new_process
@cases(with_random_state)
def test_resume_in_a_new_process(device: Device, spec: RunSpec) -> None:
    """It comes first, so that the worker that it replaces has imported little."""
    saving = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    resumed = device.train(
        spec.with_other_weights(), steps=REST, resume=saving.checkpoint, new_process=True
    )
    assert_loaded(resumed, saving.checkpoint)
    assert_same(resumed, saving[SAVE_AFTER:], RESUMED)


def resumable(scope: Scope) -> Iterator[RunSpec]:
    yield from themed(scope, *in_turn(scope, 2, "everything"), "awkward", "fp16", "probe")
    yield from themed(scope, *in_turn(scope, 0, "dropout"))
    yield from sample(scope, specs(scope) + variant_specs(scope, *at_full(scope, "dropout")), 1)
    if scope.compiles:  # these graphs are built anyway
        yield from themed(scope, "plain")


@cases(resumable)
def test_resume_continues_the_same_run(device: Device, spec: RunSpec) -> None:
    """Weights with their ties, frozen tensors, optimizer, schedule, loss scale, data and step."""
    unbroken = device.train(spec, steps=STEPS)
    saving = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    resumed = device.train(spec.with_other_weights(), steps=REST, resume=saving.checkpoint)
    assert_loaded(resumed, saving.checkpoint)
    assert_same(resumed, unbroken[SAVE_AFTER:], RESUMED)


@cases(resumable)
def test_saving_disturbs_nothing(device: Device, spec: RunSpec) -> None:
    saving = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    assert_saves_change_nothing(saving)
    assert_same(saving, device.train(spec, steps=STEPS), "a run that saves with one that does not")


@cases(lambda scope: themed(scope, *in_turn(scope, 1, "awkward"), *at_full(scope, "fp16")))
def test_resume_into_a_trainer_that_has_trained(device: Device, spec: RunSpec) -> None:
    saving = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    resumed = device.train(
        spec.with_other_weights(), steps=REST, resume=saving.checkpoint, steps_before_load=2
    )
    assert_loaded(resumed, saving.checkpoint)
    assert_same(resumed, saving[SAVE_AFTER:], RESUMED)


def on_other_ranks(scope: Scope) -> Iterator[tuple[RunSpec, RunSpec]]:
    """Each change of ranks starts new processes, so this is for the full level."""
    for spec in themed(scope, *at_full(scope, "probe")):
        if spec.replicas > 1:
            fewer = spec.replace(replicas=spec.replicas // 2)
            rows = fewer.replicas * spec.micro_batch
            yield spec, fewer.replace(accumulation=spec.global_batch // rows)


@cases(on_other_ranks, needs=["resharding"])
def test_resume_on_another_number_of_ranks(
    device: Device, spec: RunSpec, other_spec: RunSpec
) -> None:
    saving = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    resumed = device.train(other_spec.with_other_weights(), steps=REST, resume=saving.checkpoint)
    assert_loaded(resumed, saving.checkpoint)
    assert_same(resumed, saving[SAVE_AFTER:], RESUMED)


def across_releases(scope: Scope) -> list[RunSpec]:
    return runnable(scope, specs(scope, "everything", "awkward", "fp16", "probe"))


@cases(lambda scope: across_releases(scope) if scope.save_to else [])
def test_save_for_another_release(device: Device, spec: RunSpec) -> None:
    saving = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    assert_saves_change_nothing(saving)
    device.keep(saving)


@cases(lambda scope: across_releases(scope) if scope.resume_from else [])
def test_resume_from_another_release(device: Device, spec: RunSpec) -> None:
    """The old release may have trained wrongly, so the CPU judges what follows the load."""
    saving = device.fetch(spec)
    resumed = device.train(saving.spec.with_other_weights(), steps=REST, resume=saving.checkpoint)
    assert_loaded(resumed, saving.checkpoint)
    if device.config.has("gradients"):
        assert_updates_match(resumed)
    else:
        assert_same(resumed, saving[SAVE_AFTER:], "the resumed run with the earlier release's")


@cases(lambda scope: some_specs(scope, *in_turn(scope, 3, "awkward"), "probe"))
def test_weights_only_load(device: Device, spec: RunSpec) -> None:
    """The step restarts at 0 with a new optimizer, and training goes on from those weights."""
    saving = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    tuned = device.train(
        spec.with_other_weights(), steps=2, resume=saving.checkpoint, weights_only=True
    )
    assert_loaded(tuned, saving.checkpoint)
    if device.config.has("gradients") or spec.workload == "probe":
        assert_updates_match(tuned)


@cases(lambda scope: themed(scope, "awkward"), needs=["never_overwrites"])
def test_two_saves_at_one_step_both_open(device: Device, spec: RunSpec) -> None:
    saving = device.train(spec, steps=2, save=[2, 2])
    first, second = saving.checkpoints
    cause = "a checkpoint's name depends on the step alone"
    otherwise = "took the first one's name"
    assert_that(first.path != second.path, saving, "save", "checkpoint", otherwise, cause)
    for checkpoint in (first, second):
        assert_loaded(device.train(spec.with_other_weights(), 0, resume=checkpoint), checkpoint)


@cases(lambda scope: themed(scope, *in_turn(scope, 0, "awkward")), needs=["checkpoint_listing"])
def test_latest_is_chosen_by_number(device: Device, spec: RunSpec) -> None:
    """As text, 9 comes after 10."""
    saving = device.train(spec, steps=10, save=[9, 10], observe=False)
    listed = [path.name for path in saving.checkpoint.listed_after or ()]
    is_last = listed[-1:] == [saving.checkpoint.path.name]
    cause = "the names are sorted as text" if listed[1:] and listed == sorted(listed) else ""
    otherwise = f"is not step 10's, among {listed}"
    assert_that(is_last, saving, "load", "latest checkpoint", otherwise, cause)


def exportable(scope: Scope) -> Iterator[RunSpec]:
    for spec in themed(scope, *in_turn(scope, 2, "everything"), *at_full(scope, "bf16")):
        if scope.has_trait(spec, "export"):
            yield spec
            if scope.level == "full" and not scope.shares_checks:
                others = [(on, factor) for on in (False, True) for factor in (1, 2)]
                yield from runnable(
                    scope, (changed(scope, spec, recompute=on, serialization=f) for on, f in others)
                )


def unstarted(scope: Scope) -> list[RunSpec]:
    return [
        *(list(exportable(scope)) or themed(scope, *in_turn(scope, 2, "everything"))),
        *sample(scope, variant_specs(scope, *at_full(scope, "dropout")), 1),
    ]


@cases(unstarted)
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


@cases(exportable, needs=["export"])
def test_export_opens_with_from_pretrained(device: Device, spec: RunSpec) -> None:
    """Scenario A2, second half, after real training."""
    assert_export_opens(device.train(spec, steps=2, export=True, observe=False))
