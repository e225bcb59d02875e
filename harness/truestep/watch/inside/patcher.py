"""What the patches of torch share: the recorder of this process, and how to reach it."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from typing import Any, Callable

from torch import Tensor
from torch.utils.data import get_worker_info

from truestep.capture.modes import put_modes_on, take_modes_off
from truestep.capture.script.journal import Journal
from truestep.capture.script.models import Models
from truestep.capture.tape.own_backward import Listener
from truestep.codec import decode
from truestep.protocol.channel import Channel
from truestep.protocol.watched import WatchSettings
from truestep.watch.inside.compiled import is_compiling, skipped, traced_as, untraced
from truestep.watch.inside.ending import Ending
from truestep.watch.inside.guard.journal import LookJournal
from truestep.watch.inside.guard.recorder import GuardRecorder
from truestep.watch.inside.mode import Mode
from truestep.watch.inside.session import ScriptRecorder


class Patcher(Listener):
    """The state that outlasts a fork. A child gets its own `ScriptRecorder`, should it train."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder, self.models = folder, Models()
        self.settings = decode(WatchSettings, Channel(folder).get("settings"))
        self.session = self._new_session()
        self.patches = contextlib.ExitStack()

    def _new_session(self) -> ScriptRecorder:
        if self.settings.budget:
            return GuardRecorder(LookJournal(self._folder, self.settings), self.models, self)
        journal = Journal(self._folder, self.settings)
        return ScriptRecorder(journal, self.models, self, Ending(journal))

    def after_fork(self) -> None:
        put_modes_on(mode for mode in take_modes_off() if not isinstance(mode, Mode))
        packages = self.session.journal.packages
        self.session = self._new_session()
        self.session.journal.packages = packages

    def function(self, kind: type, args: tuple[Any, ...], run: Callable[[], Any]) -> Any:
        return self.session.function(kind, args, run)

    def hooked(self, tensor: Tensor, *_: Any) -> None:
        if tape := self.session.taping.current:
            tape.hooked(tensor)

    def around(
        self, owner: Any, name: str, is_traced: bool = False, counted: str | None = None
    ) -> Callable[[Callable[..., Any]], None]:
        """Have a function called in place of `owner.name`, with the recorder and the real one.

        What `is_traced` goes into a compiler's graph unseen. Between the looks of `guard`, what is
        `counted` is only counted under that name, and may go into a graph as it would unguarded.
        """

        def patch(function: Callable[..., Any]) -> None:
            real = getattr(owner, name)
            own = self.wrapped(real, function, is_traced, counted)
            own = skipped(own) if is_traced else untraced(own)
            is_kept_whole = counted is not None and self.settings.budget and not is_traced
            setattr(owner, name, traced_as(real, own) if is_kept_whole else own)

        return patch

    def wrapped(
        self, real: Any, function: Callable[..., Any], is_traced: bool, counted: str | None
    ) -> Callable[..., Any]:
        @functools.wraps(real)
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or (is_traced and self.session.thread.graphs is not None):
                return real(*args, **kwargs)
            if self.session.follower.thread.is_paused or get_worker_info() is not None:
                return real(*args, **kwargs)
            if counted is not None:
                self.session.count(counted)
                if self.session.is_resting:
                    return real(*args, **kwargs)
            return function(self.session, real, *args, **kwargs)

        return call


Around = Callable[..., Callable[[Callable[..., Any]], None]]
"""The type of `Patcher.around`."""
