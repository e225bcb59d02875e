"""One more forward pass of a model, with the same draws, and with some of its tokens changed.

Tokens are changed as an embedding looks them up. So whatever a model reads from the ids themselves,
such as where padding or an image lies, stays as it was.
"""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from truestep.capture.pieces.setting import arithmetic_of
from truestep.capture.samples import local
from truestep.errors import Unsupported

_ROUTING = {"topk", "sort", "argsort", "argmax", "multinomial"}
_EXTREMES = {"max", "min", "amax", "amin", "aminmax"}
_FEATURES = 256
"""About how many of each position's numbers are compared."""


class Lookup(NamedTuple):
    ids: Tensor
    table: int
    """The number of the table's rows."""


class Scored(NamedTuple):
    """The targets of a cross entropy, with a row of scores for each if those were seen."""

    targets: Tensor
    scores: Tensor | None = None


class Trail(NamedTuple):
    """One position's numbers as they go into a module or come out of it."""

    module: str
    """The module whose own code made them."""
    numbers: Tensor
    is_routed: bool
    """Whether tokens have just competed, for a route or for a scale that they share."""
    has_positions: bool


@dataclass
class ExtraPass:
    lookups: list[Lookup] = field(default_factory=list)
    scored: list[Scored] = field(default_factory=list)
    returned: list[Tensor] = field(default_factory=list)
    last: Tensor | None = None
    """The last output of a module that has a vector for each token."""
    trails: list[Trail] = field(default_factory=list)
    epsilon: float = 0.0


Pick = Callable[[Tensor], "tuple[Tensor, bool] | None"]
"""Takes one position or row out of a tensor, and says if it was a position."""


def rerun(
    model: nn.Module,
    call: Callable[[], Any],
    changes: Mapping[int, Tensor],
    pick: Pick | None = None,
) -> ExtraPass:
    """`changes` marks the tokens to change, by the number of their lookup."""
    mode = _Changing(changes, pick)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if hasattr(getattr(torch, "compiler", None), "set_stance"):  # from torch 2.6
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for path, module in model.named_modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):  # it mixes rows on purpose
                stack.callback(setattr, module, "training", module.training)
                module.training = False
            if not isinstance(module, torch.jit.ScriptModule):
                enter = functools.partial(mode.enter, path)
                stack.enter_context(module.register_forward_pre_hook(enter))
                stack.enter_context(module.register_forward_hook(mode.leave))
        with mode:
            result = call()
    mode.seen.returned = [_sampled(own) for own in _floats(result) if own.ndim][:4]
    mode.seen.last = None if mode.last is None else _sampled(mode.last)
    return mode.seen


class _Changing(TorchFunctionMode):
    def __init__(self, changes: Mapping[int, Tensor], pick: Pick | None) -> None:
        super().__init__()
        self._changes, self._pick, self.seen = changes, pick, ExtraPass()
        self.last: Tensor | None = None
        self._routings = 0
        self._open = [("", 0), ("", 0)]
        """The modules that are running, each with the count of routings as it began."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.embedding and args[0].ndim in (1, 2):
            args = (self._looked_up(*args[:2]), *args[1:])
        elif func in (F.cross_entropy, F.nll_loss) and not args[1].is_floating_point():
            scores, targets = local(args[0]), local(args[1]).to("cpu", torch.long)
            targets = targets.masked_fill(targets == kwargs.get("ignore_index", -100), -1)
            scores = _sampled(scores.movedim(min(1, scores.ndim - 1), -1))
            self.seen.scored.append(Scored(targets, scores))
        name, result = getattr(func, "__name__", ""), func(*args, **kwargs)
        if name in _EXTREMES and (own := next(_floats(result), None)) is not None:
            tokens = max((lookup.ids.numel() for lookup in self.seen.lookups), default=0)
            self._routings += own.numel() < tokens  # one scale for many, as in 8-bit training
        self._routings += name in _ROUTING
        return result

    def _looked_up(self, ids: Any, table: Tensor) -> Any:
        own, size = local(ids), len(table)
        marks = self._changes.get(len(self.seen.lookups))
        self.seen.lookups.append(Lookup(own.to("cpu", torch.long, copy=True), size))
        if marks is None or marks.shape != own.shape:
            return ids
        steps = torch.randint(1, max(2, size), own.shape, generator=_generator(), device="cpu")
        ids = ids.clone()
        local(ids).copy_((self.seen.lookups[-1].ids + steps * marks) % size)
        return ids

    def enter(self, path: str, module: nn.Module, inputs: Any) -> None:
        self._note(inputs)
        self._open.append((path, self._routings))

    def leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if (tensor := self._note(output)) is not None:
            epsilon = arithmetic_of([tensor]).epsilon
            self.seen.epsilon = max(self.seen.epsilon, epsilon)
            counts = (lookup.ids.numel() for lookup in self.seen.lookups)
            if tensor.ndim > 1 and tensor.shape[:-1].numel() in counts:
                self.last = tensor
        self._open.pop()

    def _note(self, value: Any) -> Tensor | None:
        tensor = next(_floats(value), None)
        if tensor is not None and self._pick and (picked := self._pick(tensor)):
            numbers = picked[0].to("cpu", torch.float32, copy=True)
            is_routed = self._routings > self._open[-2][1]
            self.seen.trails.append(Trail(self._open[-1][0], numbers, is_routed, picked[1]))
        return tensor


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _floats(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.is_floating_point() and value.layout == torch.strided and not value.is_nested:
            with contextlib.suppress(Unsupported):  # as a sharded or quantised weight
                yield local(value)
    elif isinstance(value, (Mapping, list, tuple)):
        items: Sequence[Any] = list(value.values() if isinstance(value, Mapping) else value)
        for item in items:
            yield from _floats(item)


def _sampled(tensor: Tensor) -> Tensor:
    stride = max(1, tensor.shape[-1] // _FEATURES) if tensor.ndim > 1 else 1
    return tensor[..., ::stride].to("cpu", torch.float32, copy=True)


def moves(before: Tensor, after: Tensor) -> Tensor:
    """How far each vector has moved, relative to its norm. Masked scores are left out."""
    is_finite = (before.abs() < 1e30) & (after.abs() < 1e30)
    before, after = (own.masked_fill(~is_finite, 0).double() for own in (before, after))
    sizes = torch.maximum(before.norm(dim=-1), after.norm(dim=-1))
    relative: Tensor = (after - before).norm(dim=-1) / sizes.clamp(min=1e-30)
    return relative
