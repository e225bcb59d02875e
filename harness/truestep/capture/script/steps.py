"""Each call of a script's optimizers: what it was given, and what it made of that."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import inspect
import itertools
import numbers
import weakref
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from truestep.capture import lines
from truestep.capture.meshes import layout_of, summand
from truestep.capture.samples import local, sample, type_of
from truestep.capture.script.edits import Edits
from truestep.capture.script.holdings import Holding, Holdings
from truestep.capture.script.journal import Journal, is_in_backward
from truestep.capture.script.models import Models, is_shared
from truestep.capture.script.trials import COUNTERS, ELEMENTWISE, Trial
from truestep.capture.tape.slots import is_plain, storage_of
from truestep.errors import Unsupported
from truestep.protocol.observed import BY_HAND, Held, OptimizerCall
from truestep.stack_view import StackStep

_LINKS = ("loss", "combine", "update", "settings", "replicas", "loop")


@dataclass
class _Call:
    optimizer: Optimizer
    step: Callable[..., Any]
    kwargs: Mapping[str, Any]
    has_closure: bool = False
    is_judged: bool = True
    """Whether this call is judged. If it calls another optimizer, that call is judged instead."""
    record: OptimizerCall | None = None
    holdings: dict[str, Holding] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    summands: dict[str, tuple[int, ...]] = field(default_factory=dict)
    trial: Trial | None = None
    evaluations: int = 0
    sampled: dict[str, Holding] = field(default_factory=dict)
    """Those of the holdings whose turn it is, or all of them for a trial."""


class _ByHand(Optimizer):
    """Stands for the lines with which a script moves its weights itself."""

    def __init__(self) -> None:
        self.state = collections.defaultdict(dict)


class Steps:
    def __init__(
        self,
        journal: Journal,
        models: Models,
        edits: Edits,
        holdings: Holdings,
        ended: Callable[[OptimizerCall | None, dict[str, Tensor], bool], None],
    ) -> None:
        """`ended` gets each record if there is one, its tensors, and whether a new step begins."""
        self._journal, self._models, self._edits = journal, models, edits
        self._holdings, self._ended = holdings, ended
        self.optimizer: Callable[[], Optimizer | None] = lambda: None
        """That of the call which has just ended."""
        self.open: list[_Call] = []
        self.calls = self._passes_at_rest = 0
        self.numbers: Any = WeakIdKeyDictionary()
        self.names: Any = WeakIdKeyDictionary()
        """The weights that each optimizer has stepped."""
        self._next_number = itertools.count()
        self._last: OptimizerCall | None = None
        self._names_of_last: set[str] = set()
        self._by_hand = _ByHand()
        self._unfinished: _Call | None = None
        self.scaler: tuple[float, int] | None = None
        """A scaler's scale and its count of good steps, while it steps."""

    def begin(
        self, optimizer: Optimizer, step: Callable[..., Any], args: Any, kwargs: Any
    ) -> tuple[Any, Any]:
        """Return the arguments with which to call `step`. Then call `end`."""
        call = _Call(optimizer, step, kwargs)
        if any(outer.optimizer is optimizer for outer in self.open):  # a subclass calls its base
            call.is_judged = False
            self.open.append(call)
            return args, kwargs
        for outer in self.open:
            outer.is_judged = False
        self.calls += 1
        if args and callable(args[0]):
            args = (self._closure(call, args[0]), *args[1:])
        elif callable(kwargs.get("closure")):
            kwargs = {**kwargs, "closure": self._closure(call, kwargs["closure"])}
        else:
            self._evaluated(call, None)
        self.open.append(call)
        return args, kwargs

    def end(self, has_raised: bool) -> None:
        if (call := self.open.pop()).is_judged and not has_raised:
            self._finish(call)

    def note_writes(self, tensors: Sequence[Tensor], trained: Mapping[str, Tensor]) -> None:
        """In a script without an optimizer, the first write to a trained weight begins a step."""
        last_pass = self._last.last_pass if self._last else self._passes_at_rest
        if self._unfinished or self._journal.passes == last_pass:
            return
        with self._journal.aside(*_LINKS):
            written = set(map(storage_of, filter(is_plain, tensors)))
            if not written.isdisjoint(map(storage_of, filter(is_plain, trained.values()))):
                self._by_hand.param_groups = [{"params": list(trained.values())}]
                self._unfinished = _Call(self._by_hand, _ByHand.step, {})
                self._begin(self._unfinished, is_skipped=False)

    def end_one_by_hand(self) -> None:
        if call := self._unfinished:
            self._unfinished = None
            self._finish(call)

    def number_of(self, optimizer: Optimizer) -> int:
        number: int | None = self.numbers.get(optimizer)
        if number is None:
            number = self.numbers[optimizer] = next(self._next_number)
        return number

    def rest(self) -> None:
        """Forget the last step, and let go of what a script may want to free."""
        self._last, self._unfinished, self._by_hand.param_groups = None, None, []

    def wake(self) -> None:
        self._passes_at_rest = self._journal.passes

    def skip(self, optimizer: Optimizer) -> None:
        """Record a step that was skipped: the optimizer's gradients were thrown away."""
        optimizer = innermost(optimizer)
        call = _Call(optimizer, type(optimizer).step, {})
        with self._journal.aside(*_LINKS):
            self._begin(call, is_skipped=True)
        self._finish(call)

    def _closure(self, call: _Call, closure: Callable[[], Any]) -> Callable[[], Any]:
        def watched() -> Any:
            loss = closure()
            if call.is_judged:
                self._evaluated(call, loss)
            return loss

        call.has_closure = True
        return watched

    def _evaluated(self, call: _Call, loss: Any) -> None:
        call.evaluations += 1
        with self._journal.aside(*_LINKS):
            if call.evaluations == 1:
                self._begin(call, is_skipped=bool(getattr(call.optimizer, "found_inf", 0)))
            if call.trial:
                call.trial.evaluate({n: each.holder for n, each in call.holdings.items()}, loss)

    def _begin(self, call: _Call, is_skipped: bool) -> None:
        optimizer = call.optimizer
        if not (is_by_hand := optimizer is self._by_hand):
            self._models.note_optimizer(optimizer)
        views = (view.step(optimizer, call.kwargs) for view in self._models.views)
        stack = next(filter(None, views), None)
        call.holdings = self._holdings.of(optimizer, stack)
        factor = stack.factor if stack else 1 / _number(getattr(optimizer, "grad_scale", None))
        rule = "SGD" if is_by_hand else (stack and stack.rule) or _torchs_rule(call)
        left_out = self._journal.out_of_turn if rule else ()
        call.sampled = {name: own for name, own in call.holdings.items() if name not in left_out}
        held = {name: self._hold(call, name, stack, factor) for name in call.holdings}
        self.names.setdefault(optimizer, set()).update(held)
        call.tensors.update(_read(call, "before"))
        scale, growth = self.scaler or (stack.loss_scale if stack else None, None)
        call.record = OptimizerCall(
            number=0,
            optimizer=self.number_of(optimizer),
            kind=BY_HAND if is_by_hand else type(optimizer).__name__,
            line=lines.line(),
            passes=self._last_pass(),
            held=held,
            groups=tuple(map(_hyperparameters, optimizer.param_groups)),
            edits=(*(hook.edit for hook in self._edits.hooks), *self._edits.noted),
            is_skipped=is_skipped,
            rule=rule,
            is_stacks=stack is not None,
            is_inside_no_sync=not all(w.require_backward_grad_sync for w in self._models.wrappers),
            loss_scale=scale,
            scale_growth=growth,
            clip=stack.clip if stack else None,
            reduced_in=stack.reduced_in if stack else self._models.flats.reduced_in,
        )
        if not (call.record.rule or is_skipped):
            with self._trying(call):
                holders = {name: each.holder for name, each in call.holdings.items()}
                call.trial = Trial.of(optimizer, inspect.unwrap(call.step), holders)
                call.trial.has_closure = call.has_closure
                call.trial.parts = {name: each.part for name, each in call.holdings.items()}
                self._edits.written = set()

    def _last_pass(self) -> int:
        """The last backward pass, even a running one, since a script may step from a hook."""
        return self._journal.passes + is_in_backward()

    def _hold(self, call: _Call, name: str, stack: StackStep | None, factor: float) -> Held:
        holding = call.holdings[name]
        holder, part, squares = holding.holder, holding.part, 0.0
        if name in call.sampled and not part.is_whole:
            call.tensors[f"owned/{name}"] = part.owned()
        if name in call.sampled and holder.grad is not None:
            gradient = _sample(call, f"gradient/{name}", holding, holder.grad)
            call.tensors[f"gradient/{name}"] = gradient * factor if factor != 1 else gradient
        if holder.grad is not None:
            squares = part.squares(holder.grad) * factor**2
            if not (stack or is_in_backward()):
                self._edits.note_if_replaced(name, holder.grad)
        return Held(
            group=holding.group,
            dtype=type_of(local(holder)),
            ranks=stack.ranks if stack else self._models.ranks_of(holding.weight),
            squares=squares,
            is_trainable=holding.weight.requires_grad,
            is_master=holder is not holding.weight,
            is_shared=is_shared(holder),
            has_turn=name not in self._journal.out_of_turn,
        )

    @contextlib.contextmanager
    def _trying(self, call: _Call) -> Iterator[None]:
        try:
            yield
        except Unsupported as reason:
            assert call.record is not None
            call.record, call.trial = dataclasses.replace(call.record, no_trial=str(reason)), None

    def _finish(self, call: _Call) -> None:
        journal = self._journal
        self._edits.noted, self.optimizer = [], weakref.ref(call.optimizer)
        self.number_of(call.optimizer)  # it is not idle, even if its step cannot be recorded
        record, is_new = None, not (call.record and self._continues(call.record))
        journal.steps += is_new  # one that cannot be recorded counts too, or the script would go on
        with journal.aside(*_LINKS):
            if call.record:
                call.tensors.update(_read(call, "after"))
                self._try(call, f"trial{journal.steps}.{len(self._names_of_last)}")
                numbers = {"number": journal.steps, "last_pass": self._last_pass()}
                call.record = dataclasses.replace(call.record, summands=call.summands)
                self._last = record = dataclasses.replace(call.record, **numbers)  # type: ignore[arg-type]
                self._names_of_last = {*record.held, *(() if is_new else self._names_of_last)}
        with journal.aside(*_LINKS):
            self._ended(record, call.tensors, is_new)

    def _continues(self, record: OptimizerCall) -> bool:
        """Whether a call goes on with the last step.

        A stack may call its optimizer once for each part of the weights.
        """
        last = self._last
        is_same = last and (last.optimizer, last.passes) == (record.optimizer, record.passes)
        return bool(is_same) and self._names_of_last.isdisjoint(record.held)

    def _try(self, call: _Call, file: str) -> None:
        written, self._edits.written = self._edits.written, None
        with self._trying(call):
            if call.trial and call.record:
                is_in_operators = _is_in_operators(call, written or set())
                results = call.trial.results_safely(self._journal.folder / file, is_in_operators)
                call.tensors.update((f"own_rule/{key}", own) for key, own in results.items())
                is_whole = len(call.trial.names) == len(call.holdings) and all(
                    each.part.is_whole for each in call.holdings.values()
                )
                is_whole &= not call.summands
                is_native = not is_in_operators or bool(results["exact/is_native"])
                call.record = dataclasses.replace(
                    call.record, is_trial_partial=not is_whole, is_native=is_native
                )


