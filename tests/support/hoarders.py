"""Trainers whose memory grows for a while, or only seems to."""

import collections

import torch

from truestep_torch.trainer import TorchTrainer


class Holding(TorchTrainer):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.kept, self.steps = [], 0

    def step(self, batch):
        self.steps += 1
        self.hold()
        return super().step(batch)


class Recent(Holding):
    """Keeps the tensors of its last 100 steps."""

    def hold(self):
        self.kept = collections.deque([*self.kept, torch.ones(99)], maxlen=100)


class LateWorkspace(Holding):
    def hold(self):
        self.kept += [torch.ones(9999)] * (self.steps == 9)


class Cycles(Holding):
    """Leaves garbage that only Python's collector frees."""

    def hold(self):
        ring = [torch.ones(9999)]
        ring.append(ring)


class Sawtooth(Holding):
    def hold(self):
        self.kept = [*self.kept, torch.ones(99)] * bool(self.steps % 25)


class EveryTenth(Holding):
    def hold(self):
        self.kept += [torch.ones(2560)] * (self.steps % 10 == 0)


class Blind(TorchTrainer):
    def memory_in_use(self):
        return None


class Wordy(TorchTrainer):
    def memory_in_use(self):
        return "2 GiB"
