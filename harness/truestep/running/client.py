"""Requests to one target's workers, and the traces that its cases share."""

from __future__ import annotations

import dataclasses
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from truestep.errors import SetupError, Unsupported, WorkerError
from truestep.planning.scope import Case, Scope
from truestep.planning.settings import Settings
from truestep.running.pool import WorkerPool
from truestep.running.process import Worker
from truestep.running.workdir import Workdir
from truestep.spec import RunSpec
from truestep.target import Backend
from truestep.trace import Trace

_CACHED_TRACE_BYTES = 1 << 30


class TargetClient:
    def __init__(self, workers: WorkerPool, settings: Settings, workdir: Workdir) -> None:
        self.workers, self.settings, self.workdir = workers, settings, workdir
        self.problem: Exception | None = None
        """Why the preflight failed, if it did."""
        self._traces: dict[str, tuple[Trace, int]] = {}
        self._errors: dict[str, WorkerError] = {}
        self._preflight_done = False
        self.planted: str | None = None
        """The fault that `truestep selftest` has the target's worker plant."""

    @property
    def backend(self) -> Backend | None:
        return self.workers.backend

    def preflight(self, case: Case) -> None:
        """Import the stack, find the device, and take one step through the work folder."""
        if self._preflight_done:
            return
        self._preflight_done = True
        scope = case.scope
        # Where a graph takes minutes to build, use one that a case needs anyway.
        spec = case.specs[0] if scope.compiles else scope.shape(RunSpec(workload="gpt"))
        try:
            self.workers.worker(scope, spec)
            assert self.backend is not None
            if self.settings.require_hardware and not self.backend.hardware:
                raise SetupError(
                    f"--require-hardware was given, but this is {self.backend.description}"
                )
            if scope.can_run(spec):
                self.record(scope, spec, new_plan(spec.device_iterations, observe=False))
        except Unsupported:
            pass  # each case that it concerns will say so
        except (SetupError, WorkerError) as problem:
            self.problem = problem
            self.retire()

    def _worker(self, scope: Scope, spec: RunSpec) -> Worker:
        reference = self.workers.reference(scope)
        self.workers.prepare(reference, scope, spec, wait=False)
        if scope.selection is not self.workers.selection:
            return reference  # plain PyTorch for a handover, with the target's own model code
        pool, needed = scope.selection.pool, scope.devices(spec.replicas)
        if pool and needed > len(pool.ids):
            cure = "; lower --target-ranks" if needed > scope.config.devices else ""
            raise Unsupported(f"it needs {needed} devices, and there are {len(pool.ids)}{cure}")
        worker = self.workers.worker(scope, spec)
        self.workers.prepare(worker, scope, spec, wait=True)
        return worker

    def call(
        self,
        scope: Scope,
        spec: RunSpec,
        function: str,
        start_from: str | None = None,
        /,
        **arguments: Any,
    ) -> list[Any]:
        """Call `function(rank, job, **arguments)` on every rank of the target's worker."""
        worker = self._worker(scope, spec)
        scratch = self.workdir.new("scratch")
        scratch.mkdir(parents=True)
        job = {
            "scratch": str(scratch),
            "trainer": scope.selection.target.trainer,
            "config": scope.config.name,
            "features": [*scope.config.from_stack, *scope.config.from_plugin],
            "options": scope.selection.options,
            "data": scope.config.data,
            "spec": spec.to_json(),
            "workload": dataclasses.asdict(scope.workloads[spec.workload]),
            "start_from": start_from,
            "planted": self.planted if scope.selection is self.workers.selection else None,
            "cache": str(self.workdir.cache(scope.selection.name)),
        }
        request = worker.send(function, job=job, **arguments)
        try:
            return worker.receive(request, self.settings.timeout, self.settings.compile_timeout)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def judge(self, scope: Scope, **arguments: Any) -> Any:
        return self.ask_reference(scope, "truestep.reference.checks:judge", **arguments)

    def ask_reference(self, scope: Scope, function: str, **arguments: Any) -> Any:
        reference = self.workers.reference(scope)
        request = reference.send(function, **arguments)
        # The target's limit is not the CPU's: a replay in float64 may take much longer.
        return reference.receive(request, max(3600.0, 10 * self.settings.timeout))[0]

    def record(self, scope: Scope, spec: RunSpec, plan: Mapping[str, Any]) -> Trace:
        """Run `plan`, or give the trace that an earlier case made of it."""
        key = json.dumps([self.planted, scope.name, spec.to_json(), plan])
        if key in self._traces:
            self._traces[key] = self._traces.pop(key)
            return self._traces[key][0]
        if key in self._errors:  # running it again would cost another worker
            raise self._errors[key]
        if plan["new_process"]:
            self.workers.retire_workers()
        folder = self.workdir.new("traces")
        folder.mkdir(parents=True)
        arguments = {**plan, "folder": str(folder)}
        try:
            parts = self.call(
                scope, spec, "truestep.worker.record:record", plan["start_from"], plan=arguments
            )
            trace = self._written(folder, parts, plan)
        except BaseException as error:
            shutil.rmtree(folder, ignore_errors=True)
            if isinstance(error, WorkerError):
                self._errors[key] = error
            raise
        size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        self._traces[key] = trace, size
        return trace

    def _written(self, folder: Path, parts: list[Any], plan: Mapping[str, Any]) -> Trace:
        resumed = plan["resume"]["trace"] if plan["resume"] and not plan["weights_only"] else None
        try:
            merged = {**_merge(parts), "resumed_from": resumed}
            (folder / "trace.json").write_text(json.dumps(merged), encoding="utf-8")
            return Trace.read(folder)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            self.workers.retire_workers()
            who = f"the {self.workers.selection.name} worker"
            raise WorkerError(f"{who} returned garbage in place of a trace ({error!r})") from None

    def trim(self, keep_bytes: int = _CACHED_TRACE_BYTES) -> None:
        """Delete the traces used longest ago."""
        while sum(size for _, size in self._traces.values()) > keep_bytes:
            trace, _ = self._traces.pop(next(iter(self._traces)))
            shutil.rmtree(trace.folder, ignore_errors=True)

    def forget_planted(self) -> None:
        for key in [key for key in self._traces if json.loads(key)[0]]:
            shutil.rmtree(self._traces.pop(key)[0].folder, ignore_errors=True)
        self.planted = None

    def retire(self) -> None:
        self.workers.retire()
        self.trim(0)
        self._errors.clear()


def new_plan(steps: int, **changes: Any) -> dict[str, Any]:
    """What `truestep.worker.record` is to do. Saves and evaluations count the run's own steps."""
    return {
        "steps": steps,
        "observe": True,
        "save": [],
        "listing": False,
        "evaluate": [],
        "export": False,
        "resume": None,
        "weights_only": False,
        "steps_before": 0,
        "start_from": None,
        "new_process": False,
        **changes,
    }


def _merge(parts: list[dict[str, Any]]) -> dict[str, Any]:
    """Rank 0's record, with the losses averaged over the ranks."""
    merged = parts[0]
    for kind in ("steps", "evaluations"):
        for entries in zip(*(part[kind] for part in parts)):
            losses = [entry["loss"] for entry in entries if entry["loss"] is not None]
            entries[0]["loss"] = sum(losses) / len(losses) if losses else None
    for name in {name for part in parts for name in part["activity"]}:
        merged["activity"][name] = max(part["activity"].get(name, 0) for part in parts)
    return merged
