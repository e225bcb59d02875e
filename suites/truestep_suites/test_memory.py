"""The device gives back what a step takes."""

from __future__ import annotations

from truestep import RunSpec
from truestep.testing import Device, assert_memory_is_steady
from truestep_suites.table import from_table


@from_table
def test_memory_is_steady(device: Device, spec: RunSpec) -> None:
    """Memory in use stops growing, and the operators that go through the host are listed."""
    assert_memory_is_steady(device, spec)
