"""The `device` fixture: one configuration of a target, as one case sees it."""

from __future__ import annotations

import dataclasses
import functools
import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from truestep.errors import SetupError, Unsupported, WorkerError
from truestep.findings import Finding, Verdict
from truestep.findings.causes import cause
from truestep.protocol import requests
from truestep.protocol.messages import JobRequest, ReplyT, TrainerWrapper
from truestep.results.storage import kept
from truestep.results.storage.bundle import OUTPUTS_FILE
from truestep.results.storage.files import copy_into
from truestep.results.storage.known import KnownFailure
from truestep.results.storage.records import Speed
from truestep.runs.judging import kernels
from truestep.runs.judging.judge import Judge, Mismatch, comparison
from truestep.runs.judging.messages import place
from truestep.runs.judging.paths import judge_paths
from truestep.runs.judging.repeats import Repeater
from truestep.runs.planning.own_models import as_stored
from truestep.runs.planning.scope import Scope
from truestep.runs.running.client import TargetClient
from truestep.runs.running.traces import Key
from truestep.spec import RunSpec
from truestep.target import WorkloadInfo
from truestep.trace import Checkpoint, Trace, TraceFile

_PROVEN_BY_ACTIVITY = {"recompute": "not_recomputed", "serialization": "not_split"}
_CENTRAL = ("gradients", "updates")
_UNOBSERVED = (requests.TimeSteps, requests.Profile, requests.Convert, requests.ReadMemory)


class _Options(dict[str, str]):
    """Options that remember which a check has read, so that an unread one can be reported."""

    def __init__(self, options: Mapping[str, str], used: set[str]) -> None:
        super().__init__(options)
        self._used = used

    def __getitem__(self, key: str) -> str:
        self._used.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._used.add(key)
        return super().get(key, default)


