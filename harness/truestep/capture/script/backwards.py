"""Each backward pass of a script: the gradient that it gives each weight, and what led to it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
from dataclasses import dataclass
from typing import Any, Callable, Container, Iterator, Sequence

import torch
from torch import Tensor

from truestep.capture import lines
from truestep.capture.meaning.aims import Aim
from truestep.capture.meaning.losses import LossForm
from truestep.capture.meaning.texts import Texts
from truestep.capture.meshes import layout_of, ranks_in, summand
from truestep.capture.pieces.follower import Follower
from truestep.capture.pieces.graphs import Graphs
from truestep.capture.pieces.nodes import nodes_below
from truestep.capture.pieces.setting import arithmetic_of
from truestep.capture.samples import local, sample, type_of
from truestep.capture.script.edits import Edits
from truestep.capture.script.forwards import Forwards
from truestep.capture.script.fused_losses import FusedLosses
from truestep.capture.script.journal import Journal
from truestep.capture.script.models import Models, weights_of
from truestep.capture.script.taping import Taping
from truestep.capture.script.terms import Terms
from truestep.protocol.observed import Backward, Pieces, StagePlace
from truestep.protocol.targets import LossTargets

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


@dataclass(frozen=True)
class ScriptPieces:
    """The followers of a script's pieces, and where their verdict is to be had."""

    follower: Follower
    graphs: Graphs
    take: Callable[[], Pieces]


