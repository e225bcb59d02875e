"""What the checks share."""

from __future__ import annotations

from typing import Any, Mapping

from truestep import Finding, RunSpec, Verdict
from truestep.testing import Device, Mismatch, Scope

__tracebackhide__ = True

_COSINE: Mapping[str, Any] = {"schedule": "cosine", "groups": True}
# Between them, these have every optimizer and setting that the appliance offers.
_STEPS: Mapping[str, Mapping[str, Any]] = {
    "bert": {"optimizer": "adamw", "clip": 0.05, **_COSINE},
    "gpt": {},
    "gpt2": {"optimizer": "adamw", "sparsity": 1},
    "gpt_unit": {},
    "awkward": {"optimizer": "momentum", "groups": True, "clip": 1000.0},
    "probe": {"optimizer": "lamb", **_COSINE},
    "branching": {},
}


def in_mode(scope: Scope, mode: str, workload: str, **settings: Any) -> RunSpec:
    """A spec for a job in a process of its own. The CSX backend has no plain fp32."""
    return scope.shape(RunSpec(workload, "bf16", **settings)).with_variant("mode", mode)


def steps_of(scope: Scope, mode: str) -> list[RunSpec]:
    """A step of each workload; at the full level, one with each optimizer and every setting."""
    specs = []
    for name in scope.chosen_workloads or _STEPS:
        specs.append(in_mode(scope, mode, name, **_STEPS.get(name, {"optimizer": "adamw"})))
        for optimizer in ("sgd", "momentum", "adamw", "lamb") if scope.level == "full" else ():
            is_sparse = name in _STEPS and optimizer in ("momentum", "adamw")
            rest = {"clip": 0.05, "sparsity": 1 if is_sparse else None, **_COSINE}
            specs.append(in_mode(scope, mode, name, optimizer=optimizer, **rest))
    return specs


def look(device: Device, spec: RunSpec, function: str, **arguments: Any) -> dict[str, Any]:
    return dict(device.call(spec, f"truestep_cerebras.runner:{function}", **arguments)[0])


def submit(device: Device, spec: RunSpec, verb: str, **arguments: Any) -> dict[str, Any]:
    """Have the SDK accept the step without taking it, which is scenario E1."""
    seen = look(device, spec, "without_a_step", **arguments)
    if "rejected" in seen:
        raise Mismatch(f"the step does not {verb} ({spec.describe()})\n  {seen['rejected']}")
    expect(device, spec, "save", seen, {"steps": 0, "checkpoints": []})
    if spec.sparsity is not None:
        expect(device, spec, "activity", seen, {"sparse": True})
    return seen


def expect(
    device: Device, spec: RunSpec, stage: str, seen: Mapping[str, Any], right: Mapping[str, Any]
) -> None:
    findings = [
        Finding(stage, 0, name, detail=f"is {seen[name]!r}, not {value!r}")
        for name, value in right.items()
        if seen[name] != value
    ]
    device.report("", spec, Verdict(findings, len(right)))
