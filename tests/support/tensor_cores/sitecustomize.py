"""Makes the CPU's float32 products behave as a GPU's, for a worker that has this on its path.

Convolutions use TF32 while cuDNN's switch is on, as it is by default, and other products while
cuBLAS's is. With `NVIDIA_TF32_OVERRIDE=1` or `STUCK_IN_TF32=1`, the switches change nothing.
"""

import os
import sys


def install():
    import torch

    is_forced = "1" in (os.environ.get("NVIDIA_TF32_OVERRIDE"), os.environ.get("STUCK_IN_TF32"))
    half = 0 if os.environ.get("TF32_CUTS") else 0x1000

    def narrowed(value):
        if not (isinstance(value, torch.Tensor) and value.dtype == torch.float32):
            return value
        bits = (value.detach().contiguous().view(torch.int32) + half) & ~0x1FFF
        return torch.empty_like(value).copy_(bits.view(torch.float32)) if value.ndim > 1 else value

    def kernel_for(name):
        plain = torch.library.get_kernel(f"aten::{name}", "CPU")
        switch = torch.backends.cudnn if "conv" in name else torch.backends.cuda.matmul

        def kernel(keys, *args, **kwargs):
            is_on = is_forced or switch.allow_tf32
            return plain.call_boxed(keys, *(map(narrowed, args) if is_on else args), **kwargs)

        return kernel

    library = torch.library.Library("aten", "IMPL")
    for name in ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"):
        library.impl(name, kernel_for(name), "CPU", with_keyset=True)
    return library


if any(word.endswith("boot.py") for word in sys.orig_argv[:3]):
    LIBRARY = install()
