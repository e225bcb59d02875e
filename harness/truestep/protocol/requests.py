"""Everything that pytest can ask of a worker, each with its reply."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Mapping

from truestep.findings import Finding, Verdict
from truestep.findings.causes import Cause
from truestep.numerics import Numerics
from truestep.protocol.messages import JobRequest, Request
from truestep.target import Backend, WorkloadInfo
from truestep.trace import Checkpoint, TraceFile
from truestep.trainer import Site

TAPS_FILE = "taps.safetensors"


@dataclass(frozen=True)
class Done:
    """The reply to a request that has nothing to tell."""


@dataclass(frozen=True)
class Returned:
    json: Any


# Starting up.


@dataclass(frozen=True)
class RankNumber:
    rank: int


@dataclass(frozen=True)
class Ping(Request[RankNumber]):
    """Ask a worker for its rank. This imports nothing."""


@dataclass(frozen=True)
class Describe(Request[Backend]):
    """Import the trainer, check it against what its plugin claims, and find the device."""

    trainer: str
    site: Site
    features: tuple[str, ...]


@dataclass(frozen=True)
class Equipment:
    cores: int
    compilers: Mapping[str, bool]
    """Whether each compiler is there."""
    precision: Mapping[str, str]
    """The switches and variables that can narrow float32, as the worker found them."""


@dataclass(frozen=True)
class Inspect(Request[Equipment]):
    """Look at the worker's machine."""


@dataclass(frozen=True)
class Prepare(Request[Done]):
    """Import a workload's libraries."""

    workload: WorkloadInfo


@dataclass(frozen=True)
class ParameterCount:
    count: int | None
    frozen: int = 0


@dataclass(frozen=True)
class CountParameters(Request[ParameterCount]):
    workload: WorkloadInfo


@dataclass(frozen=True)
class Survey(Request[WorkloadInfo]):
    """Run a user's model, and give `workload` back with all that this showed."""

    workload: WorkloadInfo


# Running the target.


@dataclass(frozen=True)
class Resume:
    path: Path
    step: int
    trace: str | None
    """The name of the folder of the trace that saved the checkpoint."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Resume:
        return cls(checkpoint.path, checkpoint.before.step, checkpoint.before.folder.name)


@dataclass(frozen=True)
class Mishap:
    """An example, by its number, in which the worker was lost during a call of `operator`."""

    number: int
    operator: str
    what: str = "crashes"


@dataclass(frozen=True)
class Leg:
    """A part of a sweep: call a file's examples from number `start` on, and log them in `folder`.

    The worker writes two files there. `done` holds the number of the first example that is not
    yet in a log, or -1 after the last. `calling` holds the present example's number and operator.
    """

    examples: Path
    folder: Path
    start: int
    seconds: float
    every_backward: bool = False
    mishaps: tuple[Mishap, ...] = ()
    """Their operators are called no more."""


@dataclass(frozen=True)
class Logging:
    """Which operator calls of a run are kept with their inputs and results."""

    whole: tuple[int, ...] = ()
    """The steps of which all calls are kept."""
    updates: tuple[int, ...] = ()
    """The steps of which the calls outside the forward and backward passes are kept."""
    tour: tuple[str, ...] = ()
    """The precisions in which a tour of other operators is run and its calls are kept."""
    sweep: Leg | None = None


@dataclass(frozen=True)
class Plan:
    """A run. Saves and evaluations count the run's own steps."""

    steps: int = 0
    observe: bool = True
    save: tuple[int, ...] = ()
    listing: bool = False
    evaluate: tuple[int, ...] = ()
    export: bool = False
    resume: Resume | None = None
    weights_only: bool = False
    steps_before: int = 0
    start_from: Path | None = None
    """A `torch.save` of the starting weights."""
    new_process: bool = False
    validates: bool = False
    """Whether evaluations are on the workload's validation text."""
    feed: Path | None = None
    """A folder in which each loss is announced as it comes."""
    tape: bool = False
    """Whether each forward pass is written down, call by call."""
    calls: Logging | None = None
    taps: tuple[str, ...] | None = None
    """The modules whose last outputs go to `TAPS_FILE` in the trace. An empty tuple means all."""
    draws: bool = False
    """Whether every random operator is called in the first forward pass."""


@dataclass(frozen=True)
class Record(JobRequest[TraceFile]):
    """Carry out `plan`, write its tensors to `folder`, and give this rank's part of the trace."""

    plan: Plan
    folder: Path


@dataclass(frozen=True)
class Attempt:
    """A load or a save that may well fail."""

    raised: str = ""
    record: TraceFile | None = None
    """The trace, if the attempt did not fail. Its final state is what was loaded or saved."""
    saved: Path | None = None
    generators: str = ""
    """A digest of the random generators that truestep can see, after a load."""
    losses: tuple[float | None, ...] = ()
    """The losses of the steps after a load."""


