"""The compilers and the precision switches that a worker finds."""

from __future__ import annotations

import importlib.util
import os
import shutil

import torch

from truestep.accelerators.tf32 import OVERRIDES
from truestep.protocol.requests import Equipment, Inspect
from truestep.worker.host import limits
from truestep.worker.rank import Rank


def inspect(this: Rank, request: Inspect) -> Equipment:
    compilers = {"C++": bool(shutil.which(os.environ.get("CXX", "c++")))}
    compilers["ninja"] = bool(shutil.which("ninja"))
    precision = {"float32_matmul_precision": torch.get_float32_matmul_precision()}
    if torch.cuda.is_available():
        name = "hipcc" if torch.version.hip else "nvcc"
        homes = (os.environ.get("CUDA_HOME", "/usr/local/cuda"), "/opt/rocm")
        compilers[name] = any(map(shutil.which, (name, *(f"{h}/bin/{name}" for h in homes))))
        compilers["Triton"] = importlib.util.find_spec("triton") is not None
        precision["cudnn.allow_tf32"] = str(torch.backends.cudnn.allow_tf32)
    precision.update({name: os.environ[name] for name in OVERRIDES if name in os.environ})
    return Equipment(limits.cores(), compilers, precision)
