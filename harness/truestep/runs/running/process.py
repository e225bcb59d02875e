"""One worker: its processes, and requests to them within a time limit."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic

from truestep.codec import decode, encode
from truestep.errors import Unsupported, WorkerError
from truestep.protocol.bell import Bell, ring
from truestep.protocol.channel import Channel, pause
from truestep.protocol.messages import Answer, Envelope, Job, ReplyT, Request, WorkerSettings
from truestep.runs.running.launch import Launch
from truestep.runs.running.logs import tail
from truestep.runs.running.notices import say
from truestep.runs.running.postmortem import Postmortem, TimedOut
from truestep.runs.running.waits import Wait, doing, heartbeat

_STRAGGLER_SECONDS = 2
_ROLL_CALL_SECONDS = 3
_STOP_SECONDS = 3
_QUEUE_QUIET_SECONDS = 2
_QUIET_SECONDS = 8
_MOST_OUTPUT_BYTES = 256 << 20
"""The most that a worker may print during one request, and the largest reply."""


@dataclass(frozen=True)
class Pending(Generic[ReplyT]):
    """A request that has been sent."""

    number: int
    request: Request[ReplyT]


class Worker:
    """A worker's processes.

    Any error ends them all: ranks that disagree cannot be trusted again.
    """

    def __init__(
        self,
        title: str,
        command: Sequence[str],
        folder: Path,
        settings: WorkerSettings,
        tell: Callable[[str], None] = say,
        held: Sequence[int] = (),
        at_launch: Mapping[str, str] | None = None,
    ) -> None:
        """`tell` shows the user a line at once. The processes keep the descriptors `held` open.

        `at_launch` has variables that the C library reads before Python starts.
        """
        folder.mkdir(parents=True)
        self.title, self.ranks = title, settings.ranks
        self.alive = True
        self._channel = Channel(folder)
        callers_bell, self._bell = _bell_of(os.getpid())
        settings = replace(settings, bell=uuid.uuid4().hex, callers_bell=callers_bell)
        self._bells = [f"{settings.bell}.{rank}" for rank in range(self.ranks)]
        self._is_near = False
        """Whether all ranks have been within reach of a ring, and so can ring back."""
        self._channel.put("settings", encode(settings))
        self._numbers = itertools.count()
        self._postmortem = Postmortem(title, self.ranks, self._channel)
        self._tell, self._queue = tell, Wait(tell, _QUEUE_QUIET_SECONDS)
        log = folder / "launcher.log"
        self._launch = Launch([*command, str(folder)], log, held, at_launch or {})
        self._stopped = heartbeat(self._channel)

    def send(self, request: Request[ReplyT], job: Job | None = None) -> Pending[ReplyT]:
        """Queue a request without waiting for it."""
        number = next(self._numbers)
        envelope = Envelope(type(request).__name__, request, job)
        self._channel.put(f"{number}.request", encode(envelope))
        self._ring()
        return Pending(number, request)

    def _ring(self) -> None:
        self._is_near = sum(map(ring, self._bells)) == self.ranks

    def has_answered(self, pending: Pending[ReplyT]) -> bool:
        names = self._channel.names()
        return all(f"{pending.number}.reply.{rank}" in names for rank in range(self.ranks))

    def receive(
        self,
        pending: Pending[ReplyT],
        limit: float,
        compile_limit: float = 0.0,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> list[ReplyT]:
        """Wait for a request to be answered, and return each rank's reply."""
        number = pending.number
        try:
            replies = self._wait(pending, limit, compile_limit or limit, meanwhile)
        except BaseException:
            self.stop(force=True)
            raise
        for name in (f"{number}.request", *(f"{number}.reply.{rank}" for rank in replies)):
            self._channel.drop(name)
        answers = [replies[rank] for rank in range(self.ranks) if rank in replies]
        if len(answers) == self.ranks and all(a.result is not None for a in answers):
            try:
                return [decode(pending.request.reply_type(), a.result) for a in answers]
            except ValueError as error:
                self.stop(force=True)
                raise self._postmortem.error([0], f"returned garbage ({error})") from None
        if len(answers) == self.ranks and all(a.unsupported is not None for a in answers):
            raise Unsupported(answers[0].unsupported)
        # Read before the stop, which adds each rank's stack to its log.
        failure = self._postmortem.failure(replies, self._launch.status)
        self.stop(force=True)
        raise failure

    def _wait(
        self,
        pending: Pending[ReplyT],
        limit: float,
        compile_limit: float,
        meanwhile: Callable[[], None],
    ) -> dict[int, Answer]:
        number, wait = pending.number, Wait(self._tell, _QUIET_SECONDS)
        replies: dict[int, Answer] = {}
        began = checked = time.monotonic()
        spent = {"running": 0.0, "compiling": 0.0, "queued": 0.0, "straggling": 0.0}
        logged = self._logged()
        while True:
            ended = self._launch.status is not None
            names = self._channel.names()
            if "launched" in names:
                self._queue.over(f"{self.title} started")
                if spent["running"] + spent["compiling"] > _QUIET_SECONDS and wait.is_due():
                    what, words = doing(self._channel, self.ranks, pending.request)
                    wait.goes_on(f"{self.title} is {what}", words)
            elif not ended and self._queue.is_due():
                words = tail(self._channel.folder / "launcher.log", 1)
                self._queue.goes_on(f"{self.title} is waiting to start", words)
            for rank in range(self.ranks):
                if rank not in replies and (name := f"{number}.reply.{rank}") in names:
                    replies[rank] = self._reply(name)
            self._refuse_flood(logged)
            if ended or len(replies) == self.ranks or spent["straggling"] > _STRAGGLER_SECONDS:
                return replies
            now, phase = time.monotonic(), _phase(names, replies)
            spent[phase] += now - checked
            checked = now
            if phase != "compiling":
                spent["compiling"] = 0.0
            if spent["running"] > limit:
                raise self._time_out(replies, f"did not answer in {limit:g} s (--target-timeout)")
            if spent["compiling"] > compile_limit:
                what = f"was still compiling after {compile_limit:g} s (--target-compile-timeout)"
                raise self._time_out(replies, what)
            meanwhile()
            if not self._is_near and "launched" in names:
                self._ring()
            self._bell.wait(began, self._is_near)

    def _logged(self) -> list[int]:
        """The size of each rank's log, and last of the launcher's."""
        logs = [*map(self._channel.log, range(self.ranks)), self._channel.folder / "launcher.log"]
        return [log.stat().st_size if log.exists() else 0 for log in logs]

    def _refuse_flood(self, before: Sequence[int]) -> None:
        """Raise if a log has grown too much, before it fills the disk that the other cases need."""
        growth = [now - then for now, then in zip(self._logged(), before)]
        if max(growth) > _MOST_OUTPUT_BYTES:
            rank = min(growth.index(max(growth)), self.ranks - 1)
            what = (
                f"printed over {_MOST_OUTPUT_BYTES >> 20} MiB in one request; lower its log level"
            )
            raise self._postmortem.error([rank], what)

    def _reply(self, name: str) -> Answer:
        with contextlib.suppress(ValueError, RecursionError):
            if (self._channel.folder / name).stat().st_size <= _MOST_OUTPUT_BYTES:
                answer = decode(Answer, self._channel.get(name))
                if sum(value is not None for value in vars(answer).values()) == 1:
                    return answer
        return Answer(error="a reply that cannot be read")

    def _time_out(self, replies: Mapping[int, Answer], what: str) -> WorkerError:
        silent = [rank for rank in range(self.ranks) if rank not in replies]
        late = self._laggards(silent)
        self.stop(force=True)
        waiting = "; the others wait for it in a collective" if late != silent else ""
        return TimedOut(str(self._postmortem.error(late, what + waiting)))

    def _laggards(self, silent: list[int]) -> list[int]:
        """The silent ranks that have begun the fewest collectives.

        In a hung collective every rank is silent, and the one at fault has begun the fewest. The
        roll call also has each rank log where it stands.
        """
        self._channel.put("roll_call", None)
        answers = {rank: f"collectives.{rank}" for rank in silent}
        began = time.monotonic()
        while not self._channel.names() >= set(answers.values()):
            if time.monotonic() - began > _ROLL_CALL_SECONDS:
                break
            pause(began)
        names = self._channel.names()
        begun = {r: self._channel.get(name) if name in names else -1 for r, name in answers.items()}
        return [rank for rank in silent if begun[rank] == min(begun.values())]

    def stop(self, force: bool = False) -> None:
        """Stop the processes, and return once they are gone, so that their device is free."""
        if not self.alive:
            return
        self.alive = False
        self._stopped.set()
        grace = 0
        with contextlib.suppress(OSError):
            self._channel.put("stop", None)
            self._ring()
            if not force and "launched" in self._channel.names():
                grace = _STOP_SECONDS
        self._launch.end(grace)


@functools.cache
def _bell_of(process: int) -> tuple[str, Bell]:
    """One for all of a process's workers, since a wait for one also serves another's reply."""
    name = uuid.uuid4().hex
    return name, Bell(name)


def _phase(names: set[str], replies: Mapping[int, Answer]) -> str:
    if "launched" not in names:
        return "queued"
    if any(reply.result is None for reply in replies.values()):
        return "straggling"
    return "compiling" if any(name.startswith("compiling.") for name in names) else "running"
