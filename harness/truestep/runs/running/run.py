"""What one pytest process knows of a truestep run: its targets, scopes and known failures."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from truestep.results.storage.known import CaseIndex, KnownFailure, read_known_failures
from truestep.results.storage.secrets import Secrets
from truestep.runs.planning.own_models import Catalog
from truestep.runs.planning.registry import Registry
from truestep.runs.planning.scope import Scope
from truestep.runs.planning.selection import plain_cpu, select
from truestep.runs.planning.settings import Settings
from truestep.runs.running.cleanup import Tenancy, sweep
from truestep.runs.running.client import TargetClient
from truestep.runs.running.pool import WorkerPool
from truestep.runs.running.survey import Surveyor
from truestep.runs.running.workdir import Workdir, new_run_folder
from truestep.worker.host import limits


class Run:
    def __init__(self, settings: Settings, xdist: Mapping[str, str]) -> None:
        """`xdist` is what an xdist worker was told; it is empty in any other process."""
        self.settings, self._xdist = settings, xdist
        self.registry = Registry(settings.plugins)
        self.selections = select(self.registry, settings)
        self.secrets = Secrets().learn(*(given.text for given in settings.launchers))
        self.secrets.learn([given.text for given in settings.target_options])
        for selection in self.selections:
            self.secrets.learn([f"{key}={value}" for key, value in selection.options.items()])
        self.workloads = workloads = Catalog(
            self.registry.workloads, settings.folder, lambda model: self._surveyor.surveyed(model)
        )
        names = (workloads.name_for(given.text, given.folder) for given in settings.workloads)
        self.chosen = chosen = tuple(dict.fromkeys(names))
        run, models = (settings.level, settings.seed), (workloads, chosen)
        folders, soak = (settings.save_to, settings.resume_from), settings.soak
        self.scopes = [
            Scope(selection, config, *run, selection.ranks[config.name], *models, *folders, soak)
            for selection in self.selections
            for config in selection.configs
        ]
        cpu = plain_cpu(self.registry)
        self.cpu = Scope(cpu, cpu.configs[0], *run, settings.ranks, *models) if cpu else None
        for scope in self.scopes:
            scope.check_batch_options()
        self.users_known = [
            e for path in settings.known_failures for e in read_known_failures(path)
        ]
        self.known = [*self.users_known, *self.registry.read_known_failures()]
        self._known_index = CaseIndex(self.known)
        self.clients: dict[str, TargetClient] = {}
        self._workdir: Workdir | None = None
        self._tenancy: Tenancy | None = None
        self.remarks: list[str] = []
        """Lines for the header and the summary."""

    def open_workdir(self) -> None:
        if self._workdir is not None:
            return
        given = self._xdist.get("truestep_run")
        is_mounted = any(c.mounts_workdir for s in self.selections for c in s.configs)
        run = Path(given) if given else new_run_folder(self.settings.workdir, is_mounted)
        if not given:
            self._tenancy = Tenancy(run)
            sweep(run.parent)
        # The process id keeps a replaced xdist worker out of its predecessor's files.
        self._workdir = Workdir(run, f"{self._xdist.get('workerid', 'main')}.{os.getpid()}")

    @property
    def workdir(self) -> Workdir:
        self.open_workdir()
        assert self._workdir is not None
        return self._workdir

    @property
    def _surveyor(self) -> Surveyor:
        return Surveyor(self.scopes, self.workdir, self.client)

    def look_models_over(self, workers: int) -> None:
        """Add remarks on the models that the user chose, for a run with so many xdist workers."""
        for name in self.chosen:
            info = self.workloads[name]
            title = info.summary if name in self.workloads.own else name
            self.remarks += self._surveyor.remarks(info, title, workers)

    def close_workdir(self) -> None:
        if self._tenancy:
            self._tenancy.end()

    def client(self, scope: Scope) -> TargetClient:
        name = scope.selection.name
        if name not in self.clients:
            share = max(1, limits.cores() // int(self._xdist.get("workercount", 1)))
            trainers = [s.selection.target.trainer for s in (scope, self.cpu) if s]
            workers = WorkerPool(
                scope.selection, self.settings, self.workdir, share, trainers, self._give_up_leases
            )
            self.clients[name] = TargetClient(workers, self.settings, self.workdir)
        return self.clients[name]

    def _give_up_leases(self) -> None:
        for client in self.clients.values():
            if client.workers.selection.pool:
                client.workers.retire_workers()

    def known_for(self, scope: Scope, case: str) -> list[KnownFailure]:
        backend = self.client(scope).backend
        return [
            entry
            for entry in self._known_index.covering(case)
            if entry.is_for(scope.selection.name, scope.config.name)
            and entry.holds_for(backend.versions if backend else {})
            and entry.fits(backend.name if backend else "", scope.selection.options)
        ]

    def retire(self) -> None:
        for client in self.clients.values():
            client.retire()
