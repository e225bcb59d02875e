"""After a number in the model has changed, the cache still gives the old executable.

Read from PopART 3.4's source, and so far run only on truestep's emulator.
"""

import tempfile

import poptorch
import torch


class Times(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, rows):
        return rows * self.factor


with tempfile.TemporaryDirectory() as cache:
    for factor in (2.0, 3.0):
        options = poptorch.Options().enableExecutableCaching(cache)
        model = poptorch.inferenceModel(Times(factor), options)
        got = float(model(torch.ones(1)))
        model.destroy()
print(f"FAULT: 1 times 3 is {got:g}" if got != 3 else "fixed")
