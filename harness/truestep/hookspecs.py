"""The hooks of a truestep plugin. They run in pytest's process, which must not import torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import pluggy

from truestep.findings.imitated import Imitation
from truestep.optimizers import Optimizer
from truestep.target import Config, Devices, Target, WorkloadInfo

hookspec = pluggy.HookspecMarker("truestep")
hookimpl = pluggy.HookimplMarker("truestep")


@hookspec
def truestep_targets() -> Sequence[Target]:
    """Return the targets that this plugin offers. Called once, when the plugin is loaded."""
    raise NotImplementedError


@hookspec
def truestep_workloads() -> Sequence[WorkloadInfo]:
    """Return workloads that users can choose with `--workload`."""
    raise NotImplementedError


@hookspec
def truestep_optimizers() -> Sequence[Optimizer]:
    """Return optimizers that a `RunSpec` can then name.

    A configuration that runs one lists its name among its features.
    """
    raise NotImplementedError


@hookspec
def truestep_known_failures() -> Sequence[Path]:
    """Return known-failure files. Their entries apply only to the targets that they name."""
    raise NotImplementedError


@hookspec
def truestep_imitations() -> Sequence[Imitation]:
    """Return faults of this plugin's stack that the CPU can imitate, in the order they act in.

    A known failure whose `cause` names one then excuses that fault's very numbers, and no others.
    """
    raise NotImplementedError


@hookspec
def truestep_checks() -> Sequence[Path]:
    """Return test files with checks that only this plugin's stack has.

    They join the suites, and have cases only on this plugin's targets.
    """
    raise NotImplementedError


@hookspec
def truestep_stack_views() -> Sequence[str]:
    """Return `StackView` classes for `truestep watch`, each as `module:Class`.

    A stack needs one if its optimizer holds other tensors than the model's own weights.
    """
    raise NotImplementedError


@hookspec(firstresult=True)
def truestep_configs(
    target: Target, options: Mapping[str, str], ranks: int
) -> Sequence[Config] | None:
    """Return configurations to offer in place of the target's own, or None to keep those.

    For an option that names the user's own settings. Raise `SetupError` if they cannot be read.
    """


@hookspec(firstresult=True)
def truestep_adapt_config(
    target: Target, config: Config, options: Mapping[str, str], ranks: int
) -> Config | None:
    """Return `config` as the user's options change it, or None to leave it.

    Called on the plugin that offers `target`, for each of its configurations in the run.
    `options` has the defaults filled in. Raise `SetupError` for options that do not fit.
    """


@hookspec(firstresult=True)
def truestep_devices(target: Target, options: Mapping[str, str]) -> Devices | None:
    """Return how to find the devices that `target` occupies, or None if it takes none.

    Workers then lease them, and `-n auto` counts them. For one of PyTorch's own devices, return
    `truestep.known_devices("cuda")` or the like.
    """
