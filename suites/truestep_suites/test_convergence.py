"""Over hundreds of steps on real text, the target learns as a CPU does."""

from __future__ import annotations

from truestep import RunSpec
from truestep.testing import Device, assert_converges
from truestep_suites.table import from_table

EVALUATE_EVERY = 25
RESUME_AFTER = 75
"""Early, while the rate is still high enough for a lost state to show."""


@from_table
def test_learns_as_the_cpu_does(device: Device, spec: RunSpec) -> None:
    """Scenarios C5 and C6."""
    device.profile(spec)
    assert_converges(device, spec, evaluate_every=EVALUATE_EVERY, resume_after=RESUME_AFTER)
