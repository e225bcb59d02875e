"""What a plain script does with a device, without the trainer's workarounds."""

from __future__ import annotations

import torch
from torch import nn

from truestep import Context, RunSpec
from truestep_torch.device import DeviceTrainer, this_ranks


def _device(context: Context) -> torch.device:
    # Only `gpu` has no option for it.
    return this_ranks(DeviceTrainer.find({"device": "cuda", **context.options}))


def stays_tied(context: Context, spec: RunSpec) -> bool:
    table, head = nn.Embedding(3, 2), nn.Linear(2, 3)
    head.weight = table.weight
    nn.Sequential(table, head).to(_device(context))
    return head.weight is table.weight


def loads_back(context: Context, spec: RunSpec, onto_the_device: bool) -> str:
    """What is wrong with a tensor of the device's after `torch.save` and `torch.load`."""
    device, file = _device(context), context.scratch / f"tensor{context.rank}.pt"
    values = torch.arange(12.0).view(3, 4)
    torch.save(values.to(device), file)
    for place in (None, device) if onto_the_device else ("cpu",):
        loaded = torch.load(file, map_location=place)
        if onto_the_device and loaded.device != device:
            return f"puts a tensor of {device} on {loaded.device}"
        if not torch.equal(loaded.cpu(), values):
            return "gives other values than were saved"
    return ""
