"""The recorder of one process: it follows a script's calls and hands each to its part."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import os
import sys
import threading
from typing import Any, Callable, Container, Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.capture import lines
from truestep.capture.pieces.context import Host
from truestep.capture.pieces.follower import Follower
from truestep.capture.pieces.graphs import Graphs
from truestep.capture.pieces.piece import Place
from truestep.capture.pieces.uncompiled import DynamoGraph
from truestep.capture.saved.averages import Averages
from truestep.capture.saved.files import SavedFiles
from truestep.capture.script.backwards import BackwardCall, Backwards, ScriptPieces
from truestep.capture.script.edits import Edits, Hook
from truestep.capture.script.forwards import Evaluations, Forwards, data_in
from truestep.capture.script.holdings import Holdings
from truestep.capture.script.journal import Journal, is_in_backward
from truestep.capture.script.models import Models, is_shared, weights_of
from truestep.capture.script.steps import Steps
from truestep.capture.script.taping import Taping
from truestep.capture.settings.setups import Setups
from truestep.capture.tape.arguments import draws, tensors_in, written_by
from truestep.capture.tape.calls import CallLog
from truestep.capture.tape.own_backward import Listener
from truestep.engine.checks.backward.judge import PieceJudge
from truestep.errors import Unsupported
from truestep.protocol.observed import Opening, OptimizerCall
from truestep.protocol.saved import Average
from truestep.watch.inside.ending import Ending
from truestep.watch.inside.mode import Mode
from truestep.watch.inside.origins import Origins, latest_node
from truestep.watch.inside.probing import Probing
from truestep.watch.inside.sharing import SharedWeights
from truestep.watch.writes.saves import is_saving, note_training_frames

_CALL_BYTES, _LEAST_CALL_BYTES = 96 << 20, 1 << 20
_LIBC = ctypes.CDLL(None)
_ROUTING = {"topk", "sort", "argmax", "argsort", "nonzero", "multinomial", "_unique2"}
_DROPOUT = {"native_dropout", "bernoulli_"}
_MOST_EVALUATIONS = 8
"""How often a script of one process may call its model without gradients after its last step."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.modules: list[nn.Module | None] = []
        self.functions = 0
        self.hook: Hook | None = None
        self.graphs: list[DynamoGraph] | None = None
        """Inside a compiled function, the graphs that it has run."""


