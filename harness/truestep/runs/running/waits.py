"""A long wait: saying now and then what it is for, and showing that this process still waits."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Callable

from truestep.protocol import requests
from truestep.protocol.channel import Channel, pause
from truestep.protocol.watched import JudgeScript
from truestep.runs.running.logs import tail

_HEARTBEAT_SECONDS = 5
_LOOK_SECONDS = 2
_REMINDER_SECONDS = 300
_ANSWER_SECONDS = 1.5
_WORK: dict[type, str] = {
    requests.Describe: "starting its stack",
    requests.Prepare: "loading the model's libraries",
    requests.CountParameters: "building the model",
    requests.Survey: "looking the model over",
    requests.Record: "training",
    requests.TimeSteps: "timing steps",
    requests.Profile: "profiling",
    requests.Compare: "replaying the steps on the CPU",
    JudgeScript: "judging the script's steps on the CPU",
    requests.Diagnose: "looking for the cause",
}


class Wait:
    """A long wait: silent for `quiet` seconds, then it tells news, and now and then a reminder."""

    def __init__(self, tell: Callable[[str], None], quiet: float) -> None:
        self._tell = tell
        self._began = self._told = time.monotonic()
        self._due = self._began + quiet
        self._said: tuple[str, str] | None = None

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def goes_on(self, what: str, words: str = "") -> None:
        now = time.monotonic()
        self._due, silence = now + max(_LOOK_SECONDS, (now - self._began) / 10), now - self._told
        # A program that counts the seconds aloud is quoted less and less often.
        is_news = (what, words) != self._said and silence > (now - self._began) / 4
        if is_news or silence > _REMINDER_SECONDS:
            self._told, self._said = now, (what, words)
            line = f"{what} ({now - self._began:.0f} s so far)"
            self._tell(f"{line}: {words}" if words else line)

    def over(self, what: str) -> None:
        if self._said is not None:
            self._said = None
            self._tell(f"{what} after {time.monotonic() - self._began:.0f} s")


def heartbeat(channel: Channel) -> threading.Event:
    """Show the processes on `channel` that this one is still there, until the event is set."""
    stopped = threading.Event()

    def beat() -> None:
        for number in itertools.count():
            with contextlib.suppress(OSError):
                channel.put("heartbeat", number)
            if stopped.wait(_HEARTBEAT_SECONDS):
                return

    threading.Thread(target=beat, daemon=True).start()
    return stopped


def doing(channel: Channel, ranks: int, request: object) -> tuple[str, str]:
    """What a worker is busy with, and the last words of a compiler that only its log can give."""
    said = []
    with contextlib.suppress(OSError, ValueError):
        answers = [f"doing.{rank}" for rank in range(ranks)]
        for rank, name in enumerate(answers):
            channel.drop(name)
            channel.put(f"what_now.{rank}", None)
        began, before = time.monotonic(), _replies(channel)
        while not channel.names() >= set(answers) and _replies(channel) == before:
            if time.monotonic() - began > _ANSWER_SECONDS:
                break
            pause(began)
        said = [str(channel.get(name))[:200] for name in answers if name in channel.names()]
    # One rank builds while the others wait for it.
    if what := min(filter(None, said), key=lambda text: text.startswith("waiting"), default=""):
        return what, ""
    if any(name.startswith("compiling.") for name in channel.names()):
        return "compiling", tail(channel.log(0), 1)
    return _WORK.get(type(request), "working"), ""


def _replies(channel: Channel) -> set[str]:
    return {name for name in channel.names() if ".reply." in name}
