"""Recomputing activations, or splitting an embedding, saves memory and changes nothing else."""

from __future__ import annotations

from collections.abc import Iterator

from truestep import RunSpec
from truestep.testing import Device, Scope, assert_loaded, assert_same, assert_that, cases
from truestep_suites.matrix import at_full, changed, sample, some_specs, variant_specs
from truestep_suites.themes import SAVE_AFTER, STEPS, in_turn, themed

Pair = tuple[RunSpec, RunSpec]


def _switched_off(scope: Scope, spec: RunSpec) -> RunSpec:
    return changed(scope, spec, recompute=False, serialization=1)


def on_and_off(scope: Scope) -> Iterator[Pair]:
    if not scope.config.has("recompute"):
        yield from ((spec.replace(recompute=True), spec) for spec in themed(scope, "plain"))
    themes = (*in_turn(scope, 1, "everything"), *in_turn(scope, -1, "dropout"), "awkward")
    varied = variant_specs(scope, *at_full(scope, "dropout", "awkward"))
    for spec in some_specs(scope, *themes) + sample(scope, varied, 1):
        if spec.recompute:
            yield spec, _switched_off(scope, spec)


@cases(on_and_off)
def test_on_equals_off(device: Device, spec: RunSpec, other_spec: RunSpec) -> None:
    """`device.train` has already required that blocks ran twice where they should."""
    on, off = device.train(spec, steps=STEPS), device.train(other_spec, steps=STEPS)
    is_off = not off.activity["recompute"]
    assert_that(is_off, off, "activity", "recompute", "happened in the run without it")
    assert_same(on, off, "recompute on with recompute off")


def both_ways(scope: Scope) -> Iterator[Pair]:
    for spec in themed(scope, *in_turn(scope, 1, "everything")) + sample(
        scope, themed(scope, *at_full(scope, "dropout", "awkward")), 1
    ):
        others = [_switched_off(scope, spec)]
        if scope.level == "full":
            others += [changed(scope, spec, recompute=False), changed(scope, spec, serialization=1)]
        for other in others:
            if other != spec:
                yield from ((spec, other), (other, spec))


@cases(both_ways)
def test_checkpoints_cross(device: Device, spec: RunSpec, other_spec: RunSpec) -> None:
    """Scenario A1, after real training, and between serialization factors too."""
    saving = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    resumed = device.train(
        other_spec.with_other_weights(), steps=STEPS - SAVE_AFTER, resume=saving.checkpoint
    )
    assert_loaded(resumed, saving.checkpoint)
    assert_same(resumed, saving[SAVE_AFTER:], "the run resumed the other way with an unbroken one")
