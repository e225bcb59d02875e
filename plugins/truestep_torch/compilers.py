"""Which backend of torch.compile runs when the user names none. It needs no torch."""

from __future__ import annotations

import os
import shutil

COMPILERS = ("aot_eager_decomp_partition", "inductor")
"""Those whose graphs the plugin can look into."""
_WORTH_GENERATING = ("kernel_edges", "kernel_vision")


def can_generate_code() -> bool:
    return bool(shutil.which(os.environ.get("CXX", "g++")))


def default_compiler(workload: str) -> str:
    """Inductor takes a minute for each graph on a CPU, so only a few cases get it."""
    return COMPILERS[workload in _WORTH_GENERATING and can_generate_code()]
