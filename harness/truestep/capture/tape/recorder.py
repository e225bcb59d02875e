"""Writing down a forward pass, call by call. It changes no result and draws no random number."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from truestep.capture.tape import gradients
from truestep.capture.tape.arguments import (
    draws,
    encode_argument,
    is_inexact,
    numbers_in,
    tensors_in,
    written_by,
)
from truestep.capture.tape.format import Call, Recording, Span, Tape
from truestep.capture.tape.formulas import formula_for
from truestep.capture.tape.needed import Needed, NeededTensors, needed_for
from truestep.capture.tape.own_backward import Listener, is_recompute, listening
from truestep.capture.tape.scales import holds_8_bits, is_cast
from truestep.capture.tape.slots import NameOf, Slots, copy_of, is_plain, storage_of

_IN_A_RECOMPUTE = "it calls {}, which cannot be replayed, inside a reentrant recompute"
_DETACH, _ALIAS = "aten.detach.default", "aten.alias.default"


def draws_inside(operator: str) -> bool:
    """Whether an operator's random numbers are in no result, so that nothing can be pinned."""
    is_torchs = operator.startswith("aten.") or formula_for(operator) is not None
    return is_torchs and any(part in operator for part in ("attention", "rrelu", "rnn"))


class Pass:
    """One forward pass. Its tensors are complete only once its backward pass has run."""

    def __init__(self, name_of: NameOf, listener: Listener) -> None:
        self.slots, self._listener = Slots(name_of), listener
        self.calls: list[Call] = []
        self.spans: dict[int, Span] = {}
        self._span_numbers = itertools.count()
        self.obstacle = ""
        self._written: list[set[int]] = []
        self._open: Span | None = None
        self._recompute_depth: int | None = None
        """Inside a reentrant recompute, how many `no_grad` blocks are its own or outside it."""
        self._unhooked: Callable[[], None] | None = None

    def _is_differentiated(self) -> bool:
        if self._open or torch.is_grad_enabled():
            return True
        depth = self._recompute_depth
        return depth is not None and self._listener.no_grad_depth <= depth

    def _is_wanted(
        self, operator: Any, given: list[Tensor], written: list[Tensor], no_grad: bool
    ) -> bool:
        # Without gradients, only what changes a computed tensor, or could later, must be replayed.
        touched = given[:1] if operator.is_view else written
        return not no_grad or any(map(self.slots.is_computed, touched))

    def _run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        return operator(*args, **kwargs)

    def _changed_unseen(self, tensor: Tensor) -> None:
        self.slots.changed_unseen(tensor)

    def _add(self, call: Call, given: list[Tensor], changed: list[Tensor]) -> None:
        self.calls.append(call)
        self._written.append(set(map(storage_of, changed)))

    def hooked(self, tensor: Tensor) -> None:
        if (slot := self.slots.find(tensor)) is not None:
            self.slots.hookable[slot] = tensor

    def call(self, operator: Any, args: Any, kwargs: Any) -> Any:
        self._hook_last_span()
        given, name = tensors_in([args, list(kwargs.values())]), str(operator)
        if self.obstacle:
            return self._run(operator, args, kwargs)
        if operator.namespace == "c10d" and not self._open:
            for tensor in tensors_in(args[:1]):  # it fills them, and its schema does not say so
                if not tensor.requires_grad:
                    self.slots.forget(tensor)
        written, no_grad = written_by(operator, args, kwargs), not self._is_differentiated()
        if not self._is_wanted(operator, given, written, no_grad):
            for tensor in written:
                self._changed_unseen(tensor)
            return self._run(operator, args, kwargs)
        if self._open and any(map(holds_8_bits, given)):
            self._open.opaque = True
            return self._run(operator, args, kwargs)
        if strange := [t for t in given if not is_plain(t)]:
            kind = type(strange[0]).__name__
            is_class = kind not in ("Tensor", "Parameter")
            self.obstacle = f"its tensors are {f'of the class {kind}' if is_class else 'not dense'}"
            return self._run(operator, args, kwargs)
        is_random = draws(operator, args, kwargs)
        is_foreign = operator.namespace != "aten" and not formula_for(name)
        if is_foreign or (is_random and draws_inside(name)):
            return self._foreign(operator, args, kwargs, given, written)
        try:
            encode = functools.partial(encode_argument, number_of=self.slots.input)
            taped = encode(args), {key: encode(value) for key, value in kwargs.items()}
        except TypeError:
            return self._foreign(operator, args, kwargs, given, written)
        result = self._run(operator, args, kwargs)
        outputs = tensors_in(result)
        if self._open and _leaves_the_dispatcher(name, given):
            self._open.leaks = True
        if self._open and is_cast(operator.overloadpacket.__name__, args, result):
            self._open.opaque = True  # its backward pass rightly ignores the rounding
        pins = tuple(
            self.slots.pin(output) if is_pinned(operator, output, given, is_random) else None
            for output in outputs
        )
        slots = tuple(map(self.slots.output, outputs))
        if name == _DETACH and self._open:
            name = _ALIAS  # gradients are off in there anyway, so it says nothing of the derivative
        elif name == _DETACH:
            self.slots.detached(slots[0], numbers_in(taped[0])[0])
        for tensor in written:
            self.slots.changed(tensor)
        call = Call(name, *taped, slots, pins if any(pins) else (), no_grad)
        self._add(call, given, [*outputs, *written])
        return result

    def _foreign(
        self, operator: Any, args: Any, kwargs: Any, given: list[Tensor], written: list[Tensor]
    ) -> Any:
        """Run a call that cannot be replayed, taking its results and gradients as they come."""
        inputs = [t for t in given if t.requires_grad and torch.is_grad_enabled()]
        edges = {self.slots.input(tensor): gradients.edge_of(tensor) for tensor in inputs}
        result = self._run(operator, args, kwargs)
        for tensor in written:
            self._changed_unseen(tensor)
        if self._open:
            self._open.opaque |= bool(given)
        elif self._recompute_depth is not None and any(map(self.slots.is_computed, given)):
            self.obstacle = _IN_A_RECOMPUTE.format(operator)
        elif inputs and tensors_in(result):
            span = Span(str(operator), len(self.calls), inputs=list(edges), opaque=True)
            outputs = self._close(span, tensors_in(result))
            # Autograd gives them their history only after this returns.
            self._unhooked = functools.partial(self._hook, span, outputs, edges)
        elif any(map(self.slots.is_computed, written)):
            self.obstacle = f"{operator} changes a tensor in place"
        return result

    def function(self, kind: type, args: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        self._hook_last_span()
        if self._open or self.obstacle or not self._is_differentiated():
            return run()
        if any(map(torch._C._functorch.is_functorch_wrapped_tensor, tensors_in(args))):
            return run()  # `torch.func` calls it again, with the tensors that these wrap
        if is_recompute(kind, args):
            self._listener.recomputes, outer = True, self._recompute_depth
            self._recompute_depth = self._listener.no_grad_depth + 1
            try:
                return run()
            finally:
                self._recompute_depth = outer
        with _unrecorded():
            inputs = [t for t in args if isinstance(t, Tensor) and t.requires_grad]
            edges = {self.slots.input(tensor): gradients.edge_of(tensor) for tensor in inputs}
        self._open = span = Span(kind.__name__, len(self.calls), inputs=list(edges))
        if code := getattr(inspect.unwrap(kind.backward), "__code__", None):  # type: ignore[attr-defined]
            span.line = f"{code.co_filename}:{code.co_firstlineno}"
        try:
            result = run()
        finally:
            self._open = None
        if self._recompute_depth is not None:
            # Its gradients cannot be watched in there, so its calls must be all that it computes.
            fills = ("empty" in call.operator for call in self.calls[span.first :])
            if span.opaque or span.leaks or any(fills):
                self.obstacle = _IN_A_RECOMPUTE.format(span.name)
        elif inputs:
            with _unrecorded():
                self._hook(span, self._close(span, tensors_in(result)), edges)
        return result

    def _close(self, span: Span, results: Sequence[Tensor]) -> list[Tensor]:
        outputs = list(filter(is_inexact, results))
        span.opaque |= any(self.slots.find(output) is None for output in outputs)
        span.end, span.outputs = len(self.calls), list(map(self.slots.output, outputs))
        number = next(self._span_numbers)
        self.spans[number] = span
        for slot, output in zip(span.outputs, outputs):
            self.slots.stored[f"span/{number}/value/{slot}"] = copy_of(output)
        return outputs

    def _hook(self, span: Span, outputs: list[Tensor], edges: dict[int, gradients.Edge]) -> None:
        span.constants = [slot for slot, t in zip(span.outputs, outputs) if not t.requires_grad]
        prefix = f"span/{max(self.spans)}"
        gradients.watch_node(dict(zip(span.outputs, outputs)), edges, self.slots.stored, prefix)

    def _hook_last_span(self) -> None:
        if self._unhooked:
            self._unhooked()
            self._unhooked = None

    def finish(self, roots: Sequence[Tensor]) -> Recording:
        """A recording of what leads to the roots, which their backward pass will complete."""
        recording, slots = self.recording(roots), self.slots
        if not recording.tape.obstacle:
            needed = self.needed(recording.tape.roots).slots
            for slot, tensor in list(slots.hookable.items()):
                if slot in needed:
                    gradients.watch_hooks(tensor, slots.stored, f"hooked/{slot}")
            for slot, root in zip(recording.tape.roots, roots):
                gradients.watch_seed(root, slots.stored, f"seed/{slot}")
        return recording

    def recording(self, roots: Sequence[Tensor], from_outside_too: bool = False) -> Recording:
        """`from_outside_too` takes a tensor that was computed before the pass as a constant."""
        self._hook_last_span()
        slots, obstacle = self.slots, self.obstacle
        if not all(slots.find(root) is not None for root in roots):
            obstacle = obstacle or "its loss does not come from calls that torch's dispatcher saw"
        if obstacle:
            return Recording(Tape(obstacle=obstacle), {})
        ends = tuple(map(slots.input, roots))
        needed = self.needed(ends)
        if not (from_outside_too or needed.slots.isdisjoint(slots.with_history)):
            obstacle = "it starts from a tensor that was computed before it"
            return Recording(Tape(obstacle=obstacle), {})
        tape = Tape(
            calls=tuple(itertools.compress(self.calls, needed.calls)),
            leaves=tuple(leaf for leaf in slots.leaves if leaf.slot in needed.slots),
            roots=ends,
            spans=tuple(needed.spans.values()),
            strides=slots.strides,
        )
        return Recording(tape, NeededTensors(slots.stored, needed))

    def needed(self, roots: Sequence[int]) -> Needed:
        return needed_for(roots, self.calls, self._written, self.spans, self.slots.storages)


def is_pinned(operator: Any, output: Tensor, given: Sequence[Tensor], is_random: bool) -> bool:
    if is_inexact(output):
        return is_random and str(operator) != "aten.native_dropout.default"
    # Whole numbers that come from whole numbers are the same everywhere.
    return is_random or (any(map(is_inexact, given)) and not operator.is_view)


def _leaves_the_dispatcher(name: str, given: Sequence[Tensor]) -> bool:
    if name == "aten._local_scalar_dense.default":
        return is_inexact(given[0])
    return name == "aten.lift_fresh.default" and given[0].numel() > 1


def _unrecorded() -> Any:
    return torch.utils._python_dispatch._disable_current_modes()


class Recorder(TorchDispatchMode, Listener):
    """A mode that sees every call while it is installed, and writes down those of a `Pass`."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        Listener.__init__(self)
        self.current: Pass | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[Recorder]:
        with listening(self), self:
            yield self

    def begin(self, name_of: NameOf) -> Pass:
        torch.clear_autocast_cache()  # a cached cast of a weight was made off this tape
        self.current, self.recomputes = Pass(name_of, self), False
        return self.current

    def finish(self, roots: Sequence[Tensor]) -> Recording:
        assert self.current is not None
        current, self.current = self.current, None
        return current.finish(roots)

    def function(self, kind: type, args: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        return self.current.function(kind, args, run) if self.current else run()

    def hooked(self, tensor: Tensor, *_: Any) -> None:
        if self.current:
            self.current.hooked(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.current is None:
            return func(*args, **(kwargs or {}))
        return self.current.call(func, args, kwargs or {})


def names_in(model: nn.Module) -> NameOf:
    held: dict[int, tuple[str, Tensor]] = {}

    def name_of(tensor: Tensor) -> str | None:
        if (tensor.requires_grad or isinstance(tensor, nn.Parameter)) and id(tensor) not in held:
            held.update({id(p): (name, p) for name, p in model.named_parameters()})
        return held[id(tensor)][0] if id(tensor) in held else None

    return name_of
