"""The schema of a results file, and so of a night, which is a results file with less in it.

A new field needs a default, so that older files still open and the format stays 1.
"""

from __future__ import annotations

import datetime
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict, get_args

from msgspec import Struct

from truestep.findings import STAGES, Finding, in_order
from truestep.findings.operators import Tried
from truestep.findings.recurrence import Recurrence
from truestep.findings.rows import TargetRow
from truestep.findings.sights import Sight
from truestep.findings.timeline import Timeline
from truestep.findings.training import Training
from truestep.target import Backend

RESULTS_FORMAT = 1
Outcome = Literal["passed", "failed", "known", "unsupported", "error"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
Curves = dict[str, list[tuple[int | float, float | None]]]
"""Steps and their losses, by label."""


@dataclass(frozen=True)
class StoredFinding(Finding):
    """A finding as a file holds it, which may leave out any key."""

    stage: str = ""
    step: int = 0
    tensor: str = ""


@dataclass(frozen=True)
class OperatorRow(Tried):
    """A row of the operator table. One that is wrong also says where to look."""

    call: str = ""
    """The call that is wrong, and how, in words."""
    script: str = ""
    """The path of a script that shows the fault without truestep."""
    case: str = ""
    known: str = ""
    """The reason of the known failure that excuses it."""


class StoredLayer(Struct):
    stage: str = ""
    step: int = 0
    tensor: str = ""
    error: float | None = None
    limit: float | None = None


class Sweep(TypedDict, total=False):
    """The setting in which a benchmark differs from its baseline, and the ratios to that."""

    axis: str
    value: str | float
    speed: float
    memory: float | None


class Speed(Struct, kw_only=True):
    """A stored `truestep.testing.Throughput`, which explains the fields."""

    samples_per_second: float
    tokens_per_second: float | None = None
    spread: float | None = None
    step_seconds: float | None = None
    rounds: int | None = None
    peak_memory: int | float | None = None
    memory_of: str = ""
    startup_seconds: float | None = None
    data_seconds: float | None = None
    compile_seconds: float | None = None
    warmup_seconds: float | None = None
    valid: bool = True
    invalid_because: str | None = None
    sweep: Sweep | None = None
    backend: str | None = None
    hardware: bool | None = None
    again: list[float] | None = None
    """Further samples per second, if a night found the first figure odd."""
    confirmed: bool | None = None
    memory_again: list[float] | None = None
    """Further peaks of memory, if a night found the first one odd."""
    memory_confirmed: bool | None = None


class Damage(Struct):
    """What a target did with one kind of damaged checkpoint, and what it promises to do."""

    does: str = ""
    promise: str = ""


class CaseRecord(Struct, kw_only=True):
    id: str
    suite: str = ""
    target: str = ""
    config: str = ""
    workload: str = ""
    outcome: Outcome
    seconds: float = 0.0
    reason: str = ""
    """The reason for the outcome, for a person to read. Programs use the fields below."""
    stage: str | None = None
    """The stage of the first finding that failed the case."""
    cause: str | None = None
    """The id of a failure's likely cause; empty if it has none, or only a plugin's hint."""
    hint: str | None = None
    """The likely cause in words. Older files lack it, so read `likely_cause`."""
    recurrence: Recurrence | None = None
    """Whether a failure came again when its run was repeated."""
    findings: tuple[StoredFinding, ...] = ()
    more_findings: int | None = None
    """How many findings a night left out."""
    warnings: tuple[StoredFinding, ...] | None = None
    """The findings in a watched script that may be intended."""
    trains: tuple[Training, ...] | None = None
    """What each job of a watched script trains."""
    judged: int = 0
    not_judged: int = 0
    operators: dict[str, int] | None = None
    """How many calls of each operator were judged on their own inputs."""
    row: TargetRow | None = None
    """One row of a watched script's batches, with its targets."""
    sights: tuple[Sight, ...] | None = None
    """What the predictions of one row were shown to see."""
    operators_not_judged: dict[str, str] | None = None
    """The reason for each operator with calls that were not judged."""
    closest: float = 0.0
    smallest_caught: dict[str, float] = {}
    steps_unlike_the_twin: int = 0
    bit_exact: bool | None = None
    numerics: str | None = None
    from_plugin: tuple[str, ...] = ()
    layers: list[StoredLayer] | None = None
    curves: Curves | None = None
    throughput: Speed | None = None
    damage: dict[str, Damage] | None = None
    rerun: str | None = None
    bundle: str | None = None

    @property
    def likely_cause(self) -> str:
        if self.hint is not None or self.outcome != "failed":
            return self.hint or ""
        explained = first_explained(self.findings)
        return explained.hint if explained else ""

    @property
    def is_the_models_fault(self) -> bool:
        """Whether the model's own backward pass is wrong, which says nothing of the stack."""
        kinds = {finding.kind for finding in self.findings}
        return bool(kinds) and kinds <= {"not_the_derivative", "unlike_its_forward"}

    @property
    def valid_speed(self) -> Speed | None:
        """The case's throughput, if it has one that counts."""
        speed = self.throughput
        if speed is None or not speed.valid or self.outcome == "failed":
            return None
        return speed if 0 < speed.samples_per_second < math.inf else None

    def worst_first(self) -> list[StoredFinding]:
        def order(found: Finding) -> tuple[int, float]:
            return found.step, -(math.inf if math.isnan(found.excess) else found.excess)

        return sorted(self.findings, key=order)


class LiveCase(CaseRecord, kw_only=True):
    """A case while its run lasts, with what the terminal needs and the file does not keep."""

    backend: Backend | None = None
    settings: tuple[str, ...] = ()
    """The settings that the case has switched on, in words."""
    variants: dict[str, str] = {}
    notes: tuple[str, ...] = ()
    graphs: tuple[str, ...] = ()
    known_hit: tuple[str, ...] = ()
    """The origins of the known failures that the case met."""
    broken_rules: tuple[str, ...] = ()
    quiet: bool = False
    """Whether the case did not run, and another case has said why."""
    has_verdict: bool = False
    """Whether the case passed, failed or found known differences.

    A known exception is no verdict.
    """
    central: dict[str, bool] = {}
    """Whether the CPU judged `gradients` and `updates`, for those that the case is about."""
    shows_gradients: bool = True
    used: tuple[str, ...] = ()
    """The settings that the case used, of those that a run may leave unused."""
    absent_slots: tuple[str, ...] = ()
    unknown_slots: tuple[str, ...] = ()
    backward_not_judged: tuple[str, ...] = ()
    tried: list[OperatorRow] = []
    """The case's rows of the operator table. A file keeps one table for each target."""

    def stored(self) -> CaseRecord:
        return CaseRecord(**{name: getattr(self, name) for name in CaseRecord.__struct_fields__})


class Features(Struct):
    from_stack: tuple[str, ...] = ()
    from_plugin: tuple[str, ...] = ()


class TargetRecord(Struct, kw_only=True):
    name: str
    backend: str | None = None
    """The backend's name, or None if the target did not start."""
    hardware: bool = False
    description: str | None = None
    machine: str | None = None
    # These values are a plugin's, and are only shown and compared.
    versions: dict[str, object]
    options: dict[str, object] = {}
    configs: dict[str, Features] = {}
    builds: int = 0
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, name: str, backend: Backend | None) -> TargetRecord:
        if backend is None:
            return cls(name=name, versions={})
        return cls(
            name=name,
            backend=backend.name,
            hardware=backend.hardware,
            description=backend.description,
            machine=backend.machine,
            versions=dict(backend.versions),
        )


