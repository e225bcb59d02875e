"""The few cases that tell the most of a model too large for the other suites' quick level."""

from __future__ import annotations

from truestep import RunSpec
from truestep.testing import (
    Device,
    assert_buffers_match,
    assert_gradients_match,
    assert_loaded,
    assert_same,
    assert_updates_match,
)
from truestep_suites.table import from_table


@from_table
def test_loss_gradients_and_update(device: Device, spec: RunSpec) -> None:
    """Two steps, since Adam's first shows little more than the gradient's sign."""
    trace = device.train(spec, steps=2)
    assert_gradients_match(trace)
    if device.config.has("gradients"):
        assert_updates_match(trace)
    if "buffers" in trace.workload.traits:
        assert_buffers_match(trace)


@from_table
def test_resume(device: Device, spec: RunSpec) -> None:
    saving = device.train(spec, steps=2, save=[1], observe=False)
    other = spec.with_other_weights()
    resumed = device.train(other, steps=1, resume=saving.checkpoint, observe=False)
    assert_loaded(resumed, saving.checkpoint)
    assert_same(resumed, saving[1:], "the resumed run with an unbroken one")
