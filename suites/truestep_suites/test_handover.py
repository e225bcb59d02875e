"""Weights pass from plain PyTorch on a CPU to the target, and back, and training goes on."""

from __future__ import annotations

from truestep import RunSpec, Trace
from truestep.testing import (
    Device,
    Scope,
    assert_gradients_match,
    assert_handed_over,
    assert_updates_match,
    cases,
)
from truestep_suites.matrix import at_full, changed
from truestep_suites.themes import SAVE_AFTER, STEPS, in_turn, themed


def handed_over(scope: Scope) -> list[RunSpec]:
    return themed(scope, *in_turn(scope, 2, "awkward"), *at_full(scope, "plain", "everything"))


def judgeable(scope: Scope) -> list[RunSpec]:
    """Where the target cannot show its gradients, a plain SGD step reveals them."""
    shows = scope.config.has("gradients")
    return [
        spec if shows else changed(scope, spec.revealing_gradients()) for spec in handed_over(scope)
    ]


def for_the_cpu(spec: RunSpec) -> RunSpec:
    return RunSpec(spec.workload, optimizer="adamw", seed=spec.seed)


def assert_goes_on(continued: Trace, source: Trace) -> None:
    assert_handed_over(continued, source.checkpoint)
    assert_gradients_match(continued)
    if "gradients" in continued.features:
        assert_updates_match(continued)


@cases(judgeable)
def test_continue_from_the_cpu(device: Device, spec: RunSpec) -> None:
    source = device.cpu.train(for_the_cpu(spec), steps=SAVE_AFTER, save=True)
    assert_goes_on(device.train(spec.with_other_weights(), steps=2, start_from=source), source)


@cases(handed_over)
def test_continue_on_the_cpu(device: Device, spec: RunSpec) -> None:
    source = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    other = for_the_cpu(spec).with_other_weights()
    assert_goes_on(device.cpu.train(other, steps=2, start_from=source), source)
