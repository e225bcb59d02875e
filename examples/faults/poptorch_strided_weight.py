"""A weight that is not contiguous reaches the IPU in the order of its memory.

Read from PopTorch 3.4's source, and so far run only on truestep's emulator.
"""

import poptorch
import torch

layer = torch.nn.Linear(3, 2, bias=False)
layer.weight = torch.nn.Parameter(torch.arange(6.0).reshape(3, 2).t())
rows = torch.tensor([[1.0, 0.0, 0.0]])
right = layer(rows).tolist()
got = poptorch.inferenceModel(layer)(rows).tolist()
print(f"FAULT: the output is {got}, and torch's is {right}" if got != right else "fixed")
