"""One worker: its processes, and requests to them within a time limit."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from truestep.channel import Channel, pause
from truestep.errors import SetupError, Unsupported, WorkerError
from truestep.host.logs import quoted, tail

_HEARTBEAT_SECONDS = 5
_STRAGGLER_SECONDS = 2
_ROLL_CALL_SECONDS = 3
_TAIL_LINES = 25


class Worker:
    """Any error ends all of its processes: ranks that disagree cannot be trusted again."""

    def __init__(
        self,
        title: str,
        command: Sequence[str],
        folder: Path,
        settings: Mapping[str, Any],
        tell: Callable[[str], None] = lambda line: None,
        held: Sequence[int] = (),
    ) -> None:
        """`tell` shows the user a line at once. The processes keep the descriptors `held` open."""
        self._tell = tell
        folder.mkdir(parents=True)
        self.title, self.ranks = title, settings["ranks"]
        self.alive = True
        self._channel = Channel(folder)
        self._channel.put("settings", settings)
        self._numbers = itertools.count()
        self._stopped = threading.Event()
        with (folder / "launcher.log").open("wb") as log:
            try:
                self._process = subprocess.Popen(
                    [*command, str(folder)],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                    pass_fds=held,
                )
            except OSError as error:
                raise SetupError(f"{command[0]} cannot be run: {error.strerror}") from None
        threading.Thread(target=self._beat, daemon=True).start()

    def _beat(self) -> None:
        for beat in itertools.count():
            with contextlib.suppress(OSError):
                self._channel.put("heartbeat", beat)
            if self._stopped.wait(_HEARTBEAT_SECONDS):
                return

    def send(self, function: str, **arguments: Any) -> int:
        """Queue a request without waiting for it."""
        number = next(self._numbers)
        self._channel.put(f"{number}.request", {"function": function, "arguments": arguments})
        return number

    def receive(self, number: int, limit: float, compile_limit: float = 0.0) -> list[Any]:
        """Each rank's result."""
        try:
            replies = self._wait(number, limit, compile_limit or limit)
        except BaseException:
            self.stop(force=True)
            raise
        for name in (f"{number}.request", *(f"{number}.reply.{rank}" for rank in replies)):
            self._channel.drop(name)
        if len(replies) == self.ranks and all("result" in r for r in replies.values()):
            return [replies[rank]["result"] for rank in range(self.ranks)]
        if len(replies) == self.ranks and all("unsupported" in r for r in replies.values()):
            raise Unsupported(replies[0]["unsupported"])
        # Read before the stop, which adds each rank's stack to its log.
        failure = self._failure(replies)
        self.stop(force=True)
        raise failure

    def _wait(self, number: int, limit: float, compile_limit: float) -> dict[int, Any]:
        replies: dict[int, Any] = {}
        began = checked = time.monotonic()
        spent = {"running": 0.0, "compiling": 0.0, "queued": 0.0, "straggling": 0.0}
        while True:
            ended = self._process.poll() is not None
            names = self._channel.names()
            for rank in range(self.ranks):
                if rank not in replies and (name := f"{number}.reply.{rank}") in names:
                    replies[rank] = self._reply(name)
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
            pause(began)

    def _reply(self, name: str) -> Any:
        try:
            reply = self._channel.get(name)
        except ValueError:
            reply = None
        known = isinstance(reply, dict) and reply.keys() & _REPLY_KINDS
        return reply if known else {"error": "a reply that cannot be read"}

    def _who(self, ranks: Sequence[int]) -> str:
        if self.ranks == 1:
            return self.title
        return f"rank {', '.join(map(str, ranks))} of {self.title}"

    def _time_out(self, replies: Mapping[int, Any], what: str) -> WorkerError:
        silent = [rank for rank in range(self.ranks) if rank not in replies]
        late = self._laggards(silent)
        self.stop(force=True)
        waiting = "; the others wait for it in a collective" if late != silent else ""
        return WorkerError(f"{self._who(late)} {what}{waiting}\n{self._tails(late)}")

    def _laggards(self, silent: list[int]) -> list[int]:
        """In a hung collective every rank is silent. The one at fault has begun the fewest."""
        if len(silent) < 2:
            return silent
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

    def _failure(self, replies: Mapping[int, Any]) -> Exception:
        for reply in replies.values():
            if "setup_error" in reply:
                return SetupError(reply["setup_error"])
        # A rank that died comes first: the others only notice that it is gone.
        if death := self._death(replies):
            rank, code = death
            how = f"exited with status {code}"
            if code < 0:
                how = f"was killed by {signal.Signals(-code).name}"
                how += ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
            return WorkerError(f"{self._who([rank])} {how}\n{self._tails([rank])}")
        rank, reply = next((r, reply) for r, reply in replies.items() if "result" not in reply)
        what = f"raised {reply['error']}" if "error" in reply else f"alone said {reply}"
        failure = WorkerError(f"{self._who([rank])} {what}\n{self._tails([rank])}")
        failure.exception = reply.get("error", "")
        return failure

    def _death(self, replies: Mapping[int, Any]) -> tuple[int, int] | None:
        """The rank that ended by itself, and its exit status."""
        log = tail(self._channel.folder / "launcher.log", 200)
        if found := re.search(r"failed \(exitcode: (-?\d+)\) local_rank: (\d+)", log):
            named = re.search(r"Root Cause.*?rank\s*: (\d+)", log, re.DOTALL)
            return int(named[1] if named else found[2]), int(found[1])
        if all("result" in reply for reply in replies.values()):
            return next(r for r in range(self.ranks) if r not in replies), self._process.returncode
        return None

    def _tails(self, ranks: Sequence[int]) -> str:
        logs = [self._channel.log(rank) for rank in ranks[:2]]
        tails = {log.name: tail(log, _TAIL_LINES) for log in logs}
        if self.ranks == 1 or not any(tails.values()):
            tails = {"launcher.log": tail(self._channel.folder / "launcher.log", 10), **tails}
        shown = [f"the end of {name}:\n{quoted(text)}" for name, text in tails.items() if text]
        return "\n".join(shown) or "its log is empty"

    def stop(self, force: bool = False) -> None:
        """Return once the processes are gone, so that their device is free."""
        if not self.alive:
            return
        self.alive = False
        self._stopped.set()
        with contextlib.suppress(OSError):
            self._channel.put("stop", None)
        steps: list[tuple[Callable[[], None], float]] = [
            (lambda: None, 0 if force else 3),
            (lambda: self._signal(signal.SIGTERM), 10),
            (lambda: self._signal(signal.SIGKILL), 10),
        ]
        for act, patience in steps:
            act()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(patience)
                break
        self._signal(signal.SIGKILL)  # whatever the stack or the launcher left in the group
        assert self._process.stdin is not None
        self._process.stdin.close()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)


_REPLY_KINDS = {"result", "unsupported", "setup_error", "error"}


def _phase(names: set[str], replies: Mapping[int, Any]) -> str:
    if "launched" not in names:
        return "queued"
    if any("result" not in reply for reply in replies.values()):
        return "straggling"
    return "compiling" if any(name.startswith("compiling.") for name in names) else "running"
