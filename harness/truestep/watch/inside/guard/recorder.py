"""The recorder of a guarded job: it counts every step, and begins and ends the looks."""

from __future__ import annotations

import atexit
import collections
import contextlib
import dataclasses
import os
import sys
import threading
import time
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from truestep.capture import lines
from truestep.capture.script.backwards import BackwardCall
from truestep.capture.script.journal import is_in_backward
from truestep.capture.script.models import Models
from truestep.capture.script.steps import innermost
from truestep.capture.tape.own_backward import Listener
from truestep.protocol.guarded import MOST_WAITING
from truestep.protocol.observed import OptimizerCall
from truestep.watch.inside.guard.budget import Budget
from truestep.watch.inside.guard.journal import LookJournal
from truestep.watch.inside.guard.looking import LookRecorder
from truestep.watch.inside.guard.plans import LookPlan, Plans
from truestep.watch.inside.session import has_weights
from truestep.watch.writes.saves import is_saving

_FOLLOWED_EVALUATIONS = 8
_MOST_FIRST_CALLS = 4096
_FREE_SAVES = 4
"""How often one line's saves are judged before they have to fit the budget."""


class GuardRecorder(LookRecorder):
    def __init__(self, journal: LookJournal, models: Models, listener: Listener) -> None:
        super().__init__(journal, models, listener)
        self._budget = Budget(journal.settings.budget)
        self._plans = Plans(journal, self._budget)
        self._calls = self._usual_calls = 0
        """The calls of models since the last backward pass, and before that one."""
        self._evaluations = self._evaluation_calls = self._epochs = self._passes_at_step = 0
        self._is_over = self._has_called = self._is_waiting_for_a_pass = self._was_plain = False
        self._stepped_at = self._began = time.monotonic()
        self._is_innermost = False
        self._trainer: int | None = None
        self._stepping: list[Optimizer] = []
        self._last_calls: Any = WeakIdKeyDictionary()
        """By optimizer, the last backward pass before its last call."""
        self._saves: collections.Counter[str] = collections.Counter()
        self._process, self._mark = os.getpid(), [0.0]
        atexit.register(self.finish)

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
        self._is_over = True
        with contextlib.suppress(Exception):
            self.rest()
            self.journal.give_up(why)

    def finish(self) -> None:
        if os.getpid() == self._process and self.looks:
            self._safely(self._finish)
            self._is_over = True
            self.journal.write_pulse(self._budget.spent(time.monotonic()))

    def _finish(self) -> None:
        self.ending.is_done = True
        self._end_if_due()
        self.journal.close_saves()
        if not hasattr(sys, "last_value"):
            self.last_look()

    # Events.

    def count(self, call: str) -> None:
        self.counters.call(call)

    def note_event(self, reason: str) -> None:
        if self.looks:
            self.counters.signs.add(reason)

    def note_scale(self, scaler: Any) -> None:
        self.counters.loss_scale = getattr(scaler, "_scale", None)

    def note_save(self) -> bool:
        return bool(self.journal.steps and self._safely(self._may_judge_a_save))

    def _may_judge_a_save(self) -> bool:
        self.note_event("save")
        line = lines.line()
        self._saves[line] += 1
        is_spared = self._saves[line] > _FREE_SAVES and self._budget.is_in_debt(time.monotonic())
        return not is_spared and self.journal.waiting() < 2 * MOST_WAITING

    def note_file(self, saved: object, path: str) -> None:
        began = time.monotonic()
        super().note_file(saved, path)
        self._budget.charge((time.monotonic() - began) * self.is_resting)

    # Models.

    def call(self, module: nn.Module | None, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        if is_in_backward() or (self.thread.modules and not self.is_resting):
            return run() if self.is_resting else super().call(module, run, args, kwargs)
        if self._trainer not in (None, threading.get_ident()) or not has_weights(module):
            return run()
        if not self._safely(self._before_call, module, args, kwargs):
            return self._unfollowed(run)
        if not self.is_resting:
            return super().call(module, run, args, kwargs)
        try:  # an evaluation between looks, which may draw dropout
            with self.observing(True, even_at_rest=True):
                return super().call(module, self._as_a_whole(run), args, kwargs)
        finally:
            self.evaluations.set_apart()

    def _as_a_whole(self, run: Callable[[], Any]) -> Callable[[], Any]:
        def whole() -> Any:
            was_busy, self.is_busy = self.is_busy, True
            try:
                return run()
            finally:
                self.is_busy = was_busy and self.is_resting

        return whole

    def _unfollowed(self, run: Callable[[], Any]) -> Any:
        if self.is_resting:
            return self._as_a_whole(run)()
        with self._unwatched():
            return run()

    def _before_call(self, module: nn.Module | None, args: Any, kwargs: Any) -> bool:
        """Return whether to follow this call of a model."""
        self._calls += 1
        if not torch.is_grad_enabled():
            return self._before_evaluation(module)
        if self.is_resting and not self.models.has_had_optimizer:
            self._count_a_step_by_hand()
        has_evaluated, self._evaluation_calls = self._evaluation_calls > 0, 0
        if self.forwards.epochs != self._epochs:
            self._epochs = self.forwards.epochs
            self.note_event("epoch")
        self._end_if_due()
        if has_evaluated or not self._has_called:
            self.counters.first_forward(args, kwargs, has_evaluated)
            self._begin_if_due()
        self._has_called = not self._stepping
        return not self.is_resting

    def _before_evaluation(self, module: nn.Module | None) -> bool:
        self._evaluation_calls += 1
        self._end_if_due(may_stop=False)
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

    # Backward passes.

    def follows_backward(self) -> bool:
        if not is_in_backward():
            self._safely(self._end_if_due)
            if not self.looks:
                self._safely(self._begin_if_due)
        return not self.is_resting

    def count_backward(self, root: Any, run: Callable[[], Any]) -> Any:
        if not is_in_backward():
            self._safely(self._note_pass, root)
        self.is_busy = True
        try:
            return run()
        finally:
            self.is_busy = is_in_backward()  # the whole loop may lie in a call of a module
            self.journal.passes += not self.is_busy

    def backward(self, request: BackwardCall) -> Any:
        if not (self.backwards.running or is_in_backward()):
            self._safely(self._note_pass, request.roots[0])
        return super().backward(request)

    def _note_pass(self, root: Any) -> None:
        order = self.forwards.order
        self._trainer, self._is_waiting_for_a_pass = threading.get_ident(), False
        self._usual_calls, self._calls = min(self._calls, 2 * self._usual_calls + 64), 0
        self.counters.backward(root, self.journal.steps + 1, order.last)
        order.last = None if self.is_resting else order.last

    # Steps.

    @property
    def is_stepping(self) -> bool:
        return bool(self._stepping)

    def begin_step(self, optimizer: Optimizer, step: Callable[..., Any], *given: Any) -> Any:
        self._safely(self._before_step, optimizer)
        self._stepping.append(optimizer)
        self._is_innermost = True
        if self.is_resting:
            self.steps.calls += 1
            return given
        return super().begin_step(optimizer, step, *given)

    def _before_step(self, optimizer: Optimizer) -> None:
        self.setups.schedules.stepped[optimizer] = None
        if self._stepping:
            return
        if self.journal.passes == self._passes_at_step and not is_in_backward():
            self._end_if_due()  # its passes are in a closure, or there are none
        if not self.looks:
            self._begin_if_due()
        number = self.steps.number_of(innermost(optimizer))
        self.counters.before_step(optimizer, number, self.journal.steps + 1)

    def end_step(self, has_raised: bool) -> None:
        optimizer, is_innermost, self._is_innermost = (
            self._stepping.pop(),
            self._is_innermost,
            False,
        )
        if self.steps.open:
            super().end_step(has_raised)
        elif is_innermost and not has_raised:  # as in a look, a wrapper's call is no step
            self._safely(self._count_step, optimizer)

    def skip(self, optimizer: Optimizer) -> None:
        if self.is_resting:
            self._safely(self._count_step, innermost(optimizer))
        else:
            super().skip(optimizer)

    def _count_step(self, optimizer: Optimizer | None) -> None:
        # A stack may call its optimizer once for each part of the weights.
        passes = self.journal.passes + is_in_backward()
        is_new = not (
            passes and optimizer is not None and self._last_calls.get(optimizer) == passes
        )
        self.journal.steps += is_new
        self._after_step(optimizer, is_new)

    def _count_a_step_by_hand(self) -> None:
        first = next(self.backwards.weights_by_hand(self.models), None)
        mark = [] if first is None else first.detach().flatten()[:64].tolist()
        if mark != self._mark and self.journal.passes > self._passes_at_step:
            self._count_step(None)
        self._mark = mark

    def _step_ended(
        self, step: OptimizerCall | None, tensors: dict[str, Tensor], is_new: bool
    ) -> None:
        optimizer = self.steps.optimizer()
        if step and optimizer is not None:
            last = self._last_calls.get(optimizer, self._passes_at_step)
            step = dataclasses.replace(step, is_partly_seen=last < self.passes_before)
        super()._step_ended(step, tensors, is_new)
        self._safely(self._after_step, optimizer, is_new)
        if self.ending.has_enough and not is_in_backward():
            self._mode.put(None)

    def _after_step(self, optimizer: Optimizer | None, is_new: bool) -> None:
        journal, now, number = self.journal, time.monotonic(), 0
        self._passes_at_step = journal.passes + is_in_backward()
        if optimizer is not None:
            self._last_calls[optimizer] = self._passes_at_step
            number = self.steps.number_of(optimizer)
        if not is_new:
            return
        self.counters.end_step(number, journal.steps)
        if self.is_resting and self._was_plain:
            self._budget.note_plain_step(now - self._stepped_at)
        self._stepped_at, self._was_plain = now, self.is_resting
        journal.close_saves()
        self._plans.listen_to_guard(now)
        if self._plans.is_alone:
            self._leave("guard has gone")
            said = f"truestep: guard has gone, so this job is unguarded from step {journal.steps}\n"
            sys.stderr.write(said * (not journal.rank))
        has_called, self._has_called = self._has_called, False
        if not (has_called or self._is_over or self._stepping or is_in_backward()):
            self._begin_if_due()  # there is no call of a model to begin at

    # Looks.

    def before_a_pipeline(self) -> None:
        self._safely(self._end_if_due)
        if torch.is_grad_enabled():
            self._safely(self._begin_if_due)
        self.between_steps()

    def between_steps(self) -> None:
        if not self.is_resting:
            self._safely(self._end_if_due)
        if not self.is_resting:
            super().between_steps()

    def park(self) -> None:
        """A look ends between steps, and not inside a call."""

    def _end_if_due(self, may_stop: bool = True) -> None:
        journal = self.journal
        if may_stop and self._plans.is_asked_to_stop and not is_saving(sys._getframe()):
            self.ending.park()
        if self.is_resting or self.steps.open:
            return
        with self.follower.unpaused():
            self.steps.end_one_by_hand()
        most = 8 + 2 * self._usual_calls if self.looks > 1 else _MOST_FIRST_CALLS
        if journal.passes == self._passes_at_step and self._calls > most:  # a long evaluation
            self._is_waiting_for_a_pass = torch.is_grad_enabled()
        elif not self.ending.has_enough:
            return
        self.end_look()
        if self.looks == 1:
            self.counters.first_forward((), {}, is_due=True)
            self.counters.signs &= {"load", "evaluation" * bool(self._evaluation_calls)}
            self._budget.begin(time.monotonic())
        else:
            self.counters.signs -= {"order", "shape", "rate"}  # which the look has seen
            steps = journal.steps + 1 - self.look.first
            self._budget.note_look(time.monotonic() - self._began, steps)

    def _begin_if_due(self) -> None:
        if not self.is_resting or self._is_waiting_for_a_pass or self._stepping:
            return
        now = time.monotonic()
        plan = self._plans.is_due(self.counters.signs, now) if self.looks else _FIRST
        if plan:
            self._began, self._was_plain, self._calls = now, False, min(self._calls, 1)
            self.begin_look(plan)
            if "weights" in plan.reasons:
                with self.journal.aside("saved"):
                    self.saved.note_start()


_FIRST = LookPlan(0, 0, ("start",))
