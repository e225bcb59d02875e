"""What a suite knows when it chooses its cases for one configuration."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from truestep.errors import SetupError, unknown
from truestep.features import not_offered
from truestep.runs.planning.selection import Selection
from truestep.runs.planning.shares import LOTS, SHARES
from truestep.spec import RunSpec
from truestep.target import WORKLOAD_TRAITS, Config, WorkloadInfo

LARGE_PARAMETERS = 5_000_000
_TRAIT_FOR_FEATURE = {
    "recompute": "blocks",
    "serialization": "embedding",
    "dropout": "dropout",
}


def is_large(info: WorkloadInfo) -> bool:
    return info.parameters >= LARGE_PARAMETERS or info.activations > 0


@dataclass(frozen=True, eq=False)
class Scope:
    selection: Selection
    config: Config
    level: str
    seed: int
    ranks: int
    workloads: Mapping[str, WorkloadInfo]
    chosen_workloads: tuple[str, ...]
    """The workloads named with `--workload`; empty if the suites may choose."""
    save_to: Path | None = None
    resume_from: Path | None = None
    """Folders for checkpoints that pass from one release of the stack to another."""
    soak: float = 0.0
    """The seconds for which the whole run repeats steps and calls."""

    def __post_init__(self) -> None:
        if isinstance(self.config.takes, str):
            raise SetupError(f"{self.name}: takes must be a tuple of names, such as ('damage',)")
        for share in self.config.takes or ():
            if share not in SHARES:
                raise SetupError(f"{self.name}, in Config.takes: {unknown('share', share, SHARES)}")

    @property
    def name(self) -> str:
        return f"{self.selection.name}:{self.config.name}"

    @property
    def compiles(self) -> bool:
        return self.selection.target.compiles

    @property
    def shows_calls(self) -> bool:
        """Whether the target's operators run one by one, so that they can be taped and logged."""
        return not (self.compiles or self.config.compiles)

    @property
    def shares_checks(self) -> bool:
        return self.selection.target.shares_checks and len(self.selection.configs) > 1

    @property
    def has_shares(self) -> bool:
        """Whether this configuration declares its shares, and the rest's takers are in the run."""
        together = self.selection.is_whole and len(self.selection.configs) > 1
        return together and self.config.takes is not None

    def takes(self, share: str) -> bool:
        """Whether this configuration takes a share of the work.

        An undeclared share falls to all.
        """
        where = (self.selection.target, self.config, self.level)
        if not (any(when.holds(*where) for when in SHARES[share].when) and self.has_shares):
            return True
        takers = [scope.config.name for scope in self.takers(share)]
        return share in (self.config.takes or ()) or self.config.name in takers or not takers

    def takers(self, share: str) -> list[Scope]:
        """The configurations in the run that have the devices, and declare or inherit the share."""
        able = [scope for scope in self._siblings if not scope.lacks_devices(scope.replicas)]
        takers = [scope for scope in able if share in (scope.config.takes or ())]
        is_declared = any(share in (config.takes or ()) for config in self.selection.configs)
        # Where builds are dear, the first that can run takes over, and not all of them.
        return able[:1] if self.compiles and is_declared and not takers else takers

    def dealt(self, specs: Sequence[RunSpec]) -> list[RunSpec]:
        """The specs in this configuration's lots.

        All are dealt like cards into a fixed number of lots.
        """
        return [spec for index, spec in enumerate(specs) if self.takes(LOTS[index % len(LOTS)])]

    def siblings(self) -> list[Scope]:
        """The scopes of all this target's configurations in the run, this one included."""
        return list(self._siblings)

    @functools.cached_property
    def _siblings(self) -> list[Scope]:
        """The sibling scopes: the same objects each time, so that a suite can cache by them."""
        ranks = self.selection.ranks
        return [
            dataclasses.replace(self, config=config, ranks=ranks.get(config.name, self.ranks))
            for config in self.selection.configs
        ]

    def is_large(self, workload: str) -> bool:
        return is_large(self.workloads[workload])

    @property
    def replicas(self) -> int:
        return self.ranks * self.config.mesh.get("data", 1) if self.config.replicated else 1

    def processes(self, replicas: int, model_ranks: int = 0) -> int:
        """How many ranks torchrun starts for a run; 0 for one plain process."""
        if not self.config.distributed:
            return 0
        others = math.prod(size for name, size in self.config.mesh.items() if name != "data")
        return replicas * (model_ranks or others * (1 if self.config.replicated else self.ranks))

    def devices(self, replicas: int, model_ranks: int = 0) -> int:
        return self.config.devices * max(replicas, self.processes(replicas, model_ranks))

    def lacks_devices(self, replicas: int, model_ranks: int = 0) -> str | None:
        pool, needed = self.selection.pool, self.devices(replicas, model_ranks)
        if not pool or needed <= len(pool.ids):
            return None
        there = "is 1" if len(pool.ids) == 1 else f"are {len(pool.ids)}"
        is_curable = self.ranks > 1 and needed // self.ranks >= self.config.devices
        cure = "; lower --target-ranks" * is_curable
        return f"it needs {needed} devices, and there {there}{cure}"

    def has_trait(self, spec: RunSpec, trait: str) -> bool:
        return trait in self.workloads[spec.workload].traits

    def shape(self, spec: RunSpec, pinned: bool = True) -> RunSpec:
        """Fit `spec` to the run's seed and topology, and to the batch that the user pinned."""
        replicas = self.replicas
        accumulation = max(spec.accumulation, self.config.min_accumulation)
        # Equal counts would hide which of the two a wrong factor comes from.
        accumulation += accumulation == replicas > 1
        spec = spec.replace(
            workload=self.workloads[spec.workload].name,
            seed=self.seed,
            replicas=replicas,
            accumulation=accumulation,
            loss_scale=self.workloads[spec.workload].loss_scale,
            one_shape=self.compiles and self.workloads[spec.workload].shapes > 1,
        )
        if self.config.fixed:
            spec = spec.replace(**self.config.fixed)
        options = self.selection.options if pinned else {}
        if "accumulation" in options:
            spec = spec.replace(accumulation=int(options["accumulation"]))
        if "batch" in options:
            batch, least = int(options["batch"]), self.config.min_accumulation
            fitting = (
                n for n in range(spec.accumulation, batch + 1) if batch % (n * replicas) == 0
            )
            if "accumulation" not in options:
                spec = spec.replace(accumulation=next(fitting, least))
            spec = spec.split(batch, spec.accumulation)
        return spec

    def check_batch_options(self) -> None:
        try:
            spec = self.shape(RunSpec())
        except SetupError as error:
            raise SetupError(f"{self.name}: {error}") from None
        if spec.accumulation < self.config.min_accumulation:
            raise SetupError(f"{self.name}: {self._too_little_accumulation(spec)}")

    def _too_little_accumulation(self, spec: RunSpec) -> str:
        return (
            f"accumulation {spec.accumulation} is too little to fill the pipeline; "
            f"use {self.config.min_accumulation} or more"
        )

    def why_not(self, spec: RunSpec, features: Iterable[str] = ()) -> str | None:
        """Why this configuration cannot run `spec` and offer `features`; None if it can."""
        needs = [*spec.needs(), *features]
        if self.has_trait(spec, "branching"):
            needs.append("branching")
        for feature in needs:
            if not self.config.has(feature):
                return not_offered(feature)
            trait = _TRAIT_FOR_FEATURE.get(feature)
            if trait and not self.has_trait(spec, trait):
                return f"{feature} needs a workload that {WORKLOAD_TRAITS[trait]}"
        if "recompute" in needs and self.has_trait(spec, "unrecomputable"):
            return f"the workload {WORKLOAD_TRAITS['unrecomputable']}"
        if {"sparsity", "momentum_masks"} & set(needs) and self.has_trait(spec, "unmaskable"):
            return f"the workload {WORKLOAD_TRAITS['unmaskable']}"
        for trait in self.config.workload_traits:
            if not self.has_trait(spec, trait):
                return f"it needs a workload that {WORKLOAD_TRAITS[trait]}"
        if spec.replicas > 1 and not self.config.replicated:
            return "there is one replica only"
        if spec.accumulation < self.config.min_accumulation:
            return self._too_little_accumulation(spec)
        return self.config.refuse(spec) if self.config.refuse else None

    def can_run(self, spec: RunSpec, features: Iterable[str] = ()) -> bool:
        return self.why_not(spec, features) is None


