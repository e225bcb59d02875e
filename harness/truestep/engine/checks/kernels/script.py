"""A script that repeats one wrong call with nothing but torch, for whoever owns the kernel."""

from __future__ import annotations

import json
import math
import re
from typing import Any

import torch

from truestep.capture.tape.arguments import decode_argument
from truestep.capture.tape.samples import StoredCalls, Value
from truestep.engine.checks.kernels.call import judge_call
from truestep.engine.checks.kernels.rerun import Rerun
from truestep.findings import Finding
from truestep.numerics import Numerics

_SCRIPT = '''\
"""Repeats one call of {operator}, and exits with 1 while its result is wrong."""
import importlib, pathlib, sys, torch
sys.path.insert(1, "")
for module in sys.argv[1:]:  # name those that register the device or its kernels
    importlib.import_module(module)
data = pathlib.Path(__file__).with_name({data!r})
inputs, right = torch.load(data, weights_only=True)  # the right result is from float64

def laid_out(values, shape, strides, offset, device, part=...):
    size = offset + 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides))
    memory, once = values.new_zeros(size), tuple(slice(None if s else 1) for s in strides)
    memory.as_strided(shape, strides, offset)[part][once] = values[once]
    return memory.to(device).as_strided(shape, strides, offset)

{tensors}
result = torch.ops.{operator}({arguments})
got = {actual}.detach().cpu().to(right.dtype)
off = (got - right).abs().nan_to_num(torch.inf).masked_fill((got == right) | ~right.isfinite(), 0)
print(f"off by {{off.norm() / right.nan_to_num(0, 0, 0).norm():.3g}}, at most {{off.max():.3g}}")
sys.exit(int(off.norm() > {tolerated:.3g}))  # half of what was recorded
'''


def repeat_script(
    stored: StoredCalls, finding: Finding, data: str, numerics: Numerics | None = None
) -> tuple[str, object]:
    """The script's text, and the inputs and right result to save beside it as `data`."""
    sample = stored.samples.calls[int(finding.call.rpartition("#")[2])]
    call = Rerun(stored, sample, numerics or Numerics())
    outcome = judge_call(call, numerics)
    kind, place = outcome.fault[0] if outcome.fault else next(iter(outcome.exact))
    right, actual = outcome.exact[kind, place], call.actual[kind, place]
    right = right if right.is_complex() else right.double()
    error = torch.zeros(())
    if actual.numel() == right.numel():
        error = (actual.to(right.dtype).view_as(right) - right).abs()
        error = error.nan_to_num(0, 0, 0).norm()
    value = call.value((kind, place))
    one = (
        "result"
        if len(sample.outputs) == 1
        else f"torch.utils._pytree.tree_flatten(result)[0][{place}]"
    )
    named = [f"{_word(key)}={_source(own)}" for key, own in sample.kwargs.items()]
    tolerated = float(error) / 2
    if outcome.fault and outcome.fault[1].error == math.inf:
        tolerated = max(tolerated, float(right.abs().nan_to_num(0, 0, 0).norm()))
    text = _SCRIPT.format(
        operator=".".join(map(_word, sample.operator.split("."))),
        data=data,
        tensors="\n".join(_tensor(number, own) for number, own in enumerate(sample.inputs)),
        arguments=", ".join([*map(_source, sample.args), *named]),
        actual=(f"t{place}" if kind == "input" else one) + f"[{_part(value)}]" * bool(value.cut),
        tolerated=tolerated,
    )
    return text, (call.inputs, right)


def _word(text: str) -> str:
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


def _source(data: Any) -> str:
    if isinstance(data, list):
        return f"[{', '.join(map(_source, data))}]"
    if isinstance(data, dict) and "tensor" in data:
        return f"t{int(data['tensor'])}"
    if isinstance(data, dict) and "device" in data:
        return f"torch.device({str(data['device'])!r})"
    if isinstance(data, float) and json.dumps(data) != repr(data):
        return f"float('{data}')"
    return repr(decode_argument(data, int))
