"""Each backward pass of a script: the gradient that it gives each weight, and what led to it."""

from __future__ import annotations

import hashlib
import itertools
import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any, Callable, Iterator, Sequence

import torch
from torch import Tensor

from truestep.capture.script import lines
from truestep.capture.script.edits import Edits
from truestep.capture.script.forwards import Forwards
from truestep.capture.script.journal import Journal
from truestep.capture.script.models import Models, weights_of
from truestep.capture.script.samples import local, sample, sketch, type_of
from truestep.capture.script.taping import Taping
from truestep.capture.script.terms import Terms
from truestep.capture.tape.format import Recording
from truestep.errors import Unsupported
from truestep.protocol.observed import Backward

_LINKS = ("backward", "loss", "combine", "loop")


@dataclass(frozen=True)
class BackwardCall:
    """A script's call of `backward`, or of `torch.autograd.grad`."""

    roots: Sequence[Tensor]
    carry_out: Callable[[], Any]
    retains: bool
    inputs: Sequence[Tensor] = ()
    """The tensors that are to get gradients, if not all."""
    accumulates: bool = True


class RunningPass:
    """One pass while it runs."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.types: dict[str, str] = {}
        self.weights: dict[Any, tuple[str, Tensor]] = {}
        """Each weight with its name, by the node that accumulates its gradient."""
        self.handles: list[Any] = []
        self.recording: Recording | None = None
        self.obstacle = ""
        self.terms: Terms | None = None
        self.reaches_inputs = False
        self.communicating: dict[str, None] = {}

    def note_collective(self) -> None:
        """Note which `autograd.Function` runs a collective.

        Python's stack tells, since a sharding stack's hooks run under a function's node too.
        """
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            is_autograds = frame.f_code.co_filename == torch.autograd.function.__file__
            if is_autograds and (kind := getattr(frame.f_locals.get("self"), "_forward_cls", None)):
                self.communicating[kind.__name__] = None
                return
            frame = frame.f_back

    def add(self, name: str, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        if hasattr(gradient, "placements"):
            self.types[name] = ""
            return
        self.types[name] = type_of(local(gradient))
        views = {"gradient": sample, "sketch": sketch} if self.recording else {"gradient": sample}
        for kind, view in views.items():
            own = view(gradient)
            own = own.to(torch.promote_types(own.dtype, torch.float32))
            earlier = self.tensors.get(f"{kind}/{name}")
            self.tensors[f"{kind}/{name}"] = own if earlier is None else earlier + own


class Backwards:
    def __init__(
        self,
        journal: Journal,
        models: Models,
        forwards: Forwards,
        edits: Edits,
        taping: Taping,
        line_of: Callable[[Any], str],
    ) -> None:
        self._journal, self._models, self._forwards = journal, models, forwards
        self._edits, self._taping, self._line_of = edits, taping, line_of
        self.running: RunningPass | None = None
        self.trained: set[str] = set()
        """The weights that have had a gradient."""
        self.without_optimizer: dict[str, Tensor] = {}
        """The weights that have had a gradient, for as long as the script has no optimizer."""

    def nested(self, roots: Sequence[Tensor]) -> None:
        """Follow the backward pass that a reentrant recompute runs inside the script's."""
        with self._journal.aside(*_LINKS):
            if self.running:
                self._hook(self.running, roots)

    def run(self, request: BackwardCall) -> Any:
        run, journal, site, roots = RunningPass(), self._journal, lines.site(), request.roots
        mark = ""
        with journal.aside(*_LINKS):
            mark = self._weights_mark()
            self._take_tape(run, roots, site)
            if request.accumulates:
                run.reaches_inputs = self._hook(run, roots)
        with journal.aside("loss"):
            run.terms = Terms(roots, journal, self._line_of)
        self.running = run
        try:
            result = request.carry_out()
        finally:
            self.running = None
            for handle in run.handles:
                handle.remove()
        journal.passes += 1
        with journal.aside(*_LINKS):
            for weight, gradient in () if request.accumulates else zip(request.inputs, result):
                if name := self._models.name_of(weight):
                    run.add(name, gradient)
            self._write(run, request, site, mark)
        with journal.aside("backward"):
            if run.recording:
                self._taping.write(run.recording, journal.passes)
            self._taping.end_pass(() if request.retains else roots)
        return result

    def _take_tape(self, run: RunningPass, roots: Sequence[Tensor], site: str) -> None:
        try:
            run.recording = self._taping.take(roots, site)
        except Unsupported as reason:
            run.obstacle = str(reason)

    def _leaves(self, roots: Sequence[Tensor]) -> Iterator[tuple[Any, str | None]]:
        waiting = [root.grad_fn for root in roots if root.grad_fn is not None]
        seen = set(waiting)
        while waiting:
            node = waiting.pop()
            if type(node).__name__ == "AccumulateGrad":
                yield node, self._models.name_of(node.variable)  # type: ignore[attr-defined]
            later = {each for each, _ in node.next_functions if each is not None} - seen
            seen |= later
            waiting += later

    def _hook(self, run: RunningPass, roots: Sequence[Tensor]) -> bool:
        """Hook the weights, and return whether a tensor that is no weight gets a gradient too."""

        def keeper(name: str) -> Callable[[Sequence[Tensor | None]], None]:
            def keep(gradients: Sequence[Tensor | None]) -> None:
                with self._journal.aside(*_LINKS):
                    run.add(name, gradients[0])

            return keep

        leaves = list(self._leaves(roots))
        for node, name in leaves:
            if name and node not in run.weights:
                run.weights[node] = name, node.variable
                run.handles.append(node.register_prehook(keeper(name)))
        return any(name is None for _, name in leaves)

    def _weights_mark(self) -> str:
        mark = hashlib.sha256()
        for optimizer in list(self._models.optimizers):
            for weight in itertools.islice(weights_of(optimizer), 2):
                mark.update(sample(weight).double().numpy().tobytes())
        return mark.hexdigest()[:12]

    def _write(self, run: RunningPass, request: BackwardCall, site: str, mark: str) -> None:
        journal, edits, roots = self._journal, self._edits, request.roots
        forwards, random_state, draws, routes = self._forwards.take()
        held = (weight for each in list(self._models.optimizers) for weight in weights_of(each))
        named = ((self._models.name_of(weight) or "", weight) for weight in held if weight.is_leaf)
        edits.after_backward([*run.weights.values(), *named])
        self.trained.update(run.types)
        self.without_optimizer.update(run.weights.values())
        if self._models.has_had_optimizer:
            self.without_optimizer.clear()
        journal.devices.update(root.device.type for root in roots)
        terms, other_divisors = run.terms.found() if run.terms else ((), ())
        record = Backward(
            number=journal.passes,
            site=site,
            line=lines.line(),
            types=run.types,
            loss_scale=edits.loss_scale,
            terms=terms,
            other_divisors=other_divisors,
            hides_a_term=bool(run.terms and run.terms.hides_a_term),
            loss_function=run.terms.function if run.terms else "",
            forwards=forwards,
            random_state=random_state,
            draws=draws,
            routes=routes,
            gathers=self._forwards.gathers,
            epochs=self._forwards.epochs,
            weights_mark=mark,
            accumulates=request.accumulates,
            is_for_some=bool(request.inputs),
            reaches_inputs=run.reaches_inputs,
            communicating=tuple(run.communicating),
            obstacle=run.obstacle,
            narrowest=self._forwards.narrowest,
            tf32=any(map(_may_narrow_products, roots)),
        )
        losses = {f"loss/{place}": sample(root) for place, root in enumerate(roots)}
        journal.write(f"pass{journal.passes}", record, {**run.tensors, **losses})


def _may_narrow_products(root: Tensor) -> bool:
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):  # before torch 2.9
        is_narrow = torch.get_float32_matmul_precision() != "highest"
        return is_narrow or (root.is_cuda and backends.cudnn.allow_tf32)
    cuda = (backends.cuda.matmul, backends.cudnn.conv)
    owners = cuda if root.is_cuda else (backends.mkldnn.matmul, backends.mkldnn.conv)
    return any(owner.fp32_precision in ("tf32", "bf16") for owner in owners)
