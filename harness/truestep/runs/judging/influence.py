"""Whether a target keeps a model's predictions from what they must not see."""

from __future__ import annotations

from truestep.findings import Verdict
from truestep.protocol.influence import ProbeInfluence
from truestep.runs.judging.device import Device
from truestep.spec import RunSpec


def assert_nothing_leaks(device: Device, spec: RunSpec) -> int:
    """No prediction moves with its own target, another document, padding or another row.

    What a model may mean to do fails only if it does not do the same on the CPU. Return how many
    predictions were probed, which is none for a model that looks up no tokens.
    """
    __tracebackhide__ = True
    device.require_operators()
    (found,) = device.ask(spec, ProbeInfluence())
    verdict = Verdict(judged=found.predictions, sights=found.sights)
    is_open = any(not leak.is_failure for leak in found.leaks)
    plain = RunSpec(spec.workload, micro_batch=spec.micro_batch, seed=spec.seed)
    own = device.cpu.ask(plain, ProbeInfluence())[0].leaks if is_open else ()
    for leak in found.leaks:
        if leak.is_failure or not (leak.excuse or any(o.question == leak.question for o in own)):
            verdict.findings.append(leak.finding(found.model))
        else:
            device.notes.append(f"in {spec.workload}, {leak.note}")
    device.report("", spec, verdict)
    return found.predictions