@dataclass(frozen=True)
class TryLoad(JobRequest[Attempt]):
    """Load into a new trainer: `path`, or else the latest that it lists under a folder."""

    folder: Path
    path: Path
    weights_only: bool = False
    latest_under: Path | None = None
    steps: int = 0
    """How many steps to take after the load."""


@dataclass(frozen=True)
class TrySave(JobRequest[Attempt]):
    """Resume, take a step, and save under `root` while no file may outgrow `most_bytes`."""

    folder: Path
    path: Path
    root: Path
    most_bytes: int
    kill: bool


@dataclass(frozen=True)
class Convert(JobRequest[Done]):
    """Turn a stack's checkpoint into a plain one, from which another stack can go on."""

    checkpoint: Path
    file: Path


@dataclass(frozen=True)
class Vet(JobRequest[Returned]):
    """Say why a kept trace's checkpoints must not be loaded, if they would run foreign code."""

    folder: Path


@dataclass(frozen=True)
class RecordOutputs(JobRequest[Done]):
    """Take a step of a trace again, from the weights that it had, and keep each module's output."""

    trace: Path
    number: int
    file: Path


@dataclass(frozen=True)
class Timings:
    step_seconds: tuple[float, ...]
    tokens: float | None
    startup_seconds: float
    data_seconds: float
    compile_seconds: float
    warmup_seconds: float
    peak_memory: int | None
    memory_of: str


@dataclass(frozen=True)
class TimeSteps(JobRequest[Timings]):
    """The seconds that one step took in each round, and apart from them all that came before."""

    warmup: int
    rounds: int
    on_host: bool


@dataclass(frozen=True)
class Leak:
    """An operator whose calls keep memory after their inputs and results are gone."""

    operator: str
    dtype: str
    arguments: str
    bytes_kept: int
    """By all its calls of one step."""
    calls: int


@dataclass(frozen=True)
class MemoryUse:
    in_use: tuple[int, ...]
    """The bytes at each reading. There are none if the trainer does not show them."""
    leaks: tuple[Leak, ...] = ()
    trips: Mapping[str, int] | None = None


@dataclass(frozen=True)
class ReadMemory(JobRequest[MemoryUse]):
    """Train, and read the device's memory after each of these steps."""

    steps: tuple[int, ...]
    finds_leaks: bool = False
    counts_trips: bool = False


@dataclass(frozen=True)
class Profile(JobRequest[Done]):
    folder: Path


@dataclass(frozen=True)
class CallFunction(JobRequest[Returned]):
    """Call a plugin's own function as `function(context, spec, **arguments)`."""

    name: str
    arguments: Mapping[str, Any]


# Judging.


@dataclass(frozen=True)
class View:
    """Some steps of a trace."""

    folder: Path
    steps: tuple[int, ...]


@dataclass(frozen=True)
class Compare(Request[Verdict]):
    check: str
    """The check to run: one of `CHECK_IDS`, or a plugin's own `module:function`."""
    traces: tuple[View, ...]
    settings: Mapping[str, Any] = field(default_factory=dict)
    imitating: tuple[str, ...] = ()
    """Known faults that the CPU is to have too, by the names of their imitations."""


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause | None = None
    module: str = ""
    wants_outputs: bool = False
    """Whether the modules' outputs at the first bad step would tell more."""
    broken_rules: tuple[str, ...] = ()
    """Rules that raised, each with its error."""
    modules: tuple[tuple[str, str], ...] = ()
    """The name and the label of each module whose output was compared, in the pass's order."""


@dataclass(frozen=True)
class Diagnose(Request[Diagnosis]):
    comparison: Compare
    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class Attributed:
    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class Attribute(Request[Attributed]):
    """The findings in order, each with the cause that explains that very finding, if one does."""

    comparison: Compare
    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class CollectExamples(Request[Returned]):
    """Give the path of a file in `cache` with this level's examples of every operator."""

    level: str
    cache: Path


@dataclass(frozen=True)
class SiftCalls(Request[Verdict]):
    """Judge the logs in `folder`, and leave in each only its wrong calls."""

    folder: Path
    numerics: Numerics


@dataclass(frozen=True)
class WriteRepeats(Request[Done]):
    """Write a script and its data for each finding's wrong call in the trace's logs."""

    trace: Path
    findings: tuple[Finding, ...]
    folder: Path


@dataclass(frozen=True)
class FindModule(Request[Diagnosis]):
    """The first module whose output, as `RecordOutputs` kept it, is not the CPU's."""

    trace: Path
    number: int
    file: Path
    tapped: bool = False
    """The file is that of `Plan.taps`, and so holds what the run computed last."""
