"""The aten calls that PyTorch's own operator samples make. Nothing else here knows OpInfo.

OpInfo is private to torch and changes with it. Importing it freezes the flags of `torch.backends`,
so it needs a process of its own.
"""

from __future__ import annotations

import contextlib
import importlib.util
import random
import re
import sys
import types
import unittest
from typing import Any, Callable, Iterator

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from truestep.capture.tape.calls import gist

Notice = Callable[[Any, Any, Any], None]
"""Is told each call's operator, args and kwargs, before the call is made."""
POOLS_OF_ROWS = ("aten.avg_pool1d", "aten.adaptive_avg_pool1d")
_NO_KERNEL_OF_TORCHS = re.compile(r"jiterator|.*sparse|torch\.ops\.aten\._(flash|efficient)")


def import_opinfo() -> Any:
    """The module with OpInfo's entries.

    It imports expecttest only for a base class of tests, and a vendor's environment may lack it.
    """
    if "expecttest" not in sys.modules and not importlib.util.find_spec("expecttest"):
        sys.modules["expecttest"] = empty = types.ModuleType("expecttest")
        vars(empty).update(TestCase=unittest.TestCase, ACCEPT=False)
    return importlib.import_module("torch.testing._internal.common_methods_invocations")


class _Noticing(TorchDispatchMode):
    def __init__(self, notice: Notice) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._notice = notice

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._notice(func, args, kwargs or {})
        result = func(*args, **(kwargs or {}))
        # Later calls are kept with their inputs, which must be the same in every run.
        is_unset = "empty" in func.__name__ and isinstance(result, Tensor)
        return result.fill_(1) if is_unset and result.layout == torch.strided else result


def walk(notice: Notice) -> dict[str, str]:
    """Run every sample on the CPU, and return why each entry that failed did."""
    module, left_out = import_opinfo(), {}
    for name, function, samples in _entries(module):
        torch.default_generator.manual_seed(0)
        random.seed(0)
        try:
            for sample in samples:
                with _Noticing(notice), contextlib.suppress(RuntimeError):
                    function(sample.input, *sample.args, **sample.kwargs)
        except Exception as error:  # a sample may need a library that is not installed
            left_out[f"OpInfo's {name}"] = f"its samples cannot be made ({gist(error)})"
    for name, *args in _unreached():
        with contextlib.suppress(AttributeError):  # an older torch lacks it
            notice(getattr(torch.ops.aten, name).default, args, {})
    return left_out


def _unreached() -> Iterator[tuple[Any, ...]]:
    """Calls that OpInfo's forward passes never make on the CPU."""
    rows, ids = torch.randn(6, 5, 7), torch.tensor([0, 3, 3, 5, 1, 4, 2])
    yield "avg_pool1d", rows, [3], [2], [1]
    yield "adaptive_avg_pool1d", rows, [3]
    yield "copy", rows, torch.randn(6, 5, 7)
    yield "_native_batch_norm_legit_no_training", rows, *(torch.rand(4, 5) + 0.5), 0.1, 1e-5
    for mode in range(3):
        yield "_embedding_bag", rows[:, 0], ids, torch.tensor([0, 2, 5]), False, mode
    for is_causal in (False, True):  # each device then chooses a kernel of its own
        query, key, value = torch.randn(3, 2, 3, 5, 16)
        yield "scaled_dot_product_attention", query, key, value, None, 0.0, is_causal


def _entries(module: Any) -> Iterator[tuple[str, Any, Iterator[Any]]]:
    for entry in module.op_db:
        supported = entry.supported_dtypes("cpu")
        kinds = (torch.float32, torch.int64, torch.bool, torch.complex64)
        dtype = next((kind for kind in kinds if kind in supported), None)
        if dtype and not _NO_KERNEL_OF_TORCHS.match(entry.name):
            yield entry.name, entry, _samples(entry, dtype)


def _samples(entry: Any, dtype: torch.dtype) -> Iterator[Any]:
    # `entry.sample_inputs` searches Python's stack for each sample, which is slow.
    yield from entry.sample_inputs_func(entry, "cpu", dtype, False)
