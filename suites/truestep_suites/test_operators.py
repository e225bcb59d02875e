"""Each of the target's kernels gives the right result for the inputs that it really gets."""

from __future__ import annotations

import pytest

from truestep import RunSpec
from truestep.testing import (
    Device,
    assert_built_operators_match,
    assert_draws_are_random,
    assert_every_operator_matches,
    assert_operators_match,
    assert_repeats_agree,
)
from truestep_suites.table import from_table

pytestmark = pytest.mark.truestep_rehearsed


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
    if (trace := device.train(spec, steps=1)).compiled:  # though its plugin does not say so
        plain = spec.replace(precision="fp32").revealing_gradients()
        assert_built_operators_match(device.train(plain, steps=1))
    else:
        assert_every_operator_matches(trace)


@from_table
def test_compiled_operators(device: Device, spec: RunSpec) -> None:
    """Each operator and its gradient, as the target's compiler builds them for fixed sizes."""
    assert_built_operators_match(device.train(spec, steps=1))


@from_table
def test_operators_of_any_size(device: Device, spec: RunSpec) -> None:
    """The same, built with symbolic sizes."""
    assert_built_operators_match(device.train(spec, steps=1), symbolic=True)


@from_table
def test_random_operators(device: Device, spec: RunSpec) -> None:
    """Each one's distribution, its independence within and between calls, and its seed."""
    assert_draws_are_random(device, spec)


@from_table
def test_soak(device: Device, spec: RunSpec, request: pytest.FixtureRequest) -> None:
    """Repeated calls and steps give the same results, in this case's share of `--truestep-soak`."""
    cases = sum(item.name.startswith("test_soak[") for item in request.session.items)
    assert_repeats_agree(device, spec, device.soak / cases)
