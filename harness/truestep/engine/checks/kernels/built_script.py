"""A call as source text for a compiler to build, and a script that repeats a wrong one."""

from __future__ import annotations

import dataclasses
import inspect
import re

import torch
from torch import Tensor

from truestep.capture.tape.arguments import (
    decode_argument,
    is_inexact,
    numbers_in,
    operator_named,
    written_by,
)
from truestep.capture.tape.samples import Sample, StoredCalls, Value
from truestep.engine.checks.kernels.call import judge_call
from truestep.engine.checks.kernels.derivatives import differentiated
from truestep.engine.checks.kernels.rerun import Rerun
from truestep.engine.checks.kernels.script import as_source, as_word
from truestep.findings import Finding
from truestep.numerics import Numerics

_SCRIPT = '''\
"""Builds one call of {operator}, and exits with 1 while {what} is wrong."""
import importlib, pathlib, sys, torch
sys.path.insert(1, "")
for module in sys.argv[1:]:  # name those that register the device or the compiler
    importlib.import_module(module)
data = pathlib.Path(__file__).with_name({data!r})
weights, others, right = torch.load(data, weights_only=True)  # the right result is from float64

{call}
def loss({names}):
    """The gradient of each p is the result that it multiplies."""
    results = call(torch.ops.{operator}, {factors[0]}.device, {inputs})
    return sum((result * p).sum() for result, p in zip(results, [{listed}]))

{gradients}
found = gradients(loss, weights, others)
got = {got}.detach().cpu().to(right.dtype)
off = (got - right).abs().nan_to_num(torch.inf)
print(f"off by {{off.norm() / right.norm():.3g}}, at most {{off.max():.3g}}")
sys.exit(int(off.norm() > {tolerated:.3g}))  # half of what was recorded
'''
_BY_TORCH = """\
def gradients(loss, weights, others):
    weights = [weight.to({device!r}).requires_grad_() for weight in weights]
    built = torch.compile(loss, backend={backend!r}, dynamic={dynamic}, fullgraph=True)
    total = built(*weights, *(other.to({device!r}) for other in others))
    return torch.autograd.grad(total, weights, allow_unused=True)
"""
_BY_HAND = """\
def gradients(loss, weights, others):
    sys.exit("have the compiler give the gradients of loss(*weights, *others) for the weights here")
"""


def carried(tensor: Tensor) -> Tensor:
    """A floating or complex tensor in float32, which is all that a trainer is sure to take."""
    if not is_inexact(tensor):
        return tensor
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor.float()


def call_source(sample: Sample, name: str) -> str:
    """`name(operator, device, *inputs)`, which takes and gives tensors as they are `carried`."""
    marks = [torch.empty(0) for _ in sample.inputs]
    args = decode_argument(sample.args, marks.__getitem__)
    kwargs = {key: decode_argument(own, marks.__getitem__) for key, own in sample.kwargs.items()}
    written = set(map(id, written_by(operator_named(sample.operator), args, kwargs)))
    lines = []
    for place, value in enumerate(sample.inputs):
        if value.type.is_complex:
            lines.append(f"t{place} = torch.view_as_complex(t{place})")
        elif value.type.is_floating_point and value.type != torch.float32:
            lines.append(f"t{place} = t{place}.to({value.type})")
        if id(marks[place]) in written:
            lines.append(f"t{place} = t{place}.clone()")
    named = [f"{as_word(key)}={as_source(own)}" for key, own in sample.kwargs.items()]
    arguments = ", ".join([*map(as_source, sample.args), *named])
    shown = (_as_carried(f"out[{n}]", value) for n, value in enumerate(sample.outputs) if value)
    lines += [
        "out = operator({})".format(re.sub(r"torch\.device\('\w+'\)", "device", arguments)),
        "out = out if isinstance(out, (list, tuple)) else [out]",
        f"return [{', '.join(shown)}]",
    ]
    inputs = "".join(f", t{place}" for place in range(len(sample.inputs)))
    return f"def {name}(operator, device{inputs}):\n" + "".join(f"    {line}\n" for line in lines)


