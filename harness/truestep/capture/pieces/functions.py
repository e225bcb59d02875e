"""The piece of one call of an `autograd.Function`."""

from __future__ import annotations

import functools
import inspect
from dataclasses import dataclass
from typing import Any, Callable, Hashable, Mapping, Sequence

import torch
from torch import Tensor, nn

from truestep.capture import lines
from truestep.capture.pieces.nodes import arrived
from truestep.capture.pieces.piece import (
    BYTES_TO_REPLAY,
    CHEAP_ELEMENTS,
    Piece,
    Place,
    require_room,
)
from truestep.capture.pieces.setting import Conditions, arithmetic_of
from truestep.capture.samples import outline
from truestep.capture.tape.arguments import is_inexact, tensors_in, written_by
from truestep.capture.tape.aside import unseen
from truestep.capture.tape.format import Span
from truestep.capture.tape.own_backward import Listener
from truestep.capture.tape.recorder import Pass
from truestep.capture.tape.scales import is_cast
from truestep.capture.tape.slots import is_plain, storage_of

Run = Callable[[Any, Any, Any], Any]
_GENERATED = "GeneratedBackwardFor_"
_MOST_TAPED = 1 << 26


def name_of_function(kind: type) -> str:
    """A function's name. That of a custom operator is the operator's."""
    name = kind.__name__
    if name.startswith(_GENERATED):
        return name[len(_GENERATED) :].rpartition("_")[0].replace("_", ".", 1)
    return name


def _backward_code(kind: Any) -> Any:
    return getattr(inspect.unwrap(kind.backward), "__code__", None)


def settings_in(values: Any) -> Hashable:
    """The plain values among a call's arguments. Large whole numbers are sizes or seeds."""
    if isinstance(values, (list, tuple)):
        return tuple(map(settings_in, values[:16]))
    if isinstance(values, Tensor):
        return values.dtype, values.shape[-1:], values.ndim, values.requires_grad
    is_plain_value = isinstance(values, (bool, float, str)) or (
        isinstance(values, int) and abs(values) < 1 << 16
    )
    return repr(values) if is_plain_value else getattr(values, "__code__", type(values).__name__)


def numbers_kept(owner: object, depth: int = 2) -> Hashable:
    """The switches and factors that a function keeps for its backward pass, which may be opaque."""
    found = []
    for name, value in getattr(owner, "__dict__", {}).items():
        if isinstance(value, (bool, float)):
            found.append((name, repr(value)))
        elif depth > 1 and hasattr(value, "__dict__") and not isinstance(value, (Tensor, type)):
            found.append((name, repr(numbers_kept(value, depth - 1))))
    return tuple(found)


def kind_of(kind: type, args: Sequence[Any]) -> Hashable:
    """What two calls share if they run the same code. Some libraries make a class for each call."""
    return kind.__qualname__, _backward_code(kind), settings_in(list(args))


@dataclass(frozen=True)
class FunctionMark:
    """What a function's node tells of its call, should that turn out to be a fused loss."""

    code: Hashable
    whole_numbers: Sequence[Tensor]
    numbers: Sequence[float]
    results: Mapping[int, Tensor]
    """By their place on the node, the results of one element, or of one for each whole number."""
    piece: Piece | None

    @classmethod
    def of(
        cls, kind: type, args: Sequence[Any], results: Sequence[Tensor], call: FunctionCall | None
    ) -> FunctionMark:
        tensors = [arg for arg in args if isinstance(arg, Tensor) and is_plain(arg)]
        wholes = [t for t in tensors if t.dtype in (torch.int32, torch.int64) and t.numel() > 1]
        sizes = {1, *(tensor.numel() for tensor in wholes)}
        small = {
            t.output_nr: t.detach().clone()
            for t in results
            if t.grad_fn and t.numel() in sizes and is_plain(t)
        }
        if not small:
            return cls(None, (), (), {}, None)
        numbers = [float(arg) for arg in args if type(arg) in (int, float)]
        numbers += [float(t) for t in tensors if t.numel() == 1 and not t.is_complex()]
        words = tuple(arg for arg in args if isinstance(arg, (str, bool)))
        code = kind.__qualname__, words, len(numbers)
        return cls(code, wholes, numbers, small, call.piece if call else None)


class _Inside(Pass):
    """The tape of a function's forward pass, in which every call counts."""

    def __init__(self, name_of: Callable[[Tensor], str | None], most: int) -> None:
        super().__init__(name_of, Listener())
        self._open = self.span = Span("", 0)
        self.run: Run = lambda operator, args, kwargs: operator(*args, **kwargs)
        self._left = most

    def _run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        return self.run(operator, args, kwargs)

    def call(self, operator: Any, args: Any, kwargs: Any) -> Any:
        known = len(self.slots.elements)
        result = super().call(operator, args, kwargs)
        if len(self.slots.elements) > known or operator._schema.is_mutable:
            self._left -= sum(tensor.numel() for tensor in tensors_in(result))
        if self._left < 0 or self.span.opaque or self.span.leaks:
            self.obstacle = "it is large, or its calls are not all that it computes"
        return result