class JobRecord(Struct, kw_only=True):
    """How `truestep nightly` was started."""

    name: str = ""
    """The job's name, from `--job`."""
    only: str = ""
    """The only pass that ran, "benchmarks" or "conformance", if the other was left out."""
    nights: int | None = None
    """How many nights the job's verdict rests on, at most."""


class Gap(Struct):
    """Something that a run was to judge, and did not."""

    name: str
    """The gap's name, which `--truestep-accept-gap` takes."""
    kind: str = ""
    """What was not judged: a target, configuration, workload, setting, case, state or operator."""
    target: str = ""
    named: bool = True
    """Whether the user named the gap's subject. Otherwise truestep chose it."""
    cause: str = ""
    """Why it was not judged: no_verdict, central, unused, declared, slots, opaque or required."""
    reason: str = ""
    accepted: bool = False
    set_aside: bool = False
    """Whether the user narrowed the run to other cases on purpose."""

    @property
    def blocks(self) -> bool:
        """Whether the gap keeps the run from being green."""
        return self.named and not (self.accepted or self.set_aside)

    def line(self) -> str:
        if self.blocks and self.cause == "required":
            return f"not met: {self.name}: {self.reason}"
        if self.blocks:
            return f"not judged: {self.name}: {self.reason}"
        return f"{'accepted gap' if self.accepted else 'left out'}: {self.name}: {self.reason}"


