"""The few cases that tell the most of a model too large for the other suites' quick level."""

from __future__ import annotations

from truestep import RunSpec
from truestep.testing import (
    Device,
    Scope,
    assert_buffers_match,
    assert_gradients_match,
    assert_loaded,
    assert_same,
    assert_updates_match,
    cases,
)
from truestep_suites.matrix import changed
from truestep_suites.themes import GROUPS, RECOMPUTE, Theme

TELLING = Theme(RunSpec(optimizer="adamw", lr=1e-4), ({"accumulation": 2}, GROUPS, RECOMPUTE))


def large(scope: Scope) -> list[RunSpec]:
    specs = [TELLING.fit(scope, name) for name in scope.chosen_workloads if scope.is_large(name)]
    # Recompute counts BatchNorm's statistics twice on most stacks, which the small models show.
    return [s.replace(recompute=False) if scope.has_trait(s, "buffers") else s for s in specs]


def judgeable(scope: Scope) -> list[RunSpec]:
    shows = scope.config.has("gradients")
    return [s if shows else changed(scope, s.revealing_gradients()) for s in large(scope)]


@cases(judgeable)
def test_loss_gradients_and_update(device: Device, spec: RunSpec) -> None:
    """Two steps, since Adam's first shows little more than the gradient's sign."""
    trace = device.train(spec, steps=2)
    assert_gradients_match(trace)
    if device.config.has("gradients"):
        assert_updates_match(trace)
    if "buffers" in trace.workload.traits:
        assert_buffers_match(trace)


@cases(large)
def test_resume(device: Device, spec: RunSpec) -> None:
    saving = device.train(spec, steps=2, save=[1], observe=False)
    other = spec.with_other_weights()
    resumed = device.train(other, steps=1, resume=saving.checkpoint, observe=False)
    assert_loaded(resumed, saving.checkpoint)
    assert_same(resumed, saving[1:], "the resumed run with an unbroken one")
