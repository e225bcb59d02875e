"""Without accumulation, AdamW takes the loss scale out of a gradient that is still in fp16.

The gradient that the scale was to save vanishes. accum_type=torch.float16 avoids that.
Read from PopART 3.4's source, and so far run only on truestep's emulator.
"""

import poptorch
import torch


class Model(torch.nn.Linear):
    def forward(self, rows):
        return poptorch.identity_loss(super().forward(rows) * 2.0**-13, "mean")


model = Model(1, 1, bias=False).half()
optimizer = poptorch.optim.AdamW(model.parameters(), 0.1, (0.5, 0.5), loss_scaling=2.0**13)
trainer = poptorch.trainingModel(model, optimizer=optimizer)
trainer(torch.full((1, 1), 2.0**-13).half())
got, right = float(optimizer.state_dict()["ipu_state"]["Accl1___weight"]), 2.0**-27
print(f"FAULT: the first moment is {got:g}, not {right:g}" if got != right else "fixed")
