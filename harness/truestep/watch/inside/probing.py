"""Keeping a script's last call of a model, and probing it once nothing else is left to judge."""

from __future__ import annotations

import atexit
import contextlib
import copy
import dataclasses
import functools
import itertools
import math
import os
import sys
import time
import weakref
from pathlib import Path
from typing import Any, Callable, ContextManager, Iterator, MutableMapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from truestep.capture import lines
from truestep.capture.meaning.influence import probe
from truestep.capture.meaning.reruns import rerun
from truestep.capture.pieces.setting import Conditions
from truestep.capture.script.backwards import Backwards
from truestep.capture.script.forwards import data_in
from truestep.capture.script.journal import Journal, is_in_backward
from truestep.errors import Unsupported
from truestep.protocol.channel import Channel
from truestep.protocol.influence import Influence
from truestep.protocol.watched import jobs_of, processes_in
from truestep.watch.inside.ending import Ending

_DEEPEST = 3
"""How far in a call is kept too, in case a framework's wrapper cannot be called again."""
_LEAST_SECONDS, _STEPS_OF_PATIENCE = 30, 20
_READY, _DONE = "ready_to_probe", "probed"


@dataclasses.dataclass(frozen=True)
class _KeptCall:
    kept: Callable[[], nn.Module | None]
    """Under `guard` it is a weak reference, since the job may want to free its model."""
    args: Any
    kwargs: Any
    conditions: Conditions
    line: str

    @property
    def module(self) -> nn.Module:
        if (module := self.kept()) is None:
            raise Unsupported(
                "the job had freed it when it finished; leave that to `truestep watch`"
            )
        return module

    def __call__(self) -> Any:
        with self.conditions.restored():
            return self.module(*_copied(self.args), **_copied(self.kwargs))


