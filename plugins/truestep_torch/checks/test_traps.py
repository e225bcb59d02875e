"""Faults of a device that the trainer works round, so that they hide no other.

A user's script has no such care, so each one fails a case of its own here.
"""

from __future__ import annotations

from truestep import Finding, RunSpec, Verdict, WorkerError
from truestep.testing import Device, Scope, cases
from truestep_torch.plugin import device_kind

__tracebackhide__ = True


def once(scope: Scope) -> list[RunSpec]:
    """On the first configuration of a device that is not the CPU, whatever the models."""
    selection = scope.selection
    if device_kind(selection.target, selection.options).partition(":")[0] == "cpu":
        return []
    able = [own for own in scope.siblings() if not own.lacks_devices(own.replicas)]
    if not able or able[0].name != scope.name:
        return []
    return [scope.shape(RunSpec(next(iter(scope.chosen_workloads), "gpt")))]


@cases(once, labels=False)
def test_tied_weights_stay_tied_on_the_device(device: Device, spec: RunSpec) -> None:
    is_tied = all(device.call(spec, "truestep_torch.traps:stays_tied"))
    untied = Finding(
        *("start", 0, "tied weight"),
        detail="is two parameters after model.to(device)",
        hint="torch cannot swap the device's tensors into the CPU's parameters, so it makes new "
        "ones; see aten::_has_compatible_shallow_copy_type",
        kind="untied",
        cause="untied_by_the_move",
    )
    device.report("", spec, Verdict([] if is_tied else [untied], judged=1))


@cases(once, labels=False)
def test_a_checkpoint_loads_onto_the_device(device: Device, spec: RunSpec) -> None:
    # What ends this call is no fault of the load.
    device.call(spec, "truestep_torch.traps:loads_back", onto_the_device=False)
    try:
        problems = device.call(spec, "truestep_torch.traps:loads_back", onto_the_device=True)
    except WorkerError as error:
        problems = [f"does not open: {str(error).splitlines()[0]}"]
    findings = [
        Finding(
            *("load", 0, "torch.load"),
            detail=problem,
            hint="the device cannot restore a storage, so only map_location='cpu' works",
            kind="does_not_open",
            cause="loads_only_onto_the_cpu",
        )
        for problem in dict.fromkeys(filter(None, problems))
    ]
    device.report("", spec, Verdict(findings, judged=1))
