"""The recorder of `watch`, switched on for a look of a few steps and then off again."""

from __future__ import annotations

import atexit
import collections
import contextlib
import dataclasses
import io
import math
import os
import sys
import threading
import time
import zlib
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from truestep.capture import lines
from truestep.capture.looks.calls import LookLog
from truestep.capture.meshes import part_of
from truestep.capture.script.backwards import BackwardCall
from truestep.capture.script.journal import is_in_backward
from truestep.capture.script.models import Models
from truestep.capture.tape.own_backward import Listener
from truestep.errors import Unsupported
from truestep.protocol.guarded import LAST, MOST_WAITING, STEPS, Look
from truestep.protocol.observed import Backward, OptimizerCall
from truestep.watch.inside.guard.budget import Budget
from truestep.watch.inside.guard.counters import Counters
from truestep.watch.inside.guard.journal import LookJournal
from truestep.watch.inside.guard.length import LookLength
from truestep.watch.inside.guard.plans import LookPlan, Plans
from truestep.watch.inside.session import ScriptRecorder, has_weights
from truestep.watch.writes.saves import is_saving

_FIRST_LOG_BYTES, _LOG_BYTES = 32 << 20, 4 << 20
_WEIGHTS_OF_A_LOOK = 24
_FOLLOWED_EVALUATIONS = 8
_FREE_SAVES = 4
"""How often one line's saves are judged before they have to fit the budget."""


