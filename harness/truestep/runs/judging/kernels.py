"""The operator check as a case asks for it: by itself, or to explain another check's failure."""

from __future__ import annotations

import dataclasses

from truestep.findings import Finding
from truestep.protocol.requests import Logging, Plan
from truestep.trace import Trace

COMPILES = "it compiles its step, so its operators cannot be seen one by one"
EXPLAINED = ("gradients", "buffers", "updates")
"""The checks whose failure a wrong kernel may explain."""


def for_the_suite(trace: Trace, tour: bool) -> Logging:
    """What the operator suite logs, apart from a tour: the first step whole.

    It logs the second's update too, if the optimizer has a state by then.
    """
    first = trace.steps[0].number
    if tour:
        return Logging(tour=tuple(dict.fromkeys(("fp32", trace.spec.precision))))
    has_state = trace.spec.optimizer != "sgd" and len(trace.steps) > 1
    return Logging((first,), (first + 1,) * has_state)


def for_a_failure(check: str, first: Finding) -> Logging | None:
    if check not in EXPLAINED or first.stage in ("start", "activity"):
        return None
    return Logging(updates=(first.step,)) if check == "updates" else Logging((first.step,))


def plan_with(logging: Logging, trace: Trace, plan: Plan) -> Plan:
    """The plan that repeats the run of `trace` as far as the last step that is logged."""
    last = max((*logging.whole, *logging.updates), default=trace.start.step + 1)
    rounds = -(-(last - trace.start.step) // trace.spec.device_iterations)
    steps = min(plan.steps, rounds * trace.spec.device_iterations)
    return dataclasses.replace(
        plan,
        steps=steps,
        save=tuple(step for step in plan.save if step < steps),
        evaluate=tuple(step for step in plan.evaluate if step < steps),
        export=False,
        new_process=False,
        tape=False,
        feed=None,
        calls=logging,
    )
