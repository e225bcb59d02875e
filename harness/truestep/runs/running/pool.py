"""One target's warm workers: starting them, the devices that they hold, and retiring them."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from truestep import optimizers
from truestep.accelerators.known import NO_GPUS
from truestep.findings import imitated
from truestep.imports import top_package
from truestep.protocol.messages import WorkerSettings
from truestep.protocol.requests import Describe, Prepare
from truestep.runs.planning.leases import DevicePool, Lease
from truestep.runs.planning.scope import Scope
from truestep.runs.planning.selection import Selection
from truestep.runs.planning.settings import Settings
from truestep.runs.running.process import Worker
from truestep.runs.running.waits import Wait
from truestep.runs.running.workdir import Workdir
from truestep.spec import RunSpec
from truestep.target import Backend
from truestep.trainer import Site

_STARTUP_SECONDS = 600.0
_IDLE_SECONDS = 1.0
_LEASE_QUIET_SECONDS = 4
# A new worker costs seconds, so a busy one keeps its devices this long though others wait.
_TURN_SECONDS = 60.0
# Page faults cost a large replay more than its arithmetic, so freed memory is kept for use again
# until a request ends. A target's speed is left as it is.
FOR_THE_REFERENCE = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0"
    ":glibc.malloc.trim_threshold=17179869184",
    "OMP_WAIT_POLICY": "PASSIVE",
    **NO_GPUS,
}


class WorkerPool:
    def __init__(
        self,
        selection: Selection,
        settings: Settings,
        workdir: Workdir,
        cores: int,
        trainers: Iterable[str],
        give_up_leases: Callable[[], None],
    ) -> None:
        """`give_up_leases` frees the devices of every target in this process."""
        self.selection, self._settings, self._workdir = selection, settings, workdir
        self.backend: Backend | None = None
        self._cores, self._trainers, self._give_up_leases = cores, list(trainers), give_up_leases
        self._workers: dict[int, Worker] = {}
        self._spares: dict[int, Worker] = {}
        self._reference: Worker | None = None
        self._prepared: dict[Worker, set[str]] = {}
        self._lease: Lease | None = None
        self._in_use = threading.RLock()
        self._idle_since = time.monotonic()

    @contextlib.contextmanager
    def on_duty(self) -> Iterator[None]:
        """Keep the worker in use for a case.

        At other times it is idle, and may yield its devices.
        """
        with self._in_use:
            try:
                yield
            finally:
                self._idle_since = time.monotonic()
                if self._lease and self._idle_since - self._lease.since > _TURN_SECONDS:
                    self._yield_if_wanted()

    def worker(self, scope: Scope, spec: RunSpec) -> Worker:
        """The target's worker for this run, with its stack imported and its device found."""
        if running := self._running(scope, spec):
            return running
        ranks, pool = scope.processes(spec.replicas, spec.model_ranks), self.selection.pool
        if pool or self.selection.launcher or (self.backend and self.backend.hardware):
            self.retire_workers()  # they may hold the devices that this one needs
        if pool:
            self._give_up_leases()
            self._lease = self._wait_for(pool, self._devices(scope, spec))
            threading.Thread(target=self._watch, args=(self._lease,), daemon=True).start()
        worker = self._spares.pop(ranks, None) or self._start(
            "worker", self.selection.launcher, ranks, scope, self._lease
        )
        self._workers[ranks] = worker
        configs = self.selection.configs
        features = sorted({f for c in configs for f in (*c.from_stack, *c.from_plugin)})
        data = {config.name: config.data for config in configs}
        site = Site(self.selection.options, self.selection.python_given, data)
        pending = worker.send(Describe(self.selection.target.trainer, site, tuple(features)))
        self.backend = worker.receive(pending, self._startup_limit)[0]
        return worker

    def is_ready_for(self, scope: Scope, spec: RunSpec) -> bool:
        """Whether this run could begin at once, with nothing to start or to import."""
        worker = self._running(scope, spec) if scope.selection is self.selection else None
        return worker is not None and spec.workload in self._prepared[worker]

    def _running(self, scope: Scope, spec: RunSpec) -> Worker | None:
        worker = self._workers.get(scope.processes(spec.replicas, spec.model_ranks))
        fits = self._devices(scope, spec) == (len(self._lease.ids) if self._lease else 0)
        return worker if worker and worker.alive and fits else None

    def _devices(self, scope: Scope, spec: RunSpec) -> int:
        pool = self.selection.pool
        return min(scope.devices(spec.replicas, spec.model_ranks), len(pool.ids)) if pool else 0

    def _wait_for(self, pool: DevicePool, devices: int) -> Lease:
        wait, title = (
            Wait(self._workdir.tell, _LEASE_QUIET_SECONDS),
            f"the {self.selection.name} worker",
        )
        line = f"{title} is waiting to lease {devices} of the {len(pool.ids)} {pool.kind} devices"

        def waiting() -> None:
            if wait.is_due():
                holders = ", ".join(map(str, pool.holders()))
                wait.goes_on(
                    line, "another case or run holds them" + f" (process {holders})" * bool(holders)
                )

        lease = pool.lease(devices, waiting)
        wait.over(f"{title} got its devices")
        return lease

    def reference(self, scope: Scope) -> Worker:
        if self._reference is None or not self._reference.alive:
            python = self.selection.python
            is_here = os.path.isabs(python) and os.path.exists(python)
            launcher = () if is_here else self.selection.launcher
            self._reference = self._start("reference", launcher, 0, scope)
        return self._reference

    def prepare(self, worker: Worker, scope: Scope, spec: RunSpec, wait: bool) -> None:
        """Have a worker import a workload's libraries, which is start-up and no part of a case."""
        if spec.workload not in self._prepared[worker]:
            pending = worker.send(Prepare(scope.workloads[spec.workload]))
            if wait:
                worker.receive(pending, self._startup_limit)
            self._prepared[worker].add(spec.workload)

    def anticipate(self, scope: Scope, specs: Sequence[RunSpec], replaces: bool = False) -> None:
        """Let a later case's worker do its imports now, on a core that would be idle.

        `specs` are that case's and those after it. Not where the worker would take an allocation
        or a lease before its turn.
        """
        ranks, selection = scope.processes(specs[0].replicas, specs[0].model_ranks), self.selection
        is_warm = ranks in self._workers and not replaces
        if not (selection.launcher or selection.pool or is_warm or self._spares):
            spare = self._spares[ranks] = self._start("worker", (), ranks, scope)
            for spec in {spec.workload: spec for spec in specs}.values():
                spare.send(Prepare(scope.workloads[spec.workload]))

    def retire_workers(self) -> None:
        with self._in_use:
            while self._workers:
                _, worker = self._workers.popitem()
                worker.stop()
                del self._prepared[worker]
            if self._lease:
                self._lease.release()
                self._lease = None

    def retire(self) -> None:
        with self._in_use:
            self.retire_workers()
            for worker in self._prepared:  # the reference, and any spare
                worker.stop(force=True)
            self._prepared, self._spares, self._reference = {}, {}, None

    @property
    def _startup_limit(self) -> float:
        return max(_STARTUP_SECONDS, self._settings.timeout)

    def _start(
        self,
        role: str,
        launcher: tuple[str, ...],
        ranks: int,
        scope: Scope,
        lease: Lease | None = None,
    ) -> Worker:
        references = [*self._trainers, *(w.factory for w in list(scope.workloads.values()))]
        references += [optimizer.rule for optimizer in optimizers.added()]
        references += [imitation.model for imitation in imitated.added()]
        boot = self._workdir.stage(map(top_package, references))
        environment = dict(FOR_THE_REFERENCE if role == "reference" else self.selection.environment)
        if (pool := self.selection.pool) and lease:
            names = filter(None, ("TRUESTEP_DEVICES", pool.variable))
            environment.update(dict.fromkeys(names, ",".join(lease.ids)))
        settings = WorkerSettings(
            distributed=ranks > 0,
            ranks=max(1, ranks),
            nodes=min(self._settings.nodes, max(1, ranks)),
            threads=max(1, self._cores // max(1, ranks)),
            host=socket.gethostname() if launcher else "",
            environment=environment,
            optimizers=optimizers.added(),
            imitations=imitated.added(),
        )
        worker = Worker(
            f"the {self.selection.name} {role}",
            [*launcher, self.selection.python, str(boot)],
            self._workdir.new("workers"),
            settings,
            tell=self._workdir.tell,
            held=lease.descriptors if lease else (),
            at_launch=FOR_THE_REFERENCE if role == "reference" else None,
        )
        self._prepared[worker] = set()
        return worker

    def _watch(self, lease: Lease) -> None:
        """Yield the lease when the worker is idle and someone wants its devices.

        This needs a thread, since an xdist worker that waits for its next case runs none of our
        hooks.
        """
        while self._lease is lease:
            time.sleep(_IDLE_SECONDS / 4)
            if self._in_use.acquire(blocking=False):
                try:
                    if time.monotonic() - self._idle_since > _IDLE_SECONDS:
                        self._yield_if_wanted()
                finally:
                    self._in_use.release()

    def _yield_if_wanted(self) -> None:
        if self.selection.pool and self.selection.pool.is_wanted():
            self.retire_workers()
