"""Making each kind of call in a real step many times, and logging the results that differ most."""

from __future__ import annotations

import collections
import time
from typing import Any, Hashable

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from truestep.capture.tape.arguments import by_name, draws, tensors_in, written_by
from truestep.capture.tape.calls import DEFAULT_BUDGET, CallLog, _traits
from truestep.capture.tape.places import Whereabouts
from truestep.protocol.chance import FIRST_RESULTS, ODD_RESULTS, SoakCalls, Soaked
from truestep.protocol.messages import Job
from truestep.protocol.requests import Plan
from truestep.trainer import Progress
from truestep.worker.chance.spread import Spread
from truestep.worker.rank import Rank
from truestep.worker.record import recording


def soak_calls(this: Rank, job: Job, request: SoakCalls) -> Soaked:
    soaker = _Soaker(request.count, DEFAULT_BUDGET // (2 * min(this.ranks, 4)))
    with recording(this, job, Plan(observe=False), request.folder, soaker.fit) as writer:
        writer.begin()
        for _ in (FIRST_RESULTS, ODD_RESULTS):  # an optimizer has its state only in the second
            writer.progress = Progress(
                writer.progress.step, request.first_batch + len(writer.steps)
            )
            with soaker:
                writer.stretch(1)
            soaker.seen.clear()
        for step, log in soaker.logs.items():
            log.write(request.folder / f"calls{step}.rank{this.rank}")
        counts = soaker.tries, soaker.differing, soaker.outliers
        return Soaked(writer.finish(), soaker.seconds, *counts)


class _Soaker(TorchDispatchMode):
    def __init__(self, count: int, budget: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._count, self._where, self.seconds = count, "", 0.0
        self.logs = {n: CallLog(budget, lambda: self._where) for n in (FIRST_RESULTS, ODD_RESULTS)}
        self.seen: set[Hashable] = set()
        self.tries: collections.Counter[str] = collections.Counter()
        self.differing, self.outliers = self.tries.copy(), self.tries.copy()

    def fit(self, model: nn.Module) -> None:
        self._whereabouts = Whereabouts(model)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # it then makes the same call on its shards, which comes here
        self._where, kwargs = self._whereabouts.now(), kwargs or {}
        given = tensors_in([args, list(kwargs.values())])
        if _can_repeat(func, args, kwargs, given):
            kind = func, *((own.dtype, own.shape, own.stride()) for own in given)
            if kind not in self.seen:
                self.seen.add(kind)
                began = time.monotonic()
                self._soak(_Repeatable(func, args, kwargs))
                self.seconds += time.monotonic() - began
        return func(*args, **kwargs)

    def _soak(self, call: _Repeatable) -> None:
        first = call.make()
        spread, is_logged = Spread(tensors_in(first)), False
        for _ in range(self._count - 1):
            if spread.add(tensors_in(made := call.make())):
                if not is_logged:
                    call.log(self.logs[FIRST_RESULTS], first)
                call.log(self.logs[ODD_RESULTS], made)
                is_logged = True
        name = str(call.overloadpacket)
        self.tries[name] += spread.tries
        self.differing[name] += spread.differing
        self.outliers[name] += spread.outliers()


def _can_repeat(operator: Any, args: Any, kwargs: Any, given: list[Tensor]) -> bool:
    """Only torch's own operators say what they change, and only those can be judged."""
    if not (str(operator).startswith("aten.") and _traits(operator).computes):
        return False
    if draws(operator, args, kwargs) or by_name(operator, args, kwargs).get("non_blocking"):
        return False
    return all(
        type(own) in (Tensor, nn.Parameter)
        and own.layout == torch.strided
        and not (own.is_meta or own.is_nested)
        and own.untyped_storage().nbytes()  # sharding frees a parameter's memory
        for own in given
    )


class _Repeatable:
    """A call that can be made again, since it gets new copies of all that it writes to."""

    def __init__(self, operator: Any, args: Any, kwargs: Any) -> None:
        self._operator, self._arguments = operator, (args, kwargs)
        self.overloadpacket = operator.overloadpacket
        written = written_by(operator, args, kwargs)
        if "batch_norm" in str(operator):  # whose schema does not say so
            named = by_name(operator, args, kwargs)
            written += tensors_in([named.get("running_mean"), named.get("running_var")])
        self._written = list({id(tensor): tensor for tensor in written}.values())

    def _on_copies(self) -> tuple[Any, Any, list[Tensor]]:
        copies = {id(tensor): _copy(tensor) for tensor in self._written}
        args, kwargs = self._arguments
        if copies:
            args, kwargs = tree_map(lambda own: copies.get(id(own), own), self._arguments)
        return args, kwargs, list(copies.values())

    def make(self) -> tuple[Any, list[Tensor]]:
        """The result, and the copies as the call left them."""
        args, kwargs, written = self._on_copies()
        return self._operator(*args, **kwargs), written

    def log(self, log: CallLog, made: tuple[Any, list[Tensor]]) -> None:
        args, kwargs, written = self._on_copies()
        log.call(self._operator, args, kwargs, made=lambda: _as_made(made, written))


def _as_made(made: tuple[Any, list[Tensor]], written: list[Tensor]) -> Any:
    """Do to these new copies what an earlier call did to its own, and give its result."""
    result, earlier = made
    for new, old in zip(written, earlier):
        (new if new.shape == old.shape else new.resize_(old.shape)).copy_(old)
    now = {id(old): new for new, old in zip(written, earlier)}
    return tree_map(lambda own: now.get(id(own), own), result)


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides, since they choose the kernel's path."""
    if tensor.is_contiguous() or 0 in tensor.stride():
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
