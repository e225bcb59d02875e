"""Running a tape again under autograd: exactly in float64, or as a twin in the recorded types."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from truestep.capture.tape.arguments import (
    decode_argument,
    has_a_kink,
    is_inexact,
    named_argument,
    numbers_in,
    operator_named,
    wide_type,
)
from truestep.capture.tape.format import Call, Recording, Span
from truestep.capture.tape.formulas import formula_for
from truestep.errors import Unsupported

CHOICES = ("topk", "sort", "max", "min", "kthvalue", "median", "argmax", "argmin")
"""Operators that pick elements, so that a near tie sends two healthy runs different ways."""
COMPARISONS = ("gt", "ge", "lt", "le")
_UNFILLED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_NOT_THE_SAME = 0.3
"""A function's result that is this far from its calls' was computed by something else."""
_ERRORS = (RuntimeError, TypeError, IndexError, ValueError)

WeightOf = Callable[[str], Tensor]


@dataclass
class Result:
    roots: list[Tensor]
    gradients: dict[str, Tensor]
    """The gradients by name, for the seeds that were recorded."""
    derivatives: dict[tuple[int, int], Tensor] = field(default_factory=dict)
    """By span and slot, the gradient that a function should have given an input."""
    points: dict[tuple[int, int], Tensor] = field(default_factory=dict)
    """The values of those inputs."""
    flips: int = 0
    """How many calls would have picked other elements here."""


class Replay:
    def __init__(self, recording: Recording, weight_of: WeightOf) -> None:
        if recording.tape.obstacle:
            raise Unsupported(f"its step cannot be replayed, since {recording.tape.obstacle}")
        self.tape, self.tensors, self.weight_of = recording.tape, recording.tensors, weight_of
        self.opaque = {number for number, span in enumerate(self.tape.spans) if span.opaque}
        self.cut: set[int] = set()
        """Other spans whose recorded results and gradients are to be taken as they are."""
        self.only_seeded = False
        """Whether to leave out a root that no gradient reached, rather than start from ones."""
        self.overwrites = False
        """Whether the calls may overwrite leaves and saved tensors, as inside a function."""

    @functools.cached_property
    def is_smooth(self) -> bool:
        return not any(has_a_kink(call.operator) for call in self.tape.calls)

    def seeds(self) -> list[Tensor | None]:
        """The gradient that reached each root. None if none did, and ones then stand in."""
        found = (self.tensors.get(f"seed/{root}") for root in self.tape.roots)
        return [seed if seed is not None and seed.any() else None for seed in found]

    def run(self, twin: int | None = None, nudge: float = 0.0, derivatives: bool = False) -> Result:
        """Run the tape. Twins after the first move each weight by up to `nudge` of itself."""
        default = _default_type(torch.float64 if twin is None else torch.float32)
        copying = _copying_what_is_saved() if self.overwrites else contextlib.nullcontext()
        with torch.enable_grad(), default, copying:
            return _Run(self, twin, nudge, derivatives).result()


@contextlib.contextmanager
def _default_type(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class _ScratchValues(dict):  # type: ignore[type-arg]
    """Values for a trial that must leave the real ones alone."""

    def __init__(self, values: Mapping[int, Tensor]) -> None:
        self._values = values

    def __missing__(self, slot: int) -> Tensor:
        self[slot] = copy = self._values[slot].detach().clone()
        return copy


class _Run:
    def __init__(self, replay: Replay, twin: int | None, nudge: float, derivatives: bool) -> None:
        self.replay, self.tape, self.tensors = replay, replay.tape, replay.tensors
        self.is_exact, self.wants_derivatives = twin is None, derivatives
        self.found = Result([], {})
        self.ends: list[tuple[Tensor, Tensor]] = []
        """Tensors from which the backward pass starts, each with its gradient."""
        self.values = {
            int(name[6:]): self._laid_out(name[6:], self.stored(name))
            for name in self.tensors
            if name.startswith("given/")
        }
        self.leaves: list[tuple[str, Tensor]] = []
        generator = torch.Generator().manual_seed(twin or 0)
        for leaf in self.tape.leaves:
            value = replay.weight_of(leaf.name)
            if twin and is_inexact(value):
                value = value * (1 + nudge * (2 * torch.rand(value.shape, generator=generator) - 1))
            value = self.widened(value.to(decode_argument({"torch": leaf.dtype}, int)))
            value = self._laid_out(str(leaf.slot), value).requires_grad_(leaf.trainable)
            self.leaves += [(leaf.name, value)] * leaf.trainable
            value = self._hooked(leaf.slot, value)
            self.values[leaf.slot] = value.clone() if replay.overwrites else value

    def widened(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(wide_type(tensor.dtype) if self.is_exact else tensor.dtype)

    def stored(self, name: str) -> Tensor:
        return self.widened(self.tensors[name]).clone()

    def _laid_out(self, slot: str, value: Tensor) -> Tensor:
        """The value with the recorded order of dimensions, on which the views of it depend."""
        if not (strides := self.tape.strides.get(slot)):
            return value.contiguous()
        order = sorted(range(value.ndim), key=lambda dim: -strides[dim])
        return value.permute(order).contiguous().permute([*map(order.index, range(value.ndim))])

    def _hooked(self, slot: int, value: Tensor) -> Tensor:
        if (name := f"hooked/{slot}") in self.tensors and value.requires_grad:
            value.register_hook(lambda gradient: self.stored(name).to(gradient.dtype))
        return value

    def result(self) -> Result:
        done = 0
        for number, span in enumerate(self.tape.spans):
            self._calls(self.tape.calls[done : span.first], self.values)
            # A function's own forward pass may overwrite what autograd would have to keep.
            with _copying_what_is_saved():
                self._span(number, span)
            done = span.end
        self._calls(self.tape.calls[done:], self.values)
        for root, seed in zip(self.tape.roots, self.replay.seeds()):
            value = self.values[root]
            self.found.roots.append(value.detach())
            if seed is not None or not self.replay.only_seeded:
                self.ends.append((value, torch.ones_like(value) if seed is None else seed))
        found, leaves = self.found.gradients, [value for _, value in self.leaves]
        for (name, _), gradient in zip(self.leaves, _gradients(self.ends, leaves)):
            if gradient is not None:
                found[name] = found[name] + gradient if name in found else gradient
        return self.found

    def _span(self, number: int, span: Span) -> None:
        replay, calls = self.replay, self.tape.calls[span.first : span.end]
        if self.wants_derivatives and number not in replay.opaque:
            try:
                self._derive(number, span, calls)
            except (Unsupported, KeyError):
                replay.opaque.add(number)
        is_cut = number in replay.cut and not self._has_parameters_inside(span, calls)
        if is_cut or number in replay.opaque:
            for slot in span.inputs:
                if (name := f"span/{number}/to/{slot}") in self.tensors:
                    self.ends.append((self.values[slot].clone(), self.stored(name)))
            with torch.no_grad(), contextlib.suppress(Unsupported, KeyError):
                self._calls(
                    calls, trial := _ScratchValues(self.values)
                )  # for its whole-number results
                self.values.update({k: v for k, v in trial.items() if k not in self.values})
            for slot in span.outputs:
                self.values[slot] = self.stored(f"span/{number}/value/{slot}")
            return
        self._calls(calls, self.values)
        for slot in span.constants:
            self.values[slot] = self.values[slot].detach()

    def _has_parameters_inside(self, span: Span, calls: Sequence[Call]) -> bool:
        """Whether a span reads weights that are not among its inputs.

        A reversible network does, and its backward pass gives them their gradients unseen.
        """
        read = numbers_in([[call.args, list(call.kwargs.values())] for call in calls])
        trainable = {leaf.slot for leaf in self.tape.leaves if leaf.trainable}
        return not trainable.isdisjoint(set(read) - set(span.inputs))

    def _derive(self, number: int, span: Span, calls: Sequence[Call]) -> None:
        """The derivative of the function's own forward pass, for the gradients that it got."""
        values = _ScratchValues(self.values)
        inputs = {slot: values[slot].requires_grad_() for slot in span.inputs}
        values.update({slot: value.clone() for slot, value in inputs.items()})
        flips = self.found.flips
        self._calls(calls, values)
        self.found.flips, ends = flips, []
        for slot in span.outputs:
            right = self.stored(f"span/{number}/value/{slot}").nan_to_num()
            off = (values[slot].detach().nan_to_num() - right).norm()
            if self.is_exact and not off <= _NOT_THE_SAME * right.norm():
                raise Unsupported("its calls do not give its result")
            if (name := f"span/{number}/from/{slot}") in self.tensors:
                ends.append((values[slot], self.stored(name)))
        if not _depends_on_its_inputs(span, calls):
            raise Unsupported("its result does not come from its calls")
        for (slot, value), found in zip(inputs.items(), _gradients(ends, list(inputs.values()))):
            gradient = torch.zeros_like(value) if found is None else found
            if self.is_exact and not torch.isfinite(gradient).all():
                raise Unsupported("its calls have no finite derivative")
            self.found.derivatives[number, slot] = gradient
            self.found.points[number, slot] = value.detach()

    def _calls(self, calls: Sequence[Call], values: dict[int, Tensor]) -> None:
        decode = functools.partial(
            decode_argument, tensor_at=values.__getitem__, widen=self.is_exact
        )
        for call in calls:
            args = decode(call.args)
            kwargs = {key: decode(v) for key, v in call.kwargs.items() if key != "pin_memory"}
            try:
                with torch.no_grad() if call.no_grad else contextlib.nullcontext():
                    outputs = self._outputs(call, args, kwargs)
            except _ERRORS as error:
                why = str(error).partition("\n")[0]
                raise Unsupported(f"the CPU cannot replay {call.operator}: {why}") from None
            for slot, output in zip(call.outputs, outputs):
                is_new = slot not in values
                values[slot] = self._hooked(slot, output) if is_new else output

    def _outputs(self, call: Call, args: list[Any], kwargs: Any) -> Sequence[Any]:
        name = call.operator.split(".")[1]
        pins: list[Any] = [pin and self.stored(pin) for pin in call.pins]
        if formula := formula_for(call.operator):
            return _listed(formula(*args, **kwargs))
        operator = operator_named(call.operator)
        if name == "native_dropout":
            scale = 1 / (1 - args[1]) if args[1] < 1 else 0.0
            return args[0] * pins[1] * (1.0 if args[2] is False else scale), pins[1]
        if pins and all(pin is not None for pin in pins) and name not in CHOICES:
            if name in COMPARISONS and args[0].requires_grad:
                self.found.flips += not torch.equal(operator(*args, **kwargs), pins[0])
            return [args[0].copy_(pins[0])] if name.endswith("_") else pins
        if name in ("view", "_unsafe_view") and isinstance(args[1], list):
            return [args[0].reshape(args[1])]  # another kernel may lay its result out otherwise
        if isinstance(out := kwargs.get("out"), Tensor):  # which autograd refuses
            result = operator.overloadpacket(
                *args, **{k: v for k, v in kwargs.items() if k != "out"}
            )
            return [out.copy_(result) if out.shape == result.shape else result]
        outputs = _listed(operator(*args, **kwargs))
        if name in _UNFILLED:
            outputs[0].zero_()
        if len(pins) == 2 and "max_pool" in name:  # of tied elements, the one that was picked
            dim = -3 if "3d" in name else -2
            outputs[0] = args[0].flatten(dim).gather(-1, pins[1].flatten(dim)).view(pins[1].shape)
        if pins and name in CHOICES:
            chosen = pins[-1]
            self.found.flips += not torch.equal(outputs[-1], chosen)
            if len(pins) == 2 and args[0].ndim:
                dim = named_argument(operator, args, kwargs, "dim", -1)
                index = chosen if chosen.ndim == args[0].ndim else chosen.unsqueeze(dim)
                outputs[0] = args[0].gather(dim, index).view(chosen.shape)
        return [output if pin is None else pin for output, pin in zip(outputs, pins)] or outputs