class FunctionCall:
    """Build it before the call, hand it the call's operators, and tell it the results."""

    def __init__(self, kind: type, args: Sequence[Any], place: Place, memory: int) -> None:
        self.names = {id(t): f"input {n}" for n, t in enumerate(args) if isinstance(t, Tensor)}
        self._real = {self.names[id(t)]: t for t in args if isinstance(t, Tensor)}
        tensors = list(self._real.values())
        require_room((tensor for tensor in tensors if tensor.requires_grad), memory)
        self._setting = Conditions(tensors)
        self._made: set[int] = set(map(storage_of, filter(is_plain, tensors)))
        self.inside: dict[str, Tensor] = {}
        """The trained weights that the call reads, though they are not among its arguments."""
        with unseen():
            inputs = {name: _kept(arrived(tensor)) for name, tensor in self._real.items()}
        again = functools.partial(
            _again, kind, [self.names.get(id(arg)) for arg in args], _hollow(args), self._setting
        )
        self.piece = Piece(name_of_function(kind), place, arithmetic_of(tensors), inputs)
        # To replay a CUDA graph would overwrite what the script still reads.
        if kind.__module__ != "torch.cuda.graphs":
            self.piece.again = functools.partial(again, inputs, self.inside)
        if (code := _backward_code(kind)) and not kind.__module__.startswith("torch."):
            self.piece.backward_line = lines.shortened(f"{code.co_filename}:{code.co_firstlineno}")
        self.piece.backward_line = self.piece.backward_line or place.line
        most = min(_MOST_TAPED, memory // BYTES_TO_REPLAY)
        self._tape: _Inside | None = _Inside(self._name_of, most - sum(map(Tensor.numel, tensors)))
        self._types = {tensor.dtype: tensor for tensor in tensors}

    def _name_of(self, tensor: Tensor) -> str | None:
        if id(tensor) not in self.names and isinstance(tensor, nn.Parameter):
            name = self.names[id(tensor)] = f"weight {len(self.names)}"
            self.piece.inputs[name] = tensor.detach()
            self.inside.update({name: tensor} if tensor.requires_grad else {})
        return self.names.get(id(tensor))

    def operator(self, operator: Any, args: Any, kwargs: Any, run: Run) -> Any:
        """Tape a call. If that breaks, the function is left to be judged by calling it."""
        assert self._tape is not None
        has_begun, results = False, []

        def really(*call: Any) -> Any:
            nonlocal has_begun
            has_begun = True
            results.append(run(*call))
            return results[0]

        try:
            return self._taped(operator, args, kwargs, really)
        except Exception as error:
            if has_begun and not results:
                raise  # the operator's own
            self._tape.obstacle = repr(error)
            return results[0] if results else run(operator, args, kwargs)

    def _taped(self, operator: Any, args: Any, kwargs: Any, run: Run) -> Any:
        assert self._tape is not None
        for tensor in filter(is_plain, written_by(operator, args, kwargs)):
            if storage_of(tensor) not in self._made:
                self._setting.written.setdefault(tensor._cdata, (tensor, tensor.clone()))
        if "c10d" in operator.namespace:
            self.piece.communicates, self.piece.again = True, None
        self._tape.run = run
        results = tensors_in(result := self._tape.call(operator, args, kwargs))
        self.piece.quantises |= is_cast(operator.overloadpacket.__name__, args, result)
        if not (operator.is_view or operator._schema.is_mutable):
            self._made.update(map(storage_of, filter(is_plain, results)))
        self._types.update((t.dtype, t.new_empty(0)) for t in results if t.dtype not in self._types)
        return result

    def ran(self, results: Sequence[Tensor]) -> None:
        """`results` are the floating ones."""
        assert self._tape is not None
        tape, piece, self._tape = self._tape, self.piece, None
        piece.arithmetic = arithmetic_of([*self._types.values(), *results])
        self._types, self._real = {}, {}
        with unseen():
            piece.results = {n: outline(t) for n, t in enumerate(results) if is_plain(t)}
            for result in results:
                if id(result) in self.names:  # as a function that only carries a hook returns it
                    tape.slots.input(result)
            recording = tape.recording(results, from_outside_too=True)
        piece.recording = None if recording.tape.obstacle else recording


def _kept(tensor: Tensor) -> Tensor:
    """A copy, since a kernel may overwrite its inputs. Large weights are left where they are."""
    is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
    if not is_plain(tensor) or (is_weight and tensor.numel() > CHEAP_ELEMENTS):
        return tensor
    copy = tensor.detach().clone()
    vars(copy).update(vars(tensor))  # a quantized weight carries its scales so
    return copy


def _hollow(args: Sequence[Any]) -> list[Any]:
    return [None if isinstance(arg, Tensor) else arg for arg in args]


def _again(
    kind: Any,
    names: Sequence[str | None],
    args: Sequence[Any],
    setting: Conditions,
    inputs: Mapping[str, Tensor],
    inside: Mapping[str, Tensor],
    changed: Mapping[str, Tensor],
) -> Sequence[Tensor]:
    with setting.restored(), torch.no_grad():
        own = {n: changed[n] if n in changed else _kept(inputs[n]) for n in filter(None, names)}
        before = {name: inside[name].data for name in inside.keys() & changed.keys()}
        try:
            for name in before:
                inside[name].data = changed[name]
            result = kind.apply(*(own[name] if name else arg for name, arg in zip(names, args)))
        finally:
            for name, data in before.items():
                inside[name].data = data
        return list(filter(is_inexact, tensors_in(result)))
