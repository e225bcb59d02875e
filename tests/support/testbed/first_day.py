"""A target that tells what its workers see, and one whose calls cannot be seen."""

import dataclasses

from truestep import Config, Target, hookimpl, known_devices
from truestep_torch.plugin import CPU


@hookimpl
def truestep_targets():
    hidden = (Config("default", from_stack=("accumulation", "gradients"), compiles=True),)
    return [
        dataclasses.replace(CPU, name="telling", trainer="testbed.first_day_trainer:Telling"),
        Target("opaque", "shows no calls", "truestep_torch.trainer:TorchTrainer", hidden),
    ]


@hookimpl
def truestep_devices():
    return known_devices("cpu")