def _as_carried(text: str, value: Value) -> str:
    if value.type.is_complex:
        return f"torch.view_as_real({text}.resolve_conj())"
    return text if value.type == torch.float32 else f"{text}.float()"


def forward_call(sample: Sample) -> Sample:
    """The call of which `sample` is the gradient. Its results are those that get a gradient."""
    if not (operator := differentiated(sample.operator)):
        return sample
    incoming, _, *args = sample.args
    return dataclasses.replace(
        sample,
        operator=operator,
        args=args,
        inputs=sample.inputs[: len(sample.inputs) - len(numbers_in(incoming))],
        outputs=tuple(own and sample.inputs[own["tensor"]] for own in incoming),
    )


def repeat_built(
    stored: StoredCalls, finding: Finding, data: str, numerics: Numerics | None = None
) -> tuple[str, object]:
    """As `repeat_script`, for a call that a compiler built."""
    sample = stored.samples.calls[int(finding.call.rpartition("#")[2])]
    call, forward = Rerun(stored, sample, numerics or Numerics()), forward_call(sample)
    outcome = judge_call(call, numerics)
    place = outcome.fault[0] if outcome.fault else next(iter(outcome.exact))
    right, actual = (_widest(results[place]) for results in (outcome.exact, call.actual))
    error = (actual.view_as(right) - right).nan_to_num(0, 0, 0) if _alike(actual, right) else right
    inputs = {f"t{n}": carried(t) for n, t in enumerate(call.inputs[: len(forward.inputs)])}
    if forward is sample:
        shown = {n: stored.tensor(value) for n, value in enumerate(sample.outputs) if value}
        shown.update((n, own) for (_, n), own in outcome.exact.items() if not call.product)
        factors = {f"p{n}": torch.ones(_widest(own).shape) for n, own in shown.items()}
        wanted, subject = [], f"p{place[1]}"
    else:
        incoming = numbers_in(sample.args[0])
        factors = {f"p{n}": carried(call.inputs[n]) for n in incoming}
        wanted = [f"t{n}" for n in numbers_in(sample.args[1])]
        subject = wanted[place[1]]
    weights = {**{name: inputs[name] for name in wanted}, **factors}
    others = {name: tensor for name, tensor in inputs.items() if name not in weights}
    got, helpers = f"found[{list(weights).index(subject)}]", _gradients(sample)
    if call.product:
        parts = (f"found[{n}].cpu().to({own.type})" for n, own in enumerate(sample.outputs) if own)
        got = f"{call.product.__name__}({', '.join(parts)})"
        helpers += "\nfrom typing import Any\n" + inspect.getsource(call.product)
    text = _SCRIPT.format(
        operator=".".join(map(as_word, forward.operator.split("."))),
        what="its result" if forward is sample else f"the gradient of {subject}",
        data=data,
        call=call_source(forward, "call"),
        names=", ".join([*weights, *others]),
        inputs=", ".join(inputs),
        factors=list(factors),
        listed=", ".join(factors),
        gradients=helpers,
        got=got,
        tolerated=float(error.norm() if actual.isfinite().all() else right.norm()) / 2,
    )
    return text, (list(weights.values()), list(others.values()), right)


def _widest(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


def _alike(actual: Tensor, right: Tensor) -> bool:
    return actual.numel() == right.numel()


def _gradients(sample: Sample) -> str:
    """The script's function that uses the compiler, from what `Trainer.repeat_with` said."""
    module, _, backend = sample.repeat_with.partition(":")
    if module == "torch.compile":
        device = next(value.device for value in sample.outputs if value)
        dynamic = sample.way == "symbolic"
        return _BY_TORCH.format(device=str(device), backend=as_word(backend), dynamic=dynamic)
    if module:
        return f"from {'.'.join(map(as_word, module.split('.')))} import gradients\n"
    return _BY_HAND