class ScriptRecord(Struct, kw_only=True):
    """A command that was watched or guarded. Its links are the cases that have its `label`."""

    command: str = ""
    label: str = ""
    """What stands in brackets in the ids of its cases, if a pytest run has several scripts."""
    headline: str = ""
    steps: int = 0
    """How many steps were judged."""
    timelines: tuple[Timeline, ...] = ()
    """For a guarded command, one for each of its jobs."""


class RunRecord(Struct, kw_only=True):
    format: int = RESULTS_FORMAT
    truestep: str = ""
    started: str = ""
    complete: bool = True
    level: str | None = None
    seed: int | None = None
    problems: list[str] = []
    """What went wrong with a night as a whole."""
    job: JobRecord | None = None
    narrowed: tuple[str, ...] = ()
    """How the user kept the run to some of its cases."""
    judged: tuple[str, ...] = ()
    """What the run was asked to judge and did, named as gaps are."""
    gaps: list[Gap] = []
    targets: list[TargetRecord]
    cases: list[CaseRecord]
    scripts: list[ScriptRecord] = []
    operators: dict[str, list[OperatorRow]] = {}
    """The operator table of each target."""
    packed_operators: str = ""
    """The same in a night, where `results.pack_operators` makes it a tenth of the size."""

    def start(self) -> datetime.datetime:
        moment = datetime.datetime.fromisoformat(self.started.replace("Z", "+00:00"))
        return moment.astimezone(datetime.timezone.utc)

    def targets_by_name(self) -> dict[str, TargetRecord]:
        return {target.name: target for target in self.targets}

    def shortfalls(self) -> list[str]:
        """A line for each gap that keeps the run from being green."""
        # Older files list no gaps, and an error is told in full.
        erred = {case.target for case in self.cases if case.outcome == "error"}
        listed = {gap.target for gap in self.gaps} - erred
        stopped = {t: why for t, why in self.stopped_targets().items() if t not in listed}
        lines = [f"nothing was judged for {target}: {why}" for target, why in stopped.items()]
        return lines + [gap.line() for gap in self.gaps if gap.blocks and gap.target not in stopped]

    def remarks(self) -> list[str]:
        """Lines on what the run did not judge, beyond its shortfalls."""
        lines = [gap.line() for gap in self.gaps if not (gap.blocks or gap.set_aside)]
        if self.narrowed:
            aside = ", ".join(gap.name for gap in self.gaps if gap.set_aside)
            lines.append(
                f"the run was narrowed by {', '.join(self.narrowed)}, so it speaks only for "
                "the cases that ran" + f", and not for {aside}" * bool(aside)
            )
        return lines

    def stopped_targets(self) -> dict[str, str]:
        """The targets for which no case came to a verdict, each with the most telling reason."""
        judged = {c.target for c in self.cases if c.outcome not in ("unsupported", "error")}
        cases = [case for case in self.cases if case.target not in judged]
        # Of the cases that a failed preflight stops, only the one that says why can be rerun.
        cases.sort(key=lambda case: (case.outcome == "error", case.rerun is not None))
        return {case.target: case.reason or case.outcome for case in cases}


def now() -> str:
    """The present time, in the form of `RunRecord.started`."""
    return datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")


def first_explained(findings: Iterable[Finding]) -> Finding | None:
    """The finding whose likely cause stands for them all."""
    return next(iter(in_order(f for f in findings if f.hint and f.stage in STAGES)), None)


def differences(old: Mapping[str, object], new: Mapping[str, object], arrow: str) -> list[str]:
    """How two sets of versions and settings differ."""
    return [
        f"{key} {old.get(key, 'none')} {arrow} {new.get(key, 'none')}"
        for key in {**old, **new}
        if old.get(key) != new.get(key)
    ]


def mark_invalid(cases: Sequence[CaseRecord]) -> None:
    """The speed of a stack that trains wrongly means nothing: mark it so, in place."""
    failed = {
        (c.target, c.config, c.workload if c.is_the_models_fault else None): c.id
        for c in reversed(cases)
        if c.outcome == "failed"
    }
    for case in cases:
        speed, where = case.throughput, (case.target, case.config)
        culprit = failed.get((*where, None)) or failed.get((*where, case.workload))
        if speed and culprit and speed.valid:
            speed.valid, speed.invalid_because = False, f"{culprit} failed"
