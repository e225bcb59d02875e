"""Requests to one target's workers."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Generic

from truestep.errors import SetupError, Unsupported, WorkerError
from truestep.protocol.chance import Draw
from truestep.protocol.feed import mean_loss
from truestep.protocol.messages import Job, JobRequest, ReplyT, Request, TrainerWrapper
from truestep.protocol.requests import Plan, Record, Resume
from truestep.runs.planning.scope import Case, Scope
from truestep.runs.planning.settings import Settings
from truestep.runs.running.pool import WorkerPool
from truestep.runs.running.process import Pending, Worker
from truestep.runs.running.space import DiskFull
from truestep.runs.running.traces import Key, Origin, TraceCache
from truestep.runs.running.workdir import Workdir
from truestep.spec import RunSpec
from truestep.target import Backend
from truestep.trace import Trace, TraceFile


@dataclasses.dataclass
class Allowance:
    """What has gone into running one configuration's failures again, beside its first runs."""

    first_seconds: float = 0.0
    seconds: float = 0.0
    repeated: int = 0
    """How many failures came again."""
    is_erratic: bool = False
    """Whether one did not."""

    @property
    def is_spent(self) -> bool:
        """Repeats get a minute, and half as long as the first runs took, builds included."""
        return self.seconds > 60 + self.first_seconds / 2


@dataclasses.dataclass(frozen=True)
class _Sent(Generic[ReplyT]):
    worker: Worker
    pending: Pending[ReplyT]
    scratch: Path


@dataclasses.dataclass(frozen=True)
class _Recording:
    """A run that the target has been asked for."""

    key: Key
    origin: Origin
    folder: Path
    sent: _Sent[TraceFile]


