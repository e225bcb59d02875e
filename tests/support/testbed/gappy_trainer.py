import dataclasses

import torch

from truestep_torch.trainer import TorchTrainer


class Gappy(TorchTrainer):
    def __init__(self, model, spec, context):
        self.flaw = context.config
        if self.flaw == "raises" and spec.workload == "probe":
            raise RuntimeError("no probes")
        super().__init__(model, spec, dataclasses.replace(context, config="eager"))

    def optimizer_state(self):
        state = super().optimizer_state()
        if self.flaw != "slots" or not state:
            return state
        return {"m": {name: torch.ones_like(value) for name, value in state["exp_avg"].items()}}
