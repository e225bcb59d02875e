"""How the devices that PyTorch ships with are listed and hidden. It needs no torch."""

from __future__ import annotations

import os
import shutil

from truestep.target import Devices

NO_GPUS = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
"""Even Adam on the CPU asks for the current CUDA stream, which opens a context on GPU 0."""
_AMDS = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def known_devices(name: str) -> Devices:
    """For `truestep_devices`, by torch's name of a device. Workers on `cpu` see no GPU."""
    is_amds = shutil.which("rocm-smi") and not shutil.which("nvidia-smi")
    if name in ("rocm", "hip") or (name == "cuda" and is_amds):
        # Each of these picks among what the next one leaves.
        variable = next((each for each in _AMDS if each in os.environ), _AMDS[0])
        lister, number = ("rocm-smi", "--showuniqueid"), r"^GPU\[(\d+)\]"
        return Devices("gpu", lister, number, variable, number + r"\s*: Unique ID: (0x\w{2,})")
    if name == "cuda":
        # nvidia-smi and Slurm count by the bus, and CUDA by default puts the fastest first.
        order = {"CUDA_DEVICE_ORDER": os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")}
        lister, number = ("nvidia-smi", "-L"), r"^GPU (\d+):"
        uuid = number + r".*\(UUID: (\S+)\)"
        return Devices("gpu", lister, number, "CUDA_VISIBLE_DEVICES", uuid, order)
    if name == "xpu":
        number = r"^\| (\d+) "
        uuid = number + r"[\s\S]*?UUID: (\S+)"
        return Devices("xpu", ("xpu-smi", "discovery"), number, "ZE_AFFINITY_MASK", uuid)
    return Devices(name, environment=NO_GPUS if name == "cpu" else {})
