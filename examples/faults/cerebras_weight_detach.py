"""On the CSX backend a weight's detach() stops no gradient. It needs no cluster."""

import tempfile

import cerebras.pytorch as cstorch
import torch

folder = tempfile.TemporaryDirectory()
nowhere = cstorch.distributed.ClusterConfig(mgmt_address="127.0.0.1:9")
backend = cstorch.backend(
    "CSX", artifact_dir=folder.name, validate_only=True, cluster_config=nowhere
)
layer = torch.nn.Linear(8, 8)
cstorch.compile(layer, backend)
is_attached = layer.weight.detach().requires_grad
print("FAULT: a detached weight still gets gradients" if is_attached else "fixed")
