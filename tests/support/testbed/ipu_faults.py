"""The IPU plugin, with mistakes that PopTorch lets pass in silence."""

import dataclasses

from truestep_ipu.trainer import IpuTrainer


class FaultyIpu(IpuTrainer):
    def __init__(self, model, spec, context):
        self.fault = context.config
        if self.fault == "serialization_off":
            spec = spec.replace(serialization=1)
        super().__init__(model, spec, dataclasses.replace(context, config="pipelined"))

    def training_options(self):
        options = super().training_options()
        if self.fault == "summed":
            options.Training.accumulationAndReplicationReductionType(
                self.poptorch.ReductionType.Sum
            )
        if self.fault == "recompute_off":
            options._Popart.set("autoRecomputation", 0)
        return options

    def advance_schedule(self):
        if self.fault == "stuck_rate":
            self.schedule.step()
        else:
            super().advance_schedule()

    def load(self, path, weights_only):
        random_before = self.executor.rng_state
        progress = super().load(path, weights_only)
        if self.fault == "random_lost":
            self.executor.rng_state = random_before
        return progress

    def prune(self, masks):
        if self.fault != "never_uploaded":
            return super().prune(masks)
        for name, mask in masks.items():
            self.model.get_buffer(f"{name}_mask").copy_(mask)