class Probing:
    def __init__(
        self,
        journal: Journal,
        ending: Ending,
        backwards: Backwards,
        unwatched: Callable[[], ContextManager[None]],
    ) -> None:
        self._journal, self._ending, self._backwards = journal, ending, backwards
        self._unwatched, self._process = unwatched, os.getpid()
        self._calls: list[_KeptCall] = []
        """The last call with whole numbers, and those inside it, from the outside in."""
        self._depth, self._began = -1, 0.0
        self._communicates = self._is_done = False
        self._only_observes = bool(journal.settings.budget)

    def note_call(self, module: nn.Module | None, depth: int, args: Any, kwargs: Any) -> None:
        if depth > _DEEPEST or is_in_backward() or self._ending.has_enough:
            return
        self._depth = self._depth if depth else -1
        if (
            depth <= self._depth
            or module is None
            or not (module._modules and torch.is_grad_enabled())
        ):
            return
        if isinstance(module, nn.parallel.DistributedDataParallel):
            return  # the model inside does without the other ranks
        if "_orig_mod" in module._modules:  # whose call the compiler hides
            module = module.get_submodule("_orig_mod")
        if isinstance(module, nn.parallel.DistributedDataParallel):
            module = module.module
        with self._journal.aside("objective"):
            if named := _whole_numbers(args, kwargs):
                if not self._began:
                    self._began = time.monotonic()
                    if not self._only_observes:
                        atexit.register(self._at_exit)
                conditions = Conditions(
                    [*named.values(), *itertools.islice(module.parameters(), 1)]
                )
                kept = (
                    weakref.ref(module) if self._only_observes else functools.partial(_same, module)
                )
                call = _KeptCall(kept, _copied(args), _copied(kwargs), conditions, lines.line())
                self._calls = [*(self._calls if self._depth >= 0 else ()), call]
                self._depth = depth

    def note_collective(self, module: nn.Module | None) -> None:
        self._communicates |= not isinstance(module, nn.parallel.DistributedDataParallel)

    def _at_exit(self) -> None:
        if os.getpid() == self._process and not hasattr(sys, "last_value"):
            self.run()
            self._journal.write_process()

    def run(self, is_inside_a_step: bool = False) -> None:
        """Probe the kept call. The script must not train again, as its buffers may change."""
        journal = self._journal
        is_wanted = journal.steps and journal.settings.replayed and not self._ending.is_asked
        if self._is_done or not (is_wanted and self._calls and self._backwards.tokens):
            return
        self._is_done = True
        seconds = (time.monotonic() - self._began) / journal.steps
        patience = _LEAST_SECONDS + _STEPS_OF_PATIENCE * seconds
        try:
            with self._unwatched():
                if journal.ranks == 1 or not (self._communicates or journal.calls_compile):
                    found = self._probe(self._calls, lambda: None)
                elif is_inside_a_step or self._only_observes or not dist.is_initialized():
                    found = Influence(obstacle="its ranks had no moment to call it together")
                else:
                    self._write(Influence(obstacle="its ranks did not all call it again in time"))
                    self._ending.deadline = time.monotonic() + patience
                    found = self._with_the_other_ranks()
            self._write(found)
        except Exception as error:
            journal.broke(["objective"], error)
        finally:
            self._ending.deadline = math.inf

    def _write(self, found: Influence) -> None:
        self._journal.write("influence0", found, {})

    def _probe(self, calls: list[_KeptCall], announce: Callable[[], None]) -> Influence:
        targets = [aim.targets for aim in self._backwards.aims if aim.is_placed]
        obstacles = []
        for kept in calls:

            def call(kept: _KeptCall = kept) -> Any:
                announce()
                try:
                    return kept()
                except Exception as error:
                    kind = type(error).__name__
                    raise Unsupported(f"it raises {kind} when it is called again") from None

            name = ""
            try:
                name = type(kept.module).__name__
                found = probe(kept.module, call, _whole_numbers(kept.args, kept.kwargs), targets)
                return dataclasses.replace(found, model=name, line=kept.line)
            except Unsupported as reason:
                obstacles.append(Influence(name, kept.line, obstacle=str(reason)))
        return obstacles[0]

    def _with_the_other_ranks(self) -> Influence:
        """The first rank asks, and the others make each pass with it on their own tokens.

        They agree through files, since a collective would hang if one of them never came.
        """
        journal, own = self._journal, Channel(self._journal.folder)
        own.put(_READY, True)
        jobs = jobs_of(processes_in(journal.root))
        folders = list(next(job for job in jobs if journal.folder in job))
        if not all(self._wait_for(folder, _READY) for folder in folders):
            return Influence(obstacle="not all of its ranks call it")
        passes: Iterator[str] = (f"probe{number}" for number in itertools.count())
        if journal.folder == folders[0]:
            try:
                return self._probe(self._calls[:1], lambda: own.put(next(passes), True))
            finally:
                own.put(_DONE, True)
        while self._wait_for(folders[0], next(passes)):
            with contextlib.suppress(Unsupported):
                rerun(self._calls[0].module, self._follow, {})
        return Influence()

    def _follow(self) -> None:
        with contextlib.suppress(Exception):  # the first rank tells of it
            self._calls[0]()

    def _wait_for(self, folder: Path, name: str) -> bool:
        while time.monotonic() < self._ending.deadline and not self._ending.is_asked:
            if name in (names := Channel(folder).names()):
                return True
            if _DONE in names or "parked" in names:
                break
            time.sleep(0.01)
        return False


def _same(module: nn.Module) -> nn.Module:
    return module


def _whole_numbers(args: Any, kwargs: Any) -> dict[str, Tensor]:
    """The inputs that may be tokens, with the masks beside them. None if there are no tokens."""
    named = dict(data_in({"": args, **kwargs}))
    if not any(own.dtype in (torch.long, torch.int) and own.numel() > 3 for own in named.values()):
        return {}
    return {
        name: own for name, own in named.items() if "mask" in name or not own.is_floating_point()
    }


def _copied(value: Any) -> Any:
    """The arguments, safe from a model that pops or writes them, and from a loader's next batch."""
    if isinstance(value, Tensor):
        return value.detach() if value.is_floating_point() else value.clone()
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if isinstance(value, MutableMapping):
        own = copy.copy(value)
        for key, item in value.items():
            own[key] = _copied(item)
        return own
    return value
