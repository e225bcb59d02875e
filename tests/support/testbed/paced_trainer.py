"""PACE gives a step's seconds, PACED_SDK the version, and PACED_FAULT a fault to plant."""

import dataclasses
import os
import time

import truestep

from .faults import Faulty


class Paced(Faulty):
    def __init__(self, model, spec, context):
        fault = os.environ.get("PACED_FAULT", "none")
        super().__init__(model, spec, dataclasses.replace(context, config=fault))

    @classmethod
    def backend(cls, site):
        versions = {"sdk": os.environ["PACED_SDK"]}
        return truestep.Backend("testbed", False, "PyTorch with paced steps", versions)

    def step(self, batch):
        end = time.perf_counter() + float(os.environ["PACE"])
        loss = super().step(batch)
        time.sleep(max(0, end - time.perf_counter()))
        return loss