def innermost(optimizer: Optimizer) -> Optimizer:
    while isinstance(inner := vars(optimizer).get("optimizer"), Optimizer):
        optimizer = inner
    return optimizer


def _sample(call: _Call, key: str, holding: Holding, tensor: Tensor) -> Tensor:
    """A sample of a gradient or of state, which need not be placed as its weight is."""
    own, weights = layout_of(tensor), layout_of(holding.holder)
    if own is None or (weights and own.placements == weights.placements):
        return holding.part.sample(tensor)
    found, call.summands[key] = summand(tensor)
    return found


def _read(call: _Call, when: str) -> Iterator[tuple[str, Tensor]]:
    for name, holding in call.sampled.items():
        holder = holding.holder
        yield f"{when}/{name}", holding.part.sample(holder)
        for slot, value in call.optimizer.state.get(holder, {}).items():
            key = f"state_{when}/{slot}/{name}"
            if isinstance(value, numbers.Real):
                yield key, torch.tensor(float(value), dtype=torch.float64, device="cpu")
            elif isinstance(value, Tensor):
                with contextlib.suppress(Unsupported):
                    is_alike = value.shape == holder.shape and slot not in COUNTERS
                    own = _sample(call, key, holding, value) if is_alike else sample(value)
                    yield key, own if is_alike or value.ndim else own.reshape(())


