"""The appliance's step lowers to Cerebras's IR. That is validate-only: no number comes of it."""

from __future__ import annotations

from truestep import RunSpec
from truestep.testing import Device, Scope, cases
from truestep_cerebras.checks.common import in_mode, steps_of, submit

NOTE = (
    "the lowering suite shows that a step lowers to Cerebras's IR (validate-only, offline); "
    "it computes nothing, and is no compile for a wafer, so only a cluster judges compiled "
    "operators"
)


def training(scope: Scope) -> list[RunSpec]:
    return [] if scope.config.name == "eager" else steps_of(scope, "validate_only")


@cases(training)
def test_the_step_lowers(device: Device, spec: RunSpec) -> None:
    device.notes.append(NOTE)
    submit(device, spec, "lower")


def evaluation(scope: Scope) -> list[RunSpec]:
    names = [spec.workload for spec in training(scope)]
    if scope.level == "quick" and not scope.chosen_workloads:
        names = [name for name in names if name == "awkward"]  # its BatchNorm differs there
    return [in_mode(scope, "validate_only", name) for name in names]


@cases(evaluation)
def test_evaluation_lowers(device: Device, spec: RunSpec) -> None:
    device.notes.append(NOTE)
    submit(device, spec, "lower", evaluate=True)