class TargetClient:
    def __init__(self, workers: WorkerPool, settings: Settings, workdir: Workdir) -> None:
        self.workers, self.settings, self.workdir = workers, settings, workdir
        self.problem: Exception | None = None
        """Why the target cannot start, if it cannot."""
        self.stopped: dict[str, Exception] = {}
        """The error of each configuration that found the device and could take no step."""
        self.traces = TraceCache()
        self._allowances: dict[tuple[str, TrainerWrapper | None], Allowance] = {}
        self._has_stepped = False
        self.coming: Callable[[], Iterable[Origin]] = tuple
        """Gives the runs that later cases will ask for, the most urgent first."""
        self._early: _Recording | None = None
        self._refused: set[Key] = set()

    @property
    def backend(self) -> Backend | None:
        return self.workers.backend

    def preflight(self, case: Case) -> None:
        """Import the stack, find the device, and take one step through the work folder."""
        scope = case.scope
        if self._has_stepped or self.problem or scope.config.name in self.stopped:
            return
        self._has_stepped = True
        # Where a graph takes minutes to build, use one that a case needs anyway.
        spec = case.specs[0] if scope.compiles else scope.shape(RunSpec(workload="gpt"))
        is_its_own = False
        try:
            with self.workdir.watching_space():
                self._prepare_reference(scope, case.specs[0])  # so that both import at once
                self.workers.worker(scope, spec)
            assert self.backend is not None
            if self.settings.require_hardware and not self.backend.hardware:
                raise SetupError(
                    f"--require-hardware was given, but this is {self.backend.description}"
                )
            if scope.can_run(spec):
                is_its_own = len(scope.selection.configs) > 1
                # Most cases are observed, which takes another graph where gradients are shown.
                observe = scope.compiles and scope.config.has("gradients")
                plan = Plan(spec.device_iterations, observe=observe and spec.device_iterations == 1)
                with self.workdir.watching_space():
                    self.record(scope, spec, plan)
        except Unsupported:
            pass  # each case that it concerns will say so
        except (SetupError, WorkerError) as problem:
            if is_its_own and not isinstance(problem, DiskFull):
                self.stopped[scope.config.name], self._has_stepped = problem, False
                self.workers.retire_workers()
            else:
                self.problem = problem
                self.retire()

    def _prepare_reference(self, scope: Scope, spec: RunSpec) -> Worker:
        reference = self.workers.reference(scope)
        self.workers.prepare(reference, scope, spec, wait=False)
        return reference

    def _worker(self, scope: Scope, spec: RunSpec) -> Worker:
        reference = self._prepare_reference(scope, spec)
        if scope.selection is not self.workers.selection:
            return reference  # plain PyTorch for a handover, with the target's own model code
        if why := scope.lacks_devices(spec.replicas, spec.model_ranks):
            raise Unsupported(why)
        worker = self.workers.worker(scope, spec)
        self.workers.prepare(worker, scope, spec, wait=True)
        return worker

    def ask_target(
        self,
        scope: Scope,
        spec: RunSpec,
        request: JobRequest[ReplyT],
        wrapper: TrainerWrapper | None = None,
    ) -> list[ReplyT]:
        """Send a request to the target's worker, and return each rank's reply."""
        self._end_early_run()
        return self._receive(self._send(scope, spec, request, wrapper))

    def _send(
        self,
        scope: Scope,
        spec: RunSpec,
        request: JobRequest[ReplyT],
        wrapper: TrainerWrapper | None,
    ) -> _Sent[ReplyT]:
        worker = self._worker(scope, spec)
        job = Job(
            trainer=scope.selection.target.trainer,
            config=scope.config.name,
            spec=spec,
            workload=scope.workloads[spec.workload],
            cache=self.workdir.cache(scope.selection.name),
            scratch=self.workdir.made("scratch"),
            features=(*scope.config.from_stack, *scope.config.from_plugin),
            options=scope.selection.options,
            data=scope.config.data,
            wrapper=wrapper,
        )
        return _Sent(worker, worker.send(request, job), job.scratch)

    def _receive(self, sent: _Sent[ReplyT]) -> list[ReplyT]:
        limits = self.settings.timeout, self.settings.compile_timeout
        try:
            with self.workdir.watching_space():  # before the scratch files make room
                return sent.worker.receive(sent.pending, *limits)
        finally:
            shutil.rmtree(sent.scratch, ignore_errors=True)

    def ask_reference(self, scope: Scope, request: Request[ReplyT]) -> ReplyT:
        # The target's limit is not the CPU's: a replay in float64 may take much longer.
        limit = max(3600.0, 10 * self.settings.timeout)
        with self.workdir.watching_space():
            reference = self.workers.reference(scope)
            return reference.receive(reference.send(request), limit, meanwhile=self._run_ahead)[0]

    def record(
        self,
        scope: Scope,
        spec: RunSpec,
        plan: Plan,
        wrapper: TrainerWrapper | None = None,
        turn: int = 0,
    ) -> Trace:
        """Run `plan`, or give the trace that an earlier case made of it."""
        origin = Origin(scope, spec, plan, wrapper)
        if (key := origin.key(turn)) not in self.traces:
            self._end_early_run()
        if trace := self.traces.find(key):
            return trace
        if plan.new_process:
            self.workers.retire_workers()
        return self._end_run(self._begin_run(origin, turn))

    def _begin_run(self, origin: Origin, turn: int = 0) -> _Recording:
        scope, spec, plan, wrapper = origin
        key, folder = origin.key(turn), self.workdir.made("traces")
        request = Draw(plan, folder) if plan.draws else Record(plan, folder)
        with self._unless_it_fails(key, folder):
            return _Recording(key, origin, folder, self._send(scope, spec, request, wrapper))

    def _end_run(self, run: _Recording) -> Trace:
        scope, _, plan, wrapper = run.origin
        with self._unless_it_fails(run.key, run.folder):
            record = merged(self._receive(run.sent))
        if plan.resume and not plan.weights_only:
            record = dataclasses.replace(record, resumed_from=plan.resume.trace)
        if run.key.turn:
            self.allowance(scope, wrapper).seconds += record.seconds["total"]
        else:
            self.allowance(scope, wrapper).first_seconds += record.seconds["total"]
        self.traces.origins[run.folder.name] = run.origin
        return self.store(run.key, record, run.folder)

    @contextlib.contextmanager
    def _unless_it_fails(self, key: Key, folder: Path) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            shutil.rmtree(folder, ignore_errors=True)
            if isinstance(error, WorkerError):
                self.traces.add_error(key, error)
            raise

    def _run_ahead(self) -> None:
        """While the reference judges, keep the target busy with what later cases will ask for."""
        if self._early and self._early.sent.worker.has_answered(self._early.sent.pending):
            self._end_early_run()
        for origin in () if self._early else self.coming():
            scope, spec, plan, _ = origin
            is_ready = self.workers.is_ready_for(scope, spec) and not plan.new_process
            if is_ready and origin.key() not in self._refused:
                self._early = self._begin_run(origin)
                return

    def _end_early_run(self) -> None:
        """Whatever goes wrong in it is left for the case that asks for that run."""
        run, self._early = self._early, None
        if run and run.sent.worker.alive:
            try:
                self._end_run(run)
            except (WorkerError, SetupError, Unsupported):
                self._refused.add(run.key)
        elif run:
            shutil.rmtree(run.folder, ignore_errors=True)

    def allowance(self, scope: Scope, wrapper: TrainerWrapper | None) -> Allowance:
        return self._allowances.setdefault((scope.name, wrapper), Allowance())

    def record_again(self, name: str, turn: int) -> Trace:
        """Run the trace in the folder `name` again, and first the runs that it resumes."""
        scope, spec, plan, wrapper = self.traces.origins[name]
        if (resume := plan.resume) and (earlier := resume.trace or "") in self.traces.origins:
            paths = [saved.path for saved in self.traces.named(earlier).checkpoints]
            if resume.path in paths:
                saved = self.record_again(earlier, turn).checkpoints[paths.index(resume.path)]
                plan = dataclasses.replace(plan, resume=Resume.of(saved))
        return self.record(scope, spec, plan, wrapper, turn)

    def store(self, key: Key, record: TraceFile, folder: Path) -> Trace:
        record.write(folder)
        self.traces.add(key, trace := record.trace(folder))
        return trace

    def retire(self) -> None:
        self.workers.retire()
        self._end_early_run()
        self.traces.clear()


def merged(parts: Sequence[TraceFile]) -> TraceFile:
    """Rank 0's record, with the losses averaged over the ranks."""
    steps = (
        dataclasses.replace(same[0], loss=mean_loss([step.loss for step in same]))
        for same in zip(*(part.steps for part in parts))
    )
    evaluations = (
        dataclasses.replace(same[0], loss=sum(entry.loss for entry in same) / len(same))
        for same in zip(*(part.evaluations for part in parts))
    )
    checkpoints = (
        dataclasses.replace(same[0], other_paths=tuple(other.path for other in same[1:]))
        if len({entry.path for entry in same}) > 1
        else same[0]
        for same in zip(*(part.checkpoints for part in parts))
    )
    names = dict.fromkeys(name for part in parts for name in part.activity)
    activity = {name: max(part.activity.get(name, 0) for part in parts) for name in names}
    return dataclasses.replace(
        parts[0],
        steps=tuple(steps),
        checkpoints=tuple(checkpoints),
        evaluations=tuple(evaluations),
        activity=activity,
        format=max(part.format for part in parts),
    )
