"""Uses of the SDK that go wrong in silence. The trainer avoids them; a user's script may not."""

from __future__ import annotations

import dataclasses

import pytest

from truestep import Finding, RunSpec, Verdict
from truestep.testing import Device, Scope, cases
from truestep_cerebras.checks.common import expect, in_mode

# Each compares values that are copied, or are a few float32 operations apart.
LIMIT = 4 * 2.0**-23
TRAPS = {
    "mask_before_the_first_run": ("load", "live weights"),
    "mask_through_the_parent": ("load", "mask"),
    "file_overwritten_after_a_load": ("load", "weight"),
    "adam_state_from_torch": ("load", "beta1_power"),
    "sgd_with_dampening": ("update", "weight"),
    "loss_scale_on_the_cpu": ("gradient", "weight"),
}
CAUSES = {
    "mask_through_the_parent": ("mask_drawn_anew", "it is a new mask of the same sparsity"),
    "file_overwritten_after_a_load": ("read_lazily", "it holds what the file holds now"),
}


def once(scope: Scope) -> list[RunSpec]:
    return [scope.shape(RunSpec("probe"))] if scope.config.name == "eager" else []


@pytest.mark.parametrize("trap", TRAPS)
@cases(once, labels=False)
def test_trap(device: Device, spec: RunSpec, trap: str) -> None:
    (seen,) = device.call(spec, f"truestep_cerebras.traps:{trap}")
    stage, subject = TRAPS[trap]
    finding = Finding(stage, 0, subject, seen["error"], LIMIT, seen["factor"])
    if seen.get("fits_cause"):
        finding = dataclasses.replace(finding, cause=CAUSES[trap][0], hint=CAUSES[trap][1])
    device.report(trap, spec, Verdict([] if seen["error"] <= LIMIT else [finding], judged=1))


def slow(scope: Scope) -> list[RunSpec]:
    is_due = scope.config.name == "rehearsal" and scope.level == "full"
    return [in_mode(scope, "validate_only", "probe")] if is_due else []


@cases(slow, labels=False)
def test_a_failed_lowering_raises(device: Device, spec: RunSpec) -> None:
    (failure,) = device.call(spec, "truestep_cerebras.traps:failed_lowering")
    seen = {"lowering of lerp": "fails" if failure else "succeeds"}
    expect(device, spec, "activity", seen, {"lowering of lerp": "fails"})
    silent = Finding(
        "activity",
        0,
        "validate_only",
        detail="is silent",
        hint="the lowering fails, and its error is lost",
        cause="lowering_error_lost",
    )
    device.report("", spec, Verdict([silent] if failure.startswith("FalsePass") else [], judged=1))


def before_a_wafer(scope: Scope) -> list[RunSpec]:
    is_due = scope.config.name == "appliance"
    return [in_mode(scope, "validate_only", "probe")] if is_due else slow(scope)


@cases(before_a_wafer, labels=False)
def test_a_weight_detaches(device: Device, spec: RunSpec) -> None:
    (failure,) = device.call(spec, "truestep_cerebras.traps:detached_weight")
    attached = Finding(
        "activity",
        0,
        "detach",
        detail="leaves the weight in the graph",
        hint="the SDK's Parameter.detach returns the parameter itself",
        cause="weight_stays_attached",
    )
    other = Finding("activity", 0, "step", detail=f"does not lower: {failure}")
    findings = [attached if "it stays attached" in failure else other] if failure else []
    device.report("", spec, Verdict(findings, judged=1))
