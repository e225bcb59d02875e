"""A healthy target in whose worker time passes only as its steps say."""

import time

from .odd import Appliance

NOW = [0.0]
time.perf_counter = lambda: NOW[0]


class Clockwork(Appliance):
    def __init__(self, model, spec, context):
        super().__init__(model, spec, context)
        NOW[0] += 7

    def _train(self, batch):
        NOW[0] += 0.1 + 0.01 * self.spec.micro_batch + 30 * (batch.index == 0)
        return super()._train(batch)

    def peak_memory(self):
        return 1000 * self.spec.micro_batch
