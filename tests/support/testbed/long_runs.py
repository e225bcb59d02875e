"""A plugin whose targets are for the convergence suite."""

import dataclasses
import itertools

from truestep import Config, Target, hookimpl
from truestep_torch.plugin import EAGER

FAULTS = (
    "stuck_rate",
    "optimizer_lost",
    "frozen",
    "position_lost",
    "schedule_lost",
    "rate_one_percent",
    "stale_evaluation",
    "diverges",
)


@hookimpl
def truestep_targets():
    names = ("jittery", "healthy", *FAULTS, "raises")
    return [
        Target(
            "long_run",
            "plain PyTorch with one fault to a configuration, and two without",
            "testbed.long_run_faults:LongRun",
            tuple(
                dataclasses.replace(EAGER, name=name, variants={}, takes=(share,))
                for name, share in zip(names, itertools.cycle(("converge_plain", "converge_unit")))
            ),
        ),
        Target(
            "bare",
            "has neither evaluation nor schedules, and fetches every second loss",
            "testbed.odd:Appliance",
            (Config("default"),),
        ),
    ]
