"""The trainer of the `gpu` target."""

from __future__ import annotations

from truestep_torch.device import DeviceTrainer


class CudaTrainer(DeviceTrainer):
    default_device = "cuda"
