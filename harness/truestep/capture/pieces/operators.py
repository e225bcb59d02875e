"""The pieces of one operator's call. A large call is cut, in its own way for each gradient."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from truestep.capture.pieces.nodes import arrived
from truestep.capture.pieces.piece import Piece, Place, require_room
from truestep.capture.pieces.setting import Conditions, arithmetic_of
from truestep.capture.samples import outline, type_of
from truestep.capture.tape.arguments import (
    by_name,
    draws,
    encode_argument,
    is_inexact,
    tensors_in,
)
from truestep.capture.tape.aside import unseen
from truestep.capture.tape.cuts import Cut, Steps, cut_for_gradient
from truestep.capture.tape.format import Call, Leaf, Recording, Tape
from truestep.capture.tape.formulas import formula_for
from truestep.capture.tape.recorder import draws_inside, is_pinned
from truestep.capture.tape.slots import is_plain
from truestep.errors import Unsupported

_MOST_BYTES = 1 << 20
_MEAN, _SUM = 1, 2


def whole(tensor: Any) -> Tensor:
    """A tensor's values. Every rank that has a part of a distributed one must ask for them."""
    if hasattr(tensor, "placements"):
        if any("Mask" in type(placement).__name__ for placement in tensor.placements):
            raise Unsupported("its input can be summed over the ranks only once")
        with torch.no_grad():
            tensor = tensor.full_tensor()
    own = arrived(tensor)
    return own.to_dense() if own.is_sparse else own


def _cut(tensor: Tensor, steps: Steps) -> Tensor:
    return tensor.detach()[tuple(slice(start, None, step) for start, step in steps)]


def _part(tensor: Tensor, steps: Steps) -> Tensor:
    return _cut(tensor, steps).clone()


@dataclasses.dataclass
class _CutCall:
    """The call as one cut leaves it, with the inputs whose gradients that cut shows."""

    cut: Cut | None
    names: list[str]
    inputs: dict[str, Tensor]
    steps: dict[str, Steps]
    piece: Piece | None = None
    result_steps: list[Steps | None] = dataclasses.field(default_factory=list)


