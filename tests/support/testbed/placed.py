"""A plugin whose target is `cpu`, and says where Slurm put its ranks."""

import dataclasses

from truestep import hookimpl
from truestep_torch.plugin import CPU


@hookimpl
def truestep_targets():
    return [dataclasses.replace(CPU, name="placed", trainer="testbed.placed_trainer:Placed")]
