"""Saying why a worker failed, from its replies, its logs and how it ended."""

from __future__ import annotations

import re
import signal
from collections.abc import Mapping, Sequence

from truestep.errors import SetupError, WorkerError
from truestep.protocol.channel import Channel
from truestep.protocol.messages import Answer
from truestep.runs.running.logs import last_words, place, quoted, tail
from truestep.runs.running.screen import printable

_TAIL_LINES = 6
_LAUNCHER_LINES = 10
_MESSAGE_LINES = 12
_MOST_CHARACTERS = 4000


class TimedOut(WorkerError):
    """A worker gave no answer within its limit."""


class Postmortem:
    def __init__(self, title: str, ranks: int, channel: Channel) -> None:
        self._title, self._ranks, self._channel = title, ranks, channel

    def failure(self, replies: Mapping[int, Answer], status: int | None) -> Exception:
        """The exception for a failed request.

        `status` is how the worker's command ended, if it has.
        """
        names = self._channel.names()
        if "refusal" in names:
            return SetupError(self._channel.get("refusal"))
        for reply in replies.values():
            if reply.setup_error is not None:
                return SetupError(reply.setup_error)
        if "launched" not in names:
            return WorkerError(
                f"{self._title} never started: its command {ending_of(status)}\n{self._tails([])}\n"
                "check --target-launcher, and that its nodes see --target-python and the work "
                "folder (--truestep-workdir)"
            )
        # A rank that died comes first: the others only notice that it is gone.
        if death := self._death():
            return self.error([death[0]], ending_of(death[1]))
        if all(reply.result is not None for reply in replies.values()):
            silent = [rank for rank in range(self._ranks) if rank not in replies]
            # torchrun turns a scheduler's signal into an ordinary exit.
            signalled = re.search(r"got signal: (\d+)", "\n".join(self._torchrun_logs()))
            return self.error(silent, ending_of(-int(signalled[1]) if signalled else status))
        rank, reply = next((r, reply) for r, reply in replies.items() if reply.result is None)
        what = f"raised {reply.error}" if reply.error else f"alone said that {reply.unsupported}"
        failure = self.error([rank], what)
        failure.exception = reply.error or ""
        return failure

    def error(self, ranks: Sequence[int], what: str) -> WorkerError:
        """An error with the exception or ending, the user's own line, and a little of the log."""
        first, *rest = printable(what[:_MOST_CHARACTERS]).splitlines()
        is_cut = len(what) > _MOST_CHARACTERS or len(rest) > _MESSAGE_LINES
        who = f"rank {', '.join(map(str, ranks))} of " if self._ranks > 1 else ""
        where = place(self._channel.log(ranks[0])) if ranks else []
        lines = [f"{who}{self._title} {first}", *where, *rest[:_MESSAGE_LINES], *["..."] * is_cut]
        return WorkerError("\n".join(filter(None, [*lines, self._tails(ranks, what)])))

    def _torchrun_logs(self) -> list[str]:
        return [tail(path, 200) for path in self._channel.folder.glob("torchrun.*.log")]

    def _death(self) -> tuple[int, int] | None:
        """The rank that ended by itself, and its exit status."""
        deaths = []
        for log in self._torchrun_logs():
            if found := re.search(r"failed \(exitcode: (-?\d+)\) local_rank: (\d+)", log):
                named = re.search(r"Root Cause.*?rank\s*: (\d+)", log, re.DOTALL)
                named = named or re.search(rf"local_rank {found[2]} is rank (\d+)", log)
                deaths.append((int(named[1] if named else found[2]), int(found[1])))
        # A launcher answers one task's death by ending the others.
        return min(deaths, key=lambda d: -d[1] in (signal.SIGTERM, signal.SIGKILL), default=None)

    def _tails(self, ranks: Sequence[int], told: str = "") -> str:
        folder = self._channel.folder
        logs = [self._channel.log(rank) for rank in ranks[:2]]
        if not any(log.exists() for log in logs):  # no rank came as far as its own log
            logs = sorted(folder.glob("torchrun.*.log"))[:2]
        tails = {"launcher.log": tail(folder / "launcher.log", _LAUNCHER_LINES)}
        tails.update({log.name: last_words(log, _TAIL_LINES, told) for log in logs})
        shown = [f"the end of {name}:\n{quoted(text)}" for name, text in tails.items() if text]
        return "\n".join(shown) or ("" if told else "its log is empty")


def ending_of(status: int | None) -> str:
    # Launchers and shells report a signal as 128 plus its number.
    number = 0 if status is None else -status if status < 0 else status - 128
    if number not in set(signal.Signals):
        return f"exited with status {status}"
    hint = ", perhaps for lack of memory" if number == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(number).name}{hint}"
