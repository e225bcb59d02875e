"""The `device` fixture: one configuration of a target, as one case sees it."""

from __future__ import annotations

import copy
import dataclasses
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from truestep.errors import SetupError, Unsupported, WorkerError
from truestep.findings import Finding, Verdict
from truestep.judging.diagnose import diagnosed
from truestep.judging.messages import describe_findings
from truestep.planning.scope import Scope
from truestep.running.client import TargetClient, new_plan
from truestep.spec import RunSpec
from truestep.storage.known import KnownFailure
from truestep.storage.records import Speed
from truestep.trace import Checkpoint, Trace

_PROVEN_BY_ACTIVITY = {
    "recompute": "was asked for, but no block ran twice",
    "serialization": "was asked for, but the embedding was not split",
}


class Mismatch(AssertionError):
    """A check found a difference."""


class Device:
    def __init__(
        self, client: TargetClient, scope: Scope, known: Sequence[KnownFailure], cpu: Scope | None
    ) -> None:
        self._station, self._scope, self._known, self._cpu = client, scope, known, cpu
        self.config, self.level = scope.config, scope.level
        self.name, self.options, self.workdir = scope.name, scope.selection.options, client.workdir
        assert client.backend is not None
        self.backend = client.backend
        self.verdict = Verdict()
        """All that this case's checks have found."""
        self.traces: dict[Path, Trace] = {}
        self.graphs: set[tuple[RunSpec, str]] = set()
        self.notes: list[str] = []
        """Lines for the summary and the results."""
        self.known_hit: list[KnownFailure] = []
        self.failed_check: dict[str, Any] = {}
        """What the reference was asked when it found the difference that failed the case."""
        self.damage: dict[str, dict[str, str]] = {}
        """For each trial of a damaged checkpoint, what the target does and what it promises."""
        self.keeps_curves = False
        """Whether the results get the verdict's curves even if the case passes."""
        self.throughput: Speed | None = None

    @property
    def cpu(self) -> Device:
        """Plain PyTorch in the reference's process. What it finds counts for this case."""
        if self._cpu is None:
            raise Unsupported("the cpu target is not installed")
        cpu = copy.copy(self)
        cpu._scope, cpu.config, cpu.graphs = self._cpu, self._cpu.config, set()
        return cpu

    def give_workload(self, name: str, **arguments: Any) -> None:
        """For the rest of this case, build the workload `name` with these arguments."""
        workloads = self._scope.workloads
        info = dataclasses.replace(workloads[name], arguments=json.dumps(arguments))
        self._scope = dataclasses.replace(self._scope, workloads={**workloads, name: info})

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
        wanted = {"evaluation": evaluate, "export": export}
        self._require(spec, [feature for feature, is_wanted in wanted.items() if is_wanted])
        plan = new_plan(
            steps,
            observe=observe,
            save=([steps] if save else []) if isinstance(save, bool) else list(save),
            listing=self.config.has("checkpoint_listing"),
            evaluate=list(evaluate),
            export=export,
            weights_only=weights_only,
            steps_before=steps_before_load,
            new_process=new_process,
            start_from=start_from and str(start_from.device.plain_checkpoint(start_from)),
        )
        if resume is not None:
            state = resume.before
            plan["resume"] = {
                "path": str(resume.path),
                "step": state.step,
                "trace": state.folder.name,
            }
        trace = dataclasses.replace(self._station.record(self._scope, spec, plan), device=self)
        self.traces[trace.folder] = trace
        if evaluate:
            self.graphs.add((spec.graph(), "evaluation"))
        if steps:
            self._require_activity(trace)
        return trace

    def plain_checkpoint(self, trace: Trace) -> Path:
        """Have the target turn the last checkpoint of its run into a `torch.save` of weights."""
        file = trace.folder / "plain.pt"
        paths = {"checkpoint": str(trace.checkpoint.path), "file": str(file)}
        self.request(trace.spec.with_other_weights(), "handover:convert", **paths)
        return file

    def first_difference(self, spec: RunSpec) -> str | None:
        """How two steps of `spec` differ from the CPU's, if they do. The case does not fail."""
        aside = copy.copy(self)
        aside.verdict, aside.traces, aside._known = Verdict(), {}, ()
        aside.failed_check = {}
        spec, checks = spec.replace(device_iterations=1), ["replay:judge_gradients"]
        if self.config.has("gradients"):
            checks.append("updates:judge_updates")
        else:
            spec = spec.revealing_gradients()
        try:
            trace = aside.train(spec, steps=2 if spec.rate < 1 else 1)
            for check in checks:
                aside.judge("", f"truestep.reference.{check}", trace)
        except Mismatch as difference:
            return str(difference).partition("\n")[0]
        except Unsupported as reason:
            self.notes.append(f"the speed of {spec.workload} is not vouched for: {reason}")
        return None

    def profile(self, spec: RunSpec) -> None:
        """Keep the stack's own profile of a few steps, if the option `profile` names a folder."""
        if not (root := self._scope.selection.options.get("profile")):
            return
        # Through the work folder, which is all that the worker can be sure to see.
        made = self._station.workdir.new("profiles")
        made.mkdir(parents=True)
        self.request(spec, "timing:profile", folder=str(made))
        if not any(made.iterdir()):
            self.notes.append(f"{self.backend.name} writes no profile")
            return
        kept = Path(root).expanduser() / self._kept_name(spec)
        try:
            shutil.copytree(made, kept, dirs_exist_ok=True)
        except OSError as error:
            raise SetupError(f"the profile cannot be written to {kept}: {error}") from None
        shutil.rmtree(made)
        self.notes.append(f"profiles are in {kept.parent}")

    def keep(self, trace: Trace) -> None:
        """Store a trace, with its checkpoints, in the folder of `--truestep-save-to`."""
        assert self._scope.save_to is not None
        kept = self._scope.save_to / self._kept_name(trace.spec)
        try:
            shutil.rmtree(kept, ignore_errors=True)
            shutil.copytree(trace.folder, kept)
            (kept / "versions.json").write_text(json.dumps(self.backend.versions))
        except OSError as error:
            raise SetupError(f"{kept} cannot be written: {error}") from None

    def fetch(self, spec: RunSpec) -> Trace:
        """The trace that an earlier run kept for this spec, in `--truestep-resume-from`."""
        assert self._scope.resume_from is not None
        kept = self._scope.resume_from / self._kept_name(spec)
        if not (kept / "versions.json").exists():
            raise Unsupported("the earlier run kept no checkpoint for this case")
        # A copy, since the worker sees only the work folder and a load may convert in place.
        folder = shutil.copytree(kept, self._station.workdir.new("traces"))
        versions = json.loads((folder / "versions.json").read_text())
        listed = ", ".join(f"{name} {version}" for name, version in versions.items())
        self.notes.append(f"resumed checkpoints that were saved under {listed}")
        self.traces[folder] = dataclasses.replace(Trace.read(folder), imported=True, device=self)
        return self.traces[folder]

    def _kept_name(self, spec: RunSpec) -> str:
        return f"{self._scope.name.replace(':', '.')}-{spec.label}"

    def call(self, spec: RunSpec, function: str, **arguments: Any) -> list[Any]:
        """Call `function(context, spec, **arguments)` on every rank, and return each one's JSON.

        `function` is `module:name`, in the package of the target's trainer.
        """
        return self.request(spec, "session:call", name=function, arguments=arguments)

    def request(self, spec: RunSpec, service: str, /, **arguments: Any) -> list[Any]:
        self._require(spec, [])
        return self._station.call(self._scope, spec, f"truestep.worker.{service}", **arguments)

    def replace_workers(self) -> None:
        """The next request goes to new processes."""
        self._station.workers.retire_workers()

    def judge(self, what: str, check: str, *traces: Trace, **settings: Any) -> Verdict:
        """Have the reference worker call `check` on the traces, and fail on what it finds."""
        __tracebackhide__ = True
        views = [{"folder": str(t.folder), "steps": [s.number for s in t.steps]} for t in traces]
        request = {"check": check, "traces": views, "settings": settings}
        verdict = Verdict.from_json(self._station.judge(self._scope, **request))
        known = [f for f in verdict.findings if any(entry.expects(f) for entry in self._known)]
        if unexpected := [finding for finding in verdict.findings if finding not in known]:
            # In place, since `self.cpu` is a copy that shares it.
            excused = [(f.stage, f.step, f.tensor) for f in known]
            self.failed_check.update(what=what, known=excused, **request)
            explained = diagnosed(self._station, self._scope, traces[0], request, unexpected)
            verdict.findings = explained + known
        self.report(what, traces[0], verdict)
        if not verdict.findings and verdict.judged <= verdict.blind:
            raise Unsupported(
                "too little could be judged: for most tensors, rounding noise is as large as "
                "the value"
            )
        return verdict

    def report(self, what: str, subject: Trace | RunSpec, verdict: Verdict) -> None:
        """Fail unless every finding is a known failure; the case then goes on."""
        __tracebackhide__ = True
        self.verdict.absorb(verdict)
        unexpected = []
        for finding in verdict.findings:
            entry = next((entry for entry in self._known if entry.expects(finding)), None)
            if entry is None:
                unexpected.append(finding)
            elif entry not in self.known_hit:
                self.known_hit.append(entry)
        if unexpected:
            where = self.name + ("" if self.backend.hardware else f" [{self.backend.name}]")
            shown = dataclasses.replace(verdict, findings=unexpected)
            raise Mismatch(describe_findings(shown, what, where, subject))

    def is_known(self, error: WorkerError) -> bool:
        """Whether a known failure expects the stack to raise this."""
        entries = [entry for entry in self._known if entry.expects_exception(error.exception)]
        self.known_hit += entries[:1]
        return bool(entries)

    def _require(self, spec: RunSpec, features: Sequence[str]) -> None:
        if reason := self._scope.why_not(spec, features):
            raise Unsupported(reason)
        self.graphs.add((spec.graph(), "training"))

    def _require_activity(self, trace: Trace) -> None:
        """A feature that silently did nothing would make any comparison pass."""
        __tracebackhide__ = True
        needs = trace.spec.needs()
        expected = {feature: 0 for feature in _PROVEN_BY_ACTIVITY if feature in needs}
        counts = {**expected, **trace.activity}
        findings = [
            Finding(
                "activity", 0, name, detail=_PROVEN_BY_ACTIVITY[name], hint="the setting is ignored"
            )
            if name in _PROVEN_BY_ACTIVITY
            else Finding("activity", 0, name, detail="never happened")
            for name, count in counts.items()
            if not count and (name in needs or name not in _PROVEN_BY_ACTIVITY)
        ]
        self.report("", trace, Verdict(findings))
