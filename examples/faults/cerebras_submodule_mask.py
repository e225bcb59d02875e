"""With sparsity on a submodule, a mask that is loaded through its parent is replaced."""

import tempfile

import cerebras.pytorch as cstorch
import torch

folder = tempfile.TemporaryDirectory()
cstorch.backend("CPU", artifact_dir=folder.name)
mask = torch.arange(64).reshape(8, 8) % 2 == 0
changed = {}
for way in ("root", "submodule"):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False))
    sparsity = cstorch.sparse.Static(0.5)
    sparsity.apply(model if way == "root" else model[0])
    model.load_state_dict({**model.state_dict(), "0.weight_mask": mask})
    sparsity.initialize()  # as the start of a run does
    changed[way] = int((model[0].weight_mask != mask).sum())
    print(f"sparsity on the {way}: {changed[way]} of the mask's 64 elements changed")
print("FAULT: the loaded mask is gone" if changed["submodule"] else "fixed")