class RunningPass:
    """One pass while it runs."""

    def __init__(self, models: Models, out_of_turn: Container[str]) -> None:
        self._models, self._out_of_turn = models, out_of_turn
        self.tensors: dict[str, Tensor] = {}
        self.summands: dict[str, tuple[int, ...]] = {}
        self.team: set[int] = set()
        self.unused: dict[int, set[int]] = {}
        """By flat parameter, where those weights begin whose gradients are only filled in."""
        self.stage: StagePlace | None = None
        self.types: dict[str, str] = {}
        self.weights: dict[Any, tuple[str, Tensor]] = {}
        """Each weight with its name, by the node that accumulates its gradient."""
        self.handles: list[Any] = []
        self.terms: Terms | None = None
        self.targets: LossTargets | None = None
        self.reaches_inputs = False

    def add(self, name: str, weight: Tensor, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        members = self._models.members(weight)
        if name in self._out_of_turn and not members:
            self.types[name] = type_of(gradient)
            return
        if members:
            unused = self.unused.pop(id(weight), ())
            used = {n: m for n, m in members.items() if m.whole.offset not in unused}
            found = {n: m.whole.sample(gradient) for n, m in used.items() if m.is_trainable}
        elif layout := layout_of(gradient) or layout_of(weight):
            own, self.summands[f"gradient/{name}"] = summand(gradient, layout)
            self.team.update(ranks_in(layout))
            found = {name: own}
        else:
            found = {name: sample(gradient)}
        for each, own in found.items():
            self.types[each] = type_of(local(gradient))
            self.keep(f"gradient/{each}", own)

    def note_unused(self, flat: int, sizes: Sequence[int], gradients: Sequence[Any]) -> None:
        starts = itertools.accumulate(sizes, initial=0)
        unused = {start for start, own in zip(starts, gradients) if own is None}
        self.unused[flat] = unused & self.unused.get(flat, unused)

    def keep(self, key: str, own: Tensor) -> None:
        own = own.to(torch.promote_types(own.dtype, torch.float32))
        self.tensors[key] = self.tensors[key] + own if key in self.tensors else own


class Backwards:
    def __init__(
        self,
        journal: Journal,
        models: Models,
        forwards: Forwards,
        edits: Edits,
        taping: Taping,
        pieces: ScriptPieces,
        line_of: Callable[[Any], str],
    ) -> None:
        self._journal, self._models, self._forwards = journal, models, forwards
        self._edits, self._taping, self._line_of = edits, taping, line_of
        self._pieces, self._fused = pieces, FusedLosses()
        self._objective = functools.partial(journal.aside, "objective")
        self.texts = Texts(self._objective, journal.settings.shows_tokens)
        self.aims: list[Aim] = []
        self.tokens: list[Tensor] = []
        """The last pass's targets, and what its embeddings looked up. `align` relates the two."""
        self.running: RunningPass | None = None
        self._stage: StagePlace | None = None
        self.trained: set[str] = set()
        """The weights that have had a gradient."""
        self.without_optimizer: dict[str, Tensor] = {}
        """The weights that have had a gradient, for as long as the script has no optimizer."""
        self.sites: set[str] = set()
        self.line = ""
        """Where the last pass was called."""
        self.takes_gradients_by_hand = False
        """Whether any pass was one of `torch.autograd.grad`."""
        self.has_hidden_loss = False
        """Whether a function has been seen to compute a loss, or a part of one."""

    def rest(self) -> None:
        self.without_optimizer.clear()
        self.texts.clear()

    def weights_by_hand(self, models: Models) -> Iterator[Tensor]:
        return (weight for name, weight in models.weights() if name in self.trained)

    @contextlib.contextmanager
    def of_stage(self, stage: StagePlace) -> Iterator[None]:
        self._stage = stage
        try:
            yield
        finally:
            self._stage = None

    def nested(self, roots: Sequence[Tensor]) -> None:
        """Follow the backward pass that a reentrant recompute runs inside the script's."""
        with self._journal.aside(*_LINKS):
            if self.running:
                self._hook(self.running, roots)

    def run(self, request: BackwardCall) -> Any:
        run, journal, site, roots = (
            RunningPass(self._models, self._journal.out_of_turn),
            self._journal,
            lines.site(),
            request.roots,
        )
        mark, recording, behind = "", None, 0
        stages = (StagePlace(*own) for view in self._models.views if (own := view.stage()))
        stage = run.stage = self._stage or next(stages, None)
        with journal.aside():
            recording = self._taping.take(roots)
        with journal.aside(*_LINKS):
            mark = self._weights_mark()
            behind = self._pieces.follower.flow.behind(roots)
            if request.accumulates:
                run.reaches_inputs = self._hook(run, roots)
            if stage:
                self._hook_ends(run, roots)
        run.terms = Terms(journal, self._line_of, self._fused, self._pieces.follower.paused)
        form = LossForm(self._objective, self._line_of, self._fused.targets, self.texts.operands)
        for follower in (run.terms, form):
            follower.follow(roots if stage is None or stage.is_last else ())
        self.running = run
        try:
            result = request.carry_out()
            self._pieces.graphs.end_pass()
        finally:
            self.running = None
            for handle in run.handles:
                handle.remove()
        journal.passes += 1
        with self._objective():
            run.targets = self._targets_of(form)
        with journal.aside(*_LINKS):
            for weight, gradient in () if request.accumulates else zip(request.inputs, result):
                if name := self._models.name_behind(weight):
                    run.add(name, weight, gradient)
            self._write(run, request, site, mark, behind)
        with journal.aside():
            self._taping.end_pass(recording, () if request.retains else roots)
        return result

    def _targets_of(self, form: LossForm) -> LossTargets:
        form.end()
        self.aims, self.tokens = form.aims.found(), list(self.texts.tokens)
        terms = tuple(map(self.texts.describe, self.aims))
        self.texts.clear()
        return LossTargets(
            terms, tuple(form.oddities), form.ignores_labels, form.multiplies_by_zero
        )

    def _leaves(self, roots: Sequence[Tensor]) -> Iterator[tuple[Any, str | None]]:
        for node in nodes_below(roots):
            if type(node).__name__ == "AccumulateGrad":
                yield node, self._models.name_of(node.variable)

    def _hook(self, run: RunningPass, roots: Sequence[Tensor]) -> bool:
        """Hook the weights, and return whether a tensor that is no weight gets a gradient too."""

        def keeper(name: str, weight: Tensor) -> Callable[[Sequence[Tensor | None]], None]:
            def keep(gradients: Sequence[Tensor | None]) -> None:
                with self._journal.aside(*_LINKS):
                    run.add(name, weight, gradients[0])

            return keep

        for node in nodes_below(roots) if self._models.flats.members else ():
            if type(node).__name__.startswith("SplitWithSizes"):
                flat = getattr(node.next_functions[0][0], "variable", None)
                if flat is not None and flat in self._models.flats.members:
                    note = functools.partial(run.note_unused, id(flat), node._saved_split_sizes)
                    run.handles.append(node.register_prehook(note))
        leaves = list(self._leaves(roots))
        for node, name in leaves:
            if name and node not in run.weights:
                run.weights[node] = name, node.variable
                run.handles.append(node.register_prehook(keeper(name, node.variable)))
        return any(name is None for _, name in leaves)

    def _hook_ends(self, run: RunningPass, roots: Sequence[Tensor]) -> None:
        """Keep the gradient that a stage takes from the next one, and those that it hands back."""

        def keep(key: str, place: int, gradients: Sequence[Tensor | None]) -> None:
            with self._journal.aside("combine"):
                if (gradient := gradients[place]) is not None:
                    run.keep(key, sample(gradient))

        inputs = (node for node, name in self._leaves(roots) if name is None)
        ends = [(node, f"handed/{number}", 0) for number, node in enumerate(inputs)]
        if len(roots) == 1 and roots[0].grad_fn:  # one result may go into another
            ends.append((roots[0].grad_fn, "taken", roots[0].output_nr))
        for node, key, place in ends:
            run.handles.append(node.register_prehook(functools.partial(keep, key, place)))

    def _weights_mark(self) -> str:
        mark = hashlib.sha256()
        for optimizer in list(self._models.optimizers):
            for weight in itertools.islice(weights_of(optimizer), 2):
                mark.update(sample(weight).double().numpy().tobytes())
        return mark.hexdigest()[:12]

    def _write(
        self, run: RunningPass, request: BackwardCall, site: str, mark: str, behind: int
    ) -> None:
        journal, edits, roots = self._journal, self._edits, request.roots
        forwards, random_state, draws, routes = self._forwards.take()
        held = (weight for each in list(self._models.optimizers) for weight in weights_of(each))
        given = (weight for _, weight in run.weights.values())
        edits.after_backward(self._models.named([*given, *(own for own in held if own.is_leaf)]))
        self.trained.update(run.types)
        self.without_optimizer.update(run.weights.values())
        if self._models.has_had_optimizer:
            self.without_optimizer.clear()
        journal.devices.update(root.device.type for root in roots)
        journal.device = str(roots[0].device)
        terms, sums = run.terms.found() if run.terms else ((), ())
        follower, self.line = self._pieces.follower, lines.line()
        self.sites.add(site)
        self.takes_gradients_by_hand |= not request.accumulates
        self.has_hidden_loss |= bool(run.terms and run.terms.has_met_a_function)
        record = Backward(
            number=journal.passes,
            site=site,
            line=self.line,
            types=run.types,
            loss_scale=edits.loss_scale,
            terms=terms,
            sums=sums,
            targets=run.targets,
            hides_a_term=bool(run.terms and run.terms.hides_a_term),
            loss_function=run.terms.function if run.terms else "",
            forwards=forwards,
            random_state=random_state,
            draws=draws,
            routes=routes,
            gathers=self._forwards.gathers,
            epochs=self._forwards.epochs,
            headway=self._forwards.order.take(),
            weights_mark=mark,
            accumulates=request.accumulates,
            reaches_inputs=run.reaches_inputs,
            owed=follower.end_pass(),
            pieces=self._pieces.take(),
            lost=() if request.inputs else tuple(follower.flow.lost(behind, run.types)),
            summands=run.summands,
            team=tuple(sorted(run.team)),
            stage=run.stage,
            splits=self._forwards.splits,
            narrowest=self._forwards.narrowest,
            tf32=arithmetic_of(map(local, roots)).tf32,
        )
        journal.write(f"pass{journal.passes}", record, run.tensors)
