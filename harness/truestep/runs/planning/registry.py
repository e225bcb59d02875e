"""Finding plugins. One that is wrong is refused with a reason, and the others still work."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import pluggy

from truestep import hookspecs, optimizers
from truestep.errors import SetupError, unknown
from truestep.features import FEATURES
from truestep.findings import imitated
from truestep.optimizers import Optimizer
from truestep.results.storage.known import KnownFailure, read_known_failures
from truestep.target import WORKLOAD_TRAITS, Config, Devices, Target, WorkloadInfo
from truestep.workloads.catalog import BUILT_IN

_Item = TypeVar("_Item")


class Registry:
    def __init__(self, modules: Sequence[str] = ()) -> None:
        self.targets: dict[str, Target] = {}
        self.workloads: dict[str, WorkloadInfo] = {info.name: info for info in BUILT_IN}
        self.features = dict(FEATURES)
        """The features by name, with one for each optimizer that a plugin adds."""
        self.known_failures: list[Path] = []
        self.checks: dict[str, list[Path]] = {}
        self.stack_views: list[str] = []
        self.refused: list[str] = []
        self._hooks: dict[str, pluggy.HookRelay] = {}
        loaders: list[tuple[str, Callable[[], object]]] = []
        # truestep's own come first, so that a stray plugin cannot take their names.
        entries = importlib.metadata.entry_points(group="truestep")
        for entry in sorted(
            entries, key=lambda e: (getattr(e.dist, "name", "") != "truestep", e.name)
        ):
            loaders.append((entry.value, entry.load))
        installed = {name for name, _ in loaders}
        for module in dict.fromkeys(name for name in modules if name not in installed):
            loaders.append((module, functools.partial(importlib.import_module, module)))
        for name, load in loaders:
            try:
                self._add(load())
            except (Exception, SystemExit) as error:  # whatever a plugin does, the rest go on
                kind = "" if isinstance(error, SetupError) else f"{type(error).__name__}: "
                self.refused.append(f"plugin {name} is refused: {kind}{error}")

    def configs(self, target: Target, options: Mapping[str, str], ranks: int) -> Sequence[Config]:
        hook = self._hooks[target.name].truestep_configs
        configs: Sequence[Config] | None = hook(target=target, options=options, ranks=ranks)
        return configs or target.configs

    def adapt(
        self, target: Target, options: Mapping[str, str], ranks: int, config: Config
    ) -> Config:
        hook = self._hooks[target.name].truestep_adapt_config
        adapted = hook(target=target, config=config, options=options, ranks=ranks)
        if not isinstance(adapted, Config | None):
            raise SetupError(f"truestep_adapt_config of {target.name} must return a Config or None")
        return adapted or config

    def devices(self, target: Target, options: Mapping[str, str]) -> Devices | None:
        devices = self._hooks[target.name].truestep_devices(target=target, options=options)
        if not isinstance(devices, Devices | None):
            raise SetupError(f"truestep_devices of {target.name} must return a Devices or None")
        return devices

    def read_known_failures(self) -> list[KnownFailure]:
        entries = []
        for path in self.known_failures:
            try:
                entries += read_known_failures(path)
            except SetupError as error:
                self.refused.append(f"a plugin's known failures are refused: {error}")
        return entries

    def _add(self, plugin: object) -> None:
        # A manager to each plugin, so that a refused one leaves nothing behind.
        manager = pluggy.PluginManager("truestep")
        manager.add_hookspecs(hookspecs)
        manager.register(plugin)
        _check_hook_names(manager, plugin)
        targets = _returned(manager, "truestep_targets", Target)
        workloads = _returned(manager, "truestep_workloads", WorkloadInfo)
        known_failures = _returned(manager, "truestep_known_failures", Path)
        checks = _returned(manager, "truestep_checks", Path)
        added = _returned(manager, "truestep_optimizers", Optimizer)
        imitations = _returned(manager, "truestep_imitations", imitated.Imitation)
        imitated.vet(*imitations)
        views = _returned(manager, "truestep_stack_views", str)
        if not all(re.fullmatch(r"[\w.]+:\w+", view) for view in views):
            raise SetupError("truestep_stack_views must name each class as 'module:Class'")
        features = {
            **{o.name: f"cases with the optimizer {o.name}" for o in added},
            **self.features,
        }
        for target in targets:
            _check_target(target, self.targets, features)
        for workload in workloads:
            _check_name("workload", workload.name, self.workloads)
            _check_known("trait", workload.traits, WORKLOAD_TRAITS)
        optimizers.add(*added)  # the last thing that can refuse the plugin
        imitated.add(*imitations)
        self.features.update(features)
        self.targets.update({target.name: target for target in targets})
        self._hooks.update({target.name: manager.hook for target in targets})
        self.workloads.update({workload.name: workload for workload in workloads})
        self.checks.update({target.name: checks for target in targets})
        self.known_failures += known_failures
        self.stack_views += views


def _check_hook_names(manager: pluggy.PluginManager, plugin: object) -> None:
    specified = [name for name in vars(hookspecs) if name.startswith("truestep_")]
    marked = [caller.name for caller in manager.get_hookcallers(plugin) or []]
    _check_known("hook", marked, specified)
    strays = (n for n in dir(plugin) if n.startswith("truestep_") and callable(getattr(plugin, n)))
    _check_known("hook", strays, specified)
    for name in specified:
        if hasattr(plugin, name) and name not in marked:
            raise SetupError(f"{name} is not marked as a hook; put @truestep.hookimpl above it")
    if not marked:
        raise SetupError(f"it has no hooks; mark one of {', '.join(specified)}")


def _returned(manager: pluggy.PluginManager, hook: str, kind: type[_Item]) -> list[_Item]:
    items: list[_Item] = []
    for result in getattr(manager.hook, hook)():
        if not isinstance(result, list | tuple) or not all(isinstance(i, kind) for i in result):
            raise SetupError(f"{hook} must return a list of {kind.__name__}, not {result!r:.80}")
        items += result
    return items


def _check_target(target: Target, taken: Iterable[str], features: Iterable[str]) -> None:
    _check_name("target", target.name, taken)
    if not isinstance(target.trainer, str) or not re.fullmatch(r"[\w.]+:\w+", target.trainer):
        raise SetupError(f"the trainer of {target.name} must be named as 'module:Class'")
    if not target.configs:
        raise SetupError(f"target {target.name} has no configuration; give it at least one")
    for index, config in enumerate(target.configs):
        _check_name("configuration", config.name, [c.name for c in target.configs[:index]])
        _check_known("feature", (*config.from_stack, *config.from_plugin), features)
        _check_known("trait", config.workload_traits, WORKLOAD_TRAITS)


def _check_name(kind: str, name: str, taken: Iterable[str]) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise SetupError(f"{kind} name {name!r} must be lower-case letters, digits and '_'")
    if name in taken:
        raise SetupError(f"there is already a {kind} named {name!r}; choose another name")


def _check_known(kind: str, names: Iterable[str], choices: Iterable[str]) -> None:
    for name in names:
        if name not in choices:
            raise unknown(kind, name, choices)
