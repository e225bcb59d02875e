"""Targets that leave something unjudged."""

import dataclasses

from truestep import Target, hookimpl
from truestep_torch.plugin import EAGER


def _no_plain_gpt(spec):
    return "it cannot" if (spec.workload, spec.optimizer) == ("gpt", "sgd") else None


@hookimpl
def truestep_targets():
    def config(name, **changes):
        return dataclasses.replace(EAGER, name=name, variants={}, **changes)

    configs = (
        *map(config, ("healthy", "slots", "raises")),
        config("unable", refuse=lambda spec: "it cannot" if spec.workload == "probe" else None),
        config("picky", refuse=_no_plain_gpt),
        config("partial", unjudged={"muon": "no rule for it"}, caveat="nothing was offloaded"),
    )
    return [Target("gappy", "", "testbed.gappy_trainer:Gappy", configs)]
