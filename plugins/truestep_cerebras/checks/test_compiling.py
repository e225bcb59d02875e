"""The cluster compiles the appliance's step, and takes none."""

from __future__ import annotations

from truestep import RunSpec
from truestep.testing import Device, Scope, cases
from truestep_cerebras.checks.common import steps_of, submit


def on_a_cluster(scope: Scope) -> list[RunSpec]:
    return steps_of(scope, "compile_only") if scope.config.name == "compile_only" else []


@cases(on_a_cluster)
def test_the_step_compiles(device: Device, spec: RunSpec) -> None:
    submit(device, spec, "compile")