class GuardRecorder(ScriptRecorder):
    journal: LookJournal
    ending: LookLength
    _log: LookLog | None

    def __init__(self, journal: LookJournal, models: Models, listener: Listener) -> None:
        super().__init__(journal, models, listener, LookLength(journal))
        self.counters, self._budget = Counters(), Budget(journal.settings.budget)
        self._plans = Plans(journal, self._budget)
        self.is_resting = self.follower.is_resting = True
        self._look = Look(STEPS, 0)
        self._looks = self._epochs = self._calls = self._usual_calls = self._evaluation_calls = 0
        self._evaluations = self._deep_until = self._depth = self._passes_at_step = 0
        self._is_over = self._has_called = self._is_waiting_for_a_pass = self._was_plain = False
        self._stepped_at = self._began = time.monotonic()
        self._trainer: int | None = None
        self._last_calls: Any = WeakIdKeyDictionary()
        """By optimizer, the last backward pass before its last call."""
        self._passes_before = 0
        self._stepping: Optimizer | None = None
        self._saves: collections.Counter[str] = collections.Counter()
        self._process, self._mark = os.getpid(), ()
        atexit.register(self._at_exit)

    def _safely(self, work: Callable[..., Any], *args: Any) -> Any:
        """An error of guard's own ends the guarding, and not the job."""
        if self._is_over:
            return None
        try:
            with self.follower.paused():
                return work(*args)
        except Exception as error:
            self._leave(f"the recorder broke, which is a fault of truestep: {error!r}")
            self.journal.show(error)
            return None

    def _leave(self, why: str) -> None:
        self._is_over = self.is_resting = self.follower.is_resting = self.ending.is_done = True
        with contextlib.suppress(Exception):
            self._put_mode(None)
            self.journal.give_up(why)

    # What is counted.

    def count(self, call: str) -> None:
        self.counters.call(call)

    def note_event(self, reason: str) -> None:
        if self._looks:
            self.counters.signs.add(reason)

    def note_scale(self, scaler: Any) -> None:
        if self.is_resting and (scale := getattr(scaler, "_scale", None)) is not None:
            self.counters.loss_scale = float(scale) if scale.is_cpu else self.counters.loss_scale
        elif not self.is_resting:
            self.counters.loss_scale = self.edits.loss_scale

    def note_save(self) -> bool:
        return bool(self._looks and self.journal.steps and self._safely(self._may_judge_a_save))

    def _may_judge_a_save(self) -> bool:
        self.note_event("save")
        line = lines.line()
        self._saves[line] += 1
        is_spared = self._saves[line] > _FREE_SAVES and self._budget.is_in_debt(time.monotonic())
        return not is_spared and self.journal.waiting() < 2 * MOST_WAITING

    def call(self, module: nn.Module | None, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        if is_in_backward() or (self.thread.modules and not self.is_resting):
            return run() if self.is_resting else super().call(module, run, args, kwargs)
        if self._trainer not in (None, threading.get_ident()) or not has_weights(module):
            return run()
        is_followed = self._safely(self._before_call, module, args, kwargs)
        if is_followed and self.is_resting:
            return self._evaluate(module, run, args, kwargs)
        if is_followed:
            return super().call(module, run, args, kwargs)
        was_busy, self.is_busy = self.is_busy, True
        try:
            if self.is_resting:
                return run()
            with self._unwatched():
                return run()
        finally:
            self.is_busy = was_busy

    def _before_call(self, module: nn.Module | None, args: Any, kwargs: Any) -> bool:
        """Return whether to follow this call of a model."""
        self._calls += 1
        if not torch.is_grad_enabled():
            return self._before_evaluation(module)
        if not self.models.has_had_optimizer and self.is_resting:
            self._count_a_step_by_hand()
        has_evaluated, self._evaluation_calls = self._evaluation_calls > 0, 0
        if self.forwards.epochs != self._epochs:
            self._epochs = self.forwards.epochs
            self.note_event("epoch")
        if not self._has_called or has_evaluated:
            self.counters.first_forward(args, kwargs, has_evaluated)
        self._cross(may_begin=not self._has_called or has_evaluated)
        self._has_called = True
        return not self.is_resting

    def _before_evaluation(self, module: nn.Module | None) -> bool:
        self._evaluation_calls += 1
        if not self.is_resting:
            self._cross(may_begin=False)
        is_trained = self._evaluation_calls <= 2 and (
            module is None or any(weight.requires_grad for weight in module.parameters())
        )
        if is_trained:
            self.saved.note_evaluation()
            self.note_event("evaluation")
        if not self.is_resting:
            return self._evaluation_calls <= _FOLLOWED_EVALUATIONS
        self._evaluations += is_trained
        return is_trained and not self._evaluations & (self._evaluations - 1)  # ever more rarely

    def _evaluate(self, module: nn.Module | None, run: Callable[[], Any], *given: Any) -> Any:
        """Follow one call without gradients between looks, to see whether it draws dropout."""
        try:
            with self.observing(True, even_at_rest=True):
                return super().call(module, run, *given)
        finally:
            self.evaluations.set_apart()

    def count_backward(self, root: Any, run: Callable[[], Any]) -> Any:
        """Make a backward pass between looks."""
        if not is_in_backward():
            self._safely(self._note_pass, root, True)
        self.is_busy = True
        try:
            return run()
        finally:
            self.is_busy = (
                is_in_backward()
            )  # a trainer that is a module calls all from its own call

    def follows_backward(self) -> bool:
        if not is_in_backward():
            self._safely(self._cross, not self._looks)
        return not self.is_resting

    def backward(self, request: BackwardCall) -> Any:
        if self.backwards.running or is_in_backward():
            return super().backward(request)
        self._safely(self._note_pass, request.roots[0], False)
        try:
            return super().backward(request)
        finally:
            if self.journal.passes >= self._deep_until and not self._needs_every_pass:
                self.follower.flow.clear()

    def _note_pass(self, root: Any, is_only_counted: bool) -> None:
        journal, order = self.journal, self.forwards.order
        self._trainer, self._is_waiting_for_a_pass = threading.get_ident(), False
        self._usual_calls, self._calls = min(self._calls, 2 * self._usual_calls + 64), 0
        drawn = order.last
        self.counters.backward(root, journal.steps + 1, drawn)
        if is_only_counted:
            journal.passes += 1
            order.last = None

    def begin_step(self, optimizer: Optimizer, step: Callable[..., Any], *given: Any) -> Any:
        self._depth += 1
        if self._depth == 1:
            self._safely(self._before_step, optimizer)
        if self.is_resting:
            self._stepping = optimizer
            self.steps.calls += 1
            return given
        return super().begin_step(optimizer, step, *given)

    def _before_step(self, optimizer: Optimizer) -> None:
        if not self._looks:
            self._cross(may_begin=True)
        elif (
            self.ending.has_enough
            and not self.is_resting
            and self.journal.passes == self._passes_at_step
        ):
            self._cross(may_begin=False)  # a loop that calls neither a model nor a backward pass
        self.setups.schedules.stepped[optimizer] = None
        self.counters.before_step(
            optimizer, self.steps.number_of(optimizer), self.journal.steps + 1
        )

    @property
    def is_stepping(self) -> bool:
        return self._depth > 0

    def end_step(self, has_raised: bool) -> None:
        self._depth -= 1
        if self.steps.open:
            super().end_step(has_raised)
        elif not (self._depth or has_raised):
            self._safely(self._count_step, self._stepping)
            self._stepping = None

    def skip(self, optimizer: Optimizer) -> None:
        if self.is_resting:
            self._safely(self._count_step, optimizer)
        else:
            super().skip(optimizer)

    def _count_step(self, optimizer: Optimizer | None) -> None:
        journal = self.journal
        passes = journal.passes + is_in_backward()
        is_new = optimizer is None or self._last_calls.get(optimizer) != passes or not passes
        journal.steps += is_new  # a stack may call its optimizer once for each part of the weights
        self._after_step(optimizer, is_new)

    def _count_a_step_by_hand(self) -> None:
        weights = list(self.backwards.weights_by_hand(self.models))[:1]
        mark = tuple(own for weight in weights for own in weight.detach().flatten()[:64].tolist())
        if mark != self._mark and self.journal.passes > self._passes_at_step:
            self._count_step(None)
        self._mark = mark

    def _step_ended(
        self, step: OptimizerCall | None, tensors: dict[str, Tensor], is_new: bool
    ) -> None:
        optimizer = self.steps.optimizer()
        if step and self._passes_before and optimizer is not None:
            last = self._last_calls.get(optimizer, self._passes_at_step)
            step = dataclasses.replace(step, is_partly_seen=last < self._passes_before)
        super()._step_ended(step, tensors, is_new)
        self._safely(self._after_step, optimizer, is_new)
        if self.ending.has_enough and not is_in_backward():
            self._put_mode(None)

    def _after_step(self, optimizer: Optimizer | None, is_new: bool) -> None:
        journal, now = self.journal, time.monotonic()
        if optimizer is not None:
            self._last_calls[optimizer] = journal.passes + is_in_backward()
        self._passes_at_step = journal.passes
        if not is_new:
            return
        number = 0 if optimizer is None else self.steps.number_of(optimizer)
        self.counters.end_step(number, journal.steps)
        if self.is_resting and self._was_plain:
            self._budget.note_plain_step(now - self._stepped_at)
        self._stepped_at, self._was_plain = now, self.is_resting
        journal.close_saves()
        self._plans.listen_to_guard(now)
        if self._plans.is_alone:
            self._leave("guard has gone")
            if not journal.rank:
                print(
                    f"truestep: guard has gone; unguarded from step {journal.steps + 1}",
                    file=sys.stderr,
                )
        has_called, self._has_called = self._has_called, False
        if self.is_resting and not (has_called or is_in_backward()):
            self._cross(may_begin=True)  # there is no call of a model to begin at

    # Looks.

    def before_a_pipeline(self) -> None:
        self._safely(self._cross, torch.is_grad_enabled())
        self.between_steps()

    def between_steps(self) -> None:
        if self.is_resting:
            return
        self._safely(self._cross, False)
        if not self.is_resting:
            super().between_steps()

    def _cross(self, may_begin: bool) -> None:
        """End a look that has its steps, and begin one that is due."""
        journal = self.journal
        if self._plans.is_asked_to_stop and not is_saving(sys._getframe()):
            self.ending.park()
        if not self.is_resting:
            with self.follower.unpaused():
                self.steps.end_one_by_hand()
            is_idle = journal.passes == self._passes_at_step
            most = 8 + 2 * self._usual_calls if self._looks > 1 else 4096
            if is_idle and self._calls > most:  # a long evaluation
                self._is_waiting_for_a_pass = torch.is_grad_enabled()
            elif not self.ending.has_enough:
                return
            self._end_look()
        if may_begin and not self._is_waiting_for_a_pass:
            if not self._looks:
                self._begin_look(LookPlan(0, 0, ("start",)))
            elif plan := self._plans.is_due(self.counters.signs, time.monotonic()):
                self._begin_look(plan)

    def _begin_look(self, plan: LookPlan) -> None:
        journal, trained = self.journal, self.backwards.trained
        self._looks, self._began = self._looks + 1, time.monotonic()
        shares = math.ceil(len(trained) / _WEIGHTS_OF_A_LOOK) if self._looks > 1 else 1
        shares = 1 << max(0, shares - 1).bit_length()  # alike on ranks that hold a few more or less
        self._look = Look(STEPS, journal.steps + 1, plan.reasons, shares)
        if not journal.open_look(self._look):
            return
        journal.out_of_turn = frozenset(
            name for name in trained if (zlib.crc32(name.encode()) - plan.turn) % shares
        )
        self.is_resting = self.follower.is_resting = self.is_busy = self._was_plain = False
        self._passes_before, self._opened_at = journal.passes, None if self._looks == 1 else -1
        self._calls, self.edits.noted = min(self._calls, 1), []
        self._deep_until = journal.passes + max(1, min(len(self.backwards.sites), 4))
        self.ending.begin(is_first=self._looks == 1)
        self.steps.wake()
        self.graphs.begin_step()
        self.follower.begin_step()
        if self._looks > 1:
            self.follower.turns.begin_look()
            self._log = self._log or LookLog(_LOG_BYTES, self._where)
            self._log.turns.begin_look()
            self.setups.schedules.forget_ticks()
            if not self.counters.signs.isdisjoint({"weights"}) or "weights" in plan.reasons:
                with journal.aside("saved"):
                    self.saved.note_start()
        if not self._has_called and self.thread.graphs is None:
            self.engage()

    def _new_log(self) -> LookLog:
        return LookLog(_FIRST_LOG_BYTES // min(self.journal.ranks, 8), self._where)

    def _end_look(self) -> None:
        journal, now = self.journal, time.monotonic()
        self._put_mode(None)
        self.follower.settle()
        self.evaluations.settle(least=2)
        self.evaluations.end_look()
        self._write_opening()
        if self._log:
            with journal.aside("kernels"):
                self._log.write(journal.folder / f"calls{journal.steps + 1}_{self._files + 1}")
        self.is_resting = self.follower.is_resting = self.ending.is_done = True
        journal.close_look(self._finished(self._look))
        self.evaluations.noisy = []
        self._let_go()
        self.counters.follow(self.models.roots().values())
        # What came up before the last step has been looked at.
        if self._looks == 1:
            self.counters.first_forward((), {}, is_due=True)
            self.counters.signs &= {"evaluation", "load"} if self._evaluation_calls else set()
            self._log = None
            self._budget.begin(time.monotonic())
        else:
            self.counters.signs -= {"order", "shape", "rate"}
            seconds = time.monotonic() - self._began
            self._budget.note_look(seconds, journal.steps + 1 - self._look.first)
        self._stepped_at += time.monotonic() - now

    def _let_go(self) -> None:
        """Hold nothing of the job's between looks."""
        self.steps.rest()
        self.forwards.clear()
        self.backwards.rest()
        self.follower.begin_step()
        self._origins.clear()

    def _finished(self, look: Look) -> Look:
        counts = self.counters.counts(self.setups.schedules.driving(), self.backwards.line)
        return dataclasses.replace(look, counts=counts, waiting=tuple(self.judge.waiting))

    def _at_exit(self) -> None:
        if os.getpid() == self._process and self._looks:
            self._safely(self._finish)
            self._is_over = True
            self.journal.write_pulse(self._budget.spent(time.monotonic()))

    def _finish(self) -> None:
        """Judge what needs a call of the job's own code, now that it cannot disturb the job."""
        journal = self.journal
        if not self.is_resting:
            with self.follower.unpaused():
                self.steps.end_one_by_hand()
            self._end_look()
        journal.close_saves()
        look = Look(LAST, journal.steps)
        if hasattr(sys, "last_value") or not journal.open_look(look):
            return
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            if self.judge.waiting:
                with self.follower.aside(), torch.no_grad():
                    self.judge.judge_waiting()
                record = Backward(journal.passes, "", self.backwards.line, pieces=self.judge.take())
                with journal.aside("backward"):
                    journal.write(f"pass{journal.passes}", record, {})
            self.probing.run()
        journal.close_look(self._finished(look))

    # What a look leaves out.

    @property
    def _needs_every_pass(self) -> bool:
        """A loss inside a graph or a function is seen only in a pass that is followed."""
        return self._looks == 1 or self.graphs.have_held_a_loss or self.backwards.has_hidden_loss

    @property
    def is_following(self) -> bool:
        is_deep = self.journal.passes < self._deep_until or self._needs_every_pass
        return is_deep and not (self.ending.has_enough or self.follower.thread.is_paused)

    def engage(self) -> None:
        if not self.is_resting:
            super().engage()

    def _run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if self._log is None or self.ending.has_enough:
            return operator(*args, **kwargs)
        return self._log.in_its_turn(operator, args, kwargs, keeps_all=self._looks == 1)

    def _between_steps(self) -> dict[str, Tensor]:
        tensors, journal = {}, self.journal
        wanted = self.backwards.trained - journal.out_of_turn
        if self._looks == 1:
            return super()._between_steps()
        tensors = super()._between_steps(wanted)
        for name, weight in self.models.weights() if journal.steps < self._look.first else ():
            with contextlib.suppress(Unsupported):
                if name in wanted and weight.grad is not None:
                    tensors[f"left/{name}"] = part_of(weight.grad).sample(weight.grad)
        return tensors
