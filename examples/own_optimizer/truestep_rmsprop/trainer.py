"""The trainer of the `cpu` target, with torch's RMSprop in its table of optimizers."""

from functools import partial

import torch

from truestep_torch.trainer import TorchTrainer


class RmspropTrainer(TorchTrainer):
    def optimizer_builders(self):
        rmsprop = partial(torch.optim.RMSprop, alpha=self.spec.betas[1], eps=self.spec.eps)
        return {**super().optimizer_builders(), "rmsprop": rmsprop}
