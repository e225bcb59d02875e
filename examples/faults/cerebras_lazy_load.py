"""Overwriting a checkpoint changes the tensors that were already loaded from it."""

import shutil
import tempfile

import cerebras.pytorch as cstorch
import torch

with tempfile.TemporaryDirectory() as folder:
    cstorch.save({"weight": torch.full((4,), 1.0)}, f"{folder}/latest.mdl")
    cstorch.save({"weight": torch.full((4,), 2.0)}, f"{folder}/newer.mdl")
    loaded = cstorch.load(f"{folder}/latest.mdl")
    shutil.copyfile(f"{folder}/newer.mdl", f"{folder}/latest.mdl")
    value = loaded["weight"].mean().item()
print(f"FAULT: 1 was loaded, and now reads {value:g}" if value != 1 else "fixed")