def _is_in_operators(call: _Call, written: set[int]) -> bool:
    """Whether torch's dispatcher saw the step move its weights. It does not see a bare kernel."""
    holders = (own.holder for own in call.holdings.values() if own.holder.grad is not None)
    is_torchs = type(call.optimizer).__module__.startswith("torch.optim")
    return is_torchs or {storage_of(local(holder)) for holder in holders} <= written


def _torchs_rule(call: _Call) -> str:
    """The name of the class of `torch.optim` that this call is held to, if any.

    A class of torch's own is held to torch's code, whatever the script has patched into it.
    """
    kind = type(call.optimizer)
    base = next((each for each in kind.__mro__ if each.__module__.startswith("torch.optim")), kind)
    is_own = base is kind or inspect.unwrap(call.step).__module__.startswith("torch.optim")
    is_complex = any(holding.holder.is_complex() for holding in call.holdings.values())
    return base.__name__ if is_own and base.__name__ in ELEMENTWISE and not is_complex else ""


def _number(value: Any) -> float:
    return 1.0 if value is None else float(value)


def _hyperparameters(group: Mapping[str, Any]) -> dict[str, object]:
    def plain(value: Any) -> object:
        if value is None or isinstance(value, (bool, int, str)):
            return value
        if isinstance(value, (list, tuple)):
            return [plain(item) for item in value]
        return float(value)

    found = {}
    for key, value in group.items():
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            found.update({} if key in ("params", "param_names") else {str(key): plain(value)})
    return found