class Device:
    def __init__(
        self,
        station: TargetClient,
        scope: Scope,
        known: Sequence[KnownFailure],
        cpu: Scope | None,
        wrapper: TrainerWrapper | None = None,
        judge: Judge | None = None,
    ) -> None:
        self._client, self._scope, self._cpu, self.wrapper = station, scope, cpu, wrapper
        self.config, self.level, self.soak = scope.config, scope.level, scope.soak
        self.name, self.workdir, self.shows_calls = scope.name, station.workdir, scope.shows_calls
        self.compiles_slowly = scope.compiles
        self.used: set[str] = set()
        self.options: Mapping[str, str] = _Options(scope.selection.options, self.used)
        self.central: dict[tuple[str, str], bool] = {}
        """Whether the CPU judged a central check, for each workload and check that was tried."""
        assert station.backend is not None
        self.backend = station.backend
        where = place(self.name, self.backend)
        ask = functools.partial(station.ask_reference, scope)
        repeater = Repeater(station, station.allowance(scope, wrapper))
        self.referee = judge or Judge(ask, where, known, repeater)
        self.verdict, self.known_hit = self.referee.verdict, self.referee.known_hit
        self.traces: dict[Path, Trace] = {}
        self._plans: dict[Path, requests.Plan] = {}
        self.graphs: set[tuple[RunSpec, str]] = set()
        self.notes: list[str] = []
        """Lines for the summary and the results."""
        self.damage: dict[str, dict[str, str]] = {}
        """What the target does and what it promises, for each trial of a damaged checkpoint."""
        self.keeps_curves = False
        """Whether the results get the verdict's curves even if the case passes."""
        self.throughput: Speed | None = None
        self.known_for: Callable[[str], Sequence[KnownFailure]] = lambda case: ()
        """Gives the known failures of another case of this configuration, by its id."""

    @property
    def cpu(self) -> Device:
        """Plain PyTorch in the reference's process. What it finds counts for this case."""
        if self._cpu is None:
            raise Unsupported("the cpu target is not installed")
        cpu = Device(self._client, self._cpu, (), self._cpu, judge=self.referee)
        cpu.traces, cpu.notes = self.traces, self.notes
        return cpu

    def give_workload(self, name: str, **arguments: Any) -> None:
        """For the rest of this case, build the workload `name` with these arguments."""
        workloads = self._scope.workloads
        info = dataclasses.replace(workloads[name], arguments=json.dumps(arguments))
        self._scope = dataclasses.replace(self._scope, workloads={**workloads, name: info})

    def add_workload(self, info: WorkloadInfo) -> None:
        """For the rest of this case, know a workload that only this check trains."""
        workloads = {**self._scope.workloads, info.name: info}
        self._scope = dataclasses.replace(self._scope, workloads=workloads)

    def train(
        self,
        spec: RunSpec,
        steps: int,
        *,
        save: bool | Sequence[int] = False,
        resume: Checkpoint | None = None,
        weights_only: bool = False,
        start_from: Trace | None = None,
        steps_before_load: int = 0,
        observe: bool = True,
        evaluate: Sequence[int] = (),
        export: bool = False,
        new_process: bool = False,
    ) -> Trace:
        """Train a new model on the target. Cases that ask for the same run share its trace.

        `save` and `evaluate` list after how many of this run's steps to do so; `save=True` is
        after the last. With `observe=False` no tensor is read between steps. `start_from` is
        a run of any device, whose last checkpoint gives the starting weights.
        """
        plan = requests.Plan(
            steps,
            observe=observe,
            save=((steps,) if save else ()) if isinstance(save, bool) else tuple(save),
            listing=self.config.has("checkpoint_listing"),
            evaluate=tuple(evaluate),
            export=export,
            resume=requests.Resume.of(resume) if resume else None,
            weights_only=weights_only,
            steps_before=steps_before_load,
            start_from=device_of(start_from).plain_checkpoint(start_from) if start_from else None,
            new_process=new_process,
        )
        return self.record(spec, plan)

    def record(self, spec: RunSpec, plan: requests.Plan) -> Trace:
        wanted = {"evaluation": plan.evaluate, "export": plan.export}
        self._require(spec, [name for name, is_wanted in wanted.items() if is_wanted], plan.observe)
        trace = self.hold(self._client.record(self._scope, spec, plan, self.wrapper))
        self._plans[trace.folder] = plan
        if plan.evaluate:
            self.graphs.add((spec.graph(), "evaluation"))
        if plan.steps:
            self._require_activity(trace)
        if any(saved.other_paths for saved in trace.checkpoints):
            self.report("", trace, judge_paths(trace))
            self.notes.append(f"on {self.name} each rank saves to a path of its own")
        return trace

    def _taped(self, trace: Trace) -> Trace:
        """The run of `trace` with its tapes, where a rebuilt model may not be able to follow it."""
        workload, plan = trace.workload, self._plans.get(trace.folder)
        is_needed = workload.obstacle or trace.spec.dropout or "routing" in workload.traits
        if not is_needed or plan is None or trace.compiled or not self._scope.shows_calls:
            return trace
        try:
            taped = self.record(trace.spec, dataclasses.replace(plan, tape=True, new_process=False))
        except WorkerError as error:
            raise _under_a_recorder(error, "its step cannot be taped") from None
        return taped.only([step.number for step in trace.steps])

    def require_operators(self) -> None:
        """End the case as unsupported, before it builds a graph, if the target compiles."""
        if not self._scope.shows_calls:
            raise Unsupported(kernels.COMPILES)

    def logged(self, trace: Trace, logging: requests.Logging) -> Trace:
        """The beginning of the run of `trace`, with these operator calls kept."""
        self.require_operators()
        if trace.compiled:
            raise Unsupported(kernels.COMPILES)
        if (plan := self._plans.get(trace.folder)) is None:
            raise Unsupported("this trace was not recorded by this case, so it cannot be run again")
        try:
            plan = kernels.plan_with(logging, trace, plan)
            logged = self._client.record(self._scope, trace.spec, plan, self.wrapper)
        except WorkerError as error:
            if logging.tour and error.exception:
                # The tour makes calls of its own. If a plain step can be logged, they raised.
                self.logged(trace, kernels.for_the_suite(trace, tour=False))
                raise
            raise _under_a_recorder(error, "its operator calls cannot be logged") from None
        return dataclasses.replace(logged, device=self)

    def operator_examples(self) -> Path:
        """A file with this level's examples of every operator, which the reference makes once."""
        cache = self.workdir.cache("operators")
        return Path(self.referee.ask(requests.CollectExamples(self.level, cache)).json)

    @property
    def timeout(self) -> float:
        """The seconds that the target has for a request."""
        return self._client.settings.timeout

    def _log_for_failure(self, trace: Trace, check: str, first: Finding) -> Trace | None:
        logging = kernels.for_a_failure(check, first)
        return self.logged(trace, logging) if logging else None

    def write_repeats(self) -> Path | None:
        """A folder with a script for each wrong call that failed the case, if any did."""
        check = self.referee.failed_check
        wrong = {finding.call: finding for finding in self.referee.unexpected if finding.call}
        if not (check and wrong):
            return None
        trace, folder = (check.calls or check.traces[0]).folder, self.workdir.made("traces")
        self.referee.ask(requests.WriteRepeats(trace, tuple(wrong.values()), folder))
        return folder

    def hold(self, trace: Trace) -> Trace:
        """Count a trace as this case's, so that it is kept with a failure."""
        self.traces[trace.folder] = dataclasses.replace(trace, device=self)
        return self.traces[trace.folder]

    def store(self, record: TraceFile, folder: Path) -> Trace:
        """Make a trace of the record that a request gave."""
        return self._client.store(Key(self.wrapper, str(folder)), record, folder)

    def plain_checkpoint(self, trace: Trace) -> Path:
        """Have the target turn the last checkpoint of its run into a `torch.save` of weights."""
        file = self.workdir.made("plain") / "plain.pt"
        self.ask(trace.spec.with_other_weights(), requests.Convert(trace.checkpoint.path, file))
        return file

    def checked_difference(self, spec: RunSpec) -> str | None:
        """How two steps of `spec` differ from the CPU's, if they do. The case does not fail.

        It raises `Unsupported` if the CPU cannot tell.
        """
        aside = Device(self._client, self._scope, (), None, self.wrapper, self.referee.aside())
        aside.graphs = self.graphs
        try:
            aside._judge_two_steps(spec)
        except Mismatch as difference:
            return str(difference).partition("\n")[0]
        except Unsupported:
            self.central.setdefault((spec.workload, "gradients"), False)
            raise
        self.central.update(aside.central)
        return None

    def fail_on_difference(self, spec: RunSpec) -> None:
        """Fail on what `checked_difference` found, unless `loss_match` has it as known."""
        __tracebackhide__ = True
        for check in _CENTRAL:
            case = f"loss_match::test_{check}[{self.name}-{self._comparable(spec).label}]"
            self.referee.expect(self.known_for(case))
        self._judge_two_steps(spec)

    def _comparable(self, spec: RunSpec) -> RunSpec:
        spec = spec.replace(device_iterations=1)
        return spec if self.config.has("gradients") else spec.revealing_gradients()

    def _judge_two_steps(self, spec: RunSpec) -> None:
        __tracebackhide__ = True
        spec = self._comparable(spec)
        trace = self.train(spec, steps=2 if spec.rate < 1 else 1)
        for check in _CENTRAL if self.config.has("gradients") else ["gradients"]:
            self.judge("", check, trace)

    def profile(self, spec: RunSpec) -> None:
        """Keep the stack's own profile of a few steps, if the option `profile` names a folder."""
        if not (root := self.options.get("profile")):
            return
        # Through the work folder, which is all that the worker can be sure to see.
        made = self.workdir.made("profiles")
        self.ask(spec, requests.Profile(made))
        if not any(made.iterdir()):
            self.notes.append(f"{self.backend.name} writes no profile")
            return
        folder = Path(root).expanduser() / self._kept_name(spec)
        try:
            copy_into(made, folder)
        except OSError as error:
            raise SetupError(f"the profile cannot be written to {folder}: {error}") from None
        shutil.rmtree(made)
        self.notes.append(f"profiles are in {folder.parent}")

    def keep(self, trace: Trace) -> None:
        """Store a trace, with its checkpoints, in the folder of `--truestep-save-to`."""
        assert self._scope.save_to is not None
        self.used.add("save_to")
        folder = self._scope.save_to / self._kept_name(trace.spec)
        kept.keep(trace.folder, self.backend.versions, folder)

    def fetch(self, spec: RunSpec) -> Trace:
        """The trace that an earlier run kept for this spec, in `--truestep-resume-from`."""
        assert self._scope.resume_from is not None
        self.used.add("resume_from")
        # A copy, since the worker sees only the work folder and a load may convert in place.
        folder = self.workdir.new("traces")
        source = self._scope.resume_from / self._kept_name(spec)
        versions, today = kept.fetch(source, folder), self._scope.workloads[spec.workload]
        info = as_stored(today, TraceFile.read(folder).workload)
        kept.adopt(source, folder, spec, info)
        if why := self._client.ask_target(self._scope, spec, requests.Vet(folder))[0].json:
            raise kept.refusal(source, why)
        listed = ", ".join(f"{name} {version}" for name, version in versions.items())
        self.notes.append(f"resumed checkpoints that were saved under {listed}")
        if info != today:
            workloads = {**self._scope.workloads, spec.workload: info}
            self._scope = dataclasses.replace(self._scope, workloads=workloads)
        return self.hold(dataclasses.replace(Trace.read(folder), imported=True))

    def _kept_name(self, spec: RunSpec) -> str:
        return f"{self._scope.name.replace(':', '.')}-{spec.label}"

    def ask(self, spec: RunSpec, request: JobRequest[ReplyT]) -> list[ReplyT]:
        """Send a request to the target, and return each rank's reply."""
        self._require(spec, [], observed=not isinstance(request, _UNOBSERVED))
        return self._client.ask_target(self._scope, spec, request, self.wrapper)

    def call(self, spec: RunSpec, function: str, **arguments: Any) -> list[Any]:
        """Call `function(context, spec, **arguments)` on every rank, and return each one's JSON.

        `function` is `module:name`, in the package of the target's trainer.
        """
        return [reply.json for reply in self.ask(spec, requests.CallFunction(function, arguments))]

    def replace_workers(self) -> None:
        """Retire the workers, so that the next request goes to new processes."""
        self._client.workers.retire_workers()

    def judge(self, what: str, check: str, *traces: Trace, **settings: Any) -> Verdict:
        """Have the reference worker make the comparison `check`, and fail on what it finds."""
        __tracebackhide__ = True
        if check == "gradients":
            traces = (self._taped(traces[0]), *traces[1:])
        request = comparison(check, *traces, **settings)
        outputs = functools.partial(self._record_outputs, traces[0])
        calls = functools.partial(self._log_for_failure, traces[0], request.check)
        if request.check not in _CENTRAL:
            return self.referee.compare(
                what, request, traces[0], outputs, calls, self._record_aside
            )
        key = traces[0].spec.workload, request.check
        self.central.setdefault(key, False)
        try:
            verdict = self.referee.compare(
                what, request, traces[0], outputs, calls, self._record_aside
            )
        except Mismatch:
            self.central[key] = True
            raise
        self.central[key] |= verdict.judged > verdict.blind
        return verdict

    def report(self, what: str, subject: Trace | RunSpec, verdict: Verdict) -> None:
        """Fail unless every finding is a known failure; the case then goes on."""
        __tracebackhide__ = True
        self.referee.report(what, subject, verdict)

    def is_known(self, error: WorkerError) -> bool:
        """Whether a known failure expects the stack to raise this."""
        return self.referee.is_known(error)

    def _record_outputs(self, trace: Trace, step: int) -> Path | None:
        if not self.config.has("module_outputs"):
            return None
        file = self.workdir.made("traces") / OUTPUTS_FILE
        self.ask(trace.spec, requests.RecordOutputs(trace.folder, step, file))
        return file

    def _record_aside(self, spec: RunSpec, plan: requests.Plan) -> Trace:
        """A run for a diagnosis, which does not count as the case's."""
        try:
            return self._client.record(self._scope, spec, plan, self.wrapper)
        except WorkerError as error:
            raise _under_a_recorder(error, "its step cannot be built again") from None

    def _require(self, spec: RunSpec, features: Sequence[str], observed: bool) -> None:
        if reason := self._scope.why_not(spec, features):
            raise Unsupported(reason)
        # A graph that hands its gradients to the host is another than one that does not.
        shows = observed and self.config.has("gradients")
        self.graphs.add((spec.graph(), "observed training" if shows else "training"))

    def _require_activity(self, trace: Trace) -> None:
        """Fail on a feature that silently did nothing, since it would make any comparison pass."""
        __tracebackhide__ = True
        needs = trace.spec.needs()
        expected = {feature: 0 for feature in _PROVEN_BY_ACTIVITY if feature in needs}
        findings = []
        for name in (name for name, count in {**expected, **trace.activity}.items() if not count):
            if name not in _PROVEN_BY_ACTIVITY:
                findings.append(Finding.of("never_happened", ("activity", 0, name)))
            elif name in needs:
                idle = Finding.of(_PROVEN_BY_ACTIVITY[name], ("activity", 0, name))
                findings.append(idle.because(cause("setting_ignored")))
        self.report("", trace, Verdict(findings))


def _under_a_recorder(error: WorkerError, lack: str) -> Exception:
    """The error to raise for a step that failed under a recorder.

    The same step ran without it, so an exception is the recorder's. A crash or a hang is not.
    """
    first = str(error).partition("\n")[0]
    return Unsupported(f"{lack}: {first}") if error.exception else error


def device_of(trace: Trace) -> Device:
    """The device that recorded `trace`, for the assertions, which take a trace and no device."""
    if not isinstance(trace.device, Device):
        raise SetupError("this trace belongs to no case; use one that `device.train` gave")
    return trace.device