class ScriptRecorder:
    is_resting = is_busy = False
    """Under `guard`, whether it is between two looks, and there inside a call of a model."""

    def __init__(
        self, journal: Journal, models: Models, listener: Listener, ending: Ending
    ) -> None:
        self.journal, self.models = journal, models
        self.forwards, self.evaluations = Forwards(models), Evaluations()
        self.edits, self.ending = Edits(journal, models), ending
        self.taping = Taping(journal, models, listener, self._run)
        ranks_here = os.environ.get("LOCAL_WORLD_SIZE", "")
        self._memory = journal.settings.memory // max(
            1, int(ranks_here) if ranks_here.isdigit() else 1
        )
        self.judge = judge = PieceJudge(self._memory, lambda: journal.steps + 1)
        broke = functools.partial(journal.broke, ["backward"])
        host = Host(judge, models.name_of, self._place, self._memory, broke)
        host = dataclasses.replace(host, only_observes=bool(journal.settings.budget))
        self.follower = Follower(host)
        self._origins = Origins(self.follower, lambda: bool(self.thread.modules))
        self.graphs = Graphs(self.follower, self.observing)
        pieces = ScriptPieces(self.follower, self.graphs, judge.take)
        parts = self.forwards, self.edits, self.taping, pieces
        self.backwards = Backwards(journal, models, *parts, self._origins.line_of)
        holdings = Holdings(models, self.backwards.trained)
        self.steps = Steps(journal, models, self.edits, holdings, self._step_ended)
        self.probing = Probing(journal, self.ending, self.backwards, self._unwatched)
        self.setups = Setups(journal, models)
        self.saved, self.averages = SavedFiles(journal, models), Averages(models)
        self.thread = _Thread()
        self._mode = Mode(self.dispatch)
        """Held here, since torch 2.10 frees a mode that only its stack holds as it pops it."""
        self._sharing = SharedWeights(journal.root)
        self._log: CallLog | None = None
        self._called: set[int] = set()
        self._stepped: set[int] = set()
        self._opened_at: int | None = None
        self._files = self._evaluations_left = 0
        self._is_differentiating = self.is_capturing = False

    @contextlib.contextmanager
    def observing(self, is_on: bool, even_at_rest: bool = False) -> Iterator[None]:
        was = self._mode.put(0 if is_on and (even_at_rest or not self.is_resting) else None)
        try:
            yield
        finally:
            self._mode.put(None if self.is_resting and not self.evaluations.is_open else was)

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        with self.follower.paused(), self.observing(False):
            yield

    def outside(self, run: Callable[[], Any]) -> Any:
        """Make a call that is no part of training, and that a dispatch mode would break."""
        with self._unwatched():
            return run()

    def put_keys_right(self) -> None:
        """`inference_mode` restores the dispatcher's keys, though the mode may have gone."""
        self._mode.put(self._mode.put(0))

    def engage(self) -> None:
        if self.thread.graphs is None and not is_in_backward():
            self._mode.put(0)
        if self._opened_at is None:
            self.taping.begin_step()

    @property
    def is_following(self) -> bool:
        is_over = self.ending.has_enough or self.follower.thread.is_paused
        return self.journal.settings.replayed and not is_over

    # What only `guard` needs.

    def count(self, call: str) -> None:
        """The script makes one of the calls whose order is counted."""

    def note_event(self, reason: str) -> None:
        """Something happens after which a look is worth its cost."""

    def note_scale(self, scaler: Any) -> None:
        """A scaler has multiplied a loss."""

    def follows_backward(self) -> bool:
        return True

    def count_backward(self, root: Any, run: Callable[[], Any]) -> Any:
        return run()

    # Operators.

    def dispatch(self, operator: Any, args: Any, kwargs: Any) -> Any:
        is_over = self.ending.has_enough and not self.evaluations.is_open
        if is_over or self.is_capturing or self.follower.thread.is_paused:
            return operator(*args, **kwargs)
        if not isinstance(operator, torch._ops.OpOverload):
            if tape := self.taping.current:
                tape.obstacle = f"it calls {operator}, which holds other operators"
            return operator(*args, **kwargs)
        if hook := self.thread.hook:
            hook.note(operator, result := self._run(operator, args, kwargs))
            return result
        is_backward = self.backwards.running or (is_in_backward() and not self._is_differentiating)
        if not is_backward or self.follower.thread.place:
            self._notice(operator, args, kwargs)
        run = self._run if is_backward else self._run_forward
        if self.is_following:
            return self.follower.operator(operator, args, kwargs, run)
        return run(operator, args, kwargs)

    def _run_forward(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if tape := self.taping.current:
            result = tape.call(operator, args, kwargs)
            self.taping.check_size()
        else:
            result = self._run(operator, args, kwargs)
        if self.evaluations.is_following:
            self.evaluations.follow(tensors_in([args, list(kwargs.values())]), tensors_in(result))
        return result

    def _run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if self._log is None or self.ending.has_enough:
            return operator(*args, **kwargs)
        return self._log.call(operator, args, kwargs)

    def _notice(self, operator: Any, args: Any, kwargs: Any) -> None:
        name, modules = operator.overloadpacket.__name__, self.thread.modules
        if operator._schema.is_mutable:
            self.edits.note_writes(name, written := written_by(operator, args, kwargs))
            if not (modules or self.steps.open):
                self.averages.note_writes(written)
            if not (modules or self.models.has_had_optimizer):
                self.steps.note_writes(written, self.backwards.without_optimizer)
        if "c10d" in operator.namespace and "gather" in name and torch.is_grad_enabled():
            rows = (t for t in tensors_in(args) if t.ndim > 1 and t.is_floating_point())
            self.forwards.gathers |= any(True for _ in rows)  # shards of weights are flat
        if "c10d" in operator.namespace and modules:
            self.probing.note_collective(modules[-1])
        if self.evaluations.is_open:
            is_dropout = name in _DROPOUT or "attention" in name
            self.evaluations.has_drawn |= is_dropout and draws(operator, args, kwargs)
        elif modules:
            self.forwards.routes |= name in _ROUTING
            self.forwards.draws |= draws(operator, args, kwargs)
        node = latest_node()
        self.backwards.texts.note_operator(name, args, node)
        if torch.is_grad_enabled() and self._opened_at is not None:
            self.forwards.splits |= bool(modules and args) and hasattr(args[0], "placements")
            if node is not None:
                self._origins.note(node)

    def _place(self) -> Place:
        module = self.thread.modules[-1] if self.thread.modules else None
        return Place("" if module is None else self.models.path_of(module), lines.nearest_line())

    def function(self, kind: type, args: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        is_traced = self.thread.graphs is not None and torch._guards.TracingContext.try_get()
        if is_traced or self.is_resting or self.follower.thread.is_paused:
            return run()
        if (tape := self.taping.current) and not (is_in_backward() or self.ending.has_enough):
            run = functools.partial(tape.function, kind, args, run)
        self._origins.note_function()
        self.thread.functions += 1
        try:
            with contextlib.nullcontext() if self.thread.graphs is None else self.observing(True):
                return self.follower.function(kind, args, run) if self.is_following else run()
        finally:
            self.thread.functions -= 1

    def communicate(self, hook: Hook, run: Callable[[], Any]) -> Any:
        self.thread.hook = hook
        try:
            return run()
        finally:
            self.thread.hook = None

    # Models.

    def call(self, module: nn.Module | None, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        """Follow a call of a module, or of a compiled function if `module` is None."""
        modules, is_evaluation = self.thread.modules, False
        if not (modules or is_in_backward()) and has_weights(module):
            if torch.is_grad_enabled() or self.thread.functions:
                self._begin_forward(module, args, kwargs)
            else:
                is_evaluation = self._begin_evaluation(module)
            self._called.update(map(id, () if module is None else module.modules()))
        elif not (modules or is_in_backward()):
            return run()
        self.probing.note_call(module, len(modules), args, kwargs)
        modules.append(module)
        self.forwards.note_autocast()
        try:
            return run()
        finally:
            modules.pop()
            if is_evaluation:
                self.evaluations.close(lines.line())

    def _begin_forward(self, module: nn.Module | None, args: Any, kwargs: Any) -> None:
        self.between_steps()
        with self.journal.aside("loop"):
            self.forwards.note(module, args, kwargs)
        with self.journal.aside("objective"):
            self.backwards.texts.note_call(module, dict(data_in({"": args, **kwargs})))

    def _begin_evaluation(self, module: nn.Module | None) -> bool:
        self.steps.end_one_by_hand()
        if self.ending.has_enough and self.journal.ranks == 1:
            self._evaluations_left -= 1
            if self._evaluations_left < 0:
                self.between_steps()
        is_trained = module is not None and any(p.requires_grad for p in module.parameters())
        if is_trained:
            self.saved.note_evaluation()
        self.evaluations.is_open = is_trained
        return is_trained

    def between_steps(self) -> None:
        """End the script if it has shown enough, as it calls a model or goes on with a step."""
        self.steps.end_one_by_hand()
        with self.journal.aside("combine", "update"):
            self.models.attach_views()
        if self._opened_at != self.journal.steps:
            self._open()
        if self.ending.has_enough and not is_saving(sys._getframe()):
            self.park()
        self.engage()
        with self.journal.aside():
            firsts = (weights_of(each)[:1] for each in list(self.models.optimizers))
            if any(is_shared(weight) for own in firsts for weight in own):
                self._sharing.take_turn()

    def before_a_pipeline(self) -> None:
        self.between_steps()

    def park(self) -> None:
        self._sharing.end_turn()
        self.evaluations.settle(least=2)
        self._write_opening()
        self.probing.run()
        self.journal.write_process()
        self.ending.park()

    def _open(self) -> None:
        self.engage()
        is_first, self._opened_at = self._opened_at is None, self.journal.steps
        if is_first:
            self.journal.write_process()
            self.ending.listen()
            with self.journal.aside():
                self.taping.estimate()
            with self.journal.aside("saved"):
                self.saved.note_start()
            if self.journal.settings.replayed:
                self._log = self._new_log()
        self._write_opening()
        if not self.journal.settings.budget:
            # Samples outlive the large tensors that they lie between, and keep those from merging.
            _LIBC.malloc_trim(0)

    def _new_log(self) -> CallLog:
        # The ranks after the first share one log's worth, so that the disk does not fill.
        share = _CALL_BYTES // (self.journal.ranks - 1 if self.journal.rank else 1)
        return CallLog(max(_LEAST_CALL_BYTES, min(share, self._memory // 2)), self._origins.where)

    def _between_steps(self, wanted: Container[str] | None = None) -> dict[str, Tensor]:
        tensors = {}
        for name, holder, part in self.models.parts_between_steps():
            with contextlib.suppress(Unsupported):
                if wanted is None or name in wanted:
                    tensors[f"value/{name}"] = part.sample(holder)
                    tensors.update({} if part.is_whole else {f"owned/{name}": part.owned()})
        return tensors

    def _write_opening(self) -> None:
        models = self.models
        averages: tuple[Average, ...] = ()
        tensors: dict[str, Tensor] = {}
        with self.journal.aside("saved"):
            averages, tensors = self.averages.take()
        with self.journal.aside("resume"):
            buffers = dict(models.buffers())
            tensors.update(self._between_steps())
            stepped = tuple(name for own in self.steps.names.values() for name in own)
            idle = [
                label
                for label, root in models.roots().items()
                if self._called.isdisjoint(map(id, root.modules()))
            ]
            noisy = tuple(self.evaluations.noisy)
            resting = tuple(label for label, root in models.roots().items() if not root.training)
            names = models.variables.of(models.roots())
            listed = tuple(buffers), tuple(idle), resting, noisy, names, averages, stepped
            record = Opening(self.journal.steps, *listed)
            self.journal.write(f"opening{self.journal.steps}", record, tensors)

    def note_save(self) -> bool:
        """The script writes tensors. Return whether to hold them against its weights."""
        if (journal := self.journal).steps and journal.steps not in journal.saves:
            journal.saves.append(journal.steps)
            journal.write_process()
        return bool(journal.steps)

    def note_file(self, saved: object, path: str) -> None:
        self.saved.note_file(saved, path)

    # Backward passes and steps.

    def backward(self, request: BackwardCall) -> Any:
        if self.backwards.running or is_in_backward():
            self.backwards.nested(request.roots if request.accumulates else ())
            return request.carry_out()
        self.between_steps()
        note_training_frames()
        self.evaluations.settle()
        try:
            with self.observing(True):
                return self.backwards.run(request)
        finally:
            self.edits.loss_scale = 1.0
            if not self.journal.steps:  # there may never be a step to write the record
                self._note_idle_optimizers()
                self.journal.write_process()

    def differentiate(self, run: Callable[[], Any]) -> Any:
        """Run a backward pass that builds a graph, as a part of the forward pass."""
        before, self._is_differentiating = self._is_differentiating, True
        try:
            return run()
        finally:
            self._is_differentiating = before

    def begin_step(self, optimizer: Optimizer, step: Callable[..., Any], *given: Any) -> Any:
        """Return the arguments with which to call `step`. Then call `end_step`."""
        if self.ending.is_overdue:
            self.between_steps()
        self.setups.schedules.stepped[optimizer] = None
        return self.steps.begin(optimizer, step, *given)

    @property
    def is_stepping(self) -> bool:
        return bool(self.steps.open)

    def end_step(self, has_raised: bool) -> None:
        self.steps.end(has_raised)

    def skip(self, optimizer: Optimizer) -> None:
        self.steps.skip(optimizer)

    def _step_ended(
        self, step: OptimizerCall | None, tensors: dict[str, Tensor], is_new: bool
    ) -> None:
        journal, self._files = self.journal, self._files + 1
        self._note_idle_optimizers()
        if is_new:
            self.ending.count(step)
        if step:
            noisy, is_alone = tuple(self.evaluations.noisy), self._sharing.is_alone
            step = dataclasses.replace(step, noisy_evaluations=noisy, had_its_turn=is_alone)
            with journal.aside("settings"):
                is_last = self.ending.has_enough and not journal.settings.budget
                setup = self.setups.take(self.steps.optimizer(), is_last)
                step = dataclasses.replace(step, setup=setup)
            journal.write(f"step{self._files}", step, tensors)
        self._sharing.end_turn()
        if self._log:
            with journal.aside("kernels"):
                self._log.write(journal.folder / f"calls{journal.steps}_{self._files}")
        self._origins.clear()
        self._evaluations_left = _MOST_EVALUATIONS
        self.taping.begin_step()
        self.follower.begin_step()
        self.graphs.begin_step()
        journal.write_process()
        if journal.settings.one_more and self.ending.has_enough:
            self.probing.run(is_inside_a_step=True)
            self.ending.park()

    def _note_idle_optimizers(self) -> None:
        stepped = list(self.steps.numbers)
        self._stepped.update(id(weight) for each in stepped for weight in weights_of(each))
        self.journal.idle_optimizers = tuple(
            type(each).__name__
            for each in list(self.models.optimizers)
            if each not in self.steps.numbers
            and self._stepped.isdisjoint(map(id, weights_of(each)))
            and any(weight.requires_grad for weight in weights_of(each))
        )


def has_weights(module: nn.Module | None) -> bool:
    return module is None or next(module.parameters(), None) is not None
