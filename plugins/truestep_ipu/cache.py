"""Where an executable is cached.

PopART's own key leaves out the values of constants, so after a number in the model has changed it
would run the old graph. Each state of the code and its constants therefore has a folder.
"""

from __future__ import annotations

import functools
import hashlib
import sys
from pathlib import Path

from torch import nn

from truestep import Context, RunSpec
from truestep_ipu.trial import bytes_of


def folder(backend: str, model: nn.Module, spec: RunSpec, context: Context, constants: str) -> Path:
    classes = {type(context.workload), *map(type, model.modules())}
    modules = {base.__module__ for kind in classes for base in kind.__mro__}
    files = {getattr(sys.modules.get(name), "__file__", None) for name in modules}
    files |= set(map(str, Path(__file__).parent.glob("*.py")))
    code = sorted(_digest_of(file) for file in files if file)
    graph = (spec.graph(), context.config, context.options["ipus"])
    key = repr((graph, code, constants, frozen_buffers(model)))
    return context.cache / backend / hashlib.sha256(key.encode()).hexdigest()[:20]


def frozen_buffers(model: nn.Module) -> str:
    """A digest of the integer and boolean tensors, which PopTorch compiles in."""
    digest = hashlib.sha256()
    for tensor in (*model.parameters(), *model.buffers()):
        if not tensor.is_floating_point():
            digest.update(bytes_of(tensor))
    return digest.hexdigest()


@functools.lru_cache(maxsize=None)
def _digest_of(file: str) -> str:
    path = Path(file)
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else ""
