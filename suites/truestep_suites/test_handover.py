"""Weights pass from plain PyTorch on a CPU to the target, and back, and training goes on."""

from __future__ import annotations

import pytest

from truestep import RunSpec, Trace
from truestep.testing import (
    Device,
    assert_gradients_match,
    assert_handed_over,
    assert_updates_match,
)
from truestep_suites.table import from_table
from truestep_suites.themes import SAVE_AFTER, STEPS

pytestmark = pytest.mark.truestep_rehearsed


def for_the_cpu(spec: RunSpec) -> RunSpec:
    return RunSpec(spec.workload, optimizer="adamw", seed=spec.seed)


def assert_goes_on(continued: Trace, source: Trace) -> None:
    assert_handed_over(continued, source.checkpoint)
    assert_gradients_match(continued)
    if "gradients" in continued.features:
        assert_updates_match(continued)


@from_table
def test_continue_from_the_cpu(device: Device, spec: RunSpec) -> None:
    source = device.cpu.train(for_the_cpu(spec), steps=SAVE_AFTER, save=True)
    assert_goes_on(device.train(spec.with_other_weights(), steps=2, start_from=source), source)


@from_table
def test_continue_on_the_cpu(device: Device, spec: RunSpec) -> None:
    source = device.train(spec, steps=STEPS, save=[SAVE_AFTER])
    other = for_the_cpu(spec).with_other_weights()
    assert_goes_on(device.cpu.train(other, steps=2, start_from=source), source)