class OperatorCall:
    """Build it before the call, tell it the results, and take its pieces after its backward."""

    def __init__(self, operator: Any, args: Any, kwargs: Any, place: Place, memory: int) -> None:
        self._operator, self._place, self._memory, self._factor = operator, place, memory, 1.0
        real = {id(t): t for t in tensors_in([args, list(kwargs.values())])}
        self.tensors = {f"input {number}": t for number, t in enumerate(real.values())}
        self.is_distributed = any(hasattr(t, "placements") for t in real.values())
        wholes = {key: whole(tensor) for key, tensor in real.items()}
        if not all(map(is_plain, wholes.values())):
            raise Unsupported("its tensors are of another class")
        for key, tensor in wholes.items() if "attention" in str(operator) else ():
            if tensor.ndim == 4 and not (real[key].requires_grad or tensor.stride(1)):
                wholes[key] = tensor[:, :1]  # one mask for all the heads
        names = {id(wholes[id(t)]): name for name, t in self.tensors.items()}
        args, kwargs = tree_map(lambda value: wholes.get(id(value), value), (args, kwargs))
        self._call = tree_map(
            lambda v: _Input(names[id(v)]) if id(v) in names else v, (args, kwargs)
        )
        self._is_random = draws(operator, args, kwargs)
        self._setting = Conditions(wholes.values(), has_autocast=False)
        self._is_taped = operator.namespace == "aten" or bool(formula_for(str(operator)))
        self._is_taped &= not (self._is_random and draws_inside(str(operator)))
        self._parts: list[_CutCall] = []
        named, most = by_name(operator, args, kwargs), min(_MOST_BYTES, memory // 8)
        for name, tensor in self.tensors.items():
            if tensor.requires_grad:
                own = wholes[id(tensor)]
                cut = cut_for_gradient(most, operator, named, own) if self._is_taped else None
                self._add(name, cut, {names[id(t)]: t for t in wholes.values()})

    def _add(self, name: str, cut: Cut | None, inputs: Mapping[str, Tensor]) -> None:
        steps = {key: cut.of_input(tensor) if cut else () for key, tensor in inputs.items()}
        if same := next((part for part in self._parts if part.steps == steps), None):
            same.names.append(name)
        else:
            require_room((_cut(tensor, steps[key]) for key, tensor in inputs.items()), self._memory)
            copies = {key: _part(tensor, steps[key]) for key, tensor in inputs.items()}
            self._parts.append(_CutCall(cut, [name], copies, steps))

    def ran(self, results: Sequence[Tensor]) -> None:
        operator, given = self._operator, list(self.tensors.values())
        self.tensors = {}
        is_attention = "attention" in str(operator)
        if str(operator).startswith("aten.nll_loss") and self._call[0][3] == _MEAN:
            # A mean's divisor depends on all the rows, so some of them are judged as a sum.
            args, kwargs = self._call
            self._call = (*args[:3], _SUM, *args[4:]), kwargs
            self._factor = 1 / (float(whole(results[1])) or 1.0)
        pins = [
            whole(own)
            if self._is_taped and is_pinned(operator, own, given, self._is_random)
            else None
            for own in results[: 1 if is_attention else None]
        ]
        for part in self._parts:
            cut = part.cut
            part.result_steps = [cut.of_output(n, t) if cut else () for n, t in enumerate(results)]
            part.piece = piece = Piece(
                str(operator).rpartition(".")[0],
                self._place,
                arithmetic_of([*part.inputs.values(), *results[:1]]),
                part.inputs,
                functools.partial(_again, operator, self._call, self._setting, part.inputs),
                self._recording(part, pins) if self._is_taped else None,
                is_distributed=self.is_distributed,
                judges_results=self._is_taped and is_attention,
            )
            if (is_attention or not self._is_taped) and not self.is_distributed:
                piece.results[0] = outline(_part(results[0], part.result_steps[0] or ()))

    def _recording(self, part: _CutCall, pins: Sequence[Tensor | None]) -> Recording | None:
        slots = {id(tensor): slot for slot, tensor in enumerate(part.inputs.values())}
        args, kwargs = _filled(self._call, part.inputs)
        encode = functools.partial(encode_argument, number_of=lambda tensor: slots[id(tensor)])
        try:
            encoded = encode(args), {key: encode(value) for key, value in kwargs.items()}
        except TypeError:
            return None
        stored = {
            f"pin/{place}": _part(pin, part.result_steps[place] or ()).cpu()
            for place, pin in enumerate(pins)
            if pin is not None
        }
        outputs = tuple(range(len(slots), len(slots) + len(pins)))
        names = tuple(name if (name := f"pin/{n}") in stored else None for n in range(len(pins)))
        call = Call(str(self._operator), *encoded, outputs, names if stored else ())
        leaves = (
            Leaf(slot, name, type_of(tensor), name in part.names)
            for slot, (name, tensor) in enumerate(part.inputs.items())
        )
        return Recording(Tape((call,), tuple(leaves), outputs), stored)

    def pieces(
        self, incoming: Mapping[int, Tensor], given: Mapping[str, Tensor]
    ) -> Iterator[Piece]:
        incoming = {place: whole(gradient) for place, gradient in incoming.items()}
        given = {name: whole(gradient) for name, gradient in given.items()}
        for part in self._parts:
            steps = {place: part.result_steps[place] for place in incoming}
            if part.piece and None not in steps.values():
                with unseen():
                    for place, own in steps.items():
                        part.piece.incoming[place] = _part(incoming[place], own or ())
                        if self._factor != 1:
                            part.piece.incoming[place] = incoming[place].double() * self._factor
                    for name in given.keys() & part.names:
                        part.piece.given[name] = _part(given[name], part.steps[name])
                yield part.piece


@dataclasses.dataclass(frozen=True)
class _Input:
    name: str


def _filled(call: Any, inputs: Mapping[str, Tensor]) -> Any:
    return tree_map(lambda value: inputs[value.name] if isinstance(value, _Input) else value, call)


def _again(
    operator: Any,
    call: Any,
    setting: Conditions,
    inputs: Mapping[str, Tensor],
    changed: Mapping[str, Tensor],
) -> Sequence[Tensor]:
    own = {**inputs, **changed}
    if operator._schema.is_mutable or "batch_norm" in str(operator):
        own = {name: tensor.clone() for name, tensor in own.items()}
    args, kwargs = _filled(call, own)
    with setting.restored(), torch.no_grad():
        return [t for t in tensors_in(operator(*args, **kwargs)) if is_inexact(t)]