@dataclass(frozen=True)
class Case:
    """The parameters of one test: the fixtures `spec` and `other_spec` come from `specs`."""

    # pytest-benchmark stores the repr of each parameter, and a launcher may hold a secret.
    scope: Scope = field(repr=False)
    specs: tuple[RunSpec, ...]
    needs: tuple[str, ...] = ()
    labels: bool = True

    @property
    def id(self) -> str:
        if not self.labels:
            return self.scope.name
        words = [self.scope.name, self.specs[0].label]
        for other in self.specs[1:]:
            ours, theirs = (spec.label.split("-") for spec in (self.specs[0], other))
            changes = [word for word in theirs if word not in ours]
            changes += [f"no_{word}" for word in ours if word not in theirs and not changes]
            words += ["vs", *changes] if changes else []
        return "-".join(words)

    def why_not(self) -> str | None:
        reasons = (self.scope.why_not(spec, self.needs) for spec in self.specs)
        return next((reason for reason in reasons if reason), None)


Chooser = Callable[[Scope], Iterable[RunSpec | tuple[RunSpec, RunSpec]]]


def cases(choose: Chooser, needs: Iterable[str] = (), labels: bool = True) -> pytest.MarkDecorator:
    """Run the test on each spec, or pair of specs, that `choose` gives for a configuration.

    Where the configuration lacks one of the features in `needs`, one case says so.
    `labels=False` keeps the spec out of the case's id, for a check with a model of its own.
    """
    return pytest.mark.truestep_cases(choose=choose, needs=tuple(needs), labels=labels)


def expand(scope: Scope, choose: Chooser, needs: tuple[str, ...], labels: bool) -> list[Case]:
    """The cases of one test on one configuration. Those unsupported for one reason are one."""
    found: dict[str, Case] = {}
    for item in choose(scope):
        case = Case(scope, item if isinstance(item, tuple) else (item,), needs, labels)
        if not scope.chosen_workloads or case.specs[0].workload in scope.chosen_workloads:
            found.setdefault(case.why_not() or case.id, case)
    return list(found.values())
