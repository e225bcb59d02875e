"""Faults for runs of hundreds of steps, besides those that `Faulty` has."""

import os
from pathlib import Path

import torch

from .faults import Faulty


class LongRun(Faulty):
    def __init__(self, model, spec, context):
        factor = {"frozen": 0.0, "rate_one_percent": 1.01}.get(context.config, 1.0)
        super().__init__(model, spec.replace(lr=spec.rate * factor), context)
        self.steps, self.last_evaluation = 0, None

    def accumulate(self, micro_batches):
        loss = super().accumulate(micro_batches)
        if self.fault == "jittery":  # rounding errors of its own, as other kernels have
            for parameter in self.parameters.values():
                parameter.grad *= 1 + torch.randint(-1, 2, parameter.shape) * 2.0**-23
        return loss

    def step(self, batch):
        self.steps += 1
        if batch.index == 150 and self.fault == "diverges":
            self.model.norm.bias.data[0] = float("nan")
        if batch.index == 30 and self.fault == "raises":
            raise RuntimeError("the device fell over")
        return super().step(batch)

    def evaluate(self, batch):
        """The stale one evaluates with the weights of the evaluation before."""
        before, self.last_evaluation = self.last_evaluation, super().evaluate(batch)
        return before if before and self.fault == "stale_evaluation" else self.last_evaluation

    def close(self):
        if self.fault == "raises" and self.steps > 1 and "TESTBED_FREED" in os.environ:
            Path(os.environ["TESTBED_FREED"]).write_text(str(self.steps))
        super().close()
