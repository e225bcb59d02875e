"""Each of the target's kernels gives the right result for the inputs that it really gets."""

from __future__ import annotations

from truestep import RunSpec
from truestep.testing import Device, assert_every_operator_matches, assert_operators_match
from truestep_suites.table import from_table


@from_table
def test_operators(device: Device, spec: RunSpec) -> None:
    """Every call of a step: forward, backward and optimizer."""
    device.require_operators()
    assert_operators_match(device.train(spec, steps=2))


@from_table
def test_other_operators(device: Device, spec: RunSpec) -> None:
    """Common operators that the built-in models do not call, and the fused optimizers."""
    device.require_operators()
    assert_operators_match(device.train(spec, steps=1), tour=True)


@from_table
def test_every_operator(device: Device, spec: RunSpec) -> None:
    """Every operator that OpInfo reaches, in each type, and in sizes and layouts that it lacks."""
    device.require_operators()
    assert_every_operator_matches(device.train(spec, steps=1))