def _copying_what_is_saved() -> Any:
    return torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t)


def _listed(result: Any) -> list[Any]:
    if isinstance(result, (list, tuple)):
        return [tensor for item in result for tensor in _listed(item)]
    return [result] if isinstance(result, Tensor) else []


def _gradients(
    ends: Sequence[tuple[Tensor, Tensor]], of: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    live = [(value, seed.to(value.dtype)) for value, seed in ends if value.requires_grad]
    if not (live and of):
        return [None] * len(of)
    values, seeds = zip(*live)
    try:
        found = torch.autograd.grad(values, of, seeds, allow_unused=True)
    except RuntimeError as error:
        why = str(error).partition("\n")[0]
        raise Unsupported(f"the CPU cannot differentiate its calls: {why}") from None
    return [g.to_dense() if g is not None and g.is_sparse else g for g in found]


def _depends_on_its_inputs(span: Span, calls: Sequence[Call]) -> bool:
    reached = set(span.inputs)
    for call in calls:
        inputs = numbers_in([call.args, list(call.kwargs.values())])
        if not reached.isdisjoint(inputs) and call.operator.split(".")[1] not in _UNFILLED:
            reached.update(
                call.outputs, inputs[:1] if call.outputs[:1] == tuple(inputs[:1]) else ()
            )
    return not reached.isdisjoint(span.outputs)
