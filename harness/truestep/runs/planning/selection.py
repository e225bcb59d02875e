"""From what the user typed to the targets, configurations and options of a run."""

from __future__ import annotations

import math
import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from truestep.errors import SetupError, unknown
from truestep.results.units import parse_seconds
from truestep.runs.planning.leases import DevicePool, find_pool
from truestep.runs.planning.ranks import config_ranks, target_ranks, with_what_it_lacks
from truestep.runs.planning.registry import Registry
from truestep.runs.planning.settings import (
    DEFAULT_TARGET,
    LEVELS,
    MOST_LOCAL_RANKS,
    Given,
    Settings,
)
from truestep.spec import MOST_ACCUMULATION, MOST_ROWS
from truestep.target import Config, Option, Target
from truestep.workloads.corpus import ID_TYPES

COMMON_OPTIONS = (
    Option(
        "batch", "rows to a step, over all micro-batches and replicas", count=True, most=MOST_ROWS
    ),
    Option(
        "accumulation",
        "micro-batches to a step, on each replica",
        count=True,
        most=MOST_ACCUMULATION,
    ),
    Option("devices", "the devices to lease: a count, ids with commas, or 'shared' for no leases"),
    Option("profile", "a folder for the stack's own profile of each benchmark", path="one"),
    Option("corpus", "a folder with train.bin and val.bin, for the convergence suite", path="one"),
    Option(
        "corpus_dtype", "the type of the corpus's ids (default: uint16)", choices=tuple(ID_TYPES)
    ),
    Option("wandb", "a Weights & Biases project, to which the convergence suite logs"),
)
"""The options that every target takes.

The first two pin the batch shape of each case that leaves it open.
"""


@dataclass(frozen=True)
class Selection:
    """One target as this run uses it."""

    target: Target
    configs: tuple[Config, ...]
    options: Mapping[str, str]
    python: str
    python_given: bool
    launcher: tuple[str, ...]
    pool: DevicePool | None = None
    is_whole: bool = True
    """Whether the run has every configuration that the level includes."""
    ranks: Mapping[str, int] = field(default_factory=dict)
    """What `--target-ranks` comes to, by configuration."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Environment variables for the target's workers."""

    @property
    def name(self) -> str:
        return self.target.name


def select(registry: Registry, settings: Settings) -> list[Selection]:
    wanted: dict[str, list[str]] = {}
    for text in settings.targets:
        name, _, config = text.strip().lower().partition(":")
        if name not in registry.targets:
            problem = unknown("target", name, registry.targets)
            raise SetupError("\n".join([str(problem), *registry.refused]))
        wanted.setdefault(name, []).append(config)
    targets = [registry.targets[name] for name in wanted]
    options = _options(registry, targets, settings.target_options)
    return [_selection(registry, settings, t, wanted[t.name], options[t.name]) for t in targets]


def _with_defaults(target: Target, given: Mapping[str, str]) -> dict[str, str]:
    defaults = {o.name: o.default for o in target.options if o.default is not None}
    return {**defaults, **given}


def _selection(
    registry: Registry,
    settings: Settings,
    target: Target,
    names: Sequence[str],
    given_options: Mapping[str, str],
) -> Selection:
    options = _with_defaults(target, given_options)
    launcher = _launcher(_for_target(registry, target, settings.launchers))
    given = _for_target(registry, target, settings.pythons)
    python = _python(given, launcher)
    if settings.nodes > 1 and not launcher:
        raise SetupError(
            f"--target-nodes {settings.nodes} needs a --target-launcher that starts one "
            f"task on each node, such as 'srun --nodes={settings.nodes}'"
        )
    devices = registry.devices(target, options)
    pool = find_pool(target.name, devices, options.get("devices", ""), bool(launcher))
    most = target_ranks(target.name, settings, pool, bool(launcher))
    offered = registry.configs(target, options, most)
    usual = _configs(target, offered, [""], settings.level)
    if "" in names:
        names = [*names, *_readers(target, offered, usual, given_options)]
    chosen = _configs(target, offered, names, settings.level)
    ranks = {config.name: config_ranks(config, most, settings, pool) for config in chosen}
    configs = tuple(
        with_what_it_lacks(registry.adapt(target, options, ranks[c.name], c), ranks[c.name], most)
        for c in chosen
    )
    is_local = not (launcher or settings.plan) and any(c.distributed for c in configs)
    if is_local and most > MOST_LOCAL_RANKS:
        raise SetupError(
            f"--target-ranks {most} would start as many processes on this machine; "
            f"give at most {MOST_LOCAL_RANKS}, or a --target-launcher"
        )
    return Selection(
        *(target, configs, options, python, bool(given.text), launcher, pool),
        is_whole={c.name for c in usual} <= {c.name for c in configs},
        ranks={config.name: count for config, count in zip(configs, ranks.values())},
        environment=devices.environment if devices else {},
    )


def plain_cpu(registry: Registry) -> Selection | None:
    """The default target's first configuration, to and from which weights are handed over."""
    if (target := registry.targets.get(DEFAULT_TARGET)) is None:
        return None
    options = _with_defaults(target, {})
    return Selection(target, target.configs[:1], options, sys.executable, False, ())


def _configs(
    target: Target, offered: Sequence[Config], names: Sequence[str], level: str
) -> list[Config]:
    for name in names:
        if name and all(config.name != name for config in offered):
            raise unknown(f"{target.name} configuration", name, (c.name for c in offered))
    levels = LEVELS[: LEVELS.index(level) + 1]
    return [
        c for c in offered if {c.name, c.part_of} & {*names} or ("" in names and c.level in levels)
    ]


