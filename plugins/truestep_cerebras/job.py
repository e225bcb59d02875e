"""An appliance's unit of work: a checkpoint and batches go in, checkpoints and losses come out.

A job on the CSX backend gets its own process. That backend changes plain CPU results for good,
and a failed lowering breaks the next one.
"""

from __future__ import annotations

import atexit
import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truestep import RunSpec, Workload
from truestep_cerebras import lowering, sdk
from truestep_cerebras.environment import Environment
from truestep_cerebras.program import Program
from truestep_cerebras.sdk import cstorch
from truestep_cerebras.settings import Settings

_CANCEL_SECONDS = 30
# Collecting garbage among what the imports make would cost a second for each job.
_START = f"import gc; gc.set_threshold(500_000); from {__name__} import main; main()"


class JobFailed(Exception):
    """The message is the SDK's, or says how the job's process ended."""


@dataclass(frozen=True)
class Job:
    mode: str
    """`cpu`, `validate_only`, `compile_only` or `wafer`."""
    folder: Path
    workload: Workload
    spec: RunSpec
    settings: Settings
    batches: range
    every_step: bool = False
    """Write the weights after every step, besides the whole state after the last."""
    evaluate: bool = False
    environment: Environment | None = None
    """That of the input workers, which only a job on a wafer has."""

    @property
    def is_remote(self) -> bool:
        return self.mode in ("compile_only", "wafer")

    def checkpoint(self, step: int) -> Path:
        """The state after this many of the job's steps. The caller writes that for 0."""
        return self.folder / "states" / f"{step}.mdl"

    def carry_out(self) -> dict[str, Any]:
        if self.mode == "cpu":
            backend = sdk.cpu_backend(self.folder / "artifacts")
        else:
            backend = sdk.csx_backend(self.mode, self.settings, self.folder)
        if self.environment:
            self.environment.give_to_the_sdk()
        program = Program(self.workload.build(self.spec), self.spec, backend)
        program.restore(sdk.read(self.checkpoint(0)))

        def save(step: int) -> None:
            is_last = step == len(self.batches)
            state = program.state() if is_last else {"model": program.model.state_dict()}
            cstorch.save(state, str(self.checkpoint(step)))

        if self.evaluate:
            program.evaluate(self.folder, self.batches.start)
        else:
            interval = self.settings.loss_interval
            program.train(self.folder, self.batches, save, self.every_step, interval)
        losses = [program.losses.get(step + 1) for step in range(len(self.batches))]
        evidence = {} if self.mode == "cpu" else lowering.evidence(backend)
        return {"losses": losses, "seconds": program.seconds, **evidence}

    def carry_out_apart(self, search_path: str | None = None) -> dict[str, Any]:
        paths = [str(sdk.CODE), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(paths),
            "PATH": search_path or lowering.search_path(),
        }
        command = [sys.executable, "-c", _START]
        # The SDK drops files in the working folder when it meets an operation that it lacks.
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, cwd=self.folder, env=environment
        ) as process:
            assert process.stdin is not None
            pickle.dump(self, process.stdin)
            process.stdin.flush()
            status = process.wait()
        report = self.folder / "report.json"
        if not report.exists():
            raise JobFailed(f"the SDK's process ended with status {status}; see the worker's log")
        outcome: dict[str, Any] = json.loads(report.read_text(encoding="utf-8"))
        if "error" in outcome:
            raise JobFailed(outcome["error"])
        return outcome


def _end_with_the_worker() -> None:
    """A killed run must not hold a wafer."""
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_CANCEL_SECONDS)
    os._exit(1)


def _interrupt(*_: object) -> None:
    """The SDK cancels its job on an interrupt, and a second would cut that short."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> None:
    job = pickle.load(sys.stdin.buffer)
    signal.signal(signal.SIGTERM, _interrupt)
    threading.Thread(target=_end_with_the_worker, daemon=True).start()
    if job.is_remote:  # its id and its place in the queue, for the worker's log
        logging.basicConfig()
        logging.getLogger("cerebras").setLevel(logging.INFO)
    try:
        outcome = job.carry_out()
    except (Exception, KeyboardInterrupt) as error:
        traceback.print_exc()
        outcome = {"error": lowering.explain(error)}
    (job.folder / "report.json").write_text(json.dumps(outcome), encoding="utf-8")
    if job.is_remote:
        # This frees the wafer. A plain exit would first wait 10 s or more for the SDK's threads.
        atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(0)
