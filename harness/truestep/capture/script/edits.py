"""What a script does to its gradients between a backward pass and a step."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from typing import Any, Callable, Iterable, Iterator, Sequence

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from truestep.capture import lines
from truestep.capture.samples import sample, type_of
from truestep.capture.script.journal import Journal, is_in_backward
from truestep.capture.script.models import Models
from truestep.capture.tape.arguments import tensors_in
from truestep.capture.tape.slots import is_plain, storage_of
from truestep.protocol.observed import Edit

_WITNESSES = 8
"""How many gradients a clipping's factor is measured on."""
_EXACT = re.compile(
    r"(true_)?div(ide)?|mul|add|sub|neg|sum|mean|copy|_to_copy|clone|cat|stack|fill|zero|detach"
    r"|(new_)?(empty|zeros|ones|full).*|lift_fresh|scalar_tensor|_local_scalar_dense|record_stream"
)


class Hook:
    """A hook that does DDP's communication, as its operators show it."""

    def __init__(self, *types: str) -> None:
        self.edit = Edit("hook", 0, lines.line(), types=types)

    def note(self, operator: Any, result: Any) -> None:
        name = operator.overloadpacket.__name__.rstrip("_")
        is_exact = operator.namespace != "aten" or operator.is_view or _EXACT.fullmatch(name)
        types = {type_of(t) for t in tensors_in(result) if t.is_floating_point()}
        self.edit = dataclasses.replace(
            self.edit,
            types=tuple(sorted(types.union(self.edit.types))),
            is_lossy=self.edit.is_lossy or not is_exact,
        )


class Edits:
    def __init__(self, journal: Journal, models: Models) -> None:
        self._journal, self._models = journal, models
        self.noted: list[Edit] = []
        self.hooks: list[Hook] = []
        self.loss_scale = 1.0
        """The factor by which a scaler has just multiplied a loss."""
        self._memory: dict[int, tuple[StorageWeakRef, dict[str, None]]] = {}
        """By storage, the weights whose gradients the last backward passes left there."""
        self._is_explained = False
        self.written: set[int] | None = None
        """While it is a set, it gathers the storages that operators write to."""

    def after_backward(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        self._memory = {at: kept for at, kept in self._memory.items() if not kept[0].expired()}
        for name, weight in weights:
            if (gradient := _dense(weight.grad)) is not None:
                mark = StorageWeakRef(gradient.untyped_storage())
                self._memory.setdefault(storage_of(gradient), (mark, {}))[1][name] = None

    def note_writes(self, operator: str, tensors: Sequence[Tensor]) -> None:
        if self.written is not None:
            self.written.update(storage_of(t) for t in map(_dense, tensors) if t is not None)
        if self._is_explained:
            return
        found = (_dense(tensor) for tensor in tensors)
        places = [at for t in found if t is not None and (at := storage_of(t)) in self._memory]
        if names := [name for at in places for name in self._memory[at][1]]:
            self.note("clear" if "zero_" in operator else "write", names)

    def note_if_replaced(self, name: str, gradient: Tensor) -> None:
        own = _dense(gradient)
        if own is not None and storage_of(own) not in self._memory:
            self.note("write", [name], line="")

    def note_if_idle(self, weights: Sequence[Tensor], threshold: float) -> None:
        if all(isinstance(own, Tensor) and own.grad is None for own in weights):
            names = [name for name, _ in self._models.named(weights)]
            self.note("clip_nothing", names, threshold=threshold, given=len(weights))

    def note(self, kind: str, names: Sequence[str], line: str | None = None, **how: Any) -> None:
        at = lines.line() if line is None else line
        edit = Edit(kind, self._journal.passes, at, tuple(names), **how)
        last = self.noted[-1] if self.noted else None
        if last and kind in ("write", "clear") and _is_same_place(last, edit):
            self.noted[-1] = dataclasses.replace(last, names=(*last.names, *names))
        else:
            self.noted.append(edit)

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """Ignore the writes in here, which are those of a call that is noted as a whole."""
        before, self._is_explained = self._is_explained, True
        try:
            yield
        finally:
            self._is_explained = before

    def whole_call(
        self, kind: str, weights: Sequence[Tensor], run: Callable[[], Any], threshold: float = 0.0
    ) -> Any:
        if self._is_explained:
            return run()
        witnesses: list[tuple[Any, Tensor]] = []
        with self._journal.aside("combine"):
            for weight in weights if kind == "clip_norm" else ():
                if weight.grad is not None and len(witnesses) < _WITNESSES:
                    before = sample(weight.grad).double()
                    witnesses += [(weight, before)] * bool(before.any())
        with self.explained():
            result = run()
        with self._journal.aside("combine"):
            along = sum(float(sample(w.grad).double() @ before) for w, before in witnesses)
            size = sum(float(before @ before) for _, before in witnesses)
            names = [name for name, _ in self._models.named(weights)]
            self.note(
                kind,
                names,
                factor=along / size if size else 1.0,
                threshold=threshold,
                given=len(weights),
                found_gradients=any(weight.grad is not None for weight in weights),
                is_in_backward=is_in_backward(),
            )
        return result


def _dense(tensor: Any) -> Tensor | None:
    own: Tensor | None = getattr(tensor, "_local_tensor", tensor)
    return own if own is not None and is_plain(own) else None


def _is_same_place(one: Edit, other: Edit) -> bool:
    return (one.kind, one.after, one.line) == (other.kind, other.after, other.line)