def _readers(
    target: Target, offered: Sequence[Config], usual: Sequence[Config], given: Mapping[str, str]
) -> list[str]:
    """The configurations that a given option asks for, since none of the usual ones reads it."""
    idle = [
        option
        for option in target.options
        if option.name in given and not any(config.name in option.configs for config in usual)
    ]
    return [config.name for config in offered if any(config.name in o.configs for o in idle)]


def _for_target(registry: Registry, target: Target, given: Sequence[Given]) -> Given:
    """The value given as `NAME=value` for this target, or else the one given for all.

    Either, on the command line, comes before both in the configuration file.
    """
    fitting = []
    for value in given:
        name, equals, text = (part.strip() for part in value.text.partition("="))
        if not (equals and re.fullmatch(r"\w+", name)):
            fitting.append((value.is_typed, False, value))
        elif name.lower() not in registry.targets:
            raise unknown("target", name, registry.targets)
        elif name.lower() == target.name:
            fitting.append((value.is_typed, True, value._replace(text=text)))
    ranked = sorted(fitting, key=lambda entry: entry[:2])
    return ranked[-1][2] if ranked else Given("", Path(), False)


def _launcher(given: Given) -> tuple[str, ...]:
    text = given.text
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise SetupError(f"--target-launcher {text!r} cannot be split: {error}") from None
    if not words:
        return ()
    program = shutil.which(given.locate(words[0]))
    if program is None:
        raise SetupError(f"the launcher {words[0]!r} is not on PATH; correct --target-launcher")
    return (os.path.abspath(program), *words[1:])


def _python(given: Given, launcher: Sequence[str]) -> str:
    text = given.text
    if not text:
        return sys.executable
    if launcher and os.sep not in text:
        return text  # for the launcher's own PATH to resolve
    path = str(given.folder / text) if (given.folder / text).is_dir() else given.locate(text)
    if os.path.isdir(path):
        path = os.path.join(path, "bin", "python")
    if found := shutil.which(path):
        # Not resolved: a venv's interpreter is a link, and knows its venv by the link's place.
        return os.path.abspath(found)
    if launcher:
        return os.path.expanduser(text)  # it may exist only where the launcher goes
    raise SetupError(
        f"--target-python {text} is not a Python interpreter; give the path of one, such as "
        "VENV/bin/python, or leave the option out to use pytest's own"
    )


def _options(
    registry: Registry, targets: Sequence[Target], given: Sequence[Given]
) -> dict[str, dict[str, str]]:
    """The options that the user set, for each target."""
    offered = {t.name: {o.name: o for o in (*t.options, *COMMON_OPTIONS)} for t in targets}
    values: dict[str, dict[str, str]] = {name: {} for name in offered}
    for text, folder, is_typed in given:
        key, equals, value = (part.strip() for part in text.partition("="))
        if not equals:
            raise SetupError(f"--target-option {text!r} has no value; write KEY=VALUE")
        owner, _, key = key.lower().replace("-", "_").rpartition(".")
        if owner and owner not in registry.targets:
            raise unknown("target", owner, registry.targets)
        # A configuration file may hold options of targets that this run leaves out.
        names = [name for name in offered if owner in ("", name)]
        takers = [name for name in names if key in offered[name]]
        if names and not takers:
            choices = dict.fromkeys(option for name in names for option in offered[name])
            raise unknown(f"option of {' or '.join(names)}", key, choices)
        for name in takers:
            try:
                option = offered[name][key]
                placed = value if is_typed else _placed(option, value, folder)
                if option.path == "modules":
                    placed = ",".join(_located(part.strip(), folder) for part in value.split(","))
                values[name][key] = _checked(option, placed)
            except SetupError as error:
                if len(takers) == 1:
                    raise
                cure = f"to set it for one target only, write TARGET.{key}={value}"
                raise SetupError(f"{name}: {error}; {cure}") from None
    return values


def _placed(option: Option, value: str, folder: Path) -> str:
    """An option's value, with its paths taken from the settings file's folder."""
    if not option.path:
        return value
    paths = [part.strip() for part in value.split(",")] if option.path == "several" else [value]
    return ",".join(str(folder / os.path.expanduser(path)) for path in paths if path)


def _located(reference: str, folder: Path) -> str:
    """`reference` with the path of the user's module in place of its name, if it is in `folder`.

    A worker starts in another folder, and would not find the module by its name.
    """
    module, colon, attribute = reference.partition(":")
    path = folder.absolute() / os.path.expanduser(module.removesuffix(".py"))
    is_here = (
        module.endswith(".py") or Path(f"{path}.py").exists() or (path / "__init__.py").exists()
    )
    return f"{path}.py{colon}{attribute}" if module and is_here else reference


def _checked(option: Option, value: str) -> str:
    if option.choices:
        if value.lower() not in option.choices:
            raise unknown(option.name, value, option.choices)
        return value.lower()
    if option.seconds:
        length = parse_seconds(value, f"option {option.name}", may_be_zero=not option.count)
        return str(math.ceil(min(length, option.most)))
    # As a float, since Python refuses to read an integer of thousands of digits.
    if option.count and not (value.isdecimal() and 0 < float(value) <= option.most):
        raise SetupError(
            f"option {option.name} is {value[:40]!r}; "
            f"give a whole number above zero, of at most {option.most}"
        )
    return str(int(float(value))) if option.count else value
