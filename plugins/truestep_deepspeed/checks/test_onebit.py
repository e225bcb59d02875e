"""Scenario B: momentum masks and checkpoints of 1-bit LAMB and 1-bit Adam, in fp16."""

from __future__ import annotations

from typing import Any, Mapping

import pytest

from truestep import Finding, RunSpec, Verdict
from truestep.testing import Device, Scope, cases


def without_zero(scope: Scope) -> list[RunSpec]:
    """These optimizers do their own reduction, so they run with no ZeRO and several ranks."""
    spec = scope.shape(RunSpec("probe", "fp16", loss_scaling="dynamic"), pinned=False)
    return [spec] if scope.config.name == "zero0" and spec.replicas > 1 else []


pytestmark = [pytest.mark.parametrize("kind", ["lamb", "adam"]), cases(without_zero, labels=False)]


class Scenario:
    def __init__(self, device: Device, spec: RunSpec, kind: str) -> None:
        self.device, self.spec, self.kind = device, spec, kind
        self.ranks = device.call(spec, "truestep_deepspeed.onebit:scenario", kind=kind)
        device.notes += self.ranks[0]["notes"]

    def expect(self, stage: str, moment: str, **expected: Any) -> None:
        """On every rank; an expected value may be a function of what that rank saw."""
        __tracebackhide__ = True
        findings = []
        for rank, seen in enumerate(self.ranks):
            for key, wanted in expected.items():
                value = wanted(seen) if callable(wanted) else wanted
                if seen[moment][key] != value:
                    detail = f"is {seen[moment][key]}, not {value} ({moment})"
                    findings.append(Finding(stage, 0, key, rank=rank, detail=detail))
        self.device.report(f"1-bit {self.kind}", self.spec, Verdict(findings, len(expected)))

    def expect_compressed(self, moment: str) -> None:
        """Without error buffers to lose, the checks of a load would prove nothing."""
        __tracebackhide__ = True

        def some(seen: Mapping[str, Any]) -> Any:
            return seen[moment]["error_buffers"] or "more than 0"

        self.expect("activity", moment, compressed=True, error_buffers=some)


@pytest.fixture
def scenario(device: Device, spec: RunSpec, kind: str) -> Scenario:
    return Scenario(device, spec, kind)


def test_a_save_leaves_the_mask_unchanged(scenario: Scenario) -> None:
    scenario.expect_compressed("trained")
    scenario.expect("save", "saved", mask_rows=[0], mask_sum=10)


def test_the_new_runs_mask_stays(scenario: Scenario) -> None:
    scenario.expect_compressed("other_mask before")
    scenario.expect(
        "load",
        "other_mask",
        mask_rows=[1],
        mask_sum=10,
        error_buffers=0,
        compressed=True,
        scaling_coeff=lambda seen: seen["saved"]["scaling_coeff"],
    )


def test_a_later_freeze_step_returns_to_warm_up(scenario: Scenario, kind: str) -> None:
    scenario.expect_compressed("no_mask before")
    reset = {"lamb_coeff_freeze": [0, 0], "last_factor": [1, 1]} if kind == "lamb" else {}
    scenario.expect(
        "load",
        "no_mask",
        mask_rows=None,
        error_buffers=0,
        compressed=False,
        scaling_coeff=[None, None],
        **reset,
    )


def test_momentum_is_zero_exactly_outside_the_mask(scenario: Scenario) -> None:
    scenario.expect_compressed("trained")
    scenario.expect("mask", "trained", momentum_rows=[0], live_momentum=10)
