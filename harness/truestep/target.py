"""What a plugin declares. Nothing here may need torch or the vendor's SDK."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable, Literal, Mapping

from truestep.spec import RunSpec


@dataclass(frozen=True)
class Option:
    """A setting that users give as `--target-option NAME=VALUE`."""

    name: str
    help: str
    default: str | None = None
    choices: tuple[str, ...] = ()
    count: bool = False
    """The value must be a whole number above zero."""
    configs: tuple[str, ...] = ()
    """The configurations that read it, if not all do. To set it adds them to a level that has none.

    If the user names only other configurations, the option is a gap.
    """
    most: int = 1_000_000_000
    """The largest count that is taken."""
    path: Literal["", "one", "several", "modules"] = ""
    """The value is one path, or several with commas. A settings file's are relative to it.

    "modules" are for `import_users`. Those that lie in the user's folder become paths.
    """
    seconds: bool = False
    """The value is a time, such as `90` or `10m`, and the plugin gets it in whole seconds.

    It may be zero unless `count` is set.
    """


@dataclass(frozen=True)
class Config:
    """One way to run a target, chosen as `--target NAME:CONFIG`."""

    name: str
    summary: str = ""
    from_stack: tuple[str, ...] = ()
    """The `truestep.FEATURES` that the stack itself supplies."""
    from_plugin: tuple[str, ...] = ()
    """Those that the plugin adds. Results keep the two apart."""
    variants: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Settings of this stack alone, default first. The cases cover every value."""
    full_only: tuple[str, ...] = ()
    """Variants that are too slow for the quick level, such as those that compile."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Fields of `RunSpec` that every case must have, as where the user's own file sets them."""
    data: Mapping[str, Any] = field(default_factory=dict)
    """Anything in JSON that the trainer needs, as `Context.data`."""
    notes: tuple[str, ...] = ()
    """Lines for the summary and the results."""
    replicated: bool = False
    """The batch is split over `--target-ranks` replicas."""
    distributed: bool = False
    """There is one process to a rank, started by torchrun."""
    devices: int = 1
    """How many devices one replica or rank occupies."""
    min_accumulation: int = 1
    workload_traits: tuple[str, ...] = ()
    """What a workload must have to run here, as a pipeline needs "blocks"."""
    refuse: Callable[[RunSpec], str | None] | None = None
    """Gives the reason why a combination of features cannot run, or None if it can."""
    level: str = "quick"
    """The lowest level that includes this configuration unasked."""
    takes: tuple[str, ...] | None = None
    """Its shares of the work that need not be done by all, as docs/coverage.md names them.

    None takes them all, and so does any configuration in a run that leaves out another.
    """
    caveat: str = ""
    """A few words for the run's last line on what it does not show, as "no code was generated"."""
    unjudged: Mapping[str, str] = field(default_factory=dict)
    """Each setting that the user gave and no case judges, with the reason.

    The run is not green until the user accepts the gap `TARGET.SETTING`.
    """
    part_of: str | None = None
    """Another configuration. To name that one is to name this one too."""
    compiles: bool = False
    """It alone builds its graphs, so it has no tape, and kernel workloads at the full level."""
    mesh: Mapping[str, int] = field(default_factory=dict)
    """Dimensions of ranks beside that of `--target-ranks`, so that {"tensor": 2} gives 2 × 2.

    "data" multiplies the replicas. Neighbouring ranks along any other share one replica's rows.
    """
    own_cases: tuple[RunSpec, ...] = ()
    """Further runs whose gradients and updates are judged. They may have variants of their own.

    Unlike `variants`, they are not combined with other settings, and so move no other case.
    """
    own_cases_full: tuple[RunSpec, ...] = ()
    """The same, for the full level alone."""
    most_ranks: int | None = None
    """It takes no more of `--target-ranks`, as a pipeline has no more stages than layers."""
    spare_workload: str = ""
    """It takes the place of a built-in model that cannot run here, in that model's cases."""
    mounts_workdir: bool = False
    """Its cluster reads the run's folder as another user, so that folder cannot be private."""
    slow_compiler: bool = False
    """Each operator in a build costs a second or so. The quick level builds the common ones."""

    def has(self, feature: str) -> bool:
        return feature in self.from_stack or feature in self.from_plugin


@dataclass(frozen=True)
class Target:
    """A training stack."""

    name: str
    summary: str
    trainer: str
    """`module:Class`, imported only in the worker."""
    configs: tuple[Config, ...] = (Config("default"),)
    options: tuple[Option, ...] = ()
    compiles: bool = False
    """Each distinct graph takes minutes to build, so the quick level uses few."""
    shares_checks: bool = False
    """The configurations are many and alike, so `Config.takes` shares out secondary checks."""


@dataclass(frozen=True)
class Devices:
    """How to find the devices of pytest's machine, so that each serves one worker at a time.

    A worker finds the ids that it holds in `$TRUESTEP_DEVICES`, with commas between them.
    """

    kind: str
    """Targets that name the same kind share one pool."""
    lister: tuple[str, ...] = ()
    """A command that lists them."""
    pattern: str = r"^(\S+)"
    """A regular expression whose one group finds each id in that list."""
    variable: str | None = None
    """An environment variable with which the stack limits a process to some of them."""
    identities: str = ""
    """A regular expression whose two groups find each id and a name that no other device has.

    A scheduler may show each job its own device as number 0.
    """
    environment: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Variables for the target's workers."""


@dataclass(frozen=True)
class Backend:
    """What a target really ran on. It is printed and stored with every result."""

    name: str
    hardware: bool
    """True only if the device that the target is named for did the arithmetic."""
    description: str
    versions: Mapping[str, str] = field(default_factory=dict)
    machine: str = ""
    """The kind of device, which keeps benchmark series apart. truestep adds the host's CPU."""


@dataclass(frozen=True)
class WorkloadInfo:
    """What can be known of a workload without building it."""

    name: str
    summary: str
    factory: str
    """`module:name` of a callable that gives a `truestep.Workload`."""
    requires: tuple[str, ...] = ()
    """Modules that the target's interpreter must have."""
    traits: tuple[str, ...] = ()
    """Any of `WORKLOAD_TRAITS`."""
    loss_scale: float = 256.0
    """A scale at which its fp16 gradients neither vanish nor overflow."""
    arguments: str = "{}"
    """Keyword arguments for the factory, in JSON."""
    parameters: int = 0
    """How many it has, if known. A large model gets only a few cases at the quick level."""
    obstacle: str = ""
    """Why the CPU cannot rebuild its steps, if it cannot. Only a target's tape then shows them."""
    remarks: tuple[str, ...] = ()
    """What its user should know of it."""
    shapes: int = 1
    """How many shapes its batches have. Each step takes the next."""
    frozen: int = 0
    """How many of its parameters are not trained."""
    activations: int = 0
    """How many numbers a forward pass makes for each row, if they are so many that it is large."""


WORKLOAD_TRAITS = {
    "blocks": "has blocks to recompute or to place on devices",
    "dropout": "honours RunSpec.dropout",
    "embedding": "has an embedding that can be split",
    "buffers": "has buffers that training changes",
    "padding": "has rows with different numbers of tokens",
    "splits": "has a loss that does not depend on how the batch is split",
    "export": "is a transformers model",
    "stages": "can be cut into the stages of a pipeline",
    "branching": "takes a path that depends on the data",
    "quantised": "casts tensors to 8 bits, as fp8 and int8 training do",
    "routing": "picks among near ties, as a router of experts does",
    "unrecomputable": "recomputes by itself, or has blocks that cannot run twice",
    "unmaskable": "has no weight that a mask check can use",
}
