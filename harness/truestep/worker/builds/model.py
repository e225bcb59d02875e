"""A model that makes many operator calls, and shows all that they give through its gradients.

Its loss is the sum of each result times a weight. So that weight's gradient is the result, and the
weight itself is the gradient that comes into the call. Any trainer can train it.
"""

from __future__ import annotations

import functools
import linecache
from pathlib import Path
from typing import Any, Callable, Sequence

import torch
from torch import Tensor, nn

from truestep.capture.tape.arguments import is_inexact, numbers_in, operator_named
from truestep.capture.tape.calls import gist
from truestep.capture.tape.samples import StoredCalls, Value
from truestep.engine.checks.kernels.built_script import call_source, carried
from truestep.spec import RunSpec
from truestep.workloads.base import Workload

_is_in_dynamo = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", lambda: False)


class CallsRefused(Exception):
    """The stack would not trace some of the calls, so the rest is not worth a build."""


def reason_of(error: BaseException) -> str:
    """The error's type and first sentence, from under any wrappers of torch.compile's."""
    while inner := getattr(error, "inner_exception", None):
        error = inner
    text = str(error)
    words = text.partition("): got ")[2] or text.partition("Explanation: ")[2] or text
    return f"{type(error).__name__}: {gist(Exception(words))}"


@functools.lru_cache(maxsize=1)
def read_plan(folder: Path) -> tuple[StoredCalls, StoredCalls]:
    """The calls with the CPU's results, and in the same order their gradients."""
    return StoredCalls.read(folder / "forward"), StoredCalls.read(folder / "backward")


def laid_out(stored: StoredCalls, value: Value) -> Tensor:
    tensor = torch.empty_strided(value.shape, value.strides, dtype=value.type)
    return tensor.copy_(stored.tensor(value))


class PlannedCall:
    """One call, and the names under which the model and its batch hold the call's tensors."""

    def __init__(self, folder: Path, number: int) -> None:
        forward, backward = read_plan(folder)
        self.number, self.forward = number, forward.samples.calls[number]
        self.backward = backward.samples.calls[number]
        self.operator: Callable[..., Any] = operator_named(self.forward.operator)
        self.inputs = [f"c{number}_t{place}" for place in range(len(self.forward.inputs))]
        self.wanted = [self.inputs[place] for place in numbers_in(self.backward.args[1])]
        self.results = {
            f"c{number}_p{place}": value
            for place, value in enumerate(self.forward.outputs)
            if value
        }
        self.factors = list(self.results)
        self.tensors = {
            name: carried(laid_out(forward, value))
            for name, value in zip(self.inputs, self.forward.inputs)
        }
        for name, value in self.results.items():
            incoming = self.backward.args[0][int(name.rpartition("p")[2])]
            own = backward.tensor(self.backward.inputs[incoming["tensor"]]) if incoming else None
            shape = (*value.shape, *[2] * value.type.is_complex)
            self.tensors[name] = torch.zeros(shape) if own is None else carried(own).clone()
        self.function = _defined(f"call_{number}", call_source(self.forward, f"call_{number}"))


def _defined(name: str, source: str) -> Any:
    """A function of its own for each call, so that a traceback or a crash says which it was."""
    file, names = f"<{name}>", {"torch": torch, "__name__": __name__}
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), names)
    return names[name]


class ManyCalls(nn.Module):
    def __init__(self, calls: Sequence[PlannedCall]) -> None:
        super().__init__()
        self.calls = list(calls)
        self.misshapen: dict[str, tuple[int, ...]] = {}
        """The shape of each result that has a wrong one, by the name of its factor."""
        self.anchor = nn.Parameter(torch.ones(2))
        for call in calls:
            for name, tensor in call.tensors.items():
                if name in call.wanted or name in call.results:
                    self.register_parameter(name, nn.Parameter(tensor.clone()))
                elif is_inexact(tensor):
                    self.register_buffer(name, tensor.clone())

    def forward(self, **rows: Tensor) -> Tensor:
        loss, refused = (self.anchor * rows["anchor"][0]).sum(), []
        for call in self.calls:
            if _is_in_dynamo():  # whose errors end the trace, and name the call
                loss = loss + self._term(call, rows)
                continue
            try:
                loss = loss + self._term(call, rows)
            except Exception as error:  # so that one trace finds every refusal
                refused.append(f"call_{call.number} raised «{reason_of(error)}»")
        if refused:
            raise CallsRefused("; ".join(refused))
        return loss

    def _term(self, call: PlannedCall, rows: dict[str, Tensor]) -> Tensor:
        inputs = [rows[name][0] if name in rows else getattr(self, name) for name in call.inputs]
        results, terms = call.function(call.operator, self.anchor.device, *inputs), []
        for name, result in zip(call.factors, results):
            factor = getattr(self, name)
            if not _is_in_dynamo() and result.shape != factor.shape:
                if name == call.factors[0] or result.numel() != factor.numel():
                    self.misshapen[name] = tuple(result.shape)
                    factor = factor.sum()
                else:  # statistics, which kernels shape as they like
                    result = result.reshape(factor.shape)
            terms.append((result * factor).sum())
        return sum(terms[1:], terms[0])  # type: ignore[no-any-return]


class OperatorCalls(Workload):
    def __init__(self, folder: str, numbers: Sequence[int]) -> None:
        self._folder, self._numbers = Path(folder), numbers

    def _calls(self) -> list[PlannedCall]:
        return [_planned(self._folder, number) for number in self._numbers]

    def module(self, spec: RunSpec) -> nn.Module:
        return ManyCalls(self._calls())

    def rows(self, count: int, index: int, generator: torch.Generator) -> dict[str, Tensor]:
        """Whole numbers come with the batch, since a stack may fold such buffers as constants."""
        tensors = {"anchor": torch.ones(2)}
        for call in self._calls():
            tensors.update((n, t) for n, t in call.tensors.items() if not is_inexact(t))
        return {name: t.expand(count, *t.shape).contiguous() for name, t in tensors.items()}


_planned = functools.lru_cache(maxsize=1024)(PlannedCall)
