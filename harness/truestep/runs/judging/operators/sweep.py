"""Taking a target through the examples of every operator, with a new worker after each crash."""

from __future__ import annotations

import contextlib
import shutil
from pathlib import Path

from truestep.errors import Unsupported, WorkerError
from truestep.findings import Verdict
from truestep.protocol.requests import Leg, Logging, Mishap, SiftCalls
from truestep.runs.judging.device import Device
from truestep.runs.running.postmortem import TimedOut
from truestep.trace import Trace

__tracebackhide__ = True
_MOST_MISHAPS, _MOST_STRAYS = 40, 3


def sweep(device: Device, trace: Trace) -> None:
    """Each leg is judged as it ends, and only its wrong calls stay on the disk."""
    going = _Legs(device, trace)
    verdict, start = Verdict(), 0
    while start >= 0:
        folder = going.take(start)
        start = int((folder / "done").read_text()) if (folder / "done").exists() else start
        verdict.absorb(device.referee.ask(SiftCalls(folder, trace.numerics)))
    logged = going.gathered()
    wrong, verdict.findings = verdict.findings, []
    device.report("", trace, verdict)
    if wrong:  # judged again where they now lie, for the known failures and the bundle
        with contextlib.suppress(Unsupported):  # torch's own kernel was wrong this time
            device.judge("", "operators", logged)
    if going.strays:
        raise going.strays[0]


class _Legs:
    def __init__(self, device: Device, trace: Trace) -> None:
        self._device, self._trace, self._last = device, trace, trace
        self._examples = device.operator_examples()
        self._folders: list[Path] = []
        self._mishaps: list[Mishap] = []
        self.strays: list[WorkerError] = []
        """Crashes that did not come again, so that no operator can be blamed."""

    def take(self, start: int) -> Path:
        """Go on from this example, and give the folder of the logs."""
        folder, lost = self._ask(start, self._device.timeout / 4)
        self._folders.append(folder)
        if lost:
            mishap, error = lost
            is_hopeless = len(self._mishaps) == _MOST_MISHAPS or len(self.strays) == _MOST_STRAYS
            if is_hopeless or mishap in self._mishaps:
                raise error
            if mishap.what == "hangs" or self._comes_again(mishap):
                self._mishaps.append(mishap)
            else:
                self.strays.append(
                    WorkerError(
                        f"a crash during a call of {mishap.operator} did not come again when that "
                        f"call was made alone, so an earlier kernel may have spoilt memory\n{error}"
                    )
                )
        return folder

    def gathered(self) -> Trace:
        """The last leg's trace, with the logs that are left of all."""
        for folder in self._folders:
            for file in folder.glob("part*"):
                file.rename(self._last.folder / f"calls{self._last.steps[0].number}.{file.name}")
            shutil.rmtree(folder)
        return self._last

    def _comes_again(self, mishap: Mishap) -> bool:
        folder, lost = self._ask(mishap.number, 0)
        shutil.rmtree(folder)
        return lost is not None

    def _ask(self, start: int, seconds: float) -> tuple[Path, tuple[Mishap, WorkerError] | None]:
        device, folder = self._device, self._device.workdir.made("calls")
        is_full = device.level == "full"
        wanted = Leg(self._examples, folder, start, seconds, is_full, tuple(self._mishaps))
        try:
            self._last = device.logged(self._trace, Logging(sweep=wanted))
        except WorkerError as error:
            calling = folder / "calling"
            if error.exception or not (words := calling.exists() and calling.read_text().split()):
                raise
            what = "hangs" if isinstance(error, TimedOut) else "crashes"
            return folder, (Mishap(int(words[0]), words[1], what), error)
        if not (folder / "done").exists():
            raise Unsupported("its trainer does not call the model's forward pass in Python")
        return folder, None
