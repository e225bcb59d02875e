"""One target's warm workers, and the traces that its cases share."""

from __future__ import annotations

import dataclasses
import json
import os
import shutil
from collections.abc import Mapping
from typing import Any

from truestep.errors import SetupError, Unsupported, WorkerError
from truestep.host.options import Settings
from truestep.host.process import Worker
from truestep.host.scope import Case, Scope
from truestep.host.selection import Selection
from truestep.host.workdir import Workdir
from truestep.imports import top_package
from truestep.spec import RunSpec
from truestep.target import Backend, Config
from truestep.trace import Trace

_STARTUP_SECONDS = 600.0
_CACHED_TRACE_BYTES = 1 << 30


def topology(config: Config, spec: RunSpec, ranks: int) -> int:
    """How many ranks torchrun starts for a run; 0 for one plain process."""
    if not config.distributed:
        return 0
    return spec.replicas if config.replicated else ranks


class Station:
    def __init__(
        self, selection: Selection, settings: Settings, workdir: Workdir, cores: int
    ) -> None:
        self.selection, self.settings, self.workdir = selection, settings, workdir
        self.backend: Backend | None = None
        self.problem: Exception | None = None
        """Why the preflight failed, if it did."""
        self._cores = cores
        self._workers: dict[int, Worker] = {}
        self._spares: dict[int, Worker] = {}
        self._reference: Worker | None = None
        self._prepared: dict[Worker, set[str]] = {}
        self._traces: dict[str, tuple[Trace, int]] = {}
        self._errors: dict[str, WorkerError] = {}
        self._preflight_done = False

    def preflight(self, case: Case) -> None:
        """Import the stack, find the device, and take one step through the work folder."""
        if self._preflight_done:
            return
        self._preflight_done = True
        scope = case.scope
        # Where a graph takes minutes to build, use one that a case needs anyway.
        spec = case.specs[0] if scope.compiles else scope.shape(RunSpec(workload="gpt"))
        try:
            self._worker(scope, spec)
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

    def _start(self, role: str, launcher: tuple[str, ...], ranks: int, scope: Scope) -> Worker:
        references = [self.selection.target.trainer, *(w.factory for w in scope.workloads.values())]
        boot = self.workdir.stage(map(top_package, references))
        settings = {
            "distributed": ranks > 0,
            "ranks": max(1, ranks),
            "nodes": min(self.settings.nodes, max(1, ranks)),
            "environment": {},
            "threads": max(1, self._cores // max(1, ranks)),
        }
        command = [*launcher, self.selection.python, str(boot)]
        title = f"the {self.selection.name} {role}"
        worker = Worker(title, command, self.workdir.new("workers"), settings)
        self._prepared[worker] = set()
        return worker

    def _worker(self, scope: Scope, spec: RunSpec) -> Worker:
        ranks = topology(scope.config, spec, scope.ranks)
        if ranks in self._workers and self._workers[ranks].alive:
            return self._workers[ranks]
        if self.selection.launcher or (self.backend and self.backend.hardware):
            self.retire_workers()  # they may hold the devices that this one needs
        worker = self._spares.pop(ranks, None) or self._start(
            "worker", self.selection.launcher, ranks, scope
        )
        self._workers[ranks] = worker
        configs = self.selection.configs
        request = worker.send(
            "truestep.worker.session:describe",
            trainer=self.selection.target.trainer,
            site={"options": self.selection.options, "python_given": self.selection.python_given},
            features=sorted({f for c in configs for f in (*c.from_stack, *c.from_plugin)}),
        )
        self.backend = Backend(**worker.receive(request, self._startup_limit)[0])
        return worker

    def anticipate(self, case: Case) -> None:
        """Let a later case's worker do its imports now, on a core that would be idle.

        It takes no device before its turn. Behind a launcher it would take an allocation.
        """
        scope, spec = case.scope, case.specs[0]
        ranks = topology(scope.config, spec, scope.ranks)
        if not (self.selection.launcher or ranks in self._workers or self._spares or self.problem):
            spare = self._spares[ranks] = self._start("worker", (), ranks, scope)
            self._prepare(spare, scope, spec)

    @property
    def _startup_limit(self) -> float:
        return max(_STARTUP_SECONDS, self.settings.timeout)

    def _reference_worker(self, scope: Scope) -> Worker:
        if self._reference is None or not self._reference.alive:
            python = self.selection.python
            is_here = os.path.isabs(python) and os.path.exists(python)
            launcher = () if is_here else self.selection.launcher
            self._reference = self._start("reference", launcher, 0, scope)
        return self._reference

    def _prepare(self, worker: Worker, scope: Scope, spec: RunSpec) -> int | None:
        """Have a worker import a workload's libraries, which is start-up and no part of a case."""
        if spec.workload in self._prepared[worker]:
            return None
        workload = dataclasses.asdict(scope.workloads[spec.workload])
        return worker.send("truestep.worker.session:prepare", workload=workload)

    def call(self, scope: Scope, spec: RunSpec, function: str, **arguments: Any) -> list[Any]:
        """Call `function(rank, job, **arguments)` on every rank of the target's worker."""
        reference = self._reference_worker(scope)
        if self._prepare(reference, scope, spec) is not None:
            self._prepared[reference].add(spec.workload)
        worker = self._worker(scope, spec)
        if (request := self._prepare(worker, scope, spec)) is not None:
            worker.receive(request, self._startup_limit)
            self._prepared[worker].add(spec.workload)
        scratch = self.workdir.new("scratch")
        scratch.mkdir(parents=True)
        job = {
            "scratch": str(scratch),
            "trainer": self.selection.target.trainer,
            "config": scope.config.name,
            "features": [*scope.config.from_stack, *scope.config.from_plugin],
            "options": self.selection.options,
            "data": scope.config.data,
            "spec": spec.to_json(),
            "workload": dataclasses.asdict(scope.workloads[spec.workload]),
            "cache": str(self.workdir.cache(self.selection.name)),
        }
        request = worker.send(function, job=job, **arguments)
        try:
            return worker.receive(request, self.settings.timeout, self.settings.compile_timeout)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def judge(self, scope: Scope, **arguments: Any) -> Any:
        reference = self._reference_worker(scope)
        request = reference.send("truestep.reference.checks:judge", **arguments)
        # The target's limit is not the CPU's: a replay in float64 may take much longer.
        return reference.receive(request, max(3600.0, 10 * self.settings.timeout))[0]

    def record(self, scope: Scope, spec: RunSpec, plan: Mapping[str, Any]) -> Trace:
        """Run `plan`, or give the trace that an earlier case made of it."""
        key = json.dumps([scope.config.name, spec.to_json(), plan])
        if key in self._traces:
            self._traces[key] = self._traces.pop(key)
            return self._traces[key][0]
        if key in self._errors:  # running it again would cost another worker
            raise self._errors[key]
        if plan["new_process"]:
            self.retire_workers()
        folder = self.workdir.new("traces")
        folder.mkdir(parents=True)
        arguments = {**plan, "folder": str(folder)}
        try:
            parts = self.call(scope, spec, "truestep.worker.record:record", plan=arguments)
        except BaseException as error:
            shutil.rmtree(folder, ignore_errors=True)
            if isinstance(error, WorkerError):
                self._errors[key] = error
            raise
        continues = plan["resume"] and not plan["weights_only"]
        merged = {**_merge(parts), "resumed_from": plan["resume"]["trace"] if continues else None}
        (folder / "trace.json").write_text(json.dumps(merged), encoding="utf-8")
        size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        self._traces[key] = Trace.read(folder), size
        return self._traces[key][0]

    def trim(self, keep_bytes: int = _CACHED_TRACE_BYTES) -> None:
        """Delete the traces used longest ago."""
        while sum(size for _, size in self._traces.values()) > keep_bytes:
            trace, _ = self._traces.pop(next(iter(self._traces)))
            shutil.rmtree(trace.folder, ignore_errors=True)

    def retire_workers(self) -> None:
        while self._workers:
            _, worker = self._workers.popitem()
            worker.stop()
            del self._prepared[worker]

    def retire(self) -> None:
        self.retire_workers()
        for worker in self._prepared:  # the reference, and any spare
            worker.stop(force=True)
        self._prepared, self._spares, self._reference = {}, {}, None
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
