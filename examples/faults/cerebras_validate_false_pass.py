"""Validate-only reports success when the lowering has failed. It needs no cluster."""

import os
import sys
import tempfile
from pathlib import Path

import cerebras.pytorch as cstorch
import torch

# As in an activated environment: pip's `torch-cirh-opt` launcher drops the exit status.
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
folder = tempfile.TemporaryDirectory()
nowhere = cstorch.distributed.ClusterConfig(mgmt_address="127.0.0.1:9")
backend = cstorch.backend(
    "CSX", artifact_dir=folder.name, validate_only=True, cluster_config=nowhere
)
model = cstorch.compile(torch.nn.Linear(8, 8), backend)


@cstorch.trace
def step(rows):
    output = model(rows)
    return torch.lerp(output, output * 2, 0.5).sum()  # lerp has no form in Cerebras's IR


try:
    loader = cstorch.utils.data.DataLoader(lambda: [torch.ones(4, 8)])
    for rows in cstorch.utils.data.DataExecutor(loader, num_steps=1):
        cstorch.step_closure(lambda loss: None)(step(rows))
except RuntimeError as error:
    print(f"fixed: {error}")
else:
    size = Path(folder.name, "executors", "latest", "cirh.mlir").stat().st_size
    print("fixed: lerp lowers" if size else "FAULT: nothing was raised, and the IR is empty")
