"""A sparse model that is saved before its first run comes back dense."""

import tempfile

import cerebras.pytorch as cstorch
import torch

folder = tempfile.TemporaryDirectory()
cstorch.backend("CPU", artifact_dir=folder.name)
live = {}
for way in ("initialized first", "saved at once"):
    saved, resumed = (torch.nn.Linear(8, 8, bias=False) for _ in range(2))
    sparsity, resumed_sparsity = cstorch.sparse.Static(0.5), cstorch.sparse.Static(0.5)
    sparsity.apply(saved)
    resumed_sparsity.apply(resumed)
    if way == "initialized first":
        sparsity.initialize()
    cstorch.save(saved.state_dict(), f"{folder.name}/{len(live)}.mdl")
    resumed.load_state_dict(cstorch.load(f"{folder.name}/{len(live)}.mdl"))
    resumed_sparsity.initialize()  # as the start of a run does
    live[way] = int(resumed.weight_mask.sum())
    print(f"{way}: {live[way]} of 64 weights are live")
print("FAULT: the model is dense" if live["saved at once"] == 64 else "fixed")
