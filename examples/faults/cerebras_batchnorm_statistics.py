"""The step that a wafer is given never updates BatchNorm's statistics. It needs no cluster."""

import os
import re
import tempfile
from pathlib import Path

import cerebras.pytorch as cstorch
import torch

os.environ["PATH"] = os.pathsep.join([str(Path(cstorch.__file__).parent / "lib"), os.defpath])
folder = tempfile.TemporaryDirectory()
nowhere = cstorch.distributed.ClusterConfig(mgmt_address="127.0.0.1:9")
backend = cstorch.backend(
    "CSX", artifact_dir=folder.name, validate_only=True, cluster_config=nowhere
)
layers = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1), torch.nn.BatchNorm2d(4))
model = cstorch.compile(layers, backend)
optimizer = cstorch.optim.SGD(layers.parameters(), lr=0.1)
model.train()


@cstorch.trace
def step(images):
    loss = model(images).float().square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


loader = cstorch.utils.data.DataLoader(lambda: [torch.randn(4, 3, 8, 8)])
for images in cstorch.utils.data.DataExecutor(loader, num_steps=1):
    cstorch.step_closure(lambda loss: None)(step(images))

# A tensor's new value is the result at the position that its argument names.
text = Path(folder.name, "executors", "latest", "cirh.mlir").read_text()
results = re.search(r"return (%.*?) :", text[text.rindex("return %") :])[1].split(", ")
state = re.findall(
    r'(%arg\d+): [^%]*?aliasing_output = (\d+)[^%]*?name = "state.model.(.*?)"', text
)
assert len(state) == len(layers.state_dict())
same = sorted(name for argument, position, name in state if results[int(position)] == argument)
print(f"FAULT: a training step returns {same} as they came" if same else "fixed")
