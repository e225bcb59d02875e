"""An integer buffer is compiled in as a constant, so BatchNorm never counts its batches.

Read from PopTorch 3.4's source, and so far run only on truestep's emulator.
"""

import poptorch
import torch


class Model(torch.nn.BatchNorm1d):
    def forward(self, rows):
        return poptorch.identity_loss(super().forward(rows), "mean")


model = Model(2)
trainer = poptorch.trainingModel(model)
trainer(torch.eye(2))
trainer.copyWeightsToHost()
count = int(model.num_batches_tracked)
print(f"FAULT: num_batches_tracked is {count} after one batch" if count != 1 else "fixed")
