"""Gathering a script's settings for the record of each step."""

from __future__ import annotations

import contextlib
import inspect

from torch.optim import Optimizer

from truestep.capture.script.journal import Journal
from truestep.capture.script.models import Models
from truestep.capture.settings.loops import loops_here, own_frames
from truestep.capture.settings.options import stray_options
from truestep.capture.settings.rows import Embeddings
from truestep.capture.settings.schedules import Schedules
from truestep.errors import Unsupported
from truestep.protocol.setups import Loops, Setup

_CLIPS = ("clip_grad_norm_", "clip_grad_value_")
_MOST_SEARCHES = 4
_MOST_READ_STEPS = 16
"""The steps at which the script's loops are read."""


class Setups:
    def __init__(self, journal: Journal, models: Models) -> None:
        self._journal, self._models = journal, models
        self.schedules, self.embeddings = Schedules(journal), Embeddings(models)
        self._built_at: set[tuple[str, int]] = set()
        self._sizes: dict[str, int] = {}
        self._vectors: list[str] = []
        self._has_sizes = self._has_built = False
        self._searches = 0
        self._loops = Loops()

    def note_built(self) -> None:
        """The script builds an optimizer or a schedule."""
        self._has_built = True
        self._built_at.update((own.f_code.co_filename, own.f_lineno) for own in own_frames())

    def before_backward(self) -> list[tuple[type, str]]:
        """Return the methods that are worth following: of new schedules, and those that clip."""
        methods = []
        if not self._has_sizes:
            self._has_sizes = True
            self._note_sizes()
        if self._has_built and self._searches < _MOST_SEARCHES:
            self._has_built, self._searches = False, self._searches + 1
            classes = _all_classes()
            methods += [(kind, "step") for kind in self.schedules.find(classes)]
            methods += [(kind, name) for kind in classes for name in _CLIPS if _clips(kind, name)]
        if self.schedules and not self._loops.turns and self._journal.steps < _MOST_READ_STEPS:
            self._loops = loops_here(self._built_at)
        return methods

    def _note_sizes(self) -> None:
        models = self._models
        for member, _ in models.flats.shards():
            self._sizes[models.name_of_member(member)] = member.part.total
        for name, weight in models.weights():
            if name in self._sizes or weight in models.flats.members:
                continue
            with contextlib.suppress(Unsupported, ValueError, RuntimeError):  # a lazy one
                size = self._sizes[name] = weight.numel()
                self._sizes[name] = size or models.part_between_steps(weight)[1].total
                self._vectors += [name] * bool(size and weight.ndim < 2)

    def take(self, optimizer: Optimizer | None, is_last: bool) -> Setup:
        assert optimizer is not None
        sizes, vectors, self._sizes, self._vectors = self._sizes, self._vectors, {}, []
        loops, self._loops = self._loops, Loops()
        return Setup(
            schedules=self.schedules.take(optimizer, is_last),
            strays=tuple(dict.fromkeys(stray_options(optimizer))),
            new_rows=tuple(self.embeddings.stuck()),
            loops=loops,
            sizes=sizes,
            vectors=tuple(vectors),
        )


def _all_classes() -> list[type]:
    seen: dict[int, type] = {}
    waiting: list[type] = [object]
    while waiting:
        below: list[type] = type.__subclasses__(waiting.pop())
        new = [kind for kind in below if id(kind) not in seen]
        seen.update((id(kind), kind) for kind in new)
        waiting += new
    return list(seen.values())


def _clips(kind: type, name: str) -> bool:
    """Whether a class has its own form of one of torch's functions that clip."""
    method = vars(kind).get(name)
    return inspect.isfunction(method) and [*inspect.signature(method).parameters][1:2] == [
        "parameters"
    ]
