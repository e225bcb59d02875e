"""Following a long run from pytest's process: a progress bar, and Weights & Biases."""

from __future__ import annotations

import contextlib
import importlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from truestep.errors import SetupError
from truestep.protocol.feed import CurvePoint, Feed
from truestep.runs.running import notices
from truestep.runs.running.workdir import Workdir

_POLL_SECONDS = 0.2
_CALM_SECONDS = 60.0

Listener = Callable[[Sequence[CurvePoint]], None]


@contextlib.contextmanager
def following(folder: Path, listeners: Sequence[Listener]) -> Iterator[None]:
    """Pass on what workers announce in `folder`, while this thread waits for their answer."""
    feed, stopped = Feed(folder), threading.Event()

    def follow() -> None:
        is_last = False
        while not is_last:
            is_last = stopped.wait(_POLL_SECONDS)
            if points := feed.news():
                for listener in listeners:
                    listener(points)

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


class Bar:
    """A bar on a terminal. In a log and under xdist it is one plain line a minute."""

    def __init__(self, workdir: Workdir, name: str, steps: int) -> None:
        self._workdir, self._name, self._steps = workdir, name, steps
        self._told = self._began = time.monotonic()
        self._title, self._first_step = "", 0
        self._losses: dict[str, float] = {}

    def __call__(self, points: Sequence[CurvePoint]) -> None:
        from tqdm import tqdm

        now = time.monotonic()
        for curve, step, loss in points:
            title = curve if curve.startswith("CPU") else self._name
            if title != self._title:
                self._title, self._first_step, self._began, self._losses = title, step, now, {}
            if loss is not None:
                self._losses["validation" if curve == "validation" else "train"] = loss
        step = points[-1].step
        losses = ", ".join(f"{curve} {loss:.3f}" for curve, loss in self._losses.items())
        if width := notices.status_width(self._workdir.notices):
            text = tqdm.format_meter(
                step,
                self._steps,
                now - self._began,
                ncols=width - 1,
                prefix=self._title,
                unit="step",
                postfix=losses,
                initial=self._first_step,
            )
            notices.show_status(self._workdir.notices, text)
        elif now - self._told > _CALM_SECONDS:
            self._told = now
            whose = "" if self._title == self._name else f" ({self._title})"
            self._workdir.tell(f"{self._name}{whose}: step {step} of {self._steps}, {losses}")

    def close(self) -> None:
        notices.show_status(self._workdir.notices, "")


class WandbLog:
    """One run of Weights & Biases. wandb's own variables choose the account and the mode."""

    def __init__(self, project: str, name: str, config: Mapping[str, Any], folder: Path) -> None:
        try:
            wandb = importlib.import_module("wandb")
        except ImportError:
            raise SetupError(
                "the option wandb needs the package wandb in pytest's environment; "
                "run `pip install wandb`, or leave the option out"
            ) from None
        self.problem = ""
        """Why the log is incomplete, if it is. That is no fault of the target."""
        try:
            # This machine's load says nothing of the device, and the console is pytest's.
            settings = wandb.Settings(
                console="off", silent=True, x_disable_stats=True, x_disable_machine_info=True
            )
            self._run = wandb.init(
                project=project,
                name=name,
                config=dict(config),
                dir=os.environ.get("WANDB_DIR") or folder,
                reinit="create_new",
                settings=settings,
            )
        except (wandb.Error, ValueError, OSError) as error:
            raise SetupError(
                f"Weights & Biases did not start a run in project {project!r}: {error}\n"
                "check the name and run `wandb login`, or set WANDB_MODE=offline"
            ) from None
        self.place = self._run.url or str(Path(self._run.dir).parent)

    def __call__(self, points: Sequence[CurvePoint]) -> None:
        with self._guarded():
            for curve, step, loss in points:
                if loss is not None and not curve.startswith("CPU"):
                    self._run.log({f"{curve}/loss": loss}, step=step)

    def close(self, failed: bool) -> None:
        with self._guarded():
            self._run.finish(exit_code=int(failed))

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.problem = self.problem or f"{type(error).__name__}: {error}"
