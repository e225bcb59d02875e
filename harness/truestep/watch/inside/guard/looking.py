"""The recorder of `watch`, switched on for a look of a few steps and then off again."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import math
import zlib
from typing import Any, Container

import torch
import torch.distributed as dist
from torch import Tensor

from truestep.capture.looks.bits import hide_derivatives, hiding_composites
from truestep.capture.looks.calls import LookLog
from truestep.capture.meshes import part_of
from truestep.capture.script.backwards import BackwardCall
from truestep.capture.script.models import Models
from truestep.capture.tape.own_backward import Listener
from truestep.errors import Unsupported
from truestep.protocol.guarded import LAST, STEPS, Look
from truestep.protocol.observed import Backward
from truestep.watch.inside.guard.counters import Counters
from truestep.watch.inside.guard.journal import LookJournal
from truestep.watch.inside.guard.length import LookLength
from truestep.watch.inside.guard.plans import LookPlan
from truestep.watch.inside.session import ScriptRecorder

_FIRST_LOG_BYTES, _LOG_BYTES = 32 << 20, 4 << 20
_WEIGHTS_OF_A_LOOK = 32
_MOST_FOLLOWED_PASSES = 4


class LookRecorder(ScriptRecorder):
    """The first look takes all that `watch` does. In later ones, calls and weights take turns."""

    journal: LookJournal
    ending: LookLength
    _log: LookLog | None

    def __init__(self, journal: LookJournal, models: Models, listener: Listener) -> None:
        super().__init__(journal, models, listener, LookLength(journal))
        self.counters = Counters()
        self.look, self.looks, self.passes_before = Look(STEPS, 0), 0, 0
        self._followed_until = 0
        self._patches = contextlib.ExitStack()
        self.rest()

    def rest(self) -> None:
        self.is_resting = self.follower.is_resting = self.ending.is_done = True
        self._patches.close()
        self._mode.put(None)

    def begin_look(self, plan: LookPlan) -> None:
        journal, trained, is_first = self.journal, self.backwards.trained, not self.looks
        self.looks += 1
        shares = max(1, math.ceil(len(trained) / _WEIGHTS_OF_A_LOOK))
        self.look = Look(STEPS, journal.steps + 1, plan.reasons, shares)
        if not journal.open_look(self.look):
            return
        journal.out_of_turn = frozenset(
            name for name in trained if (zlib.crc32(name.encode()) - plan.turn) % shares
        )
        self.is_resting = self.follower.is_resting = self.is_busy = False
        self.passes_before, self.edits.noted = journal.passes, []
        passes = min(len(self.backwards.sites), _MOST_FOLLOWED_PASSES)
        self._followed_until = journal.passes + max(1, passes)
        self._patches.enter_context(hiding_composites(self._unwatched, journal.calls_compile))
        self.ending.begin(is_first)
        self.steps.wake()
        self.graphs.begin_step()
        if not is_first:
            self._opened_at = -1
            self.follower.turns.begin_look()
            self._log = self._log or LookLog(_LOG_BYTES, self._origins.where)
            self._log.turns.begin_look()
            self.setups.schedules.forget_ticks()
        self.engage()

    def end_look(self) -> None:
        journal = self.journal
        self._mode.put(None)
        self.follower.settle()
        self.evaluations.settle(least=2)
        self.evaluations.end_look()
        if journal.ranks == 1 or dist.is_initialized():  # a mesh needs its process group
            self._write_opening()
        if self._log:
            with journal.aside("kernels"):
                self._log.write(journal.folder / f"calls{journal.steps + 1}_{self._files + 1}")
        self.rest()
        journal.close_look(self._finished(self.look))
        self.counters.follow(self.models.roots().values())
        # Nothing of the job's is held between looks.
        self._log, self.evaluations.noisy = self._log if self.looks > 1 else None, []
        self.steps.rest()
        self.forwards.clear()
        self.backwards.rest()
        self.follower.begin_step()
        self._origins.clear()

    def last_look(self) -> None:
        """Judge what needs a call of the job's own code, now that it cannot disturb the job."""
        journal = self.journal
        if not journal.open_look(look := Look(LAST, journal.steps)):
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

    def _finished(self, look: Look) -> Look:
        counts = self.counters.counts(self.setups.schedules.driving(), self.backwards.line)
        return dataclasses.replace(look, counts=counts, waiting=tuple(self.judge.waiting))

    def engage(self) -> None:
        if not self.is_resting:
            super().engage()

    @property
    def is_following(self) -> bool:
        """A loss inside a graph or a function is seen only in a pass that is followed."""
        if self.ending.has_enough or self.follower.thread.is_paused:
            return False
        is_needed = self.graphs.have_held_a_loss or self.backwards.has_hidden_loss
        return self.looks == 1 or is_needed or self.journal.passes < self._followed_until

    def backward(self, request: BackwardCall) -> Any:
        with self.journal.aside():
            hide_derivatives(request.roots, self._unwatched)
        try:
            return super().backward(request)
        finally:
            if not self.is_following:  # later tensors may come to lie where these did
                self.follower.flow.clear()

    def _new_log(self) -> LookLog:
        return LookLog(_FIRST_LOG_BYTES // min(self.journal.ranks, 8), self._origins.where)

    def _run(self, operator: Any, args: Any, kwargs: Any) -> Any:
        if self._log is None or self.ending.has_enough:
            return operator(*args, **kwargs)
        return self._log.in_its_turn(operator, args, kwargs, keeps_all=self.looks == 1)

    def _between_steps(self, wanted: Container[str] | None = None) -> dict[str, Tensor]:
        if self.looks == 1:
            return super()._between_steps()
        wanted = self.backwards.trained - self.journal.out_of_turn
        tensors = super()._between_steps(wanted)
        for name, weight in self.models.weights() if self.journal.steps < self.look.first else ():
            with contextlib.suppress(Unsupported):
                if name in wanted and weight.grad is not None:
                    tensors[f"left/{name}"] = part_of(weight.grad).sample(weight.grad)
        return tensors
