"""Average pooling ignores `divisor_override`.

Read from PopTorch 3.4's source, and so far run only on truestep's emulator.
"""

import poptorch
import torch

pool = torch.nn.AvgPool2d(2, divisor_override=1)
found = float(poptorch.inferenceModel(pool)(torch.ones(1, 1, 2, 2)))
print(f"FAULT: four ones divided by 1 give {found}" if found != 4 else "fixed")
