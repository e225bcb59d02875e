"""A script that repeats one wrong call with nothing but torch, for whoever owns the kernel."""

from __future__ import annotations

import inspect
import json
import math
import re
from typing import Any

import torch
from torch import Tensor

from truestep.capture.tape.arguments import decode_argument
from truestep.capture.tape.samples import StoredCalls, Value
from truestep.engine.checks.kernels.call import judge_call
from truestep.engine.checks.kernels.rerun import Rerun
from truestep.findings import Finding
from truestep.numerics import Numerics

_SCRIPT = '''\
"""Repeats one call of {operator}, and fails while it is wrong."""
import importlib, pathlib, sys, torch
sys.path.insert(1, "")
for module in sys.argv[1:]:  # name those that register the device or its kernels
    importlib.import_module(module)
data = pathlib.Path(__file__).with_name({data!r})
inputs, right = torch.load(data, weights_only=True)  # the right result is from float64
buffers = []

def laid_out(values, shape, strides, offset, device, part=...):
    size = offset + 64 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides))
    memory = values.new_full([size], {around} if values.is_floating_point() else 1)
    once, view = tuple(slice(None if s else 1) for s in strides), (shape, strides, offset)
    memory.as_strided(*view).zero_()[part][once] = values[once]
    buffers.append((memory, memory.to(device, copy=True), view))
    return buffers[-1][1].as_strided(*view)

{tensors}
result = torch.ops.{operator}({arguments})
{ending}'''
_COMPARES = """\
got = torch.as_tensor({actual}).detach().cpu().to(right.dtype)
is_same = (got == right) | right.isinf() | (got.isnan() & right.isnan())
off = (got - right).abs().nan_to_num(torch.inf).masked_fill(is_same, 0)
print(f"off by {{off.norm() / right.nan_to_num(0, 0, 0).norm():.3g}}, at most {{off.max():.3g}}")
sys.exit(int(off.norm() > {tolerated:.3g}))  # half of what was recorded
"""
_COUNTS_STRAYS = """\
strays = 0
for before, after, view in buffers:
    changed = (after.cpu() != before).numpy()
    changed[torch.arange(len(before)).as_strided(*view).numpy()] = False
    strays += int(changed.sum())
print(f"the call returned, and changed {strays} elements outside its tensors")
sys.exit(int(strays > 0))
"""


def repeat_script(
    stored: StoredCalls, finding: Finding, data: str, numerics: Numerics | None = None
) -> tuple[str, object]:
    """The script's text, and the inputs and right result to save beside it as `data`."""
    sample = stored.samples.calls[int(finding.call.rpartition("#")[2])]
    ending, right = _COUNTS_STRAYS, None
    if not sample.mishap:
        ending, right = _comparison(Rerun(stored, sample, numerics or Numerics()), numerics)
    named = [f"{as_word(key)}={as_source(own)}" for key, own in sample.kwargs.items()]
    text = _SCRIPT.format(
        operator=".".join(map(as_word, sample.operator.split("."))),
        data=data,
        around="-2.71875" if sample.mishap else "torch.nan",
        tensors="\n".join(_tensor(number, own) for number, own in enumerate(sample.inputs)),
        arguments=", ".join([*map(as_source, sample.args), *named]),
        ending=ending,
    )
    return text, (list(map(stored.tensor, sample.inputs)), right)


def _comparison(call: Rerun, numerics: Numerics | None) -> tuple[str, Tensor]:
    """The script's lines that hold the result against the right one, and the right one."""
    outcome = judge_call(call, numerics)
    kind, place = outcome.fault[0] if outcome.fault else next(iter(outcome.exact))
    right, actual = outcome.exact[kind, place], call.actual[kind, place]
    right = right if right.is_complex() else right.double()
    error = torch.zeros(())
    if actual.numel() == right.numel():
        error = (actual.to(right.dtype).reshape(right.shape) - right).abs()
        error = error.nan_to_num(0, 0, 0).norm()
    tolerated = float(error) / 2
    if outcome.fault and outcome.fault[1].error == math.inf:
        tolerated = max(tolerated, float(right.abs().nan_to_num(0, 0, 0).norm()))
    is_alone, value = len(call.sample.outputs) == 1, call.value((kind, place))
    one = "result" if is_alone else f"torch.utils._pytree.tree_flatten(result)[0][{place}]"
    source = (f"t{place}" if kind == "input" else one) + f"[{_part(value)}]" * bool(value.cut)
    before = ""
    if call.product:
        before = "from typing import Any\n" + inspect.getsource(call.product)
        source = f"{call.product.__name__}(*(part.cpu() for part in result))"
    return before + _COMPARES.format(actual=source, tolerated=tolerated), right


def as_word(text: str) -> str:
    """The text as one word, since a log may be a stranger's and nothing in it may become code."""
    return re.sub(r"\W", "_", text, flags=re.ASCII)


def _part(value: Value) -> str:
    return "(" + "".join(f"slice({start}, None, {step}), " for start, step in value.cut) + ")"


def _tensor(number: int, value: Value) -> str:
    """The script's line that makes an input.

    An offset matters only for alignment, so a view into a large buffer needs no such buffer.
    """
    layout = (
        f"{list(value.shape)}, {list(value.strides)}, {value.offset % 256}, {str(value.device)!r}"
    )
    part = f", {_part(value)}" if value.cut else ""
    return f"t{number} = laid_out(inputs[{number}], {layout}{part})  # {value.type}"


def as_source(data: Any) -> str:
    if isinstance(data, list):
        return f"[{', '.join(map(as_source, data))}]"
    if isinstance(data, dict) and "tensor" in data:
        return f"t{int(data['tensor'])}"
    if isinstance(data, dict) and "device" in data:
        return f"torch.device({str(data['device'])!r})"
    if isinstance(data, float) and json.dumps(data) != repr(data):
        return f"float('{data}')"
    return repr(decode_argument(data, int))
